//! Activations and the gated linear unit.

use candle_core::{Result, Tensor};

use crate::{
    Activation,
    gpu::{
        Gpu,
        launch::{Fields, Grid, divisor, launch},
    },
};

/// The `Activation` of `prelude.cuh`.
pub(super) fn fields(activation: Activation) -> Fields {
    let (kind, alpha) = match activation {
        Activation::Identity => (0, 0.0),
        Activation::Relu => (1, 0.0),
        Activation::Gelu => (2, 0.0),
        Activation::Elu { alpha } => (3, alpha),
        Activation::Tanh => (4, 0.0),
        Activation::Silu => (5, 0.0),
        Activation::GeluTanh => (6, 0.0),
        Activation::Mish => (7, 0.0),
        Activation::LeakyRelu { slope } => (8, slope),
        Activation::Softplus => (9, 0.0),
    };
    Fields::default().index(kind).float(alpha)
}

pub(crate) fn forward(gpu: Gpu, activation: Activation, input: &Tensor) -> Result<Tensor> {
    let (output, grid) = (gpu.output(input.shape())?, Grid::Elements(input.elem_count()));
    launch!(gpu, ELEMENTWISE::activate(input, &output, &fields(activation)), grid)?;
    Ok(output)
}

pub(crate) fn backward(
    gpu: Gpu,
    activation: Activation,
    input: &Tensor,
    gradient: &Tensor,
) -> Result<Tensor> {
    let (output, grid) = (gpu.output(input.shape())?, Grid::Elements(input.elem_count()));
    let activation = fields(activation);
    launch!(gpu, ELEMENTWISE::activate_backward(input, gradient, &output, &activation), grid)?;
    Ok(output)
}

pub(crate) fn glu(gpu: Gpu, input: &Tensor, dim: usize) -> Result<Tensor> {
    let mut dims = input.dims().to_vec();
    dims[dim] /= 2;
    let (half, output) = (divisor(dims[dim..].iter().product()), gpu.output(dims)?);
    launch!(gpu, ELEMENTWISE::glu(input, &output, &half), Grid::Elements(output.elem_count()))?;
    Ok(output)
}

pub(crate) fn glu_backward(
    gpu: Gpu,
    input: &Tensor,
    dim: usize,
    gradient: &Tensor,
) -> Result<Tensor> {
    let half = divisor(gradient.dims()[dim..].iter().product());
    let (output, grid) = (gpu.output(input.shape())?, Grid::Elements(gradient.elem_count()));
    launch!(gpu, ELEMENTWISE::glu_backward(input, gradient, &output, &half), grid)?;
    Ok(output)
}
