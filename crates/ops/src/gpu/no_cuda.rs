//! Stubs of the GPU functions, for builds without the `cuda` feature.

use candle_core::{Device, Tensor};

use super::{Description, GpuState, KernelTime, Library, Memory, Traffic, Unavailable};

/// The number of visible GPUs.
pub fn count() -> Result<usize, Unavailable> {
    Err(Unavailable::Feature)
}

/// Opens the GPU with this index. Every call returns the same device, and all threads share its one stream.
pub fn open(_number: usize) -> Result<Device, Unavailable> {
    Err(Unavailable::Feature)
}

/// The GPU's name, compute capability and driver version. `None` if the device is not a GPU.
pub fn describe(_device: &Device) -> Option<Description> {
    None
}

/// The UUID of the GPU with this index, without opening it. Call [`count`] first, which starts the driver.
pub fn uuid(_number: usize) -> Option<[u8; 16]> {
    None
}

/// Waits for the GPU, releases its unused memory and reports its usage. `None` if the device is not a GPU.
pub fn memory(_device: &Device) -> Option<Memory> {
    None
}

/// Loads the driver and every library that Consort calls, and reports on each. The list is empty on platforms where the
/// libraries are linked as usual.
pub fn libraries() -> Vec<Library> {
    Vec::new()
}

/// Fails unless NCCL is installed.
#[doc(hidden)]
pub fn require_nccl() -> Result<(), Unavailable> {
    Err(Unavailable::Feature)
}

/// Fails unless NVRTC is installed. Without NVRTC, ops can run only as their slow reference implementations.
#[doc(hidden)]
pub fn require_nvrtc() -> Result<(), Unavailable> {
    Err(Unavailable::Feature)
}

/// This process's kernel launches and GPU-to-host copies so far. `None` on platforms where they are not counted.
#[doc(hidden)]
pub fn traffic() -> Option<Traffic> {
    None
}

/// Runs `work`, and returns the GPU time of each kernel that it launches.
#[doc(hidden)]
pub fn time_kernels<T>(work: impl FnOnce() -> T) -> candle_core::Result<(T, Vec<KernelTime>)> {
    Ok((work(), Vec::new()))
}

/// Copies a tensor to `device` without stalling the GPU's computation. A large copy blocks until it is complete, so
/// copy batches on a loader thread.
pub fn upload(tensor: &Tensor, device: &Device) -> candle_core::Result<Tensor> {
    tensor.to_device(device)
}

/// Makes the tensors that this thread has computed on `device` safe to use from another thread.
pub fn hand_over(device: &Device) -> candle_core::Result<()> {
    device.synchronize()
}

pub(super) fn state_of(_device: &Device) -> Option<&'static GpuState> {
    None
}

pub(crate) fn wait_for_gpus() {}
