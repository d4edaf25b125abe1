//! Matmul in 8 bits. Each run of up to [`DEPTH`] terms has its own scale, in each row of the input and each column
//! of the weights, so an outlier coarsens only its own run. A run's products are summed exactly, in 32-bit integers.

mod dot;

use std::ops::Range;

use pulp::Simd;

use self::dot::{ByteDot, Instructions, with_dot};
use super::{
    Isa, blocks,
    buffer::Scratch,
    even_blocks,
    isa::{multiply_add, vectorized},
    lanes::{Lanes, each_vector},
    matmul::{DEPTH, STRIP},
    matrix::{Matrix, MatrixMut},
    prefetch::{LINE, fetch_near},
};

/// The bytes that one 32-bit lane holds, and that one instruction multiplies and sums.
const QUAD: usize = 4;
/// A multiple of the rows of every kernel's register tile.
const ROW_UNIT: usize = 12;
/// The lowest byte of `value + ROUNDER` is the integer nearest to `value`, in two's complement.
const ROUNDER: f32 = 12_582_912.0;

fn runs(depth: usize) -> Vec<Range<usize>> {
    even_blocks(depth, DEPTH, 8 * QUAD)
}

/// The lowest and highest of `values`, or NaN if one is not finite.
#[inline(always)]
fn extremes(simd: impl Simd, values: &[f32]) -> [f32; 2] {
    let (mut highest, mut poison) = (Lanes::of(simd, f32::MIN), Lanes::of(simd, 0.0));
    let mut negated = highest;
    each_vector!(simd, values.len(), |at| {
        let vector = at.within(at.load(values), values[0]);
        (negated, highest) = (negated.max(vector * -1.0), highest.max(vector));
        poison = vector.mul_add(0.0, poison);
    });
    let poison = poison.sum();
    [poison - negated.largest(), poison + highest.largest()]
}

/// Writes the bytes nearest to `(value - origin) / step`, and zeros after them.
#[inline(always)]
fn quantize(values: &[f32], origin: f32, step: f32, quads: &mut [f32]) {
    // The inverse of a smaller step would be infinite.
    let factor = if step > f32::MIN_POSITIVE { step.recip() } else { 0.0 };
    quads[values.len() / QUAD..].iter_mut().for_each(|quad| *quad = 0.0);
    for (byte, value) in bytemuck::cast_slice_mut::<f32, u8>(quads).iter_mut().zip(values) {
        *byte = ((value - origin) * factor + ROUNDER).to_bits() as u8;
    }
}

/// The left operand, in unsigned bytes: `value = lowest + step * byte`.
pub(super) struct QuantizedRows {
    /// Rows of `pitch` quads, padded to a multiple of [`ROW_UNIT`] rows.
    quads: Scratch,
    pitch: usize,
    /// `[lowest, step]` of each run of each row.
    scales: Vec<[f32; 2]>,
    size: [usize; 2],
}

impl QuantizedRows {
    pub(super) fn new(isa: Isa, left: Matrix) -> Self {
        let size @ [rows, depth] = left.size();
        // An odd number of cache lines, so that the rows of a tile use different cache sets.
        let (runs, pitch) = (runs(depth), (depth.div_ceil(QUAD * LINE) | 1) * LINE);
        let padded = rows.next_multiple_of(ROW_UNIT);
        let (mut quads, mut scales) =
            (Scratch::new(padded * pitch), vec![[0.0; 2]; padded * runs.len()]);
        let target = &mut *quads;
        vectorized!(isa, |simd| for row in 0..rows {
            for (index, run) in runs.iter().enumerate() {
                let values = &left.row(row)[run.clone()];
                let [lowest, highest] = extremes(simd, values);
                let step = highest / 255.0 - lowest / 255.0;
                let quads = &mut target[row * pitch..][run.start / QUAD..run.end.div_ceil(QUAD)];
                quantize(values, lowest, step, quads);
                scales[row * runs.len() + index] = [lowest, step];
            }
        });
        Self { quads, pitch, scales, size }
    }
}

/// The right operand, in signed bytes: `value = step * byte`.
pub(super) struct QuantizedColumns {
    instructions: Instructions,
    runs: Vec<Range<usize>>,
    /// For each strip of [`Isa::tile_columns`] columns and each run: a row of steps, a row of the bytes' sums, and then
    /// the rows of quads.
    strips: Scratch,
    size: [usize; 2],
}

impl QuantizedColumns {
    /// `weight` has a row for each column of the result.
    pub(super) fn new(isa: Isa, weight: Matrix) -> Self {
        Self::for_instructions(isa, Instructions::best(isa), weight)
    }

    fn for_instructions(isa: Isa, instructions: Instructions, weight: Matrix) -> Self {
        let ([width, depth], strip_width) = (weight.size(), isa.tile_columns());
        let (runs, largest) = (runs(depth), instructions.largest_weight());
        let strip_len = strip_width * (2 * runs.len() + depth.div_ceil(QUAD));
        let mut strips = Scratch::new(width.div_ceil(strip_width) * strip_len);
        strips[width / strip_width * strip_len..].fill(0.0);
        let (target, mut quads) = (&mut *strips, [0.0; DEPTH / QUAD]);
        vectorized!(isa, |simd| for column in 0..width {
            let mut place = column / strip_width * strip_len + column % strip_width;
            for run in &runs {
                let (values, quads) =
                    (&weight.row(column)[run.clone()], &mut quads[..run.len().div_ceil(QUAD)]);
                let [lowest, highest] = extremes(simd, values);
                let step = highest.max(-lowest) / largest;
                quantize(values, 0.0, step, quads);
                let sum: i32 = bytemuck::cast_slice::<f32, i8>(quads)
                    .iter()
                    .map(|&byte| i32::from(byte))
                    .sum();
                (target[place], target[place + strip_width]) = (step, sum as f32);
                place += 2 * strip_width;
                for &quad in &*quads {
                    target[place] = quad;
                    place += strip_width;
                }
            }
        });
        Self { instructions, runs, strips, size: [depth, width] }
    }

    /// Stores `left · self` in `result`.
    pub(super) fn multiply(&self, left: &QuantizedRows, result: MatrixMut) {
        assert!(left.size[1] == self.size[0] && result.size() == [left.size[0], self.size[1]]);
        with_dot!(self.instructions, |simd, dot, ROWS, VECTORS| {
            self.all_tiles::<_, ROWS, VECTORS>((simd, dot), left, result)
        });
    }

    #[inline(always)]
    fn all_tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: (S, impl ByteDot<S>),
        left: &QuantizedRows,
        mut result: MatrixMut,
    ) {
        let ([rows, columns], width) = (result.size(), VECTORS * S::F32_LANES);
        let strips = self.strips.chunks_exact(self.strips.len() / columns.div_ceil(width));
        let mut tile = [[0.0; STRIP]; ROWS];
        for band in blocks(rows, ROWS) {
            for (strip, columns) in strips.clone().zip(blocks(columns, width)) {
                for row in band.clone() {
                    for line in (0..width).step_by(LINE) {
                        fetch_near(result.row(row).as_ptr().wrapping_add(columns.start + line));
                    }
                }
                self.tile::<S, ROWS, VECTORS>(simd, left, band.start, strip, &mut tile);
                for (row, sums) in band.clone().zip(&tile) {
                    let target = &mut result.row(row)[columns.clone()];
                    // A constant length lets the usual case be a few vector stores.
                    match target.len() == width {
                        true => target[..width].copy_from_slice(&sums[..width]),
                        false => {
                            each_vector!(simd.0, target.len(), |at| at.store(target, at.load(sums)))
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Constant indices are what keeps the sums in registers.
    fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        (simd, dot): (S, impl ByteDot<S>),
        left: &QuantizedRows,
        first_row: usize,
        strip: &[f32],
        tile: &mut [[f32; STRIP]; ROWS],
    ) {
        let mut lines = S::as_simd_f32s(strip).0.as_chunks::<VECTORS>().0;
        let (zeros, count) = (simd.splat_f32s(0.0), self.runs.len());
        let quads = &left.quads[first_row * left.pitch..][..ROWS * left.pitch];
        let scales = &left.scales[first_row * count..][..ROWS * count];
        for (index, run) in self.runs.iter().enumerate() {
            let right;
            (right, lines) = lines.split_at(2 + run.len().div_ceil(QUAD));
            let mut sums = [[zeros; VECTORS]; ROWS];
            for (term, line) in (run.start / QUAD..).zip(&right[2..]) {
                for row in 0..ROWS {
                    // SAFETY: `multiply` checked that the depths agree, so `term` is below the pitch.
                    let quad = unsafe { *quads.get_unchecked(row * left.pitch + term) };
                    let factor = simd.splat_f32s(quad);
                    for vector in 0..VECTORS {
                        sums[row][vector] =
                            dot.add_products(factor, line[vector], sums[row][vector]);
                    }
                }
            }
            let (steps, totals) = (&right[0], &right[1]);
            for row in 0..ROWS {
                let [lowest, step] = scales[row * count + index];
                let (lowest, step) =
                    (simd.splat_f32s(dot.origin(lowest, step)), simd.splat_f32s(step));
                let target = S::as_mut_simd_f32s(&mut tile[row]).0;
                for vector in 0..VECTORS {
                    let offset = simd.mul_f32s(lowest, totals[vector]);
                    let sum = multiply_add(simd, dot.to_floats(sums[row][vector]), step, offset);
                    let earlier = if index == 0 { zeros } else { target[vector] };
                    target[vector] = multiply_add(simd, sum, steps[vector], earlier);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kernels;

    fn each_kernel(mut check: impl FnMut(f32, &dyn Fn(&[f32], &[f32], usize) -> Vec<f32>)) {
        for isa in Kernels::available().filter_map(Isa::of) {
            for instructions in Instructions::available(isa) {
                check(instructions.largest_weight(), &|left, weight, depth| {
                    let [left, weight] = [left, weight]
                        .map(|values| Matrix::new(values, [values.len() / depth, depth], depth));
                    let size = [left.size()[0], weight.size()[0]];
                    let mut result = vec![f32::NAN; size[0] * size[1]];
                    let right = QuantizedColumns::for_instructions(isa, instructions, weight);
                    right.multiply(
                        &QuantizedRows::new(isa, left),
                        MatrixMut::new(&mut result, size, size[1]),
                    );
                    result
                });
            }
        }
    }

    #[test]
    fn values_on_the_grid_multiply_exactly_even_at_its_ends() {
        let mut random = fastrand::Rng::with_seed(0);
        each_kernel(|largest, multiply| {
            for (rows, depth, columns) in [(1, 2, 1), (13, 67, 65), (6, 256, 16), (50, 601, 130)] {
                // Each run holds both ends of its grid, and half of all values are the upper end.
                let mut matrix = |rows: usize, [low, high]: [i32; 2]| {
                    Vec::from_iter((0..rows * depth).map(|index| match index % depth % 32 {
                        0 => low,
                        term if term == 1 || random.bool() => high,
                        _ => random.i32(low..=high),
                    } as f32))
                };
                let (left, weight) =
                    (matrix(rows, [-200, 55]), matrix(columns, [-largest as i32, largest as i32]));
                let expected = left.chunks(depth).flat_map(|row| {
                    weight
                        .chunks(depth)
                        .map(|column| row.iter().zip(column).map(|(a, b)| a * b).sum::<f32>())
                });
                for (found, expected) in multiply(&left, &weight, depth).into_iter().zip(expected) {
                    assert!(
                        (found - expected).abs() < 0.9,
                        "{found} is not {expected} at depth {depth}"
                    );
                }
            }
        });
    }

    #[test]
    fn silence_stays_silent_and_a_bad_value_spoils_only_its_row() {
        each_kernel(|_, multiply| {
            for bad in [f32::NAN, f32::INFINITY] {
                let left = [[0.0; 3], [1e-44, 0.0, 0.0], [1.0, bad, 2.0], [2.0; 3]];
                let result = multiply(left.as_flattened(), &[1.0, -1.0, 1.0], 3);
                assert!(
                    result[0] == 0.0 && result[1].abs() < 1e-40 && result[2].is_nan(),
                    "{result:?}"
                );
                assert!((result[3] - 2.0).abs() < 1e-6, "{result:?}");
            }
        });
    }
}
