//! Where each rank's time goes, and which rank the others wait for.

use serde::{Deserialize, Serialize};

/// A rank is a straggler if the typical other rank waits for it for this share of a step.
const MAX_WAITING: f64 = 0.1;

/// One rank's mean seconds per step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankTimes {
    /// The forward and backward passes, and the optimizer.
    pub compute: f64,
    /// The wait for this rank's data loader.
    pub data: f64,
    /// The communication that no computation hides, including the wait for slower ranks.
    pub communication: f64,
    /// The mean number of this rank's micro-batches.
    pub micro_batches: f64,
}

impl RankTimes {
    fn zip(self, other: Self, join: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            compute: join(self.compute, other.compute),
            data: join(self.data, other.data),
            communication: join(self.communication, other.communication),
            micro_batches: join(self.micro_batches, other.micro_batches),
        }
    }

    fn busy(&self) -> f64 {
        self.compute + self.data
    }
}

/// The mean times of each rank, over the steps since the number of ranks last changed.
#[derive(Default)]
pub(crate) struct RankMeans {
    sums: Vec<RankTimes>,
    pub(crate) count: u64,
}

impl RankMeans {
    pub(crate) fn add(&mut self, ranks: &[RankTimes]) {
        if ranks.is_empty() {
            return;
        } else if ranks.len() != self.sums.len() {
            *self = Self { sums: vec![RankTimes::default(); ranks.len()], count: 0 };
        }
        self.sums
            .iter_mut()
            .zip(ranks)
            .for_each(|(sum, &times)| *sum = sum.zip(times, |a, b| a + b));
        self.count += 1;
    }

    /// The means, to the microsecond, which keeps the log short.
    pub(crate) fn means(&self) -> Vec<RankTimes> {
        let mean = |sum: f64, _| (sum / self.count as f64 * 1e6).round() / 1e6;
        self.sums.iter().map(|sum| sum.zip(*sum, mean)).collect()
    }

    /// The ranks to show in a table: all of a small job, and otherwise the busiest and the idlest.
    pub(crate) fn notable(&self, limit: usize) -> Vec<(usize, RankTimes)> {
        let mut ranks = by_load(&self.means());
        if ranks.len() > limit {
            ranks.drain(1..=ranks.len() - limit);
        }
        ranks.sort_by_key(|(rank, _)| *rank);
        ranks
    }
}

fn by_load(ranks: &[RankTimes]) -> Vec<(usize, RankTimes)> {
    let mut ranks = Vec::from_iter(ranks.iter().copied().enumerate());
    ranks.sort_by(|a, b| a.1.busy().total_cmp(&b.1.busy()));
    ranks
}

/// The rank that holds the others up, if there is one, and a sentence that says why.
pub(crate) fn straggler(ranks: &[RankTimes]) -> Option<(usize, String)> {
    let mut others = by_load(ranks);
    let ((rank, slowest), (_, typical)) = (others.pop()?, *others.get(others.len() / 2)?);
    let waiting = (slowest.busy() - typical.busy()) / (slowest.busy() + slowest.communication);
    let cause = if slowest.data - typical.data > slowest.compute - typical.compute {
        format!(
            "it waits {:.3} s a step for its data, and they wait {:.3} s",
            slowest.data, typical.data
        )
    } else if slowest.micro_batches >= typical.micro_batches + 0.5 {
        format!(
            "it has {:.0} micro-batches a step, and they have {:.0}; make the number of micro-batches a multiple of {}",
            slowest.micro_batches,
            typical.micro_batches,
            ranks.len()
        )
    } else {
        format!(
            "it computes for {:.3} s a step, and they for {:.3} s; its device may be slower, shared or too hot",
            slowest.compute, typical.compute
        )
    };
    let percent = 100.0 * waiting;
    (waiting > MAX_WAITING).then(|| (rank, format!("rank {rank} is a straggler, and the others wait for it {percent:.0}% of the time: {cause}")))
}

/// Warns, once, of a straggler. Each stretch of steps is judged alone, so that a GPU that slows down late is noticed.
#[derive(Default)]
pub(crate) struct StragglerMonitor {
    window: RankMeans,
    secs: f64,
    has_warned: bool,
}

impl StragglerMonitor {
    pub(crate) fn warning(&mut self, ranks: &[RankTimes], step_secs: f64) -> Option<String> {
        self.window.add(ranks);
        self.secs += step_secs;
        if self.has_warned || self.window.count < 20 || self.secs < 30.0 {
            return None;
        }
        let (_, warning) = straggler(&std::mem::take(self).window.means())?;
        self.has_warned = true;
        Some(warning)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: RankTimes =
        RankTimes { compute: 1.0, data: 0.0, communication: 0.5, micro_batches: 1.0 };
    const SLOW: RankTimes = RankTimes { compute: 1.5, communication: 0.0, ..USUAL };

    #[test]
    fn a_straggler_is_named_with_its_cause() {
        let cases = [
            (SLOW, "computes for 1.500 s"),
            (RankTimes { compute: 1.0, data: 0.5, ..SLOW }, "waits 0.500 s a step for its data"),
            (RankTimes { micro_batches: 2.0, ..SLOW }, "a multiple of 3"),
        ];
        for (slow, cause) in cases {
            let (rank, text) = straggler(&[USUAL, slow, USUAL]).unwrap();
            assert!(
                rank == 1 && text.contains("33% of the time") && text.contains(cause),
                "{text}"
            );
        }
        assert_eq!(straggler(&[USUAL, RankTimes { compute: 1.1, ..USUAL }]), None);
        assert_eq!(straggler(&[SLOW]), None);
    }

    #[test]
    fn a_late_straggler_is_reported_once() {
        let mut monitor = StragglerMonitor::default();
        let steps = [[USUAL; 2]; 1000].into_iter().chain([[USUAL, SLOW]; 100]);
        assert_eq!(steps.filter_map(|ranks| monitor.warning(&ranks, 1.5)).count(), 1);
    }
}
