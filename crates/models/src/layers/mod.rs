//! Layers that own their weights, named and initialised as PyTorch's are.

mod bands;
mod constant;
mod conv;
mod conv_next;
mod linear;
mod norm;
mod recurrent;
mod reparametrised;
mod transformer;

use candle_core::Result;
use consort_ops::Traced;

pub(crate) use self::{
    bands::{BandLayers, SideBySide, band_shares},
    constant::Constant,
    conv_next::ConvNext,
    linear::Linears,
    norm::{BatchNorm, affine},
    transformer::{
        Attention, FeedForward, Positions, Transformer, TransformerSizes, rotary_frequencies,
    },
};
pub use self::{
    conv::Conv,
    conv_next::Conv1d,
    linear::Linear,
    norm::{LayerNorm, NormActivation, NormKind, RmsNorm},
    recurrent::{Recurrent, RecurrentKind},
    reparametrised::{SpectralNorm, WeightNorm},
};

pub(crate) fn dims4(value: &Traced) -> Result<[usize; 4]> {
    Ok(candle_core::Shape::from(value.dims()).dims4()?.into())
}

/// Runs `work` on `[batch, channels, rows, steps]` with the rows folded into the batch.
pub(crate) fn by_row(
    input: &Traced,
    work: impl FnOnce(Traced) -> Result<Traced>,
) -> Result<Traced> {
    let [batch, channels, rows, steps] = dims4(input)?;
    let apart = input.permute(&[0, 2, 1, 3])?.reshape(&[batch * rows, channels, 1, steps])?;
    work(apart)?.reshape(&[batch, rows, channels, steps])?.permute(&[0, 2, 1, 3])
}

/// Reflection padding of the last dimension.
pub(crate) fn reflected(input: &Traced, [before, after]: [usize; 2]) -> Result<Traced> {
    let (dim, len) = (input.dims().len() - 1, input.dims()[input.dims().len() - 1]);
    if before.max(after) >= len {
        let problem = format!("cannot reflect-pad {len} steps by {}", before.max(after));
        return Err(candle_core::Error::Msg(problem));
    }
    let end =
        |steps: Vec<usize>| (!steps.is_empty()).then(|| input.select(dim, &steps)).transpose();
    let first = end((1..=before).rev().collect())?;
    let last = end((len - 1 - after..len - 1).rev().collect())?;
    Traced::concat(&Vec::from_iter(first.iter().chain([input]).chain(&last)), dim)
}
