//! Telling from its settings which recipe a job is for.

use crate::{Error, Result, config::Layer, pretraining, voice};

/// A kind of job, each with a module and a config of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recipe {
    Separation,
    Speech,
    Voice,
    Pretraining,
}

impl Recipe {
    /// That of the last `model.type` in `layers`, or of a key that only one upstream has.
    /// No key is checked.
    pub(crate) fn of(layers: &[Layer]) -> Self {
        Self::named_in(layers).unwrap_or(Self::Separation)
    }

    fn named_in(layers: &[Layer]) -> Option<Self> {
        let mut entries = layers.iter().flat_map(|layer| &layer.entries).rev();
        entries.find_map(|entry| match (entry.key.as_str(), entry.value.as_str()) {
            ("model.type", Some("f5")) => Some(Self::Speech),
            ("model.type", Some("hifigan")) => Some(Self::Voice),
            ("model.type", Some("pase")) => Some(Self::Pretraining),
            ("model.type", _) => Some(Self::Separation),
            #[cfg(feature = "speech")]
            (key, _) if crate::speech::is_sign(key) => Some(Self::Speech),
            (key, _) if voice::is_sign(key) => Some(Self::Voice),
            (key, _) if pretraining::is_sign(key) => Some(Self::Pretraining),
            _ => None,
        })
    }

    /// Refuses `layers` that are for another recipe.
    pub(crate) fn expect(self, layers: &[Layer]) -> Result<()> {
        let Some(other) = Self::named_in(layers).filter(|&it| it != self) else { return Ok(()) };
        let ([own, _], [model, commands]) = (self.about(), other.about());
        Err(Error::Config(format!(
            "this job is for {own}, and not for {model}; config, train, export and {commands} take that"
        )))
    }

    /// Its models, and the command that runs them.
    fn about(self) -> [&'static str; 2] {
        match self {
            Self::Separation => ["separators", "separate"],
            Self::Speech => ["F5-TTS", "speak"],
            Self::Voice => ["HiFi-GAN", "convert"],
            Self::Pretraining => ["PASE", "embed"],
        }
    }
}
