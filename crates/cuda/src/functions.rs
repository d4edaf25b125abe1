//! Trampolines for NVIDIA's functions: each jumps to its [`Function`]'s target with the argument registers intact.
//!
//! A function that is not listed in `functions!` below is linked as usual, and `.ci/cuda` fails if Consort calls one.

use std::{
    arch::naked_asm,
    ffi::c_void,
    sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed},
};

use crate::{Library, loading};

/// One lazily bound function. The assembly hard-codes the offsets of `target` and `calls`.
#[repr(C)]
pub(crate) struct Function {
    target: AtomicPtr<c_void>,
    calls: AtomicU64,
    library: Library,
    pub(crate) name: &'static str,
}

impl Function {
    pub(crate) fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }
}

/// The initial target of every trampoline: binds the [`Function`] in `r11` (not an argument register) and jumps to it.
#[unsafe(naked)]
extern "C" fn first_call() {
    naked_asm!(
        // Save the argument registers: six integers and eight floats. The stack stays aligned for a call.
        "push rdi; push rsi; push rdx; push rcx; push r8; push r9",
        "sub rsp, 72",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movq [rsp + 8 * \\n], xmm\\n",
        ".endr",
        "mov rdi, r11",
        "call {resolve}",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movq xmm\\n, [rsp + 8 * \\n]",
        ".endr",
        "add rsp, 72",
        "pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
        "jmp rax",
        resolve = sym resolve,
    )
}

extern "C" fn resolve(function: &Function) -> *mut c_void {
    extern "C" fn failure<const CODE: usize>() -> usize {
        CODE
    }
    // If the function is missing, return the library's "not initialised" status, or its nearest equivalent.
    let missing = match function.library {
        Library::Driver | Library::Runtime => failure::<3>,
        Library::Nvrtc => failure::<11>,
        Library::Cublas | Library::Nccl => failure::<1>,
        Library::Curand => failure::<101>,
        Library::Cudnn => failure::<1001>,
        Library::Cufft => failure::<7>,
    };
    let target =
        loading::address(function.library, function.name).unwrap_or(missing as *mut c_void);
    function.target.store(target, Relaxed);
    target
}

macro_rules! functions {
    ($($library:ident: $($name:ident)*;)*) => {
        $($(
            #[allow(non_snake_case)]
            mod $name {
                use super::*;

                pub(super) static FUNCTION: Function = Function {
                    target: AtomicPtr::new(first_call as *mut c_void),
                    calls: AtomicU64::new(0),
                    library: Library::$library,
                    name: stringify!($name),
                };

                #[unsafe(naked)]
                #[unsafe(no_mangle)]
                extern "C" fn $name() {
                    naked_asm!(
                        "mov r11, [rip + {function}@GOTPCREL]",
                        "lock inc qword ptr [r11 + 8]",
                        "jmp [r11]",
                        function = sym FUNCTION,
                    )
                }
            }
        )*)*
        pub(crate) static ALL: &[&Function] = &[$($(&$name::FUNCTION,)*)*];
    };
}

functions! {
    Driver:
        cuCtxDestroy_v2 cuCtxGetCurrent cuCtxSetCurrent cuCtxSynchronize cuDeviceGet
        cuDeviceGetAttribute cuDeviceGetCount cuDeviceGetDefaultMemPool cuDeviceGetName
        cuDeviceGetUuid_v2
        cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxRetain cuDriverGetVersion cuEventCreate
        cuEventDestroy_v2 cuEventElapsedTime cuEventElapsedTime_v2 cuEventQuery cuEventRecord
        cuEventSynchronize cuGetErrorString cuInit
        cuLaunchKernel cuMemAllocAsync cuMemAlloc_v2 cuMemFreeAsync cuMemFreeHost cuMemFree_v2
        cuMemGetInfo_v2 cuMemHostAlloc cuMemPoolGetAttribute cuMemPoolSetAttribute cuMemPoolTrimTo
        cuMemcpyDtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuMemcpyHtoDAsync_v2 cuMemcpyPeerAsync
        cuMemsetD8Async cuModuleGetFunction cuModuleLoad cuModuleLoadData cuModuleUnload
        cuStreamCreate cuStreamDestroy_v2 cuStreamIsCapturing cuStreamSynchronize cuStreamWaitEvent;
    // Candle's quantised kernels register themselves with the CUDA runtime at program start.
    Runtime:
        __cudaGetKernel __cudaLaunchKernel_ptsz __cudaPopCallConfiguration
        __cudaPushCallConfiguration __cudaRegisterFatBinary __cudaRegisterFatBinaryEnd
        __cudaRegisterFunction __cudaRegisterVar __cudaUnregisterFatBinary cudaFuncSetAttribute
        cudaGetDevice cudaLaunchKernel_ptsz;
    Nvrtc:
        nvrtcCompileProgram nvrtcCreateProgram nvrtcDestroyProgram nvrtcGetCUBIN nvrtcGetCUBINSize
        nvrtcGetProgramLog nvrtcGetProgramLogSize;
    Cublas:
        cublasCreate_v2 cublasDestroy_v2 cublasDgemmStridedBatched cublasGemmEx
        cublasGemmStridedBatchedEx cublasSetStream_v2;
    Curand:
        curandCreateGenerator curandDestroyGenerator curandGenerateNormal curandGenerateNormalDouble
        curandGenerateUniform curandGenerateUniformDouble curandSetPseudoRandomGeneratorSeed
        curandSetStream;
    Cudnn:
        cudnnConvolutionBackwardData cudnnConvolutionBackwardFilter cudnnConvolutionForward
        cudnnCreate cudnnCreateConvolutionDescriptor cudnnCreateFilterDescriptor
        cudnnCreateTensorDescriptor cudnnDestroyConvolutionDescriptor cudnnDestroyFilterDescriptor
        cudnnDestroyTensorDescriptor cudnnGetConvolutionBackwardDataAlgorithm_v7
        cudnnGetConvolutionBackwardDataWorkspaceSize cudnnGetConvolutionBackwardFilterAlgorithm_v7
        cudnnGetConvolutionBackwardFilterWorkspaceSize cudnnGetConvolutionForwardAlgorithm_v7
        cudnnGetConvolutionForwardWorkspaceSize cudnnSetConvolution2dDescriptor
        cudnnSetConvolutionGroupCount cudnnSetConvolutionMathType cudnnSetFilter4dDescriptor
        cudnnSetStream cudnnSetTensor4dDescriptorEx;
    Cufft:
        cufftCreate cufftDestroy cufftExecC2R cufftExecR2C cufftMakePlanMany cufftSetAutoAllocation
        cufftSetStream cufftSetWorkArea;
    Nccl:
        ncclCommAbort ncclCommDestroy ncclCommFinalize ncclCommGetAsyncError ncclCommInitRankConfig
        ncclGetErrorString ncclGetLastError ncclGetUniqueId ncclGroupEnd ncclGroupStart ncclRecv ncclSend;
}
