//! What the recipes that train LoRA adapters have in common.

use consort_job::{Error, Export, Result};
use consort_models::{LoraConfig, adapter_file};
use consort_ops::{Parameters, Weights};

pub(crate) fn set_every_key(lora: &mut LoraConfig) {
    (lora.targets, lora.also_train) = (vec!["".into()], vec!["".into()]);
    (lora.alpha, lora.adapters, lora.parts) = (Some(0.0), Some("".into()), vec![false]);
}

/// The keys of `lora` that a resumed run must not change.
pub(crate) fn fixed_keys(lora: &LoraConfig) -> &'static [&'static str] {
    &["lora.enable", "lora.rank", "lora.alpha", "lora.targets"][..if lora.enable { 4 } else { 1 }]
}

/// Names the section in the error of one of its keys.
pub(crate) fn in_section(error: consort_models::Error) -> Error {
    match error {
        consort_models::Error::Setting { .. } => Error::Config(format!("lora.{error}")),
        other => other.into(),
    }
}

/// The names of the parameters that LoRA freezes. Adding the adapters has already rejected invalid patterns.
pub(crate) fn frozen(lora: &LoraConfig, parameters: &Parameters) -> Vec<String> {
    let names = lora.enable.then(|| lora.frozen(parameters).ok()).flatten();
    names.into_iter().flatten().map(String::from).collect()
}

pub(crate) fn describe(lora: &LoraConfig, parameters: &Parameters) {
    if lora.enable {
        let frozen = frozen(lora, parameters);
        let frozen = frozen.iter().filter_map(|name| parameters.get(name));
        let trained = parameters.trainable_elements()
            - frozen.map(|parameter| parameter.var.elem_count()).sum::<usize>();
        tracing::info!("LoRA: rank {}, with {trained} parameters to train", lora.rank);
    }
}

/// Writes the weights that a LoRA run has trained, in the format that `lora.adapters` loads. `adapted` builds the
/// run's parameters, and `tidy` may drop tensors.
pub(crate) fn export(
    lora: &LoraConfig,
    out: &Export,
    adapted: impl FnOnce() -> Result<Parameters>,
    tidy: impl FnOnce(&mut Weights),
) -> Result<()> {
    let Some(weights) = out.weights.unmerged().filter(|_| lora.enable) else {
        let path = out.weights.path().display();
        return Err(Error::Input(format!("{path} does not come from a run with lora.enable")));
    };
    let (file, mut adapters) = (out.file()?, out.weights.clone());
    *adapters.weights_mut() = adapter_file(weights.clone(), &frozen(lora, &adapted()?))?;
    tidy(adapters.weights_mut());
    adapters.write(&file)
}
