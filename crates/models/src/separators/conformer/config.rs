//! The configs of BS-Conformer and Mel-Band Conformer, with MSST's key names and defaults.

use candle_core::Device;
use consort_ops::section;
use serde::{Deserialize, Serialize};

use crate::{
    Architecture, Built, Result, SeparatorShape,
    separators::roformer::{Design, FixedBands, MelBands, RoformerConfig, RoformerOptions},
    setting::{check_odd, check_ranges},
};

section! {
    /// The layers of a Conformer's blocks.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct ConformerLayers {
        /// Conformer layers along time in each block, from 0 to 16.
        pub time_conformer_depth: usize = 2,
        /// Conformer layers across the bands in each block, from 0 to 16.
        pub freq_conformer_depth: usize = 2,
        /// Linear-attention layers at the start of each block, up to 16. 0 omits them.
        pub linear_conformer_depth: usize = 0,
        /// Hidden size of the feed-forward networks, as a multiple of `dim`, from 1 to 16.
        pub ff_mult: usize = 4,
        /// Channels of the convolution modules, as a multiple of `dim`, from 1 to 16.
        pub conv_expansion_factor: usize = 2,
        /// Kernel size of the convolution modules, in frames or bands: odd, from 1 to 255.
        pub conv_kernel_size: usize = 31,
        /// Dropout probability after each convolution module, from 0 to 0.99. Unset, `ff_dropout`.
        pub conv_dropout: Option<f64> = None,
    }
}

section! {
    /// The config of BS-Conformer, whose bands do not overlap.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct BsConformerConfig {
        /// The sizes, the STFT and the loss.
        #[serde(flatten)]
        pub network: RoformerConfig = RoformerConfig::default(),
        /// The options that the RoFormers have too.
        #[serde(flatten)]
        pub options: RoformerOptions = RoformerOptions::default(),
        /// The layers of each block.
        #[serde(flatten)]
        pub layers: ConformerLayers = ConformerLayers::default(),
        /// The bands.
        #[serde(flatten)]
        pub bands: FixedBands = FixedBands::default(),
    }
}

section! {
    /// The config of Mel-Band Conformer, whose bands overlap as mel filters do.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct MelBandConformerConfig {
        /// The sizes, the STFT and the loss.
        #[serde(flatten)]
        pub network: RoformerConfig = RoformerConfig::of_mel_bands(),
        /// The options that the RoFormers have too.
        #[serde(flatten)]
        pub options: RoformerOptions = RoformerOptions::default(),
        /// The layers of each block.
        #[serde(flatten)]
        pub layers: ConformerLayers = ConformerLayers::default(),
        /// The bands.
        #[serde(flatten)]
        pub bands: MelBands = MelBands::default(),
    }
}

impl ConformerLayers {
    fn check(&self) -> Result<()> {
        check_ranges([
            ("time_conformer_depth", self.time_conformer_depth, 0..=16),
            ("freq_conformer_depth", self.freq_conformer_depth, 0..=16),
            ("linear_conformer_depth", self.linear_conformer_depth, 0..=16),
            ("ff_mult", self.ff_mult, 1..=16),
            ("conv_expansion_factor", self.conv_expansion_factor, 1..=16),
            ("conv_kernel_size", self.conv_kernel_size, 1..=255),
        ])?;
        check_ranges([("conv_dropout", self.conv_dropout.unwrap_or(0.0), 0.0..=0.99)])?;
        check_odd("conv_kernel_size", self.conv_kernel_size)
    }
}

impl Architecture for BsConformerConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        self.check(shape.chunk_samples)?;
        let design = Design::new(&self.network, &self.options, self.bands.bins());
        Ok(Box::new(super::build(design, &self.layers, shape, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        self.network.check(chunk_samples)?;
        self.options.check().and(self.layers.check()).and(self.bands.check(&self.network))
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }
}

impl Architecture for MelBandConformerConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        self.check(shape.chunk_samples)?;
        let mut design = Design::new(&self.network, &self.options, self.bands.bins(&self.network));
        (design.is_mel, design.loss.hops_quarter_windows) = (true, true);
        Ok(Box::new(super::build(design, &self.layers, shape, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        self.network.check(chunk_samples)?;
        self.options.check().and(self.layers.check()).and(self.bands.check(&self.network))
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }
}
