//! Synthesising text of any length in the voice of a reference recording.

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use consort_data::{AudioFile, FileType, Key, Outputs, Provenance};
use consort_job::{Error, Result};
use consort_models::Utterance;
use ndarray::{Array1, Axis};

use super::{
    Model, Vocoder,
    model::{noise, spectrogram},
    sentences,
};
use crate::inputs::require_wav;

/// The longest audio generated at once, including the reference.
const MAX_SECS: f64 = 22.0;
const MAX_REFERENCE_SECS: f64 = 18.0;
/// About 20 hours of speech.
const MAX_SCRIPT_BYTES: u64 = 1 << 20;
const SILENT_DB: f32 = -42.0;
const PAUSE_SECS: f64 = 0.05;
/// `(bytes, speed)`: a piece of text under `bytes` long is spoken at `speed`, since a lone word takes longer per byte.
const SHORT: (usize, f64) = (10, 0.3);

/// Reads a text file of up to 1 MiB to speak, in any of the common encodings.
pub fn read_script(path: &Path) -> Result<String> {
    Ok(consort_data::read_text(path, MAX_SCRIPT_BYTES)?)
}

/// A reference recording of the voice, with its transcript.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reference {
    /// The audio file, with up to 18 seconds of speech.
    pub audio: PathBuf,
    /// The full transcript.
    pub text: String,
}

impl Reference {
    /// A reference from an audio file and its transcript.
    pub fn new(audio: impl Into<PathBuf>, text: impl Into<String>) -> Self {
        Self { audio: audio.into(), text: text.into() }
    }
}

/// What sets the voice and the length of the speech.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Pace {
    /// Continue in this recording's voice and at its speaking speed.
    Like(Reference),
    /// Last this many seconds, in a voice that the model picks.
    Seconds(f64),
}

/// The reference that each piece of text continues from.
struct Prompt {
    mel: Tensor,
    text: String,
    /// The gain applied to the reference, which is undone on the output.
    gain: f32,
    frames_per_byte: f64,
}

/// Synthesises `text` at the model's sample rate, with the config's `synthesis` settings.
pub fn speak(model: &Model, vocoder: &Vocoder, text: &str, pace: &Pace) -> Result<Vec<f32>> {
    let mut speech = Vec::new();
    speak_in_parts(model, vocoder, text, pace, &mut |part| {
        speech.extend(part);
        Ok(())
    })?;
    Ok(speech)
}

/// Like [`speak`], but in constant memory: `sink` receives the samples in order.
fn speak_in_parts(
    model: &Model,
    vocoder: &Vocoder,
    text: &str,
    pace: &Pace,
    sink: &mut dyn FnMut(Vec<f32>) -> Result<()>,
) -> Result<()> {
    let (config, settings) = (&model.config, &model.config.synthesis);
    let (rate, hop) = (f64::from(config.audio.sample_rate), config.audio.hop_length as f64);
    let bytes = sentences::pieces(text, usize::MAX).concat().len();
    if bytes == 0 {
        return Err(Error::Input("there is no text to speak".into()));
    }
    let prompt = match pace {
        Pace::Like(reference) => prompt_of(model, reference)?,
        Pace::Seconds(secs) if (0.1..=86_400.0).contains(secs) => Prompt {
            mel: Tensor::zeros((0, config.audio.n_mels), DType::F32, &Device::Cpu)?,
            text: String::new(),
            gain: 1.0,
            frames_per_byte: (secs * rate / hop + 1.0) / bytes as f64,
        },
        Pace::Seconds(secs) => {
            return Err(Error::Input(format!("a duration of {secs} s is not 0.1 s to a day")));
        }
    };
    let (known, per_byte) = (prompt.mel.dim(0)?, prompt.frames_per_byte / settings.speed);
    let max_bytes = ((MAX_SECS * rate / hop - known as f64) / per_byte) as usize;
    if text.chars().any(|letter| letter.len_utf8() > max_bytes) {
        return Err(Error::Input(format!(
            "at this pace one letter would take over {:.0} s, more than the model speaks at once; \
             lower --seconds, raise --speed, or give all of the reference's text",
            per_byte * hop / rate
        )));
    }
    let pieces = sentences::pieces(text, max_bytes);
    let tokens = |text: &str| config.text.tokenizer.tokens(text);
    for piece in &pieces {
        let mut letters = tokens(piece);
        letters.retain(|token| token.chars().any(char::is_alphanumeric));
        let unknown = model.vocabulary().unknown(&letters);
        if 2 * unknown.0.values().sum::<usize>() > letters.len() {
            return Err(Error::Input(format!(
                "the model does not know most letters of {piece:?}: {unknown}. Use only letters \
                 that it knows, or use a model of that language"
            )));
        }
    }
    let unknown = model.vocabulary().unknown(&tokens(&[&*prompt.text, &pieces.concat()].concat()));
    if !unknown.0.is_empty() {
        tracing::warn!(
            "the model does not know these tokens, and treats them as spaces: {unknown}"
        );
    }

    let (mut speech, overlap) = (Vec::new(), (settings.cross_fade_secs * rate) as usize);
    let precision = model.precision();
    for (index, piece) in pieces.iter().enumerate() {
        tracing::info!("speaking {} of {}: {piece}", index + 1, pieces.len());
        let text = model.vocabulary().ids(&tokens(&format!("{}{piece}", prompt.text)));
        let is_short = piece.len() < SHORT.0 && known > 0;
        let new =
            piece.len() as f64 * if is_short { prompt.frames_per_byte / SHORT.1 } else { per_byte };
        let frames =
            (known + new.min(MAX_SECS * rate / hop) as usize).max(known.max(text.len()) + 1);
        let noise = noise(Key::new(settings.seed, 0, index).value(), frames, config.audio.n_mels)?;
        let utterance = Utterance::new(prompt.mel.clone(), text, noise);
        let audio = vocoder.decode(&model.synthesize(utterance, &precision)?)?;
        if !audio.iter().all(|sample| sample.is_finite()) {
            return Err(Error::Failed("the speech is not finite; lower synthesis.guidance".into()));
        }
        cross_fade(&mut speech, &audio, overlap);
        // Hold back the samples that the next piece cross-fades with.
        let held = if index + 1 < pieces.len() { overlap } else { 0 };
        let finished = speech.drain(..speech.len().saturating_sub(held));
        sink(finished.map(|sample| sample / prompt.gain).collect())?;
    }
    Ok(())
}

/// Like [`speak`], but streams the audio to a 32-bit float WAV file.
pub fn speak_to_file(
    model: &Model,
    vocoder: &Vocoder,
    text: &str,
    pace: &Pace,
    out: &Path,
) -> Result<()> {
    require_wav(out)?;
    let reference = match pace {
        Pace::Like(reference) => Some(&reference.audio),
        Pace::Seconds(_) => None,
    };
    let provenance = Provenance::new("speak").text(text).contents(reference);
    let output = Outputs::new(model.config.runtime.overwrite, reference).claim(out, &provenance)?;
    let signals = consort_dist::StopSignals::catch();
    let mut writer = output.audio(FileType::WavFloat, model.format(), None)?;
    speak_in_parts(model, vocoder, text, pace, &mut |part| {
        signals.received().map_or(Ok(()), |signal| Err(Error::Stopped(signal)))?;
        Ok(writer.write(Array1::from(part).insert_axis(Axis(0)).view())?)
    })?;
    Ok(writer.finish()?)
}

fn prompt_of(model: &Model, Reference { audio, text }: &Reference) -> Result<Prompt> {
    let (file, rate) = (AudioFile::open(audio)?, f64::from(model.format().sample_rate));
    let unusable =
        |problem: &str| Error::Input(format!("the reference {} {problem}", audio.display()));
    let too_long =
        || unusable("has over 18 s of speech; cut it to about 10 s, and its text with it");
    if file.frames_at(model.format().sample_rate) as f64 > 10.0 * MAX_REFERENCE_SECS * rate {
        return Err(too_long());
    }
    let whole = Vec::from_iter(file.read_all(model.format())?);
    let mut samples = without_silent_ends(&whole, (rate / 100.0) as usize).to_vec();
    let mut text = sentences::pieces(text, usize::MAX).concat();
    if samples.len() as f64 > MAX_REFERENCE_SECS * rate {
        return Err(too_long());
    } else if samples.len() <= model.config.audio.n_fft {
        return Err(unusable("is silent, or too short"));
    } else if text.is_empty() {
        return Err(unusable("needs a transcript"));
    }
    samples.resize(samples.len() + (PAUSE_SECS * rate) as usize, 0.0);
    text += match text.chars().last() {
        Some('。' | '！' | '？') => "",
        Some(last) if sentences::ENDS.contains(last) => " ",
        _ => ". ",
    };
    let gain = (model.config.synthesis.target_rms as f32 / rms(&samples)).max(1.0);
    let mel = spectrogram(&model.mel, samples.into_iter().map(|it| it * gain).collect())?;
    Ok(Prompt { frames_per_byte: mel.dim(0)? as f64 / text.len() as f64, mel, text, gain })
}

fn rms(samples: &[f32]) -> f32 {
    (samples.iter().map(|it| it * it).sum::<f32>() / samples.len() as f32).sqrt()
}

fn without_silent_ends(samples: &[f32], block: usize) -> &[f32] {
    let is_loud = |block: &[f32]| 20.0 * rms(block).log10() > SILENT_DB;
    match (samples.chunks(block).position(is_loud), samples.chunks(block).rposition(is_loud)) {
        (Some(first), Some(last)) => &samples[first * block..samples.len().min((last + 1) * block)],
        _ => &[],
    }
}

/// Appends `next`, whose first samples fade in as the last of `speech` fade out.
fn cross_fade(speech: &mut Vec<f32>, next: &[f32], overlap: usize) {
    let overlap = overlap.min(speech.len()).min(next.len());
    let start = speech.len() - overlap;
    for (index, (old, new)) in speech[start..].iter_mut().zip(next).enumerate() {
        *old += (new - *old) * (index as f32 + 0.5) / overlap as f32;
    }
    speech.extend(&next[overlap..]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_fade_into_each_other_as_far_as_they_reach() {
        let mut speech = Vec::new();
        cross_fade(&mut speech, &[1.0; 3], 2);
        cross_fade(&mut speech, &[5.0; 3], 2);
        assert_eq!(speech, [1.0, 2.0, 4.0, 5.0]);
        cross_fade(&mut speech, &[7.0], 0);
        assert_eq!(speech[3..], [5.0, 7.0]);
    }

    #[test]
    fn only_the_ends_lose_their_silence() {
        let samples = [0.001, 0.0, 0.5, 0.0, 0.0, 0.0, 0.0, 0.2, 0.0];
        assert_eq!(without_silent_ends(&samples, 2), &samples[2..8]);
        assert!(without_silent_ends(&[0.001; 9], 2).is_empty());
    }
}
