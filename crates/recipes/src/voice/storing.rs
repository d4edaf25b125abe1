//! Encoding recordings into a feature store.

use std::{
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use consort_data::{FeatureSource, IndexedFile};
use consort_dist::Collective;
use xxhash_rust::xxh3::xxh3_64;

use super::{Config, Encoder, StoreSummary, encoder::FORMAT, filling, silence};
use crate::{
    Error, Result,
    inputs::{name_of, recordings, warn_of},
    watch::Watch,
};

/// How [`store`] treats recordings.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StoreOptions {
    /// Whether each loses its silent ends, as a target's do.
    pub trims: bool,
}

/// Adds the features of `inputs` (recordings, folders and lists) to the store `out`, on all ranks.
///
/// What the store has is not encoded again unless its file has changed, so the same call goes on
/// after an interruption.
pub fn store(
    config: &Config,
    inputs: &[PathBuf],
    out: &Path,
    options: &StoreOptions,
    world: &dyn Collective,
) -> Result<StoreSummary> {
    config.check()?;
    world.announce(0, "opening the recordings");
    let files = recordings(inputs)?;
    world.announce(0, "loading the encoder");
    let encoder = Encoder::open(&config.encoder, &config.runtime.device(world)?)?;
    let level = if options.trims { config.conversion.trim_level } else { 0.0 };
    add(&encoder, &files, out, level, &mut Watch::new(world))
}

pub(super) fn add(
    encoder: &Encoder,
    files: &[IndexedFile],
    out: &Path,
    trim_level: f64,
    watch: &mut Watch,
) -> Result<StoreSummary> {
    let mut kind = encoder.kind()?;
    kind.made_by.insert("conversion.trim_level".into(), trim_level.to_string());
    let store = filling::open(out, &kind, watch.world)?;
    let len = |file: &IndexedFile| file.frames_at(FORMAT.sample_rate);
    let short = files.iter().filter(|it| len(it) < encoder.network().reach() as u64);
    warn_of(
        &Vec::from_iter(short.map(|it| name_of(it.path()))),
        "recordings are too short for a frame",
    );

    let mut jobs =
        files.iter().map(|file| Ok((file, stamp_of(file.path())?))).collect::<Result<Vec<_>>>()?;
    jobs.retain(|(file, stamp)| !store.has(file.path(), *stamp));
    let costs = Vec::from_iter(jobs.iter().map(|job| len(job.0)));
    filling::fill(&store, ("encoding recordings", &costs), watch, |job, writer, alive| {
        let (file, stamp) = jobs[job];
        let speech = silence::speech_of(file, trim_level)?;
        encoder.encode_file(file, speech.clone(), |frames| {
            writer.append(frames)?;
            alive()
        })?;
        let mut source = FeatureSource::new(file.path(), stamp, len(file));
        source.start = speech.start;
        Ok(writer.finish(source)?)
    })
}

/// Of its size, and the time of its last change.
fn stamp_of(path: &Path) -> Result<u64> {
    let metadata = path
        .metadata()
        .map_err(|it| Error::Input(format!("cannot open {}: {it}", path.display())))?;
    let changed = metadata
        .modified()
        .ok()
        .and_then(|it| it.duration_since(UNIX_EPOCH).ok())
        .unwrap_or_default();
    Ok(xxh3_64([metadata.len(), changed.as_nanos() as u64].map(u64::to_le_bytes).as_flattened()))
}
