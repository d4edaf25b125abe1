//! The flags of `consort store`, `prematch` and `convert`, and their calls into the voice recipe.

use std::path::{Path, PathBuf};

use clap::Args;
use consort_dist::Collective;
use consort_recipes::{
    Result,
    config::Layer,
    voice::{self, Config, Speakers, StoreOptions, StoreSummary},
};

use crate::{
    commands::{on_each_rank, print, refused, show},
    overrides::Overrides,
};

#[derive(Args)]
struct Settings {
    /// Settings of the voice recipe, Consort's own or upstream's JSON
    #[arg(long = "config", value_name = "FILE")]
    configs: Vec<PathBuf>,
    /// The processes that share the work, each with a card or some cores [default: 1]
    #[arg(long, value_name = "N")]
    devices: Option<usize>,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Args)]
struct EncoderChoice {
    /// WavLM's .pt file, or a folder or hf://OWNER/MODEL of WavLM or wav2vec 2.0 [default: that of
    /// the vocoder's run, or hf://microsoft/wavlm-large]
    #[arg(long, value_name = "WEIGHTS")]
    encoder: Option<PathBuf>,
    /// The encoder's layer [default: likewise, or 6]
    #[arg(long, value_name = "N")]
    layer: Option<usize>,
}

#[derive(Args)]
pub(crate) struct StoringJob {
    /// Recordings, folders of them, or lists
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// The store's folder
    #[arg(long, value_name = "STORE")]
    out: PathBuf,
    #[command(flatten)]
    encoder: EncoderChoice,
    /// Leave out each recording's silent ends, as for a target voice
    #[arg(long)]
    trim: bool,
    /// Print one JSON record
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("speakers").required(true))]
pub(crate) struct PrematchingJob {
    /// What `consort store` has made
    store: PathBuf,
    /// The folder of the prematched store
    #[arg(long, value_name = "STORE")]
    out: PathBuf,
    /// A speaker is the folder so many levels above a file: 1 for its own, 2 in LibriSpeech
    #[arg(long, value_name = "LEVELS", group = "speakers", value_parser = clap::value_parser!(u8).range(1..))]
    speaker_folder: Option<u8>,
    /// A speaker is what this finds in a file's name, or its first group
    #[arg(long, value_name = "REGEX", group = "speakers")]
    speaker_pattern: Option<String>,
    /// The speakers are in a column of this table, beside one of paths
    #[arg(long, value_name = "FILE", group = "speakers")]
    speaker_table: Option<PathBuf>,
    /// That column
    #[arg(long, value_name = "NAME", default_value = "speaker", conflicts_with_all = ["speaker_folder", "speaker_pattern"])]
    speaker_column: String,
    /// The nearest frames that are averaged [default: 4]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Print one JSON record
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
pub(crate) struct ConversionJob {
    /// The vocoder: a run, a checkpoint folder, or upstream's g_ file
    weights: PathBuf,
    /// The recording of what is said
    source: PathBuf,
    /// The voice: recordings, folders, lists or feature stores
    #[arg(long, value_name = "INPUT", required = true, num_args = 1..)]
    target: Vec<PathBuf>,
    /// The WAV file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    encoder: EncoderChoice,
    /// The nearest frames that are averaged [default: 4]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    #[command(flatten)]
    settings: Settings,
}

type Flag = Option<Result<Layer>>;

fn top_k(count: Option<usize>) -> Flag {
    count.map(|it| Layer::flag("--top-k", "conversion.top_k", it))
}

impl EncoderChoice {
    fn flags(&self) -> Vec<Flag> {
        let weights =
            self.encoder.as_ref().map(|it| Layer::flag("--encoder", "encoder.weights", it));
        vec![weights, self.layer.map(|it| Layer::flag("--layer", "encoder.layer", it))]
    }
}

impl Settings {
    /// Runs `job` on each rank, with the settings of `base` and `flags` among its own.
    fn run(
        &self,
        base: Option<Layer>,
        mut flags: Vec<Flag>,
        job: impl FnOnce(&Config, &dyn Collective) -> Result<()> + Send,
    ) -> consort_dist::Result<()> {
        flags.push(self.devices.map(|count| Layer::flag("--devices", "dist.devices", count)));
        let resolve = || {
            let flags = flags.into_iter().flatten().collect::<Result<Vec<_>>>()?;
            let layers = self.overrides.stack(base, &self.configs, flags)?;
            Config::for_inference(&layers)
        };
        let config = resolve().map_err(refused)?.into_config();
        on_each_rank(&config.dist, &self.configs, |world| {
            config.runtime.run(world, || job(&config, world))
        })
    }
}

fn tell(world: &dyn Collective, summary: &StoreSummary, json: bool) -> Result<()> {
    if world.rank() == 0 { show(summary, json) } else { Ok(()) }
}

impl StoringJob {
    pub(crate) fn run(&self) -> consort_dist::Result<()> {
        let mut options = StoreOptions::default();
        options.trims = self.trim;
        self.settings.run(None, self.encoder.flags(), |config, world| {
            tell(world, &voice::store(config, &self.inputs, &self.out, &options, world)?, self.json)
        })
    }
}

impl PrematchingJob {
    pub(crate) fn run(&self) -> consort_dist::Result<()> {
        let speakers =
            match (self.speaker_pattern.clone(), self.speaker_table.as_deref().map(Path::to_owned))
            {
                (Some(pattern), _) => Speakers::Pattern(pattern),
                (_, Some(table)) => Speakers::Column { table, name: self.speaker_column.clone() },
                _ => Speakers::Folder(self.speaker_folder.unwrap_or(1).into()),
            };
        self.settings.run(None, vec![top_k(self.top_k)], |config, world| {
            tell(
                world,
                &voice::prematch(config, &self.store, &speakers, &self.out, world)?,
                self.json,
            )
        })
    }
}

impl ConversionJob {
    pub(crate) fn run(&self) -> consort_dist::Result<()> {
        let (trained, mut flags) =
            (voice::open_weights(&self.weights).map_err(refused)?, self.encoder.flags());
        flags.push(top_k(self.top_k));
        self.settings.run(trained.config().cloned(), flags, |config, world| {
            tracing::info!("weights: {}", trained.path().display());
            voice::convert(config, &trained, &self.source, &self.target, &self.out, world)?;
            if world.rank() == 0 { print(self.out.display()) } else { Ok(()) }
        })
    }
}
