//! Development tasks, run as `cargo xtask TASK`.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod conformance;
mod consort;
mod demo;
mod formats;
mod gpu_check;
mod peer;
mod reference;
mod released;
mod round_trip;
mod tidy;
mod upstream_configs;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use clap::Parser;

// As in the `consort` binary, so that benchmarks here time the same allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Build in release mode and run `consort train`; with no config and no --data, the demo
    #[command(disable_help_flag = true)]
    Train {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Compare the models with reference cases computed by PyTorch, or check decoded audio against a manifest
    Conformance {
        /// A folder of reference cases, of audio files with MANIFEST.tsv, or of configs with MODELS.tsv or TYPES.tsv
        folder: PathBuf,
        /// The cases to run; by default, all that Consort has a model for
        cases: Vec<String>,
    },
    /// Time training and separation, against PyTorch
    Bench(bench::Options),
    #[command(hide = true)]
    TimeAllReduce,
    /// Build a folder that checks Consort on any machine with an NVIDIA GPU, and writes a report
    GpuCheck(gpu_check::Options),
    #[command(hide = true)]
    GpuReport(gpu_check::ReportOptions),
    #[command(hide = true)]
    GpuPart(gpu_check::PartOptions),
    #[command(hide = true)]
    GpuCount {
        name: String,
        #[arg(long)]
        json: bool,
    },
    /// Run a cargo command with the feature `cuda`, after fetching a CUDA compiler
    #[command(disable_help_flag = true)]
    Cuda {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Write the Python wheel and an archive of the binary to target/dist; with --cpu, without CUDA
    Package {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Check that the lists of public items in api/, and the page of config keys, match the code
    Reference {
        /// Rewrite those files
        #[arg(long)]
        update: bool,
    },
    /// Download the catalogue's models, and compare their stems with those of MSST and Demucs
    Released(released::Options),
    /// Train a model, export it, and check that `msst valid` gives it Consort's SDR
    RoundTrip(round_trip::Options),
    #[command(hide = true)]
    TimeHub { ranks: usize, run: PathBuf },
    #[command(hide = true)]
    TimeSeparation { config: PathBuf, settings: Vec<String> },
    #[command(hide = true)]
    TimeSynthesis { config: PathBuf, settings: Vec<String> },
    #[command(hide = true)]
    TimeRecognition { model: PathBuf, clips: Vec<PathBuf> },
    #[command(hide = true)]
    TimeMatching { queries: PathBuf, pool: PathBuf, out: PathBuf, settings: Vec<String> },
    /// Kill runs on 1 and 2 ranks at random moments, and compare them with uninterrupted runs
    Stress {
        /// How many times each run is killed
        #[arg(long, default_value_t = 100)]
        kills: u32,
        /// The seed of the random moments
        #[arg(long, default_value_t = 0)]
        seed: u64,
    },
    /// Check the dependencies between crates, the licences, and each source file's header and length
    Tidy,
}

/// Runs the command line's test `killed_at_random` with many more kills.
fn stress(kills: u32, seed: u64) -> anyhow::Result<()> {
    let mut cargo = consort::cargo();
    cargo.args("test --workspace --test cli killed_at_random -- --nocapture".split(' '));
    cargo.envs([("STRESS_KILLS", kills.to_string()), ("STRESS_SEED", seed.to_string())]);
    anyhow::ensure!(cargo.status()?.success(), "a killed run differs from the unbroken one");
    Ok(())
}

fn main() -> ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, -1);
    let done = |()| ExitCode::SUCCESS;
    let result = match Task::parse() {
        Task::Train { mut arguments } => {
            if demo::is_wanted(&arguments) {
                arguments.push("--preset=demo".into());
            }
            consort::Binary::build().and_then(|binary| binary.run("train", &arguments))
        }
        Task::Conformance { folder, cases }
            if cases.is_empty() && folder.join(formats::MANIFEST).exists() =>
        {
            formats::run(&folder).map(done)
        }
        Task::Conformance { folder, .. }
            if [upstream_configs::TABLE, upstream_configs::TYPES]
                .iter()
                .any(|table| folder.join(table).exists()) =>
        {
            upstream_configs::run(&folder).map(done)
        }
        Task::Conformance { folder, cases } => conformance::run(&folder, &cases).map(done),
        Task::Bench(options) => bench::run(&options).map(done),
        Task::TimeAllReduce => bench::devices::time_all_reduce().map(done),
        Task::TimeHub { ranks, run } => bench::scaling::time_hub(ranks, &run).map(done),
        Task::GpuCheck(options) => gpu_check::run(&options).map(done),
        Task::GpuReport(options) => gpu_check::write_report(&options).map(done),
        Task::GpuPart(options) => gpu_check::run_part(&options).map(done),
        Task::GpuCount { name, json } => gpu_check::dry_run::count_one(&name, json).map(done),
        Task::Cuda { arguments } => xtask_launcher::run_cargo_with_cuda(&arguments),
        Task::Package { arguments } => xtask_launcher::package(&arguments).map(done),
        Task::Reference { update } => reference::run(update).map(done),
        Task::Released(options) => released::run(&options).map(done),
        Task::RoundTrip(options) => round_trip::run(&options).map(done),
        Task::TimeSeparation { config, settings } => {
            bench::step::time_separation(&config, &settings).map(done)
        }
        Task::TimeSynthesis { config, settings } => {
            bench::speech::time_synthesis(&config, &settings).map(done)
        }
        Task::TimeRecognition { model, clips } => {
            bench::speech::time_recognition(model, &clips).map(done)
        }
        Task::TimeMatching { queries, pool, out, settings } => {
            bench::voice::time_matching([&queries, &pool, &out], &settings).map(done)
        }
        Task::Stress { kills, seed } => stress(kills, seed).map(done),
        Task::Tidy => tidy::run().map(done),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
