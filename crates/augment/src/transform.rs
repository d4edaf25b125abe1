//! The trait that every augmentation implements.

use std::fmt::Debug;

use ndarray::Array2;

use crate::Result;

/// A change to a waveform, with drawing its parameters kept apart from applying them.
pub trait Transform: Send + Sync {
    /// The parameters of one application.
    type Draw: Debug + Clone + Send + Sync + 'static;

    /// A short name in snake case. A [`Pipeline`](crate::Pipeline) derives the stage's seed from
    /// it, so renaming a transform changes its draws.
    fn name(&self) -> &'static str;

    /// Draws parameters. The same seed always gives the same draw.
    fn draw(&self, seed: u64) -> Self::Draw;

    /// Applies `draw` to `audio` (channels by frames), keeping its shape.
    fn apply(&self, draw: &Self::Draw, audio: &mut Array2<f32>) -> Result<()>;
}
