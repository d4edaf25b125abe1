//! The call that trains a separator.

use std::path::Path;

use consort_dist::Collective;
use consort_train::{Checkpoint, CheckpointStore, Event, Observer, Summary, Trainer};

use super::{
    Config, Model,
    preparation::{check_same_model, complete},
    task::Separation,
    tuning,
};
use crate::{
    Error, Result,
    costs::{Demand, WaitWatch},
};

/// Trains in the run folder `out`, on the current rayon pool.
///
/// A folder that has a checkpoint is resumed. Otherwise the weights start from `init`, which
/// [`Trained::open`](crate::Trained::open) must take, or else from the seed. Whatever is wrong with
/// the config, the songs' headers or the weights is refused before anything is written.
pub fn train(
    config: &Config,
    out: &Path,
    init: Option<&Path>,
    collective: &dyn Collective,
    observer: &mut dyn Observer,
) -> Result<Summary> {
    collective.announce(0, "opening the data");
    let earlier = CheckpointStore::of_run(out).newest()?;
    let devices = collective.world_size();
    let (model, text) = starting_model(config, earlier.as_ref(), init, devices)?;
    let task = Separation::open(model, collective)?;
    let settings = &task.model.config().trainer;
    task.describe(devices);
    if earlier.is_none_or(|checkpoint| checkpoint.progress().step < settings.train.steps) {
        task.scorer.iter().try_for_each(|scorer| scorer.read_through(&task.model, collective))?;
    }
    collective.barrier().map_err(consort_train::Error::from)?;

    let mut waits = WaitWatch::new(|examples_per_sec| {
        task.mixtures.costs().verdict(Demand { examples_per_sec, devices })
    });
    let mut hits = |event: &Event| {
        if let (Event::Ended(_), Some(rate)) = (event, task.mixtures.hit_rate()) {
            let (percent, limit) = (100.0 * rate, config.cache.limit_gb);
            tracing::info!("cache: hit rate {percent:.1}%, within cache.limit_gb = {limit}");
        }
    };
    let trainer = Trainer::new(&task, settings, out).config(text).collective(collective);
    let trainer = trainer.profile(config.runtime.profile);
    Ok(trainer.observer(observer).observer(&mut waits).observer(&mut hits).run()?)
}

/// The model that a run begins with, unless it resumes from `earlier`, and its config as TOML.
pub(super) fn starting_model(
    config: &Config,
    earlier: Option<&Checkpoint>,
    init: Option<&Path>,
    devices: usize,
) -> Result<(Model, String)> {
    let config = complete(config, earlier, devices)?;
    // The adapters are within the run's weights, and must not be merged into those again.
    let mut recorded = config.clone();
    recorded.lora.adapters = None;
    let text = toml::to_string(&recorded).map_err(|error| Error::Config(error.to_string()))?;
    let Some(checkpoint) = earlier else { return Ok((tuning::new_model(&config, init)?, text)) };
    check_same_model(checkpoint, &config, &text)?;
    if let Some(init) = init {
        tracing::info!("{} is not read, since the run has weights of its own", init.display());
    }
    Ok((tuning::with_lora(Model::new(&config)?)?, text))
}
