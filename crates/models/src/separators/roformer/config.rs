//! The configs of BS-RoFormer and Mel-Band RoFormer, with MSST's key names and defaults.

use candle_core::Device;
use consort_ops::section;
use serde::{Deserialize, Serialize};

use super::{FixedBands, MelBands};
use crate::{
    Architecture, Built, Result, SeparatorShape,
    layers::TransformerSizes,
    setting::{check_chunk, check_multiple, check_ranges},
};

section! {
    /// The keys that the RoFormers share with the Conformers and BS-Mamba2.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct RoformerConfig {
        /// Hidden size: features per band and frame, from 1 to 4096.
        pub dim: usize = 192,
        /// Number of blocks, each with layers along time and across the frequency bands, from 1 to 128.
        pub depth: usize = 6,
        /// Size of each attention head: even, from 2 to 1024.
        pub dim_head: usize = 64,
        /// Attention heads per layer, from 1 to 128.
        pub heads: usize = 8,
        /// Dropout probability of the attention weights and the attention output, from 0 to 0.99.
        pub attn_dropout: f64 = 0.0,
        /// Dropout probability inside and after each feed-forward network, from 0 to 0.99.
        pub ff_dropout: f64 = 0.0,
        /// FFT size of the model's STFT, in samples: even, from 4 to 65536.
        pub stft_n_fft: usize = 2048,
        /// STFT hop length, in samples, from 1 to `stft_win_length / 2`.
        pub stft_hop_length: usize = 512,
        /// STFT Hann window length, in samples, from 4 to `stft_n_fft`.
        pub stft_win_length: usize = 2048,
        /// Whether the STFT is divided by the square root of `stft_n_fft`.
        pub stft_normalized: bool = false,
        /// Linear layers in each band's mask estimator, from 1 to 16. Mel-Band RoFormer adds one more.
        pub mask_estimator_depth: usize = 2,
        /// Weight of the multi-resolution STFT term in the model's built-in loss, from 0 to 1e6.
        pub multi_stft_resolution_loss_weight: f64 = 1.0,
        /// Window lengths of the built-in loss's STFTs, in samples, 2 to 65536. Any above `stft_n_fft` must be even.
        pub multi_stft_resolutions_window_sizes: Vec<usize> = vec![4096, 2048, 1024, 512, 256],
        /// Hop length of the built-in loss's STFTs, in samples, from 1 to `stft_n_fft`.
        pub multi_stft_hop_size: usize = 147,
        /// Whether each STFT of the built-in loss is divided by the square root of its FFT size.
        pub multi_stft_normalized: bool = false,
    }
}

section! {
    /// The options that the RoFormers and the Conformers share.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct RoformerOptions {
        /// Whether the outputs of all earlier blocks are added to each block's input.
        pub skip_connection: bool = false,
        /// Whether the DC (0 Hz) bin of each estimated stem is set to zero.
        pub zero_dc: bool = true,
        /// Hidden size of the mask estimators, as a multiple of `dim`, from 1 to 16.
        pub mlp_expansion_factor: usize = 4,
    }
}

section! {
    /// The layers of a RoFormer's blocks.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct TransformerLayers {
        /// Layers in each block's time transformer, from 0 to 16.
        pub time_transformer_depth: usize = 2,
        /// Layers in each block's frequency (band) transformer, from 0 to 16.
        pub freq_transformer_depth: usize = 2,
        /// Linear-attention layers at the start of each block, up to 16. 0 omits them.
        pub linear_transformer_depth: usize = 0,
        /// Whether attention has the polar position embedding (PolarFormer) in place of the rotary one. It then drops no
        /// attention weights.
        pub use_pope: bool = false,
    }
}

section! {
    /// The config of BS-RoFormer, whose bands do not overlap.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct BsRoformerConfig {
        /// The sizes, the STFT and the loss.
        #[serde(flatten)]
        pub network: RoformerConfig = RoformerConfig::default(),
        /// The options that the Conformers have too.
        #[serde(flatten)]
        pub options: RoformerOptions = RoformerOptions::default(),
        /// The layers of each block.
        #[serde(flatten)]
        pub layers: TransformerLayers = TransformerLayers::default(),
        /// The bands.
        #[serde(flatten)]
        pub bands: FixedBands = FixedBands::default(),
    }
}

section! {
    /// The config of Mel-Band RoFormer, whose bands overlap as mel filters do.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct MelBandRoformerConfig {
        /// The sizes, the STFT and the loss.
        #[serde(flatten)]
        pub network: RoformerConfig = RoformerConfig::of_mel_bands(),
        /// The options that the Conformers have too.
        #[serde(flatten)]
        pub options: RoformerOptions = RoformerOptions::default(),
        /// The layers of each block.
        #[serde(flatten)]
        pub layers: TransformerLayers = TransformerLayers::default(),
        /// The bands.
        #[serde(flatten)]
        pub bands: MelBands = MelBands::default(),
    }
}

impl RoformerConfig {
    /// The defaults of the networks with mel bands.
    pub(crate) fn of_mel_bands() -> Self {
        Self { attn_dropout: 0.1, ff_dropout: 0.1, mask_estimator_depth: 1, ..Self::default() }
    }

    pub(crate) fn transformer(&self) -> TransformerSizes {
        let Self { dim, heads, dim_head, attn_dropout, ff_dropout, .. } = *self;
        TransformerSizes { dim, heads, dim_head, ff_mult: 4, attn_dropout, ff_dropout }
    }

    pub(super) fn bins(&self) -> usize {
        self.stft_n_fft / 2 + 1
    }

    pub(crate) fn check(&self, chunk_samples: usize) -> Result<()> {
        const MAX_FRAME: usize = 1 << 16;
        let (n_fft, windows) = (self.stft_n_fft, &self.multi_stft_resolutions_window_sizes);
        check_ranges([
            ("dim", self.dim, 1..=4096),
            ("depth", self.depth, 1..=128),
            ("dim_head", self.dim_head, 2..=1024),
            ("heads", self.heads, 1..=128),
            ("stft_n_fft", n_fft, 4..=MAX_FRAME),
            ("stft_win_length", self.stft_win_length, 4..=n_fft),
            ("stft_hop_length", self.stft_hop_length, 1..=self.stft_win_length / 2),
            ("mask_estimator_depth", self.mask_estimator_depth, 1..=16),
            ("multi_stft_hop_size", self.multi_stft_hop_size, 1..=n_fft),
        ])?;
        check_ranges([
            ("attn_dropout", self.attn_dropout, 0.0..=0.99),
            ("ff_dropout", self.ff_dropout, 0.0..=0.99),
            (
                "multi_stft_resolution_loss_weight",
                self.multi_stft_resolution_loss_weight,
                0.0..=1e6,
            ),
        ])?;
        check_multiple("dim_head", self.dim_head, 2)?;
        check_multiple("stft_n_fft", n_fft, 2)?;
        for &window in windows {
            check_ranges([("multi_stft_resolutions_window_sizes", window, 2..=MAX_FRAME)])?;
            check_multiple("multi_stft_resolutions_window_sizes", window.max(n_fft), 2)?;
        }
        check_chunk(chunk_samples, windows.iter().fold(n_fft, |most, &it| most.max(it)) / 2 + 1)
    }
}

impl RoformerOptions {
    pub(crate) fn check(&self) -> Result<()> {
        check_ranges([("mlp_expansion_factor", self.mlp_expansion_factor, 1..=16)])
    }
}

impl TransformerLayers {
    fn check(&self) -> Result<()> {
        check_ranges([
            ("time_transformer_depth", self.time_transformer_depth, 0..=16),
            ("freq_transformer_depth", self.freq_transformer_depth, 0..=16),
            ("linear_transformer_depth", self.linear_transformer_depth, 0..=16),
        ])
    }
}

impl Architecture for BsRoformerConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        Ok(Box::new(super::Roformer::band_split(self, shape, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        self.network.check(chunk_samples)?;
        self.options.check().and(self.layers.check()).and(self.bands.check(&self.network))
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }
}

impl Architecture for MelBandRoformerConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        Ok(Box::new(super::Roformer::mel_band(self, shape, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        self.network.check(chunk_samples)?;
        self.options.check().and(self.layers.check()).and(self.bands.check(&self.network))
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }
}
