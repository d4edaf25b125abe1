//! What a source separator is to the code that trains and runs it.

use candle_core::{Result, Tensor};
use consort_ops::{Parameters, Tape, Traced};

/// What a separator takes and gives, whatever its architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeparatorShape {
    /// The audio channels of the mixture and of each stem.
    pub channels: usize,
    /// The stems that it estimates.
    pub stems: usize,
    /// The length of its input.
    pub chunk_samples: usize,
}

/// A network that splits a mixture into stems.
pub trait Separator: Send + Sync {
    /// Its variables, under upstream's names.
    fn parameters(&self) -> &Parameters;

    /// Takes `[batch, channels, samples]` to `[batch, stems, channels, samples]`.
    fn forward(&self, mixture: &Traced) -> Result<Traced>;

    /// [`Separator::forward`] for inference, on plain tensors.
    fn separate(&self, mixture: &Tensor) -> Result<Tensor> {
        Ok(self.forward(&Tape::inference().trace(mixture)?)?.detach())
    }
}
