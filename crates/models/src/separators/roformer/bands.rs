//! The two ways to split the frequency bins into bands, with MSST's key names and defaults.

use consort_ops::section;
use serde::{Deserialize, Serialize};

use super::RoformerConfig;
use crate::{
    Result,
    mel::filter_bank,
    setting::{check_ranges, refuse},
};

/// BS-RoFormer's default bands, as pairs of a width in bins and a number of bands of that width.
const USUAL_BANDS: [(usize, usize); 7] =
    [(2, 24), (4, 12), (12, 8), (24, 8), (48, 8), (128, 1), (129, 1)];

section! {
    /// Bands that do not overlap.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct FixedBands {
        /// Width of each band, in frequency bins, lowest first. Each is at least 1; they sum to `stft_n_fft / 2 + 1`.
        pub freqs_per_bands: Vec<usize> = USUAL_BANDS.into_iter().flat_map(|(bins, count)| vec![bins; count]).collect(),
    }
}

section! {
    /// Bands that overlap as mel filters do.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct MelBands {
        /// Number of mel bands, from 2 to 512. Each band must cover at least one frequency bin.
        pub num_bands: usize = 60,
        /// Sample rate that the mel bands are laid out for, in hertz, from 1000 to 768000.
        pub sample_rate: u32 = 44_100,
    }
}

impl FixedBands {
    pub(crate) fn check(&self, network: &RoformerConfig) -> Result<()> {
        let (bins, bands) = (network.bins(), &self.freqs_per_bands);
        check_ranges(bands.iter().map(|&band| ("freqs_per_bands", band, 1..=bins)))?;
        match bands.iter().sum::<usize>() {
            sum if sum == bins => Ok(()),
            sum => refuse(
                "freqs_per_bands",
                format!("adds up to {sum}, but stft_n_fft gives {bins} bins"),
            ),
        }
    }

    /// The bin indices of each band.
    pub(crate) fn bins(&self) -> Vec<Vec<usize>> {
        let mut bins = 0..;
        self.freqs_per_bands.iter().map(|&len| bins.by_ref().take(len).collect()).collect()
    }
}

impl MelBands {
    pub(crate) fn check(&self, network: &RoformerConfig) -> Result<()> {
        check_ranges([("num_bands", self.num_bands, 2..=512)])?;
        check_ranges([("sample_rate", self.sample_rate, 1000..=768_000)])?;
        let Some(band) = self.bins(network).iter().position(Vec::is_empty) else { return Ok(()) };
        let advice = "use fewer bands or a larger stft_n_fft";
        refuse(
            "num_bands",
            format!("is {}, which leaves band {band} empty; {advice}", self.num_bands),
        )
    }

    /// The bin indices of each band: where its filter is nonzero, plus the DC and Nyquist bins in the outer bands.
    pub(crate) fn bins(&self, network: &RoformerConfig) -> Vec<Vec<usize>> {
        let mut filters = filter_bank(self.sample_rate, network.stft_n_fft, self.num_bands);
        filters[0][0] = 1.0;
        filters[self.num_bands - 1][network.bins() - 1] = 1.0;
        let nonzero =
            |filter: Vec<f32>| (0..filter.len()).filter(|&bin| filter[bin] > 0.0).collect();
        filters.into_iter().map(nonzero).collect()
    }
}
