//! The settings of a job.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use consort_ops::Weights;
use consort_train::{Checkpoint, CheckpointStore, Runtime, Settings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{UnetConfig, diffusion::Schedule, upstream};

const MAX_BYTES: u64 = 1 << 20;
const TRAINER_SECTIONS: [&str; 6] =
    ["train", "optimizer", "schedule", "ema", "validation", "checkpoint"];

/// Every setting, under upstream's key if it has one. docs/video.md describes them.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The run folder.
    pub output_dir: Option<PathBuf>,
    pub(crate) pretrained_model_path: Option<PathBuf>,
    pub(crate) resume_from_checkpoint: Option<PathBuf>,
    pub(crate) text_encoder: Option<PathBuf>,
    pub(crate) trainable_modules: Option<Vec<String>>,
    pub(crate) train_batch_size: usize,
    pub(crate) gradient_accumulation_steps: usize,
    pub(crate) gradient_checkpointing: bool,
    pub(crate) use_offset_noise: bool,
    pub(crate) offset_noise_strength: f64,
    pub(crate) caption_dropout: f64,
    pub(crate) max_bad_files: usize,
    pub(crate) cache: bool,
    pub(crate) cache_dir: Option<PathBuf>,
    pub(crate) unet: Option<UnetConfig>,
    pub(crate) scheduler: Option<Schedule>,
    pub(crate) train_data: Data,
    pub(crate) validation_data: Sampling,
    /// The processes.
    pub dist: consort_dist::Settings,
    /// The device and the threads of each.
    pub runtime: Runtime,
    #[serde(skip)]
    pub(crate) trainer: Settings,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Data {
    pub(crate) video_dir: PathBuf,
    pub(crate) train_list: PathBuf,
    pub(crate) valid_list: Option<PathBuf>,
    pub(crate) n_sample_frames: usize,
    pub(crate) width: usize,
    pub(crate) height: usize,
    pub(crate) sample_start_idx: usize,
    pub(crate) sample_frame_rate: usize,
    pub(crate) sample_frame_rates: Option<Vec<usize>>,
}

/// The section `validation_data`. The sizes that it leaves out are those of training.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    pub(crate) prompts: Option<Vec<String>>,
    pub(crate) video_length: Option<usize>,
    pub(crate) width: Option<usize>,
    pub(crate) height: Option<usize>,
    pub(crate) num_inference_steps: usize,
    pub(crate) guidance_scale: f64,
    pub(crate) fps: usize,
}

impl Config {
    /// Reads a YAML file, and changes it by each `KEY=VALUE`.
    pub fn read(path: &Path, changes: &[String]) -> Result<Self> {
        let text = consort_data::read_text(path, MAX_BYTES)?;
        let read = || Self::of_layers(serde_saphyr::from_str(&text)?, changes);
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    /// The config of a run or a checkpoint, with its weights; or of a YAML file, which names them.
    pub fn of_model(path: &Path, changes: &[String]) -> Result<(Self, Option<Weights>)> {
        if path.is_file() {
            let config = Self::read(path, changes)?;
            ensure!(
                config.pretrained_model_path.is_some() || config.resume_from_checkpoint.is_some(),
                "{} names no weights; give a run's folder",
                path.display()
            );
            return Ok((config, None));
        }
        let checkpoint = match Checkpoint::is_at(path) {
            true => Checkpoint::open(path)?,
            false => CheckpointStore::of_run(path)
                .last()?
                .with_context(|| format!("{} is no run with a checkpoint", path.display()))?,
        };
        let config = Self::of_layers(toml::from_str(&checkpoint.config()?)?, changes);
        let config =
            config.with_context(|| format!("cannot use the config of {}", path.display()))?;
        let mut weights = checkpoint.weights()?;
        weights.extend(checkpoint.average()?.into_iter().flatten());
        Ok((config, Some(weights)))
    }

    fn of_layers(file: Map<String, Value>, changes: &[String]) -> Result<Self> {
        let mut all = upstream::defaults();
        upstream::merge(&mut all, "", file.into())?;
        for change in changes {
            let (key, text) =
                change.split_once('=').with_context(|| format!("write `{change}` as KEY=VALUE"))?;
            upstream::merge(
                &mut all,
                key,
                serde_saphyr::from_str(text).unwrap_or_else(|_| json!(text)),
            )?;
        }
        let own =
            TRAINER_SECTIONS.iter().filter_map(|&it| Some((it, all.as_object_mut()?.remove(it)?)));
        let trainer = serde_path_to_error::deserialize(Value::from_iter(own))?;
        let config = Self { trainer, ..serde_path_to_error::deserialize(all)? };
        config.check().map(|()| config)
    }

    fn check(&self) -> Result<()> {
        let (data, [frames, height, width]) = (&self.train_data, self.sample_size());
        let counts = [
            ("train_batch_size", self.train_batch_size),
            ("gradient_accumulation_steps", self.gradient_accumulation_steps),
            ("train_data.n_sample_frames", data.n_sample_frames),
            ("train_data.width", data.width),
            ("train_data.height", data.height),
            ("train_data.sample_frame_rate", data.sample_frame_rate),
            ("the number of train_data.sample_frame_rates", self.rates().len()),
            ("validation_data.video_length", frames),
            ("validation_data.width", width),
            ("validation_data.height", height),
            ("validation_data.num_inference_steps", self.validation_data.num_inference_steps),
            ("validation_data.fps", self.validation_data.fps),
        ];
        let rates = self.rates().into_iter().map(|it| ("one of train_data.sample_frame_rates", it));
        if let Some((key, count)) =
            counts.into_iter().chain(rates).find(|it| !(1..=4096).contains(&it.1))
        {
            bail!("{key} is {count}, but must be from 1 to 4096");
        }
        ensure!((0.0..=1.0).contains(&self.caption_dropout), "caption_dropout must be from 0 to 1");
        self.dist.check()?;
        Ok(self.trainer.check()?)
    }

    /// The strides that a clip's frames are taken at.
    pub(crate) fn rates(&self) -> Vec<usize> {
        let data = &self.train_data;
        data.sample_frame_rates.clone().unwrap_or_else(|| vec![data.sample_frame_rate])
    }

    /// The frames, height and width of a sample.
    pub(crate) fn sample_size(&self) -> [usize; 3] {
        let (own, data) = (&self.validation_data, &self.train_data);
        [
            own.video_length.unwrap_or(data.n_sample_frames),
            own.height.unwrap_or(data.height),
            own.width.unwrap_or(data.width),
        ]
    }

    /// As a run keeps it: TOML that is valid from any folder.
    pub(crate) fn recorded(&self) -> Result<String> {
        let mut own = Self { output_dir: None, runtime: self.runtime.lasting(), ..self.clone() };
        let paths = [
            &mut own.pretrained_model_path,
            &mut own.resume_from_checkpoint,
            &mut own.text_encoder,
        ];
        for path in paths
            .into_iter()
            .flatten()
            .chain([&mut own.train_data.video_dir])
            .filter(|it| it.exists())
        {
            *path = std::path::absolute(&path)?;
        }
        let mut table = toml::Table::try_from(&own)?;
        table.extend(toml::Table::try_from(&self.trainer)?);
        Ok(toml::to_string(&table)?)
    }
}
