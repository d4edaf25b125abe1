//! `Trainer`, the builder through which a program sets up and starts a run. `run.rs` has the loop.

mod loaded;
mod persistence;
mod run;
mod scoring;
mod update;

use std::path::{Path, PathBuf};

use consort_dist::{Collective, Solo, StopSignals};

use self::run::Run;
use crate::{
    Inputs, Objective, Observer, Optimizer, Result, Schedule, Settings, StepRecord, Summary, Task,
};

/// Trains a [`Task`] in a run folder, from the folder's last checkpoint if it has one.
pub struct Trainer<'a, T> {
    task: &'a T,
    settings: Settings,
    folder: PathBuf,
    config: String,
    inputs: Inputs,
    collective: &'a dyn Collective,
    /// The objective that is trained if none is added.
    whole_model: Objective<'a>,
    objectives: Vec<Objective<'a>>,
    observers: Vec<&'a mut dyn Observer>,
    catches_signals: bool,
    is_profiled: bool,
}

impl<'a, T: Task> Trainer<'a, T> {
    /// A trainer on one rank, with the optimizer and the schedule that `settings` name.
    pub fn new(task: &'a T, settings: &Settings, folder: &Path) -> Self {
        Self {
            task,
            settings: settings.clone(),
            folder: folder.to_owned(),
            config: toml::to_string(settings).expect("TOML holds any numbers and names"),
            inputs: Inputs::default(),
            collective: &Solo,
            whole_model: Objective::new("", &["*"]),
            objectives: Vec::new(),
            observers: Vec::new(),
            catches_signals: true,
            is_profiled: false,
        }
    }

    /// Makes this trainer one rank of a distributed job. All ranks must see the run folder.
    pub fn collective(self, collective: &'a dyn Collective) -> Self {
        Self { collective, ..self }
    }

    /// Replaces the optimizer of a run that has no [`Objective`].
    pub fn optimizer(self, optimizer: impl Optimizer + 'a) -> Self {
        Self { whole_model: self.whole_model.optimizer(optimizer), ..self }
    }

    /// Replaces the schedule of a run that has no [`Objective`].
    pub fn schedule(self, schedule: impl Schedule + 'a) -> Self {
        Self { whole_model: self.whole_model.schedule(schedule), ..self }
    }

    /// Adds one of several objectives.
    pub fn objective(mut self, objective: Objective<'a>) -> Self {
        self.objectives.push(objective);
        self
    }

    /// Adds an observer.
    pub fn observer(mut self, observer: &'a mut dyn Observer) -> Self {
        self.observers.push(observer);
        self
    }

    /// The TOML to keep as `config.toml` in the run and its checkpoints; by default, the settings.
    pub fn config(self, config: String) -> Self {
        Self { config, ..self }
    }

    /// Sets the hashes of the initial weights and the audio. A resumed run warns if the audio has changed.
    pub fn inputs(self, inputs: Inputs) -> Self {
        Self { inputs, ..self }
    }

    /// Whether to time each op. Each rank then writes a trace to `profile/rank-N.json` in the run
    /// folder, and the observers get rank 0's [`Profile`](crate::Profile).
    pub fn profile(self, is_profiled: bool) -> Self {
        Self { is_profiled, ..self }
    }

    /// Leaves SIGINT, SIGTERM, SIGUSR1 and SIGHUP alone, for a program that has its own use for them.
    pub fn ignoring_signals(self) -> Self {
        Self { catches_signals: false, ..self }
    }

    /// Trains until the run has `train.steps` steps, or stops early.
    ///
    /// On SIGINT, SIGTERM, SIGUSR1 or SIGHUP to any rank, the run saves after the current step, and all ranks return
    /// [`Error::Stopped`](crate::Error::Stopped).
    pub fn run(self) -> Result<Summary> {
        let signals = self.catches_signals.then(StopSignals::catch);
        let is_profiled = self.is_profiled;
        Run::new(self, signals)?.train(is_profiled)
    }

    /// Runs `step` again, and writes nothing.
    ///
    /// The replay starts from the newest checkpoint before that step, or else from the task's current weights. Returns
    /// `None` if more than `max_steps` steps would have to be run.
    pub fn replay(self, step: u64, max_steps: u64) -> Result<Option<StepRecord>> {
        Run::new(self, None)?.replay(step, max_steps)
    }
}
