//! `bfloat16` rounding and matmul on the CPU. Two `bfloat16` values that are adjacent along the inner dimension are
//! stored in one `f32`, so the `f32` matmul code is reused with that dimension halved. Only the multiply-add differs.

use candle_core::{Result, Shape, Tensor};
use pulp::Simd;

use super::{
    Isa,
    buffer::{fill_blocks, read, tensor},
    elementwise::{TASK_LEN, zip},
    isa::{multiply_add, vectorized},
    matmul::Rows,
    matrix::Matrix,
    tile::Multiplier,
};

/// The bits of the nearest `bfloat16`, with ties to even. NaN stays NaN.
#[inline(always)]
fn rounded(value: f32) -> u32 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
    (if value.is_nan() { 0x7fc0_0000 } else { nearest }) >> 16
}

#[inline(always)]
fn pair(first: f32, second: f32) -> f32 {
    f32::from_bits(rounded(first) | rounded(second) << 16)
}

/// Rounds each element to `bfloat16` precision. The result is still an `f32` tensor.
pub(crate) fn round(isa: Isa, values: &Tensor) -> Result<Tensor> {
    zip(isa, values, values, |value, _| f32::from_bits(rounded(value) << 16))
}

/// A tensor stored as `bfloat16`, two elements per `f32`.
pub(crate) struct Packed {
    isa: Isa,
    pairs: Vec<f32>,
    shape: Shape,
}

impl Packed {
    pub(crate) fn new(isa: Isa, values: &Tensor) -> Result<Self> {
        let pairs = read([values], |[values]| {
            fill_blocks(values.len().div_ceil(2), TASK_LEN, |start, block| {
                pair_neighbours(
                    isa,
                    &values[2 * start..values.len().min(2 * (start + block.len()))],
                    block,
                );
            })
        })?;
        Ok(Self { isa, pairs, shape: values.shape().clone() })
    }

    pub(crate) fn widened(&self) -> Result<Tensor> {
        let halves =
            |pair: f32| [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits);
        let values = fill_blocks(self.shape.elem_count(), TASK_LEN, |start, block| {
            let (pairs, (whole, rest)) = (&self.pairs[start / 2..], block.as_chunks_mut::<2>());
            vectorized!(self.isa, |_| for (to, &pair) in whole.iter_mut().zip(pairs) {
                *to = halves(pair);
            });
            rest.iter_mut().for_each(|last| *last = halves(pairs[whole.len()])[0]);
        });
        tensor(values, &self.shape)
    }
}

/// Fills `pairs` from adjacent `values`. An odd last value is paired with zero.
fn pair_neighbours(isa: Isa, values: &[f32], pairs: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(native) = Native::of(isa) {
        return native.pair_neighbours(values, pairs);
    }
    let (whole, rest) = values.as_chunks::<2>();
    vectorized!(isa, |_| for (to, &[first, second]) in pairs.iter_mut().zip(whole) {
        *to = pair(first, second);
    });
    rest.iter().for_each(|&last| pairs[whole.len()] = pair(last, 0.0));
}

/// Fills `pairs` from the same places of two lines.
fn pair_across(isa: Isa, [firsts, seconds]: [&[f32]; 2], pairs: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(native) = Native::of(isa) {
        return native.pair_across([firsts, seconds], pairs);
    }
    vectorized!(isa, |_| for (to, (&first, &second)) in
        pairs.iter_mut().zip(firsts.iter().zip(seconds))
    {
        *to = pair(first, second);
    });
}

/// Calls `work` with `matrix` packed as `bfloat16` pairs of adjacent columns. An odd last column is paired with zeros.
pub(super) fn paired<T>(isa: Isa, matrix: Matrix, work: impl FnOnce(Matrix) -> T) -> T {
    let [rows, columns] = matrix.size();
    let half = columns.div_ceil(2);
    if matrix.has_contiguous_rows() {
        let mut pairs = Rows::new(rows, half, half);
        (0..rows).for_each(|row| pair_neighbours(isa, matrix.row(row), pairs.row(row)));
        return work(pairs.matrix());
    }
    let (lines, mut pairs) = (matrix.transposed(), Rows::new(half, rows, rows));
    let zeros = vec![0.0; if columns % 2 == 1 { rows } else { 0 }];
    for line in 0..half {
        let seconds = if 2 * line + 1 < columns { lines.row(2 * line + 1) } else { &zeros };
        pair_across(isa, [lines.row(2 * line), seconds], pairs.row(line));
    }
    work(pairs.matrix().transposed())
}

/// Emulates AVX-512's `bfloat16` dot product, `VDPBF16PS`, on any instruction set. Like that instruction, it adds
/// the product of the upper 16-bit halves first. Unlike it, it does not flush subnormal numbers to zero.
#[derive(Clone, Copy)]
pub(super) struct Emulated;

impl<S: Simd> Multiplier<S> for Emulated {
    #[inline(always)]
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sum: S::f32s) -> S::f32s {
        let (left, right) = (halves(simd, left), halves(simd, right));
        multiply_add(simd, left[0], right[0], multiply_add(simd, left[1], right[1], sum))
    }
}

#[inline(always)]
fn halves<S: Simd>(simd: S, pairs: S::f32s) -> [S::f32s; 2] {
    let bits = simd.transmute_u32s_f32s(pairs);
    let lower = simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(16));
    let upper = simd.and_u32s(bits, simd.splat_u32s(0xffff_0000));
    [simd.transmute_f32s_u32s(lower), simd.transmute_f32s_u32s(upper)]
}

#[cfg(target_arch = "x86_64")]
pub(super) use self::native::Native;

/// Whether `VDPBF16PS` beats `f32`. Only on AMD: Intel's cores run it no faster than two `f32` multiply-adds.
pub(crate) fn is_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return Native::detect().is_some()
        && std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(target_arch = "x86_64")]
mod native {
    use std::{
        arch::x86_64::{
            __m512, __m512bh, _mm512_cvtne2ps_pbh, _mm512_dpbf16_ps, _mm512_permutexvar_epi16,
        },
        mem::transmute,
        sync::LazyLock,
    };

    use pulp::{Simd, cast, f32x16, x86::V4};

    use super::Multiplier;
    use crate::cpu::isa::{Isa, Vectors};

    /// Proof that the processor has `VDPBF16PS`.
    #[derive(Clone, Copy)]
    pub(in crate::cpu) struct Native(V4);

    impl Native {
        pub(in crate::cpu) fn detect() -> Option<Self> {
            static FOUND: LazyLock<Option<Native>> = LazyLock::new(|| {
                V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Native)
            });
            *FOUND
        }

        pub(super) fn of(isa: Isa) -> Option<Self> {
            Self::detect().filter(|_| matches!(isa.vectors, Vectors::Avx512(_)))
        }

        pub(super) fn pair_across(self, [firsts, seconds]: [&[f32]; 2], pairs: &mut [f32]) {
            const ORDER: [u16; 32] = [
                0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11,
                27, 12, 28, 13, 29, 14, 30, 15, 31,
            ];
            let simd = self.0;
            Multiplier::vectorize(
                self,
                simd,
                #[inline(always)]
                || {
                    for (to, (firsts, seconds)) in
                        pairs.chunks_mut(16).zip(firsts.chunks(16).zip(seconds.chunks(16)))
                    {
                        let halves = self.convert([
                            simd.partial_load_f32s(firsts),
                            simd.partial_load_f32s(seconds),
                        ]);
                        // SAFETY: `simd` is the proof of the instruction.
                        simd.partial_store_f32s(
                            to,
                            cast(unsafe { _mm512_permutexvar_epi16(cast(ORDER), cast(halves)) }),
                        );
                    }
                },
            );
        }

        /// The instruction flushes subnormal numbers to zero, as the product would.
        pub(super) fn pair_neighbours(self, values: &[f32], pairs: &mut [f32]) {
            let ((whole, rest), simd) = (values.as_chunks::<32>(), self.0);
            let (whole_pairs, rest_pairs) = pairs.split_at_mut(16 * whole.len());
            Multiplier::vectorize(
                self,
                simd,
                #[inline(always)]
                || {
                    for (to, &from) in whole_pairs.as_chunks_mut::<16>().0.iter_mut().zip(whole) {
                        *to = cast(self.convert(cast(from)));
                    }
                    if !rest.is_empty() {
                        let (low, high) = rest.split_at(rest.len().min(16));
                        let halves = [simd.partial_load_f32s(low), simd.partial_load_f32s(high)];
                        simd.partial_store_f32s(rest_pairs, self.convert(halves));
                    }
                },
            );
        }

        #[inline(always)]
        fn convert(self, [low, high]: [f32x16; 2]) -> f32x16 {
            // SAFETY: the types are both 64 plain bytes, and `self` is the proof of the instruction.
            unsafe { transmute::<__m512bh, f32x16>(_mm512_cvtne2ps_pbh(cast(high), cast(low))) }
        }
    }

    impl Multiplier<V4> for Native {
        fn vectorize(self, _: V4, work: impl FnOnce()) {
            #[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512cd,avx512dq,avx512vl")]
            #[target_feature(enable = "avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
            fn enabled(work: impl FnOnce()) {
                work();
            }
            // SAFETY: `self` proves that the CPU has all these features.
            unsafe { enabled(work) }
        }

        #[inline(always)]
        fn multiply_add(self, _: V4, left: f32x16, right: f32x16, sum: f32x16) -> f32x16 {
            // SAFETY: the types are all 64 plain bytes, and `self` is the proof of the instruction.
            unsafe {
                let (left, right) =
                    (transmute::<f32x16, __m512bh>(left), transmute::<f32x16, __m512bh>(right));
                transmute::<__m512, f32x16>(_mm512_dpbf16_ps(
                    transmute::<f32x16, __m512>(sum),
                    left,
                    right,
                ))
            }
        }
    }
}
