//! The innermost matrix product: tiles of the result that stay in vector registers.

use std::time::Instant;

use pulp::Simd;

use super::{
    Isa, bf16,
    buffer::Scratch,
    isa::{MAX_LANES, multiply_add, vectorized},
    matrix::{Matrix, MatrixMut},
};
use crate::Precision;

/// The rows of a tile. Six rows of four vectors fill 32 registers, and of two vectors 16.
pub(super) const TILE_ROWS: usize = 6;

/// What a product does with the earlier content of its result.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Store {
    Overwrite,
    Add,
}

impl Store {
    /// For term `index` of a sum: the first overwrites, and the others add.
    pub(super) fn for_term(index: usize) -> Self {
        if index == 0 { Self::Overwrite } else { Self::Add }
    }
}

/// The step that a tile repeats.
pub(super) trait Multiplier<S: Simd>: Copy {
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sum: S::f32s) -> S::f32s;
}

#[derive(Clone, Copy)]
struct Single;

impl<S: Simd> Multiplier<S> for Single {
    #[inline(always)]
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sum: S::f32s) -> S::f32s {
        multiply_add(simd, left, right, sum)
    }
}

/// Stores `left · right` in `result`, for operands that are already in cache.
///
/// The rows of `right` are contiguous, and as long as the result's padded to [`MAX_LANES`].
pub(super) fn multiply_tiles(
    isa: Isa,
    left: Matrix,
    right: Matrix,
    result: MatrixMut,
    store: Store,
) {
    let (rows, operands) = operands(left, right, result, store);
    // SAFETY: `operands` has checked the sizes.
    vectorized!(isa, |simd| unsafe { all_tiles((simd, Single), operands, rows) });
}

/// The same for operands that hold [pairs](bf16::paired) of `bfloat16`.
pub(super) fn multiply_pairs(
    isa: Isa,
    left: Matrix,
    right: Matrix,
    result: MatrixMut,
    store: Store,
) {
    let (rows, operands) = operands(left, right, result, store);
    #[cfg(target_arch = "x86_64")]
    if let super::isa::Vectors::Avx512(simd) = isa.vectors
        && let Some(native) = bf16::Native::detect()
    {
        return native.vectorize(
            #[inline(always)]
            // SAFETY: `operands` has checked the sizes.
            || unsafe { all_tiles((simd, native), operands, rows) },
        );
    }
    // SAFETY: `operands` has checked the sizes.
    vectorized!(isa, |simd| unsafe { all_tiles((simd, bf16::Emulated), operands, rows) });
}

/// The rows, and views that are in bounds by construction and whose sizes agree.
#[inline(always)]
fn operands(left: Matrix, right: Matrix, mut result: MatrixMut, store: Store) -> (usize, Operands) {
    let ([rows, depth], columns) = (left.size(), result.size()[1]);
    assert!(right.size() == [depth, columns.next_multiple_of(MAX_LANES)]);
    assert!(right.has_contiguous_rows() && result.size()[0] == rows);
    let operands = Operands {
        left: left.as_ptr(),
        left_strides: left.strides(),
        right: right.as_ptr(),
        right_pitch: right.strides()[0],
        result: result.as_mut_ptr(),
        result_pitch: result.pitch(),
        depth,
        columns,
        store,
    };
    (rows, operands)
}

#[derive(Clone, Copy)]
struct Operands {
    left: *const f32,
    left_strides: [usize; 2],
    right: *const f32,
    right_pitch: usize,
    result: *mut f32,
    result_pitch: usize,
    depth: usize,
    /// Those of the result, which may end within a vector.
    columns: usize,
    store: Store,
}

impl Operands {
    /// The operands of the part of the result from this row and column on.
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> Self {
        Self {
            left: self.left.wrapping_add(row * self.left_strides[0]),
            right: self.right.wrapping_add(column),
            result: self.result.wrapping_add(row * self.result_pitch + column),
            columns: self.columns - column,
            ..self
        }
    }
}

/// # Safety
/// The operands cover `rows` by their columns, and `right` the rest of the last vector.
#[inline(always)]
unsafe fn all_tiles<S: Simd>(simd: (S, impl Multiplier<S>), operands: Operands, rows: usize) {
    let columns = operands.columns;
    let widest = if S::REGISTER_COUNT >= 32 { 4 } else { 2 };
    let mut column = 0;
    while column < columns {
        let vectors = widest.min((columns - column).div_ceil(S::F32_LANES));
        let strip = operands.at(0, column);
        // SAFETY: the strip lies within the columns.
        unsafe {
            match vectors {
                4 => strip_of_tiles::<S, 4>(simd, strip, rows),
                3 => strip_of_tiles::<S, 3>(simd, strip, rows),
                2 => strip_of_tiles::<S, 2>(simd, strip, rows),
                _ => strip_of_tiles::<S, 1>(simd, strip, rows),
            }
        }
        column += vectors * S::F32_LANES;
    }
}

/// # Safety
/// The operands cover `rows` by `VECTORS` vectors.
#[inline(always)]
unsafe fn strip_of_tiles<S: Simd, const VECTORS: usize>(
    simd: (S, impl Multiplier<S>),
    strip: Operands,
    rows: usize,
) {
    let mut row = 0;
    while row < rows {
        let operands = strip.at(row, 0);
        // SAFETY: each tile is no higher than the rows that are left.
        row += unsafe {
            match rows - row {
                1 => tile::<S, 1, VECTORS>(simd, operands),
                2 | 3 => tile::<S, 2, VECTORS>(simd, operands),
                // Two tiles of four keep the multipliers busier than one of six and one of two.
                4 | 5 | 8 => tile::<S, 4, VECTORS>(simd, operands),
                _ => tile::<S, TILE_ROWS, VECTORS>(simd, operands),
            }
        };
    }
}

/// Returns the number of rows done.
///
/// # Safety
/// The operands cover `ROWS` by `VECTORS` vectors.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Constant indices are what keeps the sums in registers.
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    (simd, multiplier): (S, impl Multiplier<S>),
    operands: Operands,
) -> usize {
    let Operands { mut left, left_strides, mut right, right_pitch, result, result_pitch, .. } =
        operands;
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    // SAFETY: every access is within the tile, by the caller's promise.
    unsafe {
        for _ in 0..operands.depth {
            let line = right.cast::<[S::f32s; VECTORS]>().read_unaligned();
            for row in 0..ROWS {
                let factor = simd.splat_f32s(*left.add(row * left_strides[0]));
                for vector in 0..VECTORS {
                    sums[row][vector] =
                        multiplier.multiply_add(simd, factor, line[vector], sums[row][vector]);
                }
            }
            left = left.wrapping_add(left_strides[1]);
            right = right.wrapping_add(right_pitch);
        }
        if operands.columns < VECTORS * S::F32_LANES {
            store_ragged(operands, pulp::bytemuck::cast_slice({ sums }.as_flattened()), ROWS);
            return ROWS;
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let place = result.add(row * result_pitch).cast::<S::f32s>().add(vector);
                place.write_unaligned(match operands.store {
                    Store::Overwrite => sums[row][vector],
                    Store::Add => simd.add_f32s(place.read_unaligned(), sums[row][vector]),
                });
            }
        }
    }
    ROWS
}

/// # Safety
/// The result has `rows` rows.
#[inline(never)]
unsafe fn store_ragged(operands: Operands, sums: &[f32], rows: usize) {
    let Operands { result, result_pitch, columns, store, .. } = operands;
    for (row, sums) in sums.chunks(sums.len() / rows).enumerate() {
        // SAFETY: the caller's promise.
        let row =
            unsafe { std::slice::from_raw_parts_mut(result.add(row * result_pitch), columns) };
        for (element, &sum) in row.iter_mut().zip(sums) {
            *element = if store == Store::Add { *element + sum } else { sum };
        }
    }
}

/// The operations a second of tiles whose operands stay in the nearest cache, on all threads.
pub(crate) fn peak_flops(isa: Isa) -> f64 {
    const REPEATS: usize = 4000;
    let (rows, columns) = (2 * TILE_ROWS, isa.tile_columns());
    let depth = 4096 / columns;
    let (multiply, terms): (fn(_, Matrix, Matrix, MatrixMut, _), _) = match isa.precision {
        Precision::F32 => (multiply_tiles, 1),
        Precision::Bf16 => (multiply_pairs, 2),
    };
    let one_thread = || {
        let (mut factors, mut sums) = (Scratch::new(depth * columns), Scratch::new(rows * columns));
        factors.fill(1.0);
        let left = Matrix::new(&factors, [rows, depth], depth);
        let right = Matrix::new(&factors, [depth, columns], columns);
        let began = Instant::now();
        for _ in 0..REPEATS {
            let result = MatrixMut::new(&mut sums, [rows, columns], columns);
            multiply(isa, left, right, result, Store::Overwrite);
        }
        (2 * terms * REPEATS * rows * depth * columns) as f64 / began.elapsed().as_secs_f64()
    };
    (0..8).map(|_| rayon::broadcast(|_| one_thread()).into_iter().sum()).fold(0.0, f64::max)
}
