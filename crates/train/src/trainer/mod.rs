//! The training loop.
//!
//! Every rank runs all of it and takes each decision from reduced values. Rank 0 differs only in
//! holding the run's files and observers.

mod persistence;

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use consort_dist::{Collective, Solo};
use consort_ops::Tape;

use crate::{
    Accumulator, Batches, Best, CheckpointStore, Error, Event, Observer, Optimizer, Progress,
    Result, Schedule, Settings, Share, StepBatches, StepRecord, Summary, Task, agreement,
    buffers::BufferUpdate, exchange::gather, run_files::RunFiles, validate,
};

/// The most steps between two comparisons of the ranks' weights. Each checkpoint has one too.
const AGREEMENT_EVERY: u64 = 100;

/// Trains a [`Task`] in a run folder, from the folder's last checkpoint if it has one.
pub struct Trainer<'a, T> {
    task: &'a T,
    settings: Settings,
    folder: PathBuf,
    config: String,
    collective: &'a dyn Collective,
    /// Unless it is replaced, it is built when the run starts.
    optimizer: Option<Box<dyn Optimizer + 'a>>,
    schedule: Box<dyn Schedule + 'a>,
    observers: Vec<&'a mut dyn Observer>,
    store: CheckpointStore,
    files: Option<RunFiles>,
    progress: Progress,
    saved_step: Option<u64>,
}

impl<'a, T: Task> Trainer<'a, T> {
    /// A trainer on one rank, with the optimizer and the schedule that `settings` name.
    pub fn new(task: &'a T, settings: &Settings, folder: &Path) -> Self {
        Self {
            task,
            settings: settings.clone(),
            folder: folder.to_owned(),
            config: toml::to_string(settings).expect("TOML holds any numbers and names"),
            collective: &Solo,
            optimizer: None,
            schedule: settings.schedule.build(settings.train.steps),
            observers: Vec::new(),
            store: CheckpointStore::of_run(folder),
            files: None,
            progress: Progress::default(),
            saved_step: None,
        }
    }

    /// Makes this one rank of a world, whose ranks all see the run folder.
    pub fn collective(self, collective: &'a dyn Collective) -> Self {
        Self { collective, ..self }
    }

    /// Replaces the optimizer.
    pub fn optimizer(self, optimizer: impl Optimizer + 'a) -> Self {
        Self { optimizer: Some(Box::new(optimizer)), ..self }
    }

    /// Replaces the schedule.
    pub fn schedule(self, schedule: impl Schedule + 'a) -> Self {
        Self { schedule: Box::new(schedule), ..self }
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

    /// Trains until the run has `train.steps` steps.
    pub fn run(mut self) -> Result<Summary> {
        self.settings.check()?;
        if self.optimizer.is_none() {
            self.optimizer = Some(self.settings.optimizer.build(self.task.parameters())?);
        }
        let Settings { train, validation, checkpoint, .. } = self.settings.clone();
        self.open()?;
        self.check_agreement()?;
        let steps_done = self.progress.step;
        if self.progress.owes_validation {
            self.validate()?;
            self.checkpoint()?;
        }
        if steps_done >= train.steps {
            return Ok(self.finish(steps_done));
        }

        let (rank, world_size) = (self.collective.rank(), self.collective.world_size());
        let share = Share { steps: steps_done + 1..=train.steps, rank, world_size };
        let mut batches = self.task.batches(share.clone()).map_err(Error::Task)?;
        self.emit(Event::Started { steps_done, steps: train.steps });
        if validation.at_start && self.saved_step.is_none() && self.validate()? {
            self.checkpoint()?;
        }

        for step in share.steps {
            let record = self.step(step, &mut batches)?;
            let skipped = if record.skipped { self.progress.skipped_in_a_row + 1 } else { 0 };
            (self.progress.step, self.progress.skipped_in_a_row) = (step, skipped);
            self.files.iter_mut().try_for_each(|files| files.log(&record))?;
            self.emit(Event::Step(record));
            // A run that ends on skipped steps cannot show that it would have recovered.
            let is_last = step == train.steps;
            if skipped >= train.max_skipped.min(if is_last { step.min(2) } else { u64::MAX }) {
                return Err(Error::Diverged { step, count: skipped });
            }

            let is_due = |every: u64| step % every == 0 || is_last;
            let is_best = is_due(validation.every) && self.validate()?;
            // Weights that give no finite step must not push healthy checkpoints out.
            if is_best || is_last || (is_due(checkpoint.every) && skipped == 0) {
                self.checkpoint()?;
            } else if is_due(AGREEMENT_EVERY) {
                self.check_agreement()?;
            }
        }
        Ok(self.finish(steps_done))
    }

    fn load(
        &mut self,
        step: u64,
        batches: &mut Batches<T::Batch>,
    ) -> Result<StepBatches<T::Batch>> {
        self.collective.announce(step, "waiting for data");
        let ended_early = || Err(format!("the task's batches ended before step {step}").into());
        let loaded = batches.next().unwrap_or_else(ended_early);
        let fingerprints =
            gather(self.collective, &loaded.as_ref().ok().map(|own| own.fingerprint))?;
        if fingerprints.contains(&None) {
            self.save_before_failing(loaded.is_err())?;
        } else if let Some(rank) = fingerprints.iter().position(|own| *own != fingerprints[0]) {
            let difference = format!("rank {rank} drew another global batch than rank 0");
            return Err(Error::Disagreement { step, difference });
        }
        loaded.map_err(Error::Task)
    }

    /// Keeps the steps so far when some rank cannot read its data. It returns on those ranks, to
    /// let them say why; the others wait here for the end of the job.
    fn save_before_failing(&mut self, has_failed_here: bool) -> Result<()> {
        self.collective.announce(self.progress.step, "stopping");
        if self.progress.step > 0 {
            self.checkpoint()?;
        }
        if has_failed_here { Ok(()) } else { Ok(self.collective.barrier()?) }
    }

    fn step(&mut self, step: u64, batches: &mut Batches<T::Batch>) -> Result<StepRecord> {
        let started = Instant::now();
        let batches = self.load(step, batches)?;
        let data_wait = started.elapsed().as_secs_f64();

        let parameters = self.task.parameters();
        let (mut accumulator, mut buffers) = (Accumulator::new(), BufferUpdate::begin(parameters)?);
        for batch in batches.micro_batches {
            self.collective.announce(step, "computing gradients");
            accumulator.add(self.task.loss(&Tape::recording(), &batch).map_err(Error::Task)?)?;
            buffers.collect()?;
        }
        let max_norm = Some(self.settings.optimizer.grad_clip).filter(|&norm| norm > 0.0);
        let reduced = accumulator.reduce(parameters, self.collective, max_norm)?;

        let lr = self.settings.optimizer.lr * self.schedule.factor(step);
        let update = reduced.gradients.zip(buffers.reduce(self.collective)?);
        let skipped = update.is_none();
        if let Some((gradients, buffers)) = update {
            self.optimizer.as_mut().expect("`run` has built it").step(gradients, lr)?;
            buffers.iter().try_for_each(|(buffer, value)| buffer.set(value))?;
        }
        Ok(StepRecord {
            step,
            loss: reduced.loss,
            lr,
            grad_norm: reduced.grad_norm,
            seconds: started.elapsed().as_secs_f64(),
            data_wait,
            batch: format!("{:016x}", batches.fingerprint),
            examples: reduced.examples,
            skipped,
            non_finite_ranks: reduced.non_finite_ranks,
        })
    }

    /// Returns whether the weights are the best so far.
    fn validate(&mut self) -> Result<bool> {
        let (task, step) = (self.task, self.progress.step);
        let (items, criterion) = (task.validation_items(), task.criterion());
        if std::mem::take(&mut self.progress.owes_validation) {
            self.saved_step = None;
        }
        if items == 0 {
            return Ok(false);
        }
        let costs: Vec<u64> = (0..items).map(|item| task.validation_cost(item)).collect();
        let mut failure = None;
        let record = validate(step, &costs, self.collective, |item| {
            self.collective.announce(step, &format!("validating item {} of {items}", item + 1));
            self.emit(Event::Validating { item, items });
            let scores =
                failure.is_none().then(|| task.score(item).map_err(|error| failure = Some(error)));
            Ok(scores.and_then(Result::ok).unwrap_or_default())
        })?;
        if gather(self.collective, &failure.is_some())?.contains(&true) {
            self.progress.owes_validation = true;
            self.save_before_failing(failure.is_some())?;
            return Err(Error::Task(
                failure.unwrap_or_else(|| "another rank cannot validate".into()),
            ));
        }
        let metric = criterion.metric().to_owned();
        let Some(&score) = record.metrics.get(&metric) else {
            let names: Vec<_> = record.metrics.keys().collect();
            let problem =
                format!("the task's criterion is `{metric}`, but its scores are {names:?}");
            return Err(Error::Task(problem.into()));
        };

        // Only the regular ones count, so that a run that was extended equals one that was not.
        if step > 0 && step % self.settings.validation.every == 0 {
            self.schedule.observe(criterion.merit(score));
        }
        let beats = |best: &Best| criterion.merit(score) > criterion.merit(best.score);
        let is_best = score.is_finite() && self.progress.best.as_ref().is_none_or(beats);
        if is_best {
            self.progress.best = Some(Best { step, metric, score });
        }
        self.files.iter_mut().try_for_each(|files| files.log(&record))?;
        self.emit(Event::Validated { record, is_best });
        Ok(is_best)
    }

    /// Saves weights that all ranks agree on.
    fn checkpoint(&mut self) -> Result<()> {
        self.check_agreement()?;
        self.save()?;
        Ok(self.collective.barrier()?)
    }

    fn check_agreement(&self) -> Result<()> {
        let step = self.progress.step;
        let config = self.config.lines().map(|line| ("a line of the config", format!("`{line}`")));
        let facts = [
            ("Consort's version", env!("CARGO_PKG_VERSION").to_owned()),
            ("the step", step.to_string()),
            ("the validation set", self.progress.scoring.clone()),
            ("the schedule's factor", self.schedule.factor(step + 1).to_string()),
        ];
        let facts = facts.into_iter().chain(config).map(|(name, value)| (name.to_owned(), value));
        agreement::check(self.collective, step, facts.collect(), self.task.parameters())
    }

    fn finish(&mut self, steps_before: u64) -> Summary {
        let Progress { step, best, .. } = self.progress.clone();
        let summary = Summary {
            steps: step,
            new_steps: step - steps_before,
            best_checkpoint: best.as_ref().map(|best| self.store.path(best.step)),
            best,
            last_checkpoint: self.store.path(step),
        };
        self.files.iter_mut().for_each(RunFiles::finish);
        self.emit(Event::Finished(summary.clone()));
        summary
    }

    fn emit(&mut self, event: Event) {
        self.observers.iter_mut().for_each(|observer| observer.observe(&event));
    }
}
