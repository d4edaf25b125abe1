//! What a run reports as it goes.

use std::{collections::BTreeMap, path::PathBuf};

use serde::Serialize;

use crate::{Best, Fault, Metrics, Profile, Times, ValidationRecord};

/// Something that follows a run. Observers are called on rank 0 only, and cannot reach the others.
pub trait Observer {
    /// Hears one event. The run waits meanwhile.
    fn observe(&mut self, event: &Event);
}

impl<F: FnMut(&Event)> Observer for F {
    fn observe(&mut self, event: &Event) {
        self(event);
    }
}

/// A moment in a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// Training is about to begin or go on.
    #[non_exhaustive]
    Started {
        /// The steps that earlier runs have done.
        steps_done: u64,
        /// The steps of the whole run.
        steps: u64,
    },
    /// A step has ended.
    Step(Box<StepRecord>),
    /// A validation item is about to be scored.
    #[non_exhaustive]
    Validating {
        /// Its index.
        item: usize,
        /// The size of the validation set.
        items: usize,
    },
    /// A validation has ended.
    #[non_exhaustive]
    Validated {
        /// Its scores.
        record: ValidationRecord,
        /// Whether it beat every earlier one.
        is_best: bool,
    },
    /// A checkpoint is safely in this folder.
    Saved(PathBuf),
    /// Training is over for now, however it ended, and this is where its time went.
    Ended(Times),
    /// The same by op, if [`Trainer::profile`](crate::Trainer::profile) has asked for it.
    Profiled(Profile),
    /// The run is complete.
    Finished(Summary),
}

/// One step. It serialises as its line of `metrics.jsonl`, with `null` for what is not finite.
///
/// With several objectives, the loss, the rate and the norm are those of the last that ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(tag = "event", rename = "step")]
#[non_exhaustive]
pub struct StepRecord {
    /// Its number, from 1.
    pub step: u64,
    /// The mean loss of the global batch, before the update.
    pub loss: f64,
    /// The learning rate.
    pub lr: f64,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// How long it took, `data_wait` included.
    pub seconds: f64,
    /// The seconds spent waiting for its batches, on the rank that waited longest.
    pub data_wait: f64,
    /// The global batch's fingerprint, in hexadecimal.
    pub batch: String,
    /// The examples in the global batch.
    pub examples: usize,
    /// Their length together, if the task tells it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_secs: Option<f64>,
    /// The loss's named terms.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub terms: Metrics,
    /// The `loss`, `lr` and `grad_norm` of each named objective.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub objectives: BTreeMap<String, Metrics>,
    /// Where the time since the step before went.
    pub time: Times,
    /// Whether it was not finite, and so left the weights alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// Why: the first thing that went bad on each rank where something did.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<Fault>,
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The steps that the run now has.
    pub steps: u64,
    /// How many of them this call did; none if the run was already finished.
    pub new_steps: u64,
    /// Whether `train.early_stop` has ended it before `train.steps`.
    pub has_stopped_early: bool,
    /// The best validation, if any had a finite score.
    pub best: Option<Best>,
    /// The folder of the best checkpoint.
    pub best_checkpoint: Option<PathBuf>,
    /// The folder of the last checkpoint.
    pub last_checkpoint: PathBuf,
}
