//! Speech recognition with Whisper: transcribing recordings, and scoring speech by its error rates.

#[cfg(feature = "speech")]
mod dataset;
#[cfg(feature = "speech")]
pub(crate) mod errors;
#[cfg(feature = "speech")]
mod network;
#[cfg(feature = "speech")]
pub(crate) mod pauses;
#[cfg(feature = "speech")]
mod recognizer;
#[cfg(feature = "speech")]
mod tokens;

use std::path::PathBuf;

use consort_job::config::section;

#[cfg(feature = "speech")]
pub use self::{
    dataset::{DatasetOptions, DatasetSummary, transcribe},
    recognizer::{Recognizer, Transcript},
};

section! {
    /// The `recognition` section.
    RecognitionConfig {
        /// Whisper model: a size such as `base` or `large-v3-turbo`, a Hugging Face model folder, or `hf://OWNER/MODEL`.
        /// If it is set, validation gives error rates and the doctor checks texts. Unset, `small` where one is needed.
        model: Option<PathBuf> = None,
        /// Language of the speech, as Whisper's code for it, such as `en`. Unset, it is detected.
        language: Option<String> = None,
    }
}

impl RecognitionConfig {
    /// Whether validation needs Whisper, given `validation.metric`.
    pub(crate) fn is_wanted(&self, metric: Option<&str>) -> bool {
        let name = metric.map(|metric| metric.trim_start_matches("ema/"));
        self.model.is_some() || matches!(name, Some("wer" | "cer"))
    }

    pub(crate) fn set_every_key(&mut self) {
        (self.model, self.language) = (Some(PathBuf::new()), Some(String::new()));
    }
}
