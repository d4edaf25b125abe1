//! Kernel dispatch: whether an op runs a CPU kernel, a GPU kernel or its plain definition in Candle ops.

use std::{cell::Cell, fmt};

use candle_core::{DType, Result, Tensor};

use crate::{
    cpu::Isa,
    gpu::{Family, Gpu},
    refuse, scoped,
};

/// Which implementation runs the ops. The default is the widest instruction set that the CPU supports.
///
/// Tensors on a GPU use the GPU kernels under every variant but `Plain`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// Kernels for AVX-512.
    Avx512,
    /// Kernels for AVX2 with fused multiply-add.
    Avx2,
    /// Kernels in plain Rust, for any processor.
    Portable,
    /// The plain definitions, written in Candle ops: slow, and the reference that all kernels are tested against.
    Plain,
}

thread_local! {
    static CHOSEN: Cell<Option<Kernels>> = const { Cell::new(None) };
}

impl Kernels {
    /// The kernel sets that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let all = [Self::Avx512, Self::Avx2, Self::Portable, Self::Plain];
        all.into_iter().filter(|&kernels| kernels == Self::Plain || Isa::of(kernels).is_some())
    }

    /// The kernel set that ops use on this thread.
    pub fn current() -> Self {
        CHOSEN.get().or_else(|| Self::available().next()).unwrap_or(Self::Plain)
    }

    /// Runs `work` with this kernel set selected on this thread. Fails if the CPU cannot run it.
    pub fn scope<T>(self, work: impl FnOnce() -> T) -> Result<T> {
        if Self::available().all(|kernels| kernels != self) {
            refuse!("this processor cannot run the {self} kernels");
        }
        Ok(self.known_scope(work))
    }

    /// Like [`Kernels::scope`], for a set that is known to be available.
    pub(crate) fn known_scope<T>(self, work: impl FnOnce() -> T) -> T {
        scoped::with(&CHOSEN, Some(self), work)
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Portable => "portable",
            Self::Plain => "plain",
        })
    }
}

/// The backend whose kernels run an op.
#[derive(Clone, Copy)]
pub(crate) enum Engine {
    Cpu(Isa),
    Gpu(Gpu),
}

impl Engine {
    /// The backend for an op of `family` on these tensors; `None` if the op must use its plain definition.
    pub(crate) fn of(family: Family, tensors: &[&Tensor]) -> Result<Option<Self>> {
        match fast_path(tensors) {
            Some(isa) => Ok(Some(Self::Cpu(isa))),
            None => Ok(Gpu::of(family, tensors)?.map(Self::Gpu)),
        }
    }
}

/// `on!(engine, module::function(arguments))` calls that function in `cpu` or in `gpu::ops`, as `engine` says.
macro_rules! on {
    ($engine:expr, $module:ident :: $function:ident($($argument:expr),*)) => {
        match $engine {
            $crate::kernels::Engine::Cpu(isa) => $crate::cpu::$module::$function(isa, $($argument),*),
            $crate::kernels::Engine::Gpu(gpu) => {
                $crate::gpu::ops::$module::$function(gpu, $($argument),*)
            }
        }
    };
}
pub(crate) use on;

/// The CPU instruction set, if all `tensors` are non-empty `f32` on the CPU and `Kernels::Plain` is not selected.
pub(crate) fn fast_path(tensors: &[&Tensor]) -> Option<Isa> {
    let suits = |tensor: &&Tensor| {
        tensor.device().is_cpu() && tensor.dtype() == DType::F32 && tensor.elem_count() > 0
    };
    Isa::of(Kernels::current()).filter(|_| tensors.iter().all(suits))
}
