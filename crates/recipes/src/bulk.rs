//! Making many output files with one load of a model: listing the inputs, skipping finished files, and sharing the rest.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use candle_core::DType;
use consort_data::{FileType, Output, Outputs, find_recordings};
use consort_dist::Collective;
use consort_job::{Error, Result, progress::Watch};
use consort_ops::Parameters;
use consort_train::gather;
use xxhash_rust::xxh3::Xxh3;

/// A recording to work on.
pub(crate) struct Source {
    pub(crate) path: PathBuf,
    /// A relative path, after which its outputs are named.
    pub(crate) name: PathBuf,
}

impl Source {
    pub(crate) fn cost(&self) -> u64 {
        self.path.metadata().map_or(0, |metadata| metadata.len())
    }
}

/// The recording `input`, or those below it, each named by its path within `input`. If `out` is within that folder,
/// the outputs of earlier calls are left out.
pub(crate) fn list(input: &Path, out: &Path) -> Result<Vec<Source>> {
    let metadata = input
        .metadata()
        .map_err(|error| Error::Input(format!("cannot open {}: {error}", input.display())))?;
    let (base, mut files) = match metadata.is_dir() {
        true => (input, find_recordings(input)?),
        false => (input.parent().unwrap_or(input), vec![input.into()]),
    };
    if metadata.is_dir() && is_inside(out, input) {
        let (found, earlier, is_same) = (files.len(), Outputs::default(), is_inside(input, out));
        files.retain(|file| if is_same { !earlier.has_made(file) } else { !is_inside(file, out) });
        if files.len() < found {
            let (count, out) = (found - files.len(), out.display());
            tracing::info!("{count} files in {out} are taken for earlier outputs, and left out");
        }
    }
    if files.is_empty() {
        return Err(Error::Input(format!("{} holds no audio files", input.display())));
    }
    let source =
        |path: PathBuf| Source { name: path.strip_prefix(base).unwrap_or(&path).into(), path };
    Ok(files.into_iter().map(source).collect())
}

/// The recordings of all `inputs`. `name_of` names a recording's output from its path within its input.
pub(crate) fn sources(
    inputs: &[PathBuf],
    out: &Path,
    name_of: impl Fn(&Path) -> PathBuf,
) -> Result<Vec<Source>> {
    let mut by_name = BTreeMap::<String, Source>::new();
    for input in inputs {
        if input.is_dir() && is_inside(out, input) && is_inside(input, out) {
            return Err(Error::Input(format!(
                "{} is also the output folder; choose another --out",
                input.display()
            )));
        }
        for Source { path, name } in list(input, out)? {
            let name = name_of(&name);
            // The usual file systems of macOS and Windows ignore case.
            let other = by_name
                .insert(name.to_string_lossy().to_lowercase(), Source { path: path.clone(), name });
            if let Some(other) = other.filter(|other| other.path != path) {
                let [first, second, name] =
                    [&other.path, &path, &other.name].map(|path| path.display());
                return Err(Error::Input(format!(
                    "{first} and {second} would both be written as {name}; rename one, or give them in separate commands"
                )));
            }
        }
    }
    Ok(by_name.into_values().collect())
}

pub(crate) fn is_inside(path: &Path, folder: &Path) -> bool {
    matches!((path.canonicalize(), folder.canonicalize()), (Ok(path), Ok(folder)) if path.starts_with(&folder))
}

/// The type of the audio file `out`: `asked`, or else the usual one for its extension.
pub(crate) fn file_type_of(out: &Path, asked: Option<FileType>) -> Result<FileType> {
    let candidates = asked
        .map_or(vec![FileType::WavFloat, FileType::Flac24, FileType::Mp3], |asked| vec![asked]);
    let extension = out.extension().unwrap_or_default();
    let found =
        candidates.iter().find(|candidate| extension.eq_ignore_ascii_case(candidate.extension()));
    let endings =
        Vec::from_iter(candidates.iter().map(|candidate| candidate.extension())).join(" or .");
    let found = *found.ok_or_else(|| {
        Error::Input(format!(
            "{} would be an audio file; end its name in .{endings}",
            out.display()
        ))
    })?;
    found.check(1).map(|()| found).map_err(Error::Input)
}

/// A hash of the weights' values, by which a finished file is recognised.
pub(crate) fn digest(parameters: &Parameters) -> Result<u64> {
    let mut hash = Xxh3::new();
    for parameter in parameters.iter() {
        let values = parameter.var.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        hash.update(bytemuck::cast_slice(&values));
    }
    Ok(hash.digest())
}

/// One file to make.
pub(crate) struct Job {
    pub(crate) output: Output,
    /// How long it takes, in any unit.
    pub(crate) cost: u64,
}

/// The jobs that failed on bad input, on any rank.
#[must_use]
pub(crate) struct Outcome {
    pub(crate) failed: Vec<usize>,
    message: String,
}

impl Outcome {
    pub(crate) fn verdict(self) -> Result<()> {
        if self.failed.is_empty() { Ok(()) } else { Err(Error::Input(self.message)) }
    }
}

/// Calls `work` for this rank's share of the unfinished `jobs`, with the job's index and a call that reports its progress from 0 to 1.
/// `on_written` gets each file that this rank finishes, and on rank 0 also those that were finished already.
pub(crate) fn run(
    (doing, things): (&str, &str),
    jobs: &[Job],
    world: &dyn Collective,
    mut work: impl FnMut(usize, &mut dyn FnMut(f64) -> Result<()>) -> Result<()>,
    mut on_written: impl FnMut(&Path),
) -> Result<Outcome> {
    let (finished, open): (Vec<_>, Vec<_>) =
        (0..jobs.len()).partition(|&index| jobs[index].output.is_up_to_date());
    if !finished.is_empty() && world.rank() == 0 {
        let (count, all) = (finished.len(), jobs.len());
        tracing::info!(
            "{count} of {all} {things} are finished already, and are skipped; --overwrite makes them again"
        );
        finished.iter().for_each(|&index| on_written(jobs[index].output.path()));
    }
    let (costs, mut only_error) =
        (Vec::from_iter(open.iter().map(|&index| jobs[index].cost)), None);
    let skipped = Watch::new(world).share((doing, &costs), |place, progress| {
        let path = jobs[open[place]].output.path();
        match work(open[place], progress) {
            Ok(()) => on_written(path),
            Err(error) if !error.is_bad_input() => return Err(error),
            Err(error) if jobs.len() == 1 => only_error = Some(error),
            Err(error) => return Err(Error::Input(format!("{}: {error}", path.display()))),
        }
        Ok(())
    })?;
    only_error.map_or(Ok(()), Err)?;
    world.announce(0, &format!("done {doing}"));
    let mut failed =
        Vec::from_iter(gather(world, &skipped)?.concat().iter().map(|&place| open[place]));
    failed.sort_unstable();
    let mut message =
        format!("{} of {} {things} failed, so these files are missing:", failed.len(), jobs.len());
    message
        .extend(failed.iter().map(|&index| format!("\n  {}", jobs[index].output.path().display())));
    Ok(Outcome { failed, message })
}
