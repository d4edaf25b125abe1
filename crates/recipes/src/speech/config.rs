//! The settings of a speech synthesis job.

use consort_job::{
    Result,
    config::{
        BadSetting, Entry, Layer, Micro, Purpose, Schema, in_section, job_config, section, within,
    },
};
use std::path::PathBuf;

use consort_models::{F5Config, LoraConfig, MelConfig, QkNorm, Solver};
use consort_train::{OptimizerName, ScheduleName, Settings};
use serde::{Deserialize, Serialize};

use super::upstream;
use crate::recognition::RecognitionConfig;

job_config! {
    /// Every setting of a speech job. Each field is a section of a config file, and the defaults are
    /// those of upstream's F5TTS_v1_Base.
    Config {
        /// The mel spectrogram that the model reads and generates.
        audio: MelConfig = MelConfig::default(),
        /// The network.
        model: ModelConfig = ModelConfig::F5(F5Config::default()),
        /// How text becomes tokens.
        text: TextConfig = TextConfig::default(),
        /// The training and validation clips.
        data: DataConfig = DataConfig::default(),
        /// Batch sizes, in frames and clips.
        batch: BatchConfig = BatchConfig::default(),
        /// Sampling and vocoder settings for inference.
        synthesis: SynthesisConfig = SynthesisConfig::default(),
        /// Speech recognition, for error rates and for references without a text.
        recognition: RecognitionConfig = RecognitionConfig::default(),
        /// Low-rank adaptation.
        lora: LoraConfig = LoraConfig::default(),
    }
    trainer = trainer_defaults()
}

/// The `model` section: its `type`, and that architecture's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ModelConfig {
    /// F5-TTS, with `type = "f5"`.
    F5(F5Config),
}

section! {
    /// The `text` section.
    TextConfig {
        /// Tokenizer: `pinyin` (Chinese as syllables, other text as characters), `char` or `byte`.
        tokenizer: Tokenizer = Tokenizer::default(),
        /// Vocabulary file, with one token per line. Unset, the vocabulary comes from the weights or from the data.
        vocab: Option<PathBuf> = None,
        /// Whether a new run extends the vocabulary with the missing tokens of its training data.
        extend: bool = true,
        /// The vocabulary as a list of tokens. A run records it here; empty means not yet resolved.
        tokens: Vec<String> = Vec::new(),
    }
}

/// How text is split into tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Tokenizer {
    /// Chinese is split into pinyin syllables with tones, and other text into characters, as in the released models.
    #[default]
    Pinyin,
    /// Each character is a token.
    Char,
    /// Each UTF-8 byte is a token, so no vocabulary file is needed.
    Byte,
}

section! {
    /// The `data` section.
    DataConfig {
        /// Training data: lists of clips, folders with a `metadata.csv`, or datasets prepared by upstream.
        train: Vec<PathBuf> = Vec::new(),
        /// Validation data, in the same forms as `train`.
        valid: Vec<PathBuf> = Vec::new(),
        /// Shortest clip that is used, in seconds, from 0 to `max_secs`.
        min_secs: f64 = 0.3,
        /// Longest clip that is used, in seconds, from 0.1 to 3600.
        max_secs: f64 = 30.0,
        /// Number of epochs, from 1 to 16777216, which replaces `train.steps`. Unset, `train.steps` applies.
        epochs: Option<u64> = None,
    }
}

section! {
    /// The `batch` section.
    BatchConfig {
        /// Most spectrogram frames per micro-batch, padding included, from 1 to 2^32.
        frames: u64 = 3200,
        /// Most clips per micro-batch, from 1 to 65536.
        max_clips: usize = 64,
        /// Micro-batches per optimizer step over all devices, from 1 to 65536. Unset, a new run uses `accumulation`,
        /// and keeps that value when resumed.
        passes: Option<usize> = None,
        /// The default of `passes`, from 1 to 4096. An F5-TTS config sets it to `grad_accumulation_steps` times the devices.
        accumulation: usize = 1,
        /// Most frames per forward pass, in multiples of about the longest clip's length, or `auto`. Larger
        /// micro-batches are split to save memory, which does not change a step's clips. Unset, nothing is split.
        micro: Option<Micro> = None,
        /// Activation checkpointing: whether each block is recomputed in the backward pass to save memory.
        recompute: bool = false,
    }
}

section! {
    /// The `synthesis` section.
    SynthesisConfig {
        /// Number of ODE solver steps, from 1 to 1024.
        steps: usize = 32,
        /// Classifier-free guidance strength, from 0 to 100.
        guidance: f64 = 2.0,
        /// Sway sampling coefficient, from -1 to 1.75. Negative values put more steps early; 0 spaces them evenly.
        sway: f64 = -1.0,
        /// Speaking speed relative to the reference recording, from 0.1 to 10.
        speed: f64 = 1.0,
        /// Seed of the initial noise.
        seed: u64 = 0,
        /// Cross-fade between the pieces of a long text, in seconds, from 0 to 10.
        cross_fade_secs: f64 = 0.15,
        /// RMS level, from 0 to 1, to which a quieter reference recording is amplified. The output is scaled back.
        target_rms: f64 = 0.1,
        /// Vocoder: a folder with Vocos's `config.yaml` and `pytorch_model.bin`, `hf://OWNER/MODEL`, or `none` for
        /// Griffin-Lim. Unset, `speak` uses the released Vocos, and validation uses Griffin-Lim.
        vocoder: Option<PathBuf> = None,
        /// Number of validation clips synthesised for the report, from 0 to 8.
        samples: usize = 2,
        /// Inference precision: `f32`, `tf32`, `bf16`, `auto`, or `int8` (for CPUs). Unset, `train.precision` on a GPU
        /// and `f32` on a CPU.
        precision: Option<consort_train::PrecisionChoice> = None,
    }
}

fn trainer_defaults() -> Settings {
    let mut trainer = Settings::default();
    let Settings { optimizer, schedule, ema, .. } = &mut trainer;
    (optimizer.name, optimizer.lr, optimizer.grad_clip) = (OptimizerName::AdamW, 7.5e-5, 1.0);
    (schedule.name, schedule.warmup_steps) = (ScheduleName::Linear, 20_000);
    (ema.decay, ema.warmup_power) = (0.9999, 0.75);
    trainer
}

impl SynthesisConfig {
    pub(super) fn solver(&self) -> Solver {
        Solver::new(self.steps, self.guidance, self.sway)
    }
}

impl Config {
    /// The network's settings.
    pub fn network(&self) -> &F5Config {
        let ModelConfig::F5(network) = &self.model;
        network
    }

    pub(super) fn network_mut(&mut self) -> &mut F5Config {
        let ModelConfig::F5(network) = &mut self.model;
        network
    }
}

/// The recipe of speech synthesis.
#[derive(Clone, Copy, Debug)]
pub struct Speech;

impl Schema for Speech {
    type Config = Config;

    fn set_every_key(&self, config: &mut Config) {
        let Config { model: ModelConfig::F5(model), text, data, batch, synthesis, .. } = config;
        (model.pe_attn_head, data.epochs, batch.passes) = (Some(0), Some(0), Some(0));
        (text.vocab, text.tokens, synthesis.vocoder) =
            (Some("".into()), vec!["".into()], Some("".into()));
        (model.qk_norm, synthesis.precision) =
            (Some(QkNorm::RmsNorm), Some(consort_train::PrecisionChoice::Auto));
        config.recognition.set_every_key();
        crate::adapters::set_every_key(&mut config.lora);
    }

    fn upstream_ignores(&self, key: &str, _: &[Entry]) -> bool {
        ["datasets.", "optim.", "ckpts.", "hydra."].iter().any(|section| key.starts_with(section))
    }

    fn upstream_keys(&self) -> Vec<String> {
        upstream::keys()
    }

    fn translate(&self, layers: Vec<Layer>, _: Purpose) -> Result<Vec<Entry>> {
        let mut entries = upstream::translate(layers)?;
        // Both keys of a pair set one thing, and the first normally wins. Drop it if the second is set after it.
        for [weaker, stronger] in [["data.epochs", "train.steps"], ["text.tokens", "text.vocab"]] {
            let is_stronger = |entry: &Entry| entry.key == stronger && !entry.value.is_null();
            let last = entries.iter().rposition(is_stronger).unwrap_or(0);
            entries.extract_if(..last, |entry| entry.key == weaker).for_each(drop);
        }
        Ok(entries)
    }

    fn check(&self, config: &Config, _: Purpose) -> Result<(), BadSetting> {
        let Config { audio, data, batch, synthesis, .. } = config;
        in_section("audio", audio.check())?;
        in_section("model", config.network().check())?;
        in_section("lora", config.lora.check())?;
        within("data.max_secs", data.max_secs, 0.1..=3600.0)?;
        within("data.min_secs", data.min_secs, 0.0..=data.max_secs)?;
        within("data.epochs", data.epochs.unwrap_or(1), 1..=1 << 24)?;
        within("batch.frames", batch.frames, 1..=1 << 32)?;
        within("batch.max_clips", batch.max_clips, 1..=1 << 16)?;
        within("batch.passes", batch.passes.unwrap_or(1), 1..=1 << 16)?;
        within("batch.accumulation", batch.accumulation, 1..=1 << 12)?;
        within("synthesis.steps", synthesis.steps, 1..=1024)?;
        within("synthesis.guidance", synthesis.guidance, 0.0..=100.0)?;
        // Outside this range, the solver's time steps would not increase monotonically.
        within("synthesis.sway", synthesis.sway, -1.0..=1.75)?;
        within("synthesis.speed", synthesis.speed, 0.1..=10.0)?;
        within("synthesis.cross_fade_secs", synthesis.cross_fade_secs, 0.0..=10.0)?;
        within("synthesis.target_rms", synthesis.target_rms, 0.0..=1.0)?;
        within("synthesis.samples", synthesis.samples, 0..=8)
    }
}
