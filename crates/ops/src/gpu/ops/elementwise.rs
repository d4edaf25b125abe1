//! Arithmetic on tensors of one shape.

use candle_core::{Result, Tensor};

use crate::gpu::{
    Gpu,
    launch::{Grid, divisor, launch},
};

pub(crate) fn add(gpu: Gpu, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let sum = gpu.output(left.shape())?;
    launch!(gpu, ELEMENTWISE::add(left, right, &sum), Grid::Elements(sum.elem_count()))?;
    Ok(sum)
}

pub(crate) fn multiply(gpu: Gpu, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let (product, grid) = (gpu.output(left.shape())?, Grid::Elements(left.elem_count()));
    launch!(gpu, ELEMENTWISE::multiply(left, right, &product), grid)?;
    Ok(product)
}

pub(crate) fn scale(gpu: Gpu, input: &Tensor, factor: f32) -> Result<Tensor> {
    let output = gpu.output(input.shape())?;
    launch!(gpu, ELEMENTWISE::scale(input, &output, factor), Grid::Elements(input.elem_count()))?;
    Ok(output)
}

pub(crate) fn complex_product(
    gpu: Gpu,
    left: &Tensor,
    right: &Tensor,
    sign: f32,
) -> Result<Tensor> {
    let plane = divisor(left.dims()[left.rank() - 2..].iter().product());
    let (product, grid) = (gpu.output(left.shape())?, Grid::Elements(left.elem_count() / 2));
    launch!(gpu, ELEMENTWISE::complex_product(left, right, &product, sign, &plane), grid)?;
    Ok(product)
}
