//! A summary of `metrics.jsonl` in bounded memory: everything that the report shows of the log.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::series::Series;
use crate::{
    RankTimes,
    log::{Line, Stage, Topic, entries, number, shortened},
    rank_times::RankMeans,
};

/// The limit on each of: curves of one kind (such as loss terms), timed phases, and metrics of one validation.
pub(super) const MAX_NAMES: usize = 128;
const MAX_WORST: usize = 20;
/// Of the `MAX_SKIPS` skipped steps kept, this many are the earliest (how the problem began), and the rest the latest.
const FIRST_SKIPS: usize = 10;
const MAX_SKIPS: usize = 30;
/// The limit on the causes kept for a skipped step, and also on the examples kept for each cause.
const MAX_LISTED: usize = 8;

#[derive(Default)]
pub(super) struct Digest {
    pub(super) step: u64,
    pub(super) curves: BTreeMap<Topic, BTreeMap<String, Series>>,
    /// Whether curves were dropped because there were more than [`MAX_NAMES`] of one kind.
    pub(super) lacks_curves: bool,
    pub(super) phase_secs: BTreeMap<String, f64>,
    pub(super) ranks: RankMeans,
    pub(super) examples: f64,
    pub(super) skipped: u64,
    pub(super) skips: Vec<Skip>,
    pub(super) latest: Option<Validation>,
    pub(super) best: Option<Validation>,
}

pub(super) struct Skip {
    pub(super) step: u64,
    pub(super) causes: Vec<LoggedCause>,
}

pub(super) struct LoggedCause {
    pub(super) rank: Option<u64>,
    pub(super) tensor: String,
    pub(super) examples: Vec<String>,
    pub(super) unlisted_examples: usize,
}

#[derive(Clone)]
pub(super) struct Validation {
    pub(super) step: u64,
    pub(super) criterion: Option<String>,
    pub(super) metrics: BTreeMap<String, f64>,
    pub(super) worst: Vec<(String, f64)>,
}

impl Digest {
    pub(super) fn add(&mut self, line: &Line) {
        let (step, fields) = (line.moment.step, &line.fields);
        match line.moment.stage {
            // Ignore a step that was already read: a resumed run truncates its log and writes those steps again.
            Stage::Step if step <= self.step => return,
            Stage::Step => self.add_step(line),
            Stage::Validation => {
                let validation = Validation::new(step, fields);
                if fields["is_best"] == true {
                    self.best = Some(validation.clone());
                }
                self.latest = Some(validation);
            }
        }
        line.for_each_number(|topic, name, value| {
            if topic == Topic::Phase {
                return self.spend(name, value);
            }
            let curves = self.curves.entry(topic).or_default();
            self.lacks_curves |= !update(curves, name, |series| series.push(step, value));
        });
    }

    fn add_step(&mut self, line: &Line) {
        let fields = &line.fields;
        self.step = line.moment.step;
        self.examples += fields["examples"].as_f64().unwrap_or(0.0);
        self.ranks.add(&Vec::<RankTimes>::deserialize(&fields["ranks"]).unwrap_or_default());
        if !fields["time"].is_object() {
            let secs = |key: &str| fields[key].as_f64().unwrap_or(0.0);
            self.spend("data", secs("data_wait"));
            self.spend("computing", secs("seconds") - secs("data_wait"));
        }
        if line.is_skipped() {
            self.skipped += 1;
            if self.skips.len() == MAX_SKIPS {
                self.skips.remove(FIRST_SKIPS);
            }
            let causes = list(&fields["faults"]).iter().take(MAX_LISTED).map(LoggedCause::new);
            self.skips.push(Skip { step: self.step, causes: causes.collect() });
        }
    }

    fn spend(&mut self, phase: &str, secs: f64) {
        if secs > 0.0 {
            update(&mut self.phase_secs, phase, |total| *total += secs);
        }
    }

    pub(super) fn total_secs(&self) -> f64 {
        self.phase_secs.values().sum()
    }

    pub(super) fn curves_of(&self, topic: Topic) -> impl Iterator<Item = (&str, &Series)> {
        self.curves.get(&topic).into_iter().flatten().map(|(name, series)| (name.as_str(), series))
    }

    /// The latest smoothed value of the topic's unnamed curve, such as the overall loss rather than one objective's.
    pub(super) fn recent(&self, topic: Topic) -> Option<f64> {
        self.curves.get(&topic)?.get("")?.smoothed().pop()
    }
}

/// Applies `change` to the entry `name`, adding it if there is room. Returns whether there was room.
fn update<T: Default>(
    map: &mut BTreeMap<String, T>,
    name: &str,
    change: impl FnOnce(&mut T),
) -> bool {
    if let Some(value) = map.get_mut(name) {
        change(value);
        return true;
    }
    let name = shortened(name);
    let has_room = map.len() < MAX_NAMES || map.contains_key(&name);
    if has_room {
        change(map.entry(name).or_default());
    }
    has_room
}

impl LoggedCause {
    fn new(fields: &Value) -> Self {
        let examples = list(&fields["examples"]);
        Self {
            rank: fields["rank"].as_u64(),
            tensor: text(&fields["tensor"]),
            examples: examples.iter().take(MAX_LISTED).map(text).collect(),
            unlisted_examples: examples.len().saturating_sub(MAX_LISTED),
        }
    }
}

impl Validation {
    fn new(step: u64, fields: &Value) -> Self {
        let criterion = fields["criterion"].as_str();
        let metrics = entries(&fields["metrics"])
            .enumerate()
            .filter(|(index, (name, _))| *index < MAX_NAMES || Some(*name) == criterion)
            .filter_map(|(_, (name, value))| Some((shortened(name), number(value)?)));
        let item = |item: &Value| (text(&item["name"]), item["score"].as_f64().unwrap_or(f64::NAN));
        Self {
            step,
            criterion: criterion.map(shortened),
            metrics: metrics.collect(),
            worst: list(&fields["worst"]).iter().take(MAX_WORST).map(item).collect(),
        }
    }

    /// The name and value of the metric that picks the best checkpoint.
    pub(super) fn score(&self) -> Option<(&str, f64)> {
        let criterion = self.criterion.as_deref()?;
        Some((criterion, *self.metrics.get(criterion)?))
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> String {
    shortened(value.as_str().unwrap_or_default())
}
