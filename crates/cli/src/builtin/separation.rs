//! The commands `augment`, `separate` and `ensemble`.

use std::{
    io::{IsTerminal, stdout},
    path::{Path, PathBuf},
};

use clap::{Args, ValueEnum};
use consort_dist::Solo;
use consort_job::{
    Error, Result,
    config::{Purpose, absolute},
};
use consort_recipes::{
    FileType,
    separation::{
        self, AugmentOptions, EnsembleOptions, EnsembleType, Model, SeparateOptions, Separation,
    },
};

use crate::{
    Devices, Flags, Outcome, Session, WeightsArguments,
    arguments::{Located, TrainingArguments},
};

#[derive(Args)]
pub(super) struct Augment {
    #[command(flatten)]
    job: TrainingArguments,
    /// Augment this whole audio file, instead of training examples from --data
    #[arg(long, value_name = "FILE", conflicts_with = "data")]
    input: Option<PathBuf>,
    /// Apply this stem's augmentations to --input [default: those in augmentations.all]
    #[arg(long, value_name = "NAME", requires = "input")]
    stem: Option<String>,
    /// Number of augmented examples to write
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    count: u16,
    /// Output folder, with a subfolder for each example
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

impl Augment {
    pub(super) fn run(self, session: &Session, recipe: &Separation) -> Result<()> {
        let config =
            session.config(recipe, &self.job.layers(session, None, None)?, Purpose::Training)?;
        let mut options = AugmentOptions::default();
        (options.input, options.stem, options.count) = (self.input, self.stem, self.count.into());
        let draws =
            config.runtime.run(&Solo, || separation::augment(&config, &self.out, &options))?;
        draws.iter().try_for_each(|draw| session.show(draw))
    }
}

#[derive(Args)]
pub(super) struct Separate {
    #[command(flatten)]
    model: WeightsArguments,
    /// Audio files, folders of them, or - for standard input
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// Output folder; by default each stem is written to DIR/INPUT_NAME/STEM.wav. With -, one stem is
    /// written to standard output
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Template for each stem's path within --out. It may use {stem}, {relative_path}, {file_name}, {dir_name},
    /// {extension}, {model}, {model_type} and {start_time}
    #[arg(long, value_name = "TEMPLATE", default_value_t = SeparateOptions::default().template)]
    name: String,
    /// Output audio format
    #[arg(long, value_enum, default_value_t = Format::Wav)]
    format: Format,
    #[command(flatten)]
    separating: Separating,
    #[command(flatten)]
    devices: Devices,
    /// Exit with status 0 even if some input files could not be read
    #[arg(long)]
    allow_bad_files: bool,
}

// The flags that decide the stems' samples.
#[derive(Args)]
pub(super) struct Separating {
    /// Write only these stems, such as `vocals` or `vocals,instrumental` [default: all of the model's]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    stems: Vec<String>,
    /// Also write the input minus the vocals, as `instrumental` (for a model without vocals, minus its first stem)
    #[arg(long, visible_alias = "complement")]
    instrumental: bool,
    /// Mean number of chunks that cover each sample, such as 1.1 or 4; the time grows in proportion [default: from the config]
    #[arg(long, value_name = "N")]
    overlap: Option<f64>,
    /// Test-time augmentation: average over the original, channel-swapped and polarity-inverted input (3 times slower)
    #[arg(long)]
    tta: bool,
}

impl Separating {
    pub(super) fn flags(&self, others: Flags) -> Flags {
        let flags = others.set("--overlap", "inference.num_overlap", self.overlap);
        flags.set("--tta", "inference.tta", self.tta.then_some(true))
    }

    pub(super) fn options(&self) -> SeparateOptions {
        let mut options = SeparateOptions::default();
        (options.stems, options.instrumental) = (self.stems.clone(), self.instrumental);
        options
    }
}

impl Separate {
    pub(super) fn run(self, session: &Session, recipe: &Separation) -> Outcome {
        let flags = self.separating.flags(self.devices.flags());
        let Located { path, layers, .. } = self.model.locate_with_config(session, flags)?;
        let (config, trained) =
            (session.config(recipe, &layers, Purpose::Inference)?, self.model.read(&path, false)?);
        let (mut options, weights) = (self.separating.options(), absolute(&self.model.weights));
        (options.template, options.file_type) = (self.name, self.format.into());
        options.allows_bad_files = self.allow_bad_files;
        if let Some(name) = if weights.is_dir() { weights.file_name() } else { weights.file_stem() }
        {
            options.model_name = name.into();
        }
        let piped = match &self.inputs[..] {
            _ if self.out != Path::new("-") => None,
            [input] if config.dist.devices == 1 && !session.json && !stdout().is_terminal() => {
                Some(input)
            }
            _ => {
                let problem = "--out - takes one input on one device, without --json, and standard output must be a pipe or a file";
                return Err(Error::Input(problem.into()).into());
            }
        };
        // A failure to print a path must not stop the job.
        let show_file = |path: &Path| drop(session.show_file(path));
        session.on_each_rank((&config.dist, &config.runtime), &layers, |world| {
            let model = Model::load(&config, &trained, &config.runtime.device(world)?)?;
            drop(trained);
            match piped {
                Some(input) => separation::separate_to_pipe(&model, input, &options, stdout()),
                None => separation::separate_files(
                    &model,
                    &self.inputs,
                    &self.out,
                    &options,
                    world,
                    show_file,
                ),
            }
        })
    }
}

#[derive(Args)]
pub(super) struct Ensemble {
    /// The estimates to combine: audio files of the same length
    #[arg(value_name = "FILE", required = true)]
    inputs: Vec<PathBuf>,
    /// Output file, .wav, .flac or .mp3
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// How to combine the files: avg, median, min or max, followed by _wave (per sample) or _fft (per STFT bin)
    #[arg(long = "type", value_name = "TYPE", default_value = "avg_wave")]
    method: EnsembleType,
    /// One weight per file, for avg_wave and avg_fft [default: equal weights]
    #[arg(long, value_name = "WEIGHT", num_args = 1.., value_delimiter = ',', allow_negative_numbers = true)]
    weights: Vec<f32>,
    /// Output audio format [default: from the extension of --out]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Replace the output file, even if it is not an ensemble of the same inputs
    #[arg(long)]
    overwrite: bool,
}

impl Ensemble {
    pub(super) fn run(self, session: &Session) -> Result<()> {
        let extension = self.out.extension().unwrap_or_default().to_ascii_lowercase();
        let usual = Format::from_str(&extension.to_string_lossy(), false).unwrap_or(Format::Wav);
        let mut options = EnsembleOptions::default();
        (options.method, options.weights) = (self.method, self.weights.clone());
        options.file_type = self.format.unwrap_or(usual).into();
        options.overwrites = self.overwrite;
        separation::ensemble(&self.inputs, &self.out, &options)?;
        session.show_file(&self.out)
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    /// 32-bit float WAV, which can hold levels above full scale
    Wav,
    /// 24-bit WAV
    Wav24,
    /// 16-bit WAV
    Wav16,
    /// 24-bit FLAC
    #[value(alias = "flac24")]
    Flac,
    /// 16-bit FLAC
    Flac16,
    /// MP3 at 320 kbit/s, which needs the LAME library
    Mp3,
}

impl From<Format> for FileType {
    fn from(format: Format) -> Self {
        match format {
            Format::Wav => Self::WavFloat,
            Format::Wav24 => Self::Wav24,
            Format::Wav16 => Self::Wav16,
            Format::Flac => Self::Flac24,
            Format::Flac16 => Self::Flac16,
            Format::Mp3 => Self::Mp3,
        }
    }
}
