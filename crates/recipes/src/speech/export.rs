//! Writing a model for F5-TTS's own programs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use candle_core::Device;

use super::{Config, Model, Tokenizer, model::VOCABULARY, upstream};
use crate::{Error, Result, Trained};

/// The first line of the YAML, by which a later export knows that it may replace the files.
const HEADER: &str = "# Written by consort export, which replaces this file and its vocabulary.\n";

/// Writes weights from [`open_weights`](super::open_weights) to `out`, a `.safetensors` file, and
/// beside it their YAML and their vocabulary. Returns the files.
pub(crate) fn export(config: &Config, trained: &Trained, out: &Path) -> Result<Vec<PathBuf>> {
    let unwritable = |path: &Path, problem: &str| {
        Error::Input(format!("cannot write {}: {problem}", path.display()))
    };
    if out.extension().is_none_or(|extension| extension != "safetensors") {
        return Err(unwritable(
            out,
            "F5-TTS loads weights alone from a .safetensors file; name it so",
        ));
    }
    let (yaml, vocabulary) = (out.with_extension("yaml"), out.with_extension(VOCABULARY));
    let is_ours = fs::read(&yaml).is_ok_and(|it| it.starts_with(HEADER.as_bytes()));
    if let Some(path) = [&yaml, &vocabulary].into_iter().find(|path| !is_ours && path.exists()) {
        return Err(unwritable(path, "it is a file that no export wrote; choose another --out"));
    }
    let (model, mut exported) = (Model::load(config, trained, &Device::Cpu)?, trained.clone());
    *exported.weights_mut() = model.network().upstream_weights(trained.step())?;
    exported.export(out)?;

    // JSON is YAML too.
    let name = vocabulary.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut texts = vec![(yaml, format!("{HEADER}{:#}\n", upstream::model_section(config, &name)))];
    if config.text.tokenizer != Tokenizer::Byte {
        texts.push((vocabulary, model.vocabulary().tokens().join("\n") + "\n"));
    }
    let mut files = vec![out.to_owned()];
    for (path, text) in texts {
        fs::write(&path, text).map_err(|error| unwritable(&path, &error.to_string()))?;
        files.push(path);
    }
    Ok(files)
}
