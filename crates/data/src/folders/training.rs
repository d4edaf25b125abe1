//! Random training chunks from folders of `<song>/<stem>.<ext>`.

use std::path::{Path, PathBuf};
use std::sync::Once;

use ndarray::{Array2, s};

use super::listing::Listing;
use super::song::{
    check_arguments, check_lengths, has_any_stem, no_songs, open_stems, shortest_frames,
};
use crate::error::{Faults, require_positive};
use crate::{AudioFile, AudioFormat, Error, Key, Result};

/// A stem that is loud a tenth of the time misses this many tries once in 38,000 draws.
const RANDOM_TRIES: usize = 100;
const ALIGNED_TRIES: usize = 10;

/// The chunks that [`StemFolders`] gives.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StemOptions {
    /// What every file is converted to.
    pub format: AudioFormat,
    /// The length of a chunk, at the rate of `format`.
    pub chunk_frames: usize,
    /// A chunk whose mean absolute sample is below this is quiet, and is drawn again.
    pub min_mean_abs: f32,
}

impl StemOptions {
    /// Chunks of this format and length, however quiet.
    pub fn new(format: AudioFormat, chunk_frames: usize) -> Self {
        Self { format, chunk_frames, min_mean_abs: 0.0 }
    }

    fn check(&self) -> Result<()> {
        self.format.check()?;
        require_positive("the chunk size", self.chunk_frames)?;
        if !self.min_mean_abs.is_finite() || self.min_mean_abs < 0.0 {
            return Err(Error::parameter(
                "min_mean_abs",
                self.min_mean_abs,
                "finite and 0 or more",
            ));
        }
        Ok(())
    }
}

/// Training songs, each a folder with one file per stem.
///
/// A song is as long as its shortest stem. Songs are equally likely whatever their length, and one
/// that is shorter than a chunk is padded with silence.
#[derive(Debug)]
pub struct StemFolders {
    songs: Vec<SongFiles>,
    stems: Vec<Stem>,
    options: StemOptions,
}

#[derive(Debug)]
struct SongFiles {
    folder: PathBuf,
    stems: Vec<AudioFile>,
    frames: u64,
}

#[derive(Debug)]
struct Stem {
    name: String,
    quiet_warning: Once,
}

impl StemFolders {
    /// Opens every stem of every song directly inside `folders`. The error lists all faults found.
    pub fn open(folders: &[PathBuf], stems: &[String], options: StemOptions) -> Result<Self> {
        check_arguments(folders, stems)?;
        options.check()?;
        let mut faults = Faults::default();
        let mut songs = Vec::new();
        for folder in folders {
            for song in list_songs(folder, stems, &mut faults) {
                let Some(files) = open_stems(&song, stems, &mut faults) else { continue };
                for file in &files {
                    faults.note(file.check_channels(options.format.channels));
                }
                faults.note(check_lengths(&files));
                let frames = shortest_frames(&files, options.format.sample_rate);
                songs.push(SongFiles { folder: song.path, stems: files, frames });
            }
        }
        faults.into_result()?;
        // By name alone, so that moving the data changes no draw.
        songs.sort_by(|a, b| a.folder.file_name().cmp(&b.folder.file_name()));
        let stem = |name: &String| Stem { name: name.clone(), quiet_warning: Once::new() };
        Ok(Self { songs, stems: stems.iter().map(stem).collect(), options })
    }

    /// The number of songs.
    pub fn songs(&self) -> usize {
        self.songs.len()
    }

    /// The length of all songs together.
    pub fn duration_secs(&self) -> f64 {
        let frames: f64 = self.songs.iter().map(|song| song.frames as f64).sum();
        frames / f64::from(self.options.format.sample_rate)
    }

    /// A chunk of one stem from a random song and offset (MSST's dataset type 1).
    ///
    /// Different stems draw independently, also from one `key`. A quiet chunk is drawn again; after
    /// 100 tries the loudest is kept, with one warning for each stem.
    pub fn random_chunk(&self, stem_index: usize, key: Key) -> Result<Array2<f32>> {
        let Some(stem) = self.stems.get(stem_index) else {
            let expected = format!("below the number of stems ({})", self.stems.len());
            return Err(Error::parameter("the stem index", stem_index, expected));
        };
        let min_mean_abs = self.options.min_mean_abs;
        let (mut loudest, mut loudest_level) = (Array2::default((0, 0)), f32::NEG_INFINITY);
        for attempt in 0..RANDOM_TRIES {
            let key = key.stage("random_chunk").index(stem_index).index(attempt);
            let song = self.draw_song(key);
            let chunk = self.read_chunk(song, stem_index, self.draw_offset(song, key))?;
            if self.is_loud(&chunk) {
                return Ok(chunk);
            }
            let level = mean_abs(&chunk);
            if level > loudest_level || attempt == 0 {
                (loudest, loudest_level) = (chunk, level);
            }
        }
        stem.quiet_warning.call_once(|| {
            tracing::warn!(
                "{RANDOM_TRIES} chunks of `{}` in a row were quieter than min_mean_abs \
                 ({min_mean_abs}), so the loudest ({loudest_level}) is used; check that the stem \
                 is not silent, or lower min_mean_abs",
                stem.name
            );
        });
        Ok(loudest)
    }

    /// A chunk of every stem from one random song at one offset (MSST's dataset type 4).
    ///
    /// Up to 10 offsets in that song are tried for one where all stems are loud; the last is kept.
    pub fn aligned_chunks(&self, key: Key) -> Result<Vec<Array2<f32>>> {
        let key = key.stage("aligned_chunks");
        let song = self.draw_song(key);
        let mut chunks = Vec::with_capacity(self.stems.len());
        'tries: for attempt in 1..=ALIGNED_TRIES {
            let offset = self.draw_offset(song, key.index(attempt));
            chunks.clear();
            for stem_index in 0..self.stems.len() {
                let chunk = self.read_chunk(song, stem_index, offset)?;
                if attempt < ALIGNED_TRIES && !self.is_loud(&chunk) {
                    continue 'tries;
                }
                chunks.push(chunk);
            }
            break;
        }
        Ok(chunks)
    }

    fn draw_song(&self, key: Key) -> &SongFiles {
        &self.songs[key.stage("song").below(self.songs.len() as u64) as usize]
    }

    fn draw_offset(&self, song: &SongFiles, key: Key) -> u64 {
        let last_offset = song.frames.saturating_sub(self.options.chunk_frames as u64);
        key.stage("offset").below(last_offset + 1)
    }

    fn read_chunk(&self, song: &SongFiles, stem_index: usize, offset: u64) -> Result<Array2<f32>> {
        let StemOptions { format, chunk_frames, .. } = self.options;
        let mut chunk = song.stems[stem_index].read(format, offset, chunk_frames)?;
        // A stem may go on after the song's shortest one has ended.
        let song_frames = (song.frames - offset).min(chunk_frames as u64) as usize;
        chunk.slice_mut(s![.., song_frames..]).fill(0.0);
        Ok(chunk)
    }

    fn is_loud(&self, chunk: &Array2<f32>) -> bool {
        self.options.min_mean_abs == 0.0 || mean_abs(chunk) >= self.options.min_mean_abs
    }
}

fn mean_abs(chunk: &Array2<f32>) -> f32 {
    (chunk.fold(0.0, |sum, sample| sum + f64::from(sample.abs())) / chunk.len() as f64) as f32
}

/// The song folders directly inside `folder`, with a hint if it is a level too high or too low.
fn list_songs(folder: &Path, stems: &[String], faults: &mut Faults) -> Vec<Listing> {
    let Some(root) = faults.note(Listing::read(folder)) else { return Vec::new() };
    let mut songs: Vec<_> =
        root.folders.iter().filter_map(|song| faults.note(Listing::read(song))).collect();
    if has_any_stem(&root, stems) && !songs.iter().any(|song| has_any_stem(song, stems)) {
        let problem = "is a single song; give the folder above it, which holds a folder per song";
        faults.push(Error::folder(folder, problem));
        return Vec::new();
    }
    if root.folders.is_empty() {
        faults.push(no_songs(&root, stems));
    }
    let is_song = |path: &PathBuf| Listing::read(path).is_ok_and(|it| has_any_stem(&it, stems));
    songs.retain(|song| {
        let holds_songs = !has_any_stem(song, stems) && song.folders.iter().any(is_song);
        if holds_songs {
            let problem = format!(
                "is a folder of songs and not a song, so {} is one level too high; give this \
                 folder instead",
                folder.display()
            );
            faults.push(Error::folder(&song.path, problem));
        }
        !holds_songs
    });
    songs
}
