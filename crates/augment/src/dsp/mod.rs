//! Signal processing that several transforms share.

pub(crate) mod biquad;
mod paired_stft;
pub(crate) mod sinc;
pub(crate) mod vocoder;

use ndarray::Array2;

/// The `expect` message for FFT calls, which fail only on buffers of the wrong size.
pub(crate) const PLANNED: &str = "the buffers were made for this plan";

/// Runs `work` with the CPU's widest SIMD instructions. Only code that is inlined into `work` benefits.
#[inline(always)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// All samples, one channel after another. Copies the array into standard layout first if necessary.
pub(crate) fn samples(audio: &mut Array2<f32>) -> &mut [f32] {
    if !audio.is_standard_layout() {
        *audio = audio.as_standard_layout().into_owned();
    }
    audio.as_slice_mut().expect("a standard layout is contiguous")
}

/// One slice of samples per channel, or no slices if the audio is empty.
pub(crate) fn channels(audio: &mut Array2<f32>) -> Vec<&mut [f32]> {
    let frames = audio.ncols().max(1);
    samples(audio).chunks_mut(frames).collect()
}

/// Calls `process` on each pair of channels, interleaved, so that IIR filters handle two channels at once. An unpaired
/// last channel is paired with a copy of itself, and the `bool` passed to `process` is then true.
pub(crate) fn for_each_pair(
    audio: &mut Array2<f32>,
    mut process: impl FnMut(&mut [[f32; 2]], bool),
) {
    for pair in channels(audio).chunks_mut(2) {
        let (first, last) = (&*pair[0], &*pair[pair.len() - 1]);
        let mut frames: Vec<_> = first.iter().zip(last).map(|(a, b)| [*a, *b]).collect();
        process(&mut frames, pair.len() == 1);
        for (side, channel) in pair.iter_mut().enumerate() {
            channel.iter_mut().zip(&frames).for_each(|(sample, frame)| *sample = frame[side % 2]);
        }
    }
}

/// Flushes a tiny value to zero before it becomes subnormal, which is slow on many CPUs.
#[inline(always)]
pub(crate) fn flushed(value: f32) -> f32 {
    if value.abs() < 1e-20 { 0.0 } else { value }
}

/// The sum of squares.
pub(crate) fn energy(samples: &[f32]) -> f64 {
    let (blocks, rest) = samples.as_chunks::<8>();
    let sums = vectorized(
        #[inline(always)]
        || {
            let mut sums = [0.0; 8];
            for block in blocks {
                for lane in 0..8 {
                    sums[lane] += f64::from(block[lane]) * f64::from(block[lane]);
                }
            }
            sums
        },
    );
    sums.iter().sum::<f64>() + rest.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>()
}

/// The gain that turns the energy `found` into `wanted`; 1 for silence.
pub(crate) fn gain_between(found: f64, wanted: f64) -> f32 {
    if found > 1e-30 { (wanted / found).sqrt() as f32 } else { 1.0 }
}

/// Sets `target[i] = source[start + i]`, or 0 where that index is out of bounds.
pub(crate) fn copy_padded(source: &[f32], start: isize, target: &mut [f32]) {
    let source = source.get(start.max(0).unsigned_abs()..).unwrap_or_default();
    let (before, target) = target.split_at_mut(start.min(0).unsigned_abs().min(target.len()));
    let (inside, after) = target.split_at_mut(source.len().min(target.len()));
    before.fill(0.0);
    inside.copy_from_slice(&source[..inside.len()]);
    after.fill(0.0);
}
