//! Validating the values of a separation config.

use consort_data::Layout;
pub(super) use consort_job::config::{BadSetting, bad_setting, within};

use super::{Config, ModelConfig, StemsConfig, augmentations};

/// About six minutes at 44.1 kHz.
const MAX_CHUNK_SAMPLES: usize = 1 << 24;
const MAX_BATCH: usize = 1 << 16;

pub(super) fn check(config: &Config) -> Result<(), BadSetting> {
    let Config { audio, inference, .. } = config;
    let inference_chunk = inference.chunk_size.unwrap_or(audio.chunk_size);
    within("audio.sample_rate", audio.sample_rate, 1000..=768_000)?;
    within("audio.channels", audio.channels, 1..=64)?;
    within("audio.chunk_size", audio.chunk_size, 1..=MAX_CHUNK_SAMPLES)?;
    within("loss.group", config.loss.group.unwrap_or(1), 1..=MAX_BATCH)?;
    within("inference.batch_size", inference.batch_size, 0..=MAX_BATCH)?;
    within("inference.chunk_size", inference_chunk, 1..=MAX_CHUNK_SAMPLES)?;
    within("inference.num_overlap", inference.num_overlap, 1.0..=inference_chunk as f64)?;
    within("inference.bigshifts", inference.bigshifts, 1..=100)?;
    check_stems(&config.stems)?;
    if config.model.family.is_some_and(|family| family.has_one_stem) && config.targets().len() > 1 {
        let names = config.stems.names.join(", ");
        return bad_setting(
            "stems.target",
            format!("is unset, but this model type gives one stem; name one of: {names}"),
        );
    }
    check_data(config)?;
    consort_job::config::in_section("lora", config.lora.check())?;
    check_model(&config.model, "audio.chunk_size", audio.chunk_size)?;
    check_model(&config.model, "inference.chunk_size", inference_chunk)?;
    augmentations::check(config)?;
    super::loss::check(config)?;
    super::adversarial::check(config)?;
    super::metrics::check(config)
}

fn check_model(
    model: &ModelConfig,
    chunk_key: &str,
    chunk_samples: usize,
) -> Result<(), BadSetting> {
    use consort_models::Error::{ChunkSize, Setting};
    model.settings.check(chunk_samples).or_else(|error| match error {
        Setting { name, problem } => bad_setting(&format!("model.{name}"), problem),
        ChunkSize { samples, problem } => {
            bad_setting(chunk_key, format!("is {samples}, but {problem}"))
        }
        other => bad_setting("model", other.to_string()),
    })
}

fn check_stems(StemsConfig { names, target, .. }: &StemsConfig) -> Result<(), BadSetting> {
    for (index, name) in names.iter().enumerate() {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\\', '\0']) {
            let problem = format!("has `{name}`, which cannot be a stem's file name");
            return bad_setting("stems.names", problem);
        }
        if names[..index].iter().any(|earlier| earlier.to_lowercase() == name.to_lowercase()) {
            return bad_setting("stems.names", format!("has `{name}` twice"));
        }
    }
    match target {
        Some(target) if !names.is_empty() && !names.contains(target) => bad_setting(
            "stems.target",
            format!("is `{target}`, but must be one of: {}", names.join(", ")),
        ),
        _ => Ok(()),
    }
}

fn check_data(config: &Config) -> Result<(), BadSetting> {
    let Config { data, cache, .. } = config;
    within("data.min_mean_abs", data.min_mean_abs, 0.0..=1.0)?;
    within("data.max_class_presence", data.max_class_presence, 1e-6..=1.0)?;
    data.weights.iter().try_for_each(|&weight| within("data.weights", weight, 1e-9..=1e9))?;
    let (weights, folders) = (data.weights.len(), data.train.len());
    if weights > 0 && folders > 0 && weights != folders {
        let problem = format!("has {weights}, but must have one for each --data ({folders})");
        return bad_setting("data.weights", problem);
    }
    if cache.limit_gb != 0.0 && !(0.005..=1e6).contains(&cache.limit_gb) {
        let problem = format!("is {}, but must be 0, or from 0.005 to 1000000", cache.limit_gb);
        return bad_setting("cache.limit_gb", problem);
    }
    if matches!(data.layout, Layout::DryStems | Layout::Clips) && config.targets().len() > 1 {
        return bad_setting(
            "data.layout",
            "gives one stem, the clean sound; name it in stems.target",
        );
    }
    config.degrade.check()?;
    config.reverb.check()
}
