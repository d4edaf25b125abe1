//! Self-supervised pretraining of PASE and PASE+ encoders, and their features of any recording.

mod config;
mod distortions;
mod embed;
mod examples;
mod model;
mod responses;
mod sources;
mod split;
mod targets;
mod task;
mod training;
mod upstream;

pub(crate) use self::upstream::is_sign;
pub use self::{
    config::{BatchConfig, Config, DataConfig, ModelConfig, WorkersConfig},
    distortions::DistortionsConfig,
    embed::{FeatureFormat, embed},
    examples::{Example, Examples},
    model::{Model, export},
    training::train,
};
