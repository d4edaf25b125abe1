//! Finding a store's recordings again after both have moved.

use std::path::{Component, Path, PathBuf};

/// The way from `folder`, which is canonical, to `path`. There is none to a relative path, or to
/// another drive.
pub(super) fn way(folder: &Path, path: &Path) -> Option<PathBuf> {
    let (up, rest) = folder
        .ancestors()
        .enumerate()
        .find_map(|(up, it)| Some((up, path.strip_prefix(it).ok()?)))?;
    Some(PathBuf::from_iter(std::iter::repeat_n(Component::ParentDir, up).chain(rest.components())))
}

/// Where `way` leads from `folder`, if the recording is there and no longer at `path`.
pub(super) fn new_place(folder: &Path, way: &Path, path: &Path) -> Option<PathBuf> {
    let up = way.components().take_while(|&it| it == Component::ParentDir).count();
    let place = folder.ancestors().nth(up)?.join(PathBuf::from_iter(way.components().skip(up)));
    // In this order, so that a store that has not moved asks nothing of the disk.
    (place != path && !path.exists() && place.exists()).then_some(place)
}
