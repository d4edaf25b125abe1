//! What can go wrong while building a model or reading its weights.

use std::path::PathBuf;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A fault in a model's settings or weight file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting that the model cannot take.
    #[error("{name} {problem}")]
    Setting {
        /// The field of the model's config.
        name: &'static str,
        /// Its value, what is wrong with that, and the way out.
        problem: String,
    },
    /// A length of input that the model cannot take.
    #[error("the model cannot take chunks of {samples} samples: {problem}")]
    ChunkSize {
        /// The length that was asked for.
        samples: usize,
        /// The rule, and lengths that keep to it.
        problem: String,
    },
    /// A weight file that cannot be read.
    #[error("cannot read weights from {}: {problem}", path.display())]
    WeightFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// Weights that are for another number of stems than was said.
    #[error("{problem}")]
    StemCount {
        /// The weights that show it.
        problem: String,
    },
    /// A failure within Candle.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}
