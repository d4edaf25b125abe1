//! The `loss` section: which losses are summed, and their settings.

use consort_job::config::section;
use std::{collections::BTreeMap, fmt};

use consort_models::{LossStft, MelLevels, MultiStftLoss, Trimming, WaveformLoss};
use serde::{Deserialize, Serialize};

use super::{
    Config,
    check::{BadSetting, bad_setting, within},
};

section! {
    /// The `loss` section.
    LossConfig {
        /// Losses to sum: `own`, `masked`, `mse`, `l1`, `multistft`, `spec_rmse`, `spec_masked`, `log_wmse`,
        /// `l1_snr`, `l1_snr_db`, `stft_l1_snr_db`, `multi_l1_snr_db`, `relative_magnitude`, `fullness_penalty` or
        /// `bleedless_penalty`.
        /// Empty means `own`: the model's own loss, or else `masked`.
        names: Vec<LossName> = Vec::new(),
        /// Weight of each loss, from 0 to 1e9. Unset, MSST's: 0.001 for `multistft`, 2e-5 for the penalties, else 1.
        weights: BTreeMap<LossName, f64> = BTreeMap::new(),
        /// The masked losses ignore errors at or above this quantile, from 0 to 1.
        quantile: f64 = 0.95,
        /// Number of examples over which `masked` computes its quantile, from 1 to 65536, regardless of
        /// `batch.micro`. Unset, the whole global batch.
        group: Option<usize> = None,
        /// Whether the masked losses take their quantile over time-averaged errors, instead of individual errors.
        coarse: bool = true,
        /// Whether `log_wmse` skips its frequency-weighting filter.
        bypass_filter: bool = false,
        /// The STFT of the spectral losses and of the penalties.
        stft: LossStftConfig = LossStftConfig::default(),
        /// The settings of the `multistft` loss. Its `sample_rate` defaults to `audio.sample_rate`.
        multistft: MultiStftLoss = MultiStftLoss::default(),
    }
}

/// The `loss.stft` section. Unset keys take the model family's defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LossStftConfig {
    /// FFT size of the spectral losses, in samples: even, from 4 to 65536. Unset, the family's (usually 4096).
    pub n_fft: Option<usize>,
    /// STFT hop of the spectral losses, in samples, from 1 to `n_fft`. Unset, the family's (usually 1024).
    pub hop_length: Option<usize>,
    /// STFT window length, in samples, from 1 to `n_fft`. Unset, the family's (usually 4096), capped at `n_fft`.
    pub win_length: Option<usize>,
    /// Whether the STFT is divided by the square root of `n_fft`. Unset, the family's choice (usually true).
    pub normalized: Option<bool>,
}

/// The names of the losses. MSST's names are accepted too. [`WaveformLoss`] describes each loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants of WaveformLoss have them")]
pub enum LossName {
    /// The model's own loss, or [`Self::Masked`] if it has none.
    Own,
    #[serde(alias = "masked_loss")]
    Masked,
    #[serde(alias = "mse_loss")]
    Mse,
    #[serde(alias = "l1_loss")]
    L1,
    #[serde(alias = "multistft_loss")]
    Multistft,
    #[serde(alias = "spec_rmse_loss")]
    SpecRmse,
    #[serde(alias = "spec_masked_loss")]
    SpecMasked,
    #[serde(alias = "log_wmse_loss")]
    LogWmse,
    #[serde(alias = "l1_snr_loss")]
    L1Snr,
    #[serde(alias = "l1_snr_db_loss")]
    L1SnrDb,
    #[serde(alias = "stft_l1_snr_db_loss")]
    StftL1SnrDb,
    #[serde(alias = "multi_l1_snr_db_loss")]
    MultiL1SnrDb,
    RelativeMagnitude,
    #[serde(alias = "fullness_penalty_loss")]
    FullnessPenalty,
    #[serde(alias = "bleedless_penalty_loss")]
    BleedlessPenalty,
}

impl fmt::Display for LossName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl LossConfig {
    /// The losses that are summed, each with its weight.
    pub(crate) fn terms(&self) -> impl Iterator<Item = (LossName, f64)> {
        let names = if self.names.is_empty() { &[LossName::Own][..] } else { &self.names };
        names.iter().map(|name| {
            let usual = match name {
                LossName::Multistft => 1e-3,
                LossName::FullnessPenalty | LossName::BleedlessPenalty => 2e-5,
                _ => 1.0,
            };
            (*name, self.weights.get(name).copied().unwrap_or(usual))
        })
    }

    pub(super) fn set_every_key(&mut self) {
        use LossName::*;
        let plain = [Own, Masked, Mse, L1, Multistft, SpecRmse, SpecMasked, LogWmse];
        let ratios = [L1Snr, L1SnrDb, StftL1SnrDb, MultiL1SnrDb, RelativeMagnitude];
        self.names = [&plain[..], &ratios, &[FullnessPenalty, BleedlessPenalty]].concat();
        self.group = Some(0);
        self.weights = self.names.iter().map(|&name| (name, 0.0)).collect();
        let LossStftConfig { n_fft, hop_length, win_length, normalized } = &mut self.stft;
        [*n_fft, *hop_length, *win_length, self.multistft.n_bins] = [Some(0); 4];
        (*normalized, self.multistft.sample_rate) = (Some(false), Some(0));
        self.multistft.scale = Some(consort_models::FrequencyScale::Mel);
    }
}

impl Config {
    /// Builds the named loss. `own` is the model's own loss, if it has one.
    pub(crate) fn loss_named(&self, name: LossName, own: Option<WaveformLoss>) -> WaveformLoss {
        let (loss, stft, sample_rate) = (&self.loss, self.loss_stft(), self.audio.sample_rate);
        let trimming = if loss.coarse { Trimming::coarse } else { Trimming::fine };
        let trimming = trimming(loss.quantile);
        let levels = MelLevels::new(sample_rate, stft.n_fft, stft.hop_samples);
        match name {
            LossName::Own => own.unwrap_or(WaveformLoss::Masked(trimming)),
            LossName::Masked => WaveformLoss::Masked(trimming),
            LossName::Mse => WaveformLoss::Mse,
            LossName::L1 => WaveformLoss::L1,
            LossName::Multistft => WaveformLoss::MultiStft(self.multistft()),
            LossName::SpecRmse => WaveformLoss::SpectralRmse(stft),
            LossName::SpecMasked => WaveformLoss::SpectralMasked(stft, trimming),
            LossName::LogWmse => {
                WaveformLoss::LogWmse { hearing_rate: (!loss.bypass_filter).then_some(sample_rate) }
            }
            LossName::L1Snr => WaveformLoss::L1Snr,
            LossName::L1SnrDb => WaveformLoss::L1SnrDb,
            LossName::StftL1SnrDb => WaveformLoss::StftL1SnrDb,
            LossName::MultiL1SnrDb => WaveformLoss::MultiL1SnrDb,
            LossName::RelativeMagnitude => WaveformLoss::RelativeMagnitude,
            LossName::FullnessPenalty => WaveformLoss::FullnessPenalty(levels),
            LossName::BleedlessPenalty => WaveformLoss::BleedlessPenalty(levels),
        }
    }

    fn multistft(&self) -> MultiStftLoss {
        let mut loss = self.loss.multistft.clone();
        loss.sample_rate.get_or_insert(self.audio.sample_rate);
        loss
    }

    fn loss_stft(&self) -> LossStft {
        let (given, usual) = (&self.loss.stft, self.model.settings.loss_stft());
        let hop = given.hop_length.unwrap_or(usual.hop_samples);
        let mut stft = LossStft::new(given.n_fft.unwrap_or(usual.n_fft), hop);
        stft.window_samples = given.win_length.unwrap_or(usual.window_samples.min(stft.n_fft));
        stft.is_normalized = given.normalized.unwrap_or(usual.is_normalized);
        stft
    }

    /// Checks that the run's shortest chunk is long enough for each loss. `own` is the model's own loss.
    pub(crate) fn check_loss_lengths(&self, own: Option<&WaveformLoss>) -> Result<(), BadSetting> {
        let (key, samples) = self.shortest_chunk();
        self.loss.terms().try_for_each(|(name, _)| {
            match self.loss_named(name, own.cloned()).min_samples() {
                needed if needed > samples => bad_setting(
                    key,
                    format!("is {samples}, but the loss `{name}` needs {needed} or more"),
                ),
                _ => Ok(()),
            }
        })
    }
}

pub(super) fn check(config: &Config) -> Result<(), BadSetting> {
    let LossConfig { names, weights, quantile, stft, .. } = &config.loss;
    within("loss.quantile", *quantile, 0.0..=1.0)?;
    if let Some(index) = (0..names.len()).find(|&index| names[..index].contains(&names[index])) {
        return bad_setting("loss.names", format!("has `{}` twice", names[index]));
    }
    for (name, &weight) in weights {
        within(&format!("loss.weights.{name}"), weight, 0.0..=1e9)?;
    }
    if let Some((name, _)) = config.loss.terms().next()
        && config.loss.terms().all(|(_, weight)| weight == 0.0)
    {
        return bad_setting(
            &format!("loss.weights.{name}"),
            "is 0, which leaves nothing to minimise",
        );
    }
    if *stft != LossStftConfig::default() {
        let LossStft { n_fft, hop_samples, window_samples, .. } = config.loss_stft();
        if n_fft % 2 == 1 || !(4..=1 << 16).contains(&n_fft) {
            return bad_setting(
                "loss.stft.n_fft",
                format!("is {n_fft}, but must be even, 4 to 65536"),
            );
        }
        within("loss.stft.hop_length", hop_samples, 1..=n_fft)?;
        within("loss.stft.win_length", window_samples, 1..=n_fft)?;
    }
    if names.contains(&LossName::Multistft)
        && let Err(consort_models::Error::Setting { name, problem }) = config.multistft().check()
    {
        return bad_setting(&format!("loss.multistft.{name}"), problem);
    }
    config.check_loss_lengths(None)
}

/// Maps MSST's spellings: `loss_multistft.X` to `loss.multistft.X`, and `loss.weights.X_loss` to `loss.weights.X`.
pub(super) fn consort_key(key: &str) -> Option<String> {
    let weight = key.strip_suffix("_loss").filter(|key| key.starts_with("loss.weights."));
    let option = key.strip_prefix("loss_multistft.").map(|name| format!("loss.multistft.{name}"));
    weight.map(str::to_owned).or(option)
}
