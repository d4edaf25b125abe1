//! The interface through which training and inference use a family of separators, built in or user-defined.

use std::{collections::BTreeMap, sync::Arc};

use candle_core::Device;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{Error, LossStft, Result, Separator, SeparatorShape};

/// The result of building a separator.
pub type Built = Result<Box<dyn Separator>, Box<dyn std::error::Error + Send + Sync>>;

/// The config of a [`Separator`]. Its fields are the keys of a config's `model` section.
pub trait Architecture: Send + Sync + 'static {
    /// Builds the network on `device`, with initial weights that depend on `seed` alone.
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built;

    /// [`Self::build`] for these stems. Only a network whose weights are named after its stems needs its own.
    fn build_for(
        &self,
        _stems: &[String],
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> Built {
        self.build(shape, seed, device)
    }

    /// Whether the network takes chunks of this many samples.
    fn takes(&self, _samples: usize) -> bool {
        true
    }

    /// Returns an error for an invalid key or chunk length. By default it only checks [`Self::takes`].
    fn check(&self, samples: usize) -> Result<()> {
        let problem = || "this length is not supported".into();
        self.takes(samples)
            .then_some(())
            .ok_or_else(|| Error::ChunkSize { samples, problem: problem() })
    }

    /// The step between valid chunk lengths, if they are evenly spaced from a minimum upwards.
    fn chunk_step(&self) -> Option<usize> {
        None
    }

    /// The default STFT of the spectral losses.
    fn loss_stft(&self) -> LossStft {
        LossStft::new(4096, 1024)
    }
}

/// An [`Architecture`] that can be serialised into a run's saved config.
pub trait Settings: Architecture + erased_serde::Serialize {}

impl<A: Architecture + Serialize> Settings for A {}
erased_serde::serialize_trait_object!(Settings);

/// A family of separators: one value of `model.type`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Family {
    /// The value of `model.type` that selects this family.
    pub name: &'static str,
    /// Parses a `model` section without its `type`, filling in defaults.
    pub parse: fn(Value) -> serde_json::Result<Arc<dyn Settings>>,
    /// The default settings.
    pub defaults: fn() -> Arc<dyn Settings>,
    /// The name and the TOML of each preset.
    pub presets: &'static [(&'static str, &'static str)],
    /// How the family appears in MSST's configs; `None` if MSST lacks it.
    pub msst: Option<MsstKeys>,
    /// Whether the network gives only one stem, as one that restores audio does.
    pub has_one_stem: bool,
    /// Small `model` sections in JSON, for the tests that cover every family. `xtask`'s GPU check trains the first.
    pub test_cases: &'static [&'static str],
    /// The name of the loss that `xtask`'s GPU check and conformance tests train this family with.
    pub test_loss: &'static str,
}

impl Family {
    /// The family whose `model` section is `A`.
    pub const fn of<A>(name: &'static str) -> Self
    where
        A: Architecture + Default + Serialize + DeserializeOwned,
    {
        Self {
            name,
            parse: |section| {
                let mut keys = serde_json::to_value(A::default())?;
                section
                    .as_object()
                    .into_iter()
                    .flatten()
                    .for_each(|(key, value)| keys[key] = value.clone());
                Ok(Arc::new(serde_json::from_value::<A>(keys)?))
            },
            defaults: || Arc::new(A::default()),
            presets: &[],
            msst: None,
            has_one_stem: false,
            test_cases: &[],
            test_loss: "mse",
        }
    }
}

/// A family's keys in MSST's configs.
#[derive(Clone, Copy, Debug)]
pub struct MsstKeys {
    /// Where the config keeps the constructor's arguments.
    pub layout: MsstLayout,
    /// The section that MSST passes to the constructor.
    pub section: &'static str,
    /// Arguments that identify this family. A config that names no model type gets the first family with the most.
    pub telling: &'static [&'static str],
    /// Arguments that Consort accepts but ignores. A final `*` matches any suffix.
    pub inert: &'static [&'static str],
    /// Arguments for which Consort supports only one value, with that value in JSON.
    pub fixed: &'static [(&'static str, &'static str)],
    /// Arguments that must be exported as Python tuples.
    pub tuples: &'static [&'static str],
    /// Whether MSST trains with the network's built-in loss unless given `--use_standard_loss`.
    pub has_own_loss: bool,
    /// Whether upstream's network always uses activation checkpointing, which its configs' batch sizes then need.
    pub always_recomputes: bool,
    /// Returns the extra keys that an exported config needs. It may also remove entries from `MsstModel::arguments`.
    pub export: fn(&mut MsstModel) -> Value,
}

impl MsstKeys {
    /// The usual case: the `model` section is the constructor's arguments.
    pub const USUAL: Self = Self {
        layout: MsstLayout::Arguments,
        section: "model",
        telling: &[],
        inert: &[],
        fixed: &[],
        tuples: &[],
        has_own_loss: false,
        always_recomputes: false,
        export: |_| Value::Null,
    };
}

/// Where MSST finds a model's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MsstLayout {
    /// MSST passes the `model` section to the constructor.
    Arguments,
    /// The model looks up its keys in `model` and `audio`, and ignores any others.
    LookedUp,
    /// The value of `model` names the section that holds the arguments, and `training.segment` sets the chunk length.
    NamedSection,
}

/// A model that is being exported to an MSST config.
#[derive(Debug)]
pub struct MsstModel<'a> {
    /// The `model` section, without `type`.
    pub arguments: BTreeMap<String, Value>,
    /// The stems that the model estimates.
    pub stems: &'a [String],
    /// The number of audio channels.
    pub channels: usize,
    /// The sample rate, in hertz.
    pub sample_rate: u32,
    /// The chunk length for inference, in samples.
    pub chunk_samples: usize,
}
