//! Settling a run's config before its first step, against its data and its last checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use consort_data::find_audio_files;
use consort_train::Checkpoint;

use super::Config;
use crate::{
    Error, Result,
    config::{Kind, Layer},
};

/// Fills in what the run is to record for good: the stems' names, where the data is, and the batch.
pub(super) fn complete(
    config: &Config,
    earlier: Option<&Checkpoint>,
    ranks: usize,
) -> Result<Config> {
    let mut config = config.clone();
    let Some(folder) = config.data.train.first() else {
        let advice = "give --data DIR, a folder of <song>/<stem>.wav";
        return Err(Error::Config(format!("there are no songs to train on; {advice}")));
    };
    if config.stems.names.is_empty() {
        config.stems.names = stems_in(folder)?;
    }
    for folder in config.data.train.iter_mut().chain(&mut config.data.valid) {
        *folder = std::path::absolute(&*folder).unwrap_or_else(|_| folder.clone());
    }
    if let Some(checkpoint) = earlier.filter(|_| config.batch.is_per_device) {
        let kept =
            Config::for_inference(&[Layer::of_checkpoint(checkpoint)?])?.into_config().batch.global;
        if std::mem::replace(&mut config.batch.global, kept) != kept {
            tracing::info!("the run keeps batch.global = {kept}; set that key to change it");
        }
    }
    let (global, micro) = (config.batch.global, config.batch.micro_size());
    if let Some(asked) = config.batch.micro.filter(|&asked| asked > global) {
        tracing::warn!(
            "batch.micro = {asked} is cut to batch.global = {global}; raise that for larger steps"
        );
    }
    if global.div_ceil(micro) < ranks {
        let advice = match global / ranks {
            0 => format!("use at most {global} devices, or raise batch.global"),
            smaller => format!("add --set batch.micro={smaller}, or use fewer devices"),
        };
        let problem =
            format!("batch.global = {global} with batch.micro = {micro} leaves some idle");
        return Err(Error::Config(format!(
            "each of {ranks} devices needs a micro-batch, but {problem}; {advice}"
        )));
    }
    Ok(config)
}

/// The most common set of names among the audio files of a folder's songs.
fn stems_in(folder: &Path) -> Result<Vec<String>> {
    let mut by_song = BTreeMap::<PathBuf, BTreeSet<String>>::new();
    for file in find_audio_files(folder)? {
        let (Some(song), Some(name)) = (file.parent(), file.file_stem()) else { continue };
        let name = Some(name.to_string_lossy().to_lowercase()).filter(|name| name != "mixture");
        by_song.entry(song.to_owned()).or_default().extend(name);
    }
    let mut counts = BTreeMap::<_, usize>::new();
    by_song.into_values().for_each(|names| *counts.entry(names).or_default() += 1);
    let all: BTreeSet<String> = counts.keys().flatten().cloned().collect();
    match counts.into_iter().max_by_key(|(names, count)| (*count, names.len())) {
        Some((names, _)) if names.len() > 1 => {
            let rare =
                Vec::from_iter(all.difference(&names).take(10).map(String::as_str)).join(", ");
            if !rare.is_empty() {
                tracing::warn!(
                    "left out, as only some songs have them: {rare}; set stems.names to choose"
                );
            }
            Ok(names.into_iter().collect())
        }
        _ => Err(Error::Input(format!(
            "{} has no songs of two or more stems; lay it out as <song>/<stem>.wav",
            folder.display()
        ))),
    }
}

/// Refuses a change to the settings that the checkpoint's weights depend on.
pub(super) fn check_same_model(checkpoint: &Checkpoint, config: &str) -> Result<()> {
    let values = |layer: Layer| -> BTreeMap<String, String> {
        layer.entries.into_iter().map(|entry| (entry.key, entry.value.to_string())).collect()
    };
    let (old, new) = (
        values(Layer::of_checkpoint(checkpoint)?),
        values(Layer::toml(Kind::Given, "config", config)?),
    );
    let keys: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    let changed = keys.into_iter().filter(|key| old.get(*key) != new.get(*key));
    let describe = |key: &&String| {
        let [old, new] =
            [&old, &new].map(|values| values.get(*key).map_or("unset", String::as_str));
        format!("{key} was {old} and is now {new}")
    };
    let shapes_weights = |key: &&String| {
        ["model.", "stems.", "audio.sample_rate", "audio.channels"]
            .iter()
            .any(|start| key.starts_with(start))
    };
    let fatal: Vec<_> = changed.filter(shapes_weights).collect();
    if !fatal.is_empty() {
        let (path, changes) =
            (checkpoint.path().display(), Vec::from_iter(fatal.iter().map(describe)));
        let changes = changes.join("\n  ");
        return Err(Error::Config(format!(
            "cannot resume from {path}, which is of another model:\n  {changes}\n\
             Use the run's own config.toml, or train into another --out."
        )));
    }
    Ok(())
}
