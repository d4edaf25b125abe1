//! The settings of voice conversion, and of training its vocoder.

use std::path::PathBuf;

use candle_core::Device;
use consort_job::{
    Result,
    config::{
        BadSetting, BatchConfig, DataConfig, Entry, Layer, Purpose, Schema, bad_setting,
        in_section, job_config, section, within,
    },
};
use consort_models::{HifiGanConfig, HifiGanMel, MelConfig};
use consort_train::{OptimizerName, ScheduleName, Settings};
use serde::{Deserialize, Serialize};

use super::upstream;
use crate::recognition::RecognitionConfig;

job_config! {
    /// Every setting of a voice job. Each field is a section of a config file, and the defaults are
    /// those of kNN-VC.
    Config {
        /// The audio format, and the mel spectrogram used by the loss.
        audio: AudioConfig = AudioConfig::default(),
        /// The frozen speech encoder that computes features.
        encoder: EncoderConfig = EncoderConfig::default(),
        /// The vocoder's input.
        input: InputConfig = InputConfig::default(),
        /// The vocoder and its discriminators.
        model: ModelConfig = ModelConfig::HifiGan(HifiGanConfig::default()),
        /// The training and validation recordings, or feature stores.
        data: DataConfig = DataConfig::default(),
        /// Batch sizes, in segments.
        batch: BatchConfig = BatchConfig::default(),
        /// The weights of the generator's losses.
        loss: LossConfig = LossConfig::default(),
        /// kNN matching, silence trimming and loudness normalisation.
        conversion: ConversionConfig = ConversionConfig::default(),
        /// Speech recognition, for error rates.
        recognition: RecognitionConfig = RecognitionConfig::default(),
    }
    trainer = trainer_defaults()
}

/// The `model` section: its `type`, and that architecture's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
#[non_exhaustive]
pub enum ModelConfig {
    /// HiFi-GAN, with `type = "hifigan"`.
    HifiGan(HifiGanConfig),
}

section! {
    /// The `audio` section.
    AudioConfig {
        /// Sample rate, in Hz, from 1000 to 768000. It may differ from the encoder's, if the frames per second agree.
        sample_rate: u32 = 16_000,
        /// Length of a training example, in samples: a multiple of `hop_length`, from `n_fft` to 4194304.
        segment_size: usize = 7040,
        /// Number of mel bands, from 1 to half of `n_fft`.
        n_mels: usize = 80,
        /// FFT size of the mel spectrogram, in samples: even, from 16 to 65536.
        n_fft: usize = 1024,
        /// STFT window length, in samples, from 4 to `n_fft`.
        win_length: usize = 1024,
        /// Hop of the spectrogram and of the vocoder's input, in samples: even, at most `n_fft`, and equal to the
        /// product of `model.upsample_rates`.
        hop_length: usize = 320,
        /// Lowest frequency of the mel filter bank, in Hz, from 0 to 1 Hz below `fmax`.
        fmin: f64 = 0.0,
        /// Highest frequency of an input spectrogram, in Hz, from 1 to half the sample rate. Unset means half.
        fmax: Option<f64> = None,
        /// Highest frequency of the mel loss, in Hz, above `fmin` and up to half the sample rate. Unset means half.
        fmax_for_loss: Option<f64> = None,
    }
}

section! {
    /// The `encoder` section.
    EncoderConfig {
        /// Encoder weights: a WavLM checkpoint, or a folder or `hf://OWNER/MODEL` with WavLM or wav2vec 2.0.
        weights: PathBuf = "hf://microsoft/wavlm-large".into(),
        /// Number of the transformer layer whose output is used as features; 0 is the input of the first layer.
        layer: usize = 6,
        /// Whether the encoder's input is normalised to zero mean and unit variance. Unset, wav2vec 2.0 follows its
        /// preprocessor config, and WavLM is not normalised (as in kNN-VC).
        normalize: Option<bool> = None,
        /// Most audio encoded in one forward pass, in seconds, from 0.1 to 600.
        window_secs: f64 = 30.0,
    }
}

section! {
    /// The `input` section, which a run fills in from its data.
    InputConfig {
        /// Kind of input frames: `features` (from a feature store) or `mel`. Unset, it is taken from the data.
        kind: Option<InputKind> = None,
        /// Number of values per input frame, from 1 to 16384. Unset, it is taken from the data or the weights.
        features: Option<usize> = None,
        /// Identity of the encoder that made the features: its layer and weight hash. Unset, it is taken from the data.
        made_by: Option<String> = None,
    }
}

/// The kind of frames that a vocoder takes as input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InputKind {
    /// Encoder features, read from a feature store.
    Features,
    /// Mel spectrogram frames, computed from the audio.
    Mel,
}

section! {
    /// The `loss` section. The adversarial loss has a weight of 1.
    LossConfig {
        /// Weight of the L1 mel spectrogram loss, from 0 to 1e6. The adversarial loss has weight 1.
        mel: f64 = 45.0,
        /// Weight of the discriminators' feature-matching loss, from 0 to 1e6.
        features: f64 = 2.0,
    }
}

section! {
    /// The `conversion` section.
    ConversionConfig {
        /// Number of the target voice's nearest frames that are averaged to replace each source frame, from 1 to 256.
        top_k: usize = 4,
        /// Voice-activity trigger level for trimming silence, as in SoX's `vad`, from 0 to 20; 0 trims nothing.
        trim_level: f64 = 7.0,
        /// Whether the converted audio is normalised to the loudness `lufs`.
        normalize: bool = true,
        /// Target loudness of the converted audio, in LUFS, from -70 to 0.
        lufs: f64 = -16.0,
    }
}

fn trainer_defaults() -> Settings {
    let mut trainer = Settings::default();
    let Settings { train, optimizer, schedule, .. } = &mut trainer;
    (optimizer.name, optimizer.lr, optimizer.betas) =
        (OptimizerName::AdamW, 2e-4, Some([0.8, 0.99]));
    (train.steps, schedule.name) = (2_500_000, ScheduleName::Step);
    trainer
}

impl AudioConfig {
    /// Builds the transform to the spectrogram that a mel vocoder takes.
    pub fn mel(&self, device: &Device) -> consort_models::Result<HifiGanMel> {
        self.mel_up_to(self.highest_hertz(), device)
    }

    pub(super) fn loss_mel(&self, device: &Device) -> consort_models::Result<HifiGanMel> {
        self.mel_up_to(self.fmax_for_loss.unwrap_or(f64::from(self.sample_rate) / 2.0), device)
    }

    /// Whether a frame lasts as long as `hop` samples at `sample_rate` do.
    pub(super) fn has_frame_rate_of(&self, hop: usize, sample_rate: u32) -> bool {
        self.hop_length as u64 * u64::from(sample_rate) == hop as u64 * u64::from(self.sample_rate)
    }

    fn mel_up_to(&self, highest_hertz: f64, device: &Device) -> consort_models::Result<HifiGanMel> {
        let mut mel = MelConfig::default();
        (mel.sample_rate, mel.n_mels, mel.n_fft) = (self.sample_rate, self.n_mels, self.n_fft);
        (mel.win_length, mel.hop_length) = (self.win_length, self.hop_length);
        HifiGanMel::new(&mel, [self.fmin, highest_hertz], device)
    }

    pub(super) fn highest_hertz(&self) -> f64 {
        self.fmax.unwrap_or(f64::from(self.sample_rate) / 2.0)
    }
}

impl Config {
    /// The settings of the generator and the discriminators.
    pub fn network(&self) -> &HifiGanConfig {
        let ModelConfig::HifiGan(network) = &self.model;
        network
    }

    /// The trainer's settings. A `step` schedule defaults to upstream's decay of 0.999 per epoch.
    pub(super) fn trainer_for(&self, epoch_steps: u64) -> Settings {
        let mut trainer = self.trainer.clone();
        if trainer.schedule.name == ScheduleName::Step {
            trainer.schedule.gamma.get_or_insert(0.999);
            trainer.schedule.step_size.get_or_insert(epoch_steps);
        }
        trainer
    }
}

/// The recipe of voice conversion, which trains its vocoder.
#[derive(Clone, Copy, Debug)]
pub struct Vocoding;

impl Schema for Vocoding {
    type Config = Config;

    fn set_every_key(&self, config: &mut Config) {
        let Config { audio, encoder, input, .. } = config;
        (audio.fmax, audio.fmax_for_loss, encoder.normalize) = (Some(0.0), Some(0.0), Some(false));
        (input.kind, input.features, input.made_by) =
            (Some(InputKind::Mel), Some(0), Some("".into()));
        config.recognition.set_every_key();
    }

    fn trainer(&self, config: &Config) -> Settings {
        config.trainer_for(1)
    }

    fn upstream_ignores(&self, key: &str, _: &[Entry]) -> bool {
        !key.contains('.') || key.starts_with("dist_config.")
    }

    fn upstream_keys(&self) -> Vec<String> {
        upstream::keys()
    }

    fn translate(&self, layers: Vec<Layer>, _: Purpose) -> Result<Vec<Entry>> {
        Ok(upstream::translate(&layers))
    }

    fn check(&self, config: &Config, _: Purpose) -> Result<(), BadSetting> {
        let Config { audio, encoder, input, loss, conversion, .. } = config;
        in_section("audio", audio.mel(&Device::Cpu))?;
        let nyquist = f64::from(audio.sample_rate) / 2.0;
        within(
            "audio.fmax_for_loss",
            audio.fmax_for_loss.unwrap_or(nyquist),
            audio.fmin + 1.0..=nyquist,
        )?;
        if !cfg!(feature = "speech")
            && config.recognition.is_wanted(config.trainer.validation.metric.as_deref())
        {
            return bad_setting(
                "recognition.model",
                "needs a build with the feature `speech`".to_owned(),
            );
        }
        in_section("model", config.network().check())?;
        let (hop, made) = (audio.hop_length, config.network().hop());
        if made != hop {
            let problem = format!("multiply to {made}, but audio.hop_length is {hop}");
            return bad_setting("model.upsample_rates", problem);
        }
        within("audio.segment_size", audio.segment_size, audio.n_fft..=1 << 22)?;
        if !audio.segment_size.is_multiple_of(hop) {
            let problem = format!("must be a multiple of audio.hop_length = {hop}");
            return bad_setting("audio.segment_size", problem);
        }
        within("encoder.window_secs", encoder.window_secs, 0.1..=600.0)?;
        within("input.features", input.features.unwrap_or(1), 1..=1 << 14)?;
        within("loss.mel", loss.mel, 0.0..=1e6)?;
        within("loss.features", loss.features, 0.0..=1e6)?;
        within("conversion.top_k", conversion.top_k, 1..=256)?;
        within("conversion.trim_level", conversion.trim_level, 0.0..=20.0)?;
        within("conversion.lufs", conversion.lufs, -70.0..=0.0)
    }
}
