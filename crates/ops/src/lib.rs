//! A gradient tape for Candle tensors, and the differentiable ops that Candle lacks or runs slowly.
//!
//! A [`Tape`] turns tensors into [`Traced`] values. Ops on those record their backward pass, and
//! [`Traced::backward`] runs the records in reverse, freeing each as it goes. Ordinary Candle code
//! joins in through [`Traced::map`] and [`Tape::candle`].
//!
//! ```
//! use candle_core::{Device, Tensor, Var};
//! use consort_ops::{Tape, linear};
//!
//! let weight = Var::new(&[[1f32, -2.0]], &Device::Cpu)?;
//! let tape = Tape::recording();
//! let input = tape.trace(&Tensor::new(&[[3f32, 1.0]], &Device::Cpu)?)?;
//! let output = linear(&input, &tape.trace(&weight)?)?;
//! let loss = output.map(|output| output.sqr()?.sum_all())?;
//!
//! let mut gradients = loss.backward()?;
//! assert_eq!(gradients.take(&weight).unwrap().to_vec2::<f32>()?, [[6.0, 2.0]]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Every op has a *plain definition*: a reference implementation in Candle ops, which runs on any
//! device and float type. `f32` tensors on the CPU use fast kernels instead; see [`Kernels`]. The kernels
//! run on the current rayon pool, and give bit-identical results on any number of threads. With the
//! `cuda` feature, tensors on an NVIDIA GPU have kernels too; see [`gpu`].

mod activation;
mod adam;
mod arithmetic;
mod attention;
mod bf16;
mod bridge;
mod broadcast;
mod checkpoint;
mod conv;
mod core_times;
#[allow(unsafe_code)]
mod cpu;
mod depthwise;
mod distance;
mod dropout;
mod fir;
mod gated_norm;
pub mod gpu;
mod initializer;
mod kept;
mod kernels;
mod layer_norm;
mod linear;
mod loading;
mod magnitudes;
mod neighbors;
mod norm;
mod orthogonal;
mod packed;
mod parameters;
mod pattern;
mod polar;
mod precision;
mod prelu;
mod profile;
mod quantile;
mod recurrent;
mod scan;
mod scoped;
mod section;
mod shape;
mod spectral_distance;
mod stft;
mod tally;
mod tape;
mod tasks;
mod update;

pub use activation::{Activation, activate, glu};
pub use adam::{AdamMoments, AdamQueue, AdamStep, Average, WeightDecay, adam_update};
pub use arithmetic::{add, scaled};
pub use attention::{
    AttentionOptions, cross_attention, plain_softmax, relative_attention, self_attention,
};
pub use broadcast::{ScaleShift, scale_shift};
pub use candle_core;
pub use checkpoint::checkpoint;
pub use conv::{Conv1dOptions, Conv2dOptions, conv_transpose1d, conv_transpose2d, conv1d, conv2d};
pub use core_times::CoreTimes;
pub use depthwise::{depthwise_along_steps, depthwise_conv1d};
pub use distance::{Distance, error_means, row_means};
pub use dropout::{Dropout, dropout};
pub use fir::fir_filter;
pub use gated_norm::gated_norm;
pub use initializer::Initializer;
pub use kernels::Kernels;
pub use layer_norm::{grouped_layer_norm, layer_norm, rms_norm};
pub use linear::{LinearOptions, grouped_linear, linear};
pub use loading::{LoadError, LoadOptions, LoadReport, ShapeMismatch};
pub use magnitudes::magnitudes;
pub use neighbors::{Neighbor, NeighborSearch};
pub use norm::{NormOptions, RunningStatistics, batch_norm, group_norm, instance_norm};
pub use orthogonal::{matrix_product, orthogonalized, orthonormal_rows};
pub use packed::{PackedWeights, Packing};
pub use parameters::{Parameter, Parameters, WeightMismatch, Weights};
pub use pattern::{UnmatchedPattern, matching_names};
pub use polar::polar_attention;
pub use precision::Precision;
pub use prelu::prelu;
pub use profile::{OpTime, Profiler};
pub use quantile::quantile_limits;
pub use recurrent::{GruWeights, LstmWeights, gru, lstm};
pub use scan::{ScanOptions, selective_scan};
pub use spectral_distance::{Resolutions, spectral_error_means};
pub use stft::{Stft, Window};
pub use tally::{Tally, sum_of_squares};
pub use tape::{Gradients, Substitute, Tape, Traced};
pub use tasks::{side_by_side, split_cores, split_for};
pub use update::{Elements, UpdateRule, update_in_place};

/// Returns a Candle error without the backtrace that `candle_core::bail!` puts into its message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(candle_core::Error::Msg(format!($($message)*)))
    };
}
pub(crate) use refuse;
