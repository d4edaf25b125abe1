//! The `Task` trait: the model, data, loss and validation that the training loop calls.

use std::{
    collections::BTreeMap,
    ops::{Deref, RangeInclusive},
    path::Path,
};

use candle_core::Tensor;
use consort_dist::Background;
use consort_ops::{Parameters, Precision, Tape};

use crate::{Clip, Demand, Loss};

/// A result whose error is the task's own.
pub type TaskResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Metric values by name, such as `sdr` and `sdr/vocals`.
pub type Metrics = BTreeMap<String, f64>;

/// An iterator over one rank's micro-batches, with one item per step.
pub type Batches<'a, B> = Box<dyn Iterator<Item = TaskResult<StepBatches<B>>> + 'a>;

/// A model with its data and its loss. It never sees the optimizer or the other ranks.
///
/// A task built on `consort-job` implements that crate's three smaller traits instead, which provide this one.
pub trait Task {
    /// The input of one forward pass.
    type Batch;

    // The model and its loss.

    /// The variables to train and to save.
    fn parameters(&self) -> &Parameters;

    /// One forward pass. Ordinary Candle code can end with `pass.trace(&loss)`.
    ///
    /// The loss must depend only on the weights, the batch and `pass`, since a step with NaN or infinite values is run
    /// again to find the cause. The forward pass may change buffers, but no trainable weight.
    fn loss(&self, pass: &Pass, batch: &Self::Batch) -> TaskResult<Loss>;

    /// Whether a micro-batch's loss depends on the step's other micro-batches, as a loss that ranks examples does. All
    /// ranks must return the same value.
    fn needs_survey(&self) -> bool {
        false
    }

    /// An extra forward pass, run only if [`Task::needs_survey`] is true. It runs on all of a step's micro-batches
    /// first. [`Task::loss`] can then read the results from all ranks in [`Pass::surveys`].
    fn survey(&self, _pass: &Pass, _batch: &Self::Batch) -> TaskResult<Vec<u8>> {
        Ok(Vec::new())
    }

    /// Patterns, such as `encoder.*`, of the parameters that are never updated.
    fn frozen(&self) -> Vec<String> {
        Vec::new()
    }

    /// Patterns of the parameters that may get no gradient. If any other parameter gets none in the first steps, the
    /// run fails.
    fn optional(&self) -> Vec<String> {
        Vec::new()
    }

    // The data.

    /// This rank's micro-batches for each step of `share`.
    ///
    /// A step's examples must depend on the seed and the step alone, and not on where the iterator began: that is what
    /// makes a resumed run equal an uninterrupted one. For the same bits on any number of ranks, each rank must take
    /// consecutive micro-batches, with rank 0 first, as `consort_data::Plan::share` does.
    fn batches(&self, share: Share) -> TaskResult<Batches<'_, Self::Batch>>;

    /// A micro-batch's input tensors by name, which are searched for NaN or infinite values if its step is skipped.
    fn inputs(&self, _batch: &Self::Batch) -> Vec<(String, Tensor)> {
        Vec::new()
    }

    /// Where each example of a micro-batch is from, for the log of a skipped step.
    fn examples(&self, _batch: &Self::Batch) -> Vec<String> {
        Vec::new()
    }

    /// Facts about the training data by name, such as each file's length. The ranks must agree on
    /// them, and a resumed run shows those that have changed.
    fn data_facts(&self) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    /// A callback that says what the loader is reading, shown if the job hangs. Called after [`Task::batches`].
    fn loading(&self) -> Option<Background> {
        None
    }

    /// A description of where the loader's time goes, for the warning that a run waits for its data.
    fn loading_cost(&self, _demand: Demand) -> Option<String> {
        None
    }

    // Validation.

    /// How many items the validation set has; with none, the run is not validated.
    fn validation_items(&self) -> usize {
        0
    }

    /// How long an item takes to score, in any unit, so that the ranks get equal shares.
    fn validation_cost(&self, _item: usize) -> u64 {
        1
    }

    /// An item's name, for the list of worst items.
    fn validation_name(&self, item: usize) -> String {
        format!("item {item}")
    }

    /// Identifies the validation set. If it changes when a run resumes, the best score is reset.
    fn validation_fingerprint(&self) -> u64 {
        0
    }

    /// The scores of one validation item. The loop averages each over the items that have it.
    ///
    /// The terminal and the report take `input_NAME` for the score `NAME` of the model's input, and `NAME_improvement`
    /// for their difference.
    fn score(&self, item: usize) -> TaskResult<Metrics> {
        Err(format!("the task has validation items, but no `score` for item {item}").into())
    }

    /// Adjusts a validation's mean scores, for a metric that is not simply a mean of the scores `by_item`.
    fn revise_means(&self, _means: &mut Metrics, _by_item: &[Metrics]) {}

    /// The metric that picks the best checkpoint and drives the plateau schedule and early stopping.
    fn criterion(&self) -> Criterion {
        Criterion::Lowest("loss".to_owned())
    }

    // Previews after each validation.

    /// Short audio clips for the report and TensorBoard, made on rank 0 after each validation.
    fn clips(&self) -> TaskResult<Vec<Clip>> {
        Ok(Vec::new())
    }

    /// The number of sample files, such as synthesised speech, to write after each validation.
    fn samples(&self) -> usize {
        0
    }

    /// Writes sample file `index` into `folder`, which is the run's `samples/step-N`. The ranks share the work, and use
    /// the EMA weights if there are any. A failure is only a warning.
    fn write_sample(&self, index: usize, _folder: &Path) -> TaskResult<()> {
        Err(format!("the task has samples, but no `write_sample` for number {index}").into())
    }
}

/// The context of one forward pass. It dereferences to the gradient tape.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pass<'a> {
    /// The step, from 1.
    pub step: u64,
    /// The name of the [`Objective`](crate::Objective); empty if the trainer was given none.
    pub objective: &'a str,
    /// The precision from `train.precision`. Run the network inside `precision.scope(..)`, and the loss outside it.
    pub precision: Precision,
    /// What [`Task::survey`] returned for each of the step's micro-batches on all ranks, in order. Empty in a
    /// forward pass that only measures memory, or looks for the cause of a NaN.
    pub surveys: &'a [Vec<u8>],
    /// The number of this rank's micro-batches in the step; 0 when measuring memory or looking for a NaN.
    pub micro_batches: usize,
    pub(crate) tape: Tape,
}

impl Deref for Pass<'_> {
    type Target = Tape;

    fn deref(&self) -> &Tape {
        &self.tape
    }
}

/// The part of a run's data that one rank is asked for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// The steps, which count from 1.
    pub steps: RangeInclusive<u64>,
    /// The rank that the batches are for.
    pub rank: usize,
    /// The number of ranks that share each step's micro-batches.
    pub world_size: usize,
}

/// One rank's micro-batches for one step.
#[derive(Debug)]
pub struct StepBatches<B> {
    pub(crate) micro_batches: Vec<B>,
    pub(crate) fingerprint: u64,
    pub(crate) audio_secs: Option<f64>,
}

impl<B> StepBatches<B> {
    /// `fingerprint` identifies the whole global batch, and is logged so that runs can be compared.
    pub fn new(micro_batches: Vec<B>, fingerprint: u64) -> Self {
        Self { micro_batches, fingerprint, audio_secs: None }
    }

    /// Sets the total duration of these micro-batches' examples, so that speed can be shown in hours of audio.
    pub fn with_audio_secs(self, audio_secs: f64) -> Self {
        Self { audio_secs: Some(audio_secs), ..self }
    }
}

/// A metric's name, and whether higher or lower is better.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Criterion {
    /// Higher is better.
    Highest(String),
    /// Lower is better.
    Lowest(String),
}

impl Criterion {
    /// The metric's name.
    pub fn metric(&self) -> &str {
        let (Self::Highest(metric) | Self::Lowest(metric)) = self;
        metric
    }

    /// A criterion for another metric, with the same direction.
    pub(crate) fn of_metric(&self, metric: &str) -> Self {
        match self {
            Self::Highest(_) => Self::Highest(metric.to_owned()),
            Self::Lowest(_) => Self::Lowest(metric.to_owned()),
        }
    }

    /// `score`, negated if lower is better, so that higher always wins.
    pub(crate) fn merit(&self, score: f64) -> f64 {
        if matches!(self, Self::Highest(_)) { score } else { -score }
    }
}
