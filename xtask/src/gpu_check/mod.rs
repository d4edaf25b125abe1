//! Checking Consort on a card, as a program that its owner can run without Rust.

mod bundle;
mod memory;
mod ranks;
mod recipes;
mod runs;
mod speed;
mod training;

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use clap::ValueEnum;
use consort_ops::{Kernels, gpu};

use crate::conformance;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The folder to build
    #[arg(long, value_name = "DIR", default_value = "target/gpu-check")]
    out: PathBuf,
    /// Build nothing: run the checks here, and write this report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The parts to run [default: all]
    #[arg(long, value_enum, value_delimiter = ',', requires = "report")]
    only: Vec<Section>,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, clap::Args)]
struct Setup {
    /// Let the CPU stand in for the card, which checks the check
    #[arg(long)]
    stand_in: bool,
    /// The conformance cases
    #[arg(long, value_name = "DIR", default_value = "../shared/reference")]
    cases: PathBuf,
    /// The Python that has PyTorch and MSST, if any has
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct SectionOptions {
    section: Section,
    /// For the songs and the runs.
    scratch: PathBuf,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Section {
    /// The card and its libraries
    Card,
    /// Every op against the CPU
    Ops,
    /// The reference cases
    Conformance,
    /// Twenty steps of each family against the CPU's losses
    Training,
    /// The other losses, optimizers and layers likewise
    Options,
    /// Speech synthesis, the vocoder and pretraining likewise
    Recipes,
    /// Resuming on the card, and on another device
    Checkpoints,
    /// NCCL's suite, and training on several ranks
    Ranks,
    /// Running out of memory
    Memory,
    /// Step times, beside PyTorch's
    Speed,
    #[value(hide = true)]
    OneOfRanks,
}

impl Setup {
    fn device(&self) -> Result<Device> {
        Ok(if self.stand_in { Device::Cpu } else { gpu::open(0)? })
    }

    /// The kernels that are the card's.
    fn kernels(&self) -> Kernels {
        if self.stand_in { Kernels::SimulatedGpu } else { Kernels::current() }
    }

    /// This program again, for one section.
    fn command(&self, section: Section, scratch: &std::path::Path) -> Result<Command> {
        let (mut command, name) = (Command::new(env::current_exe()?), section.to_possible_value());
        command
            .args(["gpu-section", name.context("every section has a name")?.get_name()])
            .arg(scratch);
        command.arg("--cases").arg(&self.cases).arg("--python").arg(&self.python);
        command.args(self.stand_in.then_some("--stand-in"));
        // No verdict or index of an earlier run is used, and none is left behind.
        command.env("XDG_CACHE_HOME", scratch.join("cache")).env("CANDLE_NUM_THREADS", "1");
        Ok(command)
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let Some(path) = &options.report else {
        ensure!(!options.setup.stand_in, "--stand-in needs --report FILE");
        return bundle::build(&options.out, &options.setup.cases);
    };
    let mut report =
        fs::File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
    let mut tell = |line: &str| {
        println!("{line}");
        writeln!(report, "{line}")
    };
    let (scratch, began, mut failed) = (tempfile::tempdir()?, Instant::now(), Vec::new());
    tell(&format!("Consort {} gpu-check", env!("CARGO_PKG_VERSION")))?;
    for &section in Section::value_variants() {
        let Some(about) = section.to_possible_value().and_then(|it| it.get_help().cloned()) else {
            continue;
        };
        if section != Section::Card && !options.only.is_empty() && !options.only.contains(&section)
        {
            continue;
        }
        tell(&format!("\n== {about} (at {} s)", began.elapsed().as_secs()))?;
        // In a process of its own, since a fault on a card spoils all that its process does after.
        let ((output, input), mut command) =
            (std::io::pipe()?, options.setup.command(section, scratch.path())?);
        let mut child = command.stdout(input.try_clone()?).stderr(input).spawn()?;
        drop(command);
        for line in BufReader::new(output).split(b'\n') {
            tell(&String::from_utf8_lossy(&line?))?;
        }
        let status = child.wait()?;
        if !status.success() {
            tell(&format!("FAILED ({status})"))?;
            failed.push(format!("{section:?}").to_lowercase());
            if section == Section::Card {
                break;
            }
        }
    }
    let verdict = if failed.is_empty() {
        "nothing failed".into()
    } else {
        format!("FAILED: {}", failed.join(", "))
    };
    tell(&format!("\n== {verdict} ({} s)", began.elapsed().as_secs()))?;
    ensure!(failed != ["card"], "nothing was checked, since the card cannot be opened");
    ensure!(failed.is_empty(), "attach {} to a bug report", path.display());
    println!("the report is {}", path.display());
    Ok(())
}

pub(crate) fn run_section(options: &SectionOptions) -> Result<()> {
    let SectionOptions { section, scratch, setup } = options;
    let warnings = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    warnings.without_time().with_target(false).with_writer(std::io::stderr).init();
    let runs = || runs::Runs::new(setup, scratch);
    match section {
        Section::Card => describe(setup),
        Section::Ops => ops(setup),
        Section::Conformance if !setup.cases.is_dir() => {
            println!("NOT RUN: {} is missing", setup.cases.display());
            Ok(())
        }
        // The plain definitions too, since they are what a kernel gives way to.
        Section::Conformance => conformance::run_on(
            &setup.cases,
            &[],
            &setup.device()?,
            &[setup.kernels(), Kernels::Plain],
        ),
        Section::Training => training::families(&runs()?),
        Section::Options => training::options(&runs()?),
        Section::Recipes => recipes::check(&runs()?),
        Section::Checkpoints => training::checkpoints(&runs()?),
        Section::Ranks => ranks::check(&runs()?),
        Section::OneOfRanks => ranks::launch(&runs()?),
        Section::Memory => memory::check(&runs()?),
        Section::Speed => speed::measure(setup, scratch),
    }
}

fn describe(setup: &Setup) -> Result<()> {
    let cores = std::thread::available_parallelism()?;
    println!("{} on {}, {cores} cores", env::consts::OS, env::consts::ARCH);
    let device = setup.device()?;
    let Some((card, memory)) = gpu::describe(&device).zip(gpu::memory(&device)) else {
        println!("no card is checked: the CPU stands in");
        return Ok(());
    };
    let ((major, minor), free) = (card.capability, memory.room >> 20);
    println!("card 0 of {}: {}, sm_{major}{minor}, {free} MiB free", gpu::count()?, card.name);
    println!("{}", card.versions);
    Ok(())
}

fn ops(setup: &Setup) -> Result<()> {
    let device = setup.device()?;
    let (verdicts, mut findings) =
        (setup.kernels().scope(|| gpu::check_kernels(&device))?, Findings::default());
    ensure!(!verdicts.is_empty(), "the device has no GPU kernels");
    for verdict in verdicts {
        let outcome = verdict.outcome.map(|share| format!("{:.1}% of the bound", 100.0 * share));
        findings.add(
            &format!("{} {}", verdict.family, verdict.precision),
            outcome.map_err(anyhow::Error::msg),
        );
    }
    findings.finish()
}

/// The lines of one section, of which a failure does not stop the rest.
#[derive(Default)]
struct Findings {
    failures: usize,
}

impl Findings {
    fn add(&mut self, what: &str, outcome: Result<String>) {
        self.failures += usize::from(outcome.is_err());
        match outcome {
            Ok(detail) => println!("{what:<28} ok     {detail}"),
            Err(error) => println!("{what:<28} FAILED {error:#}"),
        }
    }

    fn finish(self) -> Result<()> {
        ensure!(self.failures == 0, "{} checks failed", self.failures);
        Ok(())
    }
}
