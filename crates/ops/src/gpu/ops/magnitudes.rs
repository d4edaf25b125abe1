//! The magnitudes of complex values `[.., 2, plane]`.

use candle_core::{Result, Tensor};

use crate::gpu::{
    Gpu,
    launch::{Grid, divisor, launch},
};

pub(crate) fn forward(gpu: Gpu, input: &Tensor, plane: usize, floor: f32) -> Result<Tensor> {
    let output = gpu.output(input.elem_count() / 2)?;
    let grid = Grid::Elements(output.elem_count());
    launch!(gpu, ELEMENTWISE::magnitudes(input, &output, floor, &divisor(plane)), grid)?;
    Ok(output)
}

pub(crate) fn backward(
    gpu: Gpu,
    input: &Tensor,
    gradient: &Tensor,
    plane: usize,
    floor: f32,
) -> Result<Tensor> {
    let (output, plane) = (gpu.output(input.shape())?, divisor(plane));
    let grid = Grid::Elements(gradient.elem_count());
    launch!(gpu, ELEMENTWISE::magnitudes_backward(input, gradient, &output, floor, &plane), grid)?;
    Ok(output)
}
