//! The flags of `consort speak`, `edit` and `transcribe`, and their calls into the speech recipe.

use std::{collections::BTreeMap, path::PathBuf};

use clap::{ArgGroup, Args};
use consort_dist::Solo;
use consort_job::{
    Error, Result, Trained,
    config::{Kind, Layer, Purpose},
};
use consort_recipes::{
    recognition::{self, DatasetOptions},
    speech::{self, MAIN_VOICE, Model, Pace, Reference, Replacement, Speech, Texts, Vocoder},
};

use super::separation::Format;
use crate::{Devices, Flags, Outcome, Overrides, Session, WeightsArguments};

#[derive(Args)]
#[command(allow_negative_numbers = true, group = ArgGroup::new("texts").required(true))]
#[command(group = ArgGroup::new("paces").required(true).multiple(true))]
pub(super) struct Speak {
    #[command(flatten)]
    model: WeightsArguments,
    /// The text to speak
    #[arg(long, group = "texts", allow_hyphen_values = true)]
    text: Option<String>,
    /// Read the text to speak from this file, of up to 1 MiB
    #[arg(long, value_name = "FILE", group = "texts")]
    text_file: Option<PathBuf>,
    /// Speak each line of this file into its own file in the folder --out; a line is a text, or NAME|TEXT
    #[arg(long, value_name = "FILE", group = "texts")]
    list: Option<PathBuf>,
    /// A recording of the voice to imitate, of which up to 12 seconds are used; without one, give --seconds
    #[arg(long, value_name = "FILE", group = "paces")]
    reference: Option<PathBuf>,
    /// The full transcript of --reference [default: the .txt file of the same name, or else what Whisper hears]
    #[arg(long, value_name = "TEXT", requires = "reference", allow_hyphen_values = true)]
    reference_text: Option<String>,
    /// A further reference, which speaks after each [NAME] in the text; [main] is --reference (repeatable)
    #[arg(long = "voice", value_name = "NAME=FILE", group = "paces", value_parser = named_voice)]
    voices: Vec<(String, PathBuf)>,
    /// Length of the speech in seconds, when there is no reference
    #[arg(long, group = "paces", conflicts_with_all = ["reference", "voices"])]
    seconds: Option<f64>,
    /// The audio file to write, or the folder for --list
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Speaking speed, relative to the reference [default: 1]
    #[arg(long)]
    speed: Option<f64>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    devices: Devices,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct Edit {
    #[command(flatten)]
    model: WeightsArguments,
    /// The recording to edit, of up to 30 seconds
    audio: PathBuf,
    /// All that the edited recording says
    #[arg(long, allow_hyphen_values = true)]
    text: String,
    /// A span to speak anew, in seconds, and optionally its new length, such as 1.4-2.4=1.2 (repeatable)
    #[arg(long, value_name = "START-END[=LENGTH]", required = true)]
    replace: Vec<Replacement>,
    /// The audio file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(Args)]
pub(super) struct Transcribe {
    /// Recordings of speech, or folders of them
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// Output folder, for the clips and their metadata.csv
    #[arg(long, value_name = "DATASET")]
    out: PathBuf,
    /// A clip goes on through the ends of sentences until it lasts this many seconds
    #[arg(long, value_name = "SECS", default_value_t = DatasetOptions::default().min_secs)]
    min_secs: f64,
    /// The longest clip in seconds, up to 30
    #[arg(long, value_name = "SECS", default_value_t = DatasetOptions::default().max_secs)]
    max_secs: f64,
    /// Audio format of the clips
    #[arg(long, value_enum, default_value_t = Format::Wav)]
    format: Format,
    #[command(flatten)]
    devices: Devices,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Args)]
struct Sampling {
    /// Output audio format [default: from the extension of --out, or wav for a folder]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Number of sampling steps; the time grows in proportion [default: 32]
    #[arg(long)]
    steps: Option<usize>,
    /// Classifier-free guidance strength; 0 turns guidance off and halves the time [default: 2]
    #[arg(long)]
    guidance: Option<f64>,
    /// Sway sampling coefficient: -1 puts more steps near the start, and 0 spaces them evenly [default: -1]
    #[arg(long)]
    sway: Option<f64>,
    /// Random seed for the initial noise [default: 0]
    #[arg(long)]
    seed: Option<u64>,
    /// Vocos vocoder, as a folder or hf://OWNER/MODEL, or `none` for Griffin-Lim [default: the released Vocos model]
    #[arg(long, value_name = "DIR")]
    vocoder: Option<PathBuf>,
}

fn named_voice(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text
        .split_once('=')
        .filter(|(name, _)| !name.is_empty() && name.chars().all(speech::is_in_name));
    let (name, path) =
        parts.ok_or("write NAME=FILE, with only letters, digits, _ and - in the name")?;
    Ok((name.into(), path.into()))
}

impl Sampling {
    fn add_to(&self, flags: Flags) -> Flags {
        flags
            .set("--steps", "synthesis.steps", self.steps)
            .set("--guidance", "synthesis.guidance", self.guidance)
            .set("--sway", "synthesis.sway", self.sway)
            .set("--seed", "synthesis.seed", self.seed)
            .set("--vocoder", "synthesis.vocoder", self.vocoder.as_ref())
    }
}

/// Fails unless a config or the weights' file says which version of F5-TTS they are.
fn require_version(trained: &Trained, layers: &[Layer]) -> Result<()> {
    let has_config = layers.iter().any(|layer| layer.kind == Kind::Preset || layer.path.is_some());
    if has_config || speech::tells_version(trained) {
        return Ok(());
    }
    Err(Error::Input(format!(
        "without a reference, it is not possible to tell whether {} is F5-TTS v1 or an older version; add --preset f5_v1_base or --preset f5_base",
        trained.path().display()
    )))
}

impl Speak {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let texts = match (&self.list, &self.text_file) {
            (Some(path), _) => Texts::List(speech::read_list(path)?),
            (_, Some(path)) => Texts::One(speech::read_script(path)?),
            _ => Texts::One(self.text.clone().unwrap_or_default()),
        };
        let flags = self.sampling.add_to(self.devices.flags()).set(
            "--speed",
            "synthesis.speed",
            self.speed,
        );
        let (trained, config, layers) = self.model.open(session, &Speech, flags)?;
        let (names, recordings): (Vec<_>, Vec<_>) = self.recordings()?.into_iter().unzip();
        if recordings.is_empty() {
            require_version(&trained, &layers)?;
        }
        session.on_each_rank((&config.dist, &config.runtime), &layers, |world| {
            world.announce(0, "loading the models");
            let device = config.runtime.device(world)?;
            let references = Reference::open_all(&recordings, &config, &device)?;
            let config = speech::config_for(&config, &trained, references.first(), &device)?;
            let (model, vocoder) =
                (Model::load(&config, &trained, &device)?, Vocoder::open(&config, &device)?);
            drop(trained);
            let mut voices =
                BTreeMap::from_iter(names.into_iter().zip(references.into_iter().map(Pace::Like)));
            voices.extend(self.seconds.map(|secs| (MAIN_VOICE.into(), Pace::Seconds(secs))));
            let out = (&*self.out, self.sampling.format.map(Into::into));
            speech::speak_files((&model, &vocoder), (texts, &voices), out, world, |path| {
                drop(session.show_file(path))
            })
        })
    }

    /// Each voice's recording, with its text if that is known.
    fn recordings(&self) -> Result<BTreeMap<String, (PathBuf, Option<String>)>> {
        let main =
            self.reference.iter().map(|path| (MAIN_VOICE, path, self.reference_text.clone()));
        let mut recordings = BTreeMap::new();
        for (name, path, text) in
            main.chain(self.voices.iter().map(|(name, path)| (&**name, path, None)))
        {
            // A text file that is being spoken is no transcript, whatever its name.
            let beside = path.with_extension("txt");
            let is_spoken = [&self.text_file, &self.list]
                .into_iter()
                .flatten()
                .any(|spoken| spoken.canonicalize().ok() == beside.canonicalize().ok());
            let text = match text {
                None if beside.is_file() && !is_spoken => Some(speech::read_script(&beside)?),
                given => given,
            };
            if recordings.insert(name.to_owned(), (path.clone(), text)).is_some() {
                return Err(Error::Input(format!("two voices are called {name}; rename one")));
            }
        }
        Ok(recordings)
    }
}

impl Edit {
    pub(super) fn run(self, session: &Session) -> Result<()> {
        let (trained, config, layers) =
            self.model.open(session, &Speech, self.sampling.add_to(Flags::default()))?;
        require_version(&trained, &layers)?;
        config.runtime.run(&Solo, || {
            let device = config.runtime.device(&Solo)?;
            let config = speech::config_for(&config, &trained, None, &device)?;
            let (model, vocoder) =
                (Model::load(&config, &trained, &device)?, Vocoder::open(&config, &device)?);
            let out = (&*self.out, self.sampling.format.map(Into::into));
            speech::edit((&model, &vocoder), (&self.audio, &self.text), &self.replace, out)
        })?;
        session.show_file(&self.out)
    }
}

impl Transcribe {
    pub(super) fn run(self, session: &Session) -> Outcome {
        let layers = self.overrides.layers(session, None, &[], self.devices.flags())?;
        let (config, mut options) =
            (session.config(&Speech, &layers, Purpose::Inference)?, DatasetOptions::default());
        (options.min_secs, options.max_secs) = (self.min_secs, self.max_secs);
        (options.file_type, options.overwrites) = (self.format.into(), config.runtime.overwrite);
        session.on_each_rank((&config.dist, &config.runtime), &layers, |world| {
            let whisper = (&config.recognition, &config.runtime.device(world)?);
            let summary =
                recognition::transcribe(whisper, &self.inputs, &self.out, &options, world)?;
            if world.rank() == 0 { session.show(&summary) } else { Ok(()) }
        })
    }
}
