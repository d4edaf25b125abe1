//! Exporting a separator: its weights with a config for MSST, or only its LoRA adapters.

use std::path::Path;

use candle_core::Device;
use consort_job::{
    Export, Result,
    config::{Layer, Schema, to_toml},
};

use super::{Config, Model, Separation, adversary::drop_discriminators, tuning};

const HEADER: &str = "# Written by consort export.\n";

/// Keys not reported as lost in an export: they describe a run rather than its model, or MSST takes them as flags.
const RUN_KEYS: [&str; 9] = [
    "data.train",
    "data.valid",
    "data.layout",
    "init.",
    "lora.",
    "checkpoint.",
    "validation.every",
    "batch.micro",
    "loss.group",
];

/// Writes the weights and, beside them, a YAML config for MSST, or a TOML config if MSST lacks the family.
pub(super) fn whole(recipe: &Separation, config: &Config, out: &Export) -> Result<()> {
    let in_msst = config.model.family.is_some_and(|family| family.msst.is_some());
    let (weights, beside) = (out.file()?, out.beside(if in_msst { "yaml" } else { "toml" })?);
    // Load the weights into the model first, so that they are sure to match the exported config.
    let mut loaded = out.weights.clone();
    *loaded.weights_mut() =
        Model::load(config, &out.weights, &Device::Cpu)?.network().parameters().upstream_weights();
    let lasting =
        Config { lora: Default::default(), runtime: Default::default(), ..config.clone() };
    let text = if in_msst { config.to_msst()? } else { to_toml(&lasting)? };
    loaded.write(&weights)?;
    beside.write_bytes(format!("{HEADER}{text}"))?;
    log_lost_keys(recipe, config, beside.path())
}

/// Writes the weights that a LoRA run has trained, in the format that `lora.adapters` loads.
pub(super) fn adapters(config: &Config, out: &Export) -> Result<()> {
    let adapted =
        || Ok(tuning::with_lora(Model::new(config, &Device::Cpu)?)?.network().parameters().clone());
    crate::adapters::export(&config.lora, out, adapted, drop_discriminators)
}

/// Reads the YAML back, and logs the settings that it could not express.
fn log_lost_keys(recipe: &Separation, config: &Config, yaml: &Path) -> Result<()> {
    let kept = recipe.for_training(&[Layer::file(yaml)?])?.into_config().values()?;
    let defaults = Config::default().values()?;
    let mut lost = config.values()?;
    lost.retain(|key, value| {
        let is_run_key = Layer::is_of_machine(key) || RUN_KEYS.iter().any(|it| key.starts_with(it));
        !is_run_key && kept.get(key) != Some(value) && defaults.get(key) != Some(value)
    });
    if !lost.is_empty() {
        let keys = Vec::from_iter(lost.into_keys()).join(", ");
        tracing::info!("the exported YAML leaves out settings that MSST lacks: {keys}");
    }
    Ok(())
}
