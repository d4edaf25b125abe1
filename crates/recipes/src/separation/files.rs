//! Separating audio files into folders of stems.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use consort_data::{AudioFile, find_audio_files, write_wav};

use super::{DataConfig, Model};
use crate::{Error, Result};

/// Writes `out/<input's name without extension>/<stem>.wav` for each input, as 32-bit floats at
/// the input's own rate and length. `on_written` hears of each file.
///
/// A folder stands for all audio below it, whose subfolders are kept. Every input is opened before
/// the first is separated.
pub fn separate_files(
    model: &Model,
    inputs: &[PathBuf],
    out: &Path,
    mut on_written: impl FnMut(&Path),
) -> Result<()> {
    let planned = plan(inputs, out)?;
    protect_recordings(model, &planned)?;
    for (folder, file) in planned {
        create_folder(&folder)?;
        let sample_rate = file.format().sample_rate;
        let song = file.read_all(model.format_at(sample_rate))?;
        let stems = model.separate_at(song.view(), sample_rate)?;
        if !stems.iter().flatten().all(|sample| sample.is_finite()) {
            let path = file.path().display();
            return Err(Error::Failed(format!("the model's output for {path} is not finite")));
        }
        for (name, stem) in model.config().targets().iter().zip(stems) {
            let path = stem_path(&folder, name);
            write_wav(&path, stem.view(), sample_rate)
                .map_err(|error| Error::Failed(error.to_string()))?;
            on_written(&path);
        }
    }
    Ok(())
}

/// Each input file, by the folder that its stems go to.
fn plan(inputs: &[PathBuf], out: &Path) -> Result<BTreeMap<PathBuf, AudioFile>> {
    let mut planned = BTreeMap::<PathBuf, AudioFile>::new();
    for input in inputs {
        let (base, mut files) = match input.is_dir() {
            true => (input.as_path(), find_audio_files(input)?),
            false => (input.parent().unwrap_or(input), vec![input.clone()]),
        };
        // The stems of an earlier call are not songs.
        files.retain(|file| !input.is_dir() || !is_inside(file, out) || is_inside(input, out));
        if files.is_empty() {
            return Err(Error::Input(format!("{} holds no audio files", input.display())));
        }
        for path in files {
            let folder = out.join(path.strip_prefix(base).unwrap_or(&path).with_extension(""));
            match planned.insert(folder.clone(), AudioFile::open(&path)?) {
                Some(other) if other.path() != path => {
                    let [other, path, folder] = [other.path(), &path, &folder].map(Path::display);
                    return Err(Error::Input(format!(
                        "the stems of {other} and of {path} would both go to {folder}; \
                         separate them into different folders, or give the folder that holds both"
                    )));
                }
                _ => {}
            }
        }
    }
    Ok(planned)
}

/// Earlier stems may be replaced, but neither an input nor the stems that the model learnt from.
fn protect_recordings(model: &Model, planned: &BTreeMap<PathBuf, AudioFile>) -> Result<()> {
    let DataConfig { train, valid, .. } = &model.config().data;
    let is_song = |folder: &&PathBuf| train.iter().chain(valid).any(|data| is_inside(folder, data));
    if let Some(folder) = planned.keys().find(is_song).map(|folder| folder.display()) {
        let problem =
            format!("{folder} is in the model's data, whose true stems would be overwritten");
        return Err(Error::Input(format!("{problem}; choose another --out")));
    }
    let sources: BTreeSet<_> =
        planned.values().filter_map(|file| file.path().canonicalize().ok()).collect();
    for folder in planned.keys() {
        let mut paths = model.config().targets().iter().map(|stem| stem_path(folder, stem));
        if let Some(path) =
            paths.find(|path| path.canonicalize().is_ok_and(|path| sources.contains(&path)))
        {
            let problem = format!("the input {} would be overwritten", path.display());
            return Err(Error::Input(format!("{problem}; choose another --out")));
        }
    }
    Ok(())
}

pub(super) fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| {
        Error::Input(format!("cannot create {}: {error}; choose another --out", folder.display()))
    })
}

fn stem_path(folder: &Path, stem: &str) -> PathBuf {
    folder.join(format!("{stem}.wav"))
}

pub(super) fn is_inside(path: &Path, folder: &Path) -> bool {
    matches!((path.canonicalize(), folder.canonicalize()), (Ok(path), Ok(folder)) if path.starts_with(&folder))
}
