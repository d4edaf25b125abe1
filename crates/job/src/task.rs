//! The traits that a recipe implements: its training examples, its model and loss, and its validation set.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use candle_core::{Device, Tensor};
use consort_data::{Key, PassSampler, Sampler};
use consort_dist::Collective;
use consort_ops::Parameters;
use consort_train::{Clip, Criterion, Loss, Metrics, Objective, Pass};

use crate::{Files, Result, doctor::Audit};

/// One training example.
#[derive(Clone, Debug)]
pub struct Example<T> {
    /// The data that [`Examples::collate`] receives.
    pub value: T,
    /// Where the example came from, for `replay` and for the log of a step with NaN or infinite values.
    pub origin: String,
    /// The duration of the example's audio, so that throughput can be shown in hours of audio.
    pub audio_secs: Option<f64>,
}

/// A training set, like a PyTorch `Dataset` with its `collate_fn`. The loader's threads call it.
pub trait Examples: Send + Sync + 'static {
    /// One example.
    type Value: Clone + Send;
    /// The input of one forward pass.
    type Batch: Send;

    /// The config key that sets the example [length](Examples::lengths). Out-of-memory advice suggests lowering it.
    const LENGTH_KEY: Option<&str> = None;

    /// How many items there are, such as files.
    fn items(&self) -> usize;

    /// Loads an example from the item at index `key.item()`. Derive all randomness from `key`, which acts as its seed.
    fn example(&self, key: Key) -> Result<Example<Self::Value>>;

    /// Adds the next of a micro-batch's `count` examples to the `values` that [`Examples::collate`] will get.
    ///
    /// It is called as soon as the example is ready, so large examples may be merged here while they are in cache.
    fn gather(&self, values: &mut Vec<Self::Value>, value: Self::Value, _count: usize) {
        values.push(value);
    }

    /// Joins the examples of `keys` into a micro-batch on `device`.
    fn collate(
        &self,
        values: Vec<Self::Value>,
        keys: &[Key],
        device: &Device,
    ) -> Result<Self::Batch>;

    /// The example of an item as a batch of one, the same at every validation and for every seed.
    fn fixed_batch(&self, item: usize, device: &Device) -> Result<Self::Batch> {
        let key = Key::new(0, 0, item).with_item(item);
        self.collate(vec![self.example(key)?.value], &[key], device)
    }

    /// The audio clips that `replay` writes for an example, each as `NAME.wav`.
    fn sounds(&self, _value: &Self::Value) -> Result<Vec<Clip>> {
        Ok(Vec::new())
    }

    /// The sampler that chooses each step's keys. By default every epoch has each item once, in a new order.
    fn sampler(&self, seed: u64, global: usize, micro: usize) -> Result<Arc<dyn Sampler>> {
        Ok(Arc::new(PassSampler::new(seed, self.items(), global, micro)?))
    }

    /// The dataset's size in words, such as `12 items`, and a hash of its contents.
    fn identity(&self) -> (String, u64) {
        (format!("{} items", self.items()), 0)
    }

    /// Named facts about the data, by default its [identity](Examples::identity). All ranks must agree on them, and a
    /// resumed run reports any that have changed.
    fn facts(&self) -> BTreeMap<String, String> {
        let (size, hash) = self.identity();
        [(crate::WHOLE_SET.into(), format!("{size} (hash {hash:016x})"))].into()
    }

    /// The batch size and the largest micro-batch size, if they do not come from `batch.global`.
    fn batch_size(&self) -> Option<[usize; 2]> {
        None
    }

    /// The micro-batch size if `batch.micro` is unset. It never depends on the devices, so that they change no result.
    fn default_micro(&self, global: usize) -> usize {
        global
    }

    /// The example lengths that may be tried when measuring memory use: the configured length first, then shorter ones.
    fn lengths(&self) -> Vec<usize> {
        vec![1]
    }

    /// A worst-case micro-batch for measuring memory use: `micro` examples of one of the [lengths](Examples::lengths).
    /// By default it repeats the example for `key`.
    fn trial_batch(
        &self,
        key: Key,
        micro: usize,
        _length: usize,
        device: &Device,
    ) -> Result<Self::Batch> {
        self.collate(vec![self.example(key)?.value; micro], &vec![key; micro], device)
    }
}

/// A model with its loss and its data.
pub trait DataTask: Validation {
    /// The type of the training set.
    type Examples: Examples;

    /// The training set.
    fn examples(&self) -> Arc<Self::Examples>;

    /// The variables to train and to save.
    fn parameters(&self) -> &Parameters;

    /// Computes the loss of one micro-batch; see [`Task::loss`](consort_train::Task::loss).
    fn loss(&self, pass: &Pass, batch: &<Self::Examples as Examples>::Batch) -> Result<Loss>;

    /// The objectives (losses that each have their own parameters and optimizer), if there are several, as in a GAN.
    fn objectives(&self) -> Vec<Objective<'static>> {
        Vec::new()
    }

    /// Glob patterns for the names of the parameters that are never updated.
    fn frozen(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether the loss of a micro-batch of this size depends on the step's other micro-batches.
    fn needs_survey(&self, _micro: usize) -> bool {
        false
    }

    /// What the other micro-batches' losses need from this one; see [`Task::survey`](consort_train::Task::survey).
    fn survey(
        &self,
        _pass: &Pass,
        _batch: &<Self::Examples as Examples>::Batch,
    ) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }

    /// A micro-batch's tensors by name, which are searched for NaN or infinite values when a step has any.
    fn inputs(&self, _batch: &<Self::Examples as Examples>::Batch) -> Vec<(String, Tensor)> {
        Vec::new()
    }

    /// The task's audio files. A run notices when they change, and the doctor decodes them.
    fn files(&self) -> Files<'_> {
        Files::default()
    }

    /// Logs a summary of the model and the data.
    fn describe(&self) {
        let millions = self.parameters().trainable_elements() as f64 / 1e6;
        tracing::info!("model: {millions:.2} million parameters");
        let (train, valid) = (self.examples().identity().0, self.items());
        tracing::info!("data: {train} to train on, {valid} to validate on");
    }

    /// Runs slow checks before the first step. It is skipped when the run has no steps left.
    fn prepare(&self, _world: &dyn Collective) -> Result<()> {
        Ok(())
    }

    /// Looks for problems in the data, for the `doctor` command.
    fn audit(&self, audit: &mut Audit) -> Result<()> {
        audit.recordings(&self.files())
    }
}

/// A validation set, and the previews that follow each validation.
pub trait Validation {
    /// The number of validation items. With none, a run is not validated.
    fn items(&self) -> usize;

    /// The scores of one item. Each is averaged over the items that have it.
    fn score(&self, item: usize) -> Result<Metrics>;

    /// The item's name in logs and tables.
    fn name(&self, item: usize) -> String {
        format!("item {item}")
    }

    /// How long an item takes to score, in any unit. It is used to balance the validation work across ranks.
    fn cost(&self, _item: usize) -> u64 {
        1
    }

    /// Identifies the validation set. If it differs when a run resumes, the best checkpoint is chosen again.
    fn fingerprint(&self) -> u64 {
        (0..self.items()).fold(Key::new(0, 0, 0), |key, item| key.stage(&self.name(item))).value()
    }

    /// The score that picks the best checkpoint and drives the learning-rate schedule.
    fn criterion(&self) -> Criterion {
        Criterion::Lowest("loss".into())
    }

    /// Adjusts the mean scores, for a metric that is not simply the mean of the scores `by_item`.
    fn revise_means(&self, _means: &mut Metrics, _by_item: &[Metrics]) {}

    /// Short audio clips for the report.
    fn clips(&self) -> Result<Vec<Clip>> {
        Ok(Vec::new())
    }

    /// How many preview files other than audio clips, such as videos, to write after a validation.
    fn samples(&self) -> usize {
        0
    }

    /// Writes one of those preview files into the run's `samples/step-N` folder.
    fn write_sample(&self, _index: usize, _folder: &Path) -> Result<()> {
        Ok(())
    }
}
