//! Translating MSST's config keys to Consort's. Any config layer may use MSST's keys.

use std::collections::{BTreeMap, BTreeSet};

use consort_job::{
    Error, Result,
    config::{Entry, Kind, Layer, Purpose, coerce, devices_of},
};
use consort_models::{FAMILIES, Family, MsstLayout};
use serde_json::Value;

use super::{
    msst_lora, msst_model,
    msst_optimizer::{self, Choice, RESTART_EPOCHS},
};

const RENAMED: [(&str, &str); 20] = [
    ("audio.num_channels", "audio.channels"),
    ("audio.n_fft", "model.n_fft"),
    ("audio.hop_length", "model.hop_length"),
    ("audio.dim_f", "model.dim_f"),
    ("audio.min_mean_abs", "data.min_mean_abs"),
    ("training.instruments", "stems.names"),
    ("training.target_instrument", "stems.target"),
    ("training.model_type", "model.type"),
    ("training.other_fix", "data.other_fix"),
    ("training.precompute_chunks", "data.insists_on_loud"),
    ("training.max_class_presence_ratio", "data.max_class_presence"),
    ("training.single_target_from_mixture", "data.target_only"),
    (BATCH_SIZE, "batch.micro"),
    ("model.use_torch_checkpoint", "batch.recompute"),
    ("training.q", "loss.quantile"),
    ("training.coarse_loss_clip", "loss.coarse"),
    ("training.bypass_filter", "loss.bypass_filter"),
    ("training.normalize", "batch.normalize"),
    ("training.k_sdr", "metrics.k_sdr"),
    ("loss.name", "loss.names"),
];

const USE_AMP: &str = "training.use_amp";

// MSST's keys that count batches and epochs, from which `train.steps` and the global batch are derived.
const BATCH_SIZE: &str = "training.batch_size";
const ACCUMULATION: &str = "training.gradient_accumulation_steps";
const EPOCHS: &str = "training.num_epochs";
const EPOCH_BATCHES: &str = "training.num_steps";
const COUNTS: [&str; 4] = [BATCH_SIZE, ACCUMULATION, EPOCHS, EPOCH_BATCHES];

/// Keys found in MSST's configs that neither MSST nor Consort reads. A final `*` matches any suffix.
const NEVER_READ: [&str; 10] = [
    "audio.dim_t",
    "inference.dim_t",
    "training.shift",
    "training.augmentation",
    "training.augmentation_*",
    "training.use_mp3_compress",
    "augmentations.mixup_loudness_min",
    "augmentations.mixup_loudness_max",
    "name",
    "cls",
];

/// Keys with no effect in Consort: they control MSST's internals, or features that only its command line turns on.
const WITHOUT_EFFECT: [&str; 17] = [
    "training.read_metadata_procs",
    "training.precompute_batch_for_chunks",
    "training.precompute_num_workers",
    "training.num_precompute_chunks",
    "reverb.source_extensions",
    "reverb.ir_extensions",
    "reverb.ir_cache_size",
    "reverb.load_attempts",
    "training.samplerate",
    "training.segment",
    "training.channels",
    "optimizer.foreach",
    "optimizer.fused",
    "optimizer.capturable",
    "inference.extension",
    "loss_multistft.device",
    "loss_multistft.output",
];

/// Unsupported switches. Ignoring them would give wrong results, so they are rejected when on.
const REFUSED: [&str; 2] = ["optimizer.amsgrad", "optimizer.maximize"];

pub(super) fn renamed() -> impl Iterator<Item = (&'static str, &'static str)> {
    RENAMED.into_iter().chain(msst_optimizer::RENAMED).chain(msst_lora::RENAMED)
}

/// MSST's keys, as candidates for "did you mean" suggestions.
pub(super) fn keys() -> Vec<String> {
    let renamed =
        Vec::from_iter(renamed().map(|(upstream, _)| upstream).chain([RESTART_EPOCHS, USE_AMP]));
    let keys = [&renamed[..], &COUNTS, &NEVER_READ, &WITHOUT_EFFECT, &REFUSED].concat();
    let is_whole = |key: &&str| key.contains('.') && !key.ends_with('*');
    keys.into_iter().filter(is_whole).map(String::from).collect()
}

/// Whether MSST would ignore an unknown `key`. It does, except in sections that it passes whole to a constructor.
pub(super) fn ignores(key: &str, family: &Family) -> bool {
    let section = key.split('.').next().unwrap_or(key);
    let is_laid_out =
        |family: &Family, layout| family.msst.is_some_and(|keys| keys.layout == layout);
    match section {
        "audio" | "training" | "inference" | "augmentations" => true,
        "model" => is_laid_out(family, MsstLayout::LookedUp),
        "loss_multistft" => false,
        _ if FAMILIES
            .iter()
            .any(|it| it.name == section && is_laid_out(it, MsstLayout::NamedSection)) =>
        {
            false
        }
        // Unknown keys are errors in Consort's other sections, which MSST either lacks or passes to a constructor.
        _ => serde_json::to_value(super::Config::default())
            .is_ok_and(|config| config.get(section).is_none()),
    }
}

/// Whether the value with this origin was derived from one of [`COUNTS`].
pub(super) fn is_count(origin: &str) -> bool {
    COUNTS.iter().any(|count| origin.ends_with(count))
}

pub(super) fn translate(
    mut layers: Vec<Layer>,
    family: &Family,
    purpose: Purpose,
) -> Result<Vec<Entry>> {
    for layer in layers.iter_mut().filter(|_| purpose == Purpose::Inference) {
        let is_data_key = |key: &str| {
            ["augmentations.", "reverb.", "loss_multistft."].iter().any(|it| key.starts_with(it))
        };
        layer.entries.retain(|it| !msst_optimizer::is_update_key(&it.key) && !is_data_key(&it.key));
    }
    msst_optimizer::drop_preset_choice(&mut layers);
    // For a model family that MSST lacks, leave `model.*` keys untranslated: they may share names with MSST's keys.
    let is_apart = |entry: &mut Entry| family.msst.is_none() && entry.key.starts_with("model.");
    let mut entries =
        Vec::from_iter(layers.iter_mut().flat_map(|layer| layer.entries.extract_if(.., is_apart)));
    let without_effect = msst_model::translate(&mut layers, family)?;
    let choice = Choice::of(&layers)?;
    let mut given =
        layers.iter().filter(|layer| layer.kind != Kind::Preset).flat_map(|layer| &layer.entries);
    let has_global_batch = given.any(|entry| entry.key == "batch.global");
    let mut counts = Counts::default();
    let mut unread = Unread { without_effect, ..Unread::default() };
    entries.extend(choice.plateau_defaults(&layers));
    for layer in layers {
        // A layer's explicit keys come after the values derived from it, and so override them.
        let derived = counts.update(&layer.entries)?.into_iter();
        entries.extend(derived.filter(|entry| entry.key != "batch.global" || !has_global_batch));
        entries.extend(choice.defaults_for(&layer));
        let mut stated = BTreeMap::new();
        for entry in layer.entries {
            let key = entry.key.clone();
            let Some(entry) = unread.sift(entry, &choice).and_then(rename) else { continue };
            if let Some(other) = stated.insert(entry.key.clone(), key.clone()) {
                let origin = entry.origin;
                return Err(Error::Config(format!(
                    "{other} and {key} are one setting; keep one (from {origin})"
                )));
            }
            entries.push(entry);
        }
    }
    count_devices(&mut entries)?;
    msst_optimizer::count_cycles(&mut entries, counts.epoch_steps())?;
    unread.report(purpose)?;
    Ok(entries)
}

/// Multiplies a derived `batch.global` by the number of devices, since MSST's batch size is per device.
fn count_devices(entries: &mut [Entry]) -> Result<()> {
    let count = |entry: &Entry| coerce(&entry.value, &0.into()).as_u64();
    let devices = devices_of(entries.iter())?;
    for entry in
        entries.iter_mut().filter(|entry| entry.key == "batch.global" && is_count(&entry.origin))
    {
        entry.value = count(entry).unwrap_or(0).saturating_mul(devices).into();
    }
    Ok(())
}

/// Renames one of MSST's keys to Consort's; `None` for a key that only [`Counts`] reads.
fn rename(entry: Entry) -> Option<Entry> {
    let Entry { key, value, origin } = entry;
    if let Some(ours) = super::loss::consort_key(&key) {
        return Some(Entry { key: ours, value, origin: format!("{origin}: {key}") });
    }
    if let Some(name) = value.as_str().filter(|_| key == "validation.metric") {
        return Some(Entry { value: name.replace("neg_log_wmse", "log_wmse").into(), key, origin });
    }
    if key == USE_AMP {
        let value = match coerce(&value, &true.into()) {
            Value::Bool(is_on) => if is_on { "auto" } else { "f32" }.into(),
            other => other,
        };
        return Some(Entry::new("train.precision", value, format!("{origin}: {key}")));
    }
    let Some((_, ours)) = renamed().find(|(upstream, _)| *upstream == key) else {
        return (!COUNTS.contains(&key.as_str())).then_some(Entry { key, value, origin });
    };
    let value = msst_optimizer::convert(&key, value);
    Some(Entry { key: ours.to_owned(), value, origin: format!("{origin}: {key}") })
}

/// The values of [`COUNTS`] so far. A later layer may change just one of them.
#[derive(Default)]
struct Counts(BTreeMap<&'static str, u64>);

impl Counts {
    /// Optimizer steps per epoch. MSST also steps after an epoch's last batch, even if accumulation is incomplete.
    fn epoch_steps(&self) -> Option<u64> {
        Some(self.0.get(EPOCH_BATCHES)?.div_ceil(*self.0.get(ACCUMULATION).unwrap_or(&1)))
    }

    /// Reads a layer's counts, and returns the settings derived from them.
    fn update(&mut self, entries: &[Entry]) -> Result<Vec<Entry>> {
        let mut origins = BTreeMap::new();
        for Entry { key, value, origin } in entries {
            let Some(key) = COUNTS.into_iter().find(|count| count == key) else { continue };
            let Some(count @ 1..) = coerce(value, &0.into()).as_u64() else {
                let expected = "expected a whole number, 1 or more";
                return Err(Error::Config(format!(
                    "{key} cannot be {value} (from {origin}): {expected}"
                )));
            };
            self.0.insert(key, count);
            origins.insert(key, origin);
        }
        let count = |key| self.0.get(key).copied();
        let accumulation = count(ACCUMULATION).unwrap_or(1);
        let epoch_steps = self.epoch_steps();
        let product = |a: Option<u64>, b: Option<u64>| Some(a?.saturating_mul(b?));
        let derived: [(&str, Option<u64>, &[&str]); 5] = [
            ("loss.group", count(BATCH_SIZE), &[BATCH_SIZE]),
            (
                "batch.global",
                product(count(BATCH_SIZE), Some(accumulation)),
                &[BATCH_SIZE, ACCUMULATION],
            ),
            (
                "train.steps",
                product(count(EPOCHS).or(Some(1)), epoch_steps),
                &[EPOCH_BATCHES, EPOCHS, ACCUMULATION],
            ),
            ("validation.every", epoch_steps, &[EPOCH_BATCHES, ACCUMULATION]),
            ("checkpoint.every", epoch_steps, &[EPOCH_BATCHES, ACCUMULATION]),
        ];
        let mut entries = Vec::new();
        for (key, value, sources) in derived {
            let Some((source, origin)) = sources.iter().find_map(|key| origins.get_key_value(key))
            else {
                continue;
            };
            let value = match value {
                Some(value) => value,
                // Accumulation without MSST's epoch keys is fine: step counts are then given in Consort's own keys.
                None if *source == ACCUMULATION && key != "batch.global" => continue,
                None => {
                    let (needed, advice) =
                        (sources[0], format!("set that too, or replace it with {key}"));
                    return Err(Error::Config(format!(
                        "{source} (from {origin}) needs {needed}; {advice}"
                    )));
                }
            };
            entries.push(Entry::new(key, value, format!("{origin}: {source}")));
        }
        Ok(entries)
    }
}

/// The keys dropped from the layers, to be logged in one line per kind.
#[derive(Default)]
struct Unread {
    never_read: BTreeSet<String>,
    without_effect: BTreeSet<String>,
    /// The latest value of each `REFUSED` key.
    switches: BTreeMap<String, Entry>,
}

impl Unread {
    /// Returns the entry if Consort reads it. Otherwise records its key for `report`, and returns `None`.
    fn sift(&mut self, entry: Entry, choice: &Choice) -> Option<Entry> {
        let key = entry.key.as_str();
        let is_in = |patterns: &[&str]| is_among(key, patterns);
        if is_in(&NEVER_READ) {
            self.never_read.insert(entry.key);
        } else if is_in(&WITHOUT_EFFECT)
            || choice.ignores(key)
            || msst_lora::changes_nothing(&entry)
        {
            self.without_effect.extend((entry.value != false).then_some(entry.key));
        } else if is_in(&REFUSED) {
            self.switches.insert(entry.key.clone(), entry);
        } else if msst_optimizer::group_key(key) != Some("weight_decouple") {
            return Some(entry);
        }
        None
    }

    fn report(self, purpose: Purpose) -> Result<()> {
        for (key, Entry { value, origin, .. }) in self.switches {
            if is_on(&value) && purpose == Purpose::Training {
                let advice = format!("--set {key}=false continues without it");
                return Err(Error::Config(format!(
                    "{key} (from {origin}) is not supported; {advice}"
                )));
            }
        }
        let list =
            |keys: BTreeSet<String>| (!keys.is_empty()).then(|| Vec::from_iter(keys).join(", "));
        if let Some(keys) = list(self.never_read) {
            tracing::info!("ignored, as MSST ignores them too: {keys}");
        }
        if let Some(keys) = list(self.without_effect).filter(|_| purpose == Purpose::Training) {
            tracing::info!("without effect in Consort: {keys}");
        }
        Ok(())
    }
}

/// Whether a value is true, or a number above zero.
fn is_on(value: &Value) -> bool {
    coerce(value, &true.into()) == true
        || coerce(value, &0.5.into()).as_f64().is_some_and(|p| p > 0.0)
}

/// Whether `key` matches any of `patterns`. A final `*` matches any suffix.
pub(super) fn is_among(key: &str, patterns: &[&str]) -> bool {
    let fits = |pattern: &&str| {
        pattern.strip_suffix('*').map_or(*pattern == key, |it| key.starts_with(it))
    };
    patterns.iter().any(fits)
}
