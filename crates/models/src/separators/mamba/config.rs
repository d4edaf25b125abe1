//! The config of BS-Mamba2, with MSST's key names and defaults.

use candle_core::Device;
use consort_ops::section;
use serde::{Deserialize, Serialize};

use super::{EXPANSION, HEAD_SIZE};
use crate::{
    Architecture, Built, Result, SeparatorShape,
    separators::roformer::{FixedBands, RoformerConfig},
    setting::{check_multiple, check_ranges},
};

/// The layers of BS-Mamba2's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MambaModules {
    /// Transformers on both axes, as in BS-RoFormer.
    Transformer,
    /// Mamba-2 on both axes.
    Mamba2,
    /// Mamba-2 along time, and a transformer across the bands.
    Mamba2Roformer,
}

section! {
    /// The config of BS-Mamba2.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct BsMamba2Config {
        /// The sizes, the STFT and the loss.
        #[serde(flatten)]
        pub network: RoformerConfig = RoformerConfig::default(),
        /// The layers of each block: `mamba2`, `transformer`, or `mamba2-roformer` for Mamba-2 along time only. Mamba-2
        /// needs a `dim` that is a multiple of 16, and ignores the keys of attention and dropout.
        pub module_type: MambaModules = MambaModules::Transformer,
        /// Layers in each block's time transformer, if it has one, from 0 to 16.
        pub time_module_depth: usize = 1,
        /// Layers in each block's frequency (band) transformer, if it has one, from 0 to 16.
        pub freq_module_depth: usize = 1,
        /// The bands.
        #[serde(flatten)]
        pub bands: FixedBands = FixedBands::default(),
    }
}

impl Architecture for BsMamba2Config {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        self.check(shape.chunk_samples)?;
        Ok(Box::new(super::build(self, shape, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        self.network.check(chunk_samples)?;
        check_ranges([
            ("time_module_depth", self.time_module_depth, 0..=16),
            ("freq_module_depth", self.freq_module_depth, 0..=16),
        ])?;
        if self.module_type != MambaModules::Transformer {
            check_multiple("dim", self.network.dim, HEAD_SIZE / EXPANSION)?;
        }
        self.bands.check(&self.network)
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }
}
