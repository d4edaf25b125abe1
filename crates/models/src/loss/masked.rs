//! Mean squared errors that leave out the largest.

use candle_core::{D, Result, Tensor};
use consort_ops::{Distance, Traced, error_means, quantile_limits, row_means};

use super::{Targets, as_rows, element_count, error, weighted_sum};

/// Which errors a masked loss counts as zero.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trimming {
    /// Errors from this quantile up are dropped, unless that would drop them all.
    pub quantile: f64,
    /// Whether means over time are ranked, instead of single values.
    pub is_coarse: bool,
}

impl Trimming {
    /// Ranks means over time.
    pub const fn coarse(quantile: f64) -> Self {
        Self { quantile, is_coarse: true }
    }

    /// Ranks single values.
    pub const fn fine(quantile: f64) -> Self {
        Self { quantile, is_coarse: false }
    }

    /// Ranks each stem's errors over the batch.
    pub(super) fn by_stem(self, estimate: &Traced, target: &Tensor) -> Result<Traced> {
        let (batch, stems, _, _) = target.dims4()?;
        let stem_of = Vec::from_iter((0..batch * stems).map(|pair| Some(pair % stems)));
        let means = if self.is_coarse {
            let means = error_means(estimate, target, Distance::Squared)?;
            self.trim_means(&means.map(|means| means.mean(D::Minus1))?, &stem_of)?
        } else {
            self.trim_squares(&as_rows(&error(estimate, target)?, 2)?, &stem_of)?
        };
        means.map(Tensor::mean_all)
    }

    /// Ranks within each example the values of `errors` `[batch, stems, channels, 2, ..]`.
    pub(super) fn by_example(self, errors: &Traced, targets: Targets) -> Result<Traced> {
        let (errors, (batch, stems, channels, _)) = (as_rows(errors, 4)?, targets.stems.dims4()?);
        let example_of = Vec::from_iter((0..batch * stems * channels * 2).map(|row| {
            let pair = row / (channels * 2);
            targets.has(pair).then_some(pair / stems)
        }));
        let means = match self.is_coarse {
            true => self.trim_means(&row_means(&errors, Distance::Squared)?, &example_of)?,
            false => self.trim_squares(&errors, &example_of)?,
        };
        let mut rows = vec![0; batch];
        example_of.iter().flatten().for_each(|&example| rows[example] += 1);
        let examples = rows.iter().filter(|&&rows| rows > 0).count();
        let weight = |example: usize| ((rows[example] * examples) as f64).recip();
        weighted_sum(&means, |row| example_of[row].map_or(0.0, weight))
    }

    /// Multiplies by zero the means that reach their group's quantile, so a NaN stays a NaN.
    fn trim_means(self, means: &Traced, group_of: &[Option<usize>]) -> Result<Traced> {
        let means = means.reshape(&[element_count(means)])?;
        let limits = quantile_limits(&means.detach(), group_of, self.quantile)?;
        let kept = means.detach().lt(&limits)?.to_dtype(means.dtype())?;
        means.mul(&means.tape().trace(&kept)?)
    }

    /// Each row's mean square, without the squares that reach their group's quantile.
    fn trim_squares(self, errors: &Traced, group_of: &[Option<usize>]) -> Result<Traced> {
        let limits = quantile_limits(&errors.detach().sqr()?, group_of, self.quantile)?;
        row_means(errors, Distance::SquaredBelow(limits))
    }
}
