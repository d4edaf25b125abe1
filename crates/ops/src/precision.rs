//! Mixed precision: the format that the operands of matrix products are rounded to.

use std::{cell::Cell, fmt};

use candle_core::Device;

use crate::{Kernels, cpu, gpu, scoped};

/// The format that kernels round matmul operands to. Weights, accumulators and all other ops stay
/// in `f32`. So do Winograd convolutions, and the ops' reference implementations (`Kernels::Plain`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Full `f32`: operands are not rounded.
    #[default]
    F32,
    /// TensorFloat-32 (11 significant bits) on a GPU that supports it, and `f32` elsewhere.
    Tf32,
    /// `bfloat16`, which some processors multiply twice as fast. Activations that [allow
    /// it](crate::LinearOptions::allow_bf16) are also stored as `bfloat16`. On a GPU, shapes that
    /// have no `bfloat16` kernel use [`Precision::Tf32`].
    Bf16,
}

thread_local! {
    static CHOSEN: Cell<Precision> = const { Cell::new(Precision::F32) };
}

impl Precision {
    /// The precision that ops use on this thread.
    pub fn current() -> Self {
        CHOSEN.get()
    }

    /// Runs `work` with this precision selected on this thread. Ops called in `work` keep it for their backward pass.
    pub fn scope<T>(self, work: impl FnOnce() -> T) -> T {
        scoped::with(&CHOSEN, self, work)
    }

    /// Whether `device` runs this precision in hardware, faster than `f32`; always true for `F32`.
    /// Where this is false, a CPU emulates `Bf16`, and a GPU computes in `F32`.
    pub fn is_native(self, device: &Device) -> bool {
        let has_bf16 = || Kernels::current() == Kernels::Avx512 && cpu::bf16::is_faster();
        self == Self::F32
            || gpu::has_tensor_cores(device)
            || self == Self::Bf16 && device.is_cpu() && has_bf16()
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::F32 => "f32",
            Self::Tf32 => "tf32",
            Self::Bf16 => "bf16",
        })
    }
}
