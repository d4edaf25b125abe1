//! Updating a feature store, with the work shared among all ranks.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use consort_data::{FeatureKind, FeatureStore, FeatureWriter, IndexedFile, StoredRecording};
use consort_dist::{Collective, Solo};
use consort_job::{
    Error, Result,
    progress::{Watch, showing_progress, usual_index, warn_of},
};
use consort_train::gather;
use serde::Serialize;

/// A summary of a feature store after an update. It displays as one line.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StoreSummary {
    /// The store's folder.
    pub path: PathBuf,
    /// The number of recordings that have frames in the store.
    pub recordings: usize,
    /// The number of recordings that this job added or encoded again.
    pub added: usize,
    /// The total number of frames.
    pub frames: u64,
    /// The duration of the audio that the frames cover.
    pub seconds: f64,
}

/// Opens the store in `folder`. Rank 0 creates it first if it does not exist.
pub(super) fn open(
    folder: &Path,
    kind: &FeatureKind,
    world: &dyn Collective,
) -> Result<FeatureStore> {
    let created = (world.rank() == 0).then(|| FeatureStore::create(folder, kind)).transpose()?;
    gather(world, &())?;
    Ok(created.map_or_else(|| FeatureStore::create(folder, kind), Ok)?)
}

/// Removes the recordings that are damaged or match `is_gone`, with a warning, and reopens the store.
pub(super) fn without(
    store: FeatureStore,
    is_gone: impl Fn(&StoredRecording) -> bool,
    world: &dyn Collective,
) -> Result<FeatureStore> {
    // This barrier and the one below keep other ranks from opening the store while rank 0 changes it.
    gather(world, &())?;
    if world.rank() == 0 {
        let live = store.recordings().iter().filter(|it| !it.is_removed());
        let (gone, kept): (Vec<_>, Vec<_>) = live.partition(|it| is_gone(it));
        let damaged = damaged(&store, kept, &mut Watch::new(world))?;
        let names = |list: &[&StoredRecording]| {
            Vec::from_iter(list.iter().map(|it| it.source.path.display().to_string()))
        };
        warn_of(&names(&gone), &format!("recordings dropped from {}", store.folder().display()));
        warn_of(&names(&damaged), "recordings have damaged features, which will be recomputed");
        store.remove(gone.into_iter().chain(damaged))?;
    }
    gather(world, &())?;
    Ok(FeatureStore::open(store.folder())?)
}

/// Fails if any recording's stored features differ from what was written.
pub(super) fn check_rows(store: &FeatureStore) -> Result<()> {
    let recordings = Vec::from_iter(store.recordings());
    match damaged(store, recordings, &mut Watch::new(&Solo))?[..] {
        [] => Ok(()),
        [first, ref others @ ..] => Err(Error::Input(format!(
            "{} is damaged: the features of {} and of {} other recordings differ from what was \
             written; run the command that built it again",
            store.folder().display(),
            first.source.path.display(),
            others.len()
        ))),
    }
}

fn damaged<'a>(
    store: &FeatureStore,
    recordings: Vec<&'a StoredRecording>,
    watch: &mut Watch,
) -> Result<Vec<&'a StoredRecording>> {
    let (mut damaged, total) = (Vec::new(), recordings.len() as u64);
    for (recording, done) in recordings.into_iter().zip(0..) {
        watch.at("checking stored recordings", done, total)?;
        damaged.extend((!store.is_intact(recording)).then_some(recording));
    }
    watch.done();
    Ok(damaged)
}

/// Hashes each whole file, as for [`FeatureSource::contents`](consort_data::FeatureSource::contents).
pub(super) fn content_hashes(files: &[IndexedFile]) -> Result<Vec<u64>> {
    let files = Vec::from_iter(files);
    showing_progress(usual_index(), &Solo, |index| Ok(index.content_hashes(&files, u64::MAX)?))
}

/// Runs [`Watch::share`] with a writer per rank. Bad input in one job is reported after the others finish.
pub(super) fn fill(
    store: &FeatureStore,
    jobs: (&str, &[u64]),
    watch: &mut Watch,
    mut work: impl FnMut(usize, &mut FeatureWriter, &mut dyn FnMut() -> Result<()>) -> Result<()>,
) -> Result<StoreSummary> {
    let (world, mut opened) = (watch.world, None);
    let failures = watch.share(jobs, |job, progress| {
        let writer = opened.take().map_or_else(|| store.writer(world.rank()), Ok)?;
        let writer = opened.insert(writer);
        let outcome = work(job, writer, &mut || progress(0.0));
        if outcome.as_ref().is_err_and(Error::is_bad_input) {
            writer.abandon()?;
        }
        outcome
    });
    let committed = opened.map_or(Ok(()), |mut writer| writer.commit());
    let failures = failures?.len();
    committed?;
    let (failures, path) = (gather(world, &failures)?.iter().sum::<usize>(), store.folder());
    if world.rank() == 0 {
        FeatureStore::open(path)?.compact()?;
    }
    gather(world, &())?;
    if failures > 0 {
        let path = path.display();
        return Err(Error::Input(format!(
            "{failures} of the recordings cannot be used, and {path} has the others; fix or remove the bad files"
        )));
    }
    let filled = FeatureStore::open(path)?;
    let with_frames = || filled.recordings().iter().filter(|it| !it.frames.is_empty());
    let (frames, FeatureKind { hop, sample_rate, .. }) = (filled.frames(), filled.kind());
    let added = with_frames().filter(|it| !store.has(&it.source.path, it.source.stamp)).count();
    let seconds = frames as f64 * *hop as f64 / f64::from(*sample_rate);
    Ok(StoreSummary {
        path: path.into(),
        recordings: with_frames().count(),
        added,
        frames,
        seconds,
    })
}

impl fmt::Display for StoreSummary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { path, recordings, added, frames, .. }, minutes) = (self, self.seconds / 60.0);
        write!(
            formatter,
            "{}: {recordings} recordings ({added} new), {frames} frames, {minutes:.1} min",
            path.display()
        )
    }
}
