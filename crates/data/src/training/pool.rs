//! Tracks to draw from, by the weights of their sources.

use crate::{Key, Source, Track};

/// A weight is drawn to one part in this many.
const RESOLUTION: u64 = 1 << 53;

/// Some of the tracks, by their places.
#[derive(Debug)]
pub(super) struct Pool(Vec<Group>);

/// Tracks that are equally likely.
#[derive(Debug)]
struct Group {
    /// The chance of this group and of those before it.
    chance_so_far: f64,
    tracks: Vec<usize>,
}

impl Pool {
    /// The tracks that are `wanted`. A source that has none leaves its weight to the others.
    pub(super) fn new(
        tracks: &[Track],
        sources: &[Source],
        wanted: impl Fn(&Track) -> bool,
    ) -> Self {
        let mut groups: Vec<_> =
            sources.iter().map(|source| (Vec::new(), source.weight.unwrap_or(1.0))).collect();
        for (place, track) in tracks.iter().enumerate().filter(|(_, track)| wanted(track)) {
            let group = sources[track.source()].weight.map_or(0, |_| track.source());
            groups[group].0.push(place);
        }
        groups.retain(|(tracks, _)| !tracks.is_empty());
        // So that the order of the sources changes no draw.
        groups.sort_by_key(|(tracks, _)| tracks[0]);
        // Scaled first, so that the sum cannot overflow.
        let largest = groups.iter().map(|&(_, weight)| weight).fold(0.0, f64::max);
        let total: f64 = groups.iter().map(|(_, weight)| weight / largest).sum();
        let mut chance_so_far = 0.0;
        let group = |(tracks, weight): (Vec<usize>, f64)| {
            chance_so_far += weight / largest / total;
            Group { chance_so_far, tracks }
        };
        Self(groups.into_iter().map(group).collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|group| group.tracks.len()).sum()
    }

    /// The place of a track. The pool must not be empty.
    pub(super) fn draw(&self, key: Key) -> usize {
        let chance = key.stage("source").below(RESOLUTION) as f64 / RESOLUTION as f64;
        let group = self.0.partition_point(|group| group.chance_so_far <= chance);
        *key.stage("song").choose(&self.0[group.min(self.0.len() - 1)].tracks)
    }

    /// `key`, extended by each track's chance of being drawn.
    pub(super) fn hash(&self, key: Key) -> Key {
        self.0.iter().fold(key, |key, group| {
            let key = key.index((group.chance_so_far * f64::from(u32::MAX)) as usize);
            group.tracks.iter().fold(key, |key, &track| key.index(track))
        })
    }
}
