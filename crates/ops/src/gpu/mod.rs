//! NVIDIA GPUs: opening one, getting data onto it, and checking its kernels.
//!
//! With the `cuda` feature, ops on `f32` GPU tensors use Consort's kernels and NVIDIA's libraries. On first use, each
//! kernel [`Family`] is self-checked: compared with the ops' plain definitions (reference implementations in Candle
//! ops), which run instead if the results differ.
// Without the `cuda` feature, most of this module is still compiled and linted, but nothing calls it.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

mod backend;
mod cache;
mod check;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
mod descriptors;
mod launch;
pub(crate) mod ops;
mod sources;
mod tables;

use std::path::PathBuf;

use candle_core::{DType, Device, Result, Shape, Tensor};

pub(crate) use self::cuda::wait_for_gpus;
#[cfg(feature = "cuda")]
pub use self::cuda::{Resources, compile_kernels};
use self::{backend::Backend, check::Trust, tables::Constants};
pub use self::{
    check::{Family, Verdict, check_kernels, unchecked},
    cuda::{
        count, describe, hand_over, libraries, memory, open, require_nccl, require_nvrtc,
        time_kernels, traffic, upload, uuid,
    },
    tables::constant,
};
use crate::{Kernels, Precision, refuse};

/// Why a GPU cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// The program was built without the `cuda` feature.
    #[error(
        "this program was built without CUDA; install the wheel of `cargo xtask package`, or build with `--features cuda`"
    )]
    Feature,
    /// No driver is installed.
    #[error("there is no NVIDIA driver ({0})")]
    Driver(String),
    /// No visible GPU has the requested index.
    #[error("there is no GPU {wanted}: the driver shows {count}; see CUDA_VISIBLE_DEVICES")]
    NoSuchGpu {
        /// The requested index, counted from 0.
        wanted: usize,
        /// The number of visible GPUs.
        count: usize,
    },
    /// The driver or a library is incomplete, is too old, or does not start.
    #[error("{0}")]
    Unusable(String),
}

/// A GPU's name, capability and driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The model name, such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// The compute capability, such as `(9, 0)`.
    pub capability: (i32, i32),
    /// The driver's release and CUDA version. [`libraries`] has the libraries' versions.
    pub versions: String,
    /// The GPU's UUID: the same in every process, whatever index `CUDA_VISIBLE_DEVICES` gives the GPU.
    pub uuid: [u8; 16],
}

/// The result of searching for one of NVIDIA's libraries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Library {
    /// The library's name, such as `cuDNN`.
    pub name: String,
    /// The library's path and version, or else what is wrong and how to install it.
    pub found: std::result::Result<(PathBuf, String), String>,
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Memory {
    /// Bytes used by this process's tensors.
    pub used: usize,
    /// Peak bytes used by tensors since the previous call of [`memory`].
    pub peak: usize,
    /// Total bytes available to tensors, after what other processes and the libraries use.
    pub room: usize,
}

/// Counts of a process's GPU calls so far.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Traffic {
    /// Kernel launches by Consort and Candle, not counting those inside NVIDIA's libraries.
    pub launches: u64,
    /// GPU-to-host copies, each of which waits for the GPU.
    pub downloads: u64,
}

/// The total time of one kernel, or of one library's calls on one shape.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct KernelTime {
    /// The kernel, or the library and the shape.
    pub name: String,
    /// The number of launches.
    pub launches: usize,
    /// The total GPU time of the launches, in seconds.
    pub secs: f64,
}

/// Whether an error, or any of its causes, is a GPU out-of-memory error.
pub fn is_out_of_memory(error: &(dyn std::error::Error + 'static)) -> bool {
    // Candle and the libraries each wrap their codes in types of their own.
    const CODES: [&str; 4] =
        ["CUDA_ERROR_OUT_OF_MEMORY", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "out of memory"];
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    causes.any(|cause| CODES.iter().any(|code| cause.to_string().contains(code)))
}

/// The state of one GPU: its backend, self-check results and cached constants. Lives as long as the process.
struct GpuState {
    backend: &'static dyn Backend,
    trust: Trust,
    constants: Constants,
}

impl GpuState {
    fn of(device: &Device) -> Option<&'static Self> {
        cuda::state_of(device).filter(|_| Kernels::current() != Kernels::Plain)
    }
}

/// Whether a device has the instructions for products in TF32 and `bfloat16`.
pub(crate) fn has_tensor_cores(device: &Device) -> bool {
    GpuState::of(device).is_some_and(|state| state.backend.has_tensor_cores())
}

/// Converts `tensor` to `f32` or `bfloat16`. On a GPU this uses Consort's kernel, since Candle's kernels have no
/// `bfloat16` if they were built for Turing, even when they run on a later GPU.
pub(crate) fn converted(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let is_float = matches!(tensor.dtype(), DType::F32 | DType::BF16) && tensor.elem_count() > 0;
    match cuda::state_of(tensor.device()).filter(|_| is_float && tensor.dtype() != dtype) {
        Some(&GpuState { backend, .. }) => ops::linear::converted(
            Gpu { backend, precision: Precision::F32, scratch_len: 0 },
            tensor,
            dtype,
        ),
        None => tensor.to_dtype(dtype),
    }
}

/// The handle through which an op launches its GPU kernels.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    backend: &'static dyn Backend,
    precision: Precision,
    /// Scratch-memory budget, in elements, for intermediates that can be computed in batches (attention scores).
    scratch_len: usize,
}

impl Gpu {
    /// `None` if an op of `family` does not use GPU kernels on these tensors. Fails if the kernels cannot run for a
    /// reason that the user can fix.
    pub(crate) fn of(family: Family, tensors: &[&Tensor]) -> Result<Option<Self>> {
        let Some(state) = tensors.first().and_then(|first| GpuState::of(first.device())) else {
            return Ok(None);
        };
        let is_half = |tensor: &&&Tensor| matches!(tensor.dtype(), DType::BF16 | DType::F16);
        if let Some(tensor) = tensors.iter().skip(family.bf16_inputs()).find(is_half) {
            let dtype = tensor.dtype();
            refuse!(
                "the GPU's {family} kernels take f32, and not {dtype:?}; call `Traced::to_f32` first"
            );
        }
        let Some(precision) =
            family.precision_under(Precision::current(), state.backend.has_tensor_cores())
        else {
            return Ok(None);
        };
        let is_supported = |tensor: &&Tensor| {
            tensor.device().same_device(state.backend.device())
                && (tensor.dtype() == DType::F32
                    || tensor.dtype() == DType::BF16 && precision == Precision::Bf16)
                && tensor.elem_count() > 0
        };
        // The self-check gets a small budget, so that its small cases are split into batches as real tensors are.
        let scratch_len = if check::is_testing() { 1 << 12 } else { 1 << 26 };
        let uses_kernels = tensors.iter().all(is_supported) && state.trusts(family, precision)?;
        Ok(uses_kernels.then_some(Self { backend: state.backend, precision, scratch_len }))
    }

    /// An uninitialised `f32` tensor for a kernel to fill.
    fn output(self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.output_of(shape, DType::F32)
    }

    fn output_of(self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.backend.uninitialised(shape.into(), dtype)
    }

    /// The dtype of a result: `bfloat16` if `allows_bf16` is set and the precision is bf16, and `f32` otherwise.
    fn dtype(self, allows_bf16: bool) -> DType {
        if allows_bf16 && self.precision == Precision::Bf16 { DType::BF16 } else { DType::F32 }
    }
}
