//! Times a training step, or extrapolates from the largest step that fits the time and memory limits.

use std::time::Instant;

use super::StepReport;
use crate::{
    DataTask, Error, Examples, Result,
    feed::Feed,
    memory::{self, Estimator, Size},
};

const MAX_STEP_SECS: f64 = 30.0;
/// The time limit for a trial: a step that is smaller than the configured one, and is timed to extrapolate from.
const MAX_TRIAL_SECS: f64 = 6.0;
/// Steps faster than this are timed twice, since the first run includes one-off allocation and library setup.
const REPEATED_BELOW_SECS: f64 = 4.0;
const GROWTH: usize = 4;

/// One device's part of a step: its number of examples, and its micro-batch size.
type Step = (usize, Size);

/// The next trial, with about `GROWTH` times the work. Grows the length, then the micro-batch size, then their count.
fn grown((examples, size): Step, full: Step, lengths: &[usize]) -> Step {
    let longer = lengths.iter().copied().filter(|&length| length > size.length);
    let within = longer.clone().filter(|&length| length <= GROWTH * size.length).max();
    if let Some(length) = within.or(longer.min()) {
        return (examples, Size { length, ..size });
    }
    let examples = full.0.min(GROWTH * examples);
    (examples, Size { micro: examples.min(full.1.micro), ..size })
}

struct Trial {
    step: Step,
    /// The time of the forward and backward passes, which is the part that grows with the work.
    passes_secs: f64,
    secs: f64,
}

impl Trial {
    fn run<T: DataTask>(feed: &Feed<T>, step: Step) -> Result<Self> {
        feed.trial.set(Some(step));
        // Run the step through `replay`, which writes nothing. Given a missing run folder, it uses the current weights.
        let no_run = std::env::temp_dir().join(format!("consort-no-run-{}", std::process::id()));
        let record = feed.trainer(&no_run).replay(1, 1)?;
        let record = record.ok_or_else(|| Error::Failed("the trial step did not run".into()))?;
        feed.trial.set(None);
        let passes =
            record.time.by_name().filter(|(name, _)| ["forward", "backward"].contains(name));
        let passes_secs = passes.map(|(_, secs)| secs).sum();
        Ok(Self { step, passes_secs, secs: record.seconds - record.data_wait })
    }

    fn secs_at(&self, step: Step) -> f64 {
        let work = |(examples, size): Step| examples as f64 * size.length as f64;
        self.secs + self.passes_secs * (work(step) / work(self.step) - 1.0)
    }
}

/// Runs ever larger steps of the real trainer, up to the configured step if that fits in memory and time.
/// Also returns the seconds of one micro-batch's forward and backward pass.
pub(super) fn measure<T: DataTask>(
    feed: &Feed<T>,
    micro: usize,
    estimator: Option<&Estimator<T>>,
    deadline: Instant,
) -> Result<(StepReport, f64)> {
    let (device, lengths) = (feed.task.parameters().device(), feed.task.examples().lengths());
    let examples = feed.global.min(micro * feed.global.div_ceil(micro).div_ceil(feed.devices));
    let (full, shortest) =
        ((examples, Size { micro, length: lengths[0] }), lengths[lengths.len() - 1]);
    let smallest = (1, Size { micro: 1, length: shortest });
    let mut trial = Trial::run(feed, if device.is_cpu() { smallest } else { full })?;
    while trial.step != full {
        let left_secs = deadline.saturating_duration_since(Instant::now()).as_secs_f64();
        let is_affordable = |step: Step, max_secs: f64| {
            let fits = |estimator: &Estimator<T>| {
                estimator.bounds(step.1).is_ok_and(|[_, most]| most <= estimator.room)
            };
            trial.secs_at(step) <= max_secs.min(left_secs) && estimator.is_none_or(fits)
        };
        let next = grown(trial.step, full, &lengths);
        trial = match (is_affordable(full, MAX_STEP_SECS), is_affordable(next, MAX_TRIAL_SECS)) {
            (true, _) => Trial::run(feed, full)?,
            (false, true) => Trial::run(feed, next)?,
            (false, false) => break,
        };
    }
    if !device.is_cpu() || (trial.secs < REPEATED_BELOW_SECS && Instant::now() < deadline) {
        trial = std::cmp::min_by(Trial::run(feed, trial.step)?, trial, |a, b| {
            a.secs.total_cmp(&b.secs)
        });
    }
    let estimated = trial.step != full;
    let memory_mib = match estimator.filter(|_| estimated) {
        Some(estimator) => {
            Some(estimator.bounds(full.1).map(|[least, most]| least.midpoint(most))?)
        }
        None => memory::peak_mib(device),
    };
    let pass_secs = trial.secs_at((micro, full.1)) - trial.secs_at((0, full.1));
    Ok((
        StepReport { seconds: trial.secs_at(full), memory_mib, available_mib: None, estimated },
        pass_secs,
    ))
}
