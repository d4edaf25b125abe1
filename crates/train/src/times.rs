//! Measures the time that a run spends in each phase, such as data loading or the forward pass.

use std::time::{Duration, Instant};

use consort_ops::CoreTimes;
use serde::{Serialize, Serializer};

/// The seconds that one rank has spent in each phase.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Times([f64; Times::NAMES.len()]);

#[derive(Clone, Copy)]
pub(crate) enum Phase {
    Data,
    Forward,
    Backward,
    Communication,
    Optimizer,
    Validation,
    Saving,
    Other,
}

impl Phase {
    pub(crate) fn name(self) -> &'static str {
        Times::NAMES[self as usize]
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Lap {
    pub(crate) phase: Phase,
    pub(crate) start: Instant,
    pub(crate) end: Instant,
    /// The lap's end on the profiler's clock.
    pub(crate) clock: CoreTimes,
}

impl Lap {
    pub(crate) fn secs(&self) -> f64 {
        (self.end - self.start).as_secs_f64()
    }
}

impl Times {
    const NAMES: [&str; 8] = [
        "data",
        "forward",
        "backward",
        "communication",
        "optimizer",
        "validation",
        "saving",
        "other",
    ];

    /// Each phase's name and seconds. `communication` includes waiting for slower ranks, `saving` counts only the time
    /// that blocks training, and `other` is the loop itself with its log and observers.
    pub fn by_name(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        Self::NAMES.into_iter().zip(self.0)
    }

    pub(crate) fn of(&self, phase: Phase) -> f64 {
        self.0[phase as usize]
    }
}

impl Serialize for Times {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Microseconds are enough, and keep the log short.
        serializer
            .collect_map(self.by_name().map(|(name, secs)| (name, (secs * 1e6).round() / 1e6)))
    }
}

/// Attributes all elapsed time to phases.
pub(crate) struct Stopwatch {
    last_lap: Instant,
    recent: Times,
    pub(crate) total: Times,
    /// Records each lap while this is `Some`, for the profiler.
    pub(crate) laps: Option<Vec<Lap>>,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        let (recent, total) = Default::default();
        Self { last_lap: Instant::now(), recent, total, laps: None }
    }

    /// Attributes the time since the last lap to `phase`, and returns it in seconds.
    pub(crate) fn lap(&mut self, phase: Phase) -> f64 {
        let end = Instant::now();
        let lap = Lap {
            phase,
            start: std::mem::replace(&mut self.last_lap, end),
            end,
            clock: CoreTimes::now(),
        };
        self.add(phase, lap.secs());
        self.laps.iter_mut().for_each(|laps| laps.push(lap));
        lap.secs()
    }

    /// Moves the final `secs` of the latest lap from the phase `from` to the phase `to`.
    pub(crate) fn shift(&mut self, secs: f64, from: Phase, to: Phase) {
        self.add(from, -secs);
        self.add(to, secs);
        if let Some(laps) = &mut self.laps
            && let Some(last) = laps.last_mut()
        {
            let (start, end) =
                ((last.end - Duration::from_secs_f64(secs)).max(last.start), last.end);
            last.end = start;
            let clock = last.clock;
            laps.push(Lap { phase: to, start, end, clock });
        }
    }

    /// The time per phase since the last call.
    pub(crate) fn take_recent(&mut self) -> Times {
        std::mem::take(&mut self.recent)
    }

    fn add(&mut self, phase: Phase, secs: f64) {
        self.recent.0[phase as usize] += secs;
        self.total.0[phase as usize] += secs;
    }
}
