//! Benchmarks of real training runs, most beside PyTorch. docs/performance.md gives the methods.

pub(crate) mod devices;
mod loader;
mod overhead;
mod run;
mod step;

use std::{path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use self::run::proc_field;
use crate::{consort::Binary, peer::Peer};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// MSST configs of MDX23C to time [default: the subject's own in SHARED/bench]
    configs: Vec<PathBuf>,
    /// What to measure
    #[arg(long, value_enum, default_value_t = Subject::Step)]
    of: Subject,
    #[command(flatten)]
    peer: Peer,
    /// Songs to train on [default: synthesised ones]
    #[arg(long)]
    data: Option<PathBuf>,
    /// The threads of each side
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// How often each side runs, in turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The steps of `--of loop`
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u64).range(200..))]
    steps: u64,
    /// Limit both sides to AVX2
    #[arg(long)]
    avx2: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Subject {
    /// A training step's time and memory, beside PyTorch's
    Step,
    /// Two ranks beside one, and an all-reduce beside Gloo's
    Devices,
    /// What the loop, its log and its saves add to a step, and memory over many steps
    Loop,
    /// The loader's examples per CPU second on --data, beside MSST's
    Loader,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (measure, default): (fn(&_, &_, &_) -> _, &[_]) = match options.of {
        Subject::Step => (step::compare, &["mdx23c.yaml"]),
        Subject::Devices => (devices::compare, &["mdx23c.yaml"]),
        Subject::Loop => (overhead::measure, &["learn.yaml"]),
        Subject::Loader => (loader::compare, &["loader-plain.yaml", "loader-augmented.yaml"]),
    };
    let default =
        Vec::from_iter(default.iter().map(|name| options.shared().join("bench").join(name)));
    let binary = Binary::build()?;
    let [name, family, model] = ["model name", "cpu family", "model"]
        .map(|field| proc_field("cpuinfo", field).unwrap_or_else(|| "unknown".into()));
    println!("{name} (family {family}, model {model})");
    for config in if options.configs.is_empty() { &default[..] } else { &options.configs } {
        ensure!(config.is_file(), "{} is missing; give --shared DIR", config.display());
        println!("{}", config.file_name().unwrap_or_default().display());
        measure(&binary, config.as_path(), options)?;
    }
    Ok(())
}

impl Options {
    fn shared(&self) -> PathBuf {
        self.peer.shared()
    }

    fn python(&self) -> Result<Command> {
        self.peer.program("python")
    }

    /// Runs the sides in turns, and gives the median of each of their figures.
    fn in_turns<const N: usize>(
        &self,
        mut round: impl FnMut() -> Result<[f64; N]>,
    ) -> Result<[f64; N]> {
        let rounds = (0..self.rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|figure| median(rounds.iter().map(|round| round[figure]))))
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let middle = |index: usize| values.get(index).copied().unwrap_or(f64::NAN);
    (middle(values.len().saturating_sub(1) / 2) + middle(values.len() / 2)) / 2.0
}
