//! Matrix products on one thread, cut into blocks that fit the caches.

use super::{
    Isa,
    bf16::paired,
    blocks,
    buffer::Scratch,
    even_blocks,
    isa::{MAX_LANES, vectorized},
    matrix::{Matrix, MatrixMut, copy},
    tile::{Store, TILE_ROWS, multiply_pairs, multiply_tiles},
};
use crate::Precision;

/// The size of the part of a result that one task computes.
pub(super) const TASK_ROWS: usize = 192;
pub(super) const TASK_COLUMNS: usize = 256;
/// The terms of each sum that are added in one pass over the result.
pub(super) const DEPTH: usize = 256;
/// The rows of the left factor that meet each strip while it is in the nearest cache.
pub(super) const BAND_ROWS: usize = 8 * TILE_ROWS;
/// A multiple of the width of every instruction set's strips.
pub(super) const STRIP: usize = 64;

/// A right factor, copied into contiguous strips as wide as a register tile.
pub(super) struct Packed {
    isa: Isa,
    size: [usize; 2],
    /// For each block of [`DEPTH`] rows, each strip. The last strip is padded to whole vectors.
    strips: Scratch,
}

impl Packed {
    pub(super) fn new(isa: Isa, right: Matrix) -> Self {
        match isa.precision {
            Precision::F32 => Self::as_is(isa, right),
            Precision::Bf16 => {
                paired(isa, right.transposed(), |it| Self::as_is(isa, it.transposed()))
            }
        }
    }

    fn as_is(isa: Isa, right: Matrix) -> Self {
        let [depth, width] = right.size();
        let pitch = width.next_multiple_of(MAX_LANES);
        let mut strips = Scratch::new(depth * pitch);
        for terms in blocks(depth, DEPTH) {
            let block = &mut strips[terms.start * pitch..terms.end * pitch];
            pack_strips(isa, right.block(terms, 0..width), block);
        }
        Self { isa, size: [depth, width], strips }
    }

    pub(super) fn width(&self) -> usize {
        self.size[1]
    }

    /// Stores the product of `left` and this in `result`.
    pub(super) fn multiply(&self, left: Matrix, result: MatrixMut, store: Store) {
        match self.isa.precision {
            Precision::F32 => self.by_tiles(multiply_tiles, left, result, store),
            Precision::Bf16 => {
                paired(self.isa, left, |it| self.by_tiles(multiply_pairs, it, result, store))
            }
        }
    }

    fn by_tiles(
        &self,
        multiply_tiles: impl Fn(Isa, Matrix, Matrix, MatrixMut, Store),
        left: Matrix,
        mut result: MatrixMut,
        store: Store,
    ) {
        let (isa, [depth, width], rows) = (self.isa, self.size, left.size()[0]);
        assert!(left.size()[1] == depth && result.size() == [rows, width]);
        for terms in blocks(depth, DEPTH) {
            let store = if terms.start == 0 { store } else { Store::Add };
            let strips = &self.strips[terms.start * width.next_multiple_of(MAX_LANES)..];
            for band in blocks(rows, BAND_ROWS) {
                let mut left = left.block(band.clone(), terms.clone());
                let mut copied;
                // Far apart, the lines of a transposed factor would evict each other.
                if !left.has_contiguous_rows() && terms.len() > DEPTH / 2 {
                    copied = Scratch::new(band.len() * terms.len());
                    copy(isa, left, MatrixMut::new(&mut copied, left.size(), terms.len()));
                    left = Matrix::new(&copied, left.size(), terms.len());
                }
                let mut result = result.rows(band);
                for columns in blocks(width, isa.tile_columns()) {
                    let padded = columns.len().next_multiple_of(MAX_LANES);
                    let strip = &strips[columns.start * terms.len()..];
                    let strip = Matrix::new(strip, [terms.len(), padded], padded);
                    multiply_tiles(isa, left, strip, result.columns(columns), store);
                }
            }
        }
    }
}

/// Stores `left · right` in `result`. Meant for results of about a task's size.
pub(super) fn multiply(isa: Isa, left: Matrix, right: Matrix, mut result: MatrixMut, store: Store) {
    let ([rows, depth], width) = (left.size(), right.size()[1]);
    for (pass, terms) in even_blocks(depth, DEPTH, 2).into_iter().enumerate() {
        let store = if pass == 0 { store } else { Store::Add };
        let packed = Packed::new(isa, right.block(terms.clone(), 0..width));
        packed.multiply(left.block(0..rows, terms), result.reborrow(), store);
    }
}

fn pack_strips(isa: Isa, from: Matrix, strips: &mut [f32]) {
    let ([depth, width], strip_width) = (from.size(), isa.tile_columns());
    let mut done = 0;
    if from.has_contiguous_rows() {
        // Row by row, so that memory is read in order.
        done = width / strip_width * strip_width;
        vectorized!(isa, |_| {
            for row in 0..depth {
                let pieces = from.row(row)[..done].chunks_exact(strip_width);
                for (strip, piece) in pieces.enumerate() {
                    let to = &mut strips[(strip * depth + row) * strip_width..][..strip_width];
                    let lines = to.as_chunks_mut::<MAX_LANES>().0.iter_mut();
                    // Left as a loop of whole lines, this would become a call of `memcpy`.
                    lines.zip(piece.as_chunks().0).take(4).for_each(|(to, from)| *to = *from);
                }
            }
        });
    }
    for columns in blocks(width, strip_width).filter(|columns| columns.start >= done) {
        let padded = columns.len().next_multiple_of(MAX_LANES);
        let strip = &mut strips[columns.start * depth..][..depth * padded];
        if padded != columns.len() {
            strip.fill(0.0);
        }
        let to = MatrixMut::new(strip, [depth, columns.len()], padded);
        copy(isa, from.block(0..depth, columns), to);
    }
}

/// A matrix in scratch space.
pub(super) struct Rows {
    pub(super) values: Scratch,
    size: [usize; 2],
    pitch: usize,
}

impl Rows {
    pub(super) fn new(rows: usize, columns: usize, pitch: usize) -> Self {
        Self { values: Scratch::new(rows * pitch), size: [rows, columns], pitch }
    }

    pub(super) fn zeros(rows: usize, columns: usize) -> Self {
        let mut zeros = Self::new(rows, columns, columns);
        zeros.values.fill(0.0);
        zeros
    }

    pub(super) fn product(left: Matrix, right: &Packed, pitch: usize) -> Self {
        let mut product = Self::new(left.size()[0], right.width(), pitch);
        right.multiply(left, product.matrix_mut(), Store::Overwrite);
        product
    }

    #[inline(always)]
    pub(super) fn matrix(&self) -> Matrix<'_> {
        Matrix::new(&self.values, self.size, self.pitch)
    }

    pub(super) fn matrix_mut(&mut self) -> MatrixMut<'_> {
        MatrixMut::new(&mut self.values, self.size, self.pitch)
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.pitch..][..self.size[1]]
    }
}
