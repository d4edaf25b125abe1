//! The limits of a transform's parameters, and the ranges that they are drawn from.

use std::ops::RangeInclusive;

use crate::random::{derive, index_below, uniform};
use crate::{Error, Result};

/// A parameter's name, and the values that it may have.
#[derive(Debug, Clone)]
pub(crate) struct Parameter(pub(crate) &'static str, pub(crate) RangeInclusive<f32>);

/// A range that is in order and within its parameter's limits.
#[derive(Debug, Clone)]
pub(crate) struct Span {
    transform: &'static str,
    parameter: Parameter,
    pub(crate) min: f32,
    pub(crate) max: f32,
}

/// One or more values within their parameter's limits.
#[derive(Debug, Clone)]
pub(crate) struct Choices(&'static str, Vec<f32>);

impl Choices {
    pub(crate) fn draw(&self, seed: u64) -> f32 {
        self.1[index_below(derive(seed, self.0, 0), self.1.len())]
    }
}

impl Parameter {
    pub(crate) fn choices(self, transform: &'static str, values: &[f32]) -> Result<Choices> {
        let Self(name, limits) = self;
        if values.is_empty() || !values.iter().all(|value| limits.contains(value)) {
            let expected = format!("one or more from {} to {}", limits.start(), limits.end());
            return Err(Error::parameter(transform, name, format!("{values:?}"), expected));
        }
        Ok(Choices(name, values.to_vec()))
    }

    pub(crate) fn span(self, transform: &'static str, range: RangeInclusive<f32>) -> Result<Span> {
        let (Self(name, limits), (min, max)) = (&self, range.into_inner());
        if !(limits.contains(&min) && limits.contains(&max) && min <= max) {
            let expected = format!("in order and within {} to {}", limits.start(), limits.end());
            return Err(Error::parameter(transform, name, format!("{min} to {max}"), expected));
        }
        Ok(Span { transform, parameter: self, min, max })
    }
}

impl Span {
    pub(crate) fn hash(&self, seed: u64) -> u64 {
        derive(seed, self.parameter.0, 0)
    }

    pub(crate) fn draw(&self, seed: u64) -> f32 {
        uniform(self.hash(seed), self.min, self.max)
    }

    /// Draws a frequency that is uniform on the mel scale.
    pub(crate) fn draw_mel(&self, seed: u64) -> f32 {
        let mel = |hz: f32| (hz / 700.0).ln_1p();
        let hz = 700.0 * uniform(self.hash(seed), mel(self.min), mel(self.max)).exp_m1();
        hz.clamp(self.min, self.max)
    }

    /// A draw's fields are public, so those that size or index a buffer are checked before use.
    pub(crate) fn checked(&self, value: f32) -> Result<f64> {
        let Parameter(name, limits) = &self.parameter;
        if !limits.contains(&value) {
            let expected = format!("from {} to {}", limits.start(), limits.end());
            return Err(Error::parameter(self.transform, name, value, expected));
        }
        Ok(value.into())
    }
}

/// The sample rate as a float, if audio can have it.
pub(crate) fn checked_rate(transform: &'static str, sample_rate: u32) -> Result<f64> {
    if !(100..=1_000_000).contains(&sample_rate) {
        let expected = "from 100 to 1000000 (in Hz)";
        return Err(Error::parameter(transform, "sample_rate", sample_rate, expected));
    }
    Ok(sample_rate.into())
}
