//! The events that a run emits, and the observers that receive them.

use std::{collections::BTreeMap, path::PathBuf};

use serde::Serialize;

use crate::{Best, Metrics, NonFiniteCause, Profile, RankTimes, Times, ValidationRecord};

/// A callback for a run's events. Observers run on rank 0 only, and cannot communicate with other ranks.
pub trait Observer {
    /// Handles one event. Training waits until this returns.
    fn observe(&mut self, event: &Event);
}

impl<F: FnMut(&Event)> Observer for F {
    fn observe(&mut self, event: &Event) {
        self(event);
    }
}

/// Something that happened in a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// Training is about to start or resume.
    #[non_exhaustive]
    Started {
        /// The number of steps completed before this start.
        steps_done: u64,
        /// The total number of steps in the run.
        steps: u64,
    },
    /// A step has ended.
    Step(Box<StepRecord>),
    /// A validation item is about to be scored.
    #[non_exhaustive]
    Validating {
        /// The item's index.
        item: usize,
        /// The size of the validation set.
        items: usize,
    },
    /// A validation has ended.
    #[non_exhaustive]
    Validated {
        /// The validation's scores.
        record: ValidationRecord,
        /// Whether the validation beat every earlier one.
        is_best: bool,
    },
    /// A checkpoint has been written to this folder and synced to disk.
    Saved(PathBuf),
    /// The loop has ended, whether it finished, was stopped or failed. Holds the time spent in each phase.
    Ended(Times),
    /// The time spent in each op, if [`Trainer::profile`](crate::Trainer::profile) has asked for it.
    Profiled(Profile),
    /// The run is complete.
    Finished(Summary),
}

/// The record of one step. It serialises as a line of `metrics.jsonl`, with `null` for NaN and infinities.
///
/// With several objectives, `loss`, `lr` and `grad_norm` are those of the last objective that ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(tag = "event", rename = "step")]
#[non_exhaustive]
pub struct StepRecord {
    /// The step's number, from 1.
    pub step: u64,
    /// The mean loss of the global batch, before the update.
    pub loss: f64,
    /// The learning rate.
    pub lr: f64,
    /// The gradient's norm before clipping.
    pub grad_norm: f64,
    /// The step's duration, including `data_wait`.
    pub seconds: f64,
    /// The longest data wait of any rank, in seconds, capped at this rank's own wait for data and for the other ranks.
    pub data_wait: f64,
    /// A number that identifies the global batch, in hexadecimal, so that runs can be compared.
    pub batch: String,
    /// The number of examples in the global batch.
    pub examples: usize,
    /// The total duration of the examples, if the task reports it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_secs: Option<f64>,
    /// The loss's named terms.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub terms: Metrics,
    /// The `loss`, `lr` and `grad_norm` of each named objective.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub objectives: BTreeMap<String, Metrics>,
    /// The time spent in each phase since the previous step.
    pub time: Times,
    /// Each rank's mean times since they were last given, if there are several ranks. Past 8 ranks, most steps lack them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<RankTimes>,
    /// The rank, if any, that by these times kept the others waiting for over a tenth of the step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub straggler: Option<usize>,
    /// Whether the step had NaN or infinite values, and so did not update the weights.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// For a skipped step, the first NaN or infinite tensor on each rank that had one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<NonFiniteCause>,
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The number of steps that the run has completed in total.
    pub steps: u64,
    /// The number of steps that this call ran; 0 if the run was already finished.
    pub new_steps: u64,
    /// Whether `train.early_stop` ended the run before `train.steps`.
    pub has_stopped_early: bool,
    /// The best validation, if any had a finite score.
    pub best: Option<Best>,
    /// The folder of the best checkpoint.
    pub best_checkpoint: Option<PathBuf>,
    /// The folder of the last checkpoint.
    pub last_checkpoint: PathBuf,
}
