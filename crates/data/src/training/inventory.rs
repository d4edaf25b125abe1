//! What a dataset holds, in a form to keep with a run and to compare when it resumes.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Track;
use crate::error::list_some;

/// A dataset's fingerprint, with the name and length of each track.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    /// In hexadecimal, since TOML and many readers of JSON cannot hold 64 bits.
    fingerprint: String,
    tracks: Vec<(String, u64)>,
}

/// How a dataset differs from an earlier one. It displays as a phrase for a warning.
///
/// If all its lists are empty, the difference is in stems, formats or weights.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changes {
    /// The names of the tracks that are new.
    pub added: Vec<String>,
    /// The names of the tracks that are gone.
    pub removed: Vec<String>,
    /// The names of the tracks that have another length.
    pub resized: Vec<String>,
}

impl Inventory {
    pub(super) fn new(fingerprint: u64, tracks: &[Track]) -> Self {
        let tracks = tracks.iter().map(|track| (track.name().to_owned(), track.frames())).collect();
        Self { fingerprint: format!("{fingerprint:016x}"), tracks }
    }

    /// What has changed, or `None` if the fingerprints are the same.
    pub fn changes_since(&self, earlier: &Self) -> Option<Changes> {
        if self.fingerprint == earlier.fingerprint {
            return None;
        }
        // Names may repeat, so each has a count of how many more there now are of each length.
        let mut gains = BTreeMap::<&str, BTreeMap<u64, isize>>::new();
        for (inventory, gain) in [(self, 1), (earlier, -1)] {
            for (name, frames) in &inventory.tracks {
                *gains.entry(name).or_default().entry(*frames).or_default() += gain;
            }
        }
        let mut changes = Changes::default();
        for (name, gains) in gains {
            let count = |sign: isize| gains.values().map(|it| (sign * it).max(0) as usize).sum();
            let (new, gone): (usize, usize) = (count(1), count(-1));
            let names = |count| std::iter::repeat_n(name.to_owned(), count);
            changes.resized.extend(names(new.min(gone)));
            changes.added.extend(names(new.saturating_sub(gone)));
            changes.removed.extend(names(gone.saturating_sub(new)));
        }
        Some(changes)
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists = [
            (&self.added, "added"),
            (&self.removed, "removed"),
            (&self.resized, "of another length"),
        ];
        let parts: Vec<_> = (lists.iter().filter(|(names, _)| !names.is_empty()))
            .map(|(names, how)| format!("{} {how} ({})", names.len(), list_some(names, 3)))
            .collect();
        if parts.is_empty() {
            return f.write_str("the same tracks with other stems, formats or weights");
        }
        f.write_str(&parts.join("; "))
    }
}
