//! Scores of an estimated stem against the true one, over a whole song.

mod frames;
mod spectral;

use std::{collections::BTreeMap, fmt};

use candle_core::{Device, Error::Msg, Result, Tensor};
use consort_ops::Tape;
use ndarray::{ArrayView2, Zip};
use serde::{Deserialize, Serialize};

use crate::{Targets, WaveformLoss};

/// MSST's metrics, under its names. For each, higher is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Metric {
    /// The reference's energy over the error's, in decibels.
    Sdr,
    /// The SDR, limited to ±K and bent onto 0 to 100.
    KSdr,
    /// The SDR against the reference at the scale that fits the estimate best.
    SiSdr,
    /// From the mean absolute error of the STFT's magnitudes.
    L1Freq,
    /// The negated [`WaveformLoss::LogWmse`].
    #[serde(alias = "neg_log_wmse")]
    LogWmse,
    /// From auraloss's STFT loss.
    AuraStft,
    /// The same over three resolutions, in mel bands and A-weighted.
    AuraMrstft,
    /// The negated [`WaveformLoss::MultiL1SnrDb`].
    L1Snr,
    /// From the mean excess of the mel bands that are too loud.
    Bleedless,
    /// From the mean shortfall of those that are too quiet.
    Fullness,
    /// The mean of [`Self::Bleedless`] over four resolutions.
    BleedlessMr,
    /// The mean of [`Self::Fullness`] over four resolutions.
    FullnessMr,
}

impl fmt::Display for Metric {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// One stem of one song. The arrays are `[channels, samples]`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Comparison<'a> {
    /// The true stem.
    pub reference: ArrayView2<'a, f32>,
    /// The model's.
    pub estimate: ArrayView2<'a, f32>,
    /// What the model was given.
    pub mixture: ArrayView2<'a, f32>,
    /// Their rate, in hertz.
    pub sample_rate: u32,
    /// The K of [`Metric::KSdr`].
    pub sdr_limit_db: f64,
}

/// What MSST adds to energies.
const FLOOR: f64 = 1e-8;
const LEVEL_FFT_SIZES: [usize; 4] = [1024, 2048, 4096, 8192];

impl<'a> Comparison<'a> {
    /// One with MSST's K of 10 dB.
    pub fn new(
        reference: ArrayView2<'a, f32>,
        estimate: ArrayView2<'a, f32>,
        mixture: ArrayView2<'a, f32>,
        sample_rate: u32,
    ) -> Self {
        Self { reference, estimate, mixture, sample_rate, sdr_limit_db: 10.0 }
    }

    /// The score by each of `metrics`. All are NaN if a sample of the estimate is not finite.
    pub fn scores(&self, metrics: &[Metric]) -> Result<Vec<f64>> {
        let shapes = [self.reference, self.estimate, self.mixture].map(|audio| audio.dim());
        if shapes != [shapes[0]; 3] || self.reference.is_empty() {
            return Err(Msg(format!("reference, estimate and mixture cannot be {shapes:?}")));
        }
        if !self.estimate.iter().all(|sample| sample.is_finite()) {
            return Ok(vec![f64::NAN; metrics.len()]);
        }
        // Four metrics share these.
        let mut known = BTreeMap::new();
        let mut levels = |sizes: &[usize], side: usize| {
            let at_size = |&n_fft: &usize| {
                let gaps = known.entry(n_fft).or_insert_with(|| self.level_gaps(n_fft));
                100.0 / (1.0 + gaps[side])
            };
            sizes.iter().map(at_size).sum::<f64>() / sizes.len() as f64
        };
        let of_loss = |loss: f64| 100.0 / (1.0 + 10.0 * loss);
        let score = |metric: &Metric| {
            Ok(match metric {
                Metric::Sdr => self.sdr(),
                Metric::KSdr => {
                    let limit = self.sdr_limit_db;
                    let sdr = self.sdr().min(limit).max(1e-6 - limit);
                    100.0 * (sdr + limit).ln_1p() / (2.0 * limit).ln_1p()
                }
                Metric::SiSdr => self.scale_invariant_sdr(),
                Metric::L1Freq => of_loss(self.magnitude_error()),
                Metric::LogWmse => {
                    -self.loss(&WaveformLoss::LogWmse { hearing_rate: Some(self.sample_rate) })?
                }
                Metric::AuraStft => of_loss(self.aura_loss()),
                Metric::AuraMrstft => of_loss(self.weighted_aura_loss()?),
                Metric::L1Snr => -0.5 * (self.loss(&WaveformLoss::L1SnrDb)? + self.stft_l1_snr()),
                Metric::Bleedless => levels(&[4096], 0),
                Metric::Fullness => levels(&[4096], 1),
                Metric::BleedlessMr => levels(&LEVEL_FFT_SIZES, 0),
                Metric::FullnessMr => levels(&LEVEL_FFT_SIZES, 1),
            })
        };
        metrics.iter().map(score).collect()
    }

    /// The sums of two terms of each sample of the reference and of the estimate.
    fn sums(&self, terms: impl Fn(f64, f64) -> [f64; 2]) -> [f64; 2] {
        Zip::from(self.reference).and(self.estimate).fold([0.0; 2], |sums, &r, &e| {
            let [first, second] = terms(r.into(), e.into());
            [sums[0] + first, sums[1] + second]
        })
    }

    fn energies(&self, scale: f64) -> [f64; 2] {
        self.sums(|r, e| [(scale * r).powi(2), (scale * r - e).powi(2)])
    }

    fn sdr(&self) -> f64 {
        let [signal, distortion] = self.energies(1.0);
        10.0 * ((signal + FLOOR) / (distortion + FLOOR)).log10()
    }

    fn scale_invariant_sdr(&self) -> f64 {
        let [shared, own] = self.sums(|r, e| [r * e + FLOOR, r * r + FLOOR]);
        let [signal, distortion] = self.energies(shared / own);
        10.0 * (signal / (distortion + FLOOR) + FLOOR).log10()
    }

    fn loss(&self, loss: &WaveformLoss) -> Result<f64> {
        let as_batch = |audio| tensor(audio)?.unsqueeze(0);
        let estimate = Tape::inference().trace(&as_batch(self.estimate)?.unsqueeze(0)?)?;
        let (stems, mixture) = (as_batch(self.reference)?.unsqueeze(0)?, as_batch(self.mixture)?);
        let mean = loss.mean(&estimate, Targets::from(&stems).with_mixture(&mixture))?;
        Ok(mean.detach().to_scalar::<f32>()?.into())
    }
}

fn tensor(audio: ArrayView2<f32>) -> Result<Tensor> {
    Tensor::from_vec(audio.iter().copied().collect(), audio.dim(), &Device::Cpu)
}
