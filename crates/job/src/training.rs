//! The `train` command for any recipe: opens its model and data, fits the run into memory, and starts the trainer.

use std::path::Path;

use consort_dist::Collective;
use consort_train::{Checkpoint, CheckpointStore, Event, Observer, Runtime, Summary};

use crate::{
    Context, DataTask, Error, Examples, Mode, Recipe, Result, Trained, Validation,
    config::{JobConfig, Layer, Micro, check_no_device_is_idle, leaves, make_absolute, to_toml},
    feed::Feed,
    memory::{self, Estimator},
    precision::agreed,
    run_inputs::starting_from,
};

/// Trains in the run folder `out`, on the current rayon pool.
///
/// A folder that has a checkpoint is resumed. Otherwise the weights start from `init`, or else from the seed. An
/// invalid config, bad data or weights, and a run that cannot fit in memory all fail before anything is written.
pub fn train<R: Recipe>(
    recipe: &R,
    config: &R::Config,
    out: &Path,
    init: Option<&Path>,
    world: &dyn Collective,
    observer: &mut dyn Observer,
) -> Result<Summary> {
    let earlier = CheckpointStore::of_run(out).newest()?;
    let (mut inputs, mut config) = (starting_from(init, earlier.as_ref())?, config.clone());
    let devices = world.world_size();
    let start = Start { mode: Mode::Training, init, earlier: earlier.as_ref(), devices };
    let mut feed = open(recipe, &mut config, start, world)?;
    let has_steps =
        earlier.is_none_or(|checkpoint| checkpoint.progress().step < feed.settings.train.steps);
    if has_steps {
        let is_auto = config.micro() == Some(Micro::Auto);
        let room = memory::room_mib(&feed.runtime, feed.task.parameters().device(), world, 1)?;
        feed.micro = memory::fit(&feed, Estimator::new(&feed, room)?.as_ref(), is_auto, world)?;
        if is_auto {
            *config.parts_mut().2 = Some(Micro::Examples(feed.micro));
        }
    }
    describe(&feed);
    if config.micro().is_none()
        && feed.micro < feed.global.div_ceil(devices)
        && feed.task.examples().batch_size().is_none()
    {
        tracing::info!(
            "batch.micro is unset, and leaves room for up to {} devices; a larger one may be faster on a GPU",
            feed.global.div_ceil(feed.micro)
        );
    }
    if has_steps {
        feed.task.prepare(world)?;
    }
    feed.task.files().add_to(&mut inputs, world)?;
    world.barrier().map_err(consort_train::Error::from)?;

    let mut hits = |event: &Event| {
        if let Event::Ended(_) = event
            && let Some(rate) = feed.cache_hit_rate()
        {
            tracing::info!("cache: hit rate {:.1}%, within cache.limit_gb", 100.0 * rate);
        }
    };
    let trainer = feed.trainer(out).config(to_toml(&config)?).collective(world).inputs(inputs);
    let outcome =
        trainer.profile(feed.runtime.profile).observer(observer).observer(&mut hits).run();
    outcome.map_err(|error| memory::explain(&feed, error, world))
}

pub(crate) struct Start<'a> {
    pub(crate) mode: Mode,
    pub(crate) init: Option<&'a Path>,
    pub(crate) earlier: Option<&'a Checkpoint>,
    pub(crate) devices: usize,
}

/// Opens the recipe, and updates `config` to what the run saves. A new run's `batch.micro = "auto"` is left as it is.
pub(crate) fn open<R: Recipe>(
    recipe: &R,
    config: &mut R::Config,
    start: Start,
    world: &dyn Collective,
) -> Result<Feed<R::Task>> {
    let Start { mode, init, earlier, devices } = start;
    world.announce(0, "opening the data");
    recipe.check_config(config)?;
    let (about, values) = (recipe.about(), leaves(config)?);
    if values.get("data.train").is_some_and(|paths| paths.as_array().is_some_and(Vec::is_empty)) {
        let data = about.data;
        return Err(Error::Config(format!("there is nothing to train on; give --data, {data}")));
    }
    if config.settings().validation.share.is_some() && !about.holds_out {
        let model = about.model;
        return Err(Error::Config(format!(
            "validation.share does not work for {model}; remove it, and give --valid"
        )));
    }
    let (runtime, device) = (config.runtime().clone(), config.runtime().device(world)?);
    consort_train::connect(world, &device)?;
    let precision = &mut config.parts_mut().0.train.precision;
    *precision = agreed(*precision, &device, world)?;
    make_absolute(config.data_paths_mut());

    let weights =
        init.filter(|_| earlier.is_none()).map(|path| Trained::read(path, about.prefers_average));
    let weights = weights.transpose()?;
    weights.iter().try_for_each(Trained::refuse_bag)?;
    let context = Context { mode, device, world, devices, earlier, weights: weights.into() };
    let task = recipe.open(config, &context)?;
    if let Some(weights) = context.take_weights() {
        weights.load_into(task.parameters())?;
        tracing::info!("starting from the weights of {}", weights.path().display());
    }
    if task.examples().items() == 0 {
        return Err(Error::Input(format!("the data has no examples; give --data, {}", about.data)));
    }
    *config.parts_mut().1 = runtime.lasting();
    if let Some(checkpoint) = earlier {
        check_same_model(recipe, config, checkpoint)?;
        if config.micro() == Some(Micro::Auto) {
            *config.parts_mut().2 = context.kept("batch.micro")?.or(config.micro());
        }
    }
    let values = leaves(config)?;
    let configured =
        values.get("batch.global").and_then(|global| Some([global.as_u64()? as usize; 2]));
    let [global, max_micro] = task.examples().batch_size().or(configured).unwrap_or([1; 2]);
    let micro = match config.micro() {
        Some(Micro::Examples(micro)) => micro,
        // `auto` starts from the largest size that leaves no device idle, and `memory::fit` lowers it.
        Some(Micro::Auto) => (1..=global.div_ceil(devices))
            .rfind(|&micro| global.div_ceil(micro) >= devices)
            .unwrap_or(1),
        None => task.examples().default_micro(global),
    };
    if micro > global {
        tracing::warn!(
            "batch.micro = {micro} is capped at batch.global = {global}; raise batch.global for a larger batch"
        );
    }
    let micro = micro.min(max_micro);
    check_no_device_is_idle(global, micro, devices)?;
    let may_recompute = values.get("batch.recompute").is_some_and(|is_on| is_on == false);
    let (mut settings, monitor, trial) = (recipe.trainer(config), Default::default(), None.into());
    // The best checkpoint is chosen on the weights that inference will use.
    if about.prefers_average && settings.ema.decay > 0.0 {
        let metric =
            settings.validation.metric.take().unwrap_or_else(|| task.criterion().metric().into());
        settings.validation.metric = Some(format!("ema/{}", metric.trim_start_matches("ema/")));
    }
    Ok(Feed { task, settings, runtime, devices, global, micro, may_recompute, monitor, trial })
}

fn check_same_model<R: Recipe>(
    recipe: &R,
    config: &R::Config,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let (fixed_keys, saved) =
        (recipe.fixed_keys(config), Layer::of_checkpoint(checkpoint)?.entries);
    let (defaults, values) = (leaves(&recipe.defaults(&saved))?, leaves(config)?);
    // A run from before a key existed was trained with its default.
    let is_new = |key: &str| {
        saved.iter().all(|entry| entry.key != key)
            && values.get(key).is_some_and(|value| Some(value) == defaults.get(key))
    };
    let is_fixed =
        |key: &str| fixed_keys.iter().any(|start| key.starts_with(start)) && !is_new(key);
    let changes = checkpoint.changes_to(&to_toml(config)?, is_fixed)?;
    if changes.is_empty() {
        return Ok(());
    }
    Err(Error::Config(format!(
        "cannot resume from {}, which was trained with other model settings:\n  {}\n\
         Give --out alone to resume it with its own config, or train into another --out.",
        checkpoint.path().display(),
        changes.join("\n  ")
    )))
}

pub(crate) fn describe<T: DataTask>(feed: &Feed<T>) {
    let Feed { task, global, micro, devices, .. } = feed;
    task.describe();
    tracing::info!("{}", Runtime::describe(*devices, task.parameters().device()));
    if task.examples().batch_size().is_none() {
        let accumulation = global.div_ceil(*micro).div_ceil(*devices);
        tracing::info!("batch: global {global}, micro {micro}, accumulation {accumulation}");
    }
    if task.needs_survey(*micro) {
        tracing::info!(
            "the loss compares examples across micro-batches, which costs a second forward pass; \
 a larger batch.micro can avoid that"
        );
    }
    if Validation::items(task) == 0 {
        tracing::warn!(
            "without validation data there is no best checkpoint, and a plateau schedule never lowers the learning rate; \
 add --valid"
        );
    }
}
