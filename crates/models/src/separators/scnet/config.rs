//! SCNet's config, with MSST's key names and defaults.

use candle_core::Device;
use consort_ops::section;
use serde::{Deserialize, Serialize};

use super::{Scnet, Variant};
use crate::{
    Architecture, Built, LossStft, Result, SeparatorShape,
    setting::{check_chunk, check_multiple, check_odd, check_ranges, refuse},
};

section! {
    /// The architecture of SCNet. Triples are for the low, middle and high band.
    ScnetConfig {
        /// Channels of the input (twice the audio's), then of each encoder block: 2 to 16 entries, each from 1 to 4096.
        dims: Vec<usize> = vec![4, 32, 64, 128],
        /// FFT size of the STFT, in samples: even, from 4 to 65536.
        nfft: usize = 4096,
        /// STFT hop length, in samples, from 1 to `win_size`.
        hop_size: usize = 1024,
        /// STFT window length, in samples, from 4 to `nfft`. The window is rectangular, or Hann in `scnet_masked`.
        win_size: usize = 4096,
        /// Whether the STFT is divided by the square root of `nfft`.
        normalized: bool = true,
        /// Fractions of the bins in the low, middle and high band, from 0 to 1. The high band takes the remainder.
        #[serde(rename = "band_SR")]
        band_shares: [f64; 3] = [0.175, 0.392, 0.433],
        /// Downsampling stride along frequency of the low, middle and high band, each from 1 to 256.
        band_stride: [usize; 3] = [1, 4, 16],
        /// Downsampling kernel size of the low, middle and high band, in bins, each from 1 to 256.
        band_kernel: [usize; 3] = [3, 4, 16],
        /// Convolution modules along time per encoder block, for the low, middle and high band, each from 0 to 16.
        conv_depths: [usize; 3] = [3, 2, 1],
        /// Channel compression factor of the convolution modules, from 0.25 to `min(dims[1:])`.
        compress: f64 = 4.0,
        /// Kernel size of the convolution modules, in frames: odd, from 1 to 63.
        conv_kernel: usize = 3,
        /// Number of dual-path layers: even, from 0 to 64. Every second layer works on its input's FFT along time.
        num_dplayer: usize = 6,
        /// Hidden size of the dual-path LSTMs, as a multiple of their input size, from 1 to 16. `scnet_tran` has no LSTM.
        expand: usize = 1,
    }
}

section! {
    /// The architecture of SCNet with a mask for each stem.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct ScnetMaskedConfig {
        /// The keys of SCNet.
        #[serde(flatten)]
        pub network: ScnetConfig = ScnetConfig::default(),
    }
}

section! {
    /// The architecture of SCNet with transformers in place of its LSTMs.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct ScnetTranConfig {
        /// The keys of SCNet.
        #[serde(flatten)]
        pub network: ScnetConfig = ScnetConfig::default(),
        /// Layers in each transformer, from 0 to 16.
        pub tran_depth: usize = 1,
        /// Attention heads per layer, from 1 to 128.
        pub tran_heads: usize = 8,
        /// Size of each attention head: even, from 2 to 1024.
        pub tran_dim_head: usize = 64,
        /// Features of each head that get the rotary embedding: even, from 2 to `tran_dim_head`.
        pub tran_rotary_embedding_dim: usize = 64,
        /// Dropout probability of the attention weights and the attention output, from 0 to 0.99.
        pub tran_attn_dropout: f64 = 0.0,
        /// Dropout probability inside and after each feed-forward network, from 0 to 0.99.
        pub tran_ff_dropout: f64 = 0.0,
    }
}

/// The size of one frequency band in an encoder block and in the matching decoder block.
#[derive(Clone, Copy)]
pub(super) struct Band {
    pub(super) bins: usize,
    pub(super) coarse_bins: usize,
    /// The zero padding at each end in the encoder, in bins.
    pub(super) padding: [usize; 2],
    /// The bins trimmed from each end in the decoder.
    pub(super) trimming: [usize; 2],
}

impl Architecture for ScnetConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        Ok(Box::new(Scnet::new(self, shape, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        check_ranges([
            ("nfft", self.nfft, 4..=1 << 16),
            ("win_size", self.win_size, 4..=self.nfft),
            ("hop_size", self.hop_size, 1..=self.win_size),
            ("conv_kernel", self.conv_kernel, 1..=63),
            ("num_dplayer", self.num_dplayer, 0..=64),
            ("expand", self.expand, 1..=16),
        ])?;
        if !(2..=16).contains(&self.dims.len()) {
            let problem = format!("has {} entries, but must have 2 to 16", self.dims.len());
            return refuse("dims", problem);
        }
        check_ranges(self.dims.iter().map(|&it| ("dims", it, 1..=4096)))?;
        check_ranges(self.band_stride.map(|it| ("band_stride", it, 1..=256)))?;
        check_ranges(self.band_kernel.map(|it| ("band_kernel", it, 1..=256)))?;
        check_ranges(self.conv_depths.map(|it| ("conv_depths", it, 0..=16)))?;
        check_ranges(self.band_shares.map(|it| ("band_SR", it, 0.0..=1.0)))?;
        let narrowest = self.dims[1..].iter().fold(usize::MAX, |least, &it| least.min(it));
        check_ranges([("compress", self.compress, 0.25..=narrowest as f64)])?;
        check_multiple("nfft", self.nfft, 2)?;
        check_multiple("num_dplayer", self.num_dplayer, 2)?;
        check_odd("conv_kernel", self.conv_kernel)?;
        self.bands()?;
        check_chunk(chunk_samples, self.nfft / 2)
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }

    fn loss_stft(&self) -> LossStft {
        let stft = LossStft::new(self.nfft, self.hop_size);
        LossStft { window_samples: self.win_size, is_normalized: self.normalized, ..stft }
    }
}

impl Architecture for ScnetMaskedConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        self.check(shape.chunk_samples)?;
        Ok(Box::new(Scnet::of_variant(&self.network, Variant::Masked, shape, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        self.network.check(chunk_samples)?;
        check_ranges([("hop_size", self.network.hop_size, 1..=self.network.win_size / 2)])
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }

    fn loss_stft(&self) -> LossStft {
        self.network.loss_stft()
    }
}

impl Architecture for ScnetTranConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        self.check(shape.chunk_samples)?;
        Ok(Box::new(Scnet::of_variant(
            &self.network,
            Variant::Transformers(self),
            shape,
            seed,
            device,
        )?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        check_ranges([
            ("tran_depth", self.tran_depth, 0..=16),
            ("tran_heads", self.tran_heads, 1..=128),
            ("tran_dim_head", self.tran_dim_head, 2..=1024),
            ("tran_rotary_embedding_dim", self.tran_rotary_embedding_dim, 2..=self.tran_dim_head),
        ])?;
        check_ranges([
            ("tran_attn_dropout", self.tran_attn_dropout, 0.0..=0.99),
            ("tran_ff_dropout", self.tran_ff_dropout, 0.0..=0.99),
        ])?;
        check_multiple("tran_dim_head", self.tran_dim_head, 2)?;
        check_multiple("tran_rotary_embedding_dim", self.tran_rotary_embedding_dim, 2)?;
        self.network.check(chunk_samples)
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }

    fn loss_stft(&self) -> LossStft {
        self.network.loss_stft()
    }
}

impl ScnetConfig {
    /// The three bands of each encoder block.
    pub(super) fn bands(&self) -> Result<Vec<[Band; 3]>> {
        let (mut bins, mut steps) = (self.nfft / 2 + 1, Vec::new());
        let [low, middle, _] = self.band_shares;
        for step in 1..self.dims.len() {
            let [first, second] = [low, low + middle].map(|it| (bins as f64 * it).ceil() as usize);
            let widths = [first, second - first, bins.saturating_sub(second)];
            let [Some(low), Some(middle), Some(high)] =
                [0, 1, 2].map(|it| self.band(it, widths[it]))
            else {
                let advice =
                    "band_kernel and band_stride do not fit them; use a larger nfft or fewer dims";
                let problem = format!("gives block {step} bands of {widths:?} bins; {advice}");
                return refuse("band_SR", problem);
            };
            bins = low.coarse_bins + middle.coarse_bins + high.coarse_bins;
            steps.push([low, middle, high]);
        }
        Ok(steps)
    }

    fn band(&self, index: usize, bins: usize) -> Option<Band> {
        let (stride, kernel) = (self.band_stride[index], self.band_kernel[index]);
        let halves = |total: usize| [total / 2, total - total / 2];
        let padding = if stride == 1 { kernel - 1 } else { bins.next_multiple_of(stride) - bins };
        let coarse_bins = (bins + padding).checked_sub(kernel)? / stride + 1;
        let surplus = ((coarse_bins - 1) * stride + kernel).checked_sub(bins)?;
        let (padding, trimming) = (halves(padding), halves(surplus));
        (bins > 0).then_some(Band { bins, coarse_bins, padding, trimming })
    }
}
