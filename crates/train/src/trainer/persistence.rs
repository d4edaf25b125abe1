//! The trainer's dealings with its run folder: taking up the last checkpoint, and saving.

use super::Trainer;
use crate::{Checkpoint, Criterion, Error, Event, Result, Task, run_files::RunFiles};

impl<T: Task> Trainer<'_, T> {
    /// Takes the run folder, and its last checkpoint if it has one.
    pub(super) fn open(&mut self) -> Result<()> {
        self.collective.announce(0, "opening the run folder");
        if self.collective.rank() == 0 {
            self.files = Some(RunFiles::claim(&self.folder)?);
        } else {
            self.observers.clear();
        }
        if let Some(checkpoint) = self.store.last()? {
            self.restore(&checkpoint)?;
        }
        let has_work =
            self.progress.step < self.settings.train.steps || self.progress.owes_validation;
        if has_work {
            self.review_best();
        }
        // Every rank has read the folder before rank 0 changes it.
        self.collective.barrier()?;
        if let Some(files) = self.files.as_mut().filter(|_| has_work) {
            self.store.set_aside_after(self.progress.step)?;
            files.begin(&self.config, self.saved_step.map(|_| &self.progress))?;
        }
        Ok(())
    }

    fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let path = checkpoint.path();
        let unusable = |problem| Error::UnusableCheckpoint { path: path.to_owned(), problem };
        let parameters = self.task.parameters();
        parameters.load(&checkpoint.weights()?).map_err(|error| unusable(error.to_string()))?;
        let optimizer = self.optimizer.as_mut().expect("`run` has built it");
        optimizer.restore(parameters, &checkpoint.optimizer_state()?)?;
        self.progress = checkpoint.progress().clone();
        self.saved_step = Some(self.progress.step);
        let restored = self.schedule.restore(&self.progress.schedule);
        restored.map_err(|error| unusable(format!("it is of another schedule ({error})")))
    }

    /// Gives up a best score that new ones cannot be compared with, or whose weights are gone.
    fn review_best(&mut self) {
        let (items, fingerprint) =
            (self.task.validation_items(), self.task.validation_fingerprint());
        let criterion = self.task.criterion();
        let end = if matches!(criterion, Criterion::Highest(_)) { "highest" } else { "lowest" };
        let scoring = format!("{end} {} of {items} items, {fingerprint:016x}", criterion.metric());
        let has_changed =
            std::mem::replace(&mut self.progress.scoring, scoring) != self.progress.scoring;
        if has_changed {
            self.schedule.forget_scores();
        }
        let Some(step) = self.progress.best.as_ref().map(|best| best.step) else { return };
        let path = self.store.path(step);
        if has_changed {
            let kept = format!("the best so far stays in {}", path.display());
            tracing::warn!("the validation set has changed, so a best is chosen anew; {kept}");
            self.progress.former_bests.push(step);
            self.progress.best = None;
        } else if let Err(error @ Error::DamagedCheckpoint { .. }) =
            Checkpoint::open(path).and_then(|best| best.verify())
        {
            tracing::warn!("the best {error}; a best is chosen anew");
            self.progress.best = None;
        }
    }

    /// Saves the state after the last step, unless that is already done. It waits for no other rank.
    pub(super) fn save(&mut self) -> Result<()> {
        let step = self.progress.step;
        self.progress.schedule = self.schedule.state();
        if let Some(files) = self.files.as_ref().filter(|_| self.saved_step != Some(step)) {
            self.collective.announce(step, "saving");
            files.sync()?;
            let parameters = self.task.parameters();
            let optimizer = self.optimizer.as_ref().expect("`run` has built it");
            let path = self.store.save(&self.progress, parameters, optimizer, &self.config)?;
            if self.progress.skipped_in_a_row == 0 {
                self.store.prune(self.settings.checkpoint.keep)?;
            }
            self.emit(Event::Saved(path));
        }
        self.saved_step = Some(step);
        Ok(())
    }
}
