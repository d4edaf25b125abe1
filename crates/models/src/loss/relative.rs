//! Apollo's losses, which measure an error relative to the size of its target.

use candle_core::{Result, Tensor};
use consort_ops::{Distance, Stft, Tape, Traced, error_means, magnitudes, row_means};

use super::as_rows;

/// The STFT sizes of the loss, and of the discriminators that go with it.
pub(crate) const WINDOWS: [usize; 7] = [32, 64, 128, 256, 512, 1024, 2048];

/// A target counts as at least as loud as noise of this amplitude, or silence would make the loss explode.
const QUIETEST: f64 = 1e-4;

/// The mean of `mean(abs(estimate - target)) / max(mean(abs(target)), floor)` over the first `kept` dimensions, as `[1]`.
pub(crate) fn relative_error(
    estimate: &Traced,
    target: &Tensor,
    kept: usize,
    floor: f64,
) -> Result<Traced> {
    let target = as_rows(&Tape::inference().trace(target)?, kept)?;
    let sizes = row_means(&target, Distance::Absolute)?.detach().maximum(floor)?;
    let errors = error_means(&as_rows(estimate, kept)?, &target.detach(), Distance::Absolute)?;
    errors.map(|errors| (errors / sizes)?.mean_all()?.unsqueeze(0))
}

pub(super) fn relative_magnitude(estimate: &Traced, stems: &Tensor) -> Result<Traced> {
    let at_size = |window: usize| {
        let stft = Stft::new(window, window / 2, window / 2 + 1)?;
        let target = magnitudes(&stft.forward(&Tape::inference().trace(stems)?)?, 0.0)?.detach();
        // The squares of a Hann window add up to 3/8 of its length.
        relative_error(
            &magnitudes(&stft.forward(estimate)?, 0.0)?,
            &target,
            2,
            QUIETEST * (0.375 * window as f64).sqrt(),
        )
    };
    let errors = WINDOWS.into_iter().map(at_size).collect::<Result<Vec<_>>>()?;
    Traced::concat(&Vec::from_iter(&errors), 0)?.map(Tensor::mean_all)
}
