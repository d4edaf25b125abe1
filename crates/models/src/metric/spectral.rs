//! The distances behind the metrics that compare spectra.

use candle_core::{Error, Result};
use consort_ops::{Tape, fir_filter};
use ndarray::{Array2, ArrayView2};
use realfft::num_complex::Complex32;

use super::{
    Comparison,
    frames::{Bands, Frames, means},
    tensor,
};
use crate::{
    loss::{
        mel_levels::{MIN_MAGNITUDE, RANGE_DB},
        ratios::{FFT_SIZES, L1_FLOOR, window_gain},
    },
    mel::filter_bank,
    weighting::{a_weighting_taps, filled_bands},
};

impl<'a> Comparison<'a> {
    fn pair(&self) -> [ArrayView2<'a, f32>; 2] {
        [self.reference, self.estimate]
    }

    pub(super) fn magnitude_error(&self) -> f64 {
        let frames = Frames { window: vec![1.0; 2048], hop_samples: 1024, is_mirrored: true };
        frames.means(self.pair(), |spectra| {
            let [reference, estimate] = spectra.map(|spectrum| magnitudes(spectrum, 0.0));
            means(reference.iter().zip(estimate).map(|(r, e)| [(r - e).abs()]))
        })[0]
    }

    pub(super) fn aura_loss(&self) -> f64 {
        aura_loss(self.pair(), 1024, None)
    }

    pub(super) fn weighted_aura_loss(&self) -> Result<f64> {
        const SIZES: [usize; 3] = [1024, 2048, 4096];
        let taps = a_weighting_taps(self.sample_rate);
        let weigh = |audio: ArrayView2<f32>| {
            let signal = Tape::inference().trace(&tensor(audio)?)?;
            let weighted = fir_filter(&signal, &taps, taps.len() / 2, audio.ncols())?.detach();
            Array2::from_shape_vec(audio.dim(), weighted.flatten_all()?.to_vec1()?)
                .map_err(Error::wrap)
        };
        let (reference, estimate) = (weigh(self.reference)?, weigh(self.estimate)?);
        let at_size = |n_fft: usize| {
            let bands = Bands::new(&filled_bands(self.sample_rate, n_fft, 128));
            aura_loss([reference.view(), estimate.view()], n_fft, Some(&bands))
        };
        Ok(SIZES.into_iter().map(at_size).sum::<f64>() / SIZES.len() as f64)
    }

    pub(super) fn stft_l1_snr(&self) -> f64 {
        let at_size = |n_fft: usize| {
            let sizes = Frames::hann(n_fft).means(self.pair(), |[reference, estimate]| {
                let bins = reference.iter().zip(estimate);
                means(bins.map(|(r, e)| [e.re - r.re, r.re, e.im - r.im, r.im].map(f32::abs)))
            });
            let sizes = sizes.map(|size| size * window_gain(n_fft) + L1_FLOOR);
            10.0 * (sizes[0] / sizes[1] * sizes[2] / sizes[3]).log10()
        };
        FFT_SIZES.into_iter().map(at_size).sum::<f64>() / FFT_SIZES.len() as f64
    }

    /// In decibels, the mean excess of the mel bands that have one, and the mean shortfall.
    pub(super) fn level_gaps(&self, n_fft: usize) -> [f64; 2] {
        let bands = Bands::new(&filter_bank(self.sample_rate, n_fft, n_fft / 8));
        let decibels = |magnitude: f32| 20.0 * magnitude.max(MIN_MAGNITUDE as f32).log10();
        let frames = Frames { is_mirrored: false, ..Frames::hann(n_fft) };
        let levels: Vec<[Vec<f32>; 2]> = frames.map(self.pair(), |spectra| {
            spectra.map(|it| bands.gather(&magnitudes(it, 0.0)).into_iter().map(decibels).collect())
        });
        let [reference, estimate] = [0, 1].map(|side| {
            let all = levels.iter().flat_map(move |frame| &frame[side]).copied();
            let floor = all.clone().fold(f32::MIN, f32::max) - RANGE_DB as f32;
            all.map(move |level| level.max(floor))
        });
        let mut totals = [(0.0, 0usize); 2];
        for gap in estimate.zip(reference).map(|(e, r)| e - r).filter(|&gap| gap != 0.0) {
            let (sum, count) = &mut totals[usize::from(gap < 0.0)];
            (*sum, *count) = (*sum + f64::from(gap.abs()), *count + 1);
        }
        totals.map(|(sum, count)| sum / count.max(1) as f64)
    }
}

fn magnitudes(spectrum: &[Complex32], min_power: f32) -> Vec<f32> {
    spectrum.iter().map(|bin| bin.norm_sqr().max(min_power).sqrt()).collect()
}

/// Spectral convergence plus the distance of the logarithms. MSST hands auraloss the reference as
/// its prediction, so the convergence is relative to the estimate.
fn aura_loss(pair: [ArrayView2<f32>; 2], n_fft: usize, bands: Option<&Bands>) -> f64 {
    let [error, power, logarithmic] = Frames::hann(n_fft).means(pair, |spectra| {
        let [reference, estimate] = spectra.map(|spectrum| match bands {
            Some(bands) => bands.gather(&magnitudes(spectrum, 1e-8)),
            None => magnitudes(spectrum, 1e-8),
        });
        let bins = reference.iter().zip(estimate);
        means(bins.map(|(r, e)| [(r - e) * (r - e), e * e, (r / e).ln().abs()]))
    });
    (error / power).sqrt() + logarithmic
}
