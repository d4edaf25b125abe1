//! Losses between estimated and true stems.

mod masked;
pub(crate) mod mel_levels;
mod multi_stft;
pub(crate) mod ratios;
pub(crate) mod relative;
mod spectral;

use candle_core::{Error::Msg, Result, Tensor};
use consort_ops::{Distance, Precision, Traced, error_means};

pub use self::{
    masked::{Ranking, Trimming},
    mel_levels::MelLevels,
    multi_stft::{FrequencyScale, MagnitudeDistance, MultiStftLoss, Reduction, StftWindow},
    spectral::{LossStft, MultiResolutionLoss},
};

/// A loss between waveforms `[batch, stems, channels, samples]`, as MSST defines it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum WaveformLoss {
    /// The mean squared error.
    Mse,
    /// The mean absolute error.
    L1,
    /// The mean squared error, with each stem's errors above a quantile zeroed. The quantile is taken across the batch.
    Masked(Trimming),
    /// The RoFormers' built-in loss: L1 on the waveform plus L1 on several complex STFTs.
    MultiResolution(MultiResolutionLoss),
    /// auraloss's multi-resolution STFT loss.
    MultiStft(MultiStftLoss),
    /// The root mean square of the error's STFT, for each example and stem.
    SpectralRmse(LossStft),
    /// The mean square of the error's STFT, with each example's largest errors counted as zero.
    SpectralMasked(LossStft, Trimming),
    /// logWMSE: `4 ln(error energy / mixture energy)` per stem and channel. Needs [`Targets::with_mixture`].
    LogWmse {
        /// The sample rate for the perceptual weighting filter, in hertz. `None` applies no filter.
        hearing_rate: Option<u32>,
    },
    /// `10 log10(mean(abs(error)) / mean(abs(target)))`, for each example.
    L1Snr,
    /// [`Self::L1Snr`] plus a penalty on the difference between the estimate's and the target's levels, in decibels.
    L1SnrDb,
    /// [`Self::L1Snr`] of the STFT's real parts plus [`Self::L1Snr`] of its imaginary parts, averaged over 3 FFT sizes.
    StftL1SnrDb,
    /// The mean of [`Self::L1SnrDb`] and [`Self::StftL1SnrDb`].
    MultiL1SnrDb,
    /// Apollo's loss: the mean absolute error of STFT magnitudes, over the target's mean magnitude, at 7 FFT sizes.
    RelativeMagnitude,
    /// The mean shortfall, in decibels, of the mel bands that are quieter than the target's.
    FullnessPenalty(MelLevels),
    /// The mean excess, in decibels, of the mel bands that are louder than the target's.
    BleedlessPenalty(MelLevels),
}

/// The target stems of a loss, with optional extra inputs. A `&Tensor` of stems converts into it.
#[derive(Clone, Copy, Debug)]
pub struct Targets<'a> {
    stems: &'a Tensor,
    mixture: Option<&'a Tensor>,
    is_present: Option<&'a [bool]>,
    ranking: Ranking<'a>,
}

impl<'a> From<&'a Tensor> for Targets<'a> {
    fn from(stems: &'a Tensor) -> Self {
        Self { stems, mixture: None, is_present: None, ranking: Ranking::Together }
    }
}

impl<'a> Targets<'a> {
    /// Adds the model's input, `[batch, channels, samples]`.
    pub fn with_mixture(self, mixture: &'a Tensor) -> Self {
        Self { mixture: Some(mixture), ..self }
    }

    /// Marks which stems exist in each example's song, as flattened `[batch, stems]`. As in MSST, `MultiResolution`,
    /// `SpectralRmse` and `SpectralMasked` skip absent stems; the other losses treat them as silence.
    pub fn with_presence(self, is_present: &'a [bool]) -> Self {
        Self { is_present: Some(is_present), ..self }
    }

    /// Sets which errors share a quantile in [`WaveformLoss::Masked`]. By default, the whole batch does.
    pub fn with_ranking(self, ranking: Ranking<'a>) -> Self {
        Self { ranking, ..self }
    }

    fn has(&self, pair: usize) -> bool {
        self.is_present.is_none_or(|is_present| is_present[pair])
    }

    /// The mean of `values` `[batch, stems, ..]` over the stems that are present.
    fn mean_of_present(&self, values: &Traced) -> Result<Traced> {
        let (count, pairs) = (element_count(values), values.dims()[0] * values.dims()[1]);
        let counts = |index: usize| self.has(index / (count / pairs));
        let total = (0..count).filter(|&index| counts(index)).count().max(1) as f64;
        weighted_sum(values, |index| f64::from(counts(index)) / total)
    }
}

impl WaveformLoss {
    /// The loss, as a mean over the batch. It is in `f32` at any [`Precision`].
    pub fn mean<'a>(&self, estimate: &Traced, targets: impl Into<Targets<'a>>) -> Result<Traced> {
        let targets = targets.into();
        let (stems, (batch, count, _, _)) = (targets.stems, targets.stems.dims4()?);
        if estimate.dims() != stems.dims() || stems.elem_count() == 0 {
            let (found, wanted) = (estimate.dims(), stems.dims());
            return Err(Msg(format!("the estimate is {found:?}, but the stems are {wanted:?}")));
        }
        if let Some(flags) = targets.is_present.filter(|flags| flags.len() != batch * count) {
            let flags = flags.len();
            return Err(Msg(format!("expected {batch} x {count} presence flags, got {flags}")));
        }
        Precision::F32.scope(|| self.unchecked_mean(estimate, targets))
    }

    fn unchecked_mean(&self, estimate: &Traced, targets: Targets) -> Result<Traced> {
        let stems = targets.stems;
        match self {
            Self::Mse => error_means(estimate, stems, Distance::Squared)?.map(Tensor::mean_all),
            Self::L1 => error_means(estimate, stems, Distance::Absolute)?.map(Tensor::mean_all),
            Self::Masked(trimming) => trimming.by_stem(estimate, stems, targets.ranking),
            Self::MultiResolution(loss) => loss.mean(estimate, targets),
            Self::MultiStft(loss) => loss.mean(estimate, stems),
            Self::SpectralRmse(stft) => stft.root_mean_square(estimate, targets),
            Self::SpectralMasked(stft, trimming) => {
                trimming.by_example(&stft.of_error(estimate, stems)?, targets)
            }
            Self::LogWmse { hearing_rate } => ratios::log_wmse(estimate, targets, *hearing_rate),
            Self::L1Snr => ratios::l1_snr(estimate, stems),
            Self::L1SnrDb => ratios::l1_snr_db(estimate, stems),
            Self::StftL1SnrDb => ratios::stft_l1_snr(estimate, stems),
            Self::MultiL1SnrDb => (ratios::l1_snr_db(estimate, stems)?)
                .add(&ratios::stft_l1_snr(estimate, stems)?)?
                .times(0.5),
            Self::RelativeMagnitude => relative::relative_magnitude(estimate, stems),
            Self::FullnessPenalty(levels) => levels.penalty(estimate, stems, -1.0),
            Self::BleedlessPenalty(levels) => levels.penalty(estimate, stems, 1.0),
        }
    }

    /// The shortest input that the loss accepts, in samples: its STFTs reflect-pad by half a frame.
    pub fn min_samples(&self) -> usize {
        let longest = |sizes: &[usize]| sizes.iter().copied().max().unwrap_or(0);
        let n_fft = match self {
            Self::MultiResolution(loss) => longest(&loss.window_sizes).max(loss.min_n_fft),
            Self::MultiStft(loss) => longest(&loss.fft_sizes),
            Self::SpectralRmse(stft) | Self::SpectralMasked(stft, _) => stft.n_fft,
            Self::StftL1SnrDb | Self::MultiL1SnrDb => longest(&ratios::FFT_SIZES),
            Self::RelativeMagnitude => longest(&relative::WINDOWS),
            _ => 0,
        };
        n_fft / 2 + 1
    }
}

fn element_count(values: &Traced) -> usize {
    values.dims().iter().product()
}

/// Sums `values`, each times `weight(index)`. The weights are built on the host, so keep `values` small.
fn weighted_sum(values: &Traced, weight: impl Fn(usize) -> f64) -> Result<Traced> {
    let weights = Tensor::from_iter((0..element_count(values)).map(weight), values.device())?;
    values.map(|values| (values.flatten_all()? * weights.to_dtype(values.dtype())?)?.sum_all())
}

fn error(estimate: &Traced, target: &Tensor) -> Result<Traced> {
    estimate.add(&estimate.tape().trace(&consort_ops::scaled(target, -1.0)?)?)
}

/// Flattens all but the first `kept` dimensions.
fn as_rows(values: &Traced, kept: usize) -> Result<Traced> {
    let (leading, rest) = values.dims().split_at(kept);
    values.reshape(&[leading, &[rest.iter().product()]].concat())
}
