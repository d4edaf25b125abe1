//! The files of a run folder beside its checkpoints. Only rank 0 has them open.

use std::{
    fs::{self, File, TryLockError},
    io::{self, BufRead, BufReader, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{CheckpointStore, Error, Progress, Result, checkpoint::CONFIG};

const METRICS: &str = "metrics.jsonl";
const LOCK: &str = ".lock";

/// The sole right to write a run folder.
pub(crate) struct RunFiles {
    folder: PathBuf,
    metrics: File,
    /// The system releases it when the process ends, however it ends.
    _lock: File,
}

impl RunFiles {
    pub(crate) fn claim(folder: &Path) -> Result<Self> {
        let refusal = |problem: String| Error::RunFolder { path: folder.to_owned(), problem };
        let unwritable = |error: io::Error| refusal(format!("{error}; choose another folder"));
        let open =
            |name| File::options().create(true).read(true).append(true).open(folder.join(name));
        let is_new = !folder.join(LOCK).exists() && !CheckpointStore::of_run(folder).has_any();
        if let Some(name) =
            [CONFIG, METRICS].iter().find(|name| is_new && folder.join(name).exists())
        {
            return Err(refusal(format!("it is not a run, and its {name} would be overwritten")));
        }
        fs::create_dir_all(folder).map_err(unwritable)?;
        let lock = open(LOCK).map_err(unwritable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(refusal("another process is training in it".to_owned()));
            }
            Err(TryLockError::Error(error)) => {
                let folder = folder.display();
                tracing::warn!("cannot lock {folder} ({error}); start no second run in it");
            }
        }
        Ok(Self {
            folder: folder.to_owned(),
            metrics: open(METRICS).map_err(unwritable)?,
            _lock: lock,
        })
    }

    /// Writes the config, and drops the log's lines after `resumed`, whose work is to be redone.
    pub(crate) fn begin(&mut self, config: &str, resumed: Option<&Progress>) -> Result<()> {
        let (path, unfinished) = (self.folder.join(CONFIG), self.folder.join(".config.unfinished"));
        let replace = fs::write(&unfinished, config).and_then(|()| fs::rename(&unfinished, &path));
        replace.map_err(Error::io("write", &path))?;
        let rewind = bytes_up_to(&self.metrics, resumed).and_then(|len| self.metrics.set_len(len));
        self.logged(rewind)
    }

    pub(crate) fn log(&mut self, record: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(record).map_err(io::Error::from);
        let written = line.and_then(|line| self.metrics.write_all(format!("{line}\n").as_bytes()));
        self.logged(written)
    }

    /// To be called before a checkpoint is saved, so that the log never lags behind one.
    pub(crate) fn sync(&self) -> Result<()> {
        self.logged(self.metrics.sync_data())
    }

    fn logged(&self, result: io::Result<()>) -> Result<()> {
        result.map_err(Error::io("write", &self.folder.join(METRICS)))
    }
}

/// The length of the log up to its last whole line of work that `resumed` includes.
fn bytes_up_to(log: &File, resumed: Option<&Progress>) -> io::Result<u64> {
    #[derive(Deserialize)]
    struct Line {
        event: String,
        step: u64,
    }
    let is_done = |Line { event, step }| {
        let is_owed =
            |at: &Progress| at.owes_validation && step == at.step && event == "validation";
        resumed.is_some_and(|at| step <= at.step && !is_owed(at))
    };

    let (mut reader, mut line) = (BufReader::new(log), Vec::new());
    let (mut read, mut kept) = (0, 0);
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        read += line.len() as u64;
        if serde_json::from_slice(&line).is_ok_and(is_done) {
            kept = read;
        }
        line.clear();
    }
    Ok(kept)
}
