//! The configs of both versions of BandIt, with MSST's key names and defaults.

use candle_core::Device;
use consort_ops::section;
use serde::{Deserialize, Serialize};

use super::{Bandit, Version};
use crate::{
    Architecture, Built, Result, SeparatorShape,
    layers::RecurrentKind,
    setting::{check_chunk, check_multiple, check_ranges, refuse},
};

/// How the STFT extends a chunk at its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum StftPadding {
    /// With zeros.
    Constant,
    /// With the chunk's mirror image.
    Reflect,
}

section! {
    /// The architecture of BandIt. Its STFT is always v2's default one, since upstream ignores the keys for it.
    BanditConfig {
        /// Number of bands, from 2 to 512. They are evenly spaced in pitch, and overlap.
        n_bands: usize = 64,
        /// Sample rate that the bands are laid out for, in hertz, from 1000 to 768000.
        fs: u32 = 44_100,
        /// Number of blocks, each with a recurrent layer along time and one across the bands, from 0 to 128.
        n_sqm_modules: usize = 12,
        /// Features per band and frame, from 1 to 4096.
        emb_dim: usize = 128,
        /// Hidden size of the recurrent layers, from 1 to 4096.
        rnn_dim: usize = 256,
        /// The recurrent layers: `LSTM` or `GRU`.
        rnn_type: RecurrentKind = RecurrentKind::Lstm,
        /// Whether the recurrent layers run in both directions.
        bidirectional: bool = true,
        /// Hidden size of each band's mask estimator, from 1 to 16384.
        mlp_dim: usize = 512,
    }
}

section! {
    /// The architecture of BandIt v2, which has other weight names and another order of each band's inputs.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct BanditV2Config {
        /// The keys of the first version.
        #[serde(flatten)]
        pub network: BanditConfig = BanditConfig::default(),
        /// FFT size of the STFT, in samples: even, from 4 to 65536.
        pub n_fft: usize = 2048,
        /// STFT Hann window length, in samples, from 4 to `n_fft`.
        pub win_length: usize = 2048,
        /// STFT hop length, in samples, from 1 to `win_length / 2`.
        pub hop_length: usize = 512,
        /// Whether the STFT is divided by the window's norm.
        pub normalized: bool = true,
        /// How the STFT extends a chunk: `constant` for zeros, or `reflect`.
        pub pad_mode: StftPadding = StftPadding::Constant,
    }
}

impl BanditConfig {
    fn with_usual_stft(&self) -> BanditV2Config {
        BanditV2Config { network: self.clone(), ..BanditV2Config::default() }
    }
}

impl BanditV2Config {
    pub(super) fn bins(&self) -> usize {
        self.n_fft / 2 + 1
    }

    /// The bin indices of each band. The centres run from the first bin above DC to Nyquist.
    pub(super) fn bands(&self) -> Vec<Vec<usize>> {
        // The arithmetic is in MIDI notes, as upstream's is, since an edge may fall exactly on a bin.
        let (nyquist, spacing) =
            (f64::from(self.network.fs) / 2.0, f64::from(self.network.fs) / self.n_fft as f64);
        let note = |hertz: f64| 12.0 * (hertz.log2() - 440f64.log2()) + 69.0;
        let (low, high, last) = (note(spacing).max(0.0), note(nyquist), self.network.n_bands - 1);
        let ratio = 2f64.powf((nyquist / spacing).log2() / self.network.n_bands as f64);
        let band = |index: usize| {
            let note = index as f64 * ((high - low) / last as f64) + low;
            let centre = 440.0 * 2f64.powf((note - 69.0) / 12.0);
            let first = if index == 0 { 0 } else { (centre / ratio / spacing).floor() as usize };
            Vec::from_iter(first..self.bins().min((centre * ratio / spacing).ceil() as usize + 1))
        };
        (0..self.network.n_bands).map(band).collect()
    }
}

impl Architecture for BanditConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        self.build_for(&numbered(shape), shape, seed, device)
    }

    fn build_for(
        &self,
        stems: &[String],
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> Built {
        Ok(Box::new(Bandit::new(
            &self.with_usual_stft(),
            Version::First,
            stems,
            shape,
            seed,
            device,
        )?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        self.with_usual_stft().check(chunk_samples)
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }
}

impl Architecture for BanditV2Config {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        self.build_for(&numbered(shape), shape, seed, device)
    }

    fn build_for(
        &self,
        stems: &[String],
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> Built {
        Ok(Box::new(Bandit::new(self, Version::Second, stems, shape, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        check_ranges([
            ("n_bands", self.network.n_bands, 2..=512),
            ("fs", self.network.fs as usize, 1000..=768_000),
            ("n_sqm_modules", self.network.n_sqm_modules, 0..=128),
            ("emb_dim", self.network.emb_dim, 1..=4096),
            ("rnn_dim", self.network.rnn_dim, 1..=4096),
            ("mlp_dim", self.network.mlp_dim, 1..=16_384),
            ("n_fft", self.n_fft, 4..=1 << 16),
            ("win_length", self.win_length, 4..=self.n_fft),
            ("hop_length", self.hop_length, 1..=self.win_length / 2),
        ])?;
        check_multiple("n_fft", self.n_fft, 2)?;
        if self.bands().iter().any(Vec::is_empty) {
            return refuse(
                "n_bands",
                format!("is {}, which leaves a band empty", self.network.n_bands),
            );
        }
        check_chunk(chunk_samples, self.bins())
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }
}

fn numbered(shape: SeparatorShape) -> Vec<String> {
    (0..shape.stems).map(|stem| stem.to_string()).collect()
}
