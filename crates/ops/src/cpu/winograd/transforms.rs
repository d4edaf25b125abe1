//! The small linear maps of F(4, 3) at the points 0, ±1, ±2 and infinity, on vectors of channels.

use pulp::Simd;

use crate::cpu::isa::{MAX_LANES, multiply_add};

/// A linear map of `FROM` values to `TO`, which a tile undergoes along both its axes.
pub(super) trait Map<const FROM: usize, const TO: usize> {
    fn line<S: Simd>(simd: S, values: [S::f32s; FROM]) -> [S::f32s; TO];
}

/// Where the cells of a tile lie in a slice: its first, and the steps down and across. A cell is
/// [`MAX_LANES`] channels.
#[derive(Clone, Copy)]
pub(super) struct Cells {
    pub(super) start: usize,
    pub(super) steps: [usize; 2],
}

impl Cells {
    /// The 6 by 6 points of a transformed tile, `point_len` apart.
    #[inline(always)]
    pub(super) fn points(start: usize, point_len: usize) -> Self {
        Self { start, steps: [6 * point_len, point_len] }
    }

    #[inline(always)]
    fn at(self, row: usize, column: usize) -> usize {
        self.start + row * self.steps[0] + column * self.steps[1]
    }
}

/// Applies `M` down and across the tile at `from` in `source`, into the one at `to` in `target`.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Constant indices are what keeps the tile in registers.
pub(super) fn map_tile<S: Simd, M: Map<FROM, TO>, const FROM: usize, const TO: usize>(
    simd: S,
    _: M,
    (source, from): (&[f32], Cells),
    (target, to): (&mut [f32], Cells),
) {
    assert!(from.at(FROM - 1, FROM - 1) + MAX_LANES <= source.len());
    assert!(to.at(TO - 1, TO - 1) + MAX_LANES <= target.len());
    let zero = simd.splat_f32s(0.0);
    for vector in 0..MAX_LANES / S::F32_LANES {
        let lane = vector * S::F32_LANES;
        let mut halfway = [[zero; FROM]; TO];
        for column in 0..FROM {
            let mut line = [zero; FROM];
            for row in 0..FROM {
                let cell = source.as_ptr().wrapping_add(from.at(row, column) + lane);
                // SAFETY: the last cell is in bounds by the assertion, so this one is.
                line[row] = unsafe { cell.cast::<S::f32s>().read_unaligned() };
            }
            let line = M::line(simd, line);
            for row in 0..TO {
                halfway[row][column] = line[row];
            }
        }
        for row in 0..TO {
            let line = M::line(simd, halfway[row]);
            for column in 0..TO {
                let cell = target.as_mut_ptr().wrapping_add(to.at(row, column) + lane);
                // SAFETY: as above.
                unsafe { cell.cast::<S::f32s>().write_unaligned(line[column]) };
            }
        }
    }
}

/// `base + factor * value`.
#[inline(always)]
fn plus<S: Simd>(simd: S, base: S::f32s, factor: f32, value: S::f32s) -> S::f32s {
    multiply_add(simd, simd.splat_f32s(factor), value, base)
}

#[inline(always)]
fn times<S: Simd>(simd: S, factor: f32, value: S::f32s) -> S::f32s {
    simd.mul_f32s(simd.splat_f32s(factor), value)
}

#[inline(always)]
fn sum_and_difference<S: Simd>(simd: S, a: S::f32s, b: S::f32s) -> (S::f32s, S::f32s) {
    (simd.add_f32s(a, b), simd.sub_f32s(a, b))
}

/// Bᵀ in the paper: six inputs to six points.
#[derive(Clone, Copy)]
pub(super) struct Input;

impl Map<6, 6> for Input {
    #[inline(always)]
    fn line<S: Simd>(s: S, [a, b, c, d, e, f]: [S::f32s; 6]) -> [S::f32s; 6] {
        let (one, minus_one) = sum_and_difference(s, plus(s, e, -4.0, c), plus(s, d, -4.0, b));
        let (even, odd) = (s.sub_f32s(e, c), s.sub_f32s(d, b));
        let zero = plus(s, plus(s, e, -5.0, c), 4.0, a);
        let infinity = plus(s, plus(s, f, -5.0, d), 4.0, b);
        [zero, one, minus_one, plus(s, even, 2.0, odd), plus(s, even, -2.0, odd), infinity]
    }
}

/// Aᵀ: six points to four outputs.
#[derive(Clone, Copy)]
pub(super) struct Output;

impl Map<6, 4> for Output {
    #[inline(always)]
    fn line<S: Simd>(s: S, [zero, a, b, c, d, infinity]: [S::f32s; 6]) -> [S::f32s; 4] {
        let (near_even, near_odd) = sum_and_difference(s, a, b);
        let (far_even, far_odd) = sum_and_difference(s, c, d);
        [
            s.add_f32s(s.add_f32s(zero, near_even), far_even),
            plus(s, near_odd, 2.0, far_odd),
            plus(s, near_even, 4.0, far_even),
            s.add_f32s(plus(s, near_odd, 8.0, far_odd), infinity),
        ]
    }
}

/// A, the adjoint of [`Output`].
#[derive(Clone, Copy)]
pub(super) struct OutputGradient;

impl Map<4, 6> for OutputGradient {
    #[inline(always)]
    fn line<S: Simd>(s: S, [a, b, c, d]: [S::f32s; 4]) -> [S::f32s; 6] {
        let (one, minus_one) = sum_and_difference(s, s.add_f32s(a, c), s.add_f32s(b, d));
        let (even, odd) = (plus(s, a, 4.0, c), plus(s, b, 4.0, d));
        [a, one, minus_one, plus(s, even, 2.0, odd), plus(s, even, -2.0, odd), d]
    }
}

/// G: three taps to six points.
#[derive(Clone, Copy)]
pub(super) struct Kernel;

impl Map<3, 6> for Kernel {
    #[inline(always)]
    fn line<S: Simd>(s: S, [a, b, c]: [S::f32s; 3]) -> [S::f32s; 6] {
        let (one, minus_one) = sum_and_difference(s, s.add_f32s(a, c), b);
        let even = plus(s, a, 4.0, c);
        [
            times(s, 0.25, a),
            times(s, -1.0 / 6.0, one),
            times(s, -1.0 / 6.0, minus_one),
            times(s, 1.0 / 24.0, plus(s, even, 2.0, b)),
            times(s, 1.0 / 24.0, plus(s, even, -2.0, b)),
            c,
        ]
    }
}

/// Gᵀ, the adjoint of [`Kernel`].
#[derive(Clone, Copy)]
pub(super) struct KernelGradient;

impl Map<6, 3> for KernelGradient {
    #[inline(always)]
    fn line<S: Simd>(s: S, [zero, a, b, c, d, infinity]: [S::f32s; 6]) -> [S::f32s; 3] {
        let (near_even, near_odd) = sum_and_difference(s, a, b);
        let (far_even, far_odd) = sum_and_difference(s, c, d);
        let near_even = times(s, -1.0 / 6.0, near_even);
        [
            plus(s, plus(s, near_even, 1.0 / 24.0, far_even), 0.25, zero),
            plus(s, times(s, -1.0 / 6.0, near_odd), 1.0 / 12.0, far_odd),
            s.add_f32s(plus(s, near_even, 1.0 / 6.0, far_even), infinity),
        ]
    }
}
