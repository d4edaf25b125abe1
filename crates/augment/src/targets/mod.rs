//! The frame features that PASE+ learns to predict, each as the Python library that it uses gives them.
//!
//! ```
//! use consort_augment::targets::{Target, TargetKind, TargetOptions};
//!
//! let tone = Vec::from_iter((0..16_000).map(|sample| (0.05 * sample as f32).sin()));
//! let mfcc = Target::new(&TargetOptions::new(TargetKind::Mfcc))?;
//! assert_eq!(mfcc.compute(&tone)?.dim(), (100, 39));
//! # Ok::<(), consort_augment::Error>(())
//! ```

mod gammatone;
mod prosody;
mod spectra;

use ndarray::{Array2, s};

use self::{gammatone::Gammatone, spectra::Spectra};
use crate::dsp::vectorized;
use crate::parameter::checked_rate;
use crate::{Error, Result};

const NAME: &str = "target";
/// The frames on each side of one that its deltas are fitted to.
const REACH: usize = 4;

/// The kinds of [`Target`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum TargetKind {
    /// The power in decibels of centred frames without a taper.
    LogPowerSpectrum,
    /// librosa's cepstral coefficients of 128 mel bands.
    Mfcc,
    /// python_speech_features's logarithms of mel bands, after pre-emphasis.
    FilterBank,
    /// The logarithm of the level behind each of Slaney's gammatone filters, the lowest first.
    Gammatone,
    /// The logarithm of the pitch by YIN, whether the frame is voiced, its level, and its rate of
    /// zero crossings.
    Prosody,
}

/// The settings of a [`Target`]. Lengths are in samples.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TargetOptions {
    /// What is computed.
    pub kind: TargetKind,
    /// The audio's rate in hertz.
    pub sample_rate: u32,
    /// The distance between frames.
    pub hop: usize,
    /// The length of a frame.
    pub window: usize,
    /// That of the transform, for the spectrum and the filter bank.
    pub n_fft: usize,
    /// The coefficients, bands or filters.
    pub bands: usize,
    /// The lowest gammatone filter, or the lowest pitch.
    pub low_hz: f64,
    /// The highest pitch.
    pub high_hz: f64,
    /// How many derivatives follow the values: 0, 1 or 2.
    pub deltas: usize,
}

impl TargetOptions {
    /// Those of PASE+, for 16 kHz. Its long targets have a `window` of 512 to 2048.
    pub fn new(kind: TargetKind) -> Self {
        let (window, n_fft, bands, low_hz) = match kind {
            TargetKind::LogPowerSpectrum => (400, 2048, 40, 500.0),
            TargetKind::Mfcc => (400, 512, 13, 500.0),
            TargetKind::FilterBank | TargetKind::Gammatone => (400, 512, 40, 500.0),
            TargetKind::Prosody => (320, 512, 40, 60.0),
        };
        Self {
            kind,
            sample_rate: 16_000,
            hop: 160,
            window,
            n_fft,
            bands,
            low_hz,
            high_hz: 300.0,
            deltas: 2,
        }
    }

    fn check(&self) -> Result<()> {
        use TargetKind::{FilterBank, LogPowerSpectrum, Prosody};
        let nyquist = checked_rate(NAME, self.sample_rate)? / 2.0;
        let longest =
            if matches!(self.kind, LogPowerSpectrum | FilterBank) { self.n_fft } else { 1 << 16 };
        let ranges = [
            ("hop", self.hop as f64, 1.0..=65_536.0),
            ("n_fft", self.n_fft as f64, 2.0..=65_536.0),
            ("window", self.window as f64, 2.0..=longest as f64),
            ("bands", self.bands as f64, 1.0..=spectra::MFCC_BANDS as f64),
            ("deltas", self.deltas as f64, 0.0..=2.0),
            ("low_hz", self.low_hz, 20.0..=nyquist / 2.0),
            (
                "high_hz",
                self.high_hz,
                if self.kind == Prosody { self.low_hz..=nyquist / 2.0 } else { 0.0..=f64::MAX },
            ),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => Err(Error::parameter(
                NAME,
                name,
                value,
                format!("from {} to {}", range.start(), range.end()),
            )),
            None => Ok(()),
        }
    }
}

/// Computes one kind of features of mono audio.
#[derive(Clone)]
pub struct Target {
    options: TargetOptions,
    method: Method,
}

#[derive(Clone)]
enum Method {
    Spectra(Spectra),
    Gammatone(Gammatone),
    Prosody,
}

impl Target {
    /// Designs its filters and plans its transforms.
    pub fn new(options: &TargetOptions) -> Result<Self> {
        options.check()?;
        let method = match options.kind {
            TargetKind::Gammatone => Method::Gammatone(Gammatone::new(options)),
            TargetKind::Prosody => Method::Prosody,
            _ => Method::Spectra(Spectra::new(options)),
        };
        Ok(Self { options: options.clone(), method })
    }

    /// The numbers in a frame: its values, and then each of their derivatives.
    pub fn features(&self) -> usize {
        self.values() * (1 + self.options.deltas)
    }

    /// The samples of the shortest audio that it takes.
    pub fn shortest(&self) -> usize {
        let TargetOptions { kind, window, n_fft, hop, .. } = self.options;
        (window + (2 * REACH + 1) * hop).max(if kind == TargetKind::LogPowerSpectrum {
            n_fft / 2 + 1
        } else {
            0
        })
    }

    /// A row of features for each whole hop.
    pub fn compute(&self, samples: &[f32]) -> Result<Array2<f32>> {
        if samples.len() < self.shortest() {
            let problem =
                format!("{} samples are too few; it needs {}", samples.len(), self.shortest());
            return Err(Error::Input { transform: NAME, problem });
        }
        let values = match &self.method {
            Method::Spectra(spectra) => spectra.compute(&self.options, samples),
            Method::Gammatone(bank) => bank.compute(&self.options, samples),
            Method::Prosody => prosody::compute(&self.options, samples),
        };
        let (width, frames) = (self.values(), samples.len() / self.options.hop);
        let (known, mut all) = (values.len() / width, Vec::with_capacity(frames * self.features()));
        for frame in (0..frames).map(|frame| frame.min(known - 1)) {
            all.extend_from_slice(&values[frame * width..][..width]);
            // A polynomial's highest derivative is the same all along, so the ends repeat.
            let around = &values[(frame.clamp(REACH, known - 1 - REACH) - REACH) * width..];
            for order in 1..=self.options.deltas {
                let start = all.len();
                all.resize(start + width, 0.0);
                add_delta(order, around, &mut all[start..]);
            }
        }
        Ok(Array2::from_shape_vec((frames, self.features()), all).expect("each frame is whole"))
    }

    fn values(&self) -> usize {
        match self.options.kind {
            TargetKind::LogPowerSpectrum => self.options.n_fft / 2 + 1,
            TargetKind::Prosody => prosody::VALUES,
            _ => self.options.bands,
        }
    }
}

impl std::fmt::Debug for Target {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.options.fmt(formatter)
    }
}

/// Savitzky and Golay's derivative, of the polynomial of that order through nine frames.
fn add_delta(order: usize, frames: &[f32], sums: &mut [f32]) {
    vectorized(
        #[inline(always)]
        move || {
            for (index, frame) in frames.chunks_exact(sums.len()).take(2 * REACH + 1).enumerate() {
                let offset = index as f32 - REACH as f32;
                let weight =
                    if order == 1 { offset / 60.0 } else { (3.0 * offset * offset - 20.0) / 462.0 };
                sums.iter_mut().zip(frame).for_each(|(sum, value)| *sum += weight * value);
            }
        },
    );
}

/// Puts `width` neighbouring frames, an odd number, in the place of each, with zeros past the ends.
/// Feature `f` of neighbour `n` is in column `f * width + n`.
pub fn with_context(features: &Array2<f32>, width: usize) -> Array2<f32> {
    let (frames, columns) = features.dim();
    let mut wide = Array2::zeros((frames, columns * width));
    for (frame, neighbour) in ndarray::indices((frames, width)) {
        if let Some(from) =
            (frame + neighbour).checked_sub(width / 2).filter(|&it| it < frames && columns > 0)
        {
            wide.slice_mut(s![frame, neighbour..;width]).assign(&features.row(from));
        }
    }
    wide
}
