//! A separation example, and collating examples into the tensors of a micro-batch.

use candle_core::{Device, Tensor};
use consort_job::{Error, Result};
use consort_ops::gpu;
use ndarray::{Array2, CowArray, Ix2};

/// A mixture and its target stems, each `[channels, samples]`.
#[derive(Clone)]
pub struct Mix {
    /// `None` if it is the sum of the targets, which is then written straight into the batch.
    pub(super) mixture: Option<Array2<f32>>,
    pub(super) targets: Vec<Array2<f32>>,
    /// Whether the song has each target stem. Empty in layouts where a missing stem counts as silence.
    pub(super) is_present: Vec<bool>,
    /// The examples of a micro-batch so far, if this value only stands for those.
    pub(super) stack: Option<Stack>,
}

/// The samples of consecutive examples, laid out as in a [`Batch`].
#[derive(Clone)]
pub(super) struct Stack {
    samples: [Vec<f32>; 2],
    /// `[stems, channels, samples]`
    shape: [usize; 3],
}

/// Copies `mix` into the one value of `mixes`, which has room for `count` examples. Freeing each example at once lets
/// the next one be decoded into memory that is still in cache.
pub(super) fn gather(mixes: &mut Vec<Mix>, mix: Mix, count: usize) {
    if mixes.is_empty() {
        let (stems, (channels, len)) = (mix.targets.len(), mix.targets[0].dim());
        let samples = [1, stems].map(|planes| Vec::with_capacity(count * planes * channels * len));
        let stack = Some(Stack { samples, shape: [stems, channels, len] });
        mixes.push(Mix { mixture: None, targets: Vec::new(), is_present: Vec::new(), stack });
    }
    let Mix { is_present, stack: Some(Stack { samples, .. }), .. } = &mut mixes[0] else { return };
    is_present.extend(&mix.is_present);
    stack(vec![mix], false, samples.each_mut());
}

impl Mix {
    pub(super) fn mixture(&self) -> CowArray<'_, f32, Ix2> {
        self.mixture.as_ref().map_or_else(|| sum(&self.targets).into(), CowArray::from)
    }
}

pub(super) fn sum(stems: &[Array2<f32>]) -> Array2<f32> {
    match stems {
        [first, second, rest @ ..] => rest.iter().fold(first + second, |sum, stem| sum + stem),
        _ => stems[0].clone(),
    }
}

/// Mixtures `[examples, channels, samples]` and targets `[examples, stems, channels, samples]`.
pub struct Batch {
    pub(super) mixtures: Tensor,
    pub(super) targets: Tensor,
    /// Each example's [`Mix::is_present`], concatenated.
    pub(super) is_present: Vec<bool>,
    /// The index of the first example in the global batch.
    pub(super) first_slot: usize,
}

impl Batch {
    /// Stacks mixes, which must all have the same shape.
    pub(super) fn of(
        mixes: Vec<Mix>,
        first_slot: usize,
        normalizes: bool,
        device: &Device,
    ) -> Result<Self> {
        let (count, mut gathered) = (mixes.len(), Vec::new());
        for mix in mixes {
            if mix.stack.is_some() { gathered.push(mix) } else { gather(&mut gathered, mix, count) }
        }
        let Some(Mix { is_present, stack: Some(stack), .. }) = gathered.pop() else {
            return Err(Error::Failed("a micro-batch has no example".into()));
        };
        let Stack { samples: [mut mixtures, mut targets], shape: [stems, channels, samples] } =
            stack;
        let count = mixtures.len() / (channels * samples);
        if normalizes {
            normalize(&mut mixtures, &mut targets);
        }
        let upload = |samples, dims: &[usize]| {
            gpu::upload(&Tensor::from_vec(samples, dims, &Device::Cpu)?, device)
        };
        let mixtures = upload(mixtures, &[count, channels, samples])?;
        let targets = upload(targets, &[count, stems, channels, samples])?;
        Ok(Self { mixtures, targets, is_present, first_slot })
    }
}

/// Appends the samples of one micro-batch to `mixtures` and `targets`.
pub(super) fn stack(mixes: Vec<Mix>, normalizes: bool, [mixtures, targets]: [&mut Vec<f32>; 2]) {
    let starts = (mixtures.len(), targets.len());
    for mix in mixes {
        let start = targets.len();
        mix.targets.iter().for_each(|target| append(targets, target));
        match &mix.mixture {
            Some(mixture) => append(mixtures, mixture),
            None => append_sum(mixtures, &targets[start..], mix.targets[0].len()),
        }
    }
    if normalizes {
        normalize(&mut mixtures[starts.0..], &mut targets[starts.1..]);
    }
}

/// Normalises `mixtures` and `targets` by the mixtures' mean and standard deviation, unless the mixtures are silent.
fn normalize(mixtures: &mut [f32], targets: &mut [f32]) {
    const SILENT_STD: f64 = 1e-10;
    let (values, count) = (mixtures.iter().copied().map(f64::from), mixtures.len() as f64);
    let mean = values.clone().sum::<f64>() / count;
    let squares: f64 = values.map(|value| (value - mean) * (value - mean)).sum();
    let std = (squares / (count - 1.0)).sqrt();
    if std > SILENT_STD {
        let (mean, gain) = (mean as f32, std.recip() as f32);
        mixtures.iter_mut().chain(targets).for_each(|sample| *sample = (*sample - mean) * gain);
    }
}

/// Appends the sum of `stems`, each of `len` samples, in the order of [`sum`].
fn append_sum(samples: &mut Vec<f32>, stems: &[f32], len: usize) {
    let (start, mut stems) = (samples.len(), stems.chunks_exact(len));
    match (stems.next().unwrap_or_default(), stems.next()) {
        (first, Some(second)) => samples.extend(first.iter().zip(second).map(|(a, b)| a + b)),
        (only, None) => samples.extend_from_slice(only),
    }
    for stem in stems {
        samples[start..].iter_mut().zip(stem).for_each(|(sum, sample)| *sum += sample);
    }
}

fn append(samples: &mut Vec<f32>, audio: &Array2<f32>) {
    for channel in audio.rows() {
        match channel.as_slice() {
            Some(channel) => samples.extend_from_slice(channel),
            None => samples.extend(channel),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalizing_follows_the_mixtures_and_leaves_silence_alone() {
        let (mut mixtures, mut targets) = ([1.0, 3.0, 5.0], [7.0, 0.0]);
        normalize(&mut mixtures, &mut targets);
        assert_eq!((mixtures, targets), ([-1.0, 0.0, 1.0], [2.0, -1.5]));

        let (mut mixtures, mut targets) = ([0.0; 3], [0.5, -0.5]);
        normalize(&mut mixtures, &mut targets);
        assert_eq!((mixtures, targets), ([0.0; 3], [0.5, -0.5]));
    }
}
