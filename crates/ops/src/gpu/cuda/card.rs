//! Finding and opening cards, and what they tell about themselves.

use std::{collections::BTreeMap, ffi::c_int, ptr, sync::Mutex};

use candle_core::{
    Device,
    cuda::{
        WrapErr,
        cudarc::{
            cublas, cudnn, cufft,
            driver::{
                CudaContext, CudaStream, DriverError,
                result::{device, mem_pool},
                sys::{self, CUmemPool_attribute as Attribute, CUresult},
            },
            nvrtc,
        },
    },
};
use consort_cuda::Library;

use super::known;
use crate::gpu::{Description, Memory, Traffic, Unavailable};

/// How many cards the driver shows.
pub fn count() -> Result<usize, Unavailable> {
    Library::Driver.load().map_err(Unavailable::Driver)?;
    match CudaContext::device_count() {
        Ok(count) => Ok(count as usize),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(DriverError(code)) => Err(Unavailable::Driver(format!("{code:?}"))),
    }
}

/// The card of this number. Every call gives the same device, whose one stream all threads share.
pub fn open(number: usize) -> Result<Device, Unavailable> {
    static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if let Some(device) = open.get(&number) {
        return Ok(device.clone());
    }
    let count = count()?;
    if number >= count {
        return Err(Unavailable::Card { wanted: number, count });
    }
    // Candle needs these to open a device at all.
    Library::Cublas.load().and_then(|()| Library::Curand.load()).map_err(Unavailable::Unusable)?;
    let device = start(number).map_err(|error| Unavailable::Unusable(error.to_string()))?;
    Ok(open.entry(number).or_insert(device).clone())
}

fn start(number: usize) -> candle_core::Result<Device> {
    let device = Device::new_cuda_with_stream(number)?;
    let candle = device.as_cuda_device()?;
    // SAFETY: tensors are used on this stream alone. Uploads and NCCL, which have their own, hand
    // theirs over only when they are complete. Events for each tensor would double an op's cost.
    unsafe { candle.disable_event_tracking() };
    // By default the pool gives its memory back at every wait, and then maps it again.
    if let Some(pool) = pool(&candle.cuda_stream()) {
        set(pool, Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX).w()?;
    }
    // Candle's kernels were compiled for one architecture and toolkit, which may not suit.
    let probe = candle_core::Tensor::new(&[1f32], &device)?.affine(2.0, 0.0);
    probe.map(|_| device).or_else(|error| {
        crate::refuse!(
            "Candle's kernels do not run on it ({error}); build with CUDA_COMPUTE_CAP set to this \
             card's, and with a toolkit that is no newer than the driver"
        )
    })
}

/// `None` for a device that is no card.
pub fn describe(device: &Device) -> Option<Description> {
    let (cuda, _) = known(device)?;
    let number = |ask: &dyn Fn(&mut c_int) -> bool| {
        let mut version = 0;
        if ask(&mut version) { version.to_string() } else { "missing".to_owned() }
    };
    // SAFETY: each writes one number where it is told to, or returns one.
    let versions = unsafe {
        let blas = *cuda.candle.cublas_handle().handle();
        [
            ("CUDA", number(&|it| sys::cuDriverGetVersion(it).result().is_ok())),
            (
                "NVRTC",
                number(&|it| {
                    let mut minor = 0;
                    let is_known = nvrtc::sys::nvrtcVersion(it, &mut minor).result().is_ok();
                    *it = 1000 * *it + 10 * minor;
                    is_known
                }),
            ),
            ("cuBLAS", number(&|it| cublas::sys::cublasGetVersion_v2(blas, it).result().is_ok())),
            (
                "cuDNN",
                number(&|it| {
                    *it = cudnn::sys::cudnnGetVersion() as c_int;
                    Library::Cudnn.load().is_ok()
                }),
            ),
            ("cuFFT", number(&|it| cufft::sys::cufftGetVersion(it).result().is_ok())),
        ]
    };
    let release = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    let release = release.split_whitespace().find(|word| word.contains('.'));
    let versions = versions.map(|(library, version)| format!("{library} {version}")).join(", ");
    Some(Description {
        name: cuda.stream.context().name().ok()?,
        capability: cuda.capability,
        versions: format!("driver {}, {versions}", release.unwrap_or("unknown")),
    })
}

/// Waits for the card, and gives its unused memory back. `None` for a device that is no card.
pub fn memory(device: &Device) -> Option<Memory> {
    let stream = &known(device)?.0.stream;
    stream.synchronize().ok()?;
    let pool = pool(stream)?;
    // SAFETY: the pool is the card's own.
    unsafe { mem_pool::trim_to(pool, 0) }.ok()?;
    let (free, _) = stream.context().mem_get_info().ok()?;
    let get = |attribute| {
        let mut bytes = 0u64;
        // SAFETY: the pool is the card's own, and these attributes have 64 bits.
        unsafe { mem_pool::get_attribute(pool, attribute, ptr::from_mut(&mut bytes).cast()) }
            .ok()?;
        Some(bytes as usize)
    };
    let used = get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
    let peak = get(Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?.max(used);
    set(pool, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0).ok()?;
    Some(Memory { used, peak, room: free + get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)? })
}

/// `None` where it is not counted.
#[doc(hidden)]
pub fn traffic() -> Option<Traffic> {
    let [launches, downloads] = ["cuLaunchKernel", "cuMemcpyDtoHAsync_v2"].map(consort_cuda::calls);
    Some(Traffic { launches: launches?, downloads: downloads? })
}

/// Makes what this thread has computed on `device` safe for another thread to compute with.
pub fn hand_over(device: &Device) -> candle_core::Result<()> {
    // Candle's own `Device::new_cuda` gives each thread a stream of its own.
    let is_shared = |cuda: &super::Cuda| {
        cuda.stream.cu_stream() != cuda.stream.context().per_thread_stream().cu_stream()
    };
    if known(device).is_some_and(|(cuda, _)| is_shared(cuda)) {
        Ok(())
    } else {
        device.synchronize()
    }
}

/// `None` on a card that has none.
fn pool(stream: &CudaStream) -> Option<sys::CUmemoryPool> {
    // SAFETY: the context holds a valid device.
    unsafe { device::get_default_mem_pool(stream.context().cu_device()) }.ok()
}

fn set(pool: sys::CUmemoryPool, attribute: Attribute, mut value: u64) -> Result<(), DriverError> {
    // SAFETY: the pool is a card's own, and the attributes that are set have 64 bits.
    unsafe { mem_pool::set_attribute(pool, attribute, ptr::from_mut(&mut value).cast()) }
}
