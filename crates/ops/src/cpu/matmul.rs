//! Matrix products of any size and layout, cut into blocks that fit the caches.

use candle_core::{Result, Tensor};

use super::{
    Isa, blocks,
    buffer::{Output, Scratch, read, tensor},
    elementwise::sum_parts,
    even_blocks, for_each_task,
    isa::{MAX_LANES, vectorized},
    matrix::{Matrix, MatrixMut, copy},
    summation_groups,
    tile::{Store, TILE_ROWS, multiply_tiles},
};

/// The size of the part of a result that one task computes.
pub(super) const TASK_ROWS: usize = 192;
pub(super) const TASK_COLUMNS: usize = 256;
/// The terms of each sum that are added in one pass over the result.
const DEPTH: usize = 256;
/// The width of the strips that the right operand is copied into.
const STRIP: usize = 64;

/// A two-dimensional tensor as a factor of a product.
#[derive(Clone, Copy)]
pub(crate) enum Operand<'a> {
    AsIs(&'a Tensor),
    Transposed(&'a Tensor),
}

impl<'a> Operand<'a> {
    fn tensor(self) -> &'a Tensor {
        let (Self::AsIs(tensor) | Self::Transposed(tensor)) = self;
        tensor
    }

    fn matrix(self, elements: &[f32]) -> Matrix<'_> {
        let dims = self.tensor().dims();
        let matrix = Matrix::new(elements, [dims[0], dims[1]], dims[1]);
        if matches!(self, Self::AsIs(_)) { matrix } else { matrix.transposed() }
    }
}

/// `left · right`, on all threads.
pub(crate) fn product(isa: Isa, left: Operand, right: Operand) -> Result<Tensor> {
    read([left.tensor(), right.tensor()], |[left_elements, right_elements]| {
        let (left, right) = (left.matrix(left_elements), right.matrix(right_elements));
        let ([rows, depth], width) = (left.size(), right.size()[1]);
        let row_blocks = even_blocks(rows, TASK_ROWS, TILE_ROWS);
        let column_blocks = even_blocks(width, TASK_COLUMNS, STRIP);
        let groups =
            summation_groups(depth.div_ceil(DEPTH), row_blocks.len() * column_blocks.len());

        let parts = Output::new(groups.len() * rows * width);
        for_each_task([groups.len(), row_blocks.len(), column_blocks.len()], |[group, i, j]| {
            let terms = groups[group].start * DEPTH..depth.min(groups[group].end * DEPTH);
            let (own_rows, columns) = (row_blocks[i].clone(), column_blocks[j].clone());
            let offset = (group * rows + own_rows.start) * width + columns.start;
            // SAFETY: each task has its own block of its group's part.
            let result = unsafe { parts.matrix(offset, [own_rows.len(), columns.len()], width) };
            let (left, right) = (left.block(own_rows, terms.clone()), right.block(terms, columns));
            multiply(isa, left, right, result, Store::Overwrite);
        });
        // SAFETY: the tasks cover every part.
        tensor(sum_parts(isa, unsafe { parts.into_vec() }, groups.len()), (rows, width))
    })?
}

/// Stores `left · right` in `result`, on this thread. Meant for results of about a task's size.
pub(super) fn multiply(isa: Isa, left: Matrix, right: Matrix, mut result: MatrixMut, store: Store) {
    let ([rows, depth], width) = (left.size(), right.size()[1]);
    let mut strips = Scratch::new(DEPTH.min(depth) * width.next_multiple_of(STRIP));
    for (pass, terms) in even_blocks(depth, DEPTH, 1).into_iter().enumerate() {
        let store = if pass == 0 { store } else { Store::Add };
        let depth = terms.len();
        pack_strips(isa, right.block(terms.clone(), 0..width), &mut strips);

        let mut left = left.block(0..rows, terms);
        let mut left_rows;
        if !left.has_contiguous_rows() {
            left_rows = Scratch::new(rows * depth);
            copy(isa, left, MatrixMut::new(&mut left_rows, [rows, depth], depth));
            left = Matrix::new(&left_rows, [rows, depth], depth);
        }

        for (columns, strip) in blocks(width, STRIP).zip(strips.chunks(depth * STRIP)) {
            let padded = columns.len().next_multiple_of(MAX_LANES);
            let strip = Matrix::new(strip, [depth, padded], padded);
            if padded == columns.len() {
                multiply_tiles(isa, left, strip, result.columns(columns), store);
            } else {
                multiply_ragged(isa, left, strip, result.columns(columns), store);
            }
        }
    }
}

/// Copies `from` into strips of [`STRIP`] columns, each contiguous. The last is padded with zeros
/// to whole vectors.
fn pack_strips(isa: Isa, from: Matrix, strips: &mut [f32]) {
    let [depth, width] = from.size();
    let mut done = 0;
    if from.has_contiguous_rows() {
        // Row by row, so that memory is read in order.
        vectorized!(isa, |_| {
            for row in 0..depth {
                for (strip, piece) in from.row(row).as_chunks::<STRIP>().0.iter().enumerate() {
                    strips[(strip * depth + row) * STRIP..][..STRIP].copy_from_slice(piece);
                }
            }
        });
        done = width / STRIP;
    }
    for (columns, strip) in blocks(width, STRIP).zip(strips.chunks_mut(depth * STRIP)).skip(done) {
        let padded = columns.len().next_multiple_of(MAX_LANES);
        if padded != columns.len() {
            strip[..depth * padded].fill(0.0);
        }
        let to = MatrixMut::new(strip, [depth, columns.len()], padded);
        copy(isa, from.block(0..depth, columns), to);
    }
}

/// For a result whose rows end within a vector: goes through a copy that is as wide as `right`.
fn multiply_ragged(isa: Isa, left: Matrix, right: Matrix, mut result: MatrixMut, store: Store) {
    let (rows, padded) = (result.size()[0], right.size()[1]);
    let mut wide = Scratch::new(rows * padded);
    let wide_result = MatrixMut::new(&mut wide, [rows, padded], padded);
    multiply_tiles(isa, left, right, wide_result, Store::Overwrite);
    for (row, sums) in wide.chunks(padded).enumerate() {
        for (element, &sum) in result.row(row).iter_mut().zip(sums) {
            *element = if store == Store::Add { *element + sum } else { sum };
        }
    }
}
