//! The rules that the values of a separation config keep to.

use std::{fmt::Display, ops::RangeInclusive};

use super::{ALL_STEMS, Augmentations, Config, Effects, ModelConfig, StemsConfig};
use crate::{Runtime, config::nearest};

/// A key, and the rest of a sentence about its value.
type Fault = (String, String);

/// About six minutes at 44.1 kHz.
const MAX_CHUNK_SAMPLES: usize = 1 << 24;
const MAX_BATCH: usize = 1 << 16;

fn within<T: PartialOrd + Display>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Fault> {
    match range.contains(&value) {
        true => Ok(()),
        false => {
            fault(key, format!("is {value}, but must be from {} to {}", range.start(), range.end()))
        }
    }
}

fn fault(key: &str, problem: impl Into<String>) -> Result<(), Fault> {
    Err((key.to_owned(), problem.into()))
}

pub(super) fn check(config: &Config) -> Result<(), Fault> {
    let Config { audio, batch, inference, .. } = config;
    let inference_chunk = inference.chunk_size.unwrap_or(audio.chunk_size);
    within("audio.sample_rate", audio.sample_rate, 1000..=768_000)?;
    within("audio.channels", audio.channels, 1..=64)?;
    within("audio.chunk_size", audio.chunk_size, 1..=MAX_CHUNK_SAMPLES)?;
    within("data.min_mean_abs", config.data.min_mean_abs, 0.0..=1.0)?;
    within("loss.quantile", config.loss.quantile, 0.0..=1.0)?;
    within("batch.micro", batch.micro.unwrap_or(1), 1..=MAX_BATCH)?;
    within("batch.global", batch.global, 1..=MAX_BATCH)?;
    within("inference.batch_size", inference.batch_size, 1..=MAX_BATCH)?;
    within("inference.chunk_size", inference_chunk, 1..=MAX_CHUNK_SAMPLES)?;
    within("inference.num_overlap", inference.num_overlap, 1..=inference_chunk)?;
    within("runtime.threads", config.runtime.threads.unwrap_or(1), 1..=Runtime::MAX_THREADS)?;
    check_stems(&config.stems)?;
    check_augmentations(&config.augmentations, &config.stems.names)?;
    if let Err(consort_dist::Error::Setting { key, problem }) = config.dist.check() {
        return fault(key, problem);
    }
    check_model(&config.model, "audio.chunk_size", audio.chunk_size)?;
    check_model(&config.model, "inference.chunk_size", inference_chunk)?;
    match config.trainer.check() {
        Err(consort_train::Error::Setting { key, problem }) => fault(key, problem),
        other => other.or_else(|error| fault("train", error.to_string())),
    }
}

fn check_model(model: &ModelConfig, chunk_key: &str, chunk_samples: usize) -> Result<(), Fault> {
    use consort_models::Error::{ChunkSize, Setting};
    let ModelConfig::Mdx23c(model) = model;
    model.check(chunk_samples).or_else(|error| match error {
        Setting { name, problem } => fault(&format!("model.{name}"), problem),
        ChunkSize { samples, problem } => fault(chunk_key, format!("is {samples}, but {problem}")),
        other => fault("model", other.to_string()),
    })
}

fn check_stems(StemsConfig { names, target }: &StemsConfig) -> Result<(), Fault> {
    for (index, name) in names.iter().enumerate() {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\\', '\0']) {
            return fault(
                "stems.names",
                format!("has `{name}`, which cannot be a stem's file name"),
            );
        }
        if names[..index].iter().any(|earlier| earlier.to_lowercase() == name.to_lowercase()) {
            return fault("stems.names", format!("has `{name}` twice"));
        }
    }
    match target {
        Some(target) if !names.is_empty() && !names.contains(target) => fault(
            "stems.target",
            format!("is `{target}`, but must be one of: {}", names.join(", ")),
        ),
        _ => Ok(()),
    }
}

fn check_augmentations(augmentations: &Augmentations, stems: &[String]) -> Result<(), Fault> {
    let Augmentations { loudness_min, loudness_max, .. } = *augmentations;
    within("augmentations.loudness_max", loudness_max, 0.0..=1000.0)?;
    within("augmentations.loudness_min", loudness_min, 0.0..=loudness_max)?;
    for &probability in &augmentations.mixup_probs {
        within("augmentations.mixup_probs", probability, 0.0..=1.0)?;
    }
    let blocks = [stems, &[ALL_STEMS.to_owned()]].concat();
    for (stem, effects) in &augmentations.effects {
        // A block for quite another stem is common in MSST configs, and only brings a warning.
        if let Some(near) = nearest(stem, &blocks)
            && !blocks.contains(stem)
            && strsim::damerau_levenshtein(&stem.to_lowercase(), &near.to_lowercase())
                <= near.len().div_ceil(5)
        {
            return fault(
                &format!("augmentations.{stem}"),
                format!("names no stem; did you mean {near}?"),
            );
        }
        let Effects { channel_shuffle, random_inverse, random_polarity } = *effects;
        for (name, probability) in [
            ("channel_shuffle", channel_shuffle),
            ("random_inverse", random_inverse),
            ("random_polarity", random_polarity),
        ] {
            let probability = probability.unwrap_or(0.0).max(0.0);
            within(&format!("augmentations.{stem}.{name}"), probability, 0.0..=1.0)?;
        }
    }
    Ok(())
}
