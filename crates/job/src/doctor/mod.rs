//! The `doctor` command: checks a training job and finds its bottleneck, without training.

mod audit;
mod link;
mod report;
mod scaling;
mod step;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use consort_data::Costs;
use consort_dist::{Collective, Solo};
use consort_train::{CheckpointStore, MAX_WAITING, connect, gather, memory_trial};

pub use self::{
    audit::{Audit, Case, Kind, listen},
    report::{Coverage, Diagnosis, Finding, LoaderReport, StageCost, StepReport},
    scaling::ScalingReport,
};
use self::{link::Link, scaling::Measured};
use crate::{
    DataTask, Error, Examples, GpuReport, Mode, Recipe, Result,
    config::{JobConfig, Micro, leaves},
    feed::Feed,
    memory::{self, Estimator, Size},
    run_inputs::starting_from,
    training::{Start, describe, open},
};

/// Timing the training step must end within this long of the doctor's start.
const STEP_DEADLINE: Duration = Duration::from_secs(38);
const DEADLINE: Duration = Duration::from_secs(55);
const LOADING_TIME: Duration = Duration::from_secs(6);
const AUDIT_TIME: Duration = Duration::from_secs(8);
const WARM_UP_EXAMPLES: u64 = 16;
const TIMED_EXAMPLES: u64 = 1000;

/// Examines the job that [`train`](crate::train) would run with these arguments, in under a minute.
///
/// Fails only if training would refuse to start. `out` is read, and never written to. All ranks of `world` measure
/// their link, and then rank 0 does the rest alone; the others return `None`.
pub fn examine<R: Recipe>(
    recipe: &R,
    config: &R::Config,
    out: Option<&Path>,
    init: Option<&Path>,
    world: &dyn Collective,
) -> Result<Option<Diagnosis>> {
    let (started, mut link) = (Instant::now(), None);
    if world.world_size() > 1 {
        let device = config.runtime().device(world)?;
        connect(world, &device)?;
        link = Some(Link::measure(world, &device)?);
    }
    let outcome =
        (world.rank() == 0).then(|| diagnose(recipe, config, out, init, link, started)).transpose();
    // All ranks fail alike, so that the error reads as `train`'s does.
    let failure = outcome.as_ref().err().map(|error| (error.is_bad_input(), error.to_string()));
    match gather(world, &failure)?.swap_remove(0).filter(|_| world.rank() > 0) {
        Some((true, message)) => Err(Error::Input(message)),
        Some((false, message)) => Err(Error::Failed(message)),
        None => outcome,
    }
}

fn diagnose<R: Recipe>(
    recipe: &R,
    config: &R::Config,
    out: Option<&Path>,
    init: Option<&Path>,
    link: Option<Link>,
    started: Instant,
) -> Result<Diagnosis> {
    let mut config = config.clone();
    let devices = config.dist().world_size().map_err(|error| Error::Config(error.to_string()))?;
    let (local_devices, mut runtime) = (config.dist().devices, config.runtime().clone());
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let one_device_threads = runtime.threads.unwrap_or(cores);
    let threads = *runtime.threads.get_or_insert((cores / local_devices).max(1)) * devices;
    if let Some(file) = out.and_then(|out| out.ancestors().find(|path| path.is_file())) {
        return Err(Error::Input(format!("{} is a file; choose another --out", file.display())));
    }
    let earlier = out.map(|out| CheckpointStore::of_run(out).newest()).transpose()?.flatten();
    starting_from(init, earlier.as_ref())?;
    runtime.run(&Solo, || {
        let start = Start { mode: Mode::Examining, init, earlier: earlier.as_ref(), devices };
        let mut feed = open(recipe, &mut config, start, &Solo)?;
        let device = feed.task.parameters().device().clone();
        let gpu = GpuReport::of(&device);
        let room = memory::room_mib(&feed.runtime, &device, &Solo, local_devices)?;
        let is_auto = config.micro() == Some(Micro::Auto);
        let estimator = Estimator::new(&feed, room)?;
        // Only on the CPU can an oversized step be estimated from a smaller one. On a GPU, `fit` must accept it first.
        let micro = if is_auto || !device.is_cpu() {
            memory::fit(&feed, estimator.as_ref(), is_auto, &Solo)?
        } else {
            feed.micro
        };
        let on_host = estimator.as_ref().filter(|_| device.is_cpu());
        let shortage = on_host.map_or(Ok(None), |host| memory::shortage(&feed, host, micro))?;
        tracing::info!("timing a step");
        let (mut step, pass_secs) =
            step::measure(&feed, micro, estimator.as_ref(), started + STEP_DEADLINE)?;
        (step.available_mib, feed.micro) = (room.map(|room| room * local_devices as f64), micro);
        describe(&feed);

        let time_for = |wanted: Duration| {
            wanted.min(DEADLINE.saturating_sub(started.elapsed()) / 2).max(Duration::from_secs(1))
        };
        tracing::info!("timing the loader");
        let (costs, failure) = time_loader(&feed, Instant::now() + time_for(LOADING_TIME))?;
        tracing::info!("checking the data");
        let mut audit = Audit::new(costs, time_for(AUDIT_TIME));
        if let Some(rate) = leaves(&config)?.get("audio.sample_rate").and_then(|rate| rate.as_u64())
        {
            audit.sample_rates(&feed.task.files(), rate as u32);
        }
        feed.task.audit(&mut audit)?;
        let mut findings = audit.findings();
        let stop = failure.map(|error| format!("training would stop partway: {error}"));
        findings.extend(stop.map(|message| Finding { kind: "bad_file", message }));
        findings.extend(shortage.map(|(_, message)| Finding { kind: "memory", message }));

        let (costs, examples_per_sec) = (&audit.costs, feed.keys(1)?.len() as f64 / step.seconds);
        let busy_threads =
            examples_per_sec * (costs.cpu_secs_per_example() + costs.waiting_secs_per_example());
        let loading_share = match device.is_cpu() {
            // The loader and the model share the same threads, so loading time adds to the step time.
            true => busy_threads / (busy_threads + threads as f64),
            false => (1.0 - threads as f64 / busy_threads).max(0.0),
        };
        let is_bottleneck = loading_share > MAX_WAITING;
        let outcome = if is_bottleneck {
            "data loading is the bottleneck, and"
        } else {
            "the model is the bottleneck; data loading"
        };
        let (percent, cause) = (100.0 * loading_share, feed.verdict(costs, examples_per_sec));
        let verdict = format!("{outcome} would take {percent:.1}% of the run's time: {cause}");
        let predict = |link| {
            let lengths = feed.task.examples().lengths();
            let smallest =
                feed.trial_batch(Size { micro: 1, length: lengths[lengths.len() - 1] })?;
            let micro_batches = feed.global.div_ceil(micro);
            let measured = Measured {
                devices,
                micro_batches,
                pass_secs,
                update_secs: (step.seconds - pass_secs * micro_batches.div_ceil(devices) as f64)
                    .max(0.0),
                loading_secs: busy_threads * step.seconds,
                gradient_bytes: memory_trial(&feed, &feed.settings, devices, &smallest)?
                    .gradient_bytes,
                link,
                is_on_gpu: !device.is_cpu(),
                threads: [threads / devices, one_device_threads],
                cores_per_rank: cores as f64 / local_devices as f64,
            };
            Ok::<_, Error>(measured.predict())
        };
        let scaling = link.map(predict).transpose()?;
        let loader = LoaderReport::new(costs, feed.cache_hit_rate(), is_bottleneck);
        Ok(Diagnosis {
            gpu,
            notes: audit.notes,
            findings,
            checked: audit.checked,
            loader,
            step,
            scaling,
            verdict,
        })
    })
}

/// Runs the real loader until `deadline`, until it has made `TIMED_EXAMPLES`, or until it fails.
fn time_loader<T: DataTask>(feed: &Feed<T>, deadline: Instant) -> Result<(Costs, Option<Error>)> {
    let (mut warm_up, mut failure) = (None, None);
    for step in feed.load([4, 4], 1..=TIMED_EXAMPLES, [0, 1])? {
        let costs = feed.monitor.costs();
        failure = step.err();
        if failure.is_some() || costs.examples >= TIMED_EXAMPLES || Instant::now() >= deadline {
            break;
        } else if warm_up.is_none() && costs.examples >= WARM_UP_EXAMPLES {
            feed.monitor.reset();
            warm_up = Some(costs);
        }
    }
    let costs = feed.monitor.costs();
    Ok((warm_up.filter(|warm_up| warm_up.examples > costs.examples).unwrap_or(costs), failure))
}
