//! Writing a vocoder for kNN-VC's own programs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use candle_core::Device;
use consort_models::{HifiGanConfig, write_hifigan_discriminators, write_hifigan_generator};

use super::{
    Config, Model,
    model::{GENERATOR, companion, with_discriminators},
    upstream,
};
use crate::{Error, Result, Trained};

/// Writes the generator to `out` with its JSON beside it, and returns the files.
///
/// If `out` is named like `g_00001000.pt`, the discriminators go to a `do_` file, from which
/// upstream trains on with new optimizers.
pub(crate) fn export(config: &Config, trained: &Trained, out: &Path) -> Result<Vec<PathBuf>> {
    let unwritable = |path: &Path, problem: &str| {
        Error::Input(format!("cannot write {}: {problem}", path.display()))
    };
    if out.extension().is_some_and(|it| it == "safetensors" || it == "json") {
        return Err(unwritable(out, "kNN-VC loads a PyTorch file; name it like g_00001000.pt"));
    }
    let (model, trained) =
        (Model::load(config, trained, &Device::Cpu)?, with_discriminators(trained.clone())?);
    let mut others =
        companion(out).filter(|_| !trained.weights().keys().all(|it| it.starts_with(GENERATOR)));
    if config.network().discriminator_channels != HifiGanConfig::default().discriminator_channels
        && others.take().is_some()
    {
        tracing::info!(
            "no do_ file is written, since upstream has no discriminators of this width"
        );
    }
    let json = out.with_extension("json");
    let is_ours = fs::read_to_string(&json).is_ok_and(|it| it.contains(upstream::MARK));
    if let Some(path) = others.iter().chain([&json]).find(|path| !is_ours && path.exists()) {
        return Err(unwritable(path, "it is a file that no export wrote; choose another --out"));
    }
    trained.export_with(out, write_hifigan_generator)?;
    let text = format!("{:#}\n", upstream::json_of(model.config()));
    fs::write(&json, text).map_err(|error| unwritable(&json, &error.to_string()))?;
    if let Some(path) = &others {
        let optimizer = &config.trainer.optimizer;
        let settings = (optimizer.lr, optimizer.betas.unwrap_or([0.9, 0.999]));
        trained.export_with(path, |path, weights| {
            write_hifigan_discriminators(path, weights, trained.step(), settings)
        })?;
    }
    Ok([out.to_owned(), json].into_iter().chain(others).collect())
}
