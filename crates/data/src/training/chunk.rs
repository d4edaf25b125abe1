//! Drawn audio, with where it came from.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ndarray::Array2;

/// A chunk of one file.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Chunk {
    /// Channels by frames.
    pub audio: Array2<f32>,
    /// Where it came from.
    pub origin: Origin,
}

/// The file and offset of a [`Chunk`]. It displays as `path at 12.34 s`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The file.
    pub path: Arc<Path>,
    /// The chunk's first frame, at `sample_rate`.
    pub start_frame: u64,
    /// The rate of the chunk, which may not be the file's own.
    pub sample_rate: u32,
}

/// Chunks of one song at one offset.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AlignedChunks {
    /// Each named stem, or `None` if the song lacks it. If no stems were named, those that the song
    /// has, in order of name.
    pub stems: Vec<Option<Chunk>>,
    /// The mixture file, if the layout reads it and the song has one. Otherwise the mixture is the
    /// sum of the stems, which is left to the caller, to take after augmenting them.
    pub mixture: Option<Chunk>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let secs = self.start_frame as f64 / f64::from(self.sample_rate);
        write!(f, "{} at {secs:.2} s", self.path.display())
    }
}
