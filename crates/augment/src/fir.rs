//! Filters of linear phase that keep the audio's timing and energy.

use std::f64::consts::{PI, TAU};
use std::sync::Arc;

use ndarray::Array2;
use serde::Serialize;

use crate::dsp::{channels, energy, gain_between, samples};
use crate::parameter::checked_rate;
use crate::random::{derive, index_below, uniform};
use crate::recordings::Source;
use crate::room::convolve;
use crate::{RecordingDraw, Recordings, Result, Transform};

/// Takes a band of frequencies out.
///
/// Both edges lie in one of the top three octaves, or both below those.
#[derive(Debug, Clone)]
pub struct BandDrop {
    sample_rate: f64,
}

/// What [`BandDrop`] draws.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct BandDropDraw {
    /// Where the band begins.
    pub low_hz: f32,
    /// Where it ends.
    pub high_hz: f32,
}

impl BandDrop {
    const NAME: &str = "band_drop";
    /// The filter's taps on each side of its middle. Its edges are 0.7% of the rate wide.
    const REACH: usize = 400;

    /// For audio of this rate.
    pub fn new(sample_rate: u32) -> Result<Self> {
        Ok(Self { sample_rate: checked_rate(Self::NAME, sample_rate)? })
    }
}

impl Transform for BandDrop {
    type Draw = BandDropDraw;

    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn draw(&self, seed: u64) -> BandDropDraw {
        const BORDERS: [f32; 5] = [0.0, 0.0625, 0.125, 0.25, 0.5];
        let range = index_below(derive(seed, "range", 0), BORDERS.len() - 1);
        let [first, second] = [0, 1].map(|edge| {
            self.sample_rate as f32
                * uniform(derive(seed, "edge", edge), BORDERS[range], BORDERS[range + 1])
        });
        BandDropDraw { low_hz: first.min(second), high_hz: first.max(second) }
    }

    fn apply(&self, draw: &BandDropDraw, audio: &mut Array2<f32>) -> Result<()> {
        let [low, high] =
            [draw.low_hz, draw.high_hz].map(|hz| TAU * f64::from(hz) / self.sample_rate);
        let tap = |index: usize| {
            let time = index as f64 - Self::REACH as f64;
            let cosine = (PI * time / Self::REACH as f64).cos();
            let blackman = 0.34 + cosine * (0.5 + 0.16 * cosine);
            match index == Self::REACH {
                true => 1.0 - (high - low) / PI,
                false => blackman * ((low * time).sin() - (high * time).sin()) / (PI * time),
            }
        };
        filter(audio, &mut Vec::from_iter((0..=2 * Self::REACH).map(|index| tap(index) as f32)));
        Ok(())
    }
}

/// Applies one of some given filters, each a recording whose first channel holds its taps.
#[derive(Debug, Clone)]
pub struct FirFilter {
    source: Source,
}

impl FirFilter {
    const NAME: &str = "fir_filter";

    /// Draws uniformly from `filters`, of which there must be at least one.
    pub fn new(filters: Arc<dyn Recordings>) -> Result<Self> {
        Ok(Self { source: Source::new(Self::NAME, filters)? })
    }
}

impl Transform for FirFilter {
    type Draw = RecordingDraw;

    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn draw(&self, seed: u64) -> RecordingDraw {
        self.source.draw(seed)
    }

    fn apply(&self, draw: &RecordingDraw, audio: &mut Array2<f32>) -> Result<()> {
        filter(audio, channels(&mut self.source.read(draw, |frames| 0..frames)?)[0]);
        Ok(())
    }
}

fn filter(audio: &mut Array2<f32>, taps: &mut [f32]) {
    if !audio.is_empty() {
        let (before, delay) = (energy(samples(audio)), taps.len() / 2);
        convolve(audio, &[taps], delay);
        let after = energy(samples(audio));
        *audio *= gain_between(after, before);
    }
}
