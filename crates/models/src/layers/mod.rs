//! Layers that own their weights, named and initialised as PyTorch's are.

mod constant;
mod conv;
mod conv_next;
mod linear;
mod norm;
mod recurrent;

use candle_core::{D, Result, Tensor};
use consort_ops::Traced;

pub(crate) use self::{
    constant::Constant,
    conv::Conv,
    conv_next::{Conv1d, ConvNext},
    linear::{Linear, Linears},
    norm::{LayerNorm, NormActivation, NormKind, RmsNorm, affine},
    recurrent::BiLstm,
};

/// The batch, channels, height and width of a value.
pub(crate) fn dims4(value: &Traced) -> Result<[usize; 4]> {
    Ok(candle_core::Shape::from(value.dims()).dims4()?.into())
}

/// Runs `work` on each row of `[batch, channels, rows, steps]` as an example of its own.
pub(crate) fn by_row(
    input: &Traced,
    work: impl FnOnce(Traced) -> Result<Traced>,
) -> Result<Traced> {
    let [batch, channels, rows, steps] = dims4(input)?;
    let apart = input.permute(&[0, 2, 1, 3])?.reshape(&[batch * rows, channels, 1, steps])?;
    work(apart)?.reshape(&[batch, rows, channels, steps])?.permute(&[0, 2, 1, 3])
}

/// Over the last dimension, in Candle's own ops.
pub(crate) fn softmax(scores: &Tensor) -> Result<Tensor> {
    let powers = scores.broadcast_sub(&scores.detach().max_keepdim(D::Minus1)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)
}
