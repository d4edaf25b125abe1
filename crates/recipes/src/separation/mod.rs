//! Source separation: training on folders of stems, scoring by SDR, and separating files.

mod chunks;
mod config;
mod dataset;
mod files;
mod model;
mod preparation;
mod replay;
mod scoring;
mod task;
mod training;

pub use config::{
    AudioConfig, Augmentations, BatchConfig, Config, DataConfig, Effects, InferenceConfig,
    InitConfig, LossConfig, LossName, Mixing, ModelConfig, StemsConfig, preset,
};
pub use files::separate_files;
pub use model::Model;
pub use replay::{Replay, ReplayOptions, replay};
pub use scoring::validate;
pub use training::train;
