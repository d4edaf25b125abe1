//! Writing an encoder's features of files and folders.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use candle_core::Tensor;
use consort_data::IndexedFile;
use consort_dist::Collective;
use consort_models::write_weights;
use consort_train::{gather, share_of};

use super::{Model, sources::FORMAT};
use crate::{
    Error, Result,
    inputs::{recordings, resolved},
    watch::Watch,
};

/// How features `[frames, features]` of `f32` are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FeatureFormat {
    /// NumPy's `.npy`.
    Npy,
    /// `.safetensors`, under the name `features`.
    Safetensors,
}

/// How [`embed`] writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// By default, `.npy`.
    pub format: FeatureFormat,
}

impl Default for EmbedOptions {
    fn default() -> Self {
        Self { format: FeatureFormat::Npy }
    }
}

/// Writes a file below `out` for each recording of `inputs`, under its path within its folder. The
/// ranks of `world` share them, and `on_written` hears of each that this one has finished.
///
/// A recording that cannot be read brings a warning at once, and an error when the others are done.
pub fn embed(
    model: &Model,
    inputs: &[PathBuf],
    out: &Path,
    &EmbedOptions { format }: &EmbedOptions,
    world: &dyn Collective,
    mut on_written: impl FnMut(&Path),
) -> Result<()> {
    world.announce(0, "opening the recordings");
    let jobs = Vec::from_iter(plan(inputs, out, format)?);
    let share = share_of(
        world.rank(),
        world.world_size(),
        &Vec::from_iter(jobs.iter().map(|it| it.1.frames_at(FORMAT.sample_rate))),
    );
    let (mut watch, mut failures) = (Watch::new(world), 0);
    for ((path, file), done) in share.iter().map(|&it| &jobs[it]).zip(0..) {
        let features = model.embed(file.frames_at(FORMAT.sample_rate) as usize, |samples| {
            watch.at("embedding recordings", done, share.len() as u64)?;
            Ok(Vec::from_iter(file.read(FORMAT, samples.start as u64, samples.len())?))
        });
        match features {
            Err(error) if error.is_bad_input() => {
                tracing::warn!("{error}");
                failures += 1;
            }
            features => {
                write(&features?, path, format).map_err(|it| {
                    Error::Failed(format!("cannot write {}: {it}", path.display()))
                })?;
                on_written(path);
            }
        }
    }
    watch.done();
    match gather(world, &failures)?.iter().sum::<usize>() {
        0 => Ok(()),
        failures => Err(Error::Input(format!(
            "{failures} of {} recordings could not be read; mend or remove them",
            jobs.len()
        ))),
    }
}

fn plan(
    inputs: &[PathBuf],
    out: &Path,
    format: FeatureFormat,
) -> Result<BTreeMap<PathBuf, IndexedFile>> {
    let (mut jobs, extension) =
        (BTreeMap::new(), if format == FeatureFormat::Npy { "npy" } else { "safetensors" });
    for input in inputs {
        let folder = if input.is_dir() {
            input.canonicalize().unwrap_or_default()
        } else {
            resolved(input).with_file_name("")
        };
        for file in recordings(std::slice::from_ref(input))? {
            let within = file
                .path()
                .strip_prefix(&folder)
                .unwrap_or(file.path().file_name().unwrap_or_default().as_ref());
            let (path, own) = (out.join(within).with_extension(extension), file.path().to_owned());
            if let Some(other) = jobs.insert(path.clone(), file).filter(|it| it.path() != own) {
                let [own, other, path] = [&own, other.path(), &path].map(Path::display);
                return Err(Error::Input(format!(
                    "{other} and {own} would both become {path}; rename one, or embed them apart"
                )));
            }
        }
    }
    Ok(jobs)
}

/// Whole or not at all.
fn write(features: &Tensor, path: &Path, format: FeatureFormat) -> std::io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    if format == FeatureFormat::Safetensors {
        return write_weights(path, &[("features".to_owned(), features.clone())].into());
    }
    let partial = path.with_added_extension("partial");
    let outcome = features
        .write_npy(&partial)
        .map_err(std::io::Error::other)
        .and_then(|()| fs::rename(&partial, path));
    outcome.inspect_err(|_| drop(fs::remove_file(&partial)))
}
