//! Listing folders in a fixed order, without hidden files and without going round in circles.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use crate::{AUDIO_EXTENSIONS, Error, Result};

/// Common audio that cannot be decoded, which must not go missing without a word.
const UNREAD_EXTENSIONS: [&str; 4] = ["wma", "wv", "ape", "caf"];
/// Folders that systems make for themselves. The first holds the `._*` files of a macOS archive.
const SYSTEM_FOLDERS: [&str; 5] =
    ["__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"];

/// Every file with an extension of audio at any depth below `folder`, sorted.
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

/// The place of `file`'s extension in [`AUDIO_EXTENSIONS`], if it is audio.
pub(super) fn preference(file: &Path) -> Option<usize> {
    let extension = file.extension()?;
    AUDIO_EXTENSIONS.iter().position(|known| extension.eq_ignore_ascii_case(known))
}

/// The visible entries of one folder, sorted.
pub(crate) struct Listing {
    pub(crate) path: PathBuf,
    /// The same for every path that leads to the folder.
    pub(crate) real_path: PathBuf,
    pub(crate) files: Vec<PathBuf>,
    /// Without links that lead back to this folder or to one above it.
    pub(crate) folders: Vec<Folder>,
}

/// A folder that is yet to be listed.
#[derive(Clone)]
pub(crate) struct Folder {
    pub(crate) path: PathBuf,
    real_path: PathBuf,
}

impl Folder {
    fn at(path: &Path) -> Result<Self> {
        let real_path =
            path.canonicalize().map_err(|cause| Error::io("list the folder", path, cause))?;
        Ok(Self { path: path.into(), real_path })
    }

    pub(crate) fn list(&self) -> Result<Listing> {
        let Self { path, real_path } = self.clone();
        let failed = |cause| Error::io("list the folder", &self.path, cause);
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&path).map_err(failed)? {
            let entry = entry.map_err(failed)?;
            let (name, path) = (entry.file_name(), entry.path());
            if name.as_encoded_bytes().starts_with(b".")
                || SYSTEM_FOLDERS.iter().any(|system| name == *system)
            {
                continue;
            }
            let kind = entry.file_type().map_err(failed)?;
            match kind.is_symlink().then(|| path.metadata()) {
                None if kind.is_dir() => {
                    folders.push(Self { path, real_path: real_path.join(name) });
                }
                Some(Ok(target)) if target.is_dir() => {
                    let folder = Self::at(&path)?;
                    if !real_path.starts_with(&folder.real_path) {
                        folders.push(folder);
                    }
                }
                // It may have been a song. A broken link to audio is reported when it is opened.
                Some(Err(cause)) if preference(&path).is_none() => {
                    tracing::warn!("the link {} is left out: {cause}", path.display());
                }
                _ => files.push(path),
            }
        }
        files.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        folders.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        Ok(Listing { path, real_path, files, folders })
    }
}

impl Listing {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Folder::at(path)?.list()
    }

    /// `root` and every folder below it, each once, parents first.
    pub(super) fn read_tree(root: &Path) -> Result<Vec<Self>> {
        let mut listings = Vec::new();
        let mut seen = HashSet::new();
        let mut pending = vec![Folder::at(root)?];
        while let Some(folder) = pending.pop() {
            if seen.insert(folder.real_path.clone()) {
                let listing = folder.list()?;
                pending.extend(listing.folders.iter().rev().cloned());
                listings.push(listing);
            }
        }
        Ok(listings)
    }

    pub(crate) fn audio_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(|file| preference(file).is_some())
    }
}
