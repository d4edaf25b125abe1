//! The call that trains a separator.

use std::path::Path;

use consort_dist::Collective;
use consort_train::{CheckpointStore, Observer, Summary, Trainer};

use super::{
    Config, Model,
    preparation::{check_same_model, complete},
    task::Separation,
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
    earlier.iter().try_for_each(|checkpoint| check_same_model(checkpoint, &text))?;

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
    let task = Separation::open(model)?;
    task.describe(collective.world_size());
    if earlier.is_none_or(|checkpoint| checkpoint.progress().step < config.trainer.train.steps) {
        task.scorer.iter().try_for_each(|scorer| scorer.read_through(&task.model, collective))?;
    }
    collective.barrier().map_err(consort_train::Error::from)?;
    let trainer = Trainer::new(&task, &config.trainer, out);
    Ok(trainer.config(text).collective(collective).observer(observer).run()?)
}
