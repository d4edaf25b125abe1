//! Downloads the catalogue's models, and compares each separator's stems with its upstream project's.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use consort_data::{AudioFile, AudioFormat, local_file, write_wav};
use consort_job::Released;

use crate::{
    consort::{Binary, output_of, workspace},
    peer::Peer,
};

/// Every released separator takes this format.
const FORMAT: AudioFormat = AudioFormat { sample_rate: 44_100, channels: 2 };
const SONG_SECS: u64 = 20;
/// The largest error of a stem, relative to the song's RMS.
const TOLERANCE: f32 = 1e-3;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A song, of which 20 s from the middle are separated
    #[arg(long, value_name = "FILE")]
    song: PathBuf,
    /// The models to check [default: all]
    names: Vec<String>,
    #[command(flatten)]
    peer: Peer,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let is_known = |name: &String| Released::all().iter().any(|model| model.name == *name);
    ensure!(options.names.iter().all(is_known), "a name is not among those of `consort models`");
    let (binary, scratch, file) =
        (Binary::build()?, tempfile::tempdir()?, AudioFile::open(&options.song)?);
    let whole = file.frames_at(FORMAT.sample_rate);
    let frames = whole.min(SONG_SECS * u64::from(FORMAT.sample_rate));
    let song = scratch.path().join("song.wav");
    write_wav(
        &song,
        file.read(FORMAT, (whole - frames) / 2, frames as usize)?.view(),
        FORMAT.sample_rate,
    )?;

    let mut failed = Vec::new();
    for model in Released::all()
        .iter()
        .filter(|it| options.names.is_empty() || options.names.contains(&it.name))
    {
        let folder = scratch.path().join(&model.name);
        match check(model, (&binary, &options.peer), &song, &folder) {
            Ok(result) => println!("{}: {result}", model.name),
            Err(error) => {
                println!("{}: FAILED: {error:#}", model.name);
                failed.push(model.name.as_str());
            }
        }
    }
    ensure!(failed.is_empty(), "these models fail: {}", failed.join(", "));
    Ok(())
}

fn check(
    model: &Released,
    (binary, peer): (&Binary, &Peer),
    song: &Path,
    folder: &Path,
) -> Result<String> {
    if model.outputs.is_empty() {
        let mut speak = binary.command("speak");
        speak.args([&model.name, "--text=Hello.", "--seconds=1", "--steps=4", "--out"]);
        output_of(speak.arg(folder.join("hello.wav")))?;
        return Ok("speaks; it is not compared with upstream".into());
    }
    peer.install_for(&model.model_type)?;
    let (mut ours, mut theirs) = (binary.command("separate"), peer.program("python")?);
    ours.arg(&model.name).arg(song).args(["--device=cpu", "--out"]).arg(folder);
    // MSST is given the song as it is, even if its model has another sample rate.
    let as_in_msst =
        ["--overlap=2".to_owned(), format!("--set=audio.sample_rate={}", FORMAT.sample_rate)];
    output_of(ours.args(model.config.iter().flat_map(|_| &as_in_msst)))?;
    theirs.arg(workspace().join("xtask/peers/released.py")).arg(song).arg(folder.join("upstream"));
    output_of(match &model.config {
        Some(config) => {
            theirs.arg(&model.model_type).arg(local_file(&model.weights)?).arg(local_file(config)?)
        }
        None => theirs.arg(&model.name),
    })?;
    let read = |path: &Path| anyhow::Ok(AudioFile::open(path)?.read_all(FORMAT)?);
    let (energy, mut worst) = (read(song)?.pow2().sum(), 0.0);
    for stem in &model.outputs {
        let [ours, theirs] =
            ["song", "upstream"].map(|side| read(&folder.join(side).join(format!("{stem}.wav"))));
        let error = ((ours? - theirs?).pow2().sum() / energy).sqrt();
        ensure!(
            error <= TOLERANCE,
            "its {stem} differs from upstream's by {error:.1e} of the song"
        );
        worst = error.max(worst);
    }
    Ok(format!("within {worst:.1e} of upstream"))
}
