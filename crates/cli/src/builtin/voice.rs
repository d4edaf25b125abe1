//! The flags of `consort store`, `prematch` and `convert`, and their calls into the voice recipe.

use std::path::PathBuf;

use clap::Args;
use consort_dist::Collective;
use consort_job::{Result, config::Purpose};
use consort_recipes::voice::{self, Config, Speakers, StoreOptions, StoreSummary, Vocoding};

use super::separation::Format;
use crate::{Devices, Flags, Outcome, Overrides, Session, WeightsArguments};

#[derive(Args)]
struct Settings {
    /// Config file for voice conversion: Consort's own, or upstream's HiFi-GAN JSON
    #[arg(long = "config", value_name = "FILE")]
    configs: Vec<PathBuf>,
    #[command(flatten)]
    devices: Devices,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Args)]
struct EncoderChoice {
    /// Speech encoder: a WavLM .pt file, or a WavLM or wav2vec 2.0 folder or hf://OWNER/MODEL [default: the one that
    /// the vocoder was trained with, or hf://microsoft/wavlm-large]
    #[arg(long, value_name = "WEIGHTS")]
    encoder: Option<PathBuf>,
    /// Encoder layer to take features from [default: the one that the vocoder was trained with, or 6]
    #[arg(long, value_name = "N")]
    layer: Option<usize>,
}

#[derive(Args)]
pub(super) struct Store {
    /// Audio files, folders of them, or text files that list them
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// Output folder for the feature store
    #[arg(long, value_name = "STORE")]
    out: PathBuf,
    #[command(flatten)]
    encoder: EncoderChoice,
    /// Trim silence from both ends of each recording; use this for a target voice of `convert`
    #[arg(long)]
    trim: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("speakers").required(true))]
pub(super) struct Prematch {
    /// A feature store made by `consort store`
    store: PathBuf,
    /// Output folder for the prematched store
    #[arg(long, value_name = "STORE")]
    out: PathBuf,
    /// Take each file's speaker from the folder this many levels up: 1 for the file's own folder, 2 for LibriSpeech
    #[arg(long, value_name = "LEVELS", group = "speakers", value_parser = clap::value_parser!(u8).range(1..))]
    speaker_folder: Option<u8>,
    /// Take each file's speaker from its name: the first capture group of this regex, or else the whole match
    #[arg(long, value_name = "REGEX", group = "speakers")]
    speaker_pattern: Option<String>,
    /// Take each file's speaker from this table, which has a column of paths and a column of speakers
    #[arg(long, value_name = "FILE", group = "speakers")]
    speaker_table: Option<PathBuf>,
    /// Name of the speaker column in --speaker-table
    #[arg(long, value_name = "NAME", default_value = "speaker", conflicts_with_all = ["speaker_folder", "speaker_pattern"])]
    speaker_column: String,
    /// Number of nearest neighbours to average for each frame [default: 4]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
pub(super) struct Convert {
    #[command(flatten)]
    vocoder: WeightsArguments,
    /// The recordings to convert, or folders of them
    #[arg(value_name = "SOURCE", required = true)]
    sources: Vec<PathBuf>,
    /// The target voice: audio files, folders, lists of files, or feature stores. A mel vocoder takes none
    #[arg(long, value_name = "INPUT", num_args = 1..)]
    target: Vec<PathBuf>,
    /// The audio file to write for one recording, or else a folder
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Output audio format [default: from the extension of --out, or wav for a folder]
    #[arg(long, value_enum)]
    format: Option<Format>,
    #[command(flatten)]
    encoder: EncoderChoice,
    /// Number of nearest neighbours to average for each frame [default: 4]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    #[command(flatten)]
    devices: Devices,
}

impl EncoderChoice {
    fn add_to(&self, flags: Flags) -> Flags {
        let flags = flags.set("--encoder", "encoder.weights", self.encoder.as_ref());
        flags.set("--layer", "encoder.layer", self.layer)
    }
}

impl Settings {
    /// Runs `fill` on each rank, and prints a summary of the resulting store.
    fn fill(
        &self,
        session: &Session,
        flags: Flags,
        fill: impl FnOnce(&Config, &dyn Collective) -> Result<StoreSummary> + Send,
    ) -> Outcome {
        let layers = self.overrides.layers(session, None, &self.configs, flags)?;
        let config = session.config(&Vocoding, &layers, Purpose::Inference)?;
        session.on_each_rank((&config.dist, &config.runtime), &layers, |world| {
            let summary = fill(&config, world)?;
            if world.rank() == 0 { session.show(&summary) } else { Ok(()) }
        })
    }
}

impl Store {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let (mut options, flags) =
            (StoreOptions::default(), self.encoder.add_to(self.settings.devices.flags()));
        options.trims = self.trim;
        self.settings.fill(session, flags, |config, world| {
            voice::store(config, &self.inputs, &self.out, &options, world)
        })
    }
}

impl Prematch {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let speakers = match (self.speaker_pattern, self.speaker_table) {
            (Some(pattern), _) => Speakers::Pattern(pattern),
            (_, Some(table)) => Speakers::Column { table, name: self.speaker_column },
            _ => Speakers::Folder(self.speaker_folder.unwrap_or(1).into()),
        };
        let flags = self.settings.devices.flags().set("--top-k", "conversion.top_k", self.top_k);
        self.settings.fill(session, flags, |config, world| {
            voice::prematch(config, &self.store, &speakers, &self.out, world)
        })
    }
}

impl Convert {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let flags = self.encoder.add_to(self.devices.flags());
        let flags = flags.set("--top-k", "conversion.top_k", self.top_k);
        let (trained, config, layers) = self.vocoder.open(session, &Vocoding, flags)?;
        session.on_each_rank((&config.dist, &config.runtime), &layers, |world| {
            let out = (&*self.out, self.format.map(Into::into));
            voice::convert((&config, &trained), [&self.sources, &self.target], out, world, |path| {
                drop(session.show_file(path))
            })
        })
    }
}
