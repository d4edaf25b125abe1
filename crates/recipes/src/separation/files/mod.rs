//! Separating audio files into stem files, in memory that does not grow with their length.

mod in_memory;
mod pipe;
mod plan;
mod progress;
mod read_ahead;
mod selection;
mod song;
mod template;

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use consort_data::{AudioFile, AudioWriter, FileType, Output, Tags};
use consort_dist::{Collective, StopSignal};
use consort_job::{
    Error, Result,
    progress::{Watch, name_of},
};
use consort_ops::section;
use consort_train::{gather, share_of};
use ndarray::Array2;
use serde::{Deserialize, Serialize};

pub(super) use self::read_ahead::ReadAhead;
pub use self::{
    in_memory::{Song, Stems, separate_song},
    pipe::separate_to_pipe,
};
use self::{
    pipe::{STANDARD_INPUT, Saved, open_standard_input},
    plan::{Job, Planner},
    progress::Progress,
    selection::Stem,
};
use super::{InferenceConfig, Model};
use crate::bulk::digest;

section! {
    /// What [`separate_files`] writes. The config's `inference` section controls how the stems are estimated.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct SeparateOptions {
        /// Each stem's path within the output folder, without its extension.
        pub template: String = "{relative_path}/{stem}".to_owned(),
        /// The stems' container and sample type.
        pub file_type: FileType = FileType::WavFloat,
        /// The stems to write; all of the model's if it is empty. The complement's name may be among them.
        pub stems: Vec<String> = Vec::new(),
        /// Whether to also write `instrumental`, the input minus `vocals`. For a model without vocals, this is the
        /// input minus the first stem, named after what remains.
        pub instrumental: bool = false,
        /// What the template's `{model}` stands for.
        pub model_name: OsString = "model".into(),
        /// Whether unreadable inputs are tolerated, as long as at least one input is readable.
        pub allows_bad_files: bool = false,
    }
}

/// Writes the stems of each input below `out`, at the input's own sample rate and length. The ranks of `world`
/// share the files, and `on_written` is called for each stem that this rank finishes.
///
/// A folder means all audio below it, and `-` standard input. An input whose stems are there already, from the same
/// model and settings, is skipped, and rank 0 calls `on_written` for them. A failed file logs a warning at once, and causes an error after the others
/// are done. SIGINT and SIGTERM stop the work, and leave no unfinished file.
pub fn separate_files(
    model: &Model,
    inputs: &[PathBuf],
    out: &Path,
    options: &SeparateOptions,
    world: &dyn Collective,
    mut on_written: impl FnMut(&Path),
) -> Result<()> {
    let (config, mut watch) = (model.config(), Watch::new(world));
    let stems = selection::select(config, options)?;
    options.file_type.check(config.audio.channels).map_err(Error::Input)?;
    let saved = match inputs.iter().any(|input| input == STANDARD_INPUT) {
        true if inputs.len() > 1 || world.world_size() > 1 => {
            return Err(Error::Input(
                "`-`, standard input, must be the only input, on one device".into(),
            ));
        }
        true => Some(Saved::new(open_standard_input()?, &mut watch)?),
        false => None,
    };
    let inputs = saved.as_ref().map_or(inputs, |saved| std::slice::from_ref(&saved.path));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let (start_time, settings) = (gather(world, &now)?[0], settings_of(model, options)?);
    let planner = Planner { config, options, out, stems: &stems, start_time, settings };
    let (finished, jobs): (Vec<_>, Vec<_>) =
        planner.plan(inputs, &mut watch)?.into_iter().partition(Job::is_finished);
    // `durations_ms` is also a barrier, so every rank has listed its inputs before any rank writes.
    let durations = durations_ms(&jobs, &mut watch)?;
    let share = share_of(world.rank(), world.world_size(), &durations);
    if !finished.is_empty() && world.rank() == 0 {
        let (count, all) = (finished.len(), finished.len() + jobs.len());
        tracing::info!(
            "{count} of {all} files are finished already, and are skipped; --overwrite separates them again"
        );
        finished.iter().flat_map(|job| &job.outputs).for_each(|output| on_written(output.path()));
    }

    let mut progress = Progress::new(
        finished.len() / world.world_size(),
        share.iter().map(|&index| durations[index]),
    );
    let mut outcome = Outcome::default();
    for index in share {
        let (job, name) = (&jobs[index], name_of(&jobs[index].input));
        let mut show =
            |part: f64| progress.show(&mut watch, &name, (part * durations[index] as f64) as u64);
        let result = run(model, job, (&stems, options.file_type), &mut show);
        progress.end_file(durations[index], result.is_err());
        match result {
            Ok(()) => {
                // The paths go to standard output, which may be the terminal that has the bar.
                watch.erase();
                job.outputs.iter().for_each(|output| on_written(output.path()));
            }
            Err(Error::Stopped(signal)) => {
                outcome.failed.push(index);
                outcome.signal = Some(signal);
                break;
            }
            Err(error) if jobs.len() + finished.len() == 1 && world.world_size() == 1 => {
                tidy(jobs.iter(), out);
                return Err(error);
            }
            Err(error) => {
                tracing::warn!("{error}");
                outcome.failed.push(index);
                outcome.has_other_error |= !error.is_bad_input();
            }
        }
    }
    watch.done();
    world.announce(0, "done separating");
    let outcomes = gather(world, &outcome)?;
    // Remove empty folders only now, since another rank may have been about to write into one.
    tidy(outcome.failed.iter().map(|&index| &jobs[index]), out);
    Outcome::verdict(&outcomes, (&jobs, finished.len()), options)
}

/// Everything but the input that decides a stem's bytes.
fn settings_of(model: &Model, options: &SeparateOptions) -> Result<String> {
    let (config, weights) = (model.config(), digest(model.network().parameters())?);
    // The batch size changes only the rounding.
    let inference = InferenceConfig { batch_size: 0, ..config.inference.clone() };
    let settings =
        serde_json::json!([config.model, config.audio, inference, config.trainer.train.precision]);
    let (version, file_type) = (env!("CARGO_PKG_VERSION"), options.file_type);
    Ok(format!("{version} {weights:x} {settings} {file_type:?}"))
}

/// Each job's duration, to balance the ranks and to tell the time left. Each rank opens a share of the files.
fn durations_ms(jobs: &[Job], watch: &mut Watch) -> Result<Vec<u64>> {
    let (world, ranks) = (watch.world, watch.world.world_size());
    let millis = |(index, job): (usize, &Job)| {
        watch.at("measuring the files", index as u64, jobs.len() as u64)?;
        // A single file needs no comparing, so any length will do.
        let secs = if jobs.len() == 1 { Ok(1e3) } else { AudioFile::duration_secs(&job.input) };
        Ok(secs.map_or(0, |secs| (1e3 * secs) as u64))
    };
    let local = jobs.iter().enumerate().skip(world.rank()).step_by(ranks).map(millis);
    let shares = gather(world, &(jobs.len(), local.collect::<Result<Vec<_>>>()?))?;
    if shares.iter().any(|(count, _)| *count != jobs.len()) {
        let advice = "give folders that all hosts share, and that do not change meanwhile";
        return Err(Error::Input(format!("the devices see different input files; {advice}")));
    }
    Ok((0..jobs.len()).map(|index| shares[index % ranks].1[index / ranks]).collect())
}

fn open(input: &Path) -> Result<AudioFile> {
    match AudioFile::open(input)? {
        file if file.frames() > 0 => Ok(file),
        _ => Err(Error::Input(format!("{} has no samples; replace or remove it", input.display()))),
    }
}

fn run(
    model: &Model,
    job: &Job,
    (stems, file_type): (&[Stem], FileType),
    progress: &mut dyn FnMut(f64) -> Result<()>,
) -> Result<()> {
    let file = open(&job.input)?;
    let tags = Tags::read(&job.input)
        .inspect_err(|error| tracing::warn!("{error}, so its stems have none"));
    let (tags, format) = (tags.unwrap_or_default(), model.format_at(file.format().sample_rate));
    let title = tags
        .title()
        .map_or_else(|| job.input.file_stem().unwrap_or_default().to_string_lossy(), Into::into);
    let create = |(output, stem): (&Output, &Stem)| {
        let tags = if tags.is_empty() {
            Tags::default()
        } else {
            tags.with_title(format!("{title} ({})", stem.name))
        };
        output.tagged_audio(file_type, format, Some(file.frames()), tags)
    };
    let mut writers = job.outputs.iter().zip(stems).map(create).collect::<Result<Vec<_>, _>>()?;
    let mut write = |parts: Vec<Array2<f32>>| {
        Ok(writers
            .iter_mut()
            .zip(parts)
            .try_for_each(|(writer, part)| writer.write(part.view()))?)
    };
    song::separate(model, (&file, stems), &mut write, progress)?;
    Ok(AudioWriter::finish_all(writers)?)
}

/// Removes the folders that failed jobs have left empty.
fn tidy<'a>(failed: impl Iterator<Item = &'a Job>, out: &Path) {
    let folders = failed.flat_map(|job| &job.outputs).filter_map(|output| output.path().parent());
    folders.filter(|folder| *folder != out).for_each(|folder| drop(fs::remove_dir(folder)));
}

/// The result of one rank's share of the files.
#[derive(Default, Serialize, Deserialize)]
struct Outcome {
    failed: Vec<usize>,
    /// Whether any file failed for a reason other than bad input.
    has_other_error: bool,
    signal: Option<StopSignal>,
}

impl Outcome {
    fn verdict(
        ranks: &[Self],
        (jobs, finished): (&[Job], usize),
        options: &SeparateOptions,
    ) -> Result<()> {
        let mut failed = Vec::from_iter(ranks.iter().flat_map(|it| it.failed.iter().copied()));
        if let Some(signal) = ranks.iter().find_map(|it| it.signal) {
            return Err(Error::Stopped(signal));
        } else if failed.is_empty() {
            return Ok(());
        }
        failed.sort_unstable();
        let files = jobs.len() + finished;
        let mut text = format!("{} of {files} files could not be separated:", failed.len());
        text.extend(failed.iter().map(|&job| format!("\n  {}", jobs[job].input.display())));
        let is_bad_input = !ranks.iter().any(|it| it.has_other_error);
        if is_bad_input && options.allows_bad_files && failed.len() < files {
            tracing::info!("{text}");
            return Ok(());
        }
        Err(if is_bad_input { Error::Input(text) } else { Error::Failed(text) })
    }
}
