//! Settling a run's config before its first step, against its data and its last checkpoint.

use consort_data::Layout;
use consort_train::Checkpoint;

use super::{BatchConfig, Config, Micro};
use crate::{
    Error, Result,
    config::Layer,
    recording::{self, absolute, make_absolute},
};

/// Fills in what the run is to record for good: the stems' names, where the data is, and the batch.
pub(super) fn complete(
    config: &Config,
    earlier: Option<&Checkpoint>,
    ranks: usize,
) -> Result<Config> {
    let mut config = config.clone();
    let Config { data, stems, .. } = &mut config;
    if data.train.is_empty() {
        let advice = "give --data DIR, a folder of <song>/<stem>.wav";
        return Err(Error::Config(format!("there are no songs to train on; {advice}")));
    }
    if data.target_only && (data.layout != Layout::WithMixture || stems.target.is_none()) {
        let key = "data.target_only (MSST's training.single_target_from_mixture)";
        return Err(Error::Config(format!("{key} needs --dataset-type 6 and stems.target")));
    }
    if stems.names.is_empty() {
        stems.names = match data.layout {
            Layout::DryStems => vec![stems.target.clone().unwrap_or_else(|| "dry".into())],
            layout => layout.find_stems(&data.sources())?,
        };
        config.check()?;
    }
    make_paths_absolute(&mut config);
    let is_auto = config.batch.micro == Some(Micro::Auto);
    if let Some(checkpoint) = earlier.filter(|_| config.batch.is_per_device || is_auto) {
        let kept = batch_of(checkpoint)?;
        let Config { batch, .. } = &mut config;
        if batch.is_per_device && std::mem::replace(&mut batch.global, kept.global) != kept.global {
            let kept = kept.global;
            tracing::info!("the run keeps batch.global = {kept}; set that key to change it");
        }
        if is_auto {
            batch.micro = Some(Micro::Examples(kept.micro_size().min(batch.global)));
        }
    } else if is_auto {
        // The most that leaves no rank idle, which `fitting` may then lower.
        let global = config.batch.global;
        let largest = (1..=global.div_ceil(ranks)).rfind(|&micro| global.div_ceil(micro) >= ranks);
        config.batch.micro = Some(Micro::Examples(largest.unwrap_or(1)));
    }
    let (global, micro) = (config.batch.global, config.batch.micro_size());
    if let Some(asked) =
        config.batch.micro.and_then(Micro::examples).filter(|&asked| asked > global)
    {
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

fn batch_of(checkpoint: &Checkpoint) -> Result<BatchConfig> {
    let own = Layer::of_checkpoint(checkpoint)?;
    let (global, micro) = (own.value("batch.global"), own.value("batch.micro"));
    let default = BatchConfig::default();
    Ok(BatchConfig { global: global.unwrap_or(default.global), micro, ..default })
}

fn make_paths_absolute(config: &mut Config) {
    let Config { data, reverb, cache, augmentations, .. } = config;
    let folders = data.train.iter_mut().chain(&mut data.valid).chain(&mut reverb.ir_paths);
    make_absolute(folders.chain(&mut cache.folder));
    for (key, value) in augmentations.effects.values_mut().flatten() {
        if let Some(path) = value.as_str().filter(|_| key.ends_with("_path")) {
            *value = absolute(path.as_ref()).to_string_lossy().into();
        }
    }
}

/// Refuses a change to the settings that the checkpoint's weights depend on.
pub(super) fn check_same_model(checkpoint: &Checkpoint, config: &Config, text: &str) -> Result<()> {
    let mut starts = vec!["model.", "stems.", "audio.sample_rate", "audio.channels", "lora.enable"];
    if config.lora.enable {
        starts.extend(["lora.rank", "lora.alpha", "lora.targets"]);
    }
    recording::check_same_model(checkpoint, text, &starts)
}
