//! The mean modulus of the STFT of each row's error, without storing a spectrogram.

use candle_core::{D, Result, Tensor};

use crate::{
    Distance, Stft, Traced, Window, cpu, distance::check_comparable, kernels::fast_path,
    magnitudes, profile, refuse, row_means, scaled,
};

/// Several STFTs of one hop, each with a Hann window and centred frames.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resolutions {
    /// The length of each one's window.
    pub window_sizes: Vec<usize>,
    /// A shorter window is padded to this length.
    pub min_n_fft: usize,
    /// The distance between frames.
    pub hop_samples: usize,
    /// Whether each is divided by the root of its padded length.
    pub is_normalized: bool,
}

impl Resolutions {
    /// STFTs that are not normalised.
    pub fn new(window_sizes: Vec<usize>, min_n_fft: usize, hop_samples: usize) -> Self {
        Self { window_sizes, min_n_fft, hop_samples, is_normalized: false }
    }

    /// The length of each one's window, and of its FFT.
    pub(crate) fn sizes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.window_sizes.iter().map(|&window| (window, window.max(self.min_n_fft)))
    }

    pub(crate) fn longest_fft(&self) -> usize {
        self.sizes().map(|(_, n_fft)| n_fft).max().unwrap_or(0)
    }

    fn check(&self, samples: usize) -> Result<()> {
        let (hop, longest) = (self.hop_samples, self.longest_fft());
        let suits = |(window, n_fft): (usize, usize)| {
            window >= 2 && n_fft.is_multiple_of(2) && (1..=n_fft).contains(&hop)
        };
        if longest == 0 || !self.sizes().all(suits) {
            refuse!("a spectral loss needs even FFT lengths of at least its hop, unlike {self:?}");
        }
        if samples <= longest / 2 {
            let needed = longest / 2;
            refuse!(
                "a loss over STFTs of {longest} needs more than {needed} samples, not {samples}"
            );
        }
        Ok(())
    }
}

/// For each row of `estimate` `[.., samples]`, the mean modulus of the STFT of its difference from
/// `target`, summed over `resolutions`. The result is `[..]`.
pub fn spectral_error_means(
    estimate: &Traced,
    target: &Tensor,
    resolutions: &Resolutions,
) -> Result<Traced> {
    check_comparable(estimate, target)?;
    resolutions.check(target.dim(D::Minus1)?)?;
    let _timer = profile::time("spectral_distance", estimate.dims());
    let Some(isa) = fast_path(&[&estimate.value, target]) else {
        return plain(estimate, &target.detach(), resolutions);
    };
    let pair = [&estimate.value, target];
    let (means, slopes) =
        cpu::spectral_distance::measure(isa, pair, resolutions, estimate.needs_gradient())?;
    let shape = target.shape().clone();
    let means = means.reshape(&target.dims()[..target.rank() - 1])?;
    estimate.tape().record(&[estimate], means, move |gradient, _| {
        Ok(vec![Some(cpu::spectral_distance::gradient(slopes, gradient, shape)?)])
    })
}

/// In other ops, so that a GPU takes their kernels.
fn plain(estimate: &Traced, target: &Tensor, resolutions: &Resolutions) -> Result<Traced> {
    let (tape, leading) = (estimate.tape(), &target.dims()[..target.rank() - 1]);
    let error = estimate.add(&tape.trace(&scaled(target, -1.0)?)?)?;
    let mut total = tape.trace(&Tensor::zeros(leading, target.dtype(), target.device())?)?;
    for (window, n_fft) in resolutions.sizes() {
        let stft = Stft::new(n_fft, resolutions.hop_samples, n_fft / 2 + 1)?
            .window(Window::Hann(window))?
            .normalized(resolutions.is_normalized);
        let moduli = magnitudes(&stft.forward(&error)?, 0.0)?;
        total =
            total.add(&row_means(&row_means(&moduli, Distance::Absolute)?, Distance::Absolute)?)?;
    }
    Ok(total)
}
