//! The observer that shows a run on standard error.

use std::{
    io::{IsTerminal, Write},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    Event, Observer, StepRecord, Times, ValidationRecord,
    messages::{self, Messages, is_redirected},
    rank_times::{RankMeans, straggler},
};

/// The time between progress lines when there is no terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
/// The weight of the latest step in the smoothed loss and speed.
const SMOOTHING: f64 = 0.1;
const MAX_RANKS_SHOWN: usize = 8;

/// Shows loss, speed and time left: as a progress bar on a terminal, and as plain lines elsewhere.
#[derive(Default)]
pub struct Terminal {
    bar: Option<ProgressBar>,
    steps: u64,
    pace: Option<Pace>,
    last_line: Option<Instant>,
    loss: Option<f64>,
    step_seconds: Option<f64>,
    examples: Option<f64>,
    audio_secs: Option<f64>,
    ranks: RankMeans,
}

impl Terminal {
    /// An observer that has shown nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn line(&self, text: &str) {
        // A closed standard error is no reason to end a run.
        let write = || drop(Messages.write_all(format!("{text}\n").as_bytes()));
        self.bar.as_ref().map_or_else(write, |bar| bar.suspend(write));
    }

    fn start(&mut self, steps_done: u64, steps: u64) {
        (self.steps, self.pace) = (steps, None);
        if steps_done > 0 {
            self.line(&format!("resuming after step {steps_done} of {steps}"));
        }
        let bar = ProgressBar::new(steps).with_position(steps_done);
        if std::io::stderr().is_terminal() && !bar.is_hidden() && !is_redirected() {
            let style = ProgressStyle::with_template("{bar:12} {pos}/{len}  {wide_msg}");
            self.bar = Some(bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())));
        }
    }

    fn step(&mut self, record: &StepRecord) {
        let StepRecord { step, lr, .. } = *record;
        // The first step's times are mostly those of starting up.
        self.ranks.add(if self.pace.is_some() { &record.ranks } else { &[] });
        if record.skipped {
            let (loss, norm) = (record.loss, record.grad_norm);
            let causes: String = record.faults.iter().map(|cause| format!("\n{cause}")).collect();
            self.line(&format!(
                "warning: step {step} skipped: loss {loss}, gradient norm {norm}{causes}"
            ));
        } else {
            smooth(&mut self.loss, record.loss);
        }
        let seconds = smooth(&mut self.step_seconds, record.seconds);
        let examples = smooth(&mut self.examples, record.examples as f64);
        let audio_secs = record.audio_secs.map(|secs| smooth(&mut self.audio_secs, secs));
        let now = Instant::now();
        let began = || Pace::since(now - Duration::from_secs_f64(record.seconds));
        let pace = self.pace.get_or_insert_with(began).after_step(now);
        let (steps_left, speed) = ((self.steps - step) as f64, examples / seconds);
        let (left, examples_left) = (clock(pace * steps_left), examples * steps_left);
        let (audio_speed, audio_left) = audio_secs.map_or_else(Default::default, |secs| {
            let hours_left = secs * steps_left / 3600.0;
            (format!(", {:.1}× real time", secs / seconds), format!(", {hours_left:.2} audio h"))
        });
        let loss = significant(self.loss.unwrap_or(f64::NAN));
        let status = format!(
            "loss {loss}  lr {lr:.2e}  {speed:.1} examples/s{audio_speed}  \
             {left} left ({examples_left:.0} examples{audio_left} to go)"
        );

        if let Some(bar) = &self.bar {
            bar.set_position(step);
            bar.set_message(status);
        } else if is_redirected() && step < self.steps {
            let (bar, steps) = (messages::bar(step, self.steps), self.steps);
            drop(Messages.write_all(format!("{bar} step {step}/{steps}  {status}\r").as_bytes()));
        } else if step == self.steps
            || self.last_line.is_none_or(|at| at.elapsed() >= LINE_INTERVAL)
        {
            self.line(&format!("step {step}/{}  {status}", self.steps));
            self.last_line = Some(Instant::now());
        }
    }

    fn validated(&self, record: &ValidationRecord, is_best: bool) {
        // Only the overall comparison with the input is shown, to keep the line short. The log has each stem's.
        let is_shown = |name: &str| {
            let family =
                name.trim_start_matches("ema/").split_once('/').map_or("", |(family, _)| family);
            !family.contains("input_") && !family.ends_with("_improvement")
        };
        let scores = record.metrics.iter().filter(|(name, _)| is_shown(name));
        let scores = scores.map(|(name, value)| format!("  {name} {value:.3}"));
        let (scores, mark) = (scores.collect::<String>(), if is_best { "  (best)" } else { "" });
        self.line(&format!("validation at step {}:{scores}{mark}", record.step));
        if record.metrics.values().any(|value| !value.is_finite()) {
            self.line("warning: a NaN or infinite score never counts as the best");
        }
    }

    fn end(&mut self, times: &Times) {
        self.bar.take().iter().for_each(ProgressBar::finish_and_clear);
        let total: f64 = times.by_name().map(|(_, secs)| secs).sum();
        let shares =
            times.by_name().map(|(name, secs)| format!("{name} {:.1}%", 100.0 * secs / total));
        self.line(&format!("time: {}; {}", clock(total), Vec::from_iter(shares).join(", ")));
        for (rank, times) in self.ranks.notable(MAX_RANKS_SHOWN) {
            let [compute, data, communication] =
                [times.compute, times.data, times.communication].map(|secs| secs * 1e3);
            self.line(&format!("  rank {rank}, per step: compute {compute:.1} ms, data wait {data:.1} ms, communication {communication:.1} ms"));
        }
        straggler(&self.ranks.means()).iter().for_each(|(_, text)| self.line(&format!("  {text}")));
    }
}

impl Observer for Terminal {
    fn observe(&mut self, event: &Event) {
        match event {
            Event::Started { steps_done, steps } => self.start(*steps_done, *steps),
            Event::Step(record) => self.step(record),
            Event::Validating { item, items } => {
                let message = format!("validating {} of {items}", item + 1);
                self.bar.iter().for_each(|bar| bar.set_message(message.clone()));
            }
            Event::Validated { record, is_best } => self.validated(record, *is_best),
            Event::Ended(times) => self.end(times),
            Event::Profiled(profile) => self.line(&profile.to_string()),
            Event::Saved(_) | Event::Finished(_) => {}
        }
    }
}

/// Wall-clock seconds per step, including validation and saving. It ignores the first quarter to half of the steps, in
/// which caches were cold.
struct Pace {
    steps: u64,
    /// `(end time, step count)` at the last two powers of two. The pace is measured from the older one.
    marks: [(Instant, u64); 2],
}

impl Pace {
    fn since(start: Instant) -> Self {
        Self { steps: 0, marks: [(start, 0); 2] }
    }

    fn after_step(&mut self, now: Instant) -> f64 {
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.marks = [self.marks[1], (now, self.steps)];
        }
        let (since, steps_before) = self.marks[0];
        (now - since).as_secs_f64() / (self.steps - steps_before) as f64
    }
}

fn smooth(average: &mut Option<f64>, value: f64) -> f64 {
    *average.insert(average.map_or(value, |average| average + SMOOTHING * (value - average)))
}

/// Four significant digits, however small the number is.
fn significant(value: f64) -> String {
    match value.abs().log10().floor() {
        exponent @ -4.0..4.0 => format!("{value:.*}", (3.0 - exponent) as usize),
        _ => format!("{value:.3e}"),
    }
}

/// A duration in its two largest units, such as `2h 01m`.
pub fn clock(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    match (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60) {
        (0, 0, 0) => format!("{seconds}s"),
        (0, 0, minutes) => format!("{minutes}m {:02}s", seconds % 60),
        (0, hours, minutes) => format!("{hours}h {minutes:02}m"),
        (days, hours, _) => format!("{days}d {hours:02}h"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_forgets_a_slow_start_and_counts_pauses() {
        let mut now = Instant::now();
        let mut pace = Pace::since(now);
        let mut step = |seconds| {
            now += Duration::from_secs(seconds);
            pace.after_step(now)
        };
        assert_eq!([9; 8].map(&mut step), [9.0; 8]);
        assert_eq!([1; 8].map(&mut step)[7], 1.0);
        assert_eq!(step(10), 2.0);
    }

    #[test]
    fn numbers_and_times_stay_short() {
        assert_eq!(
            [0.001_234_56, 12.345_6, 3e-7].map(significant),
            ["0.001235", "12.35", "3.000e-7"]
        );
        assert_eq!([9.4, 61.0, 7260.0, 180_000.0].map(clock), ["9s", "1m 01s", "2h 01m", "2d 02h"]);
    }
}
