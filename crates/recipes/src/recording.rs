//! The config that a run records, and what a resumed run takes from it.

use std::path::{Path, PathBuf};

use consort_train::Checkpoint;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, Result, config::Layer};

pub(crate) fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

/// So that a run's own config resumes it from any working directory.
pub(crate) fn make_absolute<'a>(paths: impl Iterator<Item = &'a mut PathBuf>) {
    paths.for_each(|path| *path = absolute(path));
}

pub(crate) fn to_toml(config: &impl Serialize) -> Result<String> {
    toml::to_string(config).map_err(|error| Error::Config(error.to_string()))
}

/// The value of `key` in a run that is being resumed.
pub(crate) fn kept<T: DeserializeOwned>(
    earlier: Option<&Checkpoint>,
    key: &str,
) -> Result<Option<T>> {
    Ok(earlier.map(Layer::of_checkpoint).transpose()?.and_then(|it| it.value(key)))
}

/// Refuses to resume with a `config` that differs from the checkpoint's in a key that begins with
/// one of `starts`.
pub(crate) fn check_same_model(
    checkpoint: &Checkpoint,
    config: &str,
    starts: &[&str],
) -> Result<()> {
    let changes =
        checkpoint.changes_to(config, |key| starts.iter().any(|it| key.starts_with(it)))?;
    if !changes.is_empty() {
        let (path, changes) = (checkpoint.path().display(), changes.join("\n  "));
        return Err(Error::Config(format!(
            "cannot resume from {path}, which is of another model:\n  {changes}\n\
             Use the run's own config.toml, or train into another --out."
        )));
    }
    Ok(())
}
