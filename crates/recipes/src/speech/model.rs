//! The F5-TTS network together with its vocabulary and config.

use candle_core::{Device, Tensor};
use consort_data::AudioFormat;
use consort_job::{Error, InferencePrecision, Result, Trained, config::Schema};
use consort_models::{F5, LogMel, Utterance};
use consort_ops::Tape;

use super::{Config, Speech, Tokenizer, Vocabulary};
use crate::adapters;

pub(super) const VOCABULARY: &str = "vocab.txt";

/// A copy of the weights, with upstream's checkpoint names mapped to the network's parameter names.
/// Any `lora.adapters` are merged in.
pub(super) fn renamed(config: &Config, trained: &Trained) -> Result<Trained> {
    let mut copy = trained.clone();
    *copy.weights_mut() = F5::own_weights(std::mem::take(copy.weights_mut()));
    copy.with_adapters(&config.lora)
}

/// F5-TTS, with the vocabulary and the mel transform that prepare its input.
pub struct Model {
    pub(super) config: Config,
    vocabulary: Vocabulary,
    network: F5,
    /// The mel transform, on the CPU, where the data loader runs it.
    pub(super) mel: LogMel,
}

impl Model {
    /// Builds a model with random weights seeded by `train.seed`.
    pub fn new(config: &Config, vocabulary: Vocabulary, device: &Device) -> Result<Self> {
        Speech.check_config(config)?;
        let (bands, tokens) = (config.audio.n_mels, vocabulary.tokens().len());
        let network = F5::new(config.network(), bands, tokens, config.trainer.train.seed, device)?;
        let mel = LogMel::new(&config.audio, F5::MEL_FLOOR, &Device::Cpu)?;
        Ok(Self { config: config.clone(), vocabulary, network, mel })
    }

    /// Builds a model and loads trained weights into it.
    pub fn load(config: &Config, trained: &Trained, device: &Device) -> Result<Self> {
        super::versions::check_file(config, trained)?;
        let trained = &renamed(config, trained)?;
        let model = Self::new(config, vocabulary_for(config, trained)?, device)?;
        trained.load_into(model.network.parameters())?;
        Ok(model)
    }

    /// Adds the adapters to train, if `lora.enable` is on.
    pub(super) fn with_lora(self) -> Result<Self> {
        let Config { lora, trainer, .. } = &self.config;
        if !lora.enable {
            return Ok(self);
        }
        let network =
            self.network.with_lora(lora, trainer.train.seed).map_err(adapters::in_section)?;
        Ok(Self { network, ..self })
    }

    /// The model's config.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The model's vocabulary.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The network.
    pub fn network(&self) -> &F5 {
        &self.network
    }

    /// The precision for one text.
    pub(super) fn precision(&self) -> InferencePrecision {
        let Config { synthesis, trainer, .. } = &self.config;
        InferencePrecision::new(
            synthesis.precision,
            trainer.train.precision,
            self.network.parameters(),
        )
    }

    /// Generates the mel frames that follow the prompt.
    pub(super) fn synthesize(
        &self,
        utterance: Utterance,
        precision: &InferencePrecision,
    ) -> Result<Tensor> {
        let solver = self.config.synthesis.solver();
        Ok(precision.scope(|| self.network.synthesize(&[utterance], &solver))?.remove(0))
    }

    /// The audio format of the model's input and output.
    pub fn format(&self) -> AudioFormat {
        AudioFormat { sample_rate: self.config.audio.sample_rate, channels: 1 }
    }
}

/// The log-mel spectrogram `[frames, bands]`, on the CPU.
pub(super) fn spectrogram(mel: &LogMel, samples: Vec<f32>) -> Result<Tensor> {
    Ok(mel.forward(&Tape::inference().trace(&Tensor::new(samples, &Device::Cpu)?)?)?.detach())
}

/// Standard normal values `[frames, bands]` on the CPU, by the Box-Muller transform.
pub(super) fn noise(seed: u64, frames: usize, bands: usize) -> Result<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    let pairs = std::iter::repeat_with(|| {
        let radius = (-2.0 * (1.0 - random.f32()).ln()).sqrt();
        let (sine, cosine) = (std::f32::consts::TAU * random.f32()).sin_cos();
        [radius * sine, radius * cosine]
    });
    let values = pairs.flatten().take(frames * bands).collect();
    Ok(Tensor::from_vec(values, (frames, bands), &Device::Cpu)?)
}

/// The vocabulary that the config specifies, if any.
pub(super) fn vocabulary_of(config: &Config) -> Result<Option<Vocabulary>> {
    let text = &config.text;
    match (text.tokenizer, &text.tokens[..], &text.vocab) {
        (Tokenizer::Byte, ..) => Ok(Some(Vocabulary::of_bytes())),
        (_, [_, ..], _) => Ok(Some(Vocabulary::new(text.tokens.clone()))),
        (_, _, path) => {
            path.as_ref().map(|path| Vocabulary::read(&consort_data::local_file(path)?)).transpose()
        }
    }
}

/// The config's vocabulary, or else the one in the weights' checkpoint or in a file beside them.
pub(super) fn vocabulary_for(config: &Config, trained: &Trained) -> Result<Vocabulary> {
    let (path, tokens) = (trained.path(), trained.config().and_then(|it| it.value("text.tokens")));
    let fetched = consort_data::local_file(&trained.source().with_file_name(VOCABULARY)).ok();
    let beside =
        [path.with_extension(VOCABULARY)].into_iter().chain(fetched).find(|it| it.is_file());
    let vocabulary = match (vocabulary_of(config)?, tokens, &beside) {
        (Some(given), ..) => given,
        (_, Some(tokens), _) => Vocabulary::new(tokens),
        (_, _, Some(file)) => Vocabulary::read(file)?,
        _ => {
            let problem = format!("{} has no {VOCABULARY} beside it", path.display());
            return Err(Error::Input(format!("{problem}; add --set text.vocab=FILE")));
        }
    };
    let count = vocabulary.tokens().len();
    match trained.weights().get(F5::TOKEN_TABLE).map(|table| table.dims()) {
        Some(&[rows, _]) if rows != count + 1 => Err(Error::Input(format!(
            "{} is for {} tokens, but the vocabulary has {count}; give the one that it was trained \
             with as text.vocab, and let text.extend add to it",
            path.display(),
            rows.saturating_sub(1)
        ))),
        _ => Ok(vocabulary),
    }
}
