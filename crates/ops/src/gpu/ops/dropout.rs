//! Dropout, with the masks that the CPU draws.

use candle_core::{Result, Tensor};

use crate::{
    cpu::dropout::Masks,
    gpu::{
        Gpu,
        launch::{Fields, Grid, divisor, halves, launch},
    },
};

/// The keys and the `Dropout` of `prelude.cu`.
pub(super) fn arguments(gpu: Gpu, masks: Option<&Masks>) -> Result<(Option<Tensor>, Fields)> {
    let keys = masks.map(|masks| gpu.indices(masks.keys.iter().copied().flat_map(halves)));
    let (limit, kept) = masks.map_or((0, 1.0), Masks::limit_and_factor);
    Ok((keys.transpose()?, Fields::default().index(limit as usize).float(kept)))
}

pub(crate) fn apply(gpu: Gpu, masks: &Masks, input: &Tensor) -> Result<Tensor> {
    let ((keys, dropout), count) = (arguments(gpu, Some(masks))?, input.elem_count());
    let (output, len) = (gpu.output(input.shape())?, divisor(count / masks.keys.len()));
    launch!(gpu, ELEMENTWISE::drop(input, &keys, &output, &dropout, &len), Grid::Elements(count))?;
    Ok(output)
}
