//! Times a real training run beside MSST on PyTorch. docs/performance.md gives the method.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use consort_recipes::{config::Layer, separation::Config};
use serde_json::Value;

use crate::{
    consort::{Binary, output_of, workspace},
    demo::songs,
};

const WARM_UP_STEPS: usize = 2;
const TIMED_STEPS: usize = 5;
const AVX2_ONLY: [(&str, &str); 3] = [
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// MSST configs of MDX23C to time [default: SHARED/bench/mdx23c.yaml]
    configs: Vec<PathBuf>,
    /// The folder that holds bench/ and peer/ [default: `shared` beside the checkout]
    #[arg(long)]
    shared: Option<PathBuf>,
    /// The peer's Python environment; installed if missing, about 6 GB [default: target/peer]
    #[arg(long)]
    peer: Option<PathBuf>,
    /// Songs to train on [default: synthesised ones]
    #[arg(long)]
    data: Option<PathBuf>,
    /// The threads of each side
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// How often each side runs, in turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Limit both sides to AVX2
    #[arg(long)]
    avx2: bool,
}

struct Measurement {
    step_seconds: f64,
    peak_mib: f64,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let shared = options.shared.clone().unwrap_or_else(|| workspace().join("../shared"));
    let (script, setup) = (shared.join("peer/peer.py"), shared.join("peer/setup"));
    ensure!(script.is_file(), "{} is missing; give --shared DIR", script.display());
    let peer = options.peer.clone().unwrap_or_else(|| workspace().join("target/peer"));
    if !peer.join("bin/msst").exists() {
        eprintln!("installing PyTorch and MSST in {}", peer.display());
        output_of(Command::new("bash").arg(setup).arg(&peer))?;
    }
    let binary = Binary::build()?;

    println!(
        "{}, {} threads each, median of {} rounds",
        processor(),
        options.threads,
        options.rounds
    );
    let default = [shared.join("bench/mdx23c.yaml")];
    for config in if options.configs.is_empty() { &default[..] } else { &options.configs } {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..options.rounds {
            ours.push(measure_consort(&binary, config, options)?);
            theirs.push(measure_peer(
                Command::new(peer.join("bin/python")).arg(&script),
                config,
                options,
            )?);
        }
        let sides = [&ours, &theirs];
        let [our_step, their_step] =
            sides.map(|side| median(side.iter().map(|run| run.step_seconds)));
        let [our_peak, their_peak] = sides.map(|side| median(side.iter().map(|run| run.peak_mib)));
        let (time, memory) = (our_step / their_step, our_peak / their_peak);
        println!("{}", config.file_name().unwrap_or_default().display());
        println!(
            "  step:   Consort {our_step:.3} s, PyTorch {their_step:.3} s, ratio {time:.2} ({:.2} times as fast)",
            1.0 / time
        );
        println!(
            "  memory: Consort {our_peak:.0} MiB, PyTorch {their_peak:.0} MiB, ratio {memory:.2}"
        );
    }
    Ok(())
}

fn measure_consort(binary: &Binary, config: &Path, options: &Options) -> Result<Measurement> {
    let scratch = tempfile::tempdir()?;
    let (run, synthesised) = (scratch.path().join("run"), scratch.path().join("songs"));
    if options.data.is_none() {
        let Config { audio, stems, .. } =
            Config::for_training(&[Layer::file(config)?])?.into_config();
        songs::write(&synthesised, 0..4, &stems.names, audio.sample_rate, 8)?;
    }
    let mut command = binary.command("train");
    command
        .arg(config)
        .arg("--out")
        .arg(&run)
        .arg("--data")
        .arg(options.data.as_ref().unwrap_or(&synthesised));
    command.arg(format!("--set=train.steps={}", WARM_UP_STEPS + TIMED_STEPS));
    command.arg(format!("--set=runtime.threads={}", options.threads));
    command.args(options.avx2.then_some("--set=runtime.kernels=avx2"));

    let messages = scratch.path().join("messages");
    let mut child = command.stdout(Stdio::null()).stderr(fs::File::create(&messages)?).spawn()?;
    let mut peak_mib = f64::NAN;
    let status = loop {
        peak_mib = peak_mib.max(peak_resident_mib(child.id()).unwrap_or(f64::NAN));
        match child.try_wait()? {
            Some(status) => break status,
            None => thread::sleep(Duration::from_millis(50)),
        }
    };
    ensure!(status.success(), "consort failed:\n{}", fs::read_to_string(messages)?);

    let log = fs::read_to_string(run.join("metrics.jsonl"))?;
    let seconds = |line| serde_json::from_str::<Value>(line).ok()?["seconds"].as_f64();
    Ok(Measurement {
        step_seconds: median(log.lines().filter_map(seconds).skip(WARM_UP_STEPS)),
        peak_mib,
    })
}

fn measure_peer(script: &mut Command, config: &Path, options: &Options) -> Result<Measurement> {
    script.args(["step", "mdx23c"]).arg(config);
    script.args([format!("--threads={}", options.threads), format!("--steps={TIMED_STEPS}")]);
    let output = output_of(script.envs(AVX2_ONLY.into_iter().filter(|_| options.avx2)))?;
    let result: Value = serde_json::from_str(&output).context("the peer printed no JSON")?;
    let number =
        |key: &str| result[key].as_f64().with_context(|| format!("the peer gave no `{key}`"));
    Ok(Measurement { step_seconds: number("seconds")?, peak_mib: number("peak_mib")? })
}

/// A field of one of Linux's files of `name: value` lines.
fn proc_field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{file}")).ok()?;
    let value =
        text.lines().find_map(|line| line.strip_prefix(name)?.trim_start().strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

fn peak_resident_mib(process: u32) -> Option<f64> {
    let kib: f64 =
        proc_field(&format!("{process}/status"), "VmHWM")?.strip_suffix(" kB")?.parse().ok()?;
    Some(kib / 1024.0)
}

fn processor() -> String {
    let [name, family, model] = ["model name", "cpu family", "model"]
        .map(|field| proc_field("cpuinfo", field).unwrap_or_else(|| "unknown".into()));
    format!("{name} (family {family}, model {model})")
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let middle = |index: usize| values.get(index).copied().unwrap_or(f64::NAN);
    (middle(values.len().saturating_sub(1) / 2) + middle(values.len() / 2)) / 2.0
}
