//! Predicts how long some work would take on more cores, from the times of its parallel loops' tasks.
//!
//! Time outside the loops is serial. A loop lasts until the last core is done, if each task goes to the first free
//! core. The model knows nothing of memory bandwidth, shared caches or clock speeds, so it gives an upper bound.

use std::{
    array,
    cell::Cell,
    ops::{Add, Sub},
    sync::LazyLock,
    time::Instant,
};

use crate::scoped;

/// Times are kept for 1, 2, 4 and so on up to 64 cores.
const LEVELS: usize = 7;
/// The assumed cost of waking twice as many threads, and of waiting for them at the loop's end.
const DOUBLING_SECS: f64 = 2e-6;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

thread_local! {
    /// While loops are timed: their predicted times so far, minus their real ones.
    static CORRECTION: Cell<Option<CoreTimes>> = const { Cell::new(None) };
}

/// The seconds that some work would take on different numbers of cores.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CoreTimes {
    by_level: [f64; LEVELS],
    /// The time on unlimited cores.
    critical_path: f64,
    serial: f64,
}

impl CoreTimes {
    /// Runs `work` on this thread, and returns its result and times.
    pub fn of<T>(work: impl FnOnce() -> T) -> (T, Self) {
        scoped::with(&CORRECTION, Some(Self::default()), || {
            let start = Self::now();
            (work(), Self::now() - start)
        })
    }

    /// A clock: subtract two readings from one thread. It predicts only while a [`Profiler`](crate::Profiler) runs.
    pub fn now() -> Self {
        Self::of_serial(ORIGIN.elapsed().as_secs_f64()) + CORRECTION.get().unwrap_or_default()
    }

    /// The seconds on `cores`, which is rounded down to a power of two from 1 to 64.
    pub fn secs_on(&self, cores: usize) -> f64 {
        self.by_level[(cores.max(1).ilog2() as usize).min(LEVELS - 1)]
    }

    /// The time on one core over the time on `cores`.
    pub fn speed_up(&self, cores: usize) -> f64 {
        self.secs_on(1) / self.secs_on(cores)
    }

    /// The seconds outside parallel loops.
    pub fn serial_secs(&self) -> f64 {
        self.serial
    }

    /// The seconds of each parallel loop's longest task, summed over the loops.
    pub fn longest_task_secs(&self) -> f64 {
        self.critical_path - self.serial
    }

    fn of_serial(secs: f64) -> Self {
        Self { by_level: [secs; LEVELS], critical_path: secs, serial: secs }
    }

    fn of_loop(tasks: &[Self]) -> Self {
        // Tasks with loops of their own may each take several cores, so the best such division counts.
        let has_loops = tasks.iter().any(|task| task.critical_path != task.by_level[0]);
        let by_level = array::from_fn(|level| {
            let divided = |inner: usize| {
                let secs = tasks.iter().map(|task| task.by_level[inner]);
                last_finish(secs, 1 << (level - inner))
            };
            let inner_levels = 0..=if has_loops { level } else { 0 };
            inner_levels.map(divided).fold(f64::MAX, f64::min) + level as f64 * DOUBLING_SECS
        });
        let critical_path = tasks.iter().map(|task| task.critical_path).fold(0.0, f64::max);
        Self { by_level, critical_path, serial: 0.0 }
    }

    fn zip(self, other: Self, combine: fn(f64, f64) -> f64) -> Self {
        Self {
            by_level: array::from_fn(|level| combine(self.by_level[level], other.by_level[level])),
            critical_path: combine(self.critical_path, other.critical_path),
            serial: combine(self.serial, other.serial),
        }
    }
}

impl Add for CoreTimes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, f64::add)
    }
}

impl Sub for CoreTimes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, f64::sub)
    }
}

/// When the last of `cores` is done, if each task goes to the first core that is free.
fn last_finish(tasks: impl Iterator<Item = f64>, cores: usize) -> f64 {
    let mut finishes = std::collections::VecDeque::from(vec![0.0; cores]);
    for secs in tasks {
        let finish = finishes.pop_front().unwrap_or_default() + secs;
        finishes.insert(finishes.partition_point(|&other| other <= finish), finish);
    }
    finishes.pop_back().unwrap_or_default()
}

pub(crate) fn set_timed(is_timed: bool) {
    CORRECTION.set(is_timed.then(CoreTimes::default));
}

pub(crate) fn is_timed() -> bool {
    CORRECTION.get().is_some()
}

/// Runs a loop that returns its tasks' times, and advances this thread's clock by the prediction for it.
pub(crate) fn time_loop(run: impl FnOnce() -> Vec<CoreTimes>) {
    let (earlier, start) = (CORRECTION.get().unwrap_or_default(), Instant::now());
    let predicted = CoreTimes::of_loop(&run());
    CORRECTION.set(Some(earlier + predicted - CoreTimes::of_serial(start.elapsed().as_secs_f64())));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_secs(times: CoreTimes, expected: [(usize, f64); 4]) {
        for (cores, secs) in expected {
            assert!((times.secs_on(cores) - secs).abs() < 1e-3, "{cores} cores: {times:?}");
        }
    }

    fn loop_of(secs: &[f64]) -> CoreTimes {
        CoreTimes::of_loop(&Vec::from_iter(secs.iter().copied().map(CoreTimes::of_serial)))
    }

    #[test]
    fn a_loop_lasts_until_its_last_core_is_done() {
        assert_secs(loop_of(&[1.0; 17]), [(1, 17.0), (2, 9.0), (16, 2.0), (64, 1.0)]);
        let uneven = loop_of(&[1.0, 1.0, 1.0, 5.0]) + CoreTimes::of_serial(2.0);
        assert_secs(uneven, [(1, 10.0), (2, 8.0), (4, 7.0), (64, 7.0)]);
        assert_eq!((uneven.serial_secs(), uneven.longest_task_secs()), (2.0, 5.0));
    }

    #[test]
    fn tasks_with_loops_overlap_their_serial_parts() {
        let task = loop_of(&[1.0; 16]) + CoreTimes::of_serial(4.0);
        assert_secs(CoreTimes::of_loop(&[task; 4]), [(1, 80.0), (4, 20.0), (16, 8.0), (64, 5.0)]);
    }
}
