//! Synthesising text of any length in the voice of a reference recording.

use candle_core::{DType, Device, Tensor};
use consort_data::Key;
use consort_job::{Error, InferencePrecision, Result};
use consort_models::Utterance;

use super::{
    Model, Reference, Vocoder,
    model::{noise, spectrogram},
    sentences,
};

/// The longest audio generated at once, including the reference.
const MAX_SECS: f64 = 22.0;
/// `(bytes, speed)`: a piece of text under `bytes` long is spoken at `speed`, since a lone word takes longer per byte.
const SHORT: (usize, f64) = (10, 0.3);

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
    speak_in_parts((model, vocoder, &model.precision()), text, pace, &mut |part| {
        speech.extend(part);
        Ok(())
    })?;
    Ok(speech)
}

/// Like [`speak`], but in constant memory: `sink` receives the samples in order.
pub(super) fn speak_in_parts(
    (model, vocoder, precision): (&Model, &Vocoder, &InferencePrecision),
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
    check_letters(model, &prompt.text, &pieces)?;

    let (mut speech, overlap) = (Vec::new(), (settings.cross_fade_secs * rate) as usize);
    for (index, piece) in pieces.iter().enumerate() {
        match pieces.len() {
            1 => tracing::info!("speaking: {piece}"),
            all => tracing::info!("speaking part {} of {all}: {piece}", index + 1),
        }
        let text = model.vocabulary().ids(&tokens(&format!("{}{piece}", prompt.text)));
        let is_short = piece.len() < SHORT.0 && known > 0;
        let new =
            piece.len() as f64 * if is_short { prompt.frames_per_byte / SHORT.1 } else { per_byte };
        let frames = (known.saturating_sub(1) + new.min(MAX_SECS * rate / hop) as usize)
            .max(known.max(text.len()) + 1);
        let noise = noise(Key::new(settings.seed, 0, index).value(), frames, config.audio.n_mels)?;
        let utterance = Utterance::new(prompt.mel.clone(), text, noise);
        let audio = decode(vocoder, &model.synthesize(utterance, precision)?)?;
        cross_fade(&mut speech, &audio, overlap);
        // Hold back the samples that the next piece cross-fades with.
        let held = if index + 1 < pieces.len() { overlap } else { 0 };
        let finished = speech.drain(..speech.len().saturating_sub(held));
        sink(finished.map(|sample| sample / prompt.gain).collect())?;
    }
    Ok(())
}

fn prompt_of(model: &Model, Reference { samples, text, .. }: &Reference) -> Result<Prompt> {
    let (mel, gain) = amplified_mel(model, samples)?;
    // Upstream counts the whole hops, which is one frame less than the spectrogram has.
    let frames_per_byte = (mel.dim(0)? - 1) as f64 / text.len() as f64;
    Ok(Prompt { frames_per_byte, mel, text: text.clone(), gain })
}

/// The spectrogram of `samples`, amplified to `synthesis.target_rms` if they are quieter, and that gain.
pub(super) fn amplified_mel(model: &Model, samples: &[f32]) -> Result<(Tensor, f32)> {
    let rms =
        (samples.iter().map(|sample| sample * sample).sum::<f32>() / samples.len() as f32).sqrt();
    let gain = (model.config.synthesis.target_rms as f32 / rms.max(1e-6)).max(1.0);
    Ok((spectrogram(&model.mel, samples.iter().map(|sample| sample * gain).collect())?, gain))
}

/// Refuses `pieces` of text that the model mostly cannot read, and warns of its other unknown tokens.
pub(super) fn check_letters(model: &Model, prompt: &str, pieces: &[String]) -> Result<()> {
    let tokens = |text: &str| model.config.text.tokenizer.tokens(text);
    for piece in pieces {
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
    let unknown = model.vocabulary().unknown(&tokens(&[prompt, &pieces.concat()].concat()));
    if !unknown.0.is_empty() {
        tracing::warn!(
            "the model does not know these tokens, and treats them as spaces: {unknown}"
        );
    }
    Ok(())
}

/// Decodes a spectrogram that the model has generated.
pub(super) fn decode(vocoder: &Vocoder, mel: &Tensor) -> Result<Vec<f32>> {
    let audio = vocoder.decode(mel)?;
    match audio.iter().all(|sample| sample.is_finite()) {
        true => Ok(audio),
        false => Err(Error::Failed("the speech is not finite; lower synthesis.guidance".into())),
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
}
