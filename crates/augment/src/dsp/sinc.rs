//! Band-limited resampling by any real ratio, with no delay at all.

use std::f64::consts::PI;

use ndarray::Array2;
use pulp::{Arch, Simd, WithSimd};

use super::{channels, copy_padded};

/// The kernel's length, in samples at the lower of the two sample rates.
const TAPS: f64 = 64.0;
/// The anti-aliasing filter's -6 dB point, as a fraction of the lower of the two Nyquist frequencies.
const CUTOFF: f64 = 0.95;
/// Polyphase kernels per sample at the lower sample rate. Positions between them are interpolated.
const PHASES: f64 = 64.0;
/// Kernel lengths are multiples of this, so that they fill whole SIMD vectors on any instruction set.
const LANES: usize = 16;

/// Returns `frames` samples per channel, where sample `n` is the input interpolated at position `n * step`.
pub(crate) fn resample(audio: &mut Array2<f32>, step: f64, frames: usize) -> Array2<f32> {
    let kernels = Kernels::new(step.max(1.0));
    let mut result = Array2::zeros((audio.nrows(), frames));
    let len = (frames as f64 * step) as usize + kernels.taps + 1;
    let mut padded = [vec![0.0; len], vec![0.0; len]];
    for (sources, targets) in channels(audio).chunks(2).zip(channels(&mut result).chunks_mut(2)) {
        for (source, padded) in sources.iter().zip(&mut padded) {
            copy_padded(source, 1 - (kernels.taps / 2) as isize, padded);
        }
        Arch::new().dispatch(Interpolation { kernels: &kernels, step, padded: &padded, targets });
    }
    result
}

/// A Blackman-windowed sinc at `phases + 1` fractional positions from 0 to 1.
struct Kernels {
    taps: usize,
    phases: usize,
    weights: Vec<f32>,
}

impl Kernels {
    fn new(widening: f64) -> Self {
        let taps = ((TAPS * widening) as usize).next_multiple_of(LANES);
        let (phases, cutoff) = ((PHASES / widening).ceil() as usize, CUTOFF / widening);
        let weight = |index: usize| {
            let (phase, tap) = ((index / taps) as f64, (index % taps) as f64);
            let angle = PI * (tap + 1.0 - (taps / 2) as f64 - phase / phases as f64);
            let cosine = (2.0 * angle / taps as f64).cos();
            let sinc = if angle == 0.0 { cutoff } else { (cutoff * angle).sin() / angle };
            (sinc * (0.34 + cosine * (0.5 + 0.16 * cosine))) as f32
        };
        Self { taps, phases, weights: (0..(phases + 1) * taps).map(weight).collect() }
    }
}

/// Interpolates one or two channels, which share each position's kernel.
struct Interpolation<'a, 'b> {
    kernels: &'a Kernels,
    step: f64,
    padded: &'a [Vec<f32>; 2],
    targets: &'a mut [&'b mut [f32]],
}

impl WithSimd for Interpolation<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // Positions are fixed-point with 32 fractional bits, so they drift by under 0.05 samples per hour of audio.
        const ONE: u64 = 1 << 32;
        let &Kernels { taps, phases, ref weights } = self.kernels;
        let (step, mut position) = ((self.step * ONE as f64) as u64, 0);
        let vectors = |floats| S::as_simd_f32s(floats).0.iter();
        for frame in 0..self.targets[0].len() {
            let phase = position % ONE * phases as u64;
            let (before, after) =
                weights[(phase / ONE) as usize * taps..][..2 * taps].split_at(taps);
            let start = (position / ONE) as usize;
            let (left, right) =
                (&self.padded[0][start..][..taps], &self.padded[1][start..][..taps]);
            let blend = simd.splat_f32s((phase % ONE) as u32 as f32 / ONE as f32);
            let mut sums = [simd.splat_f32s(0.0); 2];
            for ((&left, &right), (&before, &after)) in
                vectors(left).zip(vectors(right)).zip(vectors(before).zip(vectors(after)))
            {
                let weight = simd.mul_add_e_f32s(blend, simd.sub_f32s(after, before), before);
                sums = [
                    simd.mul_add_e_f32s(left, weight, sums[0]),
                    simd.mul_add_e_f32s(right, weight, sums[1]),
                ];
            }
            self.targets[0][frame] = simd.reduce_sum_f32s(sums[0]);
            if let Some(target) = self.targets.get_mut(1) {
                target[frame] = simd.reduce_sum_f32s(sums[1]);
            }
            position += step;
        }
    }
}
