//! The files that are drawn from together, checked against each other.

use super::StemOptions;
use super::discovery::{Discovery, Found};
use crate::error::{Faults, warn_of_some};
use crate::folders::song::{check_lengths, shortest_frames};
use crate::{IndexedFile, Key, Source};

/// A song, or a single file of one stem in the layouts that have no songs.
#[derive(Debug, Clone)]
pub struct Track {
    name: String,
    source: usize,
    frames: u64,
    /// Each with its place, in order.
    stems: Box<[(usize, IndexedFile)]>,
    mixture: Option<Box<IndexedFile>>,
    /// Of all that affects draws, and of nothing that tells where the files are.
    pub(super) hash: u64,
}

impl Track {
    /// The sound tracks of all sources, sorted.
    pub(super) fn open_all(
        sources: &[Source],
        stems: &[String],
        options: &StemOptions,
        faults: &mut Faults,
    ) -> Vec<Self> {
        let (mut tracks, mut warnings) = (Vec::new(), Vec::new());
        for (source, Source { path, .. }) in sources.iter().enumerate() {
            let found = Discovery { source: path, stems, options }.find(faults);
            let paths: Vec<_> = (found.iter())
                .flat_map(|song| song.stems.iter().map(|(_, path)| path).chain(&song.mixture))
                .collect();
            let mut files = options.index.open_each(path, &paths, faults).into_iter();
            tracks.reserve(found.len());
            for found in found {
                let track = Self::assemble(found, source, &mut files, options);
                for file in track.files() {
                    faults.note(file.check_channels(options.format.channels));
                }
                warnings.extend(faults.note(check_lengths(track.files())).flatten());
                tracks.push(track);
            }
        }
        warn_of_some(&warnings);
        tracks.sort_unstable_by(|a, b| a.order().cmp(&b.order()));
        tracks
    }

    /// Nothing here changes when a source is moved, and the order of sources only settles ties.
    fn order(&self) -> impl Ord {
        (&self.name, self.hash, self.source, self.stems.first().map(|(_, file)| file.path()))
    }

    /// Takes the files of `found` from `files`. Those that are `None` have had their fault noted.
    fn assemble(
        found: Found,
        source: usize,
        files: &mut impl Iterator<Item = Option<IndexedFile>>,
        options: &StemOptions,
    ) -> Self {
        let mut stems = Vec::with_capacity(found.stems.len());
        stems.extend(found.stems.iter().filter_map(|&(stem, _)| Some((stem, files.next()??))));
        let mixture = found.mixture.and_then(|_| files.next()?).map(Box::new);
        let mut track =
            Self { name: found.name, source, frames: 0, stems: stems.into(), mixture, hash: 0 };
        track.frames = shortest_frames(track.files(), options.format.sample_rate);
        let named = Key::new(0, 0, 0).stage(&track.name);
        let with_stems = track.stems().fold(named, |key, (stem, _)| key.index(stem));
        let add = |key: Key, file: &IndexedFile| {
            let format = file.format();
            key.index(file.frames() as usize)
                .index(format.sample_rate as usize)
                .index(format.channels)
        };
        track.hash = track.files().fold(with_stems, add).value();
        track
    }

    /// The song's folder name, or else the stem and the end of the file's path. It may be shared.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The place of its source among those that were given.
    pub fn source(&self) -> usize {
        self.source
    }

    /// The length of its shortest file, at the rate that chunks have.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// The stems that it has, each with its place among those that were named.
    pub fn stems(&self) -> impl Iterator<Item = (usize, &IndexedFile)> {
        self.stems.iter().map(|(stem, file)| (*stem, file))
    }

    /// Its mixture, if it has one and the layout reads it.
    pub fn mixture(&self) -> Option<&IndexedFile> {
        self.mixture.as_deref()
    }

    pub(super) fn stem(&self, stem: usize) -> Option<&IndexedFile> {
        self.stems().find_map(|(own, file)| (own == stem).then_some(file))
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &IndexedFile> {
        self.stems().map(|(_, file)| file).chain(self.mixture())
    }
}
