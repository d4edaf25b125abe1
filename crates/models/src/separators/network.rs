//! The `Separator` trait, through which jobs train and run any separation model.

use candle_core::{Result, Tensor};
use consort_ops::{Parameters, Tape, Traced};
use serde::{Deserialize, Serialize};

use crate::{StemWeights, WaveformLoss};

/// The input and output shape of a separator, whatever its architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SeparatorShape {
    /// The number of audio channels in the mixture and in each stem.
    pub channels: usize,
    /// The number of stems to estimate.
    pub stems: usize,
    /// The input length, in samples.
    pub chunk_samples: usize,
}

impl SeparatorShape {
    /// The shape of a model from `[channels, chunk_samples]` to `[stems, channels, chunk_samples]`.
    pub const fn new(channels: usize, stems: usize, chunk_samples: usize) -> Self {
        Self { channels, stems, chunk_samples }
    }
}

/// How the overlapping chunks of a song are joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Blend {
    /// Chunks are cross-faded, and the song is reflect-padded at both ends.
    Fade,
    /// Chunks are averaged with equal weights, and the song is zero-padded at its end, as MSST does for Demucs.
    Average,
    /// Each chunk counts most in its middle, and a song's last chunks are padded on both sides, as by the `demucs` command.
    Triangle,
}

/// A network that splits a mixture into stems.
pub trait Separator: Send + Sync {
    /// The model's parameters, under upstream's names.
    fn parameters(&self) -> &Parameters;

    /// Takes `[batch, channels, samples]` to `[batch, stems, channels, samples]`.
    fn forward(&self, mixture: &Traced) -> Result<Traced>;

    /// Locates each stem's own weights, so that a stem keeps them when the model is fine-tuned on another set of stems.
    fn stem_weights(&self) -> Vec<StemWeights> {
        Vec::new()
    }

    /// Patterns of the parameters that the network never uses, and has only because upstream's files have them.
    fn unused(&self) -> Vec<String> {
        Vec::new()
    }

    /// The model's built-in loss, if it has one. Training uses it unless the config names another.
    fn own_loss(&self) -> Option<WaveformLoss> {
        None
    }

    /// [`Separator::forward`] for inference, on plain tensors.
    fn separate(&self, mixture: &Tensor) -> Result<Tensor> {
        Ok(self.forward(&Tape::inference().trace(mixture)?)?.detach())
    }

    /// How overlapping chunks are joined in inference, unless the config overrides it.
    fn blend(&self) -> Blend {
        Blend::Fade
    }

    /// For a model that does better on a short chunk than on a padded one, the fewest samples that it takes.
    /// Only [`Blend::Triangle`] makes short chunks.
    fn shortest_chunk(&self) -> Option<usize> {
        None
    }
}
