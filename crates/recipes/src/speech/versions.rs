//! Detecting whether weights predate F5-TTS v1. Both versions have the same tensor names and shapes, but different
//! forward passes, and the wrong one gives babble.

use std::path::Path;

use candle_core::{Device, Tensor};
use consort_data::IndexedFile;
use consort_job::{Error, Result, Trained};
use consort_models::{F5, FlowBatch, FlowClip};
use consort_ops::Tape;

use super::{
    Config, Model, Reference,
    model::{noise, spectrogram},
};

/// Weights count as pre-v1 if `loss(old forward pass) < CLEARLY_LOWER * loss(v1 forward pass)`.
const CLEARLY_LOWER: f64 = 0.98;
/// The longest part of a clip on which the two versions are compared.
const PROBE_SECS: u64 = 20;
const ADVICE: &str = "use --preset f5_base, or the model's own F5TTS_Base config";

fn is_v1(config: &Config) -> bool {
    config.network().text_mask_padding && config.network().pe_attn_head.is_none()
}

/// Whether the weights file has the buffers that v1 dropped.
fn is_before_v1(trained: &Trained) -> bool {
    trained.weights().keys().any(|name| name.contains("mel_spec.mel_stft."))
}

fn before_v1(config: &Config) -> Config {
    let mut config = config.clone();
    let network = config.network_mut();
    (network.text_mask_padding, network.pe_attn_head) = (false, Some(1));
    config
}

/// Rejects a v1 config if the weights file shows that the weights are older.
pub(super) fn check_file(config: &Config, trained: &Trained) -> Result<()> {
    match is_before_v1(trained) && is_v1(config) {
        true => Err(Error::Config(format!(
            "{} is from before F5-TTS v1; {ADVICE}",
            trained.path().display()
        ))),
        false => Ok(()),
    }
}

/// Like [`check_file`], and also compares both versions' losses on a clip. Called before fine-tuning.
pub(super) fn check(
    config: &Config,
    trained: &Trained,
    (file, tokens): (&IndexedFile, &[String]),
    device: &Device,
) -> Result<()> {
    check_file(config, trained)?;
    let rate = config.audio.sample_rate;
    let samples =
        file.read_mono(rate, 0, file.frames_at(rate).min(PROBE_SECS * u64::from(rate)) as usize)?;
    let clip = (file.path(), &samples[..], tokens);
    match is_older_by_loss(config, trained, clip, device)? {
        Some(why) => Err(Error::Config(format!(
            "{} is from before F5-TTS v1, {why}; {ADVICE}",
            trained.path().display()
        ))),
        None => Ok(()),
    }
}

/// Returns `config`, switched to the pre-v1 forward pass if the weights predate v1. That is detected from the tensors
/// in their file, or else from their loss on the `reference` recording.
pub fn config_for(
    config: &Config,
    trained: &Trained,
    reference: Option<&Reference>,
    device: &Device,
) -> Result<Config> {
    let why = match reference {
        _ if is_before_v1(trained) && is_v1(config) => Some("as its buffers show".to_owned()),
        Some(Reference { path, samples, text }) => {
            let clip = (&**path, &samples[..], &config.text.tokenizer.tokens(text)[..]);
            is_older_by_loss(config, trained, clip, device)?
        }
        None => None,
    };
    let Some(why) = why else { return Ok(config.clone()) };
    tracing::info!(
        "{} is from before F5-TTS v1, {why}, so it runs as the preset f5_base does",
        trained.path().display()
    );
    Ok(before_v1(config))
}

/// Whether the weights' version is known from their file or checkpoint, without computing a loss.
pub fn tells_version(trained: &Trained) -> bool {
    is_before_v1(trained) || trained.config().is_some()
}

/// If the loss shows that the weights predate v1, returns the evidence as a clause for a message.
fn is_older_by_loss(
    config: &Config,
    trained: &Trained,
    (path, samples, tokens): (&Path, &[f32], &[String]),
    device: &Device,
) -> Result<Option<String>> {
    if tells_version(trained) || !is_v1(config) || samples.len() <= config.audio.n_fft {
        return Ok(None);
    }
    let loss = |config: &Config| {
        let model = Model::load(config, trained, device)?;
        let mel = spectrogram(&model.mel, samples.to_vec())?;
        mean_loss(&model, &mel.to_device(device)?, model.vocabulary().ids(tokens))
    };
    let (v1_loss, old_loss) = (loss(config)?, loss(&before_v1(config))?);
    let why = || {
        format!(
            "since its loss on {} is {old_loss:.3} with the older settings and {v1_loss:.3} with v1's",
            path.display()
        )
    };
    Ok((old_loss < CLEARLY_LOWER * v1_loss).then(why))
}

/// The loss for infilling the last two thirds of a clip, at early flow times, where the text matters most.
fn mean_loss(model: &Model, mel: &Tensor, text: Vec<u32>) -> Result<f64> {
    let ((frames, bands), times) = (mel.dims2()?, [0.05, 0.2, 0.5]);
    let mut sum = 0.0;
    for (seed, time) in (0..).zip(times) {
        let noise = noise(seed, frames, bands)?.to_device(mel.device())?.unsqueeze(0)?;
        let clip = FlowClip::new(frames, text.clone(), time, frames / 3..frames);
        let batch = FlowBatch::new(mel.unsqueeze(0)?, noise, vec![clip]);
        let loss = F5::loss_sum(&model.network().predict(&Tape::inference(), &batch)?, &batch)?;
        sum += f64::from(loss.detach().to_scalar::<f32>()?) / batch.span_frames() as f64;
    }
    Ok(sum / times.len() as f64)
}
