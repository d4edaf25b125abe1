//! CPU kernel for the multi-resolution STFT loss, which computes the loss and its gradient together, frame by frame.
//!
//! Two neighbouring frames share a complex FFT, as its real and imaginary input. The gradient of a bin's
//! magnitude is its *phasor* `z / |z|`, so the inverse FFT of the phasors gives the frame's gradient.
//! Magnitudes do not depend on where the window lies in its zero-padded frame, so the window is put at the start.

use std::{f64::consts::TAU, ops::Range, sync::Arc};

use candle_core::{D, Result, Shape, Tensor};
use rustfft::{Fft, FftPlanner, num_complex::Complex32};

use super::{
    Isa, blocks,
    buffer::{read, tensor},
    elementwise::lane_sum,
    isa::vectorized,
    stft::mirrored,
};
use crate::Resolutions;
use crate::tasks;

const TASK_FRAMES: usize = 128;

/// Returns each row's loss and, if `wants_grads`, the gradient of that loss with respect to the row.
pub(crate) fn measure(
    isa: Isa,
    [estimate, target]: [&Tensor; 2],
    resolutions: &Resolutions,
    wants_grads: bool,
) -> Result<(Tensor, Vec<f32>)> {
    let (samples, hop) = (estimate.dim(D::Minus1)?, resolutions.hop_samples);
    let (frames, longest) = (1 + samples / hop, resolutions.longest_fft());
    let transforms = Transform::plan(resolutions, frames);
    let frame_blocks = Vec::from_iter(blocks(frames, TASK_FRAMES));
    let span_of = |task: &Range<usize>| task.start * hop..(task.end - 1) * hop + longest;
    let source = |place: usize| mirrored(place, longest / 2, samples);

    let measure_task = |[estimate, target]: [&[f32]; 2], task: &Range<usize>| {
        let errors = Vec::from_iter(span_of(task).map(source).map(|at| estimate[at] - target[at]));
        let mut grads = vec![0.0; if wants_grads { errors.len() } else { 0 }];
        let parts = transforms.iter().map(|it| it.run(isa, &errors, task.len(), &mut grads));
        (parts.sum::<f64>(), grads)
    };
    let mut all_grads = vec![0.0; if wants_grads { estimate.elem_count() } else { 0 }];
    let mut rows = Vec::from_iter(all_grads.chunks_mut(samples));
    rows.resize_with(estimate.elem_count() / samples, Default::default);
    let means: Vec<f32> = read([estimate, target], |both| {
        let measure_row = |(row, row_grads): (usize, &mut [f32])| {
            let pair = both.map(|x| &x[row * samples..][..samples]);
            let parts = tasks::map(&frame_blocks, |task| measure_task(pair, task));
            for (task, (_, grads)) in frame_blocks.iter().zip(&parts) {
                span_of(task).zip(grads).for_each(|(at, grad)| row_grads[source(at)] += grad);
            }
            parts.iter().map(|(mean, _)| mean).sum::<f64>() as f32
        };
        tasks::map(rows.into_iter().enumerate(), measure_row)
    })?;
    let count = means.len();
    Ok((tensor(means, count)?, all_grads))
}

/// Scales the per-row gradients from [`measure`] in place, to give the gradient of the estimate.
pub(crate) fn gradient(mut grads: Vec<f32>, d_means: &Tensor, shape: Shape) -> Result<Tensor> {
    read([d_means], |[factors]| {
        let rows = grads.chunks_mut(shape.elem_count() / factors.len()).zip(factors);
        tasks::map(rows, |(row, factor)| row.iter_mut().for_each(|grad| *grad *= factor));
    })?;
    tensor(grads, shape)
}

struct Transform {
    window: Vec<f32>,
    hop: usize,
    /// Where the window starts within a frame of the longest FFT.
    offset: usize,
    /// The factor that turns a sum of magnitudes into a row's mean.
    factor: f64,
    forward: Arc<dyn Fft<f32>>,
    inverse: Arc<dyn Fft<f32>>,
}

impl Transform {
    fn plan(resolutions: &Resolutions, frames: usize) -> Vec<Self> {
        let mut planner = FftPlanner::new();
        let plan_one = |(len, n_fft): (usize, usize)| {
            let hann = |time: usize| (0.5 - 0.5 * (TAU * time as f64 / len as f64).cos()) as f32;
            let gain = if resolutions.is_normalized { (n_fft as f64).sqrt().recip() } else { 1.0 };
            Self {
                window: (0..len).map(hann).collect(),
                hop: resolutions.hop_samples,
                offset: (resolutions.longest_fft() - len) / 2,
                factor: gain / (frames * (n_fft / 2 + 1)) as f64,
                forward: planner.plan_fft_forward(n_fft),
                inverse: planner.plan_fft_inverse(n_fft),
            }
        };
        resolutions.sizes().map(plan_one).collect()
    }

    /// Returns the contribution of `frames` frames of `errors` to the mean. Adds their gradient to
    /// `grads` unless it is empty.
    fn run(&self, isa: Isa, errors: &[f32], frames: usize, grads: &mut [f32]) -> f64 {
        let (n_fft, len, factor) = (self.forward.len(), self.window.len(), self.factor as f32);
        let zeros = |len| vec![Complex32::ZERO; len];
        let scratch_len = |fft: &Arc<dyn Fft<f32>>| fft.get_outofplace_scratch_len();
        let mut scratch = zeros(scratch_len(&self.forward).max(scratch_len(&self.inverse)));
        let (mut signal, mut spectrum) = (zeros(n_fft), zeros(n_fft));
        let (mut moduli, silence) = (vec![0.0; n_fft / 2 - 1], vec![0.0; len]);
        let mut sum = 0.0;
        vectorized!(isa, |_| {
            for first in (0..frames).step_by(2) {
                let starts = [first, first + 1].map(|frame| self.offset + frame * self.hop);
                let a = &errors[starts[0]..][..len];
                let b = if first + 1 < frames { &errors[starts[1]..][..len] } else { &silence };
                for (((value, a), b), taper) in signal.iter_mut().zip(a).zip(b).zip(&self.window) {
                    *value = Complex32::new(a * taper, b * taper);
                }
                signal[len..].fill(Complex32::ZERO);
                self.forward.process_outofplace_with_scratch(
                    &mut signal,
                    &mut spectrum,
                    &mut scratch,
                );
                sum += f64::from(to_phasors(&mut spectrum, &mut moduli));
                if grads.is_empty() {
                    continue;
                }
                self.inverse.process_outofplace_with_scratch(
                    &mut spectrum,
                    &mut signal,
                    &mut scratch,
                );
                // Skip all-zero frames: their gradient is zero, but rounding errors from the other frame in the
                // FFT give them nonzero phasors. Sample 0 is not checked, since the Hann window is zero there.
                if a[1..].iter().any(|&error| error != 0.0) {
                    self.overlap(&mut grads[starts[0]..], &signal, |value| factor * value.re);
                }
                if b[1..].iter().any(|&error| error != 0.0) {
                    self.overlap(&mut grads[starts[1]..], &signal, |value| factor * value.im);
                }
            }
        });
        sum * self.factor
    }

    #[inline(always)]
    fn overlap(&self, sums: &mut [f32], signal: &[Complex32], part: impl Fn(&Complex32) -> f32) {
        for ((sum, value), taper) in sums.iter_mut().zip(signal).zip(&self.window) {
            *sum += part(value) * taper;
        }
    }
}

/// For two real frames `a` and `b`, replaces `fft(a + ib)` with the spectrum of `d_a + i d_b`, their gradients.
/// Returns `sum(abs(rfft(a))) + sum(abs(rfft(b)))`.
#[inline(always)]
fn to_phasors(spectrum: &mut [Complex32], moduli: &mut [f32]) -> f32 {
    // Added to each magnitude to avoid 0 / 0. It is too small to change a nonzero bin's phasor.
    const TINY: f32 = 1e-22;
    let (lower, upper) = spectrum.split_at_mut(spectrum.len() / 2);
    let mut outer_sum = 0.0;
    for real_pair in [&mut lower[0], &mut upper[0]] {
        let (a, b) = (real_pair.re, real_pair.im);
        outer_sum += a.abs() + b.abs();
        *real_pair = Complex32::new(a / (a.abs() + TINY), b / (b.abs() + TINY));
    }
    let count = moduli.len();
    let (lower, upper) = (&mut lower[1..][..count], &mut upper[1..][..count]);
    for bin in 0..count {
        let (z, twin) = (lower[bin], upper[count - 1 - bin]);
        // This bin of `2 * fft(a)` and of `2 * fft(b)`.
        let (a_re, a_im) = (z.re + twin.re, z.im - twin.im);
        let (b_re, b_im) = (z.im + twin.im, twin.re - z.re);
        let (a, b) = ((a_re * a_re + a_im * a_im).sqrt(), (b_re * b_re + b_im * b_im).sqrt());
        moduli[bin] = a + b;
        // The phasors are halved, since the inverse FFT counts each bin again at its negative frequency.
        let (per_a, per_b) = (0.5 / (a + TINY), 0.5 / (b + TINY));
        let (a_re, a_im, b_re, b_im) = (a_re * per_a, a_im * per_a, b_re * per_b, b_im * per_b);
        lower[bin] = Complex32::new(a_re - b_im, a_im + b_re);
        upper[count - 1 - bin] = Complex32::new(a_re + b_im, b_re - a_im);
    }
    outer_sum + 0.5 * lane_sum(moduli, moduli, |modulus, _| modulus)
}
