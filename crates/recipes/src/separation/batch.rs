//! Joining examples into the tensors of a micro-batch, on the loader's threads.
//!
//! An example is copied as soon as those before it have been, while it is still in the processor's
//! cache, and its memory then serves the next one. The training thread copies nothing, not even to a GPU.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use candle_core::{Device, Tensor};
use consort_data::{Dataset, Key};
use consort_ops::gpu;
use ndarray::Array2;

use super::dataset::{Example, Mixtures};
use crate::{Error, Result, costs::Meter, lock};

/// `[examples, channels, samples]`, `[examples, stems, channels, samples]`, and their origins.
#[derive(Clone)]
pub(super) struct Batch {
    pub(super) mixtures: Tensor,
    pub(super) targets: Tensor,
    /// As an [`Example`]'s, for all examples.
    pub(super) is_present: Vec<bool>,
    pub(super) origins: Vec<String>,
    /// The place of its first example in the global batch.
    pub(super) first_slot: usize,
}

/// For samplers that cut a step's places into micro-batches in order.
pub(super) struct Batcher {
    mixtures: Arc<Mixtures>,
    global: usize,
    micro: usize,
    normalizes: bool,
    device: Device,
    unfinished: Mutex<Drafts>,
}

/// By step and first place.
type Drafts = HashMap<(u64, usize), Arc<Mutex<Draft>>>;

#[derive(Default)]
struct Draft {
    mixtures: Vec<f32>,
    targets: Vec<f32>,
    is_present: Vec<bool>,
    normalizes: bool,
    origins: Vec<String>,
    /// By place, the examples that were made before their turn.
    early: BTreeMap<usize, Example>,
}

impl Batcher {
    pub(super) fn new(
        mixtures: Arc<Mixtures>,
        global: usize,
        micro: usize,
        normalizes: bool,
        device: Device,
    ) -> Self {
        Self { mixtures, global, micro, normalizes, device, unfinished: Mutex::default() }
    }
}

impl Dataset for Batcher {
    /// The micro-batch, from whichever of its examples completes it.
    type Example = Option<Batch>;
    type Error = Error;

    fn example(&self, key: Key) -> Result<Option<Batch>> {
        let (example, mut meter) = (self.mixtures.example(key)?, Meter::start());
        let place = key.slot() % self.micro;
        let name = (key.step(), key.slot() - place);
        let empty =
            || Arc::new(Mutex::new(Draft { normalizes: self.normalizes, ..Draft::default() }));
        let draft = lock(&self.unfinished).entry(name).or_insert_with(empty).clone();
        let batch = lock(&draft).add(place, self.micro.min(self.global - name.1), example)?;
        if batch.is_some() {
            lock(&self.unfinished).remove(&name);
        }
        meter.lap("batching", "");
        self.mixtures.costs().add(meter.costs);
        let Some(batch) = batch else { return Ok(None) };
        let [mixtures, targets] =
            [&batch.mixtures, &batch.targets].map(|it| gpu::upload(it, &self.device));
        Ok(Some(Batch { mixtures: mixtures?, targets: targets?, first_slot: name.1, ..batch }))
    }
}

impl Draft {
    /// Takes the example at `place` of `count`, which all have one shape.
    fn add(&mut self, place: usize, count: usize, example: Example) -> Result<Option<Batch>> {
        let (stems, (channels, samples)) = (example.targets.len(), example.mixture.dim());
        if place == 0 {
            self.mixtures.reserve_exact(count * channels * samples);
            self.targets.reserve_exact(count * stems * channels * samples);
        }
        self.early.insert(place, example);
        while let Some(example) = self.early.remove(&self.origins.len()) {
            append(&mut self.mixtures, &example.mixture);
            example.targets.iter().for_each(|target| append(&mut self.targets, target));
            self.is_present.extend(example.is_present);
            self.origins.push(example.origin);
        }
        if self.origins.len() < count {
            return Ok(None);
        }
        let Self { mut mixtures, mut targets, is_present, normalizes, origins, .. } =
            std::mem::take(self);
        if normalizes {
            normalize(&mut mixtures, &mut targets);
        }
        Ok(Some(Batch {
            mixtures: Tensor::from_vec(mixtures, (count, channels, samples), &Device::Cpu)?,
            targets: Tensor::from_vec(targets, (count, stems, channels, samples), &Device::Cpu)?,
            is_present,
            origins,
            first_slot: 0,
        }))
    }
}

/// Shifts and scales both by what gives the mixtures mean 0 and deviation 1, unless they are silent.
fn normalize(mixtures: &mut [f32], targets: &mut [f32]) {
    const SILENT_DEVIATION: f64 = 1e-10;
    let (values, count) = (mixtures.iter().copied().map(f64::from), mixtures.len() as f64);
    let mean = values.clone().sum::<f64>() / count;
    let squares: f64 = values.map(|value| (value - mean) * (value - mean)).sum();
    let deviation = (squares / (count - 1.0)).sqrt();
    if deviation > SILENT_DEVIATION {
        let (mean, gain) = (mean as f32, deviation.recip() as f32);
        mixtures.iter_mut().chain(targets).for_each(|sample| *sample = (*sample - mean) * gain);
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
    use ndarray::array;

    use super::*;

    #[test]
    fn examples_keep_their_places_in_whatever_order_they_are_made() {
        let mut draft = Draft::default();
        let [None, None, Some(batch)] = [2, 0, 1].map(|place| {
            let (level, origin) = (place as f32, place.to_string());
            let targets = vec![array![[10.0 + level]], array![[20.0 + level]]];
            let (mixture, is_present) = (array![[level]], vec![true, place == 1]);
            draft.add(place, 3, Example { mixture, targets, is_present, origin }).unwrap()
        }) else {
            panic!("only the last example completes the batch");
        };
        let values = |tensor: &Tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
        assert_eq!(values(&batch.mixtures), [0.0, 1.0, 2.0]);
        assert_eq!(values(&batch.targets), [10.0, 20.0, 11.0, 21.0, 12.0, 22.0]);
        assert_eq!(batch.origins, ["0", "1", "2"]);
        assert_eq!(batch.is_present, [true, false, true, true, true, false]);
    }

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
