//! Objectives: the parts of a model that each have their own loss, optimizer and schedule.

use std::collections::BTreeSet;

use consort_ops::{Parameters, Precision, Tape, Weights};

use crate::{
    Checkpoint, Error, Optimizer, OptimizerSettings, Pass, Result, Schedule, ScheduleSettings,
    Settings, Task, patterns::matching, shards::Shards,
};

/// One of several losses of a task, such as a GAN's two, with the parameters that it trains.
///
/// A step runs the objectives in the order in which they were added, each on the same batches and on the weights as the
/// earlier objectives updated them. [`Pass::objective`] tells the task which one is running.
pub struct Objective<'a> {
    name: String,
    patterns: Vec<String>,
    settings: Option<(OptimizerSettings, ScheduleSettings)>,
    optimizer: Option<Box<dyn Optimizer + 'a>>,
    schedule: Option<Box<dyn Schedule + 'a>>,
}

impl<'a> Objective<'a> {
    /// An objective that trains the parameters matching `patterns`, such as `generator.*`. By default it gets its own
    /// optimizer and schedule, built from the trainer's settings.
    pub fn new(name: &str, patterns: &[&str]) -> Self {
        let patterns = patterns.iter().map(|&pattern| pattern.to_owned()).collect();
        Self { name: name.to_owned(), patterns, settings: None, optimizer: None, schedule: None }
    }

    /// Uses these optimizer and schedule settings instead of the trainer's.
    pub fn settings(self, optimizer: &OptimizerSettings, schedule: &ScheduleSettings) -> Self {
        Self { settings: Some((optimizer.clone(), schedule.clone())), ..self }
    }

    /// Replaces the optimizer. The learning rate and gradient clipping still come from the settings.
    pub fn optimizer(self, optimizer: impl Optimizer + 'a) -> Self {
        Self { optimizer: Some(Box::new(optimizer)), ..self }
    }

    /// Replaces the schedule.
    pub fn schedule(self, schedule: impl Schedule + 'a) -> Self {
        Self { schedule: Some(Box::new(schedule)), ..self }
    }

    pub(crate) fn build(
        self,
        settings: &Settings,
        model: &Parameters,
        frozen: &BTreeSet<&str>,
    ) -> Result<BuiltObjective<'a>> {
        let (optimizer, schedule) = self
            .settings
            .unwrap_or_else(|| (settings.optimizer.clone(), settings.schedule.clone()));
        optimizer.check()?;
        schedule.check()?;
        let chosen = covered("an objective's pattern", &self.patterns, model)?;
        let mut parameters = Parameters::new();
        for name in chosen.difference(frozen) {
            model.get(name).map_or(Ok(()), |param| parameters.add_trainable(name, &param.var))?;
        }
        Ok(BuiltObjective {
            name: self.name,
            parameters,
            precision: settings.train.precision.on(model.device()),
            base_lr: optimizer.lr,
            max_norm: Some(optimizer.grad_clip).filter(|&norm| norm > 0.0),
            follows_run_length: self.schedule.is_none() && schedule.depends_on_run_length(),
            optimizer: match self.optimizer {
                Some(custom) => custom,
                None => optimizer.build(model)?,
            },
            schedule: self.schedule.unwrap_or_else(|| schedule.build(settings.train.steps)),
        })
    }
}

/// The trainable parameters that match any of `patterns`. `key` names the setting in errors.
pub(crate) fn covered<'a>(
    key: &'static str,
    patterns: &[String],
    parameters: &'a Parameters,
) -> Result<BTreeSet<&'a str>> {
    let names = patterns.iter().map(|pattern| matching(key, pattern, parameters));
    Ok(names.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The parameters that `train.freeze` or the task freezes.
pub(crate) fn frozen<'a>(task: &'a impl Task, settings: &Settings) -> Result<BTreeSet<&'a str>> {
    Ok(&covered("train.freeze", &settings.train.freeze, task.parameters())?
        | &covered("the task's `frozen`", &task.frozen(), task.parameters())?)
}

/// An [`Objective`] with its parameters resolved and its optimizer and schedule built.
pub(crate) struct BuiltObjective<'a> {
    pub(crate) name: String,
    /// The parameters that this objective updates.
    pub(crate) parameters: Parameters,
    precision: Precision,
    base_lr: f64,
    pub(crate) max_norm: Option<f64>,
    pub(crate) follows_run_length: bool,
    pub(crate) optimizer: Box<dyn Optimizer + 'a>,
    pub(crate) schedule: Box<dyn Schedule + 'a>,
}

impl BuiltObjective<'_> {
    pub(crate) fn pass(&self, step: u64) -> Pass<'_> {
        let tape = Tape::recording_for(self.parameters.iter().map(|parameter| &parameter.var));
        Pass {
            step,
            objective: &self.name,
            precision: self.precision,
            surveys: &[],
            micro_batches: 0,
            tape,
        }
    }

    pub(crate) fn lr(&self, step: u64) -> f64 {
        self.base_lr * self.schedule.factor(step)
    }

    /// The optimizer's state, with the objective's name as a prefix of each tensor name.
    pub(crate) fn state(&self) -> Result<Weights> {
        let (prefix, state) = (self.prefix(), self.optimizer.state()?);
        Ok(state.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)).collect())
    }

    /// Restores this rank's part of the optimizer's state from a verified checkpoint.
    pub(crate) fn restore(
        &mut self,
        checkpoint: &Checkpoint,
        model: &Parameters,
        shards: &Shards,
    ) -> Result<()> {
        let (prefix, is_sharded) = (self.prefix(), self.optimizer.is_shardable());
        let is_remote = |name: &str| {
            is_sharded && model.get(name).is_some() && shards.local.get(name).is_none()
        };
        let state = checkpoint.part_of_optimizer_state(|key| {
            key.strip_prefix(&prefix)
                .is_some_and(|key| !key.rsplit_once('.').is_some_and(|(name, _)| is_remote(name)))
        })?;
        let state = state
            .into_iter()
            .map(|(key, tensor)| (key[prefix.len()..].to_owned(), tensor))
            .collect();
        let restored =
            self.optimizer.restore(if is_sharded { &shards.local } else { model }, &state);
        restored.map_err(|error| Error::UnusableCheckpoint {
            path: checkpoint.path().to_owned(),
            problem: error.to_string(),
        })
    }

    fn prefix(&self) -> String {
        if self.name.is_empty() { String::new() } else { format!("{}/", self.name) }
    }
}
