//! Finds and opens GPUs, and queries their properties and memory.

use std::{collections::BTreeMap, mem::MaybeUninit, ptr, sync::Mutex};

use candle_core::{
    Device, Tensor,
    cuda::{
        WrapErr,
        cudarc::driver::{
            CudaContext, CudaStream, DriverError,
            result::{device, mem_pool},
            sys::{self, CUmemPool_attribute as Attribute, CUresult},
        },
    },
};
use consort_cuda::Library;

use super::known;
use crate::{
    gpu::{self, Description, Memory, Traffic, Unavailable},
    refuse,
};

/// Turing's compute capability.
const OLDEST_GPU: (i32, i32) = (7, 5);
const OLDEST_CUDA: u32 = 12;

/// The number of visible GPUs.
pub fn count() -> Result<usize, Unavailable> {
    let driver =
        Library::Driver.load().map_err(|problem| match Library::Driver.is_installed() {
            true => Unavailable::Unusable(problem),
            false => Unavailable::Driver(problem),
        })?;
    let count = match CudaContext::device_count() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return Ok(0),
        outcome => outcome.map_err(|DriverError(code)| {
            Unavailable::Unusable(format!(
                "the NVIDIA driver does not start ({code:?}); `nvidia-smi` must run, and a driver \
                 that was just updated needs a reboot"
            ))
        })?,
    };
    if let Some(old) = driver.filter(|driver| driver.version[0] < OLDEST_CUDA) {
        return Err(Unavailable::Unusable(format!(
            "the NVIDIA driver supports only CUDA {}; install release 525 or later, for CUDA 12",
            old.version_text()
        )));
    }
    Ok(count as usize)
}

/// Opens the GPU with this index. Every call returns the same device, and all threads share its one stream.
pub fn open(number: usize) -> Result<Device, Unavailable> {
    static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if let Some(device) = open.get(&number) {
        return Ok(device.clone());
    }
    let count = count()?;
    if number >= count {
        return Err(Unavailable::NoSuchGpu { wanted: number, count });
    }
    // Candle cannot open a device without cuBLAS and cuRAND.
    Library::Cublas.load().and_then(|_| Library::Curand.load()).map_err(Unavailable::Unusable)?;
    let device = start(number).map_err(|error| {
        Unavailable::Unusable(format!("GPU {number} cannot be started: {error}"))
    })?;
    Ok(open.entry(number).or_insert(device).clone())
}

fn start(number: usize) -> candle_core::Result<Device> {
    let context = CudaContext::new(number).w()?;
    let (major, minor) = context.compute_capability().w()?;
    if (major, minor) < OLDEST_GPU {
        refuse!(
            "it has compute capability {major}.{minor}, and Consort needs 7.5 (Turing) or later"
        );
    }
    let device = Device::new_cuda_with_stream(number)?;
    let candle = device.as_cuda_device()?;
    // SAFETY: tensors are used on this stream alone. Uploads and NCCL have their own streams, and synchronise with this
    // one themselves. Tracking events for each tensor would double an op's cost.
    unsafe { candle.disable_event_tracking() };
    // Keep freed memory in the pool. By default it is released at every synchronisation, and must be mapped again.
    if let Some(pool) = pool(&candle.cuda_stream()) {
        set(pool, Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX).w()?;
    }
    // Try one of Candle's kernels: this GPU or driver may not support the architecture or toolkit they were built with.
    match Tensor::new(&[1f32], &device)?.affine(2.0, 0.0) {
        Ok(_) => Ok(device),
        Err(error) => refuse!(
            "Candle's kernels do not run on this GPU ({error}); build with CUDA_COMPUTE_CAP no higher \
             than {major}{minor}, and with a toolkit that is no newer than the driver"
        ),
    }
}

/// Fails unless NCCL is installed.
#[doc(hidden)]
pub fn require_nccl() -> Result<(), Unavailable> {
    Library::Nccl.load().map(drop).map_err(Unavailable::Unusable)
}

/// Fails unless NVRTC is installed. Without NVRTC, ops can run only as their slow reference implementations.
#[doc(hidden)]
pub fn require_nvrtc() -> Result<(), Unavailable> {
    Library::Nvrtc.load().map(drop).map_err(Unavailable::Unusable)
}

/// The GPU's name, compute capability and driver version. `None` if the device is not a GPU.
pub fn describe(device: &Device) -> Option<Description> {
    let (cuda, _) = known(device)?;
    let (context, mut version) = (cuda.stream.context(), 0);
    // SAFETY: the call writes only its one result.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().ok()?;
    let release = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    let release = release.split_whitespace().find(|word| word.contains('.'));
    let release = release.map(|release| format!(" {release}")).unwrap_or_default();
    Some(Description {
        name: context.name().ok()?,
        capability: cuda.capability,
        versions: format!("driver{release} for CUDA {}.{}", version / 1000, version % 1000 / 10),
        uuid: uuid(context.ordinal())?,
    })
}

/// The UUID of the GPU with this index, without opening it. Call [`count`] first, which starts the driver.
pub fn uuid(number: usize) -> Option<[u8; 16]> {
    let (device, mut uuid) = (device::get(number as i32).ok()?, MaybeUninit::uninit());
    // SAFETY: the device is valid, and the call writes the UUID if it succeeds.
    unsafe {
        sys::cuDeviceGetUuid_v2(uuid.as_mut_ptr(), device).result().ok()?;
        Some(uuid.assume_init().bytes.map(|byte| byte as u8))
    }
}

/// Loads the driver and every library that Consort calls, and reports on each. The list is empty on platforms where the
/// libraries are linked as usual.
pub fn libraries() -> Vec<gpu::Library> {
    let describe = |library: Library| {
        let found = library.load().transpose()?.map(|it| (it.path.clone(), it.version_text()));
        let name = if library == Library::Driver { "driver".into() } else { library.to_string() };
        Some(gpu::Library { name, found })
    };
    [Library::Driver].into_iter().chain(Library::USED).filter_map(describe).collect()
}

/// Waits for the GPU, releases its unused memory and reports its usage. `None` if the device is not a GPU.
pub fn memory(device: &Device) -> Option<Memory> {
    let stream = &known(device)?.0.stream;
    stream.synchronize().ok()?;
    let pool = pool(stream)?;
    // SAFETY: the pool is the GPU's own.
    unsafe { mem_pool::trim_to(pool, 0) }.ok()?;
    let (free, _) = stream.context().mem_get_info().ok()?;
    let get = |attribute| {
        let mut bytes = 0u64;
        // SAFETY: the pool is the GPU's own, and these attributes have 64 bits.
        unsafe { mem_pool::get_attribute(pool, attribute, ptr::from_mut(&mut bytes).cast()) }
            .ok()?;
        Some(bytes as usize)
    };
    let used = get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
    let peak = get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?.max(used);
    set(pool, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0).ok()?;
    Some(Memory { used, peak, room: free + get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)? })
}

/// This process's kernel launches and GPU-to-host copies so far. `None` on platforms where they are not counted.
#[doc(hidden)]
pub fn traffic() -> Option<Traffic> {
    let [launches, downloads] = ["cuLaunchKernel", "cuMemcpyDtoHAsync_v2"].map(consort_cuda::calls);
    Some(Traffic { launches: launches?, downloads: downloads? })
}

/// Makes the tensors that this thread has computed on `device` safe to use from another thread.
pub fn hand_over(device: &Device) -> candle_core::Result<()> {
    // A stream that all threads share needs no wait, but Candle's `Device::new_cuda` gives each thread its own stream.
    let is_shared = |cuda: &super::Cuda| {
        cuda.stream.cu_stream() != cuda.stream.context().per_thread_stream().cu_stream()
    };
    if known(device).is_some_and(|(cuda, _)| is_shared(cuda)) {
        Ok(())
    } else {
        device.synchronize()
    }
}

/// The GPU's default memory pool, if it has one.
fn pool(stream: &CudaStream) -> Option<sys::CUmemoryPool> {
    // SAFETY: the context holds a valid device.
    unsafe { device::get_default_mem_pool(stream.context().cu_device()) }.ok()
}

fn set(pool: sys::CUmemoryPool, attribute: Attribute, mut value: u64) -> Result<(), DriverError> {
    // SAFETY: the pool is a GPU's own, and the attributes that are set have 64 bits.
    unsafe { mem_pool::set_attribute(pool, attribute, ptr::from_mut(&mut value).cast()) }
}
