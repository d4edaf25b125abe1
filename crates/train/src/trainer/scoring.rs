//! Runs validation, and uses the score for the best checkpoints, the learning-rate schedule and early stopping.

use serde::Serialize;

use super::run::Run;
use crate::{
    Best, Checkpoint, Criterion, Error, Event, Result, Task, ValidationRecord,
    exchange::{broadcast, combine},
    times::Phase,
    validate,
};

const EMA_PREFIX: &str = "ema/";
const WORST_LOGGED: usize = 10;

/// A validation's line of the log.
#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    record: &'a ValidationRecord,
    criterion: &'a str,
    is_best: bool,
    worst: Vec<Item>,
}

#[derive(Serialize)]
struct Item {
    name: String,
    score: f64,
}

impl<T: Task> Run<'_, T> {
    /// Validates, and returns whether the weights are among the best so far.
    pub(super) fn validate(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.progress.owes_validation) {
            self.saved_step = None;
        }
        if self.task.validation_items() == 0 {
            return Ok(false);
        }
        self.stopwatch.lap(Phase::Other);
        let (record, criterion) = (self.score()?, self.criterion());
        let (step, metric) = (record.step, criterion.metric());
        let Some(&score) = record.metrics.get(metric) else {
            let names: Vec<_> = record.metrics.keys().collect();
            let problem = format!("is `{metric}`, but the task's scores are {names:?}");
            self.progress.owes_validation = true;
            return self.save_and_fail(Error::Setting { key: "validation.metric", problem });
        };

        let (bests, keep) = (&mut self.progress.bests, self.settings.checkpoint.keep_best);
        let place =
            bests.partition_point(|best| criterion.merit(best.score) >= criterion.merit(score));
        let is_among_best = score.is_finite() && place < keep;
        if is_among_best {
            bests.insert(place, Best { step, metric: metric.to_owned(), score });
        }
        bests.truncate(keep);
        let is_best = is_among_best && place == 0;
        // Early stopping and the schedule ignore the extra validation at a run's last step. Otherwise, extending a run
        // would give a different result from training for that long at once.
        if step.is_multiple_of(self.settings.validation.every) {
            let (merit, progress) = (criterion.merit(score), &mut self.progress);
            if merit.is_finite() && progress.regular_best.is_none_or(|best| merit > best) {
                (progress.regular_best, progress.validations_since_best) = (Some(merit), 0);
            } else if step > 0 {
                progress.validations_since_best += 1;
            }
            let objectives = self.objectives.iter_mut().filter(|_| step > 0);
            objectives.for_each(|objective| objective.schedule.observe(merit));
        }

        let worst = self.files.is_some().then(|| self.worst(&record, &criterion));
        if let Some((files, worst)) = self.files.as_mut().zip(worst) {
            files.log(&Line { record: &record, criterion: metric, is_best, worst })?;
            match self.task.clips() {
                Ok(clips) => files.clips(step, clips),
                Err(error) => tracing::warn!("cannot make the clips of step {step}: {error}"),
            }
        }
        self.write_samples(step)?;
        self.emit(Event::Validated { record, is_best });
        self.stopwatch.lap(Phase::Validation);
        Ok(is_among_best)
    }

    fn write_samples(&self, step: u64) -> Result<()> {
        let (task, world) = (self.task, self.collective);
        if task.samples() == 0 {
            return Ok(());
        }
        let folder = self.folder.join(format!("samples/step-{step}"));
        let local = (world.rank()..task.samples()).step_by(world.world_size());
        let write_all = || {
            for index in local.take_while(|_| self.signal().is_none()) {
                world.announce(step, &format!("making sample {}", index + 1));
                let made = std::fs::create_dir_all(&folder).map_err(Into::into);
                if let Err(error) = made.and_then(|()| task.write_sample(index, &folder)) {
                    tracing::warn!("cannot write sample {} of step {step}: {error}", index + 1);
                }
            }
            Ok(world.barrier()?)
        };
        match &self.average {
            Some(average) => self.shards.with_average(average, write_all),
            None => write_all(),
        }
    }

    /// Scores the weights and the EMA. A signal or a failure interrupts the validation on all ranks, and it is run
    /// again when the run resumes.
    fn score(&mut self) -> Result<ValidationRecord> {
        let (task, step, items) = (self.task, self.progress.step, self.task.validation_items());
        // The saver must be done with the weights, since the EMA is swapped in below.
        self.saver.wait_for_tensors(|| self.collective.announce(step, "saving"));
        let costs: Vec<u64> = (0..items).map(|item| task.validation_cost(item)).collect();
        let (mut failure, average, shards) = (None, self.average.take(), self.shards.clone());
        let mut score_all = || -> Result<_> {
            let mut record = validate(step, &costs, self.collective, |item| {
                if failure.is_some() || self.signal().is_some() {
                    return Ok(Default::default());
                }
                self.collect_save(false)?;
                self.collective
                    .announce(step, &format!("validating {}", task.validation_name(item)));
                self.emit(Event::Validating { item, items });
                Ok(task.score(item).map_err(|error| failure = Some(error)).unwrap_or_default())
            })?;
            task.revise_means(&mut record.metrics, &record.by_item);
            Ok(record)
        };
        let mut record = score_all()?;
        if let Some(average) = &average {
            let averaged = shards.with_average(average, score_all)?;
            let all_scores = record.by_item.iter_mut().chain([&mut record.metrics]);
            for (scores, more) in
                all_scores.zip(averaged.by_item.into_iter().chain([averaged.metrics]))
            {
                scores.extend(
                    more.into_iter().map(|(name, value)| (format!("{EMA_PREFIX}{name}"), value)),
                );
            }
        }
        self.average = average;

        let has_failed =
            combine(self.collective, &failure.is_some(), |ranks| ranks.contains(&true))?;
        let (signal, _) = self.requests()?;
        self.progress.owes_validation = has_failed || signal.is_some();
        match signal {
            _ if has_failed => self.fail_with_task(failure),
            Some(signal) => self.save_and_fail(Error::Stopped { signal, step }),
            None => Ok(record),
        }
    }

    fn criterion(&self) -> Criterion {
        let base = self.task.criterion();
        self.settings.validation.metric.as_ref().map_or(base.clone(), |name| base.of_metric(name))
    }

    /// The items with the worst scores, NaN first.
    fn worst(&self, record: &ValidationRecord, criterion: &Criterion) -> Vec<Item> {
        let scores = record.by_item.iter().map(|scores| scores.get(criterion.metric()).copied());
        let mut scores =
            Vec::from_iter((0..).zip(scores).filter_map(|(item, score)| Some((item, score?))));
        let merit = |score: f64| criterion.merit(score).max(f64::NEG_INFINITY);
        scores.sort_by(|a, b| merit(a.1).total_cmp(&merit(b.1)));
        let name = |(item, score)| Item { name: self.task.validation_name(item), score };
        scores.into_iter().take(WORST_LOGGED).map(name).collect()
    }

    /// Drops the best scores if the validation set or metric has changed, and any whose checkpoint is damaged.
    pub(super) fn review_bests(&mut self) -> Result<()> {
        let (items, fingerprint) =
            (self.task.validation_items(), self.task.validation_fingerprint());
        let (criterion, progress) = (self.criterion(), &mut self.progress);
        let end = if matches!(criterion, Criterion::Highest(_)) { "highest" } else { "lowest" };
        let scoring = format!("{end} {} of {items} items, {fingerprint:016x}", criterion.metric());
        let audio = self.inputs.validation_audio.clone();
        let earlier = std::mem::replace(&mut progress.inputs.validation_audio, audio.clone());
        let has_other_audio = earlier.zip(audio).is_some_and(|(earlier, now)| earlier != now);
        if std::mem::replace(&mut progress.scoring, scoring) != progress.scoring || has_other_audio
        {
            self.objectives.iter_mut().for_each(|objective| objective.schedule.forget_scores());
            (progress.regular_best, progress.validations_since_best) = (None, 0);
            let bests = std::mem::take(&mut progress.bests);
            if let Some(best) = bests.first() {
                tracing::warn!(
                    "the validation set or metric has changed, so the best checkpoint is chosen again; the \
                     previous best is kept in {}",
                    self.store.path(best.step).display()
                );
                progress.former_bests.extend(bests.iter().map(|best| best.step));
            }
        }
        if self.collective.rank() == 0 {
            progress.bests.retain(|best| {
                match Checkpoint::open(self.store.path(best.step)).and_then(|best| best.verify()) {
                    Err(error @ Error::DamagedCheckpoint { .. }) => {
                        tracing::warn!("{error}; it no longer counts among the best");
                        false
                    }
                    _ => true,
                }
            });
        }
        progress.bests = broadcast(self.collective, &progress.bests)?;
        Ok(())
    }
}
