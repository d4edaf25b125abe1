//! Loading a Whisper model, and transcribing a clip with it by greedy decoding.

use std::path::{Path, PathBuf};

use candle_core::Device;
use consort_data::{IndexedFile, local_file, read_text, resample};
use consort_job::{Error, Result};
use consort_models::read_weights;
use ndarray::{Axis, aview1};
use serde::de::DeserializeOwned;

use super::{
    RecognitionConfig,
    network::{SAMPLE_RATE, WINDOW_SAMPLES, Whisper},
    pauses,
    tokens::{SpecialTokens, Vocabulary},
};

const SIZES: [&str; 7] =
    ["tiny", "base", "small", "medium", "large-v2", "large-v3", "large-v3-turbo"];
const MAX_JSON_BYTES: u64 = 1 << 24;
/// Decoding stops after this many tokens, and as many more for each second. Only a model that repeats itself gets there.
const TOKENS_PER_SEC: usize = 30;
/// OpenAI's rule: a clip has no speech if the model gives that over this probability, and is also unsure of its text.
const NO_SPEECH: f32 = 0.6;
const UNSURE_LOG_PROBABILITY: f32 = -1.0;

/// A Whisper model, ready to transcribe.
pub struct Recognizer {
    network: Whisper,
    special: SpecialTokens,
    vocabulary: Vocabulary,
    language: Option<String>,
    /// Where the model is from, and the language if that is fixed.
    pub(crate) identity: String,
}

/// What Whisper heard.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// The text, which may be empty.
    pub text: String,
    /// Whisper's code for the language, such as `en`.
    pub language: String,
    /// False if the text is probably made up: the model heard no speech, or repeated itself without end.
    pub is_credible: bool,
}

impl Recognizer {
    /// Loads the model, downloading it first if needed.
    pub fn open(config: &RecognitionConfig, device: &Device) -> Result<Self> {
        let name = config.model.as_deref().unwrap_or("small".as_ref());
        let is_size = !name.exists() && SIZES.iter().any(|size| name == *size);
        let folder = if is_size {
            format!("hf://openai/whisper-{}", name.display()).into()
        } else {
            name.to_owned()
        };
        let recognizer = Self::read(&folder, config.language.as_deref(), device).map_err(|error| {
            Error::Input(format!(
                "Whisper cannot be loaded from {}: {error}. --whisper takes a size ({}), a Hugging Face model folder, or hf://OWNER/MODEL",
                folder.display(),
                SIZES.join(", ")
            ))
        })?;
        recognizer
            .language
            .iter()
            .try_for_each(|code| recognizer.language_tokens(code).map(drop))?;
        Ok(recognizer)
    }

    fn read(folder: &Path, language: Option<&str>, device: &Device) -> Result<Self> {
        let (sizes, special) =
            (json(folder, "config.json")?, json(folder, "generation_config.json")?);
        let weights = read_weights(local_file(&folder.join("model.safetensors"))?)?;
        let place: PathBuf = folder.canonicalize().unwrap_or_else(|_| folder.into());
        Ok(Self {
            network: Whisper::new(&sizes, weights, device)?,
            special,
            vocabulary: Vocabulary::new(json(folder, "vocab.json")?),
            language: language.map(str::to_lowercase),
            identity: format!("{} {language:?}", place.display()),
        })
    }

    /// The prompt's tokens for a language and for the task of transcribing.
    fn language_tokens(&self, code: &str) -> Result<Vec<usize>> {
        let SpecialTokens { lang_to_id, task_to_id, .. } = &self.special;
        match lang_to_id.get(&format!("<|{code}|>")) {
            Some(&token) => {
                Ok([token].into_iter().chain(task_to_id.get("transcribe").copied()).collect())
            }
            None if lang_to_id.is_empty() && code == "en" => Ok(Vec::new()),
            None => {
                let known = Vec::from_iter(lang_to_id.keys().map(|name| code_of(name)));
                let known = if known.is_empty() { "en".into() } else { known.join(", ") };
                Err(Error::Config(format!(
                    "recognition.language (--language) is `{code}`, but this Whisper model knows: {known}"
                )))
            }
        }
    }

    /// Transcribes mono audio. The language is `recognition.language`, or else `language`, or else it is detected.
    /// Audio of over 30 s is cut at pauses.
    pub fn transcribe(
        &self,
        samples: &[f32],
        sample_rate: u32,
        language: Option<&str>,
    ) -> Result<Transcript> {
        let samples = Vec::from_iter(resample(
            aview1(samples).insert_axis(Axis(0)),
            sample_rate,
            SAMPLE_RATE,
        )?);
        let language = self.language.as_deref().or(language);
        if samples.len() <= WINDOW_SAMPLES {
            return self.transcribe_window(&samples, language);
        }
        let (mut whole, block) = (None::<Transcript>, pauses::block_len(SAMPLE_RATE));
        for blocks in pauses::clips(&pauses::levels(&samples, SAMPLE_RATE), [15.0, 30.0]) {
            let language = whole.as_ref().map(|whole| whole.language.as_str()).or(language);
            let mut part = self.transcribe_window(
                &samples[blocks.start * block..samples.len().min(blocks.end * block)],
                language,
            )?;
            if let Some(earlier) = whole {
                (part.text, part.is_credible) = (
                    format!("{} {}", earlier.text, part.text),
                    earlier.is_credible && part.is_credible,
                );
            }
            whole = Some(part);
        }
        whole.map_or_else(|| self.transcribe_window(&samples, language), Ok)
    }

    pub(crate) fn transcribe_file(&self, file: &IndexedFile) -> Result<Transcript> {
        self.transcribe(
            &file.read_mono(SAMPLE_RATE, 0, file.frames_at(SAMPLE_RATE) as usize)?,
            SAMPLE_RATE,
            None,
        )
    }

    /// `recognition.language`, or else the language of the first 30 s of `samples`, which are at 16 kHz.
    pub(super) fn language_of(&self, samples: &[f32]) -> Result<&str> {
        if let Some(language) = &self.language {
            return Ok(language);
        }
        let start = [self.special.decoder_start_token_id];
        Ok(self
            .likeliest_language(&self.network.advance(&mut self.network.listen(samples)?, &start)?))
    }

    /// `logits` are those of a transcript's first token.
    fn likeliest_language(&self, logits: &[f32]) -> &str {
        let logit = |token: usize| logits.get(token).copied().unwrap_or(f32::MIN);
        let likeliest =
            self.special.lang_to_id.iter().max_by(|a, b| logit(*a.1).total_cmp(&logit(*b.1)));
        likeliest.map_or("en", |(name, _)| code_of(name))
    }

    fn transcribe_window(&self, samples: &[f32], language: Option<&str>) -> Result<Transcript> {
        let (special, mut decoding) = (&self.special, self.network.listen(samples)?);
        let logits = self.network.advance(&mut decoding, &[special.decoder_start_token_id])?;
        let language = language.unwrap_or_else(|| self.likeliest_language(&logits)).to_owned();
        let no_speech = logits.get(special.no_timestamps_token_id.wrapping_sub(1));
        let no_speech = no_speech.map_or(0.0, |logit| (logit - log_sum(&logits)).exp());

        let mut input =
            [self.language_tokens(&language)?, vec![special.no_timestamps_token_id]].concat();
        let most = TOKENS_PER_SEC + TOKENS_PER_SEC * samples.len() / SAMPLE_RATE as usize;
        let most = most.min(self.network.max_tokens().saturating_sub(1 + input.len()));
        let (mut tokens, mut log_probability) = (Vec::new(), 0.0);
        while tokens.len() < most {
            let mut logits = self.network.advance(&mut decoding, &input)?;
            let at_start = special.begin_suppress_tokens.iter().filter(|_| tokens.is_empty());
            for &token in special.suppress_tokens.iter().chain(at_start) {
                logits.get_mut(token).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
            }
            let best = (0..logits.len())
                .rev()
                .max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
                .unwrap_or(0);
            log_probability += logits[best] - log_sum(&logits);
            if best == special.eos_token_id {
                break;
            }
            tokens.push(best);
            input = vec![best];
        }
        let is_unsure = log_probability / (tokens.len() + 1) as f32 <= UNSURE_LOG_PROBABILITY;
        let is_credible = tokens.len() < most && !(no_speech > NO_SPEECH && is_unsure);
        Ok(Transcript { text: self.vocabulary.text(&tokens), language, is_credible })
    }
}

fn code_of(token: &str) -> &str {
    token.trim_matches(['<', '|', '>'])
}

fn log_sum(logits: &[f32]) -> f32 {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    most + logits.iter().map(|logit| (logit - most).exp()).sum::<f32>().ln()
}

fn json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    let text = read_text(&local_file(&folder.join(name))?, MAX_JSON_BYTES)?;
    serde_json::from_str(&text).map_err(|problem| Error::Input(format!("{name}: {problem}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logits_are_those_of_transformers_and_decode_greedily() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recipes/fixtures/whisper");
        let recognizer = Recognizer::read(&folder, None, &Device::Cpu).unwrap();
        let (tokens, expected): (Vec<usize>, Vec<f32>) = json(&folder, "expected.json").unwrap();
        let chirp = Vec::from_iter(
            (0..40_000).map(|at| (0.3 * (f64::from(at).powi(2) * 2e-5).sin()) as f32),
        );
        let mut decoding = recognizer.network.listen(&chirp).unwrap();
        let found = recognizer.network.advance(&mut decoding, &tokens).unwrap();
        assert!(
            found.len() == expected.len()
                && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 2e-5),
            "{found:?}"
        );
        assert_eq!(recognizer.transcribe(&chirp, SAMPLE_RATE, None).unwrap().text, "ab cab.");
        let mut decoding = recognizer.network.listen(&chirp[..20_000]).unwrap();
        let other = recognizer.network.advance(&mut decoding, &tokens).unwrap();
        assert!(
            other.iter().zip(&expected).any(|(a, b)| (a - b).abs() > 1e-3),
            "the fixture ignores the audio"
        );
    }
}
