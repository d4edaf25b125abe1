//! The call that trains a separator.

use std::path::Path;

use consort_dist::Collective;
use consort_train::{Checkpoint, CheckpointStore, Event, Observer, Summary, Trainer};

use super::{
    Config, Model,
    preparation::{check_same_model, complete},
    task::Separation,
};
use crate::{
    Error, Result, Trained,
    costs::{Demand, WaitWatch},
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
    let text = toml::to_string(&config).map_err(|error| Error::Config(error.to_string()))?;
    earlier.iter().try_for_each(|checkpoint| check_same_model(checkpoint, &text))?;

    let model = Model::new(&config)?;
    match (init, earlier) {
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
    Ok((model, text))
}
