//! Measures the hub on many ranks that do no arithmetic, and models a step on more GPUs than there are to measure.

use std::{env, fs, path::Path, process::Command, time::Instant};

use anyhow::{Context, Result};
use candle_core::{Device, Var};
use consort_dist::{SumOrder, Traffic};
use consort_ops::Parameters;
use consort_train::{
    Batches, Event, Loss, Pass, Settings, Share, StepBatches, Task, TaskResult, Trainer,
    bucket_shares,
};

use super::Options;
use crate::{
    consort::output_of,
    gpu_check::workload::{LARGE_ROFORMER, SPEECH, Workload},
};

const WARM_UP_STEPS: u64 = 20;
const TIMED_STEPS: u64 = 200;

/// A label, a model, the GB that `--of gpu-counts` gives for its step, and how many times that batch each GPU takes.
const MODELS: [(&str, &str, f64, f64); 3] = [
    ("BS-RoFormer, 8 s on each GPU", LARGE_ROFORMER, 189.0, 1.0),
    ("F5-TTS, 3,200 frames on each GPU", SPEECH, 53.0, 1.0),
    ("F5-TTS, 38,400 frames on each GPU", SPEECH, 53.0, 12.0),
];

// The modelled cluster: hosts of 8 H100s, with NVLink within a host, and a 400 Gbit/s adapter for each GPU.
const GPUS_PER_HOST: usize = 8;
const MEMORY_BYTES_PER_SEC: f64 = 2e12;
const LINK_BYTES_PER_SEC: [f64; 2] = [300e9, 40e9];
const ROUND_SECS: f64 = 30e-6;
/// Adam reads a weight, its gradient and two moments, and writes three of them.
const UPDATE_BYTES_PER_ELEMENT: f64 = 28.0;

pub(super) fn run(options: &Options) -> Result<()> {
    let mut hub_secs_per_rank = 0.0;
    for ranks in [8, 64, 256] {
        let [hub_secs, step_secs] = options.alternate(|| {
            let (mut xtask, run) = (Command::new(env::current_exe()?), tempfile::tempdir()?);
            Ok(serde_json::from_str(&output_of(
                xtask.args(["time-hub", &ranks.to_string()]).arg(run.path()),
            )?)?)
        })?;
        let [hub_ms, step_ms] = [hub_secs, step_secs].map(|secs| secs * 1e3);
        println!(
            "{ranks:3} idle ranks: the hub uses {hub_ms:.2} CPU ms a step, which takes {step_ms:.1} ms here"
        );
        hub_secs_per_rank = hub_secs / f64::from(ranks);
    }
    for (label, name, gb, batches) in MODELS {
        let parameters = Workload::new(name, &Device::Cpu)?.parameters;
        let elements = parameters.trainable_elements() as f64;
        let update_secs = elements * UPDATE_BYTES_PER_ELEMENT / MEMORY_BYTES_PER_SEC;
        let pass_secs = batches * (gb * 1e9 / MEMORY_BYTES_PER_SEC - update_secs);
        println!(
            "{label}: {:.0} million parameters, modelled as {:.1} ms on 1 GPU",
            elements / 1e6,
            (pass_secs + update_secs) * 1e3
        );
        for gpus in [8, 64, 512] {
            let [update, sum, gather] = model(&parameters, gpus, pass_secs);
            let hub = hub_secs_per_rank * gpus as f64;
            let step = pass_secs + update + sum + gather + hub;
            let percent = 100.0 * (pass_secs + update_secs) / step;
            let [step, sum, gather, hub] = [step, sum, gather, hub].map(|secs| secs * 1e3);
            println!(
                "  {gpus:3} GPUs: {step:.1} ms, of which sum {sum:.1}, gather {gather:.1}, hub {hub:.1}; {percent:.0}% efficient"
            );
        }
    }
    Ok(())
}

/// The seconds of the optimizer, of the sum after the backward pass has ended, and of gathering the weights.
fn model(parameters: &Parameters, gpus: usize, pass_secs: f64) -> [f64; 3] {
    let (buckets, order) = (bucket_shares(parameters, gpus), SumOrder::new(vec![1; gpus]));
    let owned =
        Vec::from_iter((0..gpus).map(|rank| buckets.iter().map(|lens| lens[rank]).sum::<usize>()));
    // The backward pass is the last two thirds of a pass, and is taken to finish gradients at an even rate.
    let (total, mut finished, mut end) = (parameters.trainable_elements() as f64, 0, 0f64);
    for lens in &buckets {
        finished += lens.iter().sum::<usize>();
        let ready = pass_secs * (1.0 + 2.0 * finished as f64 / total) / 3.0;
        end = end.max(ready) + seconds_of(gpus, |rank| Traffic::of_reducing(rank, &order, lens));
    }
    let update = owned.iter().copied().max().unwrap_or(0) as f64 * UPDATE_BYTES_PER_ELEMENT
        / MEMORY_BYTES_PER_SEC;
    [update, end - pass_secs, seconds_of(gpus, |rank| Traffic::of_gathering(rank, &owned))]
}

/// Each round lasts as long as its busiest link.
fn seconds_of(gpus: usize, traffic: impl Fn(usize) -> Traffic) -> f64 {
    let ranks = Vec::from_iter((0..gpus).map(traffic));
    let secs_of_round = |round: usize| {
        let send_secs = |rank: usize, &(peer, len): &(usize, usize)| {
            let is_remote = rank / GPUS_PER_HOST != peer / GPUS_PER_HOST;
            (len * size_of::<f32>()) as f64 / LINK_BYTES_PER_SEC[usize::from(is_remote)]
        };
        let busy_secs =
            |rank: usize| ranks[rank].rounds[round].iter().map(|send| send_secs(rank, send)).sum();
        ROUND_SECS + (0..gpus).map(busy_secs).fold(0.0, f64::max)
    };
    (0..ranks[0].rounds.len()).map(secs_of_round).sum()
}

/// A model of one number, so that a step is nothing but the loop's communication.
struct Idle(Parameters, Var);

impl Task for Idle {
    type Batch = ();

    fn parameters(&self) -> &Parameters {
        &self.0
    }

    fn batches(&self, share: Share) -> TaskResult<Batches<'_, ()>> {
        Ok(Box::new(share.steps.map(|step| Ok(StepBatches::new(vec![()], step)))))
    }

    fn loss(&self, pass: &Pass, (): &()) -> TaskResult<Loss> {
        Ok(Loss::mean_of(pass.trace(&self.1)?, 1))
    }
}

/// Prints the CPU seconds of the supervisor, which is the hub, and the wall-clock seconds of a step.
pub(crate) fn time_hub(ranks: usize, run: &Path) -> Result<()> {
    let (mut dist, mut settings) = (consort_dist::Settings::default(), Settings::default());
    (dist.devices, settings.train.steps) = (ranks, WARM_UP_STEPS + TIMED_STEPS);
    let mut task = Idle(Parameters::new(), Var::new(0f32, &Device::Cpu)?);
    task.0.add_trainable("number", &task.1)?;
    let mut marks = Vec::new();
    consort_dist::launch(&dist, |world| {
        let mut observer = |event: &Event| match event {
            Event::Step(record) if [WARM_UP_STEPS, settings.train.steps].contains(&record.step) => {
                marks.push((parent_cpu_secs(), Instant::now()));
            }
            _ => {}
        };
        Ok(Trainer::new(&task, &settings, run)
            .collective(world)
            .observer(&mut observer)
            .run()
            .map(drop)?)
    })?;
    if let [(used_before, began), (used, ended)] = marks[..] {
        let hub_secs = used
            .zip(used_before)
            .map(|(used, before)| used - before)
            .context("this needs Linux's /proc")?;
        println!(
            "{:?}",
            [hub_secs, (ended - began).as_secs_f64()].map(|secs| secs / TIMED_STEPS as f64)
        );
    }
    Ok(())
}

fn parent_cpu_secs() -> Option<f64> {
    let threads =
        fs::read_dir(format!("/proc/{}/task", super::proc_field("self/status", "PPid")?)).ok()?;
    let nanoseconds = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    };
    threads.map(|thread| Some(nanoseconds(thread.ok()?)? * 1e-9)).sum()
}
