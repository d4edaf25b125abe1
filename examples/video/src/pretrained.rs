//! The parts of a model as diffusers and transformers save them, in a folder or on Hugging Face.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use consort_data::local_file;
use consort_models::read_weights;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

pub(crate) const MAX_TEXT_BYTES: u64 = 64 << 20;
pub(crate) const OF_DIFFUSERS: [&str; 2] =
    ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"];
pub(crate) const OF_TRANSFORMERS: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

/// The first of `names` that `folder` has.
pub(crate) fn file(folder: &Path, names: &[&str]) -> Result<PathBuf> {
    let (folder_name, names_text) = (folder.display(), names.join(" or "));
    let mut fault = anyhow!(
        "there is no {names_text} in {folder_name}; give a model's folder, or hf://OWNER/MODEL"
    );
    for name in names {
        match local_file(&folder.join(name)) {
            Ok(path) if path.is_file() => return Ok(path),
            Ok(_) => {}
            Err(error) => fault = error.into(),
        }
    }
    Err(fault)
}

/// A JSON file, which must not give any key of `only` another value than it has there.
pub(crate) fn json<T: DeserializeOwned>(folder: &Path, name: &str, only: Value) -> Result<T> {
    let path = file(folder, &[name])?;
    let read = || {
        let all: Value = serde_json::from_str(&consort_data::read_text(&path, MAX_TEXT_BYTES)?)?;
        for (key, only) in only.as_object().into_iter().flatten() {
            let found = &all[key];
            let is_equal =
                found == only || found.as_f64().is_some_and(|it| Some(it) == only.as_f64());
            ensure!(found.is_null() || is_equal, "{key} is {found}, but only {only} is built");
        }
        Ok(serde_path_to_error::deserialize(all)?)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

/// The weights of a file, for one of Candle's own models.
pub(crate) fn frozen(path: &Path, device: &Device) -> Result<VarBuilder<'static>> {
    Ok(VarBuilder::from_tensors(read_weights(path)?.into_iter().collect(), DType::F32, device))
}

/// Changes when the file does.
pub(crate) fn identity(path: &Path) -> std::io::Result<String> {
    let facts = fs::metadata(path)?;
    Ok(format!("{:?} {} {:?}", path.canonicalize()?, facts.len(), facts.modified()?))
}

/// As [`json`], without the many keys that a strict `T` has no use for.
pub(crate) fn known_keys<T: Default + Serialize + DeserializeOwned>(
    folder: &Path,
    name: &str,
    only: Value,
) -> Result<T> {
    let (mut all, known): (Map<_, _>, _) =
        (json(folder, name, only)?, serde_json::to_value(T::default())?);
    all.retain(|key, value| known.get(key).is_some() && !value.is_null());
    serde_path_to_error::deserialize(Value::from(all))
        .with_context(|| format!("cannot use {}", folder.join(name).display()))
}
