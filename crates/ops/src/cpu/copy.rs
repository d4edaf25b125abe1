//! Joining and cutting tensors, on all threads.

use candle_core::{Result, Tensor};

use super::{
    blocks,
    buffer::{Output, fill_blocks, read, tensor},
    elementwise::TASK_LEN,
    for_each_task,
};

/// Joins tensors that differ only along `dim`.
pub(crate) fn concat(parts: &[&Tensor], dim: usize) -> Result<Tensor> {
    let mut dims = parts[0].dims().to_vec();
    dims[dim] = parts.iter().map(|part| part.dims()[dim]).sum();
    let rows: usize = dims[..dim].iter().product();
    let pitch: usize = dims[dim..].iter().product();

    let output = Output::new(rows * pitch);
    let mut offset = 0;
    for part in parts {
        let width = part.elem_count() / rows;
        let row_blocks: Vec<_> = blocks(rows, TASK_LEN.div_ceil(width)).collect();
        let column_blocks: Vec<_> = blocks(width, TASK_LEN).collect();
        read([part], |[part]| {
            for_each_task([1, row_blocks.len(), column_blocks.len()], |[_, i, j]| {
                for row in row_blocks[i].clone() {
                    let piece = &part[row * width..][column_blocks[j].clone()];
                    let start = row * pitch + offset + column_blocks[j].start;
                    // SAFETY: each piece has its own place.
                    unsafe { output.slice(start..start + piece.len()) }.copy_from_slice(piece);
                }
            });
        })?;
        offset += width;
    }
    // SAFETY: the parts' widths add up to the pitch.
    tensor(unsafe { output.into_vec() }, dims)
}

/// A contiguous copy of `len` indices of `dim` from `start` on.
pub(crate) fn narrow(input: &Tensor, dim: usize, start: usize, len: usize) -> Result<Tensor> {
    let mut dims = input.dims().to_vec();
    let inner: usize = dims[dim + 1..].iter().product();
    let (pitch, width) = (dims[dim] * inner, len * inner);
    dims[dim] = len;
    let elements = read([input], |[input]| {
        fill_blocks(dims.iter().product(), TASK_LEN, |mut index, mut block| {
            while !block.is_empty() {
                let (row, column) = (index / width, index % width);
                let (piece, rest) = block.split_at_mut(block.len().min(width - column));
                piece
                    .copy_from_slice(&input[row * pitch + start * inner + column..][..piece.len()]);
                (index, block) = (index + piece.len(), rest);
            }
        })
    })?;
    tensor(elements, dims)
}
