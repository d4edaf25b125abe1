//! The flags that commands share, and the config layers that they stand for.

use std::path::{Path, PathBuf};

use clap::Args;
use consort_job::{
    Error, Recipe, Released, Result, Trained,
    config::{Layer, Purpose},
};
use consort_train::CheckpointStore;
use serde::Serialize;

use crate::Session;

/// The config layers that a command's own flags stand for.
#[derive(Default)]
pub struct Flags(Vec<Result<Layer>>);

impl Flags {
    /// Sets `key` to `value`, if `flag` was given.
    pub fn set(mut self, flag: &str, key: &str, value: Option<impl Serialize>) -> Self {
        self.0.extend(value.map(|value| Layer::flag(flag, key, value)));
        self
    }

    /// Sets `key` to the list of `values`, if the repeatable `flag` was given.
    pub fn list(self, flag: &str, key: &str, values: &[impl Serialize]) -> Self {
        self.set(flag, key, Some(values).filter(|values| !values.is_empty()))
    }
}

// `--devices`, for commands that can use several. This is not a doc comment, since clap would print that as help.
#[expect(missing_docs)]
#[derive(Args)]
pub struct Devices {
    /// Number of processes to run in parallel, each with its own GPU or a share of the CPU cores [default: 1]
    #[arg(long, value_name = "N")]
    devices: Option<usize>,
}

impl Devices {
    /// The config layer that `--devices` stands for.
    pub fn flags(&self) -> Flags {
        Flags::default().set("--devices", "dist.devices", self.devices)
    }
}

// The flags that change any job's settings.
#[expect(missing_docs)]
#[derive(Args)]
pub struct Overrides {
    #[arg(long, value_name = "TYPE")]
    model: Option<String>,
    /// Run on the CPU or on a GPU [default: a GPU, if there is one and this is a CUDA build]
    #[arg(long, value_name = "KIND", value_parser = ["cpu", "cuda"])]
    device: Option<String>,
    /// Override a config key (repeatable); the `config` command lists them
    #[arg(long = "set", value_name = "KEY=VALUE")]
    assignments: Vec<String>,
    /// Replace existing output files, even if they were not made from the same input
    #[arg(long)]
    overwrite: bool,
}

impl Overrides {
    /// All config layers, lowest priority first: `base`, the files, the environment, the flags and `--set`.
    pub fn layers(
        &self,
        session: &Session,
        base: Option<Layer>,
        files: &[PathBuf],
        flags: Flags,
    ) -> Result<Vec<Layer>> {
        let (files_at, mut layers) = (base.iter().len(), Vec::from_iter(base));
        for file in files {
            layers.push(Layer::file(file)?);
        }
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        layers.push(Layer::environment(
            std::env::vars_os().map(|(name, value)| (text(name), text(value))),
        ));
        let flags_at = layers.len();
        let flags = flags
            .set("--model", "model.type", self.model.as_ref())
            .set("--device", "runtime.device", self.device.as_ref())
            .set("--overwrite", "runtime.overwrite", self.overwrite.then_some(true));
        for layer in session
            .flags
            .iter()
            .cloned()
            .map(Ok)
            .chain(flags.0)
            .chain([Layer::assignments(&self.assignments)])
        {
            layers.push(layer?);
        }
        (session.amend)(&mut layers, files_at, flags_at);
        Ok(layers)
    }
}

#[derive(Args)]
pub(crate) struct TrainingArguments {
    /// Config files (TOML, YAML or JSON), including an upstream project's own; later files override earlier ones
    #[arg(value_name = "CONFIG")]
    configs: Vec<PathBuf>,
    /// Same as CONFIG, for consistency with the other commands
    #[arg(long = "config", value_name = "FILE", hide = true, conflicts_with = "configs")]
    named_configs: Vec<PathBuf>,
    #[arg(long, value_name = "NAME")]
    pub(crate) preset: Option<String>,
    /// Training data to draw examples from (repeatable)
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// Validation data, in the same form as --data (repeatable)
    #[arg(long, value_name = "PATH")]
    valid: Vec<PathBuf>,
    #[command(flatten)]
    devices: Devices,
    #[command(flatten)]
    overrides: Overrides,
}

impl TrainingArguments {
    /// Whether the arguments name neither a config nor data.
    pub(crate) fn is_empty(&self) -> bool {
        let paths = [&self.configs, &self.named_configs, &self.data, &self.valid];
        self.preset.is_none() && paths.iter().all(|paths| paths.is_empty())
    }

    /// The config layers. If none names a model, the saved config of `run` or the architecture of `init` is the base.
    pub(crate) fn layers(
        &self,
        session: &Session,
        run: Option<&Path>,
        init: Option<&Path>,
    ) -> Result<Vec<Layer>> {
        let resumed = run.filter(|run| {
            CheckpointStore::of_run(run).steps().is_ok_and(|steps| !steps.is_empty())
        });
        let mut preset =
            self.preset.as_deref().map(|name| session.recipes.preset(name)).transpose()?;
        if let Some((preset, run)) = preset.as_mut().zip(resumed) {
            keep_training_method(preset, Layer::file(&run.join("config.toml"))?);
        }
        let flags = self.devices.flags().list("--data", "data.train", &self.data);
        let flags = flags.list("--valid", "data.valid", &self.valid);
        let configs = [&self.configs[..], &self.named_configs].concat();
        let mut layers = self.overrides.layers(session, preset, &configs, flags)?;
        let files = Vec::from_iter(layers.iter().filter(|layer| layer.path.is_some()).cloned());
        let sets = |layers: &[Layer], start: &str| {
            layers.iter().flat_map(|layer| &layer.entries).any(|entry| entry.key.starts_with(start))
        };
        if self.preset.is_some()
            || sets(&files, "model")
            || session.recipes.named_in(&files).is_some()
        {
            return Ok(layers);
        }
        if let Some(run) = resumed.filter(|_| files.is_empty() && !sets(&layers, "data.train")) {
            layers.insert(0, Layer::file(&run.join("config.toml"))?);
        } else if let Some(init) = init {
            // The weights that a run began with may be gone.
            let (path, config) = match resumed {
                Some(run) => (run.into(), Some(Layer::file(&run.join("config.toml"))?)),
                None => Trained::locate(init)?,
            };
            let chosen = layers.iter().rev().find_map(|layer| layer.value::<String>("model.type"));
            let architecture =
                config.map(|config| session.recipes.architecture(config, &path)).transpose()?;
            let is_chosen = |layer: &Layer| chosen.is_none() || layer.value("model.type") == chosen;
            layers.splice(..0, architecture.filter(is_chosen));
        }
        Ok(layers)
    }
}

/// Gives `preset` the optimizer, schedule, EMA and loss of the `saved` run, since a later release's preset may have others.
fn keep_training_method(preset: &mut Layer, saved: Layer) {
    let has_loss = preset.entries.iter().any(|entry| entry.key == "loss.names");
    let is_kept = |key: &str| {
        ["optimizer.", "schedule.", "ema."].iter().any(|section| key.starts_with(section))
            || has_loss && key == "loss.names"
    };
    preset.entries.retain(|entry| !is_kept(&entry.key));
    preset.entries.extend(saved.entries.into_iter().filter(|entry| is_kept(&entry.key)));
}

// The flags of a command that takes trained weights.
#[expect(missing_docs)]
#[derive(Args)]
pub struct WeightsArguments {
    /// Trained weights: a run folder (its best checkpoint), a checkpoint folder, a weight file, hf://OWNER/MODEL/FILE,
    /// a URL, or the name of a released model
    pub weights: PathBuf,
    /// Use the exponential moving average (EMA) of the weights
    #[arg(long)]
    ema: bool,
    /// Use the raw weights, for models that use the EMA weights by default
    #[arg(long, conflicts_with = "ema")]
    raw: bool,
    /// Config file for a weight file, or overrides for a checkpoint's saved config [default: the config of the same
    /// name next to the weight file]
    #[arg(long = "config", value_name = "FILE")]
    pub(crate) configs: Vec<PathBuf>,
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    #[command(flatten)]
    pub overrides: Overrides,
}

/// Weights that have been found, and not yet read.
pub(crate) struct Located {
    pub(crate) path: PathBuf,
    pub(crate) layers: Vec<Layer>,
    /// Whether a checkpoint, a config file or a preset says which model the weights are for.
    pub(crate) has_config: bool,
}

impl WeightsArguments {
    /// Reads the weights, and returns them with their config and its layers. For commands specific to one recipe.
    pub fn open<R: Recipe>(
        &self,
        session: &Session,
        recipe: &R,
        flags: Flags,
    ) -> Result<(Trained, R::Config, Vec<Layer>)> {
        let Located { path, layers, .. } = self.locate(session, flags)?;
        let config = session.config(recipe, &layers, Purpose::Inference)?;
        Ok((self.read(&path, recipe.about().prefers_average)?, config, layers))
    }

    pub(crate) fn locate(&self, session: &Session, flags: Flags) -> Result<Located> {
        let is_given = self.preset.is_some() || !self.configs.is_empty();
        let is_plain_file = self.weights.is_file() && !self.weights.ends_with("model.safetensors")
            || self.weights.to_string_lossy().contains("://")
            || Released::named(&self.weights).is_some();
        let (path, found) = if is_given && is_plain_file {
            (self.weights.clone(), None)
        } else {
            Trained::locate(&self.weights)?
        };
        let preset = self.preset.as_deref().map(|name| session.recipes.preset(name)).transpose()?;
        let base = preset.or(found.filter(|found| found.path.is_none() || !is_given));
        let has_config = is_given || base.is_some();
        let layers = self.overrides.layers(session, base, &self.configs, flags)?;
        Ok(Located { path, has_config, layers })
    }

    /// Like `locate`, but fails if there is no config. For commands that have no default model.
    pub(crate) fn locate_with_config(&self, session: &Session, flags: Flags) -> Result<Located> {
        let located = self.locate(session, flags)?;
        if located.has_config {
            return Ok(located);
        }
        let path = Trained::open(&located.path)?.source().display().to_string();
        Err(Error::Input(format!("no config was found for the weights {path}; add --config FILE")))
    }

    pub(crate) fn read(&self, path: &Path, prefers_average: bool) -> Result<Trained> {
        let trained = Trained::read(path, prefers_average && !self.raw)?;
        let needs_average = self.ema && (trained.config().is_some() || !prefers_average);
        let trained = if needs_average { trained.averaged()? } else { trained };
        tracing::info!("weights: {}", trained.path().display());
        Ok(trained)
    }
}
