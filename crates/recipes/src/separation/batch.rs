//! Joining examples into the tensors of a micro-batch, on the loader's threads.
//!
//! An example is copied as soon as those before it have been, while it is still in the processor's
//! cache, and its memory then serves the next one. The training thread copies nothing.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use candle_core::{Device, Tensor};
use consort_data::{Dataset, Key};
use ndarray::Array2;

use super::dataset::{Example, Mixtures};
use crate::{Error, Result, costs::Meter, lock};

/// `[examples, channels, samples]`, `[examples, stems, channels, samples]`, and their origins.
#[derive(Clone)]
pub(super) struct Batch {
    pub(super) mixtures: Tensor,
    pub(super) targets: Tensor,
    pub(super) origins: Vec<String>,
    /// The place of its first example in the global batch.
    pub(super) first_slot: usize,
}

/// For samplers that cut a step's places into micro-batches in order.
pub(super) struct Batcher {
    mixtures: Arc<Mixtures>,
    global: usize,
    micro: usize,
    unfinished: Mutex<Drafts>,
}

/// By step and first place.
type Drafts = HashMap<(u64, usize), Arc<Mutex<Draft>>>;

#[derive(Default)]
struct Draft {
    mixtures: Vec<f32>,
    targets: Vec<f32>,
    origins: Vec<String>,
    /// By place, the examples that were made before their turn.
    early: BTreeMap<usize, Example>,
}

impl Batcher {
    pub(super) fn new(mixtures: Arc<Mixtures>, global: usize, micro: usize) -> Self {
        Self { mixtures, global, micro, unfinished: Mutex::default() }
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
        let draft = lock(&self.unfinished).entry(name).or_default().clone();
        let batch = lock(&draft).add(place, self.micro.min(self.global - name.1), example)?;
        if batch.is_some() {
            lock(&self.unfinished).remove(&name);
        }
        meter.lap("batching", "");
        self.mixtures.costs().add(meter.costs);
        Ok(batch.map(|batch| Batch { first_slot: name.1, ..batch }))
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
            self.origins.push(example.origin);
        }
        if self.origins.len() < count {
            return Ok(None);
        }
        let Self { mixtures, targets, origins, .. } = std::mem::take(self);
        Ok(Some(Batch {
            mixtures: Tensor::from_vec(mixtures, (count, channels, samples), &Device::Cpu)?,
            targets: Tensor::from_vec(targets, (count, stems, channels, samples), &Device::Cpu)?,
            origins,
            first_slot: 0,
        }))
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
            draft.add(place, 3, Example { mixture: array![[level]], targets, origin }).unwrap()
        }) else {
            panic!("only the last example completes the batch");
        };
        let values = |tensor: &Tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
        assert_eq!(values(&batch.mixtures), [0.0, 1.0, 2.0]);
        assert_eq!(values(&batch.targets), [10.0, 20.0, 11.0, 21.0, 12.0, 22.0]);
        assert_eq!(batch.origins, ["0", "1", "2"]);
    }
}
