//! Training a separator: the checks before the first step, and its [`Task`].

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use candle_core::Tensor;
use consort_data::{LoadedStep, Loader, LoaderOptions, RandomSampler, find_audio_files};
use consort_dist::Collective;
use consort_ops::{Kernels, Parameters, Tape};
use consort_train::{
    Batches, Checkpoint, CheckpointStore, Criterion, Loss, Metrics, Observer, Share, StepBatches,
    Summary, Task, TaskResult, Trainer,
};

use super::{
    Config, Model,
    dataset::{Example, Mixtures},
    model::to_tensor,
    scoring::{SDR, Scorer},
};
use crate::{
    Error, Result, Trained,
    config::{Kind, Layer},
};

/// Trains in the run folder `out`, on the current rayon pool.
///
/// A folder that has a checkpoint is resumed. Otherwise the weights start from `init`, which
/// [`Trained::open`] must take, or else from the seed. Whatever is wrong with the config, the
/// songs' headers or the weights is refused before anything is written.
pub fn train(
    config: &Config,
    out: &Path,
    init: Option<&Path>,
    collective: &dyn Collective,
    observer: &mut dyn Observer,
) -> Result<Summary> {
    let config = complete(config)?;
    let text = toml::to_string(&config).map_err(|error| Error::Config(error.to_string()))?;
    let earlier = CheckpointStore::of_run(out).newest()?;
    if let Some(checkpoint) = &earlier {
        compare(checkpoint, &text)?;
    }

    let model = Model::new(&config)?;
    if let Some(init) = init.filter(|_| earlier.is_none()) {
        let trained = Trained::open(init)?;
        trained.load_into(model.network().parameters())?;
        tracing::info!("starting from the weights of {}", trained.path().display());
    }
    let task = Separation {
        mixtures: Arc::new(Mixtures::open(&config)?),
        scorer: Scorer::open(&config)?,
        model,
    };
    task.describe();
    if earlier.is_none_or(|checkpoint| checkpoint.progress().step < config.trainer.train.steps) {
        task.scorer.iter().try_for_each(|scorer| scorer.read_through(&task.model))?;
    }
    let trainer = Trainer::new(&task, &config.trainer, out);
    Ok(trainer.config(text).collective(collective).observer(observer).run()?)
}

/// Fills in what the run is to record for good: the stems' names, and where the data is.
fn complete(config: &Config) -> Result<Config> {
    let mut config = config.clone();
    let Some(folder) = config.data.train.first() else {
        let advice = "give --data DIR, a folder of <song>/<stem>.wav";
        return Err(Error::Config(format!("there are no songs to train on; {advice}")));
    };
    if config.stems.names.is_empty() {
        config.stems.names = stems_in(folder)?;
    }
    for folder in config.data.train.iter_mut().chain(&mut config.data.valid) {
        *folder = std::path::absolute(&*folder).unwrap_or_else(|_| folder.clone());
    }
    Ok(config)
}

/// The names that the audio files of a folder's songs have, if songs agree on them for the most part.
fn stems_in(folder: &Path) -> Result<Vec<String>> {
    let mut by_song = BTreeMap::<PathBuf, BTreeSet<String>>::new();
    for file in find_audio_files(folder)? {
        let (Some(song), Some(name)) = (file.parent(), file.file_stem()) else { continue };
        let name = Some(name.to_string_lossy().to_lowercase()).filter(|name| name != "mixture");
        by_song.entry(song.to_owned()).or_default().extend(name);
    }
    let mut counts = BTreeMap::<_, usize>::new();
    by_song.into_values().for_each(|names| *counts.entry(names).or_default() += 1);
    match counts.into_iter().max_by_key(|(names, count)| (*count, names.len())) {
        Some((names, _)) if names.len() > 1 => Ok(names.into_iter().collect()),
        _ => Err(Error::Input(format!(
            "{} has no songs of two or more stems; lay it out as <song>/<stem>.wav",
            folder.display()
        ))),
    }
}

/// Tells each setting that differs from the checkpoint's, and refuses those that its weights
/// depend on.
fn compare(checkpoint: &Checkpoint, config: &str) -> Result<()> {
    let values = |layer: Layer| -> BTreeMap<String, String> {
        layer.entries.into_iter().map(|entry| (entry.key, entry.value.to_string())).collect()
    };
    let (old, new) = (
        values(Layer::of_checkpoint(checkpoint)?),
        values(Layer::toml(Kind::Given, "config", config)?),
    );
    let keys: BTreeSet<&String> = old.keys().chain(new.keys()).collect();
    let changed = keys
        .into_iter()
        .filter(|key| !key.starts_with("runtime.") && old.get(*key) != new.get(*key));
    let describe = |key: &&String| {
        let [old, new] =
            [&old, &new].map(|values| values.get(*key).map_or("unset", String::as_str));
        format!("{key} was {old} and is now {new}")
    };
    let shapes_weights = |key: &&String| {
        ["model.", "stems.", "audio.sample_rate", "audio.channels"]
            .iter()
            .any(|start| key.starts_with(start))
    };
    let (fatal, harmless): (Vec<_>, Vec<_>) = changed.partition(shapes_weights);
    if !fatal.is_empty() {
        let (path, changes) =
            (checkpoint.path().display(), Vec::from_iter(fatal.iter().map(describe)));
        let changes = changes.join("\n  ");
        return Err(Error::Config(format!(
            "cannot resume from {path}, which is of another model:\n  {changes}\n\
             Use the run's own config.toml, or train into another --out."
        )));
    }
    harmless
        .iter()
        .for_each(|key| tracing::info!("changed since the last checkpoint: {}", describe(key)));
    Ok(())
}

struct Separation {
    model: Model,
    mixtures: Arc<Mixtures>,
    scorer: Option<Scorer>,
}

struct Batch {
    mixtures: Tensor,
    targets: Tensor,
}

impl Batch {
    fn of(examples: Vec<Example>) -> candle_core::Result<Self> {
        let tensors =
            |example: Example| Ok((to_tensor(example.mixture)?, to_tensor(example.targets)?));
        let (mixtures, targets): (Vec<_>, Vec<_>) =
            examples.into_iter().map(tensors).collect::<candle_core::Result<_>>()?;
        Ok(Self { mixtures: Tensor::stack(&mixtures, 0)?, targets: Tensor::stack(&targets, 0)? })
    }
}

impl Separation {
    fn describe(&self) {
        let (config, songs) = (self.model.config(), &self.mixtures.songs);
        let millions = self.parameters().trainable_elements() as f64 / 1e6;
        let (threads, kernels) = (rayon::current_num_threads(), Kernels::current());
        tracing::info!(
            "model: {millions:.2} million parameters, estimating {}; {threads} CPU threads, {kernels} kernels",
            config.targets().join(", ")
        );
        tracing::info!(
            "data: {} songs ({:.1} min) to train on, {} to validate on",
            songs.songs(),
            songs.duration_secs() / 60.0,
            self.validation_items()
        );
        tracing::info!(
            "run: {} steps of {} examples of {:.2} s, {} at a time",
            config.trainer.train.steps,
            config.batch.global,
            config.audio.chunk_size as f64 / f64::from(config.audio.sample_rate),
            config.batch.micro_size()
        );
        if self.scorer.is_none() {
            tracing::warn!("without --valid there is no best checkpoint, and the rate never falls");
        }
    }
}

impl Task for Separation {
    type Batch = Batch;

    fn parameters(&self) -> &Parameters {
        self.model.network().parameters()
    }

    fn batches(&self, share: Share) -> TaskResult<Batches<'_, Batch>> {
        let Config { trainer, batch, .. } = self.model.config();
        let sampler = RandomSampler::new(trainer.train.seed, batch.global, batch.micro_size())?;
        let mut options = LoaderOptions::default();
        // They sleep while they are ahead, so they take cores from the kernels only when needed.
        options.workers = rayon::current_num_threads();
        (options.rank, options.world_size) = (share.rank, share.world_size);
        let loader = Loader::start(self.mixtures.clone(), Arc::new(sampler), share.steps, options)?;
        Ok(Box::new(loader.map(|loaded| {
            let LoadedStep { micro_batches, fingerprint, .. } = loaded?;
            let batches = micro_batches.into_iter().map(Batch::of).collect::<Result<_, _>>()?;
            Ok(StepBatches::new(batches, fingerprint))
        })))
    }

    fn loss(&self, tape: &Tape, batch: &Batch) -> TaskResult<Loss> {
        let estimates = self.model.network().forward(&tape.trace(&batch.mixtures)?)?;
        let mean = self.model.config().loss.function().mean(&estimates, &batch.targets)?;
        Ok(Loss::mean_of(mean, batch.mixtures.dim(0)?))
    }

    fn validation_items(&self) -> usize {
        self.scorer.as_ref().map_or(0, |scorer| scorer.songs.len())
    }

    fn score(&self, song: usize) -> TaskResult<Metrics> {
        Ok(self.scorer.as_ref().ok_or("there are no validation songs")?.score(&self.model, song)?)
    }

    fn criterion(&self) -> Criterion {
        Criterion::Highest(SDR.to_owned())
    }
}
