//! Single-threaded matmul, blocked to fit the caches. "Depth" is the inner dimension, which is summed over.

use std::ops::Range;

use super::{
    Isa,
    bf16::paired,
    blocks,
    buffer::Scratch,
    even_blocks,
    isa::{MAX_LANES, vectorized},
    matrix::{Matrix, MatrixMut, copy},
    prefetch::{Line, Upcoming, share},
    tile::{Product, Store, TILE_ROWS},
};
use crate::Precision;

/// The size of the part of a result that one task computes.
pub(super) const TASK_ROWS: usize = 192;
pub(super) const TASK_COLUMNS: usize = 256;
/// The block size along the inner dimension. Each such block takes one pass over the result.
pub(super) const DEPTH: usize = 256;
/// The rows in a *band*: the part of the left operand that is packed and multiplied at a time.
pub(super) const BAND_ROWS: usize = 8 * TILE_ROWS;
/// Packing an operand takes about as long as multiplying this many rows or columns by it.
pub(super) const PACKING_COST: usize = 16;
/// A number of columns that is a multiple of the register tile's width on every instruction set.
pub(super) const STRIP: usize = 64;

/// The right operand of a matmul, packed into contiguous strips of columns as wide as a register tile.
pub(super) struct Packed {
    isa: Isa,
    size: [usize; 2],
    /// Ordered by depth block, then by strip. The last strip is padded with zeros.
    strips: Scratch,
}

impl Packed {
    pub(super) fn new(isa: Isa, right: Matrix) -> Self {
        match isa.precision {
            Precision::F32 | Precision::Tf32 => Self::pack(isa, right),
            Precision::Bf16 => {
                paired(isa, right.transposed(), |it| Self::pack(isa, it.transposed()))
            }
        }
    }

    fn pack(isa: Isa, right: Matrix) -> Self {
        let [depth, width] = right.size();
        let pitch = width.next_multiple_of(isa.tile_columns());
        let mut strips = Scratch::new(depth * pitch);
        for terms in passes(depth) {
            let block = &mut strips[terms.start * pitch..terms.end * pitch];
            pack_strips(isa, right.block(terms, 0..width), block);
        }
        Self { isa, size: [depth, width], strips }
    }

    pub(super) fn width(&self) -> usize {
        self.size[1]
    }

    /// Stores `left · self` in `result`.
    pub(super) fn multiply(&self, left: Matrix, result: MatrixMut, store: Store) {
        self.multiply_fetching(left, result, store, &[]);
    }

    /// Like [`Packed::multiply`], and prefetches the `upcoming` cache lines meanwhile.
    pub(super) fn multiply_fetching(
        &self,
        left: Matrix,
        result: MatrixMut,
        store: Store,
        upcoming: &[Line],
    ) {
        match self.isa.precision {
            Precision::F32 | Precision::Tf32 => self.by_tiles(left, result, store, upcoming),
            Precision::Bf16 => {
                paired(self.isa, left, |it| self.by_tiles(it, result, store, upcoming))
            }
        }
    }

    /// Like [`Packed::multiply_fetching`], for a `left` that already holds pairs under `Bf16`.
    pub(super) fn by_tiles(
        &self,
        left: Matrix,
        mut result: MatrixMut,
        store: Store,
        upcoming: &[Line],
    ) {
        let (isa, [depth, width], rows) = (self.isa, self.size, left.size()[0]);
        assert!(left.size()[1] == depth && result.size() == [rows, width]);
        let (passes, pitch) = (passes(depth).count(), width.next_multiple_of(isa.tile_columns()));
        // Multiply `panel` columns at a time: the most whose packed right operand stays in the L2 cache.
        let panel = (DEPTH * TASK_COLUMNS / depth.min(DEPTH)).next_multiple_of(STRIP);
        let panels = width.div_ceil(panel);
        for (pass, terms) in self::passes(depth).enumerate() {
            let store = if pass == 0 { store } else { Store::Add };
            for (index, columns) in blocks(width, panel).enumerate() {
                let strips = &self.strips[terms.start * pitch + columns.start * terms.len()..];
                let (left, result) = (left.block(0..rows, terms.clone()), result.columns(columns));
                let upcoming = share(upcoming, pass * panels + index, passes * panels);
                // A transposed `left` of large depth would evict its own cache lines, so the `else` branch copies it.
                if left.has_contiguous_rows() || terms.len() <= DEPTH / 2 {
                    Product::of_strips(isa, left, strips, result, store).run(
                        isa,
                        isa.precision,
                        upcoming,
                    );
                } else {
                    multiply_transposed(isa, left, strips, (result, store), upcoming);
                }
            }
        }
    }
}

/// Splits the inner dimension into blocks. A block may exceed [`DEPTH`] a little, to avoid a tiny extra one.
fn passes(depth: usize) -> impl Iterator<Item = Range<usize>> {
    blocks(depth, depth.div_ceil(depth.div_ceil(DEPTH + DEPTH / 4)))
}

/// Multiplies a transposed `left`, repacking one band of rows at a time while the next band is prefetched.
fn multiply_transposed(
    isa: Isa,
    left: Matrix,
    strips: &[f32],
    (mut result, store): (MatrixMut, Store),
    later: &[Line],
) {
    let [rows, depth] = left.size();
    let (bands, mut tiles) =
        (Vec::from_iter(blocks(rows, BAND_ROWS)), Scratch::new(BAND_ROWS * depth));
    for (index, band) in bands.iter().enumerate() {
        let block = left.block(band.clone(), 0..depth);
        let (lines, cells) = (block.transposed(), tiles.as_chunks_mut::<TILE_ROWS>().0);
        for term in 0..depth {
            let (whole, rest) = lines.row(term).as_chunks::<TILE_ROWS>();
            whole.iter().enumerate().for_each(|(tile, rows)| cells[tile * depth + term] = *rows);
            if !rest.is_empty() {
                cells[whole.len() * depth + term][..rest.len()].copy_from_slice(rest);
            }
        }
        let mut upcoming = Upcoming(share(later, index, bands.len()).to_vec());
        if let Some(next) = bands.get(index + 1) {
            upcoming.add(left.block(next.clone(), 0..depth));
        }
        let product = Product::of_strips(isa, block, strips, result.rows(band.clone()), store);
        product.with_left_tiles(&tiles).run(isa, isa.precision, &upcoming.0);
    }
}

/// Stores `left · right` in `result`. Meant for results of up to about `[TASK_ROWS, TASK_COLUMNS]`.
pub(super) fn multiply(isa: Isa, left: Matrix, right: Matrix, mut result: MatrixMut, store: Store) {
    let ([rows, depth], width) = (left.size(), right.size()[1]);
    for (pass, terms) in even_blocks(depth, DEPTH + DEPTH / 4, 2).into_iter().enumerate() {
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
                    // Without `take(4)`, the compiler would turn this loop into a call to `memcpy`.
                    lines.zip(piece.as_chunks().0).take(4).for_each(|(to, from)| *to = *from);
                }
            }
        });
    }
    for columns in blocks(width, strip_width).filter(|columns| columns.start >= done) {
        let strip = &mut strips[columns.start * depth..][..depth * strip_width];
        if strip_width != columns.len() {
            strip.fill(0.0);
        }
        let to = MatrixMut::new(strip, [depth, columns.len()], strip_width);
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

    pub(super) fn product(left: Matrix, right: &Packed, pitch: usize, upcoming: &[Line]) -> Self {
        let mut product = Self::new(left.size()[0], right.width(), pitch);
        right.multiply_fetching(left, product.matrix_mut(), Store::Overwrite, upcoming);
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
