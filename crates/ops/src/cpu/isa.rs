//! Instruction sets, detected at run time.

#[cfg(target_arch = "x86_64")]
use pulp::x86::{V3, V4};

use crate::Kernels;

/// Proof that the processor has an instruction set.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(V3),
    Portable,
}

/// The floats in the widest vector. Rows that kernels read by whole vectors are padded to this.
pub(super) const MAX_LANES: usize = 16;

impl Isa {
    pub(crate) fn of(kernels: Kernels) -> Option<Self> {
        match kernels {
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx512 => V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx2 => V3::try_new().map(Self::Avx2),
            Kernels::Portable => Some(Self::Portable),
            _ => None,
        }
    }
}

/// Compiles `$body` once for each instruction set and runs the one for `$isa`, with `$simd` bound
/// to its `pulp::Simd`. What `$body` calls must be `#[inline(always)]` to be compiled with it.
macro_rules! vectorized {
    ($isa:expr, |$simd:pat_param| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Isa::Avx512(simd) => simd.vectorize(
                #[inline(always)]
                || {
                    let $simd = simd;
                    $body
                },
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Isa::Avx2(simd) => simd.vectorize(
                #[inline(always)]
                || {
                    let $simd = simd;
                    $body
                },
            ),
            $crate::cpu::Isa::Portable => {
                let $simd = pulp::Scalar128b;
                $body
            }
        }
    };
}
pub(super) use vectorized;
