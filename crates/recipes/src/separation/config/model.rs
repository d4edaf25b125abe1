//! The `model` section: the families that Consort has, and building one.

use candle_core::Device;
use consort_models::{
    BsRoformerConfig, Demucs, HDemucsConfig, HtDemucsConfig, Mdx23c, Mdx23cConfig,
    MelBandRoformerConfig, Roformer, Scnet, ScnetConfig, Separator, SeparatorShape,
};
use serde::{Deserialize, Serialize};

use super::CustomModel;
use crate::Result;

/// The `model` section: its `type`, and that architecture's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum ModelConfig {
    /// `mdx23c`.
    Mdx23c(Mdx23cConfig),
    /// `htdemucs`.
    #[serde(rename = "htdemucs")]
    HtDemucs(HtDemucsConfig),
    /// `hdemucs`.
    #[serde(rename = "hdemucs")]
    HDemucs(HDemucsConfig),
    /// `bs_roformer`.
    BsRoformer(BsRoformerConfig),
    /// `mel_band_roformer`.
    MelBandRoformer(MelBandRoformerConfig),
    /// `scnet`.
    Scnet(ScnetConfig),
    /// `custom`, from [`Config::with_architecture`](super::Config::with_architecture).
    #[serde(skip_deserializing)]
    Custom(CustomModel),
}

impl Default for ModelConfig {
    fn default() -> Self {
        Self::Mdx23c(Mdx23cConfig::default())
    }
}

impl ModelConfig {
    pub(crate) const TYPES: [&str; 6] =
        ["mdx23c", "htdemucs", "hdemucs", "bs_roformer", "mel_band_roformer", "scnet"];

    /// The defaults of one of [`ModelConfig::TYPES`].
    pub(super) fn of_type(name: &str) -> Option<Self> {
        Some(match name {
            "mdx23c" => Self::default(),
            "htdemucs" => Self::HtDemucs(HtDemucsConfig::default()),
            "hdemucs" => Self::HDemucs(HDemucsConfig::default()),
            "bs_roformer" => Self::BsRoformer(BsRoformerConfig::default()),
            "mel_band_roformer" => Self::MelBandRoformer(MelBandRoformerConfig::default()),
            "scnet" => Self::Scnet(ScnetConfig::default()),
            _ => return None,
        })
    }

    /// For [`Schema::example`](crate::config::Schema::example).
    pub(super) fn set_every_key(&mut self) {
        if let Self::HtDemucs(HtDemucsConfig { network, .. })
        | Self::HDemucs(HDemucsConfig { network, .. }) = self
        {
            network.channels_time = Some(0);
        }
    }

    /// Refuses the first setting that the model cannot take, or a length that it cannot.
    pub(super) fn check(&self, samples: usize) -> consort_models::Result<()> {
        match self {
            Self::Mdx23c(model) => model.check(samples),
            Self::HtDemucs(model) => model.check(samples),
            Self::HDemucs(model) => model.check(samples),
            Self::BsRoformer(model) => model.check(samples),
            Self::MelBandRoformer(model) => model.check(samples),
            Self::Scnet(model) => model.check(samples),
            Self::Custom(model) if model.architecture.takes(samples) => Ok(()),
            Self::Custom(_) => {
                let problem = "the model does not take that".into();
                Err(consort_models::Error::ChunkSize { samples, problem })
            }
        }
    }

    /// The lengths that it takes, from `longest`, which must be one, down.
    pub(crate) fn chunk_sizes(&self, longest: usize) -> Box<dyn Iterator<Item = usize> + '_> {
        let (lengths, takes) =
            ((1..=longest).rev(), |samples: &usize| self.check(*samples).is_ok());
        match self {
            Self::Mdx23c(model) => {
                let frames = model.scale[0].saturating_pow(model.num_scales as u32);
                let period = model.hop_length.saturating_mul(frames).max(1);
                Box::new(lengths.step_by(period).take_while(takes))
            }
            Self::Custom(_) => Box::new(lengths.filter(takes)),
            // The others take every length from some least one on.
            _ => {
                let (mut refused, mut least) = (0, longest);
                while refused + 1 < least {
                    let middle = refused.midpoint(least);
                    *if takes(&middle) { &mut least } else { &mut refused } = middle;
                }
                Box::new((least..=longest).rev())
            }
        }
    }

    /// The network, with initial weights that depend on `seed` alone.
    pub(crate) fn build(
        &self,
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> Result<Box<dyn Separator>> {
        Ok(match self {
            Self::Mdx23c(it) => Box::new(Mdx23c::new(it, shape, seed, device)?),
            Self::HtDemucs(it) => Box::new(Demucs::hybrid_transformer(it, shape, seed, device)?),
            Self::HDemucs(it) => Box::new(Demucs::hybrid(it, shape, seed, device)?),
            Self::BsRoformer(it) => Box::new(Roformer::band_split(it, shape, seed, device)?),
            Self::MelBandRoformer(it) => Box::new(Roformer::mel_band(it, shape, seed, device)?),
            Self::Scnet(it) => Box::new(Scnet::new(it, shape, seed, device)?),
            Self::Custom(it) => it.build(shape, seed, device)?,
        })
    }
}
