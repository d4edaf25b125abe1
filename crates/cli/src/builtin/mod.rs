//! The `consort` program: the built-in recipes, their commands, and the flags of MSST, a PyTorch separation trainer.

mod demo;
pub mod hosted;
mod models;
mod msst;
mod pretraining;
mod separation;
mod speech;
mod voice;

use std::path::PathBuf;

use clap::{Arg, ArgAction, Subcommand};
use consort_models::Family;
use consort_recipes::separation::Separation;

use crate::App;

const ABOUT: &str =
    "Train, score and run source separators, speech synthesisers, vocoders and speech encoders.";
const DETAILS: &str =
    "The flags of MSST (Music-Source-Separation-Training) also work, with `consort train`, `consort valid` and `consort inference`.

Exit status: 0 success, 1 the run failed, 2 bad input or usage, 128+N stopped by signal N (training saves first).";

/// The examples in each command's help, without the leading `consort`.
const EXAMPLES: &str = "\
train --preset demo
train --preset small --data songs/train --valid songs/valid --out runs/first
train --preset small --data songs/train --out runs/second --set train.steps=20000 --set optimizer.lr=1e-4 --set batch.global=8
train --preset denoiser --data speech --noise noise --out runs/denoiser
train --preset f5_tiny --data clips --out runs/voice --set batch.frames=1600    # F5-TTS sizes its batches in frames
train --out runs/first --set train.steps=50000    # resume a run, and train it for longer
doctor    # check only the GPU and its libraries
doctor --preset small --data songs/train --valid songs/valid
config config_vocals_mdx23c.yaml --set train.steps=500
validate runs/first --valid songs/valid
export runs/first --out model.ckpt
replay runs/first --step 1234
report runs/first runs/second --out both.html
completions bash > consort.bash
models
inspect song.opus songs/train --json
augment config.yaml --data songs/train --out preview
augment --input song.wav --set augmentations.all.pitch_shift=1 --out preview
separate htdemucs song.flac --out stems    # downloads a released model
separate runs/first song.flac --out stems
separate runs/first album --out stems --stems vocals --format mp3
separate runs/first - --out - --stems vocals < song.wav > vocals.wav
ensemble a/vocals.wav b/vocals.wav --weights 2,1 --out vocals.wav
speak runs/voice --reference me.wav --reference-text 'What I said.' --text 'Something new.' --out new.wav
speak runs/voice --reference me.wav --list lines.txt --out lines --format flac
speak runs/voice --voice anna=anna.wav --voice ben=ben.wav --text '[anna] Hello. [ben] Hi.' --out talk.wav
edit runs/voice me.wav --text 'What I meant.' --replace 0.6-1.1 --out meant.wav
transcribe recordings --out voice --language en
store speech/train --encoder WavLM-Large.pt --out stores/train
prematch stores/train --speaker-folder 1 --out stores/matched
convert runs/vocoder me.wav --target voices/anna --out anna.wav
convert runs/vocoder speech --target voices/anna --out converted
embed runs/encoder speech --out features";

#[derive(Subcommand)]
enum Command {
    /// List the released models, whose names other commands take as weights or as a config
    Models,
    /// Decode audio files, and print their format, length, and RMS and peak levels
    Inspect {
        /// Audio files, or folders of them
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
    },
    /// Preview a separator's augmentations: write audio before and after them, with the random parameters used
    Augment(separation::Augment),
    /// Separate audio files into stems with a trained model
    Separate(separation::Separate),
    /// Combine several models' estimates of the same stem into one file
    Ensemble(separation::Ensemble),
    /// Synthesise speech from text with F5-TTS, in the voice of a reference recording
    Speak(speech::Speak),
    /// Replace words in a recording with F5-TTS, in the same voice
    Edit(speech::Edit),
    /// Cut recordings at their pauses and transcribe them with Whisper, into a dataset that `train` takes
    Transcribe(speech::Transcribe),
    /// Encode recordings into a feature store for kNN-VC. Run it again to resume or to add new recordings
    Store(voice::Store),
    /// For vocoder training, replace a store's frames with their nearest neighbours in the speaker's other recordings
    Prematch(voice::Prematch),
    /// Convert recordings to another speaker's voice with kNN-VC, or pass them through a mel vocoder
    Convert(voice::Convert),
    /// Extract features from recordings with a trained PASE encoder
    Embed(pretraining::Embed),
}

impl App {
    /// The `consort` program. `families` adds separator architectures to the built-in ones.
    pub fn consort(families: &[Family]) -> Self {
        let mut separation = Separation::default();
        separation.families.extend(families);
        let (recipe, msst_recipe) = (separation.clone(), separation.clone());
        let training = ["train", "doctor", "config", "augment"];
        let layout = Arg::new("dataset-type").long("dataset-type").value_name("TYPE").help(
            "Layout of a separator's --data, as MSST's dataset type number or as a name: 1 songs, 2 stem_folders, 3 manifest, \
             4 aligned, 5 passes, 6 with_mixture, 7 class_balanced, 8 dry_stems, paired, clips [default: from the data]",
        );
        let recordings = |name: &'static str, help: &'static str| {
            Arg::new(name).long(name).value_name("DIR").action(ArgAction::Append).help(help)
        };
        let noise = recordings(
            "noise",
            "Noise to add to clean clips, to train a separator that removes it (repeatable)",
        );
        let rooms = recordings(
            "rooms",
            "Room impulse responses to apply to clean clips, to train a separator that removes reverb (repeatable)",
        );
        let codec = Arg::new("codec")
            .long("codec")
            .value_name("NAME")
            .help("A codec to pass clean clips through, to train a model that restores them: mp3");
        let with_clips = [&training[..], &["validate"]].concat();
        let partial = Arg::new("init-partial")
            .long("init-partial")
            .action(ArgAction::SetTrue)
            .help("For a separator, load the --init weights that match the model, and initialise the rest randomly");
        let metrics = Arg::new("metrics").long("metrics").value_name("NAME").num_args(1..).action(ArgAction::Append).help(
            "Metrics for a separator: sdr, k_sdr, si_sdr, l1_freq, log_wmse, aura_stft, aura_mrstft, l1_snr, \
             bleedless, fullness, bleedless_mr, fullness_mr, museval_sdr, stoi [default: from the config]",
        );
        let whisper = Arg::new("whisper").long("whisper").value_name("MODEL").help(
            "Whisper model for speech: a size such as base, a folder, or hf://OWNER/MODEL. With it, validation gives word error rates, and doctor checks every clip's text [default: small, where one is needed]",
        );
        let language = Arg::new("language")
            .long("language")
            .value_name("CODE")
            .help("Language of the speech for Whisper, such as en [default: detected]");
        let with_whisper = ["train", "doctor", "config", "validate", "speak", "transcribe"];
        let mut app = Self::new("consort", ABOUT)
            .commands(
                &["separate", "speak", "transcribe", "store", "prematch", "convert", "embed"],
                move |command, session| match command {
                    Command::Inspect { files } => {
                        Ok(consort_recipes::inspect(&files, |file| session.show(&file))?)
                    }
                    Command::Models => Ok(models::run(session)?),
                    Command::Augment(job) => Ok(job.run(session, &recipe)?),
                    Command::Separate(job) => job.run(session, &recipe),
                    Command::Ensemble(job) => Ok(job.run(session)?),
                    Command::Speak(job) => job.run(session),
                    Command::Edit(job) => Ok(job.run(session)?),
                    Command::Transcribe(job) => job.run(session),
                    Command::Store(job) => job.run(session),
                    Command::Prematch(job) => job.run(session),
                    Command::Convert(job) => job.run(session),
                    Command::Embed(job) => job.run(session),
                },
            )
            .flag(&training, layout, "data.layout")
            .flag(&with_clips, noise, "degrade.noise")
            .flag(&with_clips, rooms, "degrade.rooms")
            .flag(&with_clips, codec, "degrade.codec")
            .flag(&with_whisper, whisper, "recognition.model")
            .flag(&with_whisper, language, "recognition.language")
            .flag(&training, partial, "init.partial")
            .flag(&["validate"], metrics, "metrics.names");
        app.command = app.command.version(env!("CARGO_PKG_VERSION"));
        app.command = app.command.long_about(format!("{ABOUT}\n\n{DETAILS}"));
        app.command = app
            .command
            .after_help("Try the demo, which takes about a minute:\n  consort train --preset demo")
            .mut_subcommands(|command| {
                let lines = EXAMPLES
                    .lines()
                    .filter(|line| line.split(' ').next() == Some(command.get_name()));
                let examples = String::from_iter(lines.map(|line| format!("\n  consort {line}")));
                let is_unused = |flag: &Arg| {
                    ["valid", "devices", "init-partial"].contains(&flag.get_id().as_str())
                };
                let is_augment = command.get_name() == "augment";
                command.after_help(format!("Examples:{examples}")).mut_args(|flag| {
                    if is_augment && is_unused(&flag) { flag.hide(true) } else { flag }
                })
            });
        app.dialect =
            Some(Box::new(move |command, words| msst::parse(command, words, msst_recipe.clone())));
        app.recipes = consort_recipes::all(separation);
        app.prologue = Some(demo::prologue);
        app
    }
}
