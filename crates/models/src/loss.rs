//! Losses between estimated and true stems.

use candle_core::{D, DType, Result, Tensor};
use consort_ops::Traced;

/// A distance between waveforms `[batch, stems, channels, samples]`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum WaveformLoss {
    /// The mean squared error.
    Mse,
    /// The mean absolute error.
    L1,
    /// MSST's `masked_loss`: the mean squared error, with each stem's largest errors counted as
    /// zero. They are ranked within the batch that is given, so its size matters.
    Masked {
        /// Errors from this quantile up are dropped, unless that would drop them all.
        quantile: f64,
        /// Whether whole examples are ranked, instead of single samples.
        is_coarse: bool,
    },
}

impl WaveformLoss {
    /// The loss, as a mean over the batch.
    pub fn mean(self, estimate: &Traced, target: &Tensor) -> Result<Traced> {
        let (batch, stems, _, _) = target.dims4()?;
        // Row by row first: one long sum in single precision would lose digits.
        let by_example = |errors: Tensor| errors.mean(D::Minus1)?.mean(D::Minus1);
        estimate.map(|estimate| {
            let error = (estimate - target)?;
            let losses = match self {
                Self::Mse => by_example(error.sqr()?)?,
                // Candle's `abs` has slope 1 at zero, where PyTorch's has none.
                Self::L1 => by_example((&error * error.detach().sign()?)?)?,
                Self::Masked { quantile, is_coarse: true } => {
                    masked(&by_example(error.sqr()?)?.reshape((batch, stems, 1))?, quantile)?
                }
                Self::Masked { quantile, is_coarse: false } => {
                    let kept = masked(&error.sqr()?.reshape((batch, stems, ()))?, quantile)?;
                    by_example(kept.reshape(target.shape())?)?
                }
            };
            losses.mean_all()
        })
    }
}

/// Multiplies by zero those of `errors` `[batch, stems, n]` that reach their stem's quantile. A
/// NaN therefore stays a NaN.
fn masked(errors: &Tensor, quantile: f64) -> Result<Tensor> {
    let values = errors.detach();
    let by_stem = values.transpose(0, 1)?.flatten_from(1)?.to_dtype(DType::F32)?.to_vec2()?;
    let limits = by_stem.into_iter().map(|errors| exclusive_limit(errors, quantile));
    let limits = Tensor::from_iter(limits, errors.device())?.reshape((1, (), 1))?;
    errors * values.broadcast_lt(&limits.to_dtype(errors.dtype())?)?.to_dtype(errors.dtype())?
}

/// The linearly interpolated quantile, or infinity if no error lies below it.
fn exclusive_limit(mut errors: Vec<f32>, quantile: f64) -> f32 {
    let position = quantile.clamp(0.0, 1.0) * (errors.len() - 1) as f64;
    let (_, &mut low, above) = errors.select_nth_unstable_by(position as usize, f32::total_cmp);
    let high = above.iter().copied().min_by(f32::total_cmp).unwrap_or(low);
    let limit = low + (high - low) * position.fract() as f32;
    if errors.iter().any(|&error| error < limit) { limit } else { f32::INFINITY }
}
