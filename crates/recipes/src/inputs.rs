//! Expanding inputs (audio files, folders, and text files that list paths) into the recordings that they name.

use std::path::{Path, PathBuf};

use consort_data::{IndexedFile, find_recordings, read_paths};
use consort_dist::Solo;
use consort_job::{
    Error, Result,
    progress::{showing_progress, usual_index},
};

const LISTS: [&str; 7] = ["csv", "tsv", "txt", "jsonl", "scp", "lst", "list"];

/// Opens each recording once, sorted by absolute path. An unreadable recording is an error.
pub(crate) fn recordings(inputs: &[PathBuf]) -> Result<Vec<IndexedFile>> {
    recordings_by(inputs, |folder| find_recordings(folder))
}

/// Like [`recordings`], but for training: hidden files are skipped with a warning.
pub(crate) fn training_recordings(inputs: &[PathBuf]) -> Result<Vec<IndexedFile>> {
    recordings_by(inputs, |folder| consort_data::find_audio_files(folder))
}

fn recordings_by(
    inputs: &[PathBuf],
    find: fn(&Path) -> consort_data::Result<Vec<PathBuf>>,
) -> Result<Vec<IndexedFile>> {
    let mut files = Vec::new();
    for input in inputs {
        input
            .metadata()
            .map_err(|error| Error::Input(format!("cannot open {}: {error}", input.display())))?;
        let input = resolved(input);
        let found = match (input.is_dir(), is_list(&input)) {
            (true, _) => find(&input)?,
            (_, true) => read_paths(&input)?,
            _ => {
                files.push(IndexedFile::open(&input)?);
                continue;
            }
        };
        if found.is_empty() {
            return Err(Error::Input(format!("{} holds no audio files", input.display())));
        }
        files.extend(open_files(&input, &Vec::from_iter(found.iter().map(|it| resolved(it))))?);
    }
    files.sort_by(|a, b| a.path().cmp(b.path()));
    files.dedup_by(|a, b| a.path() == b.path());
    Ok(files)
}

pub(crate) fn is_list(path: &Path) -> bool {
    path.is_file()
        && path.extension().is_some_and(|ext| LISTS.iter().any(|it| ext.eq_ignore_ascii_case(it)))
}

/// The absolute path, with its folder canonicalised. A symlink to a file keeps its own name.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let whole = consort_job::config::absolute(path);
    let folder = whole.parent().and_then(|it| it.canonicalize().ok());
    folder.zip(whole.file_name()).map_or(whole.clone(), |(folder, name)| folder.join(name))
}

/// Opens the files of a folder or a list through the default file index, showing progress.
pub(crate) fn open_files(source: &Path, files: &[PathBuf]) -> Result<Vec<IndexedFile>> {
    showing_progress(usual_index(), &Solo, |index| Ok(index.open(source, files)?))
}
