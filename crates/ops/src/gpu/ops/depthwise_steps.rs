//! Depthwise convolution along the steps of channels-last sequences. Weights are `[taps, channels]`.

use candle_core::{Result, Tensor};

use super::broadcast::sum_columns;
use crate::{
    cpu::depthwise_steps::Reach,
    gpu::{
        Gpu,
        launch::{Fields, Grid, divisor, launch},
    },
};

/// The forward pass if `bias` is given. Without `bias` this is the adjoint, which reverses the taps.
pub(crate) fn convolve(
    gpu: Gpu,
    reach: Reach,
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let (output, grid) = (gpu.output(input.shape())?, Grid::Threads(input.elem_count()));
    launch!(gpu, FILTER::filter_steps(input, weight, bias, &output, &fields(reach)), grid)?;
    Ok(output)
}

/// Returns `[taps + 1, channels]`: the gradient of the weight, and then of the bias.
pub(crate) fn weight_gradients(
    gpu: Gpu,
    reach: Reach,
    input: &Tensor,
    gradient: &Tensor,
) -> Result<Tensor> {
    const BAND_ROWS: usize = 128;
    let (rows, terms, channels) = (reach.shape.rows(), reach.taps + 1, reach.shape.features);
    let parts = &gpu.output((rows.div_ceil(BAND_ROWS), terms, channels))?;
    launch!(
        gpu,
        FILTER::step_tap_slopes(
            input,
            gradient,
            parts,
            &fields(reach),
            &divisor(terms),
            BAND_ROWS,
            rows
        ),
        Grid::Threads(parts.elem_count())
    )?;
    sum_columns(gpu, parts, None, terms * channels)?.reshape((terms, channels))
}

/// The `Reach` of `filter.cu`.
fn fields(Reach { shape, taps, before }: Reach) -> Fields {
    divisor(shape.features).divisor(shape.inner).divisor(shape.len).index(taps).index(before)
}
