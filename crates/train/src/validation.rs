//! Scoring a validation set: each item once, on any number of ranks.

use std::collections::BTreeMap;

use consort_dist::Collective;
use serde::Serialize;

use crate::{
    Error, Metrics, Result, TaskResult,
    exchange::{Float, gather},
};

/// The result of one validation. It serialises as its line of `metrics.jsonl`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "event", rename = "validation")]
#[non_exhaustive]
pub struct ValidationRecord {
    /// The step after which the weights were scored.
    pub step: u64,
    /// How many items were scored.
    pub items: usize,
    /// The mean of each metric over the items that have it. One NaN makes it NaN.
    pub metrics: Metrics,
}

/// Deals the items to the ranks and averages their scores. The sums run in the order of the items,
/// so the result is the same on any number of ranks.
pub fn validate(
    step: u64,
    items: usize,
    collective: &dyn Collective,
    mut score: impl FnMut(usize) -> TaskResult<Metrics>,
) -> Result<ValidationRecord> {
    let mut own: Vec<(usize, BTreeMap<String, Float>)> = Vec::new();
    for item in (collective.rank()..items).step_by(collective.world_size()) {
        let scores = score(item).map_err(Error::Task)?.into_iter();
        own.push((item, scores.map(|(name, value)| (name, Float::new(value))).collect()));
    }
    let by_item: BTreeMap<_, _> = gather(collective, &own)?.into_iter().flatten().collect();

    let items = by_item.len();
    let mut by_name = BTreeMap::<String, Vec<f64>>::new();
    for (name, value) in by_item.into_values().flatten() {
        by_name.entry(name).or_default().push(value.get());
    }
    let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
    let metrics = by_name.into_iter().map(|(name, values)| (name, mean(values))).collect();
    Ok(ValidationRecord { step, items, metrics })
}
