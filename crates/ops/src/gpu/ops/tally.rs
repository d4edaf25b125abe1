//! Sums over many tensors, in two launches and one copy to the host.

use candle_core::{DType, Result, Tensor};

use crate::{
    gpu::{
        Gpu,
        launch::{Grid, halves, launch},
    },
    tally::Term,
};

/// The elements that one block sums.
const BLOCK_LEN: usize = 1 << 16;

/// The sum of each list. Its tensors are contiguous, and there is at least one.
pub(crate) fn totals(gpu: Gpu, lists: &[&[Term]]) -> Result<Tensor> {
    // The words of each `Piece` of `tally.cu`.
    let (mut pieces, mut edges) = (Vec::new(), vec![0]);
    for &list in lists {
        for Term { values, factor, is_squared } in list {
            let (address, len) = (gpu.address(values)?, values.elem_count());
            pieces.extend((0..len).step_by(BLOCK_LEN).map(|start| {
                let sizes = [BLOCK_LEN.min(len - start) as u32, u32::from(*is_squared)];
                [
                    halves(address + (start * size_of::<f32>()) as u64),
                    halves(factor.to_bits()),
                    sizes,
                ]
            }));
        }
        edges.push(pieces.len() as u32);
    }
    let doubles = |len| Tensor::zeros(len, DType::F64, gpu.backend.device());
    let (sums, totals) = (doubles(pieces.len())?, doubles(lists.len())?);
    let (grid, pieces) =
        (Grid::Blocks(pieces.len()), gpu.indices(pieces.into_iter().flatten().flatten())?);
    launch!(gpu, TALLY::sum_tensors(&pieces, &sums), grid)?;
    let (edges, grid) = (gpu.indices(edges)?, Grid::Blocks(lists.len()));
    launch!(gpu, TALLY::sum_tallies(&sums, &edges, &totals), grid)?;
    Ok(totals)
}
