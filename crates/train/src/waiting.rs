//! Noticing that a run waits for its data.

use crate::Event;

/// The share of its time that a run may wait for data without a warning.
#[doc(hidden)]
pub const MAX_WAITING: f64 = 0.1;

/// What loading has to keep up with.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Demand {
    /// What the devices together would take if they never waited.
    pub examples_per_sec: f64,
    /// How many they are.
    pub devices: usize,
}

impl Demand {
    /// That of so many devices together.
    pub fn new(examples_per_sec: f64, devices: usize) -> Self {
        Self { examples_per_sec, devices }
    }
}

/// Warns, once, when a run waits for data more than a tenth of the time.
#[derive(Default)]
pub(crate) struct WaitWatch {
    /// Unset until the first step, whose wait is the loader's start, is over.
    stretch: Option<Stretch>,
    has_warned: bool,
}

/// Some steps in a row. Each is judged alone, so that a disk that turns slow late is noticed.
#[derive(Clone, Copy, Default)]
struct Stretch {
    steps: u64,
    examples: usize,
    secs: f64,
    waiting_secs: f64,
}

impl Stretch {
    fn is_complete(&self) -> bool {
        (self.steps >= 20 && self.secs >= 5.0) || (self.steps >= 5 && self.secs >= 30.0)
    }

    fn has_waited(&self) -> bool {
        self.steps >= 2 && self.waiting_secs > (MAX_WAITING * self.secs).max(0.1)
    }
}

impl WaitWatch {
    /// `cause` is given the examples that the devices could take in a second.
    pub(crate) fn warning(
        &mut self,
        event: &Event,
        cause: impl FnOnce(f64) -> Option<String>,
    ) -> Option<String> {
        let stretch = match (event, &mut self.stretch) {
            (Event::Step(_), None) => {
                self.stretch = Some(Stretch::default());
                return None;
            }
            (Event::Step(record), Some(stretch)) => {
                stretch.steps += 1;
                stretch.examples += record.examples;
                stretch.secs += record.seconds;
                stretch.waiting_secs += record.data_wait;
                stretch.is_complete().then(|| std::mem::take(stretch))?
            }
            (Event::Ended(_), Some(stretch)) => *stretch,
            _ => return None,
        };
        if !stretch.has_waited() || std::mem::replace(&mut self.has_warned, true) {
            return None;
        }
        let Stretch { examples, secs, waiting_secs, .. } = stretch;
        let cause = cause(examples as f64 / (secs - waiting_secs).max(1e-6));
        let cause = cause.map_or_else(String::new, |it| format!(": {it}"));
        let share = 100.0 * waiting_secs / secs;
        Some(format!("training waits for data {share:.0}% of the time{cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{StepRecord, Times};

    /// The warnings of a run whose steps compute for a second, after these waits.
    fn warnings(waits: &[f64]) -> Vec<String> {
        let mut watch = WaitWatch::default();
        let steps = waits.iter().map(|&wait| {
            let record = StepRecord {
                examples: 8,
                seconds: 1.0 + wait,
                data_wait: wait,
                ..Default::default()
            };
            Event::Step(record.into())
        });
        let events = steps.chain([Event::Ended(Times::default())]);
        events
            .filter_map(|event| watch.warning(&event, |speed| Some(format!("{speed:.0}"))))
            .collect()
    }

    #[test]
    fn waiting_over_a_tenth_is_told_once_and_the_start_is_not() {
        let expected = ["training waits for data 20% of the time: 8"];
        assert_eq!(warnings(&[0.25; 100]), expected);
        assert_eq!(warnings(&[0.25; 4]), expected);
        assert_eq!(warnings(&[[0.0; 1001].as_slice(), &[0.25; 20]].concat()), expected);
        assert!(warnings(&[0.11; 100]).is_empty());
        assert!(warnings(&[[60.0].as_slice(), &[0.0; 30]].concat()).is_empty());
    }
}
