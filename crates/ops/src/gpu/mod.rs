//! NVIDIA GPUs: opening one, getting data onto it, and checking its kernels.
//!
//! With the `cuda` feature, ops on `f32` tensors of a card take Consort's kernels and NVIDIA's
//! libraries. Each [`Family`] of them is compared with its plain definitions the first time that it
//! is used on a card, and gives way to them if it differs.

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
#[allow(unsafe_code)]
mod simulator;
mod sources;

use candle_core::{DType, Device, Result, Shape, Tensor};

#[cfg(feature = "cuda")]
pub use self::cuda::compile_kernels;
pub(crate) use self::cuda::wait_for_cards;
use self::{backend::Backend, check::Trust};
pub use self::{
    check::{Family, Verdict, check_kernels},
    cuda::{count, describe, hand_over, memory, open, traffic, upload},
};
use crate::{Kernels, Precision};

/// Why a card cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// The program was built without the `cuda` feature.
    #[error("this program was built without CUDA; build it with `--features cuda`")]
    Feature,
    /// The driver is not installed, or does not start.
    #[error("there is no working NVIDIA driver ({0}); `nvidia-smi` must run")]
    Driver(String),
    /// The driver shows no card of that number.
    #[error("there is no card {wanted}: the driver shows {count}; see CUDA_VISIBLE_DEVICES")]
    Card {
        /// The number that was asked for, from 0.
        wanted: usize,
        /// How many there are.
        count: usize,
    },
    /// The card is there, but a library is missing or it cannot be started.
    #[error("the card cannot be used: {0}")]
    Unusable(String),
}

/// What a card is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// Its compute capability, such as 9 and 0.
    pub capability: (i32, i32),
    /// Those of the driver and of each library.
    pub versions: String,
}

/// A card's memory, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Memory {
    /// What this process's tensors take.
    pub used: usize,
    /// The most that they have taken since the last time that this was asked.
    pub peak: usize,
    /// The most that they could take, beside other processes and the libraries.
    pub room: usize,
}

/// What a process has asked of its cards so far.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Traffic {
    /// The kernels that Consort and Candle have started, without the libraries' own.
    pub launches: u64,
    /// The copies to the host, each of which waits for the card.
    pub downloads: u64,
}

/// Whether an error, or one that caused it, is that of a card that has no memory left.
pub fn is_out_of_memory(error: &(dyn std::error::Error + 'static)) -> bool {
    // Candle and the libraries each wrap their codes in types of their own.
    const CODES: [&str; 4] =
        ["CUDA_ERROR_OUT_OF_MEMORY", "_ALLOC_FAILED", "_ALLOCATION_FAILED", "out of memory"];
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    causes.any(|cause| CODES.iter().any(|code| cause.to_string().contains(code)))
}

/// A card or its simulator, and which kernels have passed on it. It lasts as long as the process.
struct Card {
    backend: &'static dyn Backend,
    trust: Trust,
}

impl Card {
    fn of(device: &Device) -> Option<&'static Self> {
        match Kernels::current() {
            Kernels::Plain => None,
            Kernels::SimulatedGpu if device.is_cpu() => Some(simulator::card()),
            _ => cuda::card_of(device),
        }
    }
}

/// Whether a device has the instructions for products in TF32 and `bfloat16`.
pub(crate) fn has_tensor_cores(device: &Device) -> bool {
    Card::of(device).is_some_and(|card| card.backend.has_tensor_cores())
}

/// What an op runs its GPU kernels through.
#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    backend: &'static dyn Backend,
    precision: Precision,
}

impl Gpu {
    /// `None` if an op of `family` on these tensors does not take GPU kernels.
    pub(crate) fn of(family: Family, tensors: &[&Tensor]) -> Option<Self> {
        let device = tensors.first()?.device();
        let card = Card::of(device)?;
        let suits = |tensor: &&Tensor| {
            tensor.device().same_device(device)
                && tensor.dtype() == DType::F32
                && tensor.elem_count() > 0
        };
        let is_rounded = family.has_products() && card.backend.has_tensor_cores();
        let precision = if is_rounded { Precision::current() } else { Precision::F32 };
        (tensors.iter().all(suits) && card.trusts(family, precision))
            .then_some(Self { backend: card.backend, precision })
    }

    /// An `f32` tensor that a kernel is about to fill.
    fn output(self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.backend.uninitialised(shape.into())
    }

    fn indices(self, indices: impl IntoIterator<Item = u32>) -> Result<Tensor> {
        Tensor::from_iter(indices, self.backend.device())
    }
}
