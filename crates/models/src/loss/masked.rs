//! Mean squared errors that leave out the largest.

use candle_core::{D, Result, Tensor};
use consort_ops::{Distance, Traced, error_means, row_means};
use rayon::prelude::*;

use super::{Targets, as_rows, element_count, error, numbers, weighted_sum};

/// Which errors a masked loss counts as zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trimming {
    /// Errors from this quantile up are dropped, unless that would drop them all.
    pub quantile: f64,
    /// Whether means over time are ranked, instead of single values.
    pub is_coarse: bool,
}

impl Trimming {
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
        let values = numbers(&means.detach())?;
        let limits = self.limits(&values, group_of);
        let kept = values.iter().zip(limits).map(|(&value, limit)| f32::from(value < limit));
        let kept = Tensor::from_iter(kept, means.device())?.to_dtype(means.dtype())?;
        means.reshape(&[element_count(means)])?.mul(&means.tape().trace(&kept)?)
    }

    /// Each row's mean square, without the squares that reach their group's quantile.
    fn trim_squares(self, errors: &Traced, group_of: &[Option<usize>]) -> Result<Traced> {
        let mut squares = numbers(&errors.detach())?;
        squares.iter_mut().for_each(|error| *error *= *error);
        row_means(errors, Distance::SquaredBelow(self.limits(&squares, group_of)))
    }

    /// The limit of each row of `values`, which is ranked with the other rows of its group.
    fn limits(self, values: &[f32], group_of: &[Option<usize>]) -> Vec<f32> {
        let limit_of = |group: usize| {
            let rows = values.chunks(values.len() / group_of.len()).zip(group_of);
            let members = rows.filter(|(_, own)| **own == Some(group)).map(|(row, _)| row);
            exclusive_limit(Vec::from_iter(members).concat(), self.quantile)
        };
        let groups = group_of.iter().flatten().max().map_or(0, |last| last + 1);
        let limits: Vec<f32> = (0..groups).into_par_iter().map(limit_of).collect();
        group_of.iter().map(|group| group.map_or(f32::INFINITY, |group| limits[group])).collect()
    }
}

/// The linearly interpolated quantile, or infinity if no error lies below it.
fn exclusive_limit(mut errors: Vec<f32>, quantile: f64) -> f32 {
    let Some(last) = errors.len().checked_sub(1) else { return f32::INFINITY };
    let position = quantile.clamp(0.0, 1.0) * last as f64;
    let (_, &mut low, above) = errors.select_nth_unstable_by(position as usize, f32::total_cmp);
    let high = above.iter().copied().min_by(f32::total_cmp).unwrap_or(low);
    let limit = low + (high - low) * position.fract() as f32;
    if errors.iter().any(|&error| error < limit) { limit } else { f32::INFINITY }
}
