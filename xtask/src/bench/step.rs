//! Benchmarks a separator's training step and inference against MSST on PyTorch.

use std::{path::Path, process::Command, time::Instant};

use anyhow::{Context, Result};
use candle_core::Device;
use consort_dist::Solo;
use consort_ops::CoreTimes;
use consort_recipes::{
    config::Layer,
    separation::{Config, Model},
};
use ndarray::Array2;
use serde_json::{Value, json};

use super::{
    Options,
    run::{Run, TIMED_STEPS, print_figures},
};
use crate::{
    consort::{Binary, output_of},
    peer::upstream_type,
};

/// The length of the song that MSST's benchmark separates, whatever the config's sample rate.
const SONG_SAMPLES: usize = 20 * 44_100;

/// Consort's seconds and MiB, and then PyTorch's.
pub(super) struct Figures(pub(super) [f64; 4]);

impl Figures {
    fn speed(&self) -> f64 {
        self.0[2] / self.0[0]
    }

    fn memory(&self) -> f64 {
        self.0[1] / self.0[3]
    }

    pub(super) fn show(&self, work: &str) {
        let ([our_secs, our_mib, their_secs, their_mib], speed, memory) =
            (self.0, self.speed(), self.memory());
        println!(
            "  {work:<10}  Consort {our_secs:7.3} s, PyTorch {their_secs:7.3} s, {speed:.2} times as fast\n  \
             {:<10}  Consort {our_mib:5.0} MiB, PyTorch {their_mib:5.0} MiB, {memory:.2} of its memory",
            ""
        );
    }

    /// Shows the geometric mean of each ratio, and the worst.
    pub(super) fn show_means(work: &str, runs: &[Self]) {
        let mean = |ratio: fn(&Self) -> f64| {
            (runs.iter().map(|run| ratio(run).ln()).sum::<f64>() / runs.len() as f64).exp()
        };
        let slowest = runs.iter().map(Self::speed).fold(f64::INFINITY, f64::min);
        let largest = runs.iter().map(Self::memory).fold(0.0, f64::max);
        println!(
            "  {work:<10}  {:.2} times as fast (at least {slowest:.2}), {:.2} of its memory (at most {largest:.2})",
            mean(Self::speed),
            mean(Self::memory)
        );
    }
}

/// The setting that turns gradient accumulation off, since MSST's benchmark step is one micro-batch.
pub(super) fn one_micro_batch(config: &Path) -> Result<String> {
    let batch =
        Config::for_training(&[Layer::file(config)?])?.settings()["batch.micro"].value.as_u64();
    Ok(format!("batch.global={}", batch.context("the config has no training.batch_size")?))
}

pub(super) fn steps(binary: &Binary, config: &Path, options: &Options) -> Result<Figures> {
    let settings = one_micro_batch(config)?;
    let flags = [options.bf16.then_some("--bf16"), options.compile.then_some("--compile")];
    let figures = options.alternate(|| {
        let run = Run::start(binary, config, None, options, &settings)?.watch(|_| ())?;
        let [secs, mib] = figures_of(peer("step", config, options)?.args(flags.iter().flatten()))?;
        Ok([run.median("/seconds"), run.peak_mib, secs, mib])
    });
    figures.map(Figures)
}

pub(super) fn separations(config: &Path, options: &Options) -> Result<Figures> {
    let figures = options.alternate(|| {
        let [our_secs, our_mib] =
            figures_of(&mut separation(config, &options.precision, options)?)?;
        let [secs, mib] = figures_of(&mut peer("separate", config, options)?)?;
        Ok([our_secs, our_mib, secs, mib])
    });
    figures.map(Figures)
}

/// The command that times one separation. Further settings may be added to it.
pub(super) fn separation(config: &Path, precision: &str, options: &Options) -> Result<Command> {
    let mut task = options.task("time-separation", &[config])?;
    task.arg(format!("inference.precision={precision}"));
    Ok(task)
}

/// Compares the time of one chunk with that under ONNX Runtime and OpenVINO, if their script can export the model.
pub(super) fn runtimes(config: &Path, options: &Options) -> Result<()> {
    let name = upstream_type(config)?;
    if config.file_stem().is_none_or(|stem| *stem != *name)
        || !["mdx23c", "bs_roformer"].contains(&&*name)
    {
        return Ok(());
    }
    let secs = options.alternate(|| {
        let ours = |precision| {
            number(&json_of(&mut separation(config, precision, options)?)?, "/chunk_seconds")
        };
        let mut python = options.script(options.shared().join("peer/runtimes.py"))?;
        let theirs =
            json_of(python.arg(&name).arg(config).arg(format!("--threads={}", options.threads)))?;
        let theirs = |runtime: &str| number(&theirs, &format!("/{runtime}/seconds"));
        Ok([
            ours("f32")?,
            ours("bf16")?,
            ours("int8")?,
            theirs("onnxruntime")?,
            theirs("onnxruntime_int8")?,
            theirs("openvino")?,
        ])
    })?;
    let [f32, bf16, int8, onnx, onnx_int8, openvino] = secs;
    println!(
        "  one chunk   Consort f32 {f32:.3} s, bf16 {bf16:.3} s, int8 {int8:.3} s: {:.2} times as fast in int8",
        f32 / int8
    );
    for (runtime, theirs, precision, ours) in [
        ("ONNX Runtime", onnx, "f32", f32),
        ("ONNX Runtime's int8", onnx_int8, "int8", int8),
        ("OpenVINO", openvino, "f32", f32),
    ] {
        println!(
            "              {runtime} {theirs:.3} s; Consort's {precision} is {:.2} times as fast",
            theirs / ours
        );
    }
    Ok(())
}

/// Prints the time that an untrained model takes to separate its first song (noise), as MSST's benchmark does.
pub(crate) fn time_separation(config: &Path, settings: &[String]) -> Result<()> {
    let layers = [Layer::file(config)?, Layer::assignments(settings)?];
    let config = Config::for_inference(&layers)?.into_config();
    let mut random = fastrand::Rng::with_seed(0);
    let shape = (config.audio.channels, SONG_SAMPLES);
    let song = Array2::from_shape_simple_fn(shape, || 0.35 * (random.f32() - 0.5));
    let (seconds, times) = config.runtime.run(&Solo, || {
        let (model, began) = (Model::new(&config, &Device::Cpu)?, Instant::now());
        let separate = || model.separate(song.view());
        let (stems, times) = match config.runtime.profile {
            true => CoreTimes::of(separate),
            false => (separate(), CoreTimes::default()),
        };
        stems.map(|_| (began.elapsed().as_secs_f64(), times))
    })?;
    // The song is padded at both ends by what neighbouring chunks share.
    let samples = config.inference.chunk_size.unwrap_or(config.audio.chunk_size);
    let hop = (samples as f64 / config.inference.num_overlap) as usize;
    let chunks = (SONG_SAMPLES + 2 * (samples - hop)).div_ceil(hop);
    let predicted = [1, 2, 16, 64].map(|cores| times.secs_on(cores));
    print_figures(
        json!({ "seconds": seconds, "chunk_seconds": seconds / chunks as f64, "predicted": predicted }),
    );
    Ok(())
}

fn peer(job: &str, config: &Path, options: &Options) -> Result<Command> {
    let (mut python, model_type) = (options.msst()?, upstream_type(config)?);
    options.peer.install_for(&model_type)?;
    python.args([job, &model_type]).arg(config);
    python.args([format!("--threads={}", options.threads), format!("--steps={TIMED_STEPS}")]);
    Ok(python)
}

pub(super) fn figures_of(command: &mut Command) -> Result<[f64; 2]> {
    let result = json_of(command)?;
    Ok([number(&result, "/seconds")?, number(&result, "/peak_mib")?])
}

pub(super) fn json_of(command: &mut Command) -> Result<Value> {
    let output = output_of(command)?;
    serde_json::from_str(&output).with_context(|| format!("no JSON: {output}"))
}

pub(super) fn number(result: &Value, pointer: &str) -> Result<f64> {
    result
        .pointer(pointer)
        .and_then(Value::as_f64)
        .with_context(|| format!("no {pointer} in {result}"))
}
