//! The training loop.
//!
//! Every rank runs all of it and takes each decision from reduced values. Rank 0 differs only in
//! holding the run's files and observers.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use consort_dist::{Collective, Solo};
use consort_ops::Tape;

use crate::{
    Accumulator, Adam, Batches, Best, Checkpoint, CheckpointStore, Constant, Error, Event,
    Observer, Optimizer, Plateau, Progress, Result, Schedule, ScheduleName, Settings, Share,
    StepRecord, Summary, Task, run_files::RunFiles, validate,
};

/// Trains a [`Task`] in a run folder, from the folder's last checkpoint if it has one.
pub struct Trainer<'a, T> {
    task: &'a T,
    settings: Settings,
    folder: PathBuf,
    config: String,
    collective: &'a dyn Collective,
    optimizer: Box<dyn Optimizer + 'a>,
    schedule: Box<dyn Schedule + 'a>,
    observers: Vec<&'a mut dyn Observer>,
    store: CheckpointStore,
    files: Option<RunFiles>,
    progress: Progress,
}

impl<'a, T: Task> Trainer<'a, T> {
    /// A trainer on one rank, with the optimizer and the schedule that `settings` name.
    pub fn new(task: &'a T, settings: &Settings, folder: &Path) -> Self {
        let plateau = Plateau::new(settings.schedule.patience, settings.schedule.factor);
        Self {
            task,
            settings: settings.clone(),
            folder: folder.to_owned(),
            config: toml::to_string(settings).expect("TOML holds any numbers and names"),
            collective: &Solo,
            optimizer: Box::new(Adam::new(&settings.optimizer)),
            schedule: match settings.schedule.name {
                ScheduleName::Constant => Box::new(Constant),
                ScheduleName::Plateau => Box::new(plateau),
            },
            observers: Vec::new(),
            store: CheckpointStore::of_run(folder),
            files: None,
            progress: Progress::default(),
        }
    }

    /// Makes this one rank of a world, whose ranks all see the run folder.
    pub fn collective(self, collective: &'a dyn Collective) -> Self {
        Self { collective, ..self }
    }

    /// Replaces the optimizer.
    pub fn optimizer(self, optimizer: impl Optimizer + 'a) -> Self {
        Self { optimizer: Box::new(optimizer), ..self }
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
        let Settings { train, validation, checkpoint, .. } = self.settings.clone();
        let is_resumed = self.open()?;
        let steps_done = self.progress.step;
        if steps_done >= train.steps {
            return Ok(self.finish(steps_done));
        }

        let (rank, world_size) = (self.collective.rank(), self.collective.world_size());
        let share = Share { steps: steps_done + 1..=train.steps, rank, world_size };
        let mut batches = self.task.batches(share.clone()).map_err(Error::Task)?;
        self.emit(Event::Started { steps_done, steps: train.steps });
        if validation.at_start && !is_resumed && self.validate()? {
            self.save()?;
        }

        for step in share.steps {
            let record = self.step(step, &mut batches)?;
            let skipped = if record.skipped { self.progress.skipped_in_a_row + 1 } else { 0 };
            (self.progress.step, self.progress.skipped_in_a_row) = (step, skipped);
            self.files.iter_mut().try_for_each(|files| files.log(&record))?;
            self.emit(Event::Step(record));
            if skipped >= train.max_skipped.min(train.steps) {
                return Err(Error::Diverged { step, count: skipped });
            }

            let is_due = |every: u64| step % every == 0 || step == train.steps;
            let is_best = is_due(validation.every) && self.validate()?;
            if is_best || is_due(checkpoint.every) {
                self.save()?;
            }
        }
        Ok(self.finish(steps_done))
    }

    fn step(&mut self, step: u64, batches: &mut Batches<T::Batch>) -> Result<StepRecord> {
        let started = Instant::now();
        let ended_early = || Err(format!("the task's batches ended before step {step}").into());
        let batches = batches.next().unwrap_or_else(ended_early).map_err(Error::Task)?;
        let data_wait = started.elapsed().as_secs_f64();

        // Forward passes move buffers such as running means, so a skipped step must undo that.
        let parameters = self.task.parameters();
        let buffers = parameters.iter().filter(|parameter| !parameter.is_trainable);
        let buffers = buffers.map(|buffer| Ok((&buffer.var, buffer.var.detach().copy()?)));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;

        let mut accumulator = Accumulator::new();
        for batch in batches.micro_batches {
            accumulator.add(self.task.loss(&Tape::recording(), &batch).map_err(Error::Task)?)?;
        }
        let max_norm = Some(self.settings.optimizer.grad_clip).filter(|&norm| norm > 0.0);
        let reduced = accumulator.reduce(parameters, self.collective, max_norm)?;

        let lr = self.settings.optimizer.lr * self.schedule.factor(step);
        let skipped = reduced.gradients.is_none();
        match reduced.gradients {
            Some(gradients) => self.optimizer.step(gradients, lr)?,
            None => buffers.iter().try_for_each(|(buffer, before)| buffer.set(before))?,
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
        })
    }

    /// Returns whether the weights are the best so far.
    fn validate(&mut self) -> Result<bool> {
        let (task, step) = (self.task, self.progress.step);
        let (items, criterion) = (task.validation_items(), task.criterion());
        if items == 0 {
            return Ok(false);
        }
        let record = validate(step, items, self.collective, |item| {
            self.emit(Event::Validating { item, items });
            task.score(item)
        })?;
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

    fn save(&mut self) -> Result<()> {
        self.progress.schedule = self.schedule.state();
        if let Some(files) = &self.files {
            files.sync()?;
            let parameters = self.task.parameters();
            let path =
                self.store.save(&self.progress, parameters, &*self.optimizer, &self.config)?;
            self.store.prune(self.settings.checkpoint.keep)?;
            self.emit(Event::Saved(path));
        }
        Ok(self.collective.barrier()?)
    }

    /// Takes the run folder, and its last checkpoint. Returns whether it had one.
    fn open(&mut self) -> Result<bool> {
        if self.collective.rank() == 0 {
            self.files = Some(RunFiles::claim(&self.folder)?);
        } else {
            self.observers.clear();
        }
        let last = self.store.last()?;
        last.iter().try_for_each(|checkpoint| self.restore(checkpoint))?;
        // Every rank has read the folder before rank 0 changes it.
        self.collective.barrier()?;
        if let Some(files) = &mut self.files
            && self.progress.step < self.settings.train.steps
        {
            self.store.set_aside_after(self.progress.step)?;
            files.begin(&self.config, last.as_ref().map(|last| last.progress().step))?;
        }
        Ok(last.is_some())
    }

    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let path = checkpoint.path();
        let unusable = |problem| Error::UnusableCheckpoint { path: path.to_owned(), problem };
        let parameters = self.task.parameters();
        parameters.load(&checkpoint.weights()?).map_err(|error| unusable(error.to_string()))?;
        self.optimizer.restore(parameters, &checkpoint.optimizer_state()?)?;
        self.progress = checkpoint.progress().clone();
        let restored = self.schedule.restore(&self.progress.schedule);
        restored.map_err(|error| unusable(format!("it is of another schedule ({error})")))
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
        self.emit(Event::Finished(summary.clone()));
        summary
    }

    fn emit(&mut self, event: Event) {
        self.observers.iter_mut().for_each(|observer| observer.observe(&event));
    }
}
