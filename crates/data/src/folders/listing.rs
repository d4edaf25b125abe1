//! Listing folders in a fixed order, without hidden files and without going round in circles.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// The extensions that count as audio, the preferred one first.
pub(super) const EXTENSIONS: [&str; 4] = ["wav", "flac", "ogg", "mp3"];
/// Common audio that cannot be decoded, which must not go missing without a word.
const UNREAD_EXTENSIONS: [&str; 8] = ["m4a", "aac", "opus", "aif", "aiff", "wma", "wv", "ape"];

/// Every `.wav`, `.flac`, `.ogg` and `.mp3` file at any depth below `folder`, sorted.
///
/// Extensions match in any letter case and hidden names are skipped. Symbolic links are followed,
/// but each folder is listed once. Audio of other formats brings a warning.
pub fn find_audio_files(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let listings = Listing::read_tree(folder.as_ref())?;
    let mut files: Vec<_> = listings.iter().flat_map(Listing::audio_files).cloned().collect();
    files.sort();
    let is_unread = |file: &&PathBuf| {
        let is_named = |extension| {
            UNREAD_EXTENSIONS.iter().any(|it| OsStr::eq_ignore_ascii_case(extension, it))
        };
        file.extension().is_some_and(is_named)
    };
    let mut unread = listings.iter().flat_map(|listing| &listing.files).filter(is_unread);
    if let Some(first) = unread.next() {
        let (count, first) = (1 + unread.count(), first.display());
        tracing::warn!(
            "audio files left out for their format: {count}, such as {first}; convert them to FLAC"
        );
    }
    Ok(files)
}

/// The place of `file`'s extension in [`EXTENSIONS`], if it is audio.
pub(super) fn preference(file: &Path) -> Option<usize> {
    let extension = file.extension()?;
    EXTENSIONS.iter().position(|known| extension.eq_ignore_ascii_case(known))
}

/// The visible entries of one folder, sorted.
pub(super) struct Listing {
    pub(super) path: PathBuf,
    /// The same for every path that leads to the folder.
    pub(super) real_path: PathBuf,
    pub(super) files: Vec<PathBuf>,
    pub(super) folders: Vec<PathBuf>,
}

impl Listing {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let failed = |cause| Error::io("list the folder", path, cause);
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(path).map_err(failed)? {
            let entry = entry.map_err(failed)?;
            let name = entry.file_name();
            // Archives made on macOS unpack their `._*` files into `__MACOSX`.
            if name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX" {
                continue;
            }
            // A broken link counts as a file, so that opening it reports it.
            let kind = entry.file_type().map_err(failed)?;
            if kind.is_dir() || (kind.is_symlink() && entry.path().is_dir()) {
                folders.push(entry.path());
            } else {
                files.push(entry.path());
            }
        }
        files.sort();
        folders.sort();
        let real_path = path.canonicalize().map_err(failed)?;
        Ok(Self { path: path.into(), real_path, files, folders })
    }

    /// `root` and every folder below it, each once, parents first.
    pub(super) fn read_tree(root: &Path) -> Result<Vec<Self>> {
        let mut listings = Vec::new();
        let mut seen = HashSet::new();
        let mut pending = vec![root.to_path_buf()];
        while let Some(path) = pending.pop() {
            let listing = Self::read(&path)?;
            if seen.insert(listing.real_path.clone()) {
                pending.extend(listing.folders.iter().rev().cloned());
                listings.push(listing);
            }
        }
        Ok(listings)
    }

    pub(super) fn audio_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(|file| preference(file).is_some())
    }
}
