//! Helpers for validating a model's config.

use std::{fmt::Display, ops::RangeInclusive};

use crate::{Error, Result};

pub(crate) fn refuse<T>(name: &'static str, problem: String) -> Result<T> {
    Err(Error::Setting { name, problem })
}

/// Returns an error for the first named value that is outside its range.
pub(crate) fn check_ranges<T: PartialOrd + Display>(
    ranges: impl IntoIterator<Item = (&'static str, T, RangeInclusive<T>)>,
) -> Result<()> {
    let Some((name, value, range)) = ranges.into_iter().find(|it| !it.2.contains(&it.1)) else {
        return Ok(());
    };
    refuse(name, format!("is {value}, but must be from {} to {}", range.start(), range.end()))
}

pub(crate) fn check_multiple(name: &'static str, value: usize, unit: usize) -> Result<()> {
    match value.is_multiple_of(unit) {
        true => Ok(()),
        false => refuse(name, format!("is {value}, but must be a multiple of {unit}")),
    }
}

pub(crate) fn check_odd(name: &'static str, value: usize) -> Result<()> {
    match value.is_multiple_of(2) {
        true => refuse(name, format!("is {value}, but must be odd")),
        false => Ok(()),
    }
}

/// Checks the chunk length of a model that accepts any length from `shortest` upwards.
pub(crate) fn check_chunk(samples: usize, shortest: usize) -> Result<()> {
    match samples >= shortest {
        true => Ok(()),
        false => {
            let problem = format!("the model's STFTs need {shortest} samples or more");
            Err(Error::ChunkSize { samples, problem })
        }
    }
}
