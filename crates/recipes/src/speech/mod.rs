//! Speech synthesis with F5-TTS: training it on clips with their texts, and speaking with it.

mod clips;
mod config;
mod edit;
mod examples;
mod export;
mod files;
mod model;
mod pinyin;
mod prepared;
mod recipe;
mod reference;
mod script;
mod sentences;
mod speak;
mod task;
mod texts;
mod upstream;
mod versions;
mod vocabulary;
mod vocoder;

pub use self::{
    config::{
        BatchConfig, Config, DataConfig, ModelConfig, Speech, SynthesisConfig, TextConfig,
        Tokenizer,
    },
    edit::{Replacement, edit},
    files::{Texts, speak_files},
    model::Model,
    reference::Reference,
    script::{MAIN_VOICE, is_in_name, read_list, read_script},
    speak::{Pace, speak},
    versions::{config_for, tells_version},
    vocabulary::Vocabulary,
    vocoder::{Vocoder, open_vocos},
};
