//! The training loop.
//!
//! Every rank runs the whole loop and takes each decision from gathered values. Rank 0 differs only in holding the
//! run's files and observers.

use std::{
    ops::RangeInclusive,
    path::PathBuf,
    time::{Duration, Instant},
};

use consort_dist::{Collective, StopSignal, StopSignals, SumOrder};
use consort_ops::{CoreTimes, Profiler};

use super::{Trainer, loaded::Loaded, update::Update};
use crate::{
    Batches, CheckpointStore, Demand, Error, Event, Inputs, Metrics, MovingAverage, Observer,
    Progress, RankTimes, Reduced, Result, Settings, Share, StepRecord, Summary, Task,
    checkpoint::Saver,
    connect,
    data_wait::DataWaitMonitor,
    exchange::{Float, combine},
    objective::{BuiltObjective, covered, frozen},
    profile::Profiling,
    rank_times::{RankMeans, StragglerMonitor, straggler},
    run_files::RunFiles,
    shards::Shards,
    times::{Phase, Stopwatch},
};

/// The most steps between two comparisons of the ranks' weights. They are also compared at each checkpoint.
const AGREEMENT_EVERY: u64 = 100;
/// Every parameter must get a gradient within this many steps.
const STEPS_TO_GET_GRADIENT: u64 = 5;
/// A run fails after this many steps in a row with a zero gradient.
const MAX_ZERO_GRAD_STEPS: u64 = 25;
/// Each rank's times are logged at every step for this many ranks, and less often for more, to keep the log short.
const RANKS_PER_STEP: usize = 8;

pub(super) struct Run<'a, T> {
    pub(super) task: &'a T,
    pub(super) settings: Settings,
    pub(super) folder: PathBuf,
    pub(super) config: String,
    pub(super) inputs: Inputs,
    pub(super) collective: &'a dyn Collective,
    pub(super) objectives: Vec<BuiltObjective<'a>>,
    pub(super) shards: Shards<'a>,
    /// The EMA of this rank's parameters.
    pub(super) average: Option<MovingAverage>,
    pub(super) observers: Vec<&'a mut dyn Observer>,
    pub(super) signals: Option<StopSignals>,
    pub(super) store: CheckpointStore,
    /// Declared before `files`, so that it drops first and the folder stays locked until the last write ends.
    pub(super) saver: Saver,
    pub(super) files: Option<RunFiles>,
    pub(super) progress: Progress,
    pub(super) saved_step: Option<u64>,
    pub(super) saved_at: Instant,
    pub(super) stopwatch: Stopwatch,
    profiling: Option<Profiling>,
    waits: DataWaitMonitor,
    stragglers: StragglerMonitor,
    /// This rank's times since they were last logged.
    unlogged: RankMeans,
}

impl<'a, T: Task> Run<'a, T> {
    pub(super) fn new(trainer: Trainer<'a, T>, signals: Option<StopSignals>) -> Result<Self> {
        let Trainer { task, settings, folder, config, collective, mut objectives, .. } = trainer;
        settings.check()?;
        let (parameters, decay) = (task.parameters(), settings.ema.decay);
        let frozen = frozen(task, &settings)?;
        let excused = &frozen | &covered("the task's `optional`", &task.optional(), parameters)?;
        let names = || parameters.trainable().map(|parameter| parameter.name.as_str());
        if names().all(|name| frozen.contains(name)) {
            let problem = "leaves no parameter to train".to_owned();
            return Err(Error::Setting { key: "train.freeze", problem });
        }
        if objectives.is_empty() {
            objectives.push(trainer.whole_model);
        }
        let objectives = objectives.into_iter().map(|it| it.build(&settings, parameters, &frozen));
        let objectives = objectives.collect::<Result<Vec<_>>>()?;
        if let Some(twice) = (1..objectives.len())
            .find(|&at| objectives[..at].iter().any(|it| it.name == objectives[at].name))
        {
            return Err(Error::Task(
                format!("two objectives are named `{}`", objectives[twice].name).into(),
            ));
        }
        let unreached = names().filter(|name| !excused.contains(name)).map(str::to_owned);
        let trained = Vec::from_iter(objectives.iter().map(|objective| &objective.parameters));
        let shards = Shards::new(parameters, &trained, collective)?;
        Ok(Self {
            objectives,
            average: (decay > 0.0).then(|| MovingAverage::new(&shards.local, decay)).transpose()?,
            shards,
            observers: if collective.rank() == 0 { trainer.observers } else { Vec::new() },
            store: CheckpointStore::of_run(&folder),
            saver: Saver::default(),
            files: None,
            progress: Progress {
                unreached: unreached.collect(),
                inputs: trainer.inputs.clone(),
                ..Progress::default()
            },
            inputs: trainer.inputs,
            saved_step: None,
            saved_at: Instant::now(),
            stopwatch: Stopwatch::start(),
            profiling: None,
            waits: DataWaitMonitor::default(),
            stragglers: StragglerMonitor::default(),
            unlogged: RankMeans::default(),
            task,
            settings,
            folder,
            config,
            collective,
            signals,
        })
    }

    pub(super) fn train(mut self, is_profiled: bool) -> Result<Summary> {
        connect(self.collective, self.task.parameters().device())?;
        self.open()?;
        let steps_done = self.progress.step;
        self.collective.announce(steps_done, "starting");
        if self.has_work() {
            let (rank, device) = (self.collective.rank(), self.task.parameters().device());
            let precision = device.is_cpu().then(|| self.settings.train.precision.on(device));
            self.profiling = is_profiled.then(|| Profiling::start(&self.folder, rank, precision));
            self.stopwatch = Stopwatch::start();
            self.emit(Event::Started { steps_done, steps: self.settings.train.steps });
            let outcome = self.all_steps().and_then(|()| self.finish_saving());
            self.emit(Event::Ended(self.stopwatch.total));
            if let Some(profile) = self.profiling.take().and_then(Profiling::finish) {
                self.emit(Event::Profiled(profile));
            }
            outcome?;
        } else if self.has_diverged() {
            return Err(self.divergence());
        }
        Ok(self.finish(steps_done))
    }

    fn all_steps(&mut self) -> Result<()> {
        let Settings { train, validation, checkpoint, .. } = self.settings.clone();
        let steps_done = self.progress.step;
        let mut batches = self.batches(steps_done + 1..=train.steps)?;
        if self.progress.owes_validation {
            self.validate()?;
            self.checkpoint()?;
        } else if validation.at_start && self.saved_step.is_none() && self.validate()? {
            self.checkpoint()?;
        }

        let mut zero_steps = 0;
        while self.has_work() {
            let step = self.progress.step + 1;
            let record = self.step(step, &mut batches)?;
            self.files.iter_mut().try_for_each(|files| files.log(&record))?;
            let norms = record.objectives.values().map(|values| values["grad_norm"]);
            let is_zero = norms.chain([record.grad_norm]).all(|norm| norm == 0.0);
            zero_steps = if is_zero { zero_steps + 1 } else { 0 };
            self.emit(Event::Step(record.into()));
            if self.has_diverged() {
                return self.save_and_fail(self.divergence());
            }
            let is_last = step == train.steps;
            if (step >= STEPS_TO_GET_GRADIENT || is_last) && !self.progress.unreached.is_empty() {
                return Err(Error::CutGradient {
                    names: self.progress.unreached.clone(),
                    steps: step,
                });
            }

            if zero_steps >= MAX_ZERO_GRAD_STEPS.min(train.steps).max(2) {
                return Err(Error::ZeroGradient { step, count: zero_steps });
            }

            let is_due = |every| step.is_multiple_of(every) || is_last;
            let is_among_best = is_due(validation.every) && self.validate()?;
            let (signal, is_time_to_save) = self.requests()?;
            // No regular checkpoint after a skipped step, so that diverged weights never displace healthy checkpoints.
            let is_healthy = self.progress.skipped_in_a_row == 0;
            let is_regular = is_healthy && (is_due(checkpoint.every) || is_time_to_save);
            match signal {
                Some(signal) if self.has_work() => {
                    return self.save_and_fail(Error::Stopped { signal, step });
                }
                _ if is_regular || is_among_best || !self.has_work() => self.checkpoint()?,
                _ if is_due(AGREEMENT_EVERY) => self.check_agreement(false)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn step(&mut self, step: u64, batches: &mut Batches<T::Batch>) -> Result<StepRecord> {
        self.stopwatch.lap(Phase::Other);
        let started = Instant::now();
        let profiler = self.profiling.is_some().then(Profiler::start);
        let clock = CoreTimes::now();
        self.stopwatch.laps = profiler.is_some().then(Vec::new);
        let mut record = StepRecord { step, ..StepRecord::default() };
        let (micro_batches, order) = self.load(batches, &mut record)?;
        self.average.iter_mut().for_each(|ema| ema.set_decay(self.settings.ema.decay_at(step)));
        for index in 0..self.objectives.len() {
            if !record.skipped {
                self.update(index, &micro_batches, &order, &mut record)?;
            }
        }
        if let Some(average) = self.average.as_mut().filter(|_| !record.skipped) {
            average.update(&self.shards.local)?;
        }
        self.stopwatch.lap(Phase::Optimizer);

        let skipped = if record.skipped { self.progress.skipped_in_a_row + 1 } else { 0 };
        (self.progress.step, self.progress.skipped_in_a_row) = (step, skipped);
        (record.seconds, record.time) =
            (started.elapsed().as_secs_f64(), self.stopwatch.take_recent());
        if let Some((profiling, mut profiler)) = self.profiling.as_mut().zip(profiler) {
            profiling.add(
                step,
                clock,
                &self.stopwatch.laps.take().unwrap_or_default(),
                &profiler.take(),
            );
        }
        self.add_rank_times(&mut record, micro_batches.len())?;
        Ok(record)
    }

    /// Adds every rank's times to rank 0's record, if they are due.
    fn add_rank_times(&mut self, record: &mut StepRecord, micro_batches: usize) -> Result<()> {
        let world_size = self.collective.world_size();
        if world_size == 1 {
            return Ok(());
        }
        let secs = |phases: &[Phase]| phases.iter().map(|&phase| record.time.of(phase)).sum();
        self.unlogged.add(&[RankTimes {
            compute: secs(&[Phase::Forward, Phase::Backward, Phase::Optimizer]),
            data: secs(&[Phase::Data]),
            communication: secs(&[Phase::Communication]),
            micro_batches: micro_batches as f64,
        }]);
        if record.step.is_multiple_of(world_size.div_ceil(RANKS_PER_STEP) as u64) {
            let local = std::mem::take(&mut self.unlogged).means()[0];
            combine(self.collective, &local, |ranks| record.ranks = ranks)?;
            record.straggler = straggler(&record.ranks).map(|(rank, _)| rank);
            self.stopwatch.lap(Phase::Communication);
        }
        if let Some(warning) = self.stragglers.warning(&record.ranks, record.seconds) {
            tracing::warn!("{warning}");
        }
        Ok(())
    }

    fn update(
        &mut self,
        index: usize,
        batches: &[T::Batch],
        order: &SumOrder,
        record: &mut StepRecord,
    ) -> Result<()> {
        let update = Update {
            task: self.task,
            // Fuse the EMA update only if there is one objective: a later one could still skip the step.
            average: self.average.as_mut().filter(|_| self.objectives.len() == 1),
            objective: &mut self.objectives[index],
            step: record.step,
            collective: self.collective,
            shards: &self.shards,
            order,
            saver: &mut self.saver,
            stopwatch: &mut self.stopwatch,
        };
        let (Reduced { loss, terms, grad_norm, examples, unreached, .. }, causes) =
            update.run(batches)?;
        (record.skipped, record.faults) = (causes.is_some(), causes.unwrap_or_default());

        let (objective, lr) = (&self.objectives[index], self.objectives[index].lr(record.step));
        let is_unreached =
            |name: &String| objective.parameters.get(name).is_none() || unreached.contains(name);
        self.progress.unreached.retain(is_unreached);
        (record.loss, record.lr, record.grad_norm) = (loss, lr, grad_norm);
        record.examples = examples;
        record.terms.extend(terms);
        if !objective.name.is_empty() {
            let values = [("loss", record.loss), ("lr", lr), ("grad_norm", record.grad_norm)];
            let values = Metrics::from(values.map(|(name, value)| (name.to_owned(), value)));
            record.objectives.insert(objective.name.clone(), values);
        }
        Ok(())
    }

    fn batches(&self, steps: RangeInclusive<u64>) -> Result<Batches<'a, T::Batch>> {
        let (rank, world_size) = (self.collective.rank(), self.collective.world_size());
        let batches = self.task.batches(Share { steps, rank, world_size }).map_err(Error::Task)?;
        self.task.loading().into_iter().for_each(|ask| self.collective.announce_background(ask));
        Ok(batches)
    }

    fn load(
        &mut self,
        batches: &mut Batches<T::Batch>,
        record: &mut StepRecord,
    ) -> Result<(Vec<T::Batch>, SumOrder)> {
        let step = record.step;
        self.collective.announce(step, "waiting for data");
        let ended_early = || Err(format!("the task's batches ended before step {step}").into());
        let loaded = batches.next().unwrap_or_else(ended_early);
        let wait = self.stopwatch.lap(Phase::Data);

        let local = loaded.as_ref().ok().map(|local| Loaded::of(local, wait));
        let join = |ranks: Vec<_>| ranks.into_iter().collect::<Option<Vec<_>>>().map(Loaded::join);
        let Some(all) = combine(self.collective, &local, join)? else {
            return self.fail_with_task(loaded.err());
        };
        if let Some(rank) = all.odd_rank {
            let difference = format!("rank {rank} sampled a different global batch from rank 0");
            return Err(Error::Disagreement { step, difference });
        }
        // Log the longest data wait of any rank, capped at the time this rank spent waiting for data and for the others.
        record.data_wait = all.wait.min(wait + self.stopwatch.lap(Phase::Communication));
        record.batch = format!("{:016x}", all.fingerprint);
        record.audio_secs = all.audio_secs.map(Float::get);
        Ok((loaded.map_err(Error::Task)?.micro_batches, SumOrder::new(all.counts)))
    }

    /// Returns the stop signal that any rank got, and whether `checkpoint.minutes` has passed on any rank's clock.
    pub(super) fn requests(&mut self) -> Result<(Option<StopSignal>, bool)> {
        self.collect_save(false)?;
        let minutes = self.settings.checkpoint.minutes;
        let interval = Duration::try_from_secs_f64(minutes * 60.0).unwrap_or(Duration::MAX);
        let is_time = minutes > 0.0 && self.saved_at.elapsed() >= interval;
        combine(self.collective, &(self.signal(), is_time), |ranks| {
            (ranks.iter().find_map(|rank| rank.0), ranks.iter().any(|rank| rank.1))
        })
    }

    pub(super) fn signal(&self) -> Option<StopSignal> {
        self.signals.as_ref()?.received()
    }

    pub(super) fn has_work(&self) -> bool {
        let has_steps = self.progress.step < self.settings.train.steps && !self.has_stopped_early();
        has_steps || self.progress.owes_validation
    }

    fn has_stopped_early(&self) -> bool {
        (1..=self.progress.validations_since_best).contains(&self.settings.train.early_stop)
    }

    fn has_diverged(&self) -> bool {
        let (Progress { step, skipped_in_a_row, .. }, train) =
            (&self.progress, &self.settings.train);
        // A run that ends on skipped steps has no time to recover, so a lower limit applies.
        let limit = if *step >= train.steps {
            train.max_skipped.min(2).min(*step)
        } else {
            train.max_skipped
        };
        *skipped_in_a_row >= limit
    }

    fn divergence(&self) -> Error {
        let Progress { step, skipped_in_a_row: count, .. } = self.progress;
        Error::Diverged { step, count, saved: self.store.path(step) }
    }

    fn finish(&mut self, steps_before: u64) -> Summary {
        let (step, best) = (self.progress.step, self.progress.bests.first().cloned());
        let summary = Summary {
            steps: step,
            new_steps: step - steps_before,
            has_stopped_early: step < self.settings.train.steps,
            best_checkpoint: best.as_ref().map(|best| self.store.path(best.step)),
            best,
            last_checkpoint: self.store.path(step),
        };
        self.files.iter_mut().for_each(RunFiles::finish);
        self.emit(Event::Finished(summary.clone()));
        summary
    }

    pub(super) fn replay(mut self, step: u64, max_steps: u64) -> Result<Option<StepRecord>> {
        // A skipped step changes no weights only if there is one objective: with more, the earlier ones were applied.
        let checkpoint = self.store.before(step, self.objectives.len() == 1)?;
        let first = checkpoint.as_ref().map_or(1, |found| found.progress().step + 1).min(step);
        if step - first >= max_steps {
            return Ok(None);
        }
        checkpoint.iter().try_for_each(|checkpoint| self.restore(checkpoint))?;
        self.emit(Event::Started { steps_done: first - 1, steps: step });
        let mut batches = self.batches(first..=step)?;
        if self.progress.owes_validation {
            self.validate()?;
        }
        for earlier in first..step {
            let record = self.step(earlier, &mut batches)?;
            self.emit(Event::Step(record.into()));
            // Replay the validations too, since the learning-rate schedule may depend on their scores.
            if earlier % self.settings.validation.every == 0 {
                self.validate()?;
            }
        }
        let record = self.step(step, &mut batches)?;
        self.emit(Event::Ended(self.stopwatch.total));
        Ok(Some(record))
    }

    pub(super) fn emit(&mut self, event: Event) {
        self.observers.iter_mut().for_each(|observer| observer.observe(&event));
        let cause =
            |speed| self.task.loading_cost(Demand::new(speed, self.collective.world_size()));
        if self.collective.rank() == 0
            && let Some(warning) = self.waits.warning(&event, cause)
        {
            tracing::warn!("{warning}");
        }
    }
}
