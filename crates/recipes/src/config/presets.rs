//! The configs that are built in.

use super::{Kind, Layer};
use crate::{Error, Result};

macro_rules! presets {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!("../../presets/", $name, ".toml")))),*]
    };
}

/// A built-in config. The separator `small` and the synthesiser `f5_tiny` learn on a CPU. The others
/// are published models: `mdx23c`, `htdemucs`, `bs_roformer`, `mel_band_roformer`, `scnet`,
/// `f5_v1_base`, `f5_v1_small`, `f5_base` and `f5_small`.
pub fn preset(name: &str) -> Result<Layer> {
    let presets = presets! {
        "mdx23c" "htdemucs" "bs_roformer" "mel_band_roformer" "scnet" "small"
        "f5_v1_base" "f5_v1_small" "f5_base" "f5_small" "f5_tiny"
    };
    let Some((_, text)) = presets.iter().find(|(known, _)| *known == name) else {
        let known = presets.map(|(name, _)| name).join(", ");
        return Err(Error::Config(format!("there is no preset `{name}`; use one of: {known}")));
    };
    Layer::toml(Kind::Preset, &format!("preset {name}"), text)
}
