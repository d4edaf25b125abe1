//! Separating audio files into files of stems, in memory that does not grow with their length.

mod plan;
mod read_ahead;
mod song;
mod template;

use std::{
    ffi::OsString,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    time::{Instant, SystemTime},
};

use consort_data::{AudioFile, AudioWriter, FileType};
use consort_dist::{Collective, StopSignal, StopSignals};
use consort_train::{gather, share_of};
use serde::{Deserialize, Serialize};

pub(super) use self::read_ahead::ReadAhead;
use self::{
    plan::{Job, Planner},
    song::Outputs,
};
use super::Model;
use crate::{Error, PROGRESS_TARGET, Result, storage::PROGRESS_INTERVAL};

const INSTRUMENTAL: &str = "instrumental";

/// What [`separate_files`] writes. How the stems are estimated is the config's `inference` section.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SeparateOptions {
    /// Each stem's path within the output folder, without its extension.
    pub template: String,
    /// The stems' container and sample type.
    pub file_type: FileType,
    /// Whether to write `instrumental` too: the mixture less `vocals`, or else less the first stem.
    pub instrumental: bool,
    /// What the template's `{model}` stands for.
    pub model_name: OsString,
    /// Whether inputs that cannot be read are no error, as long as another one could be.
    pub allows_bad_files: bool,
}

impl Default for SeparateOptions {
    fn default() -> Self {
        Self {
            template: "{relative_path}/{stem}".to_owned(),
            file_type: FileType::WavFloat,
            instrumental: false,
            model_name: "model".into(),
            allows_bad_files: false,
        }
    }
}

/// Writes the stems of each input below `out`, at the input's own rate and length. The ranks of
/// `world` share the files, and `on_written` hears of each stem that this one has finished.
///
/// A folder stands for all audio below it. A file that fails brings a warning at once, and an
/// error when the others are done. SIGINT and SIGTERM end the work, and leave no unfinished file.
pub fn separate_files(
    model: &Model,
    inputs: &[PathBuf],
    out: &Path,
    options: &SeparateOptions,
    world: &dyn Collective,
    mut on_written: impl FnMut(&Path),
) -> Result<()> {
    let (stems, outputs) = outputs(model, options);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let start_time = gather(world, &now)?[0];
    let jobs =
        Planner { config: model.config(), options, out, stems: &stems, start_time }.plan(inputs)?;
    // Ranks meet here, so none lists a folder that another has begun to write to.
    let share = share_of(world.rank(), world.world_size(), &costs(&jobs, world)?);
    create_folder(out)?;

    let (signals, mut outcome) = (StopSignals::catch(), Outcome::default());
    for index in share {
        let job = &jobs[index];
        match run(model, job, outputs, &signals, world).inspect_err(|_| tidy(&jobs, index, out)) {
            Ok(()) => job.outputs.iter().for_each(|path| on_written(path)),
            Err(Error::Stopped(signal)) => {
                outcome.signal = Some(signal);
                break;
            }
            Err(error) if jobs.len() == 1 && world.world_size() == 1 => return Err(error),
            Err(error) => {
                tracing::warn!("{error}");
                outcome.failed.push(index);
                outcome.has_own_fault |= !error.is_bad_input();
            }
        }
    }
    world.announce(0, "done separating");
    Outcome::verdict(&gather(world, &outcome)?, &jobs, options)
}

/// The names of the stems that are written, and how they are made.
fn outputs(model: &Model, options: &SeparateOptions) -> (Vec<String>, Outputs) {
    let mut stems = model.config().targets().to_vec();
    let place = |name: &str| stems.iter().position(|stem| stem.eq_ignore_ascii_case(name));
    let subtracted = match place(INSTRUMENTAL) {
        _ if !options.instrumental => None,
        Some(own) if place("vocals").is_none() => {
            tracing::info!("the model gives {} itself, and no vocals to subtract", stems[own]);
            None
        }
        own => Some((place("vocals").unwrap_or(0), own.unwrap_or(stems.len()))),
    };
    if subtracted.is_some_and(|(_, output)| output == stems.len()) {
        stems.push(INSTRUMENTAL.to_owned());
    }
    (stems, Outputs { file_type: options.file_type, subtracted })
}

/// The work that each job is, for which each rank opens a part of the files.
fn costs(jobs: &[Job], world: &dyn Collective) -> Result<Vec<u64>> {
    let ranks = world.world_size();
    if ranks == 1 {
        return Ok(vec![1; jobs.len()]);
    }
    let millis = |job: &Job| {
        world.announce(0, &format!("opening {}", job.input.display()));
        AudioFile::open(&job.input).map_or(0, |file| file.frames_at(1000))
    };
    let own = Vec::from_iter(jobs.iter().skip(world.rank()).step_by(ranks).map(millis));
    let all = gather(world, &(jobs.len(), own))?;
    if all.iter().any(|(count, _)| *count != jobs.len()) {
        let advice = "give folders that all hosts share, and that do not change meanwhile";
        return Err(Error::Input(format!("the devices see different input files; {advice}")));
    }
    Ok((0..jobs.len()).map(|index| all[index % ranks].1[index / ranks]).collect())
}

fn run(
    model: &Model,
    job: &Job,
    outputs: Outputs,
    signals: &StopSignals,
    world: &dyn Collective,
) -> Result<()> {
    let file = AudioFile::open(&job.input)?;
    let (name, total) = (job.input.display(), file.frames_at(1));
    if total == 0 {
        return Err(Error::Input(format!("{name} has no samples; replace or remove it")));
    }
    let (mut told_at, mut is_shown) = (Instant::now(), false);
    let tell = |done: u64| tracing::info!(target: PROGRESS_TARGET, done, total, "{name}, seconds");
    let outcome = song::separate(model, &file, (outputs, &job.outputs), &mut |done| {
        if told_at.elapsed() >= PROGRESS_INTERVAL {
            world.announce(0, &format!("separating {name}, after {done} s"));
            tell(done);
            (told_at, is_shown) = (Instant::now(), true);
        }
        check_signals(signals)
    });
    if is_shown {
        tell(total);
    }
    outcome
}

/// Removes the folder that a job which failed has left empty, unless another job needs it.
fn tidy(jobs: &[Job], index: usize, out: &Path) {
    let Some(folder) = jobs[index].outputs[0].parent().filter(|folder| *folder != out) else {
        return;
    };
    if jobs.iter().filter(|job| job.outputs.iter().any(|it| it.starts_with(folder))).count() == 1 {
        let _ = fs::remove_dir(folder);
    }
}

/// How one rank's share went.
#[derive(Default, Serialize, Deserialize)]
struct Outcome {
    failed: Vec<usize>,
    /// Whether any of them failed for another reason than its own contents.
    has_own_fault: bool,
    signal: Option<StopSignal>,
}

impl Outcome {
    fn verdict(all: &[Self], jobs: &[Job], options: &SeparateOptions) -> Result<()> {
        let mut failed = Vec::from_iter(all.iter().flat_map(|it| it.failed.iter().copied()));
        if let Some(signal) = all.iter().find_map(|it| it.signal) {
            return Err(Error::Stopped(signal));
        } else if failed.is_empty() {
            return Ok(());
        }
        failed.sort_unstable();
        let mut text = format!("{} of {} files could not be separated:", failed.len(), jobs.len());
        text.extend(failed.iter().map(|&it| format!("\n  {}", jobs[it].input.display())));
        let is_bad_input = !all.iter().any(|it| it.has_own_fault);
        if is_bad_input && options.allows_bad_files && failed.len() < jobs.len() {
            tracing::info!("{text}");
            return Ok(());
        }
        Err(if is_bad_input { Error::Input(text) } else { Error::Failed(text) })
    }
}

pub(super) fn check_signals(signals: &StopSignals) -> Result<()> {
    signals.received().map_or(Ok(()), |signal| Err(Error::Stopped(signal)))
}

/// Completes the file at `path`, and says so if it is clipped.
pub(super) fn finish(writer: AudioWriter, path: &Path) -> Result<()> {
    if let Some(peak) = writer.clipped_peak() {
        let (path, excess_db) = (path.display(), 20.0 * peak.log10());
        tracing::warn!("{path} is clipped by up to {excess_db:.2} dB; a float WAV would not be");
    }
    writer.finish().map_err(unwritable)
}

/// A full disk is no fault of the input.
pub(super) fn unwritable(error: impl Display) -> Error {
    Error::Failed(error.to_string())
}

pub(super) fn create_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|error| {
        Error::Input(format!("cannot create {}: {error}; choose another --out", folder.display()))
    })
}

pub(super) fn is_inside(path: &Path, folder: &Path) -> bool {
    matches!((path.canonicalize(), folder.canonicalize()), (Ok(path), Ok(folder)) if path.starts_with(&folder))
}
