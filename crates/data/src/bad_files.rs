//! Passing over files that turn out bad in the middle of a run.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use crate::{Error, Result, lock};

/// Counts the files whose reads fail, and warns once of each.
///
/// A dataset answers a failed read with another draw from the same key. It must go on trying a file
/// that is known to be bad, since what a process knows depends on its rank and on when it started.
#[derive(Debug)]
pub struct BadFiles {
    limit: usize,
    faults: Mutex<BTreeMap<PathBuf, String>>,
}

impl BadFiles {
    /// Passes over up to `limit` different files. With 0, the first failure is an error.
    pub fn new(limit: usize) -> Self {
        Self { limit, faults: Mutex::default() }
    }

    /// The value of `read`, or `None` if a bad file is to be passed over.
    ///
    /// Errors that are not the fault of a file are handed on.
    pub fn tolerate<T>(&self, read: Result<T>) -> Result<Option<T>> {
        let Err(fault) = read else { return read.map(Some) };
        let Some(path) = fault.bad_file().filter(|_| self.limit > 0) else { return Err(fault) };
        let mut faults = lock(&self.faults);
        let is_new = !faults.contains_key(path);
        if is_new {
            faults.insert(path.into(), fault.to_string());
        }
        let (count, limit) = (faults.len(), self.limit);
        if count > limit {
            return Err(Error::BadFiles { limit, faults: faults.values().cloned().collect() });
        }
        drop(faults);
        if is_new {
            tracing::warn!("{fault} (bad file {count} of {limit} allowed; another draw is used)");
        }
        Ok(None)
    }

    /// The first fault of each bad file so far, by path. Each names the file and the cause.
    pub fn faults(&self) -> Vec<String> {
        lock(&self.faults).values().cloned().collect()
    }
}
