//! Apollo's config, with MSST's key names.

use candle_core::Device;
use consort_ops::section;

use super::{BANDS, HEADS};
use crate::{
    Architecture, Built, Result, SeparatorShape,
    setting::{check_chunk, check_multiple, check_ranges, refuse},
};

section! {
    /// The architecture of Apollo. The defaults are those of the released model.
    ApolloConfig {
        /// Sample rate that `win` is counted at, in hertz, from 1000 to 768000.
        sr: usize = 44_100,
        /// STFT window length, in milliseconds, from 1 to 1000. It must be an even number of samples, 160 or more.
        win: usize = 20,
        /// Features per band and frame: a multiple of 16, up to 4096.
        feature_dim: usize = 256,
        /// Number of blocks, each with attention across the bands and convolutions along time, from 0 to 128.
        layer: usize = 6,
    }
}

impl ApolloConfig {
    pub(super) fn n_fft(&self) -> usize {
        self.sr * self.win / 1000
    }

    /// The bins of each band. All are equal but the last, which takes the rest.
    pub(super) fn widths(&self) -> Vec<usize> {
        let mut widths = vec![self.n_fft() / (2 * BANDS); BANDS];
        widths[BANDS - 1] = self.n_fft() / 2 + 1 - (BANDS - 1) * widths[0];
        widths
    }
}

impl Architecture for ApolloConfig {
    fn build(&self, shape: SeparatorShape, seed: u64, device: &Device) -> Built {
        self.check(shape.chunk_samples)?;
        if shape.stems != 1 {
            return Err(format!("Apollo gives one stem, not {}", shape.stems).into());
        }
        Ok(Box::new(super::Apollo::new(self, seed, device)?))
    }

    fn check(&self, chunk_samples: usize) -> Result<()> {
        check_ranges([
            ("sr", self.sr, 1000..=768_000),
            ("win", self.win, 1..=1000),
            ("feature_dim", self.feature_dim, 2 * HEADS..=4096),
            ("layer", self.layer, 0..=128),
        ])?;
        check_multiple("feature_dim", self.feature_dim, 2 * HEADS)?;
        let (win, n_fft) = (self.win, self.n_fft());
        if n_fft < 2 * BANDS || !n_fft.is_multiple_of(2) {
            return refuse(
                "win",
                format!(
                    "is {win} ms, or {n_fft} samples, but must be an even number of them, {} or more",
                    2 * BANDS
                ),
            );
        }
        check_chunk(chunk_samples, n_fft / 2 + 1)
    }

    fn chunk_step(&self) -> Option<usize> {
        Some(1)
    }
}
