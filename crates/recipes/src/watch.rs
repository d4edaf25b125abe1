//! Showing that a long job without steps is alive, and ending it on a signal.

use std::time::Instant;

use consort_dist::{Collective, StopSignals};

use crate::{Error, PROGRESS_TARGET, Result, storage::PROGRESS_INTERVAL};

pub(crate) struct Watch<'a> {
    pub(crate) world: &'a dyn Collective,
    signals: StopSignals,
    told_at: Instant,
    /// The label and the total of a bar that is being shown.
    shown: Option<(&'static str, u64)>,
}

impl<'a> Watch<'a> {
    pub(crate) fn new(world: &'a dyn Collective) -> Self {
        Self { world, signals: StopSignals::catch(), told_at: Instant::now(), shown: None }
    }

    /// Tells how far this rank is, and fails if it is to stop.
    pub(crate) fn at(&mut self, label: &'static str, done: u64, total: u64) -> Result<()> {
        if self.told_at.elapsed() >= PROGRESS_INTERVAL {
            self.world.announce(0, &format!("{label}, after {done} of {total}"));
            tracing::info!(target: PROGRESS_TARGET, done, total, "{label}");
            (self.told_at, self.shown) = (Instant::now(), Some((label, total)));
        }
        self.signals.received().map_or(Ok(()), |signal| Err(Error::Stopped(signal)))
    }

    /// Ends the bar.
    pub(crate) fn done(&mut self) {
        if let Some((label, total)) = self.shown.take() {
            tracing::info!(target: PROGRESS_TARGET, done = total, total, "{label}");
        }
    }
}
