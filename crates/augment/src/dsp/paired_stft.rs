//! The STFT of two channels at once, as one complex signal `left + i * right`.
//!
//! Its positive frequencies and its conjugated negative ones are two spectra. They mix the channels by a unitary
//! matrix, so sums of powers or correlations over both, and rotations of both, are those of the channels themselves.

use std::{f32::consts::TAU, sync::Arc};

use rustfft::{Fft, FftPlanner, num_complex::Complex32};

use super::copy_padded;

pub(super) type Spectrum = Vec<Complex32>;

/// Transforms one Hann-windowed frame at a time.
pub(super) struct PairedStft {
    forward: Arc<dyn Fft<f32>>,
    inverse: Arc<dyn Fft<f32>>,
    window: Vec<f32>,
    /// Undoes the gain of the unnormalised FFT and of the overlapping squared windows.
    scale: f32,
    samples: [Vec<f32>; 2],
    frame: Spectrum,
    bins: Spectrum,
    scratch: Spectrum,
}

impl PairedStft {
    pub(super) fn new(size: usize, overlap: usize) -> Self {
        let mut planner = FftPlanner::new();
        let (forward, inverse) = (planner.plan_fft_forward(size), planner.plan_fft_inverse(size));
        let scratch_len =
            forward.get_outofplace_scratch_len().max(inverse.get_outofplace_scratch_len());
        Self {
            window: (0..size).map(|i| 0.5 - 0.5 * (TAU * i as f32 / size as f32).cos()).collect(),
            // The mean of a squared Hann window is 3/8.
            scale: 8.0 / (3 * overlap * size) as f32,
            samples: [vec![0.0; size], vec![0.0; size]],
            frame: vec![Complex32::ZERO; size],
            bins: vec![Complex32::ZERO; size],
            scratch: vec![Complex32::ZERO; scratch_len],
            forward,
            inverse,
        }
    }

    /// Fills two `spectra` for each pair of `channels`. An odd last channel is paired with silence.
    #[inline(always)]
    pub(super) fn analyse(
        &mut self,
        channels: &[&mut [f32]],
        start: isize,
        spectra: &mut [Spectrum],
    ) {
        let Self { frame, bins, scratch, samples: [first, second], .. } = self;
        for (pair, [positive, negative]) in channels.chunks(2).zip(spectra.as_chunks_mut().0) {
            let (left, right) = (
                span(pair[0], start, first),
                span(pair.get(1).map_or(&[], |right| right), start, second),
            );
            for ((value, weight), (left, right)) in
                frame.iter_mut().zip(&self.window).zip(left.iter().zip(right))
            {
                *value = Complex32::new(left * weight, right * weight);
            }
            self.forward.process_outofplace_with_scratch(frame, bins, scratch);
            positive.copy_from_slice(&bins[..=bins.len() / 2]);
            negative[0] = bins[0].conj();
            for (to, from) in negative[1..].iter_mut().zip(bins.iter().rev()) {
                *to = from.conj();
            }
        }
    }

    /// Rotates the `spectra`, inverts them, and overlap-adds the frames to `channels` at `start`.
    #[inline(always)]
    pub(super) fn add_rotated(
        &mut self,
        spectra: &[Spectrum],
        rotations: &[Complex32],
        channels: &mut [&mut [f32]],
        start: isize,
    ) {
        let Self { frame, bins, scratch, scale, .. } = self;
        let (skipped, first, half) =
            (start.min(0).unsigned_abs(), start.max(0).unsigned_abs(), bins.len() / 2);
        if first >= channels[0].len() {
            return;
        }
        for (pair, [positive, negative]) in channels.chunks_mut(2).zip(spectra.as_chunks().0) {
            for (bin, (value, rotation)) in bins.iter_mut().zip(positive.iter().zip(rotations)) {
                *bin = value * rotation;
            }
            for (bin, (value, rotation)) in
                bins.iter_mut().rev().zip(negative[1..].iter().zip(&rotations[1..]))
            {
                *bin = (value * rotation).conj();
            }
            // Each channel's DC and Nyquist bins are real, so they are not rotated.
            (bins[0], bins[half]) = (positive[0], positive[half]);
            self.inverse.process_outofplace_with_scratch(bins, frame, scratch);
            let (windowed, scale) = (frame[skipped..].iter().zip(&self.window[skipped..]), *scale);
            match pair {
                [left, right] => {
                    let sums = left[first..].iter_mut().zip(&mut right[first..]);
                    for ((left, right), (value, weight)) in sums.zip(windowed) {
                        *left += value.re * (weight * scale);
                        *right += value.im * (weight * scale);
                    }
                }
                _ => {
                    for (sum, (value, weight)) in pair[0][first..].iter_mut().zip(windowed) {
                        *sum += value.re * (weight * scale);
                    }
                }
            }
        }
    }
}

/// As many samples from `start` on as `spare` holds. They are copied into it only if they need padding.
#[inline(always)]
fn span<'a>(source: &'a [f32], start: isize, spare: &'a mut [f32]) -> &'a [f32] {
    let inside =
        usize::try_from(start).ok().and_then(|start| source.get(start..start + spare.len()));
    inside.unwrap_or_else(|| {
        copy_padded(source, start, spare);
        spare
    })
}
