//! The batches that `train` would draw, as arrays, for a training loop outside Consort.

use std::sync::Arc;

use consort_data::{Dataset, Key, Loader, LoaderOptions};
use consort_dist::Solo;
use consort_job::{
    Error, Examples, Result,
    config::{JobConfig, Micro, check_no_device_is_idle, make_absolute},
};
use ndarray::{Array3, Array4};

use super::{
    Config,
    batch::{Mix, stack},
    dataset::Mixtures,
    recipe::complete,
};

/// One rank's share of a step's global batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The targets, as `[examples, stems, channels, samples]`.
    pub stems: Array4<f32>,
    /// The inputs, as `[examples, channels, samples]`.
    pub mixtures: Array3<f32>,
}

/// Yields each step's augmented examples up to `train.steps`, while other threads load the following ones.
pub struct Batches {
    config: Config,
    loader: Loader<Mixes>,
}

impl Batches {
    /// Opens the data as `rank` of `dist.devices` ranks, with one loader thread for each thread of the current rayon
    /// pool. The first batch is that of the step after `steps_done`.
    pub fn open(config: &Config, rank: usize, steps_done: u64) -> Result<Self> {
        if config.data.train.is_empty() {
            return Err(Error::Config("there are no songs to draw from; give --data DIR".into()));
        }
        let mut config = config.clone();
        // The caller may change its working folder while the files are being read.
        make_absolute(config.data_paths_mut());
        complete(&mut config)?;
        let (global, ranks) = (config.batch.global, config.dist.devices);
        // Micro-batches matter only to normalising, so single examples make the ranks' shares as even as possible.
        let usual = if config.batch.normalize { global } else { 1 };
        let micro = config.batch.micro.and_then(Micro::examples).unwrap_or(usual).min(global);
        check_no_device_is_idle(global, micro, ranks)?;
        let mixtures = Mixtures::open(&config, &Solo)?;
        let sampler = mixtures.sampler(config.trainer.train.seed, global, micro)?;
        let mut options = LoaderOptions::default();
        (options.workers, options.rank, options.world_size) =
            (rayon::current_num_threads(), rank, ranks);
        let steps = steps_done.saturating_add(1)..=config.trainer.train.steps;
        let loader = Loader::start(Arc::new(Mixes(mixtures)), sampler, steps, options)?;
        Ok(Self { config, loader })
    }

    /// The config, with the stem names and the layout that were found in the data.
    pub fn completed_config(&self) -> &Config {
        &self.config
    }

    fn stacked(&self, micro_batches: Vec<Vec<Mix>>) -> Result<Step> {
        let (count, stems) =
            (micro_batches.iter().map(Vec::len).sum(), self.config.targets().len());
        let (channels, samples) = micro_batches[0][0].targets[0].dim();
        let [mut mixtures, mut targets] =
            [1, stems].map(|planes| Vec::with_capacity(count * planes * channels * samples));
        for mixes in micro_batches {
            stack(mixes, self.config.batch.normalize, [&mut mixtures, &mut targets]);
        }
        let misshapen =
            |error| Error::Failed(format!("a step's examples differ in shape: {error}"));
        let stems = Array4::from_shape_vec((count, stems, channels, samples), targets);
        let mixtures = Array3::from_shape_vec((count, channels, samples), mixtures);
        Ok(Step { stems: stems.map_err(misshapen)?, mixtures: mixtures.map_err(misshapen)? })
    }
}

impl Iterator for Batches {
    type Item = Result<Step>;

    fn next(&mut self) -> Option<Result<Step>> {
        Some(self.loader.next()?.and_then(|loaded| self.stacked(loaded.micro_batches)))
    }
}

struct Mixes(Mixtures);

impl Dataset for Mixes {
    type Example = Mix;
    type Error = Error;

    fn example(&self, key: Key) -> Result<Mix> {
        Ok(self.0.example(key)?.value)
    }
}
