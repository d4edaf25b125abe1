//! From a spectrogram to audio: through Vocos, or without weights by Griffin-Lim.

use std::path::Path;

use candle_core::{Device, Tensor};
use consort_job::{Error, Result, config::Layer};
use consort_models::{F5, LogMel, MelConfig, Vocos, VocosConfig, read_weights};
use consort_ops::Tape;

use super::Config;

/// The released Vocos, which matches the default spectrogram.
const RELEASED: &str = "hf://charactr/vocos-mel-24khz";
const ADVICE: &str =
    "--vocoder takes a Vocos folder, or `none` for Griffin-Lim, which sounds metallic";

/// Turns a model's mel spectrograms into audio.
pub struct Vocoder {
    network: Option<Vocos>,
    mel: LogMel,
    /// The fewest frames that can be decoded. Shorter spectrograms are padded.
    min_frames: usize,
    device: Device,
}

impl Vocoder {
    /// Opens the vocoder that `synthesis.vocoder` names, or the released Vocos if that is unset.
    pub fn open(config: &Config, device: &Device) -> Result<Self> {
        let open = |folder: &Path| {
            let (network, vocos) = open_vocos(folder, device)?;
            match vocos.mel == config.audio {
                true => Ok(network),
                false => Err(Error::Input(format!(
                    "the vocoder {} takes {:?}, but the model gives {:?}",
                    folder.display(),
                    vocos.mel,
                    config.audio
                ))),
            }
        };
        let network = match config.synthesis.vocoder.as_deref() {
            Some(name) if name == "none" => None,
            Some(name) if name.to_string_lossy().to_lowercase().contains("bigvgan") => {
                return Err(Error::Config(
                    "synthesis.vocoder is BigVGAN, which Consort does not have; it has Vocos"
                        .into(),
                ));
            }
            Some(folder) => Some(open(folder)?),
            None if config.audio != MelConfig::default() => {
                return Err(Error::Input(format!(
                    "the released Vocos is for another spectrogram; {ADVICE}"
                )));
            }
            None => Some(open(RELEASED.as_ref()).map_err(|error| {
                Error::Input(format!("the vocoder cannot be loaded: {error}. {ADVICE}"))
            })?),
        };
        Ok(Self { network, ..Self::griffin_lim(config, device)? })
    }

    pub(super) fn griffin_lim(config: &Config, device: &Device) -> Result<Self> {
        let (mel, audio) = (LogMel::new(&config.audio, F5::MEL_FLOOR, device)?, &config.audio);
        let min_frames = audio.frames_of(audio.n_fft / 2) + 1;
        Ok(Self { network: None, mel, min_frames, device: device.clone() })
    }

    /// A hash of the weights; 0 for Griffin-Lim.
    pub(super) fn digest(&self) -> Result<u64> {
        self.network.as_ref().map_or(Ok(0), |vocos| crate::bulk::digest(vocos.parameters()))
    }

    /// Decodes a log-mel spectrogram `[frames, bands]` to samples.
    pub fn decode(&self, log_mel: &Tensor) -> Result<Vec<f32>> {
        let missing = self.min_frames.saturating_sub(log_mel.dim(0)?);
        let log_mel = log_mel.to_device(&self.device)?.pad_with_same(0, 0, missing)?;
        let audio = match &self.network {
            Some(vocos) => {
                vocos.forward(&Tape::inference().trace(&log_mel.unsqueeze(0)?)?)?.detach()
            }
            None => self.mel.invert(&log_mel)?,
        };
        Ok(audio.flatten_all()?.to_vec1()?)
    }
}

/// Vocos from upstream's `config.yaml` and `pytorch_model.bin`, in a folder or in `hf://OWNER/MODEL`.
#[doc(hidden)]
pub fn open_vocos(folder: &Path, device: &Device) -> Result<(Vocos, VocosConfig)> {
    let path = consort_data::local_file(&folder.join("config.yaml"))?;
    let (layer, mut config) = (Layer::file(&path)?, VocosConfig::default());
    let lacks = |key: &str| {
        Error::Input(format!(
            "{} is not the config of a Vocos for mel spectrograms: {key} is missing or invalid",
            path.display()
        ))
    };
    let VocosConfig { mel, dim, intermediate_dim, num_layers, padding, .. } = &mut config;
    for (key, size) in [
        ("backbone.init_args.input_channels", &mut mel.n_mels),
        ("backbone.init_args.dim", dim),
        ("backbone.init_args.intermediate_dim", intermediate_dim),
        ("backbone.init_args.num_layers", num_layers),
        ("head.init_args.n_fft", &mut mel.n_fft),
        ("head.init_args.hop_length", &mut mel.hop_length),
    ] {
        *size = layer.value(key).ok_or_else(|| lacks(key))?;
    }
    let [rate, kind] = ["feature_extractor.init_args.sample_rate", "head.init_args.padding"];
    (mel.sample_rate, mel.win_length) = (layer.value(rate).ok_or_else(|| lacks(rate))?, mel.n_fft);
    *padding = layer.value(kind).ok_or_else(|| lacks(kind))?;

    let vocos = Vocos::new(&config, 0, device)?;
    let path = consort_data::local_file(&folder.join("pytorch_model.bin"))?;
    let loaded = vocos.parameters().load(&Vocos::own_weights(read_weights(&path)?));
    loaded.map_err(|mismatch| Error::Input(format!("{}: {mismatch}", path.display())))?;
    Ok((vocos, config))
}
