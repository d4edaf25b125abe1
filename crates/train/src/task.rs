//! What the loop needs to know about the thing that it trains.

use std::{collections::BTreeMap, ops::RangeInclusive};

use consort_ops::{Parameters, Tape, Traced};

/// A result whose error is the task's own.
pub type TaskResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Scores by name, such as `sdr` and `sdr/vocals`.
pub type Metrics = BTreeMap<String, f64>;

/// One rank's micro-batches, step after step.
pub type Batches<'a, B> = Box<dyn Iterator<Item = TaskResult<StepBatches<B>>> + 'a>;

/// A model with its data and its loss. It never sees the optimizer or the other ranks.
pub trait Task {
    /// The input of one forward pass.
    type Batch;

    /// The variables to train and to save.
    fn parameters(&self) -> &Parameters;

    /// This rank's micro-batches for each step of `share`.
    ///
    /// A step's examples must depend on the seed and the step alone, and not on where the
    /// iterator began: that is what makes a resumed run equal an unbroken one.
    fn batches(&self, share: Share) -> TaskResult<Batches<'_, Self::Batch>>;

    /// One forward pass. Ordinary Candle code can end with `tape.trace(&loss)`.
    fn loss(&self, tape: &Tape, batch: &Self::Batch) -> TaskResult<Loss>;

    /// How many items the validation set has; with none, the run is not validated.
    fn validation_items(&self) -> usize {
        0
    }

    /// How long an item takes to score, in any unit, so that the ranks get equal shares.
    fn validation_cost(&self, _item: usize) -> u64 {
        1
    }

    /// Identifies the validation set. If a resumed run has another, its best is chosen anew.
    fn validation_fingerprint(&self) -> u64 {
        0
    }

    /// The scores of one validation item. The loop averages each over the items that have it.
    fn score(&self, item: usize) -> TaskResult<Metrics> {
        Err(format!("the task has validation items, but no `score` for item {item}").into())
    }

    /// The score that picks the best checkpoint and drives the schedule.
    fn criterion(&self) -> Criterion {
        Criterion::Lowest("loss".to_owned())
    }
}

/// The part of a run's data that one rank is asked for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// The steps, which count from 1.
    pub steps: RangeInclusive<u64>,
    /// The rank that asks.
    pub rank: usize,
    /// The number of ranks that each step's micro-batches are dealt to.
    pub world_size: usize,
}

/// One rank's micro-batches for one step.
#[derive(Debug)]
pub struct StepBatches<B> {
    pub(crate) micro_batches: Vec<B>,
    pub(crate) fingerprint: u64,
}

impl<B> StepBatches<B> {
    /// `fingerprint` identifies the whole global batch, and is logged so that runs can be compared.
    pub fn new(micro_batches: Vec<B>, fingerprint: u64) -> Self {
        Self { micro_batches, fingerprint }
    }
}

/// A micro-batch's loss with its weight, so that micro-batches of any sizes add up to the exact
/// mean of the global batch.
#[derive(Debug)]
pub struct Loss {
    pub(crate) value: Traced,
    /// What turns `value` into a sum.
    pub(crate) factor: f64,
    pub(crate) weight: f64,
    pub(crate) examples: usize,
}

impl Loss {
    /// A loss that is a mean over `examples` examples of equal weight.
    pub fn mean_of(mean: Traced, examples: usize) -> Self {
        Self { value: mean, factor: examples as f64, weight: examples as f64, examples }
    }

    /// A loss that is a sum of `weight` terms, such as valid frames, from `examples` examples.
    pub fn sum_of(sum: Traced, weight: f64, examples: usize) -> Self {
        Self { value: sum, factor: 1.0, weight, examples }
    }
}

/// A metric's name, and which end of it is good.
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

    /// `score`, turned so that higher is better.
    pub(crate) fn merit(&self, score: f64) -> f64 {
        if matches!(self, Self::Highest(_)) { score } else { -score }
    }
}
