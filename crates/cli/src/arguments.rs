//! The command line, and the config layers that it stands for.

use std::path::PathBuf;

use clap::{Args, Parser};
use consort_recipes::{Result, Trained, config::Layer, separation};

/// Train, score and run audio source separators.
///
/// Exit status: 0 done, 2 wrong input or usage, 1 a failed run, 128+N saved and stopped on signal N.
#[derive(Parser)]
#[command(name = "consort", version)]
pub(crate) enum Command {
    /// Train a model; the same line again resumes
    #[command(
        after_help = "Example:\n  consort train --preset small --data songs/train --valid songs/valid --out runs/first"
    )]
    Train {
        #[command(flatten)]
        job: TrainingJob,
        /// The run folder, for checkpoints and logs
        #[arg(long, value_name = "RUN")]
        out: PathBuf,
        /// Weights to start from: a run, a checkpoint folder or an upstream file
        #[arg(long, value_name = "WEIGHTS")]
        init: Option<PathBuf>,
        /// Print the summary as JSON
        #[arg(long)]
        json: bool,
    },
    /// Check a training job and name its bottleneck, in under a minute and without training
    #[command(
        after_help = "Example:\n  consort doctor --preset small --data songs/train --valid songs/valid"
    )]
    Doctor {
        #[command(flatten)]
        job: TrainingJob,
        /// The run folder that would be resumed; nothing is written to it
        #[arg(long, value_name = "RUN")]
        out: Option<PathBuf>,
        /// Weights to start from: a run, a checkpoint folder or an upstream file
        #[arg(long, value_name = "WEIGHTS")]
        init: Option<PathBuf>,
        /// Print one JSON record
        #[arg(long)]
        json: bool,
    },
    /// Decode audio files, and print their format, length and level
    #[command(after_help = "Example:\n  consort inspect song.opus songs/train --json")]
    Inspect {
        /// Audio files, or folders of them
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        /// Print a line of JSON for each file
        #[arg(long)]
        json: bool,
    },
    /// Write audio before and after a config's augmentations, with the drawn parameters
    #[command(
        after_help = "Examples:\n  consort augment config.yaml --data songs/train --out heard\n  \
        consort augment --input song.wav --set augmentations.all.pitch_shift=1 --out heard"
    )]
    Augment {
        #[command(flatten)]
        job: TrainingJob,
        /// An audio file to change whole, in place of the examples of --data
        #[arg(long, value_name = "FILE", conflicts_with = "data")]
        input: Option<PathBuf>,
        /// The stem whose effects --input gets [default: those for all]
        #[arg(long, value_name = "NAME", requires = "input")]
        stem: Option<String>,
        /// How many draws to write
        #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
        count: u16,
        /// Where to write a folder for each draw
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// Print a line of JSON for each draw
        #[arg(long)]
        json: bool,
    },
    /// Score a model on songs whose stems are known
    #[command(after_help = "Example:\n  consort validate runs/first --valid songs/valid")]
    Validate {
        #[command(flatten)]
        job: InferenceJob,
        /// A folder of songs, may be repeated; by default, those in the checkpoint's config
        #[arg(long, value_name = "DIR")]
        valid: Vec<PathBuf>,
        /// Print one JSON record
        #[arg(long)]
        json: bool,
    },
    /// Split audio files into stems
    #[command(after_help = "Example:\n  consort separate runs/first song.flac --out stems")]
    Separate {
        #[command(flatten)]
        job: InferenceJob,
        /// Audio files, or folders of them
        #[arg(value_name = "INPUT", required = true)]
        inputs: Vec<PathBuf>,
        /// Where to write INPUT_NAME/STEM.wav
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Write a web page about a run, or one that compares several, and print its path
    #[command(after_help = "Example:\n  consort report runs/first runs/second --out both.html")]
    Report {
        /// Run folders, finished or still training
        #[arg(value_name = "RUN", required = true)]
        runs: Vec<PathBuf>,
        /// The page [default: RUN/report.html for one run, comparison.html for several]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Write a model's weights for other programs
    #[command(after_help = "Example:\n  consort export runs/first --out model.ckpt")]
    Export {
        #[command(flatten)]
        weights: WeightsChoice,
        /// A .safetensors file, or else a PyTorch state dict such as MSST loads
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Write a step's examples as audio, and run the step again
    #[command(after_help = "Example:\n  consort replay runs/first --step 1234")]
    Replay {
        /// The run folder
        run: PathBuf,
        /// The step, from 1
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        step: u64,
        /// Where to write EXAMPLE/STEM.wav [default: RUN/replay/step-N]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// The most steps to run from the checkpoint before it [default: checkpoint.every]
        #[arg(long, value_name = "N")]
        max_steps: Option<u64>,
        /// The weights that the run started from, if no checkpoint is before the step
        #[arg(long, value_name = "WEIGHTS")]
        init: Option<PathBuf>,
        /// Print one JSON record
        #[arg(long)]
        json: bool,
    },
    /// Print the config that `train` would start from, with the layer of each value
    #[command(
        after_help = "Example:\n  consort config config_vocals_mdx23c.yaml --set train.steps=500"
    )]
    Config {
        #[command(flatten)]
        job: TrainingJob,
        /// Print JSON instead of TOML
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(crate) struct TrainingJob {
    /// TOML or YAML files, Consort's own or MSST's; later ones win
    #[arg(value_name = "CONFIG")]
    configs: Vec<PathBuf>,
    /// As CONFIG, for likeness with the other commands
    #[arg(long = "config", value_name = "FILE", hide = true, conflicts_with = "configs")]
    named_configs: Vec<PathBuf>,
    /// A built-in config to start from: small or mdx23c
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    /// A folder of SONG/STEM.wav (or any other audio format) to train on; may be repeated
    #[arg(long, value_name = "DIR")]
    data: Vec<PathBuf>,
    /// The layout of --data, by MSST's number or by name: 1 songs, 2 stem_folders, 3 manifest,
    /// 4 aligned, 5 passes, 6 with_mixture, 7 class_balanced, 8 dry_stems [default: 1]
    #[arg(long, alias = "dataset_type", value_name = "TYPE")]
    dataset_type: Option<String>,
    /// A folder of songs to score on; may be repeated
    #[arg(long, value_name = "DIR")]
    valid: Vec<PathBuf>,
    /// The processes to train on, which share the cores [default: 1]
    #[arg(long, value_name = "N")]
    devices: Option<usize>,
    /// Load the part of --init that fits the model, and draw the rest from the seed
    #[arg(long)]
    init_partial: bool,
    #[command(flatten)]
    overrides: Overrides,
}

impl TrainingJob {
    /// A config that can be read only once, such as a pipe.
    pub(crate) fn piped_config(&self) -> Option<&PathBuf> {
        let is_piped = |path: &&PathBuf| !path.is_file() || path.as_os_str() == "/dev/stdin";
        self.configs.iter().chain(&self.named_configs).find(is_piped)
    }

    pub(crate) fn layers(&self) -> Result<Vec<Layer>> {
        let preset = self.preset.as_deref().map(separation::preset).transpose()?;
        let flags = [
            folders("--data", "data.train", &self.data)?,
            folders("--valid", "data.valid", &self.valid)?,
            (self.dataset_type.as_ref())
                .map(|layout| Layer::flag("--dataset-type", "data.layout", layout))
                .transpose()?,
            self.devices
                .map(|count| Layer::flag("--devices", "dist.devices", count))
                .transpose()?,
            self.init_partial
                .then(|| Layer::flag("--init-partial", "init.partial", true))
                .transpose()?,
        ];
        self.overrides.stack(
            preset,
            &[&self.configs[..], &self.named_configs].concat(),
            flags.into_iter().flatten(),
        )
    }
}

#[derive(Args)]
pub(crate) struct WeightsChoice {
    /// A run folder (its best checkpoint), a checkpoint folder, or an upstream file with --config
    weights: PathBuf,
    /// Take the checkpoint's moving average of the weights
    #[arg(long)]
    ema: bool,
}

impl WeightsChoice {
    pub(crate) fn open(&self) -> Result<Trained> {
        let trained = Trained::open(&self.weights)?;
        if self.ema { trained.averaged() } else { Ok(trained) }
    }
}

#[derive(Args)]
pub(crate) struct InferenceJob {
    #[command(flatten)]
    pub(crate) weights: WeightsChoice,
    /// The config of an upstream file, or changes to a checkpoint's own
    #[arg(long = "config", value_name = "FILE")]
    pub(crate) configs: Vec<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

impl InferenceJob {
    pub(crate) fn layers(&self, own: Option<Layer>, valid: &[PathBuf]) -> Result<Vec<Layer>> {
        self.overrides.stack(own, &self.configs, folders("--valid", "data.valid", valid)?)
    }
}

#[derive(Args)]
struct Overrides {
    /// The architecture, by upstream's name [default: mdx23c]
    #[arg(long, value_name = "TYPE")]
    model: Option<String>,
    /// Change one setting; `consort config` lists them
    #[arg(long = "set", value_name = "KEY=VALUE")]
    assignments: Vec<String>,
}

impl Overrides {
    /// All layers, lowest first.
    fn stack(
        &self,
        base: Option<Layer>,
        files: &[PathBuf],
        flags: impl IntoIterator<Item = Layer>,
    ) -> Result<Vec<Layer>> {
        let mut layers = Vec::from_iter(base);
        for file in files {
            layers.push(Layer::file(file)?);
        }
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        layers.push(Layer::environment(
            std::env::vars_os().map(|(name, value)| (text(name), text(value))),
        ));
        layers.extend(flags);
        layers.extend(
            self.model
                .as_ref()
                .map(|name| Layer::flag("--model", "model.type", name))
                .transpose()?,
        );
        layers.push(Layer::assignments(&self.assignments)?);
        Ok(layers)
    }
}

fn folders(flag: &str, key: &str, paths: &[PathBuf]) -> Result<Option<Layer>> {
    (!paths.is_empty()).then(|| Layer::flag(flag, key, paths)).transpose()
}
