//! Each instruction set's dot product of four bytes. Bytes and integer sums travel in `f32` vectors, as plain bits.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use pulp::x86::{V3, V4};
use pulp::{Simd, cast};

use crate::cpu::Isa;
#[cfg(target_arch = "x86_64")]
use crate::cpu::isa::Vectors;

pub(super) trait ByteDot<S: Simd>: Copy {
    /// Adds to each lane of `sums` the products of its four unsigned bytes in `left` and signed bytes in `right`.
    fn add_products(self, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s;

    fn to_floats(self, sums: S::f32s) -> S::f32s;

    /// The value of the byte that `add_products` takes as zero.
    #[inline(always)]
    fn origin(self, lowest: f32, _step: f32) -> f32 {
        lowest
    }
}

/// A set of instructions. Only [`Instructions::available`] makes one, so the processor has them.
#[derive(Clone, Copy)]
pub(super) enum Instructions {
    #[cfg(target_arch = "x86_64")]
    Vnni512(Vnni<V4>),
    #[cfg(target_arch = "x86_64")]
    Vnni256(Vnni<V3>),
    #[cfg(target_arch = "x86_64")]
    Pairs512(Pairs<V4>),
    #[cfg(target_arch = "x86_64")]
    Pairs256(Pairs<V3>),
    #[cfg(target_arch = "aarch64")]
    Neon(SignedDot),
    Portable,
}

impl Instructions {
    /// The sets that suit the vectors of `isa`, fastest first.
    pub(super) fn available(isa: Isa) -> Vec<Self> {
        let (fastest, other) = match isa.vectors {
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx512(simd) => (
                is_x86_feature_detected!("avx512vnni").then_some(Self::Vnni512(Vnni(simd))),
                Self::Pairs512(Pairs(simd)),
            ),
            #[cfg(target_arch = "x86_64")]
            Vectors::Avx2(simd) => (
                is_x86_feature_detected!("avxvnni").then_some(Self::Vnni256(Vnni(simd))),
                Self::Pairs256(Pairs(simd)),
            ),
            #[cfg(target_arch = "aarch64")]
            _ => (
                std::arch::is_aarch64_feature_detected!("dotprod")
                    .then_some(Self::Neon(SignedDot(()))),
                Self::Portable,
            ),
            #[cfg(not(target_arch = "aarch64"))]
            _ => (None, Self::Portable),
        };
        fastest.into_iter().chain([other]).collect()
    }

    pub(super) fn best(isa: Isa) -> Self {
        match Self::available(isa)[..] {
            // Whoever limits an AVX-512 processor to AVX2 wants to see what older processors do.
            #[cfg(target_arch = "x86_64")]
            [Self::Vnni256(_), older] if V4::is_available() => older,
            ref all => all[0],
        }
    }

    pub(super) fn largest_weight(self) -> f32 {
        match self {
            // Two products must fit 16 bits: 2 * 255 * 64 < 32768.
            #[cfg(target_arch = "x86_64")]
            Self::Pairs512(_) | Self::Pairs256(_) => 64.0,
            _ => 127.0,
        }
    }
}

/// Compiles `$body` for each set of instructions and runs the one for `$instructions`, with that set's `Simd`, its
/// [`ByteDot`], and the rows and vectors of its register tile.
macro_rules! with_dot {
    ($instructions:expr, |$simd:ident, $dot:ident, $rows:ident, $vectors:ident| $body:expr) => {{
        use $crate::cpu::int8::dot::Instructions::*;
        macro_rules! tile {
            ($size:expr, $pair:expr) => {
                $crate::cpu::isa::once(
                    #[inline(always)]
                    || {
                        const $rows: usize = $size[0];
                        const $vectors: usize = $size[1];
                        let ($simd, $dot) = $pair;
                        $body
                    },
                )
            };
        }
        match $instructions {
            #[cfg(target_arch = "x86_64")]
            Vnni512(dot) => dot.vectorize(tile!([6, 4], (dot.0, dot))),
            #[cfg(target_arch = "x86_64")]
            Vnni256(dot) => dot.vectorize(tile!([6, 2], (dot.0, dot))),
            #[cfg(target_arch = "x86_64")]
            Pairs512(dot) => dot.0.vectorize(tile!([4, 4], (dot.0, dot))),
            #[cfg(target_arch = "x86_64")]
            Pairs256(dot) => dot.0.vectorize(tile!([4, 2], (dot.0, dot))),
            #[cfg(target_arch = "aarch64")]
            Neon(dot) => dot.vectorize(tile!([6, 4], ($crate::cpu::isa::PORTABLE, dot))),
            Portable => {
                tile!([2, 4], ($crate::cpu::isa::PORTABLE, $crate::cpu::int8::dot::Scalar))()
            }
        }
    }};
}
pub(super) use with_dot;

/// `VPDPBUSD`, which does it all in one instruction.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Vnni<S>(pub(super) S);

/// `VPMADDUBSW` and `VPMADDWD`, which sum pairs of products in 16 bits first.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Pairs<S>(pub(super) S);

/// Implements both kinds for one vector width.
#[cfg(target_arch = "x86_64")]
macro_rules! x86 {
    ($simd:ty, $features:literal, $dot:ident, $pairs:ident, $quads:ident, $splat:ident, $add:ident, $convert:ident) => {
        impl Vnni<$simd> {
            pub(super) fn vectorize(self, work: impl FnOnce()) {
                #[target_feature(enable = $features)]
                #[target_feature(enable = "avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
                fn enabled(work: impl FnOnce()) {
                    work();
                }
                // SAFETY: `self` proves that the processor has these features.
                unsafe { enabled(work) }
            }
        }

        impl ByteDot<$simd> for Vnni<$simd> {
            #[inline(always)]
            fn add_products(
                self,
                left: Floats<$simd>,
                right: Floats<$simd>,
                sums: Floats<$simd>,
            ) -> Floats<$simd> {
                // SAFETY: `self` proves that the processor has the instruction.
                cast(unsafe { $dot(cast(sums), cast(left), cast(right)) })
            }

            #[inline(always)]
            fn to_floats(self, sums: Floats<$simd>) -> Floats<$simd> {
                Pairs(self.0).to_floats(sums)
            }
        }

        impl ByteDot<$simd> for Pairs<$simd> {
            #[inline(always)]
            fn add_products(
                self,
                left: Floats<$simd>,
                right: Floats<$simd>,
                sums: Floats<$simd>,
            ) -> Floats<$simd> {
                // SAFETY: pulp's token proves that the processor has the instructions.
                cast(unsafe {
                    $add(cast(sums), $quads($pairs(cast(left), cast(right)), $splat(1)))
                })
            }

            #[inline(always)]
            fn to_floats(self, sums: Floats<$simd>) -> Floats<$simd> {
                // SAFETY: as above.
                cast(unsafe { $convert(cast(sums)) })
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
x86!(
    V4,
    "avx512vnni,avx512f,avx512bw,avx512cd,avx512dq,avx512vl",
    _mm512_dpbusd_epi32,
    _mm512_maddubs_epi16,
    _mm512_madd_epi16,
    _mm512_set1_epi16,
    _mm512_add_epi32,
    _mm512_cvtepi32_ps
);
#[cfg(target_arch = "x86_64")]
x86!(
    V3,
    "avxvnni",
    _mm256_dpbusd_avx_epi32,
    _mm256_maddubs_epi16,
    _mm256_madd_epi16,
    _mm256_set1_epi16,
    _mm256_add_epi32,
    _mm256_cvtepi32_ps
);

type Floats<S> = <S as Simd>::f32s;

/// Neon's `SDOT`. It takes signed bytes only, so 128 is subtracted from the left ones.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy)]
pub(super) struct SignedDot(());

#[cfg(target_arch = "aarch64")]
impl SignedDot {
    pub(super) fn vectorize(self, work: impl FnOnce()) {
        #[target_feature(enable = "dotprod")]
        fn enabled(work: impl FnOnce()) {
            work();
        }
        // SAFETY: `self` proves that the processor has the feature.
        unsafe { enabled(work) }
    }
}

#[cfg(target_arch = "aarch64")]
impl ByteDot<pulp::aarch64::Neon> for SignedDot {
    #[inline(always)]
    fn add_products(self, left: pulp::f32x4, right: pulp::f32x4, sums: pulp::f32x4) -> pulp::f32x4 {
        #[target_feature(enable = "dotprod")]
        #[inline]
        fn sdot(left: uint8x16_t, right: int8x16_t, mut sums: int32x4_t) -> int32x4_t {
            // SAFETY: the instruction touches only these registers. Its intrinsic is not stable yet.
            unsafe {
                std::arch::asm!(
                    "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                    inout(vreg) sums,
                    in(vreg) veorq_u8(left, vdupq_n_u8(128)),
                    in(vreg) right,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: `self` proves that the processor has the instruction.
        cast(unsafe { sdot(cast(left), cast(right), cast(sums)) })
    }

    #[inline(always)]
    fn to_floats(self, sums: pulp::f32x4) -> pulp::f32x4 {
        ByteDot::<pulp::aarch64::Neon>::to_floats(Scalar, sums)
    }

    #[inline(always)]
    fn origin(self, lowest: f32, step: f32) -> f32 {
        lowest + 128.0 * step
    }
}

/// Plain Rust, for vectors of four lanes.
#[derive(Clone, Copy)]
pub(super) struct Scalar;

impl<S: Simd> ByteDot<S> for Scalar {
    #[inline(always)]
    fn add_products(self, left: Floats<S>, right: Floats<S>, sums: Floats<S>) -> Floats<S> {
        let (left, right, sums): ([u8; 16], [i8; 16], [i32; 4]) =
            (cast(left), cast(right), cast(sums));
        let product = |byte: usize| i32::from(left[byte]) * i32::from(right[byte]);
        let sum = |lane: usize| sums[lane] + (4 * lane..4 * lane + 4).map(product).sum::<i32>();
        cast(std::array::from_fn::<_, 4, _>(sum))
    }

    #[inline(always)]
    fn to_floats(self, sums: Floats<S>) -> Floats<S> {
        cast(cast::<_, [i32; 4]>(sums).map(|sum| sum as f32))
    }
}
