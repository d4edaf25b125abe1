//! Training a separator: its [`Task`], and the call that runs it.

use std::{path::Path, sync::Arc};

use candle_core::Tensor;
use consort_data::{LoadedStep, Loader, LoaderOptions, RandomSampler};
use consort_dist::Collective;
use consort_ops::{Kernels, Parameters, Tape};
use consort_train::{
    Batches, CheckpointStore, Criterion, Loss, Metrics, Observer, Share, StepBatches, Summary,
    Task, TaskResult, Trainer,
};

use super::{
    Config, Model,
    dataset::{Example, Mixtures},
    model::to_tensor,
    preparation::{compare, complete},
    scoring::{SDR, Scorer},
};
use crate::{Error, Result, Trained};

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
    collective.announce(0, "opening the data");
    let earlier = CheckpointStore::of_run(out).newest()?;
    let config = complete(config, earlier.as_ref(), collective.world_size())?;
    let text = toml::to_string(&config).map_err(|error| Error::Config(error.to_string()))?;
    earlier.iter().try_for_each(|checkpoint| compare(checkpoint, &text))?;

    let model = Model::new(&config)?;
    match (init, &earlier) {
        (Some(init), None) => {
            let trained = Trained::open(init)?;
            let report =
                trained.initialize(model.network().parameters(), &config.init.options())?;
            tracing::info!("starting from the weights of {}: {report}", trained.path().display());
        }
        (Some(init), Some(_)) => {
            tracing::info!("{} is not read, since the run has weights of its own", init.display());
        }
        (None, None) if config.init != Default::default() => {
            let problem =
                "init.partial or init.skip is set, but there are no weights to start from";
            return Err(Error::Config(format!("{problem}; add --init WEIGHTS, or remove it")));
        }
        (None, _) => {}
    }
    let task = Separation {
        mixtures: Arc::new(Mixtures::open(&config)?),
        scorer: Scorer::open(&config)?,
        model,
    };
    task.describe(collective.world_size());
    if earlier.is_none_or(|checkpoint| checkpoint.progress().step < config.trainer.train.steps) {
        task.scorer.iter().try_for_each(|scorer| scorer.read_through(&task.model, collective))?;
    }
    collective.barrier().map_err(consort_train::Error::from)?;
    let trainer = Trainer::new(&task, &config.trainer, out);
    Ok(trainer.config(text).collective(collective).observer(observer).run()?)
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
    fn describe(&self, devices: usize) {
        let (config, songs) = (self.model.config(), &self.mixtures.songs);
        let millions = self.parameters().trainable_elements() as f64 / 1e6;
        let (threads, kernels) = (rayon::current_num_threads(), Kernels::current());
        tracing::info!(
            "model: {millions:.2} million parameters, estimating {}",
            config.targets().join(", ")
        );
        tracing::info!(
            "data: {} songs ({:.1} min) to train on, {} to validate on",
            songs.tracks().len(),
            songs.duration_secs() / 60.0,
            self.validation_items()
        );
        let (global, micro) = (config.batch.global, config.batch.micro_size());
        let accumulation = global.div_ceil(micro).div_ceil(devices);
        tracing::info!("devices: {devices} (CPU, {kernels} kernels), threads on each: {threads}");
        tracing::info!("batch: global {global}, micro {micro}, accumulation {accumulation}");
        let examples = config.trainer.train.steps.saturating_mul(global as u64);
        let secs = config.audio.chunk_size as f64 / f64::from(config.audio.sample_rate);
        let hours = examples as f64 * secs / 3600.0;
        tracing::info!("examples: {examples} of {secs:.2} s, {hours:.2} hours of audio in all");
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

    fn validation_cost(&self, song: usize) -> u64 {
        self.scorer.as_ref().map_or(0, |scorer| scorer.songs.frames(song))
    }

    fn validation_fingerprint(&self) -> u64 {
        self.scorer.as_ref().map_or(0, Scorer::fingerprint)
    }

    fn score(&self, song: usize) -> TaskResult<Metrics> {
        Ok(self.scorer.as_ref().ok_or("there are no validation songs")?.score(&self.model, song)?)
    }

    fn criterion(&self) -> Criterion {
        Criterion::Highest(SDR.to_owned())
    }
}
