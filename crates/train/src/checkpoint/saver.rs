//! Writing checkpoints on a thread of their own, one at a time.

use std::{
    fs::File,
    panic::resume_unwind,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{CheckpointStore, Snapshot, Writing};
use crate::{Error, Result, log::METRICS};

/// Dropping it waits for the write under way, so no way out of a run loses that.
#[derive(Default)]
pub(crate) struct Saver {
    writer: Option<JoinHandle<Result<PathBuf>>>,
    writing: Arc<Writing>,
}

impl Saver {
    /// Begins to write, and then to prune to `keep` checkpoints. The last write must be collected.
    pub(crate) fn start(
        &mut self,
        run: &Path,
        snapshot: Snapshot,
        keep: Option<usize>,
    ) -> Result<()> {
        let (store, log) = (CheckpointStore::of_run(run), run.join(METRICS));
        self.writing = snapshot.writing.clone();
        let write = move || {
            // First, so that the log never lags behind a checkpoint.
            let synced = File::options().append(true).open(&log).and_then(|log| log.sync_data());
            synced.map_err(Error::io("write", &log))?;
            let path = store.write(&snapshot)?;
            keep.map_or(Ok(()), |keep| store.prune(keep)).map(|()| path)
        };
        let writer = thread::Builder::new().name("saver".into()).spawn(write);
        self.writer = Some(writer.map_err(Error::io("start a thread to save in", run))?);
        Ok(())
    }

    pub(crate) fn is_writing(&self) -> bool {
        self.writer.as_ref().is_some_and(|writer| !writer.is_finished())
    }

    /// Waits for the write under way, and calls `on_advance` whenever that has got further.
    pub(crate) fn wait(&self, on_advance: impl Fn()) {
        self.wait_while(|| self.is_writing(), on_advance);
    }

    /// The same until the weights and the optimizer's state may change. Returns whether it waited.
    pub(crate) fn wait_for_tensors(&self, on_advance: impl Fn()) -> bool {
        let needs_them = || self.is_writing() && !self.writing.has_tensors.load(Ordering::Acquire);
        needs_them().then(|| self.wait_while(needs_them, on_advance)).is_some()
    }

    fn wait_while(&self, is_busy: impl Fn() -> bool, on_advance: impl Fn()) {
        let mut seen = None;
        while is_busy() {
            let advances = Some(self.writing.advances.load(Ordering::Relaxed));
            if std::mem::replace(&mut seen, advances) != advances {
                on_advance();
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Waits for the last write, and returns its folder unless that has been collected before.
    pub(crate) fn collect(&mut self) -> Result<Option<PathBuf>> {
        self.writer
            .take()
            .map(|writer| writer.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .transpose()
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        if let Some(Ok(Err(error))) = self.writer.take().map(JoinHandle::join) {
            tracing::warn!("{error}");
        }
    }
}
