//! Loads each of NVIDIA's libraries when it is first called, and not when the program starts.
//!
//! Candle links to these libraries, so a program with its `cuda` feature would not start on a machine that lacks any of
//! them, even just the driver. This crate defines each function that Candle and Consort call as a jump to the real one.
//! If the real one is missing, the call returns the library's "not initialised" status, and `Library::load` says what
//! to install.
//!
//! Lazy loading works on x86-64 Linux. Elsewhere the libraries are linked as usual.
#![cfg(feature = "cuda")]

#[cfg(lazy)]
mod folders;
#[cfg(lazy)]
#[allow(unsafe_code)]
mod functions;
#[cfg(lazy)]
#[allow(unsafe_code)]
mod loading;
#[cfg(lazy)]
#[allow(unsafe_code)]
mod versions;

use std::{fmt, path::PathBuf, sync::OnceLock};

static PYTHON_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// For a program that runs inside Python: gives its `sys.path`, to be searched for NVIDIA's packages in place of the
/// active environment's. Only the first call has an effect.
pub fn set_python_path(folders: Vec<PathBuf>) {
    PYTHON_PATH.get_or_init(|| folders);
}

/// One of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Library {
    /// `libcuda`, which comes with the driver.
    Driver,
    /// `libcudart`.
    Runtime,
    /// NVRTC, which compiles kernels at run time.
    Nvrtc,
    /// cuBLAS, for matrix products.
    Cublas,
    /// cuRAND, for random numbers.
    Curand,
    /// cuDNN, for convolutions.
    Cudnn,
    /// cuFFT, for Fourier transforms.
    Cufft,
    /// NCCL, for moving tensors between GPUs.
    Nccl,
}

/// A library that has been loaded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The path of the library's file.
    pub path: PathBuf,
    /// The version, such as `[9, 10, 2]`. For the driver, this is the newest CUDA version that it supports.
    pub version: Vec<u32>,
}

impl Loaded {
    /// The version as text, such as `9.10.2`.
    pub fn version_text(&self) -> String {
        Vec::from_iter(self.version.iter().map(u32::to_string)).join(".")
    }
}

impl Library {
    /// The libraries that Consort calls, besides the driver.
    pub const USED: [Self; 6] =
        [Self::Nvrtc, Self::Cublas, Self::Curand, Self::Cudnn, Self::Cufft, Self::Nccl];

    /// Loads the library, or says why it cannot be loaded and how to install it. Returns `None` on platforms where the
    /// libraries are linked as usual.
    pub fn load(self) -> Result<Option<&'static Loaded>, String> {
        #[cfg(lazy)]
        return loading::open(self).map(|open| Some(&open.loaded));
        #[cfg(not(lazy))]
        return Ok(None);
    }

    /// Whether the library's file was found, even if it cannot be loaded.
    pub fn is_installed(self) -> bool {
        #[cfg(lazy)]
        return loading::is_installed(self);
        #[cfg(not(lazy))]
        return true;
    }
}

impl fmt::Display for Library {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Driver => "the NVIDIA driver",
            Self::Runtime => "the CUDA runtime",
            Self::Nvrtc => "NVRTC",
            Self::Cublas => "cuBLAS",
            Self::Curand => "cuRAND",
            Self::Cudnn => "cuDNN",
            Self::Cufft => "cuFFT",
            Self::Nccl => "NCCL",
        })
    }
}

/// How often this process has called a function such as `cuLaunchKernel`. `None` if its calls are not counted.
pub fn calls(_function: &str) -> Option<u64> {
    #[cfg(lazy)]
    return functions::ALL.iter().find(|it| it.name == _function).map(|it| it.calls());
    #[cfg(not(lazy))]
    return None;
}
