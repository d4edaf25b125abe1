//! CPU kernels for the STFT, its inverse and their adjoints. All four use one of two loops: frames to
//! spectra, or spectra to overlap-added frames. The FFT library chooses its own vector instructions.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex, num_complex::Complex};

use super::buffer::{fill_blocks, read, tensor};
use super::elementwise::TASK_LEN;
use crate::tasks;

/// The sizes, window and FFT plans of one transform.
#[derive(Clone)]
pub(crate) struct Framing {
    pub(crate) n_fft: usize,
    pub(crate) hop: usize,
    pub(crate) bins: usize,
    pub(crate) window: Vec<f32>,
    /// The normalisation factor that spectra are multiplied by.
    pub(crate) gain: f32,
    to_spectrum: Arc<dyn RealToComplex<f32>>,
    to_frame: Arc<dyn ComplexToReal<f32>>,
}

/// Scale factors for the DC and Nyquist bins (`outer`), and for all the bins between them (`inner`).
#[derive(Clone, Copy)]
pub(crate) struct BinWeights {
    pub(crate) outer: f32,
    pub(crate) inner: f32,
}

/// Reflection padding: the sample index at position `place` of a signal that is padded by `padding` at each end.
pub(crate) fn mirrored(place: usize, padding: usize, samples: usize) -> usize {
    let index = place.abs_diff(padding);
    index.min(2 * (samples - 1) - index)
}

impl Framing {
    pub(crate) fn new(n_fft: usize, hop: usize, bins: usize) -> Self {
        let mut planner = RealFftPlanner::new();
        Self {
            n_fft,
            hop,
            bins,
            window: vec![1.0; n_fft],
            gain: 1.0,
            to_spectrum: planner.plan_fft_forward(n_fft),
            to_frame: planner.plan_fft_inverse(n_fft),
        }
    }

    /// The reciprocal of the overlap-added squared window at each sample; `None` if any sample is in no window.
    pub(crate) fn overlap_gains(&self, samples: usize) -> Option<Vec<f64>> {
        let mut sums = vec![0.0; samples + self.n_fft];
        for frame in 0..self.frames(samples) {
            for (sum, &taper) in sums[frame * self.hop..].iter_mut().zip(&self.window) {
                *sum += f64::from(taper * taper);
            }
        }
        let gain = |&sum: &f64| (sum > 1e-11).then(|| sum.recip());
        sums[self.n_fft / 2..][..samples].iter().map(gain).collect()
    }

    /// Returns `[weights for the transform, weights for its adjoint]`. The transform is the iSTFT if `is_inverse`.
    /// Neither FFT is normalised, and the complex-to-real FFT counts each inner bin twice.
    pub(crate) fn bin_weights(&self, is_inverse: bool) -> [BinWeights; 2] {
        let unit = (self.n_fft as f32 * self.gain).recip();
        let (outer, twins) = if is_inverse { (unit, 2.0) } else { (self.gain, 0.5) };
        [outer, twins * outer].map(|inner| BinWeights { outer, inner })
    }

    pub(crate) fn forward(&self, signals: &Tensor) -> Result<Tensor> {
        self.analyse(signals, self.bin_weights(false)[0], |signal, padded| {
            for (place, sample) in padded.iter_mut().enumerate() {
                *sample = signal[mirrored(place, self.n_fft / 2, signal.len())];
            }
        })
    }

    pub(crate) fn forward_adjoint(&self, gradient: &Tensor, samples: usize) -> Result<Tensor> {
        self.synthesize(gradient, samples, self.bin_weights(false)[1], |padded, signal| {
            signal.fill(0.0);
            for (place, sample) in padded.iter().enumerate() {
                signal[mirrored(place, self.n_fft / 2, samples)] += sample;
            }
        })
    }

    pub(crate) fn inverse(&self, spectrograms: &Tensor, gains: &[f64]) -> Result<Tensor> {
        self.synthesize(spectrograms, gains.len(), self.bin_weights(true)[0], |padded, signal| {
            amplify(&padded[self.n_fft / 2..], gains, signal);
        })
    }

    pub(crate) fn inverse_adjoint(&self, gradient: &Tensor, gains: &[f64]) -> Result<Tensor> {
        self.analyse(gradient, self.bin_weights(true)[1], |signal, padded| {
            amplify(signal, gains, &mut padded[self.n_fft / 2..]);
        })
    }

    pub(crate) fn frames(&self, samples: usize) -> usize {
        1 + samples / self.hop
    }

    fn task_frames(&self) -> usize {
        (4 * TASK_LEN).div_ceil(self.n_fft)
    }

    fn weight(&self, weights: BinWeights, bin: usize) -> f32 {
        if bin == 0 || bin == self.n_fft / 2 { weights.outer } else { weights.inner }
    }

    /// `[rows, samples]` to `[rows, 2, frames, bins]`. `pad` copies a row into a zeroed buffer of `samples + n_fft`.
    fn analyse(
        &self,
        signals: &Tensor,
        weights: BinWeights,
        pad: impl Fn(&[f32], &mut [f32]) + Sync,
    ) -> Result<Tensor> {
        let (rows, samples) = signals.dims2()?;
        let plane = self.frames(samples) * self.bins;
        let spectrograms = read([signals], |[signals]| {
            fill_blocks(rows * 2 * plane, 2 * plane, |start, spectrogram| {
                let mut padded = vec![0.0; samples + self.n_fft];
                pad(&signals[start / (2 * plane) * samples..][..samples], &mut padded);
                let ((real, imaginary), task_len) =
                    (spectrogram.split_at_mut(plane), self.task_frames() * self.bins);
                let parts = real.chunks_mut(task_len).zip(imaginary.chunks_mut(task_len));
                tasks::map(
                    (0..).step_by(self.task_frames()).zip(parts),
                    |(first, (real, imaginary))| {
                        let fft = &self.to_spectrum;
                        let (mut frame, mut spectrum) =
                            (fft.make_input_vec(), fft.make_output_vec());
                        let mut scratch = fft.make_scratch_vec();
                        let lines = real.chunks_mut(self.bins).zip(imaginary.chunks_mut(self.bins));
                        for (index, (real, imaginary)) in (first..).zip(lines) {
                            let tapered = padded[index * self.hop..].iter().zip(&self.window);
                            frame
                                .iter_mut()
                                .zip(tapered)
                                .for_each(|(y, (x, taper))| *y = x * taper);
                            fft.process_with_scratch(&mut frame, &mut spectrum, &mut scratch)
                                .expect("the plan made these buffers");
                            let parts = real.iter_mut().zip(imaginary).zip(&spectrum);
                            for (bin, ((real, imaginary), value)) in parts.enumerate() {
                                let value = value * self.weight(weights, bin);
                                (*real, *imaginary) = (value.re, value.im);
                            }
                        }
                    },
                );
            })
        })?;
        tensor(spectrograms, (rows, 2, self.frames(samples), self.bins))
    }

    /// `[rows, 2, frames, bins]` to `[rows, samples]`. `unpad` turns the padded, overlap-added frames into a row.
    fn synthesize(
        &self,
        spectrograms: &Tensor,
        samples: usize,
        weights: BinWeights,
        unpad: impl Fn(&[f32], &mut [f32]) + Sync,
    ) -> Result<Tensor> {
        let (rows, plane) = (spectrograms.dim(0)?, self.frames(samples) * self.bins);
        let signals = read([spectrograms], |[spectrograms]| {
            fill_blocks(rows * samples, samples, |start, signal| {
                let (real, imaginary) =
                    spectrograms[start / samples * 2 * plane..][..2 * plane].split_at(plane);
                let task_len = self.task_frames() * self.bins;
                let parts = tasks::map(
                    real.chunks(task_len).zip(imaginary.chunks(task_len)),
                    |(real, imaginary)| self.overlap_add(real, imaginary, weights),
                );
                let mut padded = vec![0.0; samples + self.n_fft];
                for (start, part) in (0..).step_by(self.task_frames() * self.hop).zip(parts) {
                    padded[start..].iter_mut().zip(part).for_each(|(sum, term)| *sum += term);
                }
                unpad(&padded, signal);
            })
        })?;
        tensor(signals, (rows, samples))
    }

    /// The signal of some consecutive frames.
    fn overlap_add(&self, real: &[f32], imaginary: &[f32], weights: BinWeights) -> Vec<f32> {
        let mut signal = vec![0.0; (real.len() / self.bins - 1) * self.hop + self.n_fft];
        let fft = &self.to_frame;
        let (mut spectrum, mut frame) = (fft.make_input_vec(), fft.make_output_vec());
        let mut scratch = fft.make_scratch_vec();
        let lines = real.chunks(self.bins).zip(imaginary.chunks(self.bins));
        for (index, (real, imaginary)) in lines.enumerate() {
            let parts = spectrum.iter_mut().zip(real).zip(imaginary);
            for (bin, ((value, &real), &imaginary)) in parts.enumerate() {
                *value = Complex::new(real, imaginary) * self.weight(weights, bin);
            }
            spectrum[self.bins..].fill(Complex::default());
            // The inverse real FFT needs real DC and Nyquist bins.
            (spectrum[0].im, spectrum[self.n_fft / 2].im) = (0.0, 0.0);
            fft.process_with_scratch(&mut spectrum, &mut frame, &mut scratch)
                .expect("the plan made these buffers");
            let sums = signal[index * self.hop..].iter_mut();
            sums.zip(&frame).zip(&self.window).for_each(|((y, x), taper)| *y += x * taper);
        }
        signal
    }
}

fn amplify(from: &[f32], gains: &[f64], to: &mut [f32]) {
    to.iter_mut().zip(from).zip(gains).for_each(|((y, x), &gain)| *y = x * gain as f32);
}
