//! Loads each of NVIDIA's libraries when it is first called, and not when the program starts.
//!
//! Candle links to them, so a program with its `cuda` feature would not start on a machine that
//! lacks one, if only the driver. This crate defines the functions that Candle and Consort call,
//! each as a jump to the real one. Where that is missing it returns its library's code for "not
//! initialised", and `Library::load` says what to install.
//!
//! That is for Linux on x86-64. Elsewhere the libraries are linked as usual.
#![cfg(feature = "cuda")]

#[cfg(lazy)]
#[allow(unsafe_code)]
mod functions;
#[cfg(lazy)]
#[allow(unsafe_code)]
mod loading;

/// One of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Library {
    /// `libcuda`, which comes with the driver.
    Driver,
    /// `libcudart`.
    Runtime,
    /// The compiler of kernels.
    Nvrtc,
    /// Matrix products.
    Cublas,
    /// Random numbers.
    Curand,
    /// Convolutions.
    Cudnn,
    /// Fourier transforms.
    Cufft,
    /// Sums over several cards.
    Nccl,
}

impl Library {
    /// Loads it now, or says why it cannot be.
    pub fn load(self) -> Result<(), String> {
        #[cfg(lazy)]
        loading::open(self)?;
        Ok(())
    }
}

/// How often this process has called a function, such as `cuLaunchKernel`, if that is counted.
pub fn calls(_function: &str) -> Option<u64> {
    #[cfg(lazy)]
    return functions::ALL.iter().find(|it| it.name == _function).map(|it| it.calls());
    #[cfg(not(lazy))]
    return None;
}
