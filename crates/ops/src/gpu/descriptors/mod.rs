//! What cuBLAS, cuDNN and cuFFT are told, worked out by pure functions that need none of them.

mod convolution;
mod fft;
mod gemm;

#[cfg(feature = "cuda")]
pub(super) use self::convolution::{Algorithm, Math};
pub(super) use self::{
    convolution::{Convolution, Pass},
    fft::{Direction, Fft},
    gemm::{Factors, Gemm, Matrix},
};

/// The libraries take sizes as C's `int`.
fn int(size: usize) -> candle_core::Result<i32> {
    i32::try_from(size).or_else(|_| crate::refuse!("{size} is more than NVIDIA's libraries take"))
}
