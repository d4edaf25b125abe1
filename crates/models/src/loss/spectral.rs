//! Losses on the complex STFT of the error.

use candle_core::{Result, Tensor};
use consort_ops::{
    Distance, Resolutions, Stft, Traced, Window, error_means, row_means, spectral_error_means,
};

use super::{Targets, as_rows, error};

/// The RoFormers' loss: `mean(abs(error)) + weight * sum(mean(abs(stft(error))) for each window size)`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MultiResolutionLoss {
    /// The weight of the spectral term.
    pub weight: f64,
    /// The Hann window lengths, in samples.
    pub window_sizes: Vec<usize>,
    /// The smallest FFT size. A shorter window is zero-padded to it.
    pub min_n_fft: usize,
    /// The hop length of every STFT, in samples.
    pub hop_samples: usize,
    /// Whether an STFT hops by a quarter of its window, if that is more than `hop_samples`.
    pub hops_quarter_windows: bool,
    /// Whether each STFT is divided by the square root of its FFT size.
    pub is_normalized: bool,
}

impl MultiResolutionLoss {
    /// Creates the loss with a weight of 1 and unnormalised STFTs.
    pub fn new(window_sizes: Vec<usize>, min_n_fft: usize, hop_samples: usize) -> Self {
        Self {
            weight: 1.0,
            window_sizes,
            min_n_fft,
            hop_samples,
            hops_quarter_windows: false,
            is_normalized: false,
        }
    }

    pub(super) fn mean(&self, estimate: &Traced, targets: Targets) -> Result<Traced> {
        let Self { weight, min_n_fft, hop_samples, is_normalized, .. } = *self;
        let mut means = error_means(estimate, targets.stems, Distance::Absolute)?;
        let hop_of = |window: &usize| {
            if self.hops_quarter_windows { hop_samples.max(window / 4) } else { hop_samples }
        };
        for windows in
            self.window_sizes.chunk_by(|a, b| hop_of(a) == hop_of(b)).filter(|_| weight != 0.0)
        {
            let mut resolutions = Resolutions::new(windows.into(), min_n_fft, hop_of(&windows[0]));
            resolutions.is_normalized = is_normalized;
            let spectral = spectral_error_means(estimate, targets.stems, &resolutions)?;
            means = means.add(&spectral.times(weight)?)?;
        }
        targets.mean_of_present(&means)
    }
}

/// The STFT of the spectral losses, which has a rectangular window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LossStft {
    /// The FFT size, in samples.
    pub n_fft: usize,
    /// The hop length, in samples.
    pub hop_samples: usize,
    /// The window length, in samples. The window is centred in the frame.
    pub window_samples: usize,
    /// Whether the STFT is divided by the square root of `n_fft`.
    pub is_normalized: bool,
}

impl LossStft {
    /// Creates a normalised STFT whose window length is `n_fft`.
    pub const fn new(n_fft: usize, hop_samples: usize) -> Self {
        Self { n_fft, hop_samples, window_samples: n_fft, is_normalized: true }
    }

    /// The STFT of the error, `[batch, stems, channels, 2, frames, bins]`.
    pub(super) fn of_error(self, estimate: &Traced, target: &Tensor) -> Result<Traced> {
        Stft::new(self.n_fft, self.hop_samples, self.n_fft / 2 + 1)?
            .window(Window::Rectangular(self.window_samples))?
            .normalized(self.is_normalized)
            .forward(&error(estimate, target)?)
    }

    pub(super) fn root_mean_square(self, estimate: &Traced, targets: Targets) -> Result<Traced> {
        // MSST takes the square root per channel when given presence flags, and per stem otherwise.
        let kept = if targets.is_present.is_some() { 3 } else { 2 };
        let errors = as_rows(&self.of_error(estimate, targets.stems)?, kept)?;
        let roots = row_means(&errors, Distance::Squared)?.map(|means| (means + 1e-8)?.sqrt())?;
        targets.mean_of_present(&roots)
    }
}
