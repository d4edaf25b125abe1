//! The CUDA implementation of `Backend`, through cudarc.

mod blas;
mod devices;
mod dnn;
mod fft;
mod modules;
mod timing;
mod upload;

use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use candle_core::{
    CudaDevice, CudaStorage, DType, Device, Error, Result, Shape, Storage, Tensor,
    cuda::{
        CudaDType, CudaStorageSlice, WrapErr,
        cudarc::driver::{CudaSlice, CudaStream, DevicePtr, result},
    },
    op::BackpropOp,
};
use consort_cuda::Library;

pub use self::{
    devices::{
        count, describe, hand_over, libraries, memory, open, require_nccl, require_nvrtc, traffic,
        uuid,
    },
    modules::{Resources, compile_kernels},
    timing::time_kernels,
    upload::upload,
};
use super::{
    Family, GpuState,
    backend::{Address, Backend},
    check::Trust,
    descriptors::{Convolution, Fft, Gemm},
    launch::Arguments,
    sources::Source,
    tables::Constants,
};
use crate::refuse;

/// The first compute capability with TF32 and `bfloat16`.
const AMPERE: (i32, i32) = (8, 0);

/// The CUDA state of one Candle device. All of its work runs on that device's stream.
struct Cuda {
    device: Device,
    candle: CudaDevice,
    stream: Arc<CudaStream>,
    capability: (i32, i32),
    modules: Mutex<modules::Modules>,
    dnn: Mutex<dnn::Dnn>,
    fft: Mutex<fft::Plans>,
    staging: Mutex<Option<upload::Staging>>,
    small_copies: Mutex<upload::SmallCopies>,
}

static KNOWN: RwLock<Vec<(&'static Cuda, &'static GpuState)>> = RwLock::new(Vec::new());

fn known(device: &Device) -> Option<(&'static Cuda, &'static GpuState)> {
    let candle = device.as_cuda_device().ok()?;
    let find =
        |all: &[(&'static Cuda, _)]| all.iter().find(|it| it.0.candle.id() == candle.id()).copied();
    if let Some(found) = find(&KNOWN.read().ok()?) {
        return Some(found);
    }
    let (mut all, stream) = (KNOWN.write().ok()?, candle.cuda_stream());
    if find(&all).is_none() {
        let backend = &*Box::leak(Box::new(Cuda {
            device: device.clone(),
            candle: candle.clone(),
            capability: stream.context().compute_capability().ok()?,
            stream,
            modules: Mutex::default(),
            dnn: Mutex::default(),
            fft: Mutex::default(),
            staging: Mutex::default(),
            small_copies: Mutex::default(),
        }));
        let state = GpuState { backend, trust: Trust::default(), constants: Constants::default() };
        all.push((backend, Box::leak(Box::new(state))));
    }
    find(&all)
}

pub(super) fn state_of(device: &Device) -> Option<&'static GpuState> {
    known(device).map(|(_, state)| state)
}

/// Waits for every open GPU. Errors are ignored here: they stay with their stream, and the next op reports them.
pub(crate) fn wait_for_gpus() {
    for (cuda, _) in KNOWN.read().iter().flat_map(|all| all.iter()) {
        let _ = cuda.stream.synchronize();
    }
}

impl Cuda {
    /// Locks `state`, and makes this GPU current on the calling thread, since the libraries use the current GPU.
    fn with<'a, T>(&self, state: &'a Mutex<T>) -> Result<MutexGuard<'a, T>> {
        self.stream.context().bind_to_thread().w()?;
        Ok(state.lock().unwrap_or_else(|poisoned| poisoned.into_inner()))
    }

    /// The GPU, its driver, and the versions of NVRTC, cuBLAS and `others`.
    fn identity_with(&self, others: &[Library]) -> Result<String> {
        let Some(gpu) = describe(&self.device) else { refuse!("the GPU does not respond") };
        let mut identity = format!("{} {:?} {}", gpu.name, gpu.capability, gpu.versions);
        for library in [Library::Nvrtc, Library::Cublas].iter().chain(others) {
            let version = library.load().map_err(Error::Msg)?.map(|loaded| &loaded.version);
            identity += &format!(", {library} {version:?}");
        }
        Ok(identity)
    }

    fn tensor(&self, elements: CudaSlice<impl CudaDType>, shape: Shape) -> Tensor {
        let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(elements, self.candle.clone()));
        Tensor::from_storage(storage, shape, BackpropOp::none(), false)
    }
}

impl Backend for Cuda {
    fn device(&self) -> &Device {
        &self.device
    }

    fn identity(&self, family: Family) -> Result<String> {
        self.identity_with(match family {
            Family::Convolution | Family::ChannelsLast => &[Library::Cudnn],
            Family::Stft => &[Library::Cufft],
            _ => &[],
        })
    }

    fn has_tensor_cores(&self) -> bool {
        self.capability >= AMPERE
    }

    fn uninitialised(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        let len = shape.elem_count();
        // SAFETY: any bit pattern is a valid float, and only the GPU ever reads the memory.
        Ok(unsafe {
            match dtype {
                DType::BF16 => self.tensor(self.candle.alloc::<half::bf16>(len)?, shape),
                _ => self.tensor(self.candle.alloc::<f32>(len)?, shape),
            }
        })
    }

    fn address(&self, tensor: &Tensor) -> Result<Address> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { refuse!("the tensor is not on a GPU") };
        let start = match &storage.slice {
            CudaStorageSlice::F32(all) => all.device_ptr(&self.stream).0,
            CudaStorageSlice::BF16(all) => all.device_ptr(&self.stream).0,
            CudaStorageSlice::F64(all) => all.device_ptr(&self.stream).0,
            _ => refuse!("no GPU kernel takes {:?}", tensor.dtype()),
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as Address)
    }

    fn launch(
        &self,
        source: Source,
        kernel: &'static str,
        [blocks, threads]: [u32; 2],
        all: &Arguments,
    ) -> Result<()> {
        let function = self.with(&self.modules)?.function(self, source, kernel)?;
        let (grid, block, stream) = ((blocks, 1, 1), (threads, 1, 1), self.stream.cu_stream());
        let _timer = timing::start(&self.stream, || kernel.to_owned())?;
        // SAFETY: tests on fake NVIDIA libraries check each launch against its kernel's parameters. The addresses are
        // valid by `Backend`'s contract, and memory is freed in stream order.
        unsafe { result::launch_kernel(function, grid, block, 0, stream, &mut all.pointers()) }.w()
    }

    fn multiply(&self, gemm: &Gemm, addresses: [Address; 3]) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        let Gemm { m, n, k, batch, factors, .. } = gemm;
        let _timer = timing::start(&self.stream, || {
            format!("cuBLAS {factors:?}, {batch} of {n} x {k} x {m}")
        })?;
        // SAFETY: the addresses are valid by `Backend`'s contract.
        unsafe { blas::multiply(&self.candle.cublas_handle(), gemm, addresses) }
    }

    fn can_convolve(&self, convolution: &Convolution) -> Result<bool> {
        self.with(&self.dnn)?.can_convolve(&self.stream, convolution)
    }

    fn convolve(&self, convolution: &Convolution, addresses: [Address; 3]) -> Result<()> {
        let mut dnn = self.with(&self.dnn)?;
        let Convolution { pass, factors, dims: [input, filter, _], .. } = convolution;
        let _timer = timing::start(&self.stream, || {
            format!("cuDNN {factors:?} {pass:?}, {input:?} by {filter:?}")
        })?;
        // SAFETY: the addresses are valid by `Backend`'s contract.
        unsafe { dnn.convolve(&self.stream, convolution, addresses) }
    }

    fn transform(&self, fft: &Fft, addresses: [Address; 2]) -> Result<()> {
        let mut plans = self.with(&self.fft)?;
        let _timer =
            timing::start(&self.stream, || format!("cuFFT, {} of {}", fft.batch, fft.len))?;
        // SAFETY: the addresses are valid by `Backend`'s contract.
        unsafe { plans.transform(&self.stream, fft, addresses) }
    }
}
