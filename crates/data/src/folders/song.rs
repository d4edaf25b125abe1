//! Finding and checking the files of one song, for training and validation alike.

use std::path::{Path, PathBuf};

use super::listing::{EXTENSIONS, Listing, preference};
use crate::error::{Faults, require_positive};
use crate::{AudioFile, Error, Result};

pub(super) fn check_arguments(folders: &[PathBuf], stems: &[String]) -> Result<()> {
    require_positive("the number of data folders", folders.len())?;
    require_positive("the number of stems", stems.len())?;
    for (i, stem) in stems.iter().enumerate() {
        if stems[..i].iter().any(|earlier| earlier.to_lowercase() == stem.to_lowercase()) {
            let expected = format!("free of repeats, such as `{stem}`");
            return Err(Error::parameter("the list of stems", format!("{stems:?}"), expected));
        }
    }
    Ok(())
}

/// The audio files called `name`, in any letter case.
pub(super) fn files_named<'a>(song: &'a Listing, name: &str) -> Vec<&'a PathBuf> {
    let name = name.to_lowercase();
    let is_named = |file: &&PathBuf| {
        file.file_stem().is_some_and(|stem| stem.to_string_lossy().to_lowercase() == name)
    };
    song.audio_files().filter(is_named).collect()
}

pub(super) fn has_any_stem(song: &Listing, stems: &[String]) -> bool {
    stems.iter().any(|stem| !files_named(song, stem).is_empty())
}

/// Opens the preferred file called `name`, if the song has one.
pub(super) fn open_named(song: &Listing, name: &str) -> Result<Option<AudioFile>> {
    let mut files = files_named(song, name);
    files.sort_by_key(|file| preference(file));
    match files[..] {
        [] => Ok(None),
        [first, second, ..] if preference(first) == preference(second) => {
            let (first, second) = (file_name(first), file_name(second));
            let problem = format!("both {first} and {second} could be `{name}`; remove one");
            Err(Error::folder(&song.path, problem))
        }
        [path, ..] => match AudioFile::open(path)? {
            file if file.frames() == 0 => {
                Err(Error::file(path, "holds no audio frames; replace it or remove the song"))
            }
            file => Ok(Some(file)),
        },
    }
}

/// Opens every stem, or notes all that is wrong with them and gives `None`.
pub(super) fn open_stems(
    song: &Listing,
    stems: &[String],
    faults: &mut Faults,
) -> Option<Vec<AudioFile>> {
    let (mut files, mut missing) = (Vec::new(), Vec::new());
    for stem in stems {
        match faults.note(open_named(song, stem)) {
            Some(Some(file)) => files.push(file),
            Some(None) => missing.push(format!("`{stem}`")),
            None => {}
        }
    }
    if !missing.is_empty() {
        let problem = format!(
            "no .{} file for {} (the folder has {}); add or rename files, or remove the song",
            EXTENSIONS.join("/."),
            missing.join(", "),
            describe_files(song),
        );
        faults.push(Error::folder(&song.path, problem));
    }
    (files.len() == stems.len()).then_some(files)
}

/// A song is as long as its shortest file, which is worth a word if that loses much of it, and is
/// a fault if the file was cut short.
pub(super) fn check_lengths<'a>(files: impl IntoIterator<Item = &'a AudioFile>) -> Result<()> {
    let secs = |file: &AudioFile| file.frames() as f64 / f64::from(file.format().sample_rate);
    let mut files: Vec<_> = files.into_iter().collect();
    files.sort_by(|a, b| secs(a).total_cmp(&secs(b)));
    let [shortest, .., longest] = files[..] else { return Ok(()) };
    if secs(shortest) < 0.9 * secs(longest) {
        let (own, other) = (secs(shortest), secs(longest));
        let lengths = format!("lasts {own:.2} s, but {} {other:.2} s", file_name(longest.path()));
        if shortest.is_cut_short() {
            return Err(Error::file(
                shortest.path(),
                format!("is cut short: it {lengths}; copy it again"),
            ));
        }
        tracing::warn!("{} {lengths}; the rest of the song is not used", shortest.path().display());
    }
    Ok(())
}

/// The fault of a data folder without a single song.
pub(super) fn no_songs(folder: &Listing, stems: &[String]) -> Error {
    let files: Vec<_> = stems.iter().map(|stem| format!("<song>/{stem}.wav")).collect();
    let (found, expected) = (describe_files(folder), files.join(", "));
    Error::folder(&folder.path, format!("holds no songs (it has {found}); expected {expected}"))
}

fn describe_files(folder: &Listing) -> String {
    const LISTED: usize = 10;
    let names: Vec<_> = folder.files.iter().take(LISTED).map(|file| file_name(file)).collect();
    match folder.files.len() {
        0 => "no files".into(),
        count if count <= LISTED => names.join(", "),
        count => format!("{} and {} more", names.join(", "), count - LISTED),
    }
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// The length of the shortest of `files` at `sample_rate`.
pub(super) fn shortest_frames<'a>(
    files: impl IntoIterator<Item = &'a AudioFile>,
    sample_rate: u32,
) -> u64 {
    files.into_iter().map(|file| file.frames_at(sample_rate)).min().unwrap_or(0)
}
