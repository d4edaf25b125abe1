//! The checkpoints of one run: adding them atomically, finding them, and removing old ones.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use consort_ops::Parameters;

use super::{Checkpoint, Progress, Snapshot, TensorFile};
use crate::{Error, Optimizer, Result};

const NONE_YET: &str = ".none-yet";

/// The folder `checkpoints` of a run, which holds one folder `step-N` for each checkpoint.
#[derive(Clone, Debug)]
pub struct CheckpointStore {
    folder: PathBuf,
}

impl CheckpointStore {
    /// The store of a run folder. Neither folder needs to exist yet.
    pub fn of_run(run: &Path) -> Self {
        Self { folder: run.join("checkpoints") }
    }

    /// Where the checkpoint of a step is, or would be.
    pub fn path(&self, step: u64) -> PathBuf {
        // A run that is killed while replacing a checkpoint leaves the old one as `step-N.replaced`.
        let [path, replaced] = self.names(step);
        if !path.exists() && replaced.exists() { replaced } else { path }
    }

    fn names(&self, step: u64) -> [PathBuf; 2] {
        ["", ".replaced"].map(|suffix| self.folder.join(format!("step-{step}{suffix}")))
    }

    /// The newest intact checkpoint; `None` if there are no checkpoints at all.
    ///
    /// Damaged checkpoints are skipped with a warning. If all are damaged, that is an error.
    pub fn last(&self) -> Result<Option<Checkpoint>> {
        let warn = |error: &Error| tracing::warn!("{error}; trying the one before it");
        self.first_intact(self.steps()?.into_iter().rev(), Checkpoint::verify, warn)
    }

    /// The newest checkpoint whose config can be read. Faster than [`CheckpointStore::last`], since it does not verify
    /// the large files. Damaged checkpoints are skipped without a warning.
    pub fn newest(&self) -> Result<Option<Checkpoint>> {
        self.first_intact(self.steps()?.into_iter().rev(), |found| found.config().map(drop), |_| {})
    }

    /// The checkpoint with the best score, or the newest if no validation had a finite score.
    ///
    /// If its weights are damaged, this warns and falls back to the next best, and then to the newest.
    pub fn best(&self) -> Result<Option<Checkpoint>> {
        let Some(newest) = self.newest()? else { return Ok(None) };
        let bests = Vec::from_iter(newest.progress.bests.iter().map(|best| best.step));
        let others = self.steps()?.into_iter().rev().filter(|step| !bests.contains(step));
        let warn = |error: &Error| tracing::warn!("{error}; trying another checkpoint");
        self.first_intact(bests.iter().copied().chain(others), Checkpoint::verify_weights, warn)
    }

    /// The newest intact checkpoint whose weights are from before `step`, if there is one. With `skips_change_nothing`,
    /// a checkpoint saved after skipped steps counts as having the weights from before those steps.
    pub fn before(&self, step: u64, skips_change_nothing: bool) -> Result<Option<Checkpoint>> {
        let mut checkpoints =
            self.steps()?.into_iter().rev().flat_map(|step| Checkpoint::open(self.path(step)));
        let is_before = |at: &Progress| {
            at.step < step + if skips_change_nothing { at.skipped_in_a_row } else { 0 }
        };
        Ok(checkpoints.find(|found| is_before(&found.progress) && found.verify().is_ok()))
    }

    fn first_intact(
        &self,
        steps: impl Iterator<Item = u64>,
        check: impl Fn(&Checkpoint) -> Result<()>,
        on_damage: impl Fn(&Error),
    ) -> Result<Option<Checkpoint>> {
        let mut steps = steps.peekable();
        while let Some(step) = steps.next() {
            match Checkpoint::open(self.path(step)).and_then(|found| check(&found).map(|()| found))
            {
                Err(error @ Error::DamagedCheckpoint { .. }) if steps.peek().is_some() => {
                    on_damage(&error)
                }
                result => {
                    let advice = "restore it, or train into another folder";
                    return result.map(Some).map_err(|error| advise(error, advice));
                }
            }
        }
        Ok(None)
    }

    /// Adds a checkpoint atomically. Fails if a weight is NaN or infinite.
    pub fn save(
        &self,
        progress: &Progress,
        parameters: &Parameters,
        optimizer: &dyn Optimizer,
        config: &str,
    ) -> Result<PathBuf> {
        let (state, no_average) = (optimizer.state()?.into(), TensorFile::default());
        self.write(&Snapshot::take(progress, parameters, state, no_average, config)?)
    }

    pub(super) fn write(&self, snapshot: &Snapshot) -> Result<PathBuf> {
        let [path, replaced] = self.names(snapshot.progress.step);
        let unfinished = self.folder.join(".unfinished");
        let write = || {
            remove_if_there(&unfinished)?;
            fs::create_dir_all(&unfinished)?;
            snapshot.write(&unfinished)?;
            sync_folder(&unfinished)?;
            snapshot.advance();
            // An earlier checkpoint of this step stays on disk until the new one is in place.
            if path.exists() {
                remove_if_there(&replaced).and_then(|()| fs::rename(&path, &replaced))?;
            }
            fs::rename(&unfinished, &path)?;
            let _ = fs::remove_file(self.folder.join(NONE_YET));
            sync_folder(&self.folder).and_then(|()| remove_if_there(&replaced))
        };
        // A partial checkpoint is useless, and may be what fills the disk.
        let discard = |_: &io::Error| drop(remove_if_there(&unfinished));
        write().inspect_err(discard).map_err(Error::io("write", &path))?;
        Ok(path)
    }

    /// Removes old checkpoints. Keeps the newest `keep`, and those in their `bests` and `former_bests`.
    pub fn prune(&self, keep: usize) -> Result<()> {
        let mut to_remove = self.steps()?;
        for step in to_remove.clone().into_iter().rev().take(keep) {
            to_remove.remove(&step);
            let progress = match Checkpoint::open(self.path(step)) {
                Ok(checkpoint) => checkpoint.progress,
                Err(error) => {
                    tracing::warn!("{error}; it may list the best, so no checkpoint is pruned");
                    return Ok(());
                }
            };
            let bests = progress.bests.iter().map(|best| &best.step).chain(&progress.former_bests);
            to_remove = &to_remove - &bests.copied().collect();
        }
        // Renamed first, so that a half-removed folder is never taken for a checkpoint.
        let leaving = self.folder.join(".leaving");
        for path in to_remove.into_iter().map(|step| self.path(step)) {
            remove_if_there(&leaving)
                .and_then(|()| fs::rename(&path, &leaving))
                .and_then(|()| fs::remove_dir_all(&leaving))
                .map_err(Error::io("remove", &path))?;
        }
        Ok(())
    }

    /// Renames the damaged checkpoints after `step` to `step-N.damaged-K`, to make room for new ones.
    pub(crate) fn set_aside_after(&self, step: u64) -> Result<()> {
        for path in self.steps()?.range(step + 1..).map(|&step| self.path(step)) {
            let mut names = (1..).map(|number| path.with_extension(format!("damaged-{number}")));
            let aside = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(&path, aside).map_err(Error::io("rename", &path))?;
        }
        Ok(())
    }

    /// Writes a marker that the run has saved nothing yet, to distinguish it from a run whose checkpoints have gone
    /// missing.
    pub(crate) fn note_none_yet(&self) -> Result<()> {
        let note = fs::create_dir_all(&self.folder)
            .and_then(|()| fs::write(self.folder.join(NONE_YET), ""));
        note.map_err(Error::io("write", &self.folder))
    }

    pub(crate) fn has_none_yet(&self) -> bool {
        self.folder.join(NONE_YET).exists()
    }

    pub(crate) fn has_any(&self) -> bool {
        self.steps()
            .is_ok_and(|steps| steps.iter().any(|&step| Checkpoint::is_at(&self.path(step))))
    }

    /// The steps that have a checkpoint, intact or not.
    pub fn steps(&self) -> Result<BTreeSet<u64>> {
        if !self.folder.is_dir() {
            return Ok(BTreeSet::new());
        }
        let entries = fs::read_dir(&self.folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let step_of = |entry: &fs::DirEntry| {
            let step = entry
                .file_name()
                .to_str()?
                .strip_prefix("step-")?
                .split('.')
                .next()?
                .parse()
                .ok()?;
            self.names(step).contains(&entry.path()).then_some(step)
        };
        Ok(entries.map_err(Error::io("list", &self.folder))?.iter().filter_map(step_of).collect())
    }
}

fn advise(mut error: Error, advice: &str) -> Error {
    if let Error::DamagedCheckpoint { problem, .. } = &mut error {
        *problem = format!("{problem}; {advice}");
    }
    error
}

fn remove_if_there(folder: &Path) -> io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// Syncs a folder's entries to disk. Only Unix can open a folder for that.
fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { fs::File::open(folder)?.sync_all() } else { Ok(()) }
}
