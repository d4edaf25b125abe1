//! Benchmarks of real training runs, most against PyTorch. docs/internals/performance.md gives the methods.

mod cores;
pub(crate) mod devices;
mod loader;
mod overhead;
mod pretraining;
mod run;
pub(crate) mod scaling;
pub(crate) mod speech;
pub(crate) mod step;
pub(crate) mod voice;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};

use self::{
    run::proc_field,
    step::{Figures, figures_of},
};
use crate::{
    consort::{Binary, workspace},
    peer::Peer,
};

const AVX2_ONLY: [(&str, &str); 3] = [
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Upstream configs to time [default: those in xtask/cases/bench and the --shared folder that suit --of]
    configs: Vec<PathBuf>,
    /// What to measure
    #[arg(long, value_enum, default_value_t = Subject::Both)]
    of: Subject,
    #[command(flatten)]
    peer: Peer,
    /// Songs to train on [default: synthesised ones]
    #[arg(long)]
    data: Option<PathBuf>,
    /// Threads for each of Consort and PyTorch
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// How many times to run Consort and PyTorch; the two alternate, and the median is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Training steps for `--of loop`
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u64).range(200..))]
    steps: u64,
    /// Batch size for `--of vocoder` or `--of pretraining` [default: 16]
    #[arg(long)]
    batch: Option<usize>,
    /// Limit Consort and PyTorch to AVX2
    #[arg(long)]
    avx2: bool,
    /// Train in bf16 in both Consort and PyTorch
    #[arg(long)]
    bf16: bool,
    /// Consort's precision for separation and speech synthesis; PyTorch stays in f32
    #[arg(long, default_value = "f32", value_parser = ["f32", "bf16", "int8"])]
    precision: String,
    /// Train the PyTorch model with torch.compile, which can take very long
    #[arg(long)]
    compile: bool,
    /// Print a line of JSON for each model of `--of gpu-counts`
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Subject {
    /// Both `step` and `separation`
    Both,
    /// A training step's time and memory, against PyTorch
    Step,
    /// The time and memory of separating 20 s of audio, against PyTorch; for two families, also ONNX Runtime and OpenVINO
    Separation,
    /// The predicted speed-up of a step and a separation on 2, 16 and 64 cores, and the measured one on 2
    Cores,
    /// Two ranks against one, and an all-reduce against Gloo's
    Devices,
    /// The hub's load on up to 256 idle ranks, and a model of a step on up to 512 GPUs
    Scaling,
    /// The time per step spent on the loop, logging and checkpoints, and memory use over a long run
    Loop,
    /// The loader's examples per CPU second on --data, against MSST's loader
    Loader,
    /// An F5-TTS training step and synthesis, against upstream's
    Speech,
    /// kNN-VC's matching, against the same method in PyTorch
    Matching,
    /// HiFi-GAN: a step against PyTorch's, steps on short against long files, and validation on 1 against 2 ranks
    Vocoder,
    /// PASE+: making examples from --data against the Python libraries, and a training step against PyTorch's
    Pretraining,
    /// The kernel launches, memory traffic and peak memory of a GPU step, counted without a GPU
    GpuCounts,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(!options.json || options.of == Subject::GpuCounts, "only --of gpu-counts takes --json");
    let default: &[_] = match options.of {
        Subject::GpuCounts => {
            ensure!(options.configs.is_empty(), "--of gpu-counts takes no configs");
            return crate::gpu_check::dry_run::count_all(options.json);
        }
        Subject::Both | Subject::Step | Subject::Separation | Subject::Cores => {
            &Vec::from_iter(crate::gpu_check::workload::with_presets().chain(["polarformer"]))
        }
        Subject::Scaling => return scaling::run(options),
        Subject::Devices => &["mdx23c"],
        Subject::Loop => &["learn"],
        Subject::Loader => &["loader-plain", "loader-augmented"],
        Subject::Speech => &["../upstream-configs/f5/F5TTS_v1_Small"],
        Subject::Matching | Subject::Pretraining => &[],
        Subject::Vocoder => &["../upstream-configs/knn-vc/config_v1_wavlm.json"],
    };
    let default = default.iter().map(|name| {
        let in_repository = workspace().join(format!("xtask/cases/bench/{name}.yaml"));
        let path = if in_repository.is_file() {
            in_repository
        } else {
            options.shared().join("bench").join(name)
        };
        if path.extension().is_some() { path } else { path.with_extension("yaml") }
    });
    let configs =
        if options.configs.is_empty() { default.collect() } else { options.configs.clone() };
    for config in &configs {
        ensure!(config.is_file(), "{} is missing; give --shared DIR", config.display());
    }
    let binary = Binary::build()?;
    let [name, family, model] = ["model name", "cpu family", "model"]
        .map(|field| proc_field("cpuinfo", field).unwrap_or_else(|| "unknown".into()));
    println!("{name} (family {family}, model {model})");
    let modes =
        [(options.avx2, ", AVX2"), (options.bf16, ", bf16"), (options.compile, ", compiled")];
    let modes =
        String::from_iter(modes.into_iter().filter_map(|(is_on, mode)| is_on.then_some(mode)));
    println!(
        "threads {}, rounds {}{modes}, inference in {}",
        options.threads, options.rounds, options.precision
    );
    match options.of {
        Subject::Matching => return voice::matching(options),
        Subject::Pretraining => return pretraining::compare(&binary, options),
        _ => {}
    }

    let mut compared =
        [(Subject::Step, "step", vec![]), (Subject::Separation, "separation", vec![])];
    for config in &configs {
        println!("{}", config.file_name().unwrap_or_default().display());
        match options.of {
            Subject::Devices => devices::compare(&binary, config, options)?,
            Subject::Cores => cores::predict(&binary, config, options)?,
            Subject::Loop => overhead::measure(&binary, config, options)?,
            Subject::Loader => loader::compare(&binary, config, options)?,
            Subject::Speech => speech::compare(&binary, config, options)?,
            Subject::Vocoder => voice::training(&binary, config, options)?,
            _ => {}
        }
        for (subject, work, results) in &mut compared {
            let figures = match subject {
                _ if ![*subject, Subject::Both].contains(&options.of) => continue,
                Subject::Step => step::steps(&binary, config, options)?,
                _ => step::separations(config, options)?,
            };
            figures.show(work);
            if *subject == Subject::Separation {
                step::runtimes(config, options)?;
            }
            results.push(figures);
        }
    }
    let mut means = compared.iter().filter(|(_, _, results)| results.len() > 1).peekable();
    if means.peek().is_some() {
        println!("geometric means of {} configs", configs.len());
    }
    means.for_each(|(_, work, results)| Figures::show_means(work, results));
    Ok(())
}

impl Options {
    fn shared(&self) -> PathBuf {
        self.peer.shared()
    }

    /// Consort's settings for these threads and kernels.
    fn runtime(&self) -> impl Iterator<Item = String> {
        let kernels = self.avx2.then(|| "runtime.kernels=avx2".to_owned());
        kernels
            .into_iter()
            .chain(["runtime.device=cpu".into(), format!("runtime.threads={}", self.threads)])
    }

    /// A Python command for a script in xtask/peers, or at an absolute path. With `--avx2`, it is limited to AVX2.
    fn script(&self, path: impl AsRef<Path>) -> Result<Command> {
        let mut python = self.peer.program("python")?;
        python.arg(workspace().join("xtask/peers").join(path));
        python.envs(AVX2_ONLY.into_iter().filter(|_| self.avx2));
        Ok(python)
    }

    fn msst(&self) -> Result<Command> {
        let mut python = self.script("on_cpu.py")?;
        python.arg(self.shared().join("peer/peer.py"));
        Ok(python)
    }

    /// Runs a hidden `time-*` task of this program in a separate process. Returns its seconds and peak MiB.
    fn time_task(&self, task: &str, paths: &[&Path]) -> Result<[f64; 2]> {
        figures_of(&mut self.task(task, paths)?)
    }

    fn task(&self, task: &str, paths: &[&Path]) -> Result<Command> {
        let mut xtask = Command::new(std::env::current_exe()?);
        // The `consort` binary sets this variable too.
        xtask.arg(task).args(paths).args(self.runtime()).env("CANDLE_NUM_THREADS", "1");
        Ok(xtask)
    }

    /// Runs `round` once for each of `--rounds`, and returns the median of each measurement.
    fn alternate<const N: usize>(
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
