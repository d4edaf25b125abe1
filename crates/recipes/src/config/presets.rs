//! The configs that are built in.

use super::{Kind, Layer};
use crate::{Error, Result};

macro_rules! presets {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*]
    };
}

/// A built-in config. `demo` and `small` (separators), `f5_tiny`, `hifigan_small` and `pase_small` learn on a
/// CPU. The others are published models: `mdx23c`, `htdemucs`, `bs_roformer`, `mel_band_roformer`,
/// `scnet`, `f5_v1_base`, `f5_v1_small`, `f5_base`, `f5_small`, `hifigan`, `pase` and `pase_plus`.
pub fn preset(name: &str) -> Result<Layer> {
    let presets = presets! {
        "mdx23c" "htdemucs" "bs_roformer" "mel_band_roformer" "scnet" "small" "demo"
        "f5_v1_base" "f5_v1_small" "f5_base" "f5_small" "f5_tiny" "hifigan" "hifigan_small"
        "pase" "pase_plus" "pase_small"
    };
    let Some((_, text)) = presets.iter().find(|(known, _)| *known == name) else {
        let known = presets.map(|(name, _)| name).join(", ");
        return Err(Error::Config(format!("there is no preset `{name}`; use one of: {known}")));
    };
    Layer::toml(Kind::Preset, &format!("preset {name}"), text)
}
