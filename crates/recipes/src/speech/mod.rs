//! Speech synthesis with F5-TTS: training it on clips with their texts, and speaking with it.

mod clips;
mod config;
mod export;
mod model;
mod pinyin;
mod prepared;
mod sentences;
mod speak;
mod task;
mod training;
mod upstream;
mod vocabulary;
mod vocoder;

pub(crate) use self::upstream::is_sign;
pub use self::{
    config::{
        BatchConfig, Config, DataConfig, ModelConfig, SynthesisConfig, TextConfig, Tokenizer,
    },
    export::export,
    model::{Model, open_weights},
    speak::{Pace, Reference, speak, speak_to_file},
    training::train,
    vocabulary::Vocabulary,
    vocoder::{Vocoder, open_vocos},
};
