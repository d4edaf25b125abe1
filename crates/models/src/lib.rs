//! Audio networks, their losses, and the weight files of the projects that they come from.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use consort_models::{Mdx23c, Mdx23cConfig, Separator, SeparatorShape};
//!
//! let mut config = Mdx23cConfig::default();
//! (config.n_fft, config.hop_length, config.dim_f) = (256, 64, 128);
//! (config.num_scales, config.num_channels, config.growth) = (1, 8, 8);
//! let shape = SeparatorShape::new(2, 4, 960);
//! let model = Mdx23c::new(&config, shape, 0, &Device::Cpu)?;
//!
//! let mixture = Tensor::zeros((1, 2, 960), DType::F32, &Device::Cpu)?;
//! assert_eq!(model.separate(&mixture)?.dims(), [1, 4, 2, 960]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod discriminators;
mod error;
mod f5;
mod hifigan;
pub mod layers;
mod log_mel;
mod lora;
mod loss;
mod mel;
mod metric;
mod pase;
pub mod separators;
mod setting;
mod vocos;
mod wavlm;
mod weighting;
mod weights;

pub use candle_core;
pub use discriminators::SpectrogramDiscriminators;
pub use error::{Error, Result};
pub use f5::{Dropped, F5, F5Config, FlowBatch, FlowClip, QkNorm, Solver, Utterance};
pub use hifigan::{
    Discriminators, HifiGan, HifiGanConfig, HifiGanMel, Judgement, write_hifigan_discriminators,
    write_hifigan_generator,
};
pub use log_mel::{LogMel, MelConfig};
pub use lora::{Lora, LoraConfig, adapter_file, merge_adapters, merge_own_adapters};
pub use loss::{
    FrequencyScale, LossStft, MagnitudeDistance, MelLevels, MultiResolutionLoss, MultiStftLoss,
    Ranking, Reduction, StftWindow, Targets, Trimming, WaveformLoss,
};
pub use mel::filter_bank as slaney_filter_bank;
pub use metric::{Comparison, LongComparison, Metric, Signal, median};
pub use ndarray;
pub use pase::{Pase, PaseConfig, Worker, WorkerConfig, WorkerKind, WorkerLoss};
pub use separators::{
    Architecture, Blend, Built, FAMILIES, Family, MsstKeys, MsstLayout, MsstModel, Separator,
    SeparatorShape, StemWeights,
    demucs::stored_config,
    mdx23c::{Mdx23c, Mdx23cConfig},
};
pub use vocos::{Vocos, VocosConfig, VocosPadding};
pub use wavlm::{WavLm, WavLmConfig, read_wavlm};
pub use weights::{WeightFile, read_weights, write_weights};
