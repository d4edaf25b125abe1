//! Progress bars and signal handling for long jobs other than training.

use std::{
    panic::resume_unwind,
    path::Path,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use consort_data::{Index, IndexProgress};
use consort_dist::{Collective, StopSignals};
use consort_train::{PROGRESS_TARGET, gather, share_of};

use crate::{Error, Result};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// Work that finishes sooner than this shows no bar.
const FIRST_WAIT: Duration = Duration::from_secs(1);

/// A progress bar, which ends when it is dropped.
pub struct Bar {
    due_at: Instant,
    /// The label and the total, once the bar has been drawn.
    shown: Option<(String, u64)>,
}

impl Default for Bar {
    fn default() -> Self {
        Self { due_at: Instant::now() + FIRST_WAIT, shown: None }
    }
}

impl Bar {
    /// Draws the bar if a redraw is due, and returns whether it did.
    pub fn at(&mut self, label: &str, done: u64, total: u64) -> bool {
        self.with_status(label, None, done, total)
    }

    /// Like [`at`](Self::at), but shows `status` in place of the two numbers.
    pub fn with_status(
        &mut self,
        label: &str,
        status: Option<&str>,
        done: u64,
        total: u64,
    ) -> bool {
        let is_due = Instant::now() >= self.due_at;
        if is_due {
            tracing::info!(target: PROGRESS_TARGET, done, total, status, "{label}");
            (self.due_at, self.shown) =
                (Instant::now() + PROGRESS_INTERVAL, Some((label.into(), total)));
        }
        is_due
    }

    fn erase(&mut self) {
        if let Some((label, total)) = self.shown.take() {
            tracing::info!(target: PROGRESS_TARGET, done = total.max(1), total = total.max(1), "{label}");
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.erase();
    }
}

/// A progress bar that also tells the other ranks that this one is alive, and watches for stop signals.
pub struct Watch<'a> {
    /// The process group to report to.
    pub world: &'a dyn Collective,
    signals: StopSignals,
    bar: Bar,
}

impl<'a> Watch<'a> {
    /// Starts catching stop signals, until the `Watch` is dropped.
    pub fn new(world: &'a dyn Collective) -> Self {
        Self { world, signals: StopSignals::catch(), bar: Bar::default() }
    }

    /// Reports this rank's progress. Fails if a stop signal has arrived.
    pub fn at(&mut self, label: &str, done: u64, total: u64) -> Result<()> {
        self.with_status(label, None, done, total)
    }

    /// Like [`at`](Self::at), but shows `status` in place of the two numbers.
    pub fn with_status(
        &mut self,
        label: &str,
        status: Option<&str>,
        done: u64,
        total: u64,
    ) -> Result<()> {
        if self.bar.with_status(label, status, done, total) {
            self.world.announce(0, &format!("{label}, after {done} of {total}"));
        }
        self.signals.received().map_or(Ok(()), |signal| Err(Error::Stopped(signal)))
    }

    /// Splits jobs among the ranks by their `costs`, and calls `work` with the index of each local job and a
    /// callback for the share of it that is done. A job that fails on bad input logs a warning and is skipped.
    /// Returns the jobs that this rank skipped.
    pub fn share(
        &mut self,
        (label, costs): (&str, &[u64]),
        mut work: impl FnMut(usize, &mut dyn FnMut(f64) -> Result<()>) -> Result<()>,
    ) -> Result<Vec<usize>> {
        // The gather is also a barrier, so no rank starts writing to a folder that another rank is still listing.
        let totals = gather(self.world, &(costs.len(), costs.iter().sum::<u64>()))?;
        if totals.iter().any(|total| *total != totals[0]) {
            let advice = "give folders that all hosts share, and that do not change meanwhile";
            return Err(Error::Input(format!("the devices see different files; {advice}")));
        }
        let (share, mut failed) = (share_of(self.world.rank(), totals.len(), costs), Vec::new());
        for (&job, done) in share.iter().zip(0..) {
            let mut report = |part: f64| {
                let (percent, all) = (((part * 100.0) as u64).min(99), share.len() as u64);
                if percent == 0 {
                    return self.at(label, done, all);
                }
                let status = format!("{done}/{all}, and {percent}% of the next");
                self.with_status(label, Some(&status), done * 100 + percent, all * 100)
            };
            match work(job, &mut report) {
                Err(error) if error.is_bad_input() => {
                    tracing::warn!("{error}");
                    failed.push(job);
                }
                outcome => outcome?,
            }
        }
        self.done();
        Ok(failed)
    }

    /// Erases the bar, so that a line can be printed. The next report draws it again.
    pub fn erase(&mut self) {
        self.bar.erase();
    }

    /// Ends the bar.
    pub fn done(&mut self) {
        self.bar = Bar::default();
    }
}

/// The audio file index in the user's cache folder, with as many threads as the current rayon pool.
pub fn usual_index() -> Index {
    let mut index = Index::default();
    index.threads = rayon::current_num_threads();
    index
}

/// Runs `work` with `index` on another thread, while this thread reports its progress to the user and to `world`.
pub fn showing_progress<T: Send>(
    mut index: Index,
    world: &dyn Collective,
    work: impl FnOnce(Index) -> Result<T> + Send,
) -> Result<T> {
    let (sender, updates) = mpsc::channel();
    let ending = sender.clone();
    // Sending fails harmlessly once the data is open and the receiver is gone.
    index.on_progress = Some(Arc::new(move |it| sender.send(Some(it)).unwrap_or(())));
    thread::scope(|scope| {
        let working = scope.spawn(move || (work(index), ending.send(None)).0);
        let (mut shown_at, mut is_shown) = (Instant::now(), false);
        while !working.is_finished() {
            let IndexProgress { phase, done, total, .. } =
                match updates.recv_timeout(PROGRESS_INTERVAL) {
                    Ok(Some(progress)) => progress,
                    Ok(None) => break,
                    Err(_) => continue,
                };
            let is_over = total > 0 && done == total;
            if shown_at.elapsed() >= PROGRESS_INTERVAL || (is_over && is_shown) {
                world.announce(0, &format!("opening the data: {phase}"));
                tracing::info!(target: PROGRESS_TARGET, done, total, "{phase}");
                (shown_at, is_shown) = (Instant::now(), !is_over);
            }
        }
        working.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// A file's name, for a message.
pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Logs the warning `{count} {what}: {the first five names}`. Does nothing if `names` is empty.
pub fn warn_of(names: &[String], what: &str) {
    if !names.is_empty() {
        let (shown, more) = names.split_at(names.len().min(5));
        let rest = if more.is_empty() { "" } else { ", …" };
        tracing::warn!("{} {what}: {}{rest}", names.len(), shown.join(", "));
    }
}
