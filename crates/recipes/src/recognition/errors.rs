//! Word and character error rates, and scoring a validation set by them.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use candle_core::Device;
use consort_job::Result;
use consort_train::{Metrics, Settings};
use strsim::generic_levenshtein;
use unicode_normalization::{UnicodeNormalization, char::is_combining_mark};

use super::{RecognitionConfig, Recognizer, Transcript};

/// Each error rate, and the item's count that weights it in the mean.
const RATES: [[&str; 2]; 2] = [["wer", "words"], ["cer", "characters"]];

/// The words of `text` in lower case, without punctuation. Each Chinese or Japanese character is a word.
pub(crate) fn words(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    for letter in text.nfkc().flat_map(char::to_lowercase) {
        match letter {
            '\'' | '’' => {}
            '\u{3041}'..='\u{9fff}' => spaced.extend([' ', letter, ' ']),
            _ if letter.is_alphanumeric() || is_combining_mark(letter) => spaced.push(letter),
            _ => spaced.push(' '),
        }
    }
    spaced.split_whitespace().map(String::from).collect()
}

/// The letters and digits of [`words`].
pub(crate) fn letters(text: &str) -> Vec<char> {
    words(text).concat().chars().collect()
}

/// The error rates of `heard`, with the counts of `said`. Empty if `said` has no word.
fn error_rates(said: &str, heard: &str) -> Metrics {
    let ([said_words, heard_words], [said, heard]) =
        ([said, heard].map(words), [said, heard].map(letters));
    let counts = [
        [generic_levenshtein(&said_words, &heard_words), said_words.len()],
        [generic_levenshtein(&said, &heard), said.len()],
    ];
    let scores = RATES.into_iter().zip(counts).filter(|_| !said.is_empty());
    scores
        .flat_map(|([rate, count], [edits, len])| {
            [(rate.into(), edits as f64 / len as f64), (count.into(), len as f64)]
        })
        .collect()
}

/// Turns the mean error rates into those of all texts together, as is usual.
pub(crate) fn pool(means: &mut Metrics, by_item: &[Metrics]) {
    for [rate, count] in RATES {
        let items = by_item.iter().filter_map(|scores| scores.get(rate).zip(scores.get(count)));
        let (edits, len) =
            items.fold((0.0, 0.0), |sums, (rate, len)| (sums.0 + rate * len, sums.1 + len));
        if means.remove(count).is_some() {
            means.insert(rate.into(), edits / len);
        }
    }
}

/// Scores made speech against each validation item's original recording.
pub(crate) struct Listener {
    pub(crate) recognizer: Recognizer,
    originals: Mutex<HashMap<usize, Transcript>>,
}

impl Listener {
    /// `None` unless the config asks for error rates.
    pub(crate) fn open(
        config: &RecognitionConfig,
        trainer: &Settings,
        device: &Device,
    ) -> Result<Option<Self>> {
        let is_wanted = config.is_wanted(trainer.validation.metric.as_deref());
        let recognizer = is_wanted.then(|| Recognizer::open(config, device)).transpose()?;
        Ok(recognizer.map(|recognizer| Self { recognizer, originals: Mutex::default() }))
    }

    /// The error rates of `made`, in the language of the item's `original`. Without a `text`, the original's counts.
    pub(crate) fn score(
        &self,
        (item, text): (usize, Option<&str>),
        original: impl FnOnce(&Recognizer) -> Result<Transcript>,
        (made, sample_rate): (&[f32], u32),
    ) -> Result<Metrics> {
        let originals = || self.originals.lock().unwrap_or_else(PoisonError::into_inner);
        let known = originals().get(&item).cloned();
        let original = known.map_or_else(|| original(&self.recognizer), Ok)?;
        let heard = match made.iter().all(|sample| sample.is_finite()) {
            true => self.recognizer.transcribe(made, sample_rate, Some(&original.language))?.text,
            false => String::new(),
        };
        let scores = error_rates(text.unwrap_or(&original.text), &heard);
        originals().insert(item, original);
        Ok(scores)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_punctuation_are_no_errors_and_long_texts_count_more() {
        assert_eq!(
            words("It’s ÉTE\u{301}, re-done: 你好!"),
            ["its", "été", "re", "done", "你", "好"]
        );
        let by_item = [
            error_rates("One, two three.", "one too three"),
            error_rates("No", "no no no"),
            error_rates("…", "a"),
        ];
        assert_eq!((by_item[0]["cer"], by_item[1]["wer"], by_item[2].len()), (1.0 / 11.0, 2.0, 0));
        let mut means = by_item[0].clone();
        pool(&mut means, &by_item);
        assert_eq!(Vec::from_iter(means), [("cer".into(), 5.0 / 13.0), ("wer".into(), 0.75)]);
    }
}
