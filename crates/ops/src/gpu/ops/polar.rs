//! Turns queries and keys into the complex numbers of the polar position embedding.

use candle_core::{Result, Tensor};

use super::{attention::turns_of, broadcast::sum_columns};
use crate::{
    cpu::polar::Polar,
    gpu::{
        Gpu,
        launch::{Fields, Grid, divisor, launch},
    },
};

/// `operands` are the input, the keys' offsets and the frequencies.
pub(crate) fn expand(gpu: Gpu, polar: Polar, operands: &[Tensor; 3]) -> Result<Tensor> {
    let (input, [turns, offsets]) = (&operands[0], &phasors(gpu, polar, operands)?);
    let (output, grid) = (
        gpu.output((polar.shape.rows(), polar.output_features()))?,
        Grid::Elements(input.elem_count()),
    );
    launch!(gpu, POLAR::expand_polar(input, turns, offsets, &output, &fields(polar)), grid)?;
    Ok(output)
}

/// Returns the gradients of the input and of the offsets.
pub(crate) fn expand_backward(
    gpu: Gpu,
    polar: Polar,
    operands: &[Tensor; 3],
    gradient: &Tensor,
) -> Result<[Tensor; 2]> {
    let (input, [turns, offsets]) = (&operands[0], &phasors(gpu, polar, operands)?);
    let (width, grid) = (operands[1].elem_count(), Grid::Elements(input.elem_count()));
    let (dx, by_row) = (gpu.output(input.shape())?, &gpu.output((polar.shape.rows(), width))?);
    launch!(
        gpu,
        POLAR::expand_polar_backward(input, turns, offsets, gradient, &dx, by_row, &fields(polar)),
        grid
    )?;
    Ok([dx, sum_columns(gpu, by_row, None, width)?.reshape(operands[1].shape())?])
}

/// The cosines and sines of each step's phases, and of the offsets, which are the phases at step 1 of those frequencies.
fn phasors(gpu: Gpu, polar: Polar, [_, offsets, frequencies]: &[Tensor; 3]) -> Result<[Tensor; 2]> {
    Ok([turns_of(gpu, frequencies, polar.shape.len)?, turns_of(gpu, offsets, 2)?.get(1)?])
}

/// The `Polar` of `polar.cu`.
fn fields(polar @ Polar { shape, heads, size, .. }: Polar) -> Fields {
    divisor(shape.features)
        .divisor(size)
        .divisor(shape.inner)
        .divisor(shape.len)
        .index(heads)
        .index(polar.output_features())
}
