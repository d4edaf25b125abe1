//! Translating MSST's optimizer and scheduler keys, whose meaning depends on the chosen optimizer and scheduler.

use consort_job::{
    Error, Result,
    config::{Entry, Kind, Layer, coerce},
};
use serde_json::{Value, json};

pub(super) const RENAMED: [(&str, &str); 19] = [
    (LR, "optimizer.lr"),
    ("training.optimizer", "optimizer.name"),
    ("training.grad_clip", "optimizer.grad_clip"),
    ("training.ema_momentum", "ema.decay"),
    ("training.scheduler", "schedule.name"),
    ("training.patience", "schedule.patience"),
    ("training.reduce_factor", "schedule.factor"),
    (WARMUP, "schedule.warmup_steps"),
    ("optimizer.decouple", "optimizer.decoupled_weight_decay"),
    ("optimizer.muon_group.lr", "optimizer.lr"),
    ("optimizer.muon_group.momentum", "optimizer.momentum"),
    ("optimizer.muon_group.nesterov", "optimizer.nesterov"),
    ("optimizer.muon_group.ns_steps", "optimizer.ns_steps"),
    ("optimizer.muon_group.weight_decay", "optimizer.weight_decay"),
    (ADJUSTED_LR, "optimizer.adjust_lr_fn"),
    ("optimizer.adam_group.lr", "optimizer.adamw_lr"),
    ("optimizer.adam_group.betas", "optimizer.betas"),
    ("optimizer.adam_group.eps", "optimizer.eps"),
    ("optimizer.adam_group.weight_decay", "optimizer.adamw_weight_decay"),
];

const LR: &str = "training.lr";
const WARMUP: &str = "training.num_warmup_steps";
const ADJUSTED_LR: &str = "optimizer.muon_group.use_adjusted_lr";
pub(super) const RESTART_EPOCHS: &str = "training.restart_cycle_epochs";
const PLATEAU_KEYS: [&str; 4] =
    ["training.patience", "training.reduce_factor", "schedule.patience", "schedule.factor"];

/// MSST's optimizers that Consort lacks, each with the closest one that it has.
const LACKING: [(&str, &str); 1] = [("adago", "muon")];
/// MSST's defaults for Muon's parameter groups, where they differ from Consort's.
const MUON_DEFAULTS: [(&str, f64); 3] =
    [("optimizer.lr", 0.02), ("optimizer.adamw_lr", 3e-4), ("optimizer.adamw_weight_decay", 0.0)];

/// Whether a key, MSST's or Consort's, affects only the optimizer or the learning-rate schedule.
pub(super) fn is_update_key(key: &str) -> bool {
    let ours = RENAMED.iter().find(|(upstream, _)| *upstream == key).map_or(key, |(_, ours)| ours);
    ours.starts_with("optimizer.") || ours.starts_with("schedule.") || key == RESTART_EPOCHS
}

/// The value of one of MSST's keys, in Consort's terms.
pub(super) fn convert(key: &str, value: Value) -> Value {
    match (key, value.as_str()) {
        ("training.optimizer", Some("adamw8bit")) => {
            tracing::info!("adamw8bit is run as adamw, with 32-bit optimizer state");
            "adamw".into()
        }
        ("training.scheduler", Some("ReduceLROnPlateau")) => "plateau".into(),
        ("training.scheduler", Some("linear_scheduler")) => "linear".into(),
        ("training.scheduler", Some("cosine_scheduler")) => "cosine".into(),
        ("training.grad_clip" | "training.ema_momentum" | WARMUP, _)
            if value.is_null() || value == false =>
        {
            0.into()
        }
        (ADJUSTED_LR, _) => match coerce(&value, &true.into()).as_bool() {
            Some(true) => "original".into(),
            Some(false) => "match_rms_adamw".into(),
            None => value,
        },
        _ => value,
    }
}

/// Drops a preset's optimizer and schedule under one of MSST's configs, whose silence means Adam and `plateau`.
pub(super) fn drop_preset_choice(layers: &mut [Layer]) {
    let is_upstream = |layer: &Layer| {
        layer.kind != Kind::Preset
            && layer.entries.iter().any(|entry| entry.key == LR)
            && layer.entries.iter().any(|entry| entry.key == "training.instruments")
    };
    if layers.iter().any(is_upstream) {
        let keys = ["optimizer.name", "schedule.name", "schedule.warmup_steps"];
        for preset in layers.iter_mut().filter(|layer| layer.kind == Kind::Preset) {
            preset.entries.retain(|entry| !keys.contains(&entry.key.as_str()));
        }
    }
}

/// The optimizer and the schedule that all layers together select.
pub(super) struct Choice {
    optimizer: Value,
    schedule: Value,
    /// Where the first `optimizer.muon_group.*` or `optimizer.adam_group.*` key was set, if there is one.
    groups: Option<String>,
}

impl Choice {
    /// Finds the choice, and rejects options that Consort does not support.
    pub(super) fn of(layers: &[Layer]) -> Result<Self> {
        let entries = || layers.iter().flat_map(|layer| &layer.entries);
        let last = |keys: [&str; 2]| entries().rfind(|entry| keys.contains(&entry.key.as_str()));
        let refuse = |Entry { key, origin, .. }: &Entry, problem: String| {
            Err(Error::Config(format!("{key} (from {origin}) {problem}")))
        };

        let mut optimizer = json!("adam");
        if let Some(entry) = last(["training.optimizer", "optimizer.name"]) {
            if let Some((name, near)) = LACKING.iter().find(|(name, _)| entry.value == *name) {
                return refuse(entry, format!("is {name}, which Consort lacks; use {near}"));
            }
            optimizer =
                if entry.value == "adamw8bit" { json!("adamw") } else { entry.value.clone() };
        }
        let grouped = entries().find(|entry| group_key(&entry.key).is_some());
        if let Some(entry) = grouped.filter(|_| optimizer != "muon") {
            return refuse(
                entry,
                format!("is only read by muon, but the optimizer is {optimizer}"),
            );
        }
        for key in ["optimizer.muon_group.weight_decouple", "optimizer.adam_group.weight_decouple"]
        {
            let is_off = |entry: &&Entry| coerce(&entry.value, &true.into()) != true;
            if let Some(entry) = last([key, key]).filter(is_off) {
                return refuse(entry, "must be true, since Muon's decay is decoupled".to_owned());
            }
        }
        let schedule = last(["training.scheduler", "schedule.name"])
            .map_or(json!("plateau"), |entry| convert(&entry.key, entry.value.clone()));
        Ok(Self { optimizer, schedule, groups: grouped.map(|entry| entry.origin.clone()) })
    }

    /// Whether to drop a key that the chosen optimizer or schedule does not read. Such keys are not errors, since
    /// nearly every config and preset has a learning rate and the plateau schedule's keys.
    pub(super) fn ignores(&self, key: &str) -> bool {
        match key {
            LR => self.groups.is_some(),
            WARMUP => self.schedule == "plateau",
            RESTART_EPOCHS => self.schedule != "cosine",
            "optimizer.slice_p" => self.optimizer == "prodigy",
            _ => PLATEAU_KEYS.contains(&key) && self.schedule != "plateau",
        }
    }

    /// MSST's plateau defaults, at the lowest priority. Empty unless a layer has MSST's `training.instruments`.
    pub(super) fn plateau_defaults(&self, layers: &[Layer]) -> Vec<Entry> {
        let mut entries = layers.iter().flat_map(|layer| &layer.entries);
        let found = entries.find(|entry| entry.key == "training.instruments");
        let Some(Entry { origin, .. }) = found.filter(|_| self.schedule == "plateau") else {
            return Vec::new();
        };
        let entry = |(key, value): (&str, Value)| {
            Entry::new(key, value, format!("{origin}: MSST's default"))
        };
        [("schedule.patience", json!(10)), ("schedule.factor", json!(0.5))].map(entry).into()
    }

    /// MSST's Muon defaults, if `layer` is the first to set Muon's parameter groups. The layer's keys override them.
    pub(super) fn defaults_for(&self, layer: &Layer) -> Vec<Entry> {
        let is_first = |origin: &&String| {
            layer.entries.iter().any(|e| e.origin == **origin && group_key(&e.key).is_some())
        };
        let Some(origin) = self.groups.as_ref().filter(is_first) else { return Vec::new() };
        let entry = |(key, value): (&str, f64)| {
            Entry::new(key, value, format!("{origin}: MSST's default for muon"))
        };
        MUON_DEFAULTS.map(entry).into()
    }
}

/// The name of a key within one of Muon's groups.
pub(super) fn group_key(key: &str) -> Option<&str> {
    key.strip_prefix("optimizer.muon_group.").or_else(|| key.strip_prefix("optimizer.adam_group."))
}

/// Replaces [`RESTART_EPOCHS`] with `schedule.cycles = round(steps after warm-up / steps per cycle)`, at least 1.
pub(super) fn count_cycles(entries: &mut [Entry], epoch_steps: Option<u64>) -> Result<()> {
    let number = |key: &str| {
        let entry = entries.iter().rfind(|entry| entry.key == key)?;
        coerce(&entry.value, &0.5.into()).as_f64()
    };
    let steps = number("schedule.steps").or_else(|| number("train.steps")).unwrap_or(0.0);
    let falling_steps = steps - number("schedule.warmup_steps").unwrap_or(0.0);
    for entry in entries.iter_mut().filter(|entry| entry.key == RESTART_EPOCHS) {
        let Entry { value, origin, .. } = &*entry;
        let epochs = if value.is_null() { Some(0.0) } else { coerce(value, &0.5.into()).as_f64() };
        let cycles = match (epochs, epoch_steps) {
            (Some(..=0.0), _) => 1.0,
            (Some(epochs), Some(steps)) => {
                (falling_steps / (epochs * steps as f64)).round_ties_even()
            }
            _ => {
                return Err(Error::Config(format!(
                    "{RESTART_EPOCHS} (from {origin}) must be a number, and needs \
                     training.num_steps; or replace it with schedule.cycles"
                )));
            }
        };
        let (value, origin) =
            ((cycles.max(1.0) as u64).into(), format!("{origin}: {RESTART_EPOCHS}"));
        *entry = Entry { key: "schedule.cycles".to_owned(), value, origin };
    }
    Ok(())
}
