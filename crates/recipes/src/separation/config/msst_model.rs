//! Translating MSST's model choice and model arguments to the `model` section.

use std::collections::BTreeSet;

use consort_job::{
    Error, Result,
    config::{Entry, Layer, coerce},
};
use consort_models::{Family, MsstLayout};
use serde_json::{Value, json};

/// The sections in which MSST keeps the Demucs models' arguments. Consort does not have `demucs`.
pub(super) const NAMED_SECTIONS: [&str; 3] = ["htdemucs", "hdemucs", "demucs"];

/// Rewrites `layers`, and returns the keys that were dropped as having no effect.
pub(super) fn translate(layers: &mut [Layer], family: &Family) -> Result<BTreeSet<String>> {
    let (kind, mut inert) = (family.name, BTreeSet::new());
    let Some(keys) = family.msst.filter(|keys| keys.layout != MsstLayout::LookedUp) else {
        return Ok(inert);
    };
    let fixed_value =
        |name: &str| keys.fixed.iter().find(|fixed| fixed.0 == name)?.1.parse::<Value>().ok();
    let sets_stems = |layer: &Layer| {
        let keys =
            ["stems.names", "stems.target", "training.instruments", "training.target_instrument"];
        layer.entries.iter().any(|entry| keys.contains(&entry.key.as_str()))
    };
    let last_with_stems = layers.iter().rposition(sets_stems);
    for (index, layer) in layers.iter_mut().enumerate() {
        let section = if keys.layout == MsstLayout::NamedSection { kind } else { keys.section };
        let mut upstream_origin = None;
        for entry in &mut layer.entries {
            if let Some(argument) = entry.key.strip_prefix(&format!("{section}.")) {
                entry.key = format!("model.{argument}");
                upstream_origin = Some(format!("{}: {kind} in MSST", entry.origin));
            }
        }
        if let Some(origin) = upstream_origin
            .filter(|_| keys.always_recomputes && find(layer, &["batch.recompute"]).is_none())
        {
            layer.entries.push(Entry::new("batch.recompute", true, origin));
        }
        take_stem_names(layer, last_with_stems == Some(index))?;
        take_stem_count(layer, last_with_stems == Some(index))?;
        take_channels(layer, "model.stereo")?;
        take_channels(layer, "model.audio_channels")?;
        if keys.layout == MsstLayout::NamedSection {
            take_channels(layer, "training.channels")?;
            take_segment(layer)?;
        }
        let mut kept = Vec::new();
        for entry in std::mem::take(&mut layer.entries) {
            let (section, name) = entry.key.split_once('.').unwrap_or(("", &entry.key));
            let is_inert = match section {
                "audio" => ["n_fft", "hop_length", "dim_f"].contains(&name),
                "model" => super::msst::is_among(name, keys.inert),
                _ => NAMED_SECTIONS.contains(&section),
            };
            match fixed_value(name).filter(|_| section == "model") {
                Some(only) if entry.value.is_null() || coerce(&entry.value, &only) == only => {}
                Some(only) => {
                    let Entry { key, value, origin } = entry;
                    let problem = format!("{key} is {value} (from {origin}), which Consort lacks");
                    return Err(Error::Config(format!("{problem}; it has only {only}")));
                }
                None if is_inert => inert.extend((entry.value != false).then_some(entry.key)),
                None => kept.push(entry),
            }
        }
        layer.entries = kept;
    }
    Ok(inert)
}

/// Returns the winning model type, after adding `model.type` to layers that only imply one through MSST's keys.
pub(super) fn choose_type(layers: &mut [Layer], families: &[Family]) -> Option<Entry> {
    let mut section: Option<Entry> = None;
    let mut chosen: Option<Entry> = None;
    for layer in layers.iter_mut() {
        let key =
            layer.entries.extract_if(.., |it| it.key == "model" && it.value.is_string()).last();
        let is_type =
            |entry: &Entry| ["model.type", "training.model_type"].contains(&entry.key.as_str());
        let telling = families.iter().filter(|_| chosen.is_none()).rev().filter_map(|family| {
            let keys = family.msst?;
            let is_telling = |entry: &&Entry| {
                entry.key.split_once('.').is_some_and(|(section, name)| {
                    section == keys.section && keys.telling.contains(&name)
                })
            };
            let found = Vec::from_iter(layer.entries.iter().filter(is_telling));
            Some((found.len(), Entry { value: json!(family.name), ..(*found.first()?).clone() }))
        });
        let telling = telling.max_by_key(|(count, _)| *count).map(|(_, entry)| entry);
        if let Some(entry) = key.clone().or(telling).filter(|_| !layer.entries.iter().any(is_type))
        {
            layer.entries.push(Entry { key: "model.type".into(), ..entry });
        }
        section = key.or(section);
        for entry in layer.entries.iter_mut().filter(|entry| is_type(entry)) {
            // In MSST, the type `htdemucs` covers all Demucs models, and the key `model` picks one.
            if let Some(section) = section.as_ref().filter(|_| entry.value == "htdemucs") {
                entry.value = section.value.clone();
            }
            chosen = Some(entry.clone());
        }
    }
    chosen
}

fn find<'a>(layer: &'a Layer, keys: &[&str]) -> Option<&'a Entry> {
    layer.entries.iter().find(|entry| keys.contains(&entry.key.as_str()) && !entry.value.is_null())
}

fn take(layer: &mut Layer, key: &str) -> Option<Entry> {
    layer.entries.extract_if(.., |entry| entry.key == key).last()
}

fn list_len(entry: &Entry) -> Option<u64> {
    Some(coerce(&entry.value, &json!([""])).as_array()?.len() as u64)
}

/// Turns BandIt's `stems` into a stem count. They name its weights, so they must be the stems of the same layer.
fn take_stem_names(layer: &mut Layer, is_final: bool) -> Result<()> {
    let Some(stems) = take(layer, "model.stems") else { return Ok(()) };
    let list = |entry: &Entry| coerce(&entry.value, &json!([""])).to_string().to_lowercase();
    let (names, target) = (
        find(layer, &["training.instruments", "stems.names"]),
        find(layer, &["training.target_instrument", "stems.target"]),
    );
    let agrees = names.is_none_or(|names| list(names) == list(&stems))
        || target.is_some_and(|target| list(target) == list(&stems));
    if is_final && !agrees {
        let Entry { value, origin, .. } = stems;
        return Err(Error::Config(format!(
            "the model's stems are {value} (from {origin}), but training.instruments differ; make them the same"
        )));
    }
    layer.entries.push(Entry { key: "model.sources".into(), ..stems });
    Ok(())
}

/// Removes MSST's stem count, which Consort derives from `stems`. A count that disagrees is an error, unless a
/// later layer changes the stems.
fn take_stem_count(layer: &mut Layer, is_final: bool) -> Result<()> {
    let number =
        take(layer, "model.num_stems").map(|it| (coerce(&it.value, &json!(0)).as_u64(), it));
    let sources = take(layer, "model.sources").map(|it| (list_len(&it), it));
    let names = find(layer, &["training.instruments", "stems.names"]).and_then(list_len);
    let Some((count, Entry { key, value, origin })) = number.or(sources).filter(|_| is_final)
    else {
        return Ok(());
    };
    let target = find(layer, &["training.target_instrument", "stems.target"]);
    match target {
        // With a target, a count of all instruments is fine too: only the target's head is loaded from such weights.
        Some(_) if count == Some(1) || count == names => {}
        None if names.is_none() || count == names => {}
        _ => {
            let expected = if target.is_some() { 1 } else { names.unwrap_or(0) };
            return Err(Error::Config(format!(
                "{key} is {value} (from {origin}), but training.instruments and \
                 training.target_instrument give {expected} to estimate; change one of them"
            )));
        }
    }
    Ok(())
}

fn take_channels(layer: &mut Layer, key: &str) -> Result<()> {
    let Some(Entry { value: given, origin, .. }) = take(layer, key) else { return Ok(()) };
    let value = match coerce(&given, &if key == "model.stereo" { json!(true) } else { json!(0) }) {
        Value::Bool(is_stereo) => json!(1 + u8::from(is_stereo)),
        other => other,
    };
    match find(layer, &["audio.num_channels", "audio.channels"]) {
        Some(other) if coerce(&other.value, &json!(0)) != value => {
            let (other, count) = (&other.key, &other.value);
            let problem = format!("{key} is {given}, but {other} is {count} (from {origin})");
            return Err(Error::Config(format!("{problem}; change one of them")));
        }
        Some(_) => {}
        None => {
            let origin = format!("{origin}: {key}");
            layer.entries.push(Entry { key: "audio.channels".into(), value, origin });
        }
    }
    Ok(())
}

/// Translates `training.segment`, a Demucs model's chunk length in seconds, to `inference.chunk_size`.
fn take_segment(layer: &mut Layer) -> Result<()> {
    let (rate, segment) = (take(layer, "training.samplerate"), take(layer, "training.segment"));
    if let Some(rate) = rate.clone().filter(|_| find(layer, &["audio.sample_rate"]).is_none()) {
        layer.entries.push(Entry { key: "audio.sample_rate".into(), ..rate });
    }
    let Some(segment) = segment else { return Ok(()) };
    let number = |entry: &Entry| coerce(&entry.value, &json!(0.5)).as_f64().filter(|&it| it > 0.0);
    let rate = rate.as_ref().or(find(layer, &["audio.sample_rate"])).and_then(number);
    let (Some(secs), Some(rate)) = (number(&segment), rate) else {
        return Err(Error::Config(format!(
            "training.segment (from {}) needs a number of seconds, and training.samplerate beside \
             it; or set inference.chunk_size",
            segment.origin
        )));
    };
    take(layer, "inference.chunk_size");
    let (value, origin) =
        (json!((secs * rate) as u64), format!("{}: training.segment", segment.origin));
    layer.entries.push(Entry { key: "inference.chunk_size".into(), value, origin });
    Ok(())
}
