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

pub use self::{
    config::{BatchConfig, Config, DataConfig, ModelConfig, WorkersConfig},
    distortions::DistortionsConfig,
    embed::{EmbedOptions, FeatureFormat, embed},
    examples::{Example, Examples},
    model::Model,
    training::train,
};
pub(crate) use self::{model::export, upstream::is_sign};
