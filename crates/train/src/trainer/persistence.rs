//! Resuming a run from its last checkpoint, and saving checkpoints once the ranks are known to agree.

use std::{error::Error as StdError, time::Instant};

use consort_ops::Weights;

use super::run::Run;
use crate::{
    Checkpoint, Error, Event, Progress, Result, Task, agreement, changes,
    checkpoint::{Assembly, Snapshot},
    exchange::broadcast,
    run_files::RunFiles,
    times::Phase,
};

impl<T: Task> Run<'_, T> {
    /// Locks the run folder, and restores its last checkpoint if it has one.
    pub(super) fn open(&mut self) -> Result<()> {
        self.collective.announce(0, "opening the run folder");
        if self.collective.rank() == 0 {
            self.files = Some(RunFiles::claim(&self.folder)?);
        }
        let checkpoint = self.last_checkpoint()?;
        checkpoint.iter().try_for_each(|checkpoint| self.restore(checkpoint))?;
        self.progress.data_facts = self.task.data_facts();
        self.progress.inputs.audio = self.inputs.audio.clone();
        if let Some(checkpoint) = checkpoint.filter(|_| self.files.is_some()) {
            self.show_changes(&checkpoint)?;
            self.protect_checkpoints(&checkpoint)?;
        }
        if self.progress.step < self.settings.train.steps || self.progress.owes_validation {
            self.review_bests()?;
        }
        // The check is also a barrier: every rank has read the folder before rank 0 changes it.
        self.check_agreement(true)?;
        let has_work = self.has_work();
        if let Some(files) = self.files.as_mut().filter(|_| has_work) {
            self.store.set_aside_after(self.progress.step)?;
            files.begin(&self.config, self.saved_step.map(|_| &self.progress))?;
        }
        Ok(())
    }

    /// The newest intact checkpoint. Only rank 0 verifies the files, so that the ranks do not each read all of them.
    fn last_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let rank = self.collective.rank();
        let last = if rank == 0 { self.store.last()? } else { None };
        let step = broadcast(self.collective, &last.as_ref().map(|last| last.progress().step))?;
        match step.filter(|_| rank > 0).map(|step| self.store.path(step)) {
            Some(path) if !Checkpoint::is_at(&path) => {
                let problem = format!(
                    "rank {rank} does not see {}; put the run on a disk that all hosts share",
                    path.display()
                );
                Err(Error::RunFolder { path: self.folder.clone(), problem })
            }
            Some(path) => Checkpoint::open(path).map(Some),
            None => Ok(last),
        }
    }

    /// Restores the weights, and this rank's part of the other state, from a verified checkpoint.
    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let path = checkpoint.path();
        let unusable = |problem| Error::UnusableCheckpoint { path: path.to_owned(), problem };
        let parameters = self.task.parameters();
        parameters.load(&checkpoint.weights()?).map_err(|error| unusable(error.to_string()))?;
        let expected =
            std::mem::replace(&mut self.progress, checkpoint.progress().clone()).unreached;
        self.saved_step = Some(self.progress.step);
        self.progress.unreached.retain(|name| expected.contains(name));
        let is_lr = |key: &str| key == "optimizer.lr" || key.ends_with(".lr");
        let has_new_lr = !checkpoint.changes_to(&self.config, is_lr)?.is_empty();
        for objective in &mut self.objectives {
            objective.restore(checkpoint, parameters, &self.shards)?;
            let saved = self.progress.schedules.get(&objective.name).unwrap_or_default();
            let restored = objective.schedule.restore(saved);
            restored.map_err(|error| unusable(format!("it is for another schedule ({error})")))?;
            if has_new_lr {
                objective.schedule.forget_reductions();
            }
        }
        let Some(average) = &mut self.average else { return Ok(()) };
        average.restore(&checkpoint.part_of_average(|name| self.shards.local.get(name).is_some())?)
    }

    fn show_changes(&self, checkpoint: &Checkpoint) -> Result<()> {
        for change in checkpoint.changes_to(&self.config, |_| true)? {
            tracing::info!("changed since the last checkpoint: {change}");
        }
        if !checkpoint.changes_to(&self.config, |key| key == "train.steps")?.is_empty()
            && self.objectives.iter().any(|objective| objective.follows_run_length)
        {
            tracing::warn!("train.steps changed the schedule, so the learning rate may jump");
        }
        let Progress { data_facts, inputs, .. } = checkpoint.progress();
        let mut changes = changes::between(data_facts, &self.progress.data_facts);
        if changes.is_empty() {
            changes = changes::of_audio(&inputs.audio, &self.inputs.audio);
        }
        if !changes.is_empty() {
            tracing::warn!(
                "the data has changed since the last checkpoint, so later steps sample different \
                 examples than they would have:\n  {}",
                changes.join("\n  ")
            );
        }
        Ok(())
    }

    /// Exempts existing checkpoints from pruning if the run resumes with a lower `checkpoint.keep` or `keep_best`, or
    /// without its EMA. Otherwise, a forgotten flag could delete them.
    fn protect_checkpoints(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let (old, now) = (changes::settings_of(&checkpoint.config()?), &self.settings);
        let was = |key: &str| old.get(key).and_then(|value| value.parse::<f64>().ok());
        let counts = [
            ("checkpoint.keep", now.checkpoint.keep),
            ("checkpoint.keep_best", now.checkpoint.keep_best),
        ];
        let lowered = counts.into_iter().find(|&(key, count)| was(key) > Some(count as f64));
        let protected = match lowered {
            Some((key, _)) => {
                tracing::warn!(
                    "{key} was lowered; existing checkpoints are kept until you delete them"
                );
                self.store.steps()?.into_iter().filter(|&step| step <= self.progress.step).collect()
            }
            None if was("ema.decay") > Some(0.0) && self.average.is_none() => {
                tracing::warn!(
                    "ema.decay is now 0; the EMA weights are kept in {}",
                    checkpoint.path().display()
                );
                vec![self.progress.step]
            }
            None => Vec::new(),
        };
        let kept = &mut self.progress.former_bests;
        kept.extend(protected);
        kept.sort_unstable();
        kept.dedup();
        Ok(())
    }

    pub(super) fn check_agreement(&mut self, is_at_start: bool) -> Result<()> {
        if self.collective.world_size() == 1 {
            return Ok(());
        }
        self.stopwatch.lap(Phase::Other);
        let step = self.progress.step;
        let mut facts = vec![
            ("Consort's version".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
            ("the validation set".to_owned(), self.progress.scoring.clone()),
        ];
        if is_at_start {
            facts.extend(changes::settings_of(&self.config));
            facts.extend(self.progress.data_facts.clone());
        }
        let rates = self.objectives.iter().map(|objective| objective.lr(step + 1).to_string());
        facts.extend(rates.map(|lr| ("the learning rate".to_owned(), lr)));
        agreement::check(self.collective, step, facts, self.task.parameters())?;
        self.stopwatch.lap(Phase::Communication);
        Ok(())
    }

    /// Starts saving a checkpoint of the last step, unless that step is already saved.
    pub(super) fn checkpoint(&mut self) -> Result<()> {
        let step = self.progress.step;
        if self.saved_step == Some(step) {
            return Ok(());
        }
        self.check_agreement(false)?;
        self.stopwatch.lap(Phase::Other);
        self.collect_save(true)?;
        let (world, mut state) = (self.collective, Weights::new());
        world.announce(step, "saving");
        for objective in &self.objectives {
            self.progress.schedules.insert(objective.name.clone(), objective.schedule.state());
            if world.rank() == 0 || objective.optimizer.is_shardable() {
                state.extend(objective.state()?);
            }
        }
        let average = self.average.as_ref().map(|average| average.weights()).unwrap_or_default();
        let ((state, state_shares), (average, average_shares)) =
            (Assembly::begin(world, state)?, Assembly::begin(world, average)?);
        let parameters = self.task.parameters();
        if self.files.is_some() {
            let snapshot =
                Snapshot::take(&self.progress, parameters, state, average, &self.config)?;
            // Prune nothing after a skipped step, since the earlier checkpoints may be the last usable ones.
            let keep =
                (self.progress.skipped_in_a_row == 0).then_some(self.settings.checkpoint.keep);
            self.saver.start(&self.folder, snapshot, keep)?;
        }
        [state_shares, average_shares]
            .into_iter()
            .flatten()
            .try_for_each(|shares| shares.send(world, parameters.device()))?;
        (self.saved_step, self.saved_at) = (Some(step), Instant::now());
        self.stopwatch.lap(Phase::Saving);
        Ok(())
    }

    /// Collects the result of the last save if it has finished, or waits for it if `should_wait`.
    pub(super) fn collect_save(&mut self, should_wait: bool) -> Result<()> {
        if should_wait {
            self.saver.wait(|| self.collective.announce(self.progress.step, "saving"));
        } else if self.saver.is_writing() {
            return Ok(());
        }
        self.saver.collect()?.into_iter().for_each(|path| self.emit(Event::Saved(path)));
        Ok(())
    }

    /// Returns on every rank once the last checkpoint is on disk.
    pub(super) fn finish_saving(&mut self) -> Result<()> {
        self.collect_save(true)?;
        self.collective.barrier()?;
        self.stopwatch.lap(Phase::Saving);
        Ok(())
    }

    /// Saves a checkpoint and returns `error`. All ranks must call it together.
    pub(super) fn save_and_fail<Never>(&mut self, error: Error) -> Result<Never> {
        self.save_before_exit()?;
        Err(error)
    }

    /// Saves a checkpoint after the task has failed on some rank. That rank returns its error; the others wait here
    /// until the job is ended.
    pub(super) fn fail_with_task<Never>(
        &mut self,
        failure: Option<Box<dyn StdError + Send + Sync>>,
    ) -> Result<Never> {
        self.save_before_exit()?;
        // Dropping `files` completes the report. Do it now, since this rank may be killed in the barrier below.
        self.files = None;
        if failure.is_none() {
            self.collective.barrier()?;
        }
        Err(Error::Task(failure.unwrap_or_else(|| "the task has failed on another rank".into())))
    }

    fn save_before_exit(&mut self) -> Result<()> {
        self.collective.announce(self.progress.step, "stopping");
        if self.progress.step > 0 {
            self.checkpoint()?;
        }
        self.finish_saving()
    }
}
