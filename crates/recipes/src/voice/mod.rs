//! Voice conversion with kNN-VC: storing an encoder's features, matching them, and the vocoder.

mod config;
mod convert;
mod encoder;
mod examples;
mod export;
mod filling;
mod loudness;
mod matching;
mod model;
mod prematch;
mod silence;
mod speakers;
mod storing;
mod task;
mod training;
mod upstream;

pub use self::{
    config::{
        AudioConfig, BatchConfig, Config, ConversionConfig, DataConfig, EncoderConfig, InputConfig,
        InputKind, LossConfig, ModelConfig,
    },
    convert::convert,
    encoder::Encoder,
    filling::StoreSummary,
    loudness::loudness,
    matching::Voice,
    model::{Model, open_weights},
    prematch::prematch,
    speakers::Speakers,
    storing::{StoreOptions, store},
    training::train,
};
pub(crate) use self::{export::export, upstream::is_sign};
