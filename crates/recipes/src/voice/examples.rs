//! The vocoder's training examples: audio segments, with their features if they come from a feature store.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use candle_core::{Device, Tensor};
use consort_data::{FeatureStore, IndexedFile, Key};
use consort_job::{
    Error, Example, Examples, Result,
    progress::{name_of, warn_of},
};
use consort_ops::gpu;
use consort_train::Clip;

use super::{Config, InputKind, encoder::ENCODER, filling};
use crate::inputs::{open_files, training_recordings};

/// Longer recordings are split into pieces, so that each is sampled in proportion to its length.
const PIECE_SECS: usize = 20;

/// The training set or the validation set of a vocoder.
pub struct Segments {
    stores: Vec<FeatureStore>,
    recordings: Vec<Recording>,
    /// Each piece is a recording's index and a range of its frames.
    pieces: Vec<(usize, Range<usize>)>,
    rate: u32,
    hop: usize,
    segment_frames: usize,
}

struct Recording {
    file: IndexedFile,
    first_sample: u64,
    frames: usize,
    /// The index of the recording's feature store, and of its first frame in that store.
    stored: Option<(usize, u64)>,
    stamp: u64,
}

/// An audio segment and its features, which are empty if the vocoder takes spectrograms.
#[derive(Clone)]
pub struct Segment {
    audio: Vec<f32>,
    features: Vec<f32>,
}

/// Audio `[segments, samples]`, and optional features `[segments, frames, features]`.
pub struct Batch {
    pub(super) audio: Tensor,
    pub(super) features: Option<Tensor>,
}

impl Segments {
    /// Opens `sources`, fills in the unset keys of `config.input`, and rejects sources that contradict the config.
    pub(super) fn open(config: &mut Config, sources: &[PathBuf]) -> Result<Self> {
        let (rate, hop) = (config.audio.sample_rate, config.audio.hop_length);
        let (mut stores, mut found) = (Vec::new(), Vec::new());
        for source in sources {
            let store =
                FeatureStore::is_at(source).then(|| FeatureStore::open(source)).transpose()?;
            resolve_input(config, source, store.as_ref())?;
            let Some(store) = store else {
                for file in training_recordings(std::slice::from_ref(source))? {
                    let frames = file.frames_at(rate) as usize / hop;
                    found.push(Recording { file, first_sample: 0, frames, stored: None, stamp: 0 });
                }
                continue;
            };
            let set = Vec::from_iter(store.recordings().iter().filter(|it| !it.frames.is_empty()));
            let files =
                open_files(source, &Vec::from_iter(set.iter().map(|it| it.source.path.clone())))?;
            filling::check_rows(&store)?;
            let stored_rate = store.kind().sample_rate;
            let hashes = filling::content_hashes(&files)?;
            for ((known, file), hash) in set.into_iter().zip(files).zip(hashes) {
                let is_edited = known.source.contents.is_some_and(|contents| contents != hash);
                if is_edited || file.frames_at(stored_rate) != known.source.samples {
                    let (file, source) = (file.path().display(), source.display());
                    return Err(Error::Input(format!(
                        "{file} has changed since {source} was built; rebuild the store"
                    )));
                }
                let (frames, stored) =
                    (known.frames.clone().count(), Some((stores.len(), known.frames.start)));
                let first_sample = known.source.start * u64::from(rate) / u64::from(stored_rate);
                let stamp = known.source.stamp;
                found.push(Recording { file, first_sample, frames, stored, stamp });
            }
            stores.push(store);
        }
        let short = found.extract_if(.., |it| it.frames == 0).map(|it| name_of(it.file.path()));
        warn_of(&Vec::from_iter(short), "recordings are too short for a frame, and are left out");
        if let Some(source) = sources.first().filter(|_| found.is_empty()) {
            return Err(Error::Input(format!("{} has no frames", source.display())));
        }
        let pieces = found.iter().enumerate().flat_map(|(index, &Recording { frames, .. })| {
            let count = frames.div_ceil((PIECE_SECS * rate as usize).div_ceil(hop));
            (0..count)
                .map(move |piece| (index, piece * frames / count..(piece + 1) * frames / count))
        });
        let (pieces, segment_frames) = (pieces.collect(), config.audio.segment_size / hop);
        Ok(Self { stores, recordings: found, pieces, rate, hop, segment_frames })
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &IndexedFile> {
        self.recordings.iter().map(|recording| &recording.file)
    }

    pub(super) fn frames_of(&self, piece: usize) -> usize {
        self.pieces[piece].1.len()
    }

    pub(super) fn name(&self, piece: usize) -> String {
        let (recording, frames) = &self.pieces[piece];
        let name = name_of(self.recordings[*recording].file.path());
        if frames.start == 0 {
            name
        } else {
            format!("{name} from {:.0} s", self.secs(frames.start))
        }
    }

    /// Reads a whole piece, padded to at least one segment.
    pub(super) fn whole(&self, piece: usize) -> Result<Example<Segment>> {
        let (recording, frames) = &self.pieces[piece];
        self.read(&self.recordings[*recording], frames.start, frames.len().max(self.segment_frames))
    }

    /// Reads `frames` frames from `start`, zero-padded past the recording's end.
    fn read(&self, recording: &Recording, start: usize, frames: usize) -> Result<Example<Segment>> {
        let len = frames.min(recording.frames - start);
        let first = recording.first_sample + (start * self.hop) as u64;
        let (mut audio, mut features) =
            (recording.file.read_mono(self.rate, first, len * self.hop)?, Vec::new());
        audio.resize(frames * self.hop, 0.0);
        if let Some((store, first)) = recording.stored {
            let (store, first) = (&self.stores[store], first + start as u64);
            store.runs(first..first + len as u64).for_each(|run| features.extend(run.1));
            features.resize(frames * store.kind().features, 0.0);
        }
        let secs = first as f64 / f64::from(self.rate);
        let origin = format!("{} at {secs:.2} s", recording.file.path().display());
        let (value, audio_secs) = (Segment { audio, features }, Some(self.secs(frames)));
        Ok(Example { value, origin, audio_secs })
    }

    fn secs(&self, frames: usize) -> f64 {
        (frames * self.hop) as f64 / f64::from(self.rate)
    }
}

impl Examples for Segments {
    type Value = Segment;
    type Batch = Batch;

    /// Four micro-batches let up to four devices share a step. More would slow a single GPU down too much.
    fn default_micro(&self, global: usize) -> usize {
        (global / 4).max(1)
    }

    fn items(&self) -> usize {
        self.pieces.len()
    }

    fn example(&self, key: Key) -> Result<Example<Segment>> {
        let (recording, frames) = &self.pieces[key.item().unwrap_or_default()];
        let starts = frames.len().saturating_sub(self.segment_frames) as u64 + 1;
        let start = frames.start + key.stage("start").below(starts) as usize;
        self.read(&self.recordings[*recording], start, self.segment_frames)
    }

    fn collate(&self, segments: Vec<Segment>, _: &[Key], device: &Device) -> Result<Batch> {
        let stacked = |part: fn(&Segment) -> &[f32]| {
            let flat =
                Tensor::new(Vec::from_iter(segments.iter().map(part)).concat(), &Device::Cpu)?;
            let frames = segments[0].audio.len() / self.hop;
            gpu::upload(&flat.reshape((segments.len(), frames, ()))?, device)
        };
        let features =
            (!segments[0].features.is_empty()).then(|| stacked(|it| &it.features)).transpose()?;
        Ok(Batch { audio: stacked(|it| &it.audio)?.flatten_from(1)?, features })
    }

    fn sounds(&self, segment: &Segment) -> Result<Vec<Clip>> {
        Ok(vec![Clip::new("segment", self.rate, vec![segment.audio.clone()])])
    }

    fn identity(&self) -> (String, u64) {
        let with = |key: Key, it: &Recording| {
            key.stage(&name_of(it.file.path())).index(it.frames).index(it.stamp as usize)
        };
        let minutes = self.secs(self.recordings.iter().map(|it| it.frames).sum()) / 60.0;
        let hash = self.recordings.iter().fold(Key::new(0, 0, 0), with).value();
        (format!("{} recordings ({minutes:.1} min)", self.recordings.len()), hash)
    }
}

fn resolve_input(config: &mut Config, source: &Path, store: Option<&FeatureStore>) -> Result<()> {
    let (Config { audio, input, encoder, .. }, kind) = (config, store.map(FeatureStore::kind));
    let differs = |key: &str, set: &dyn std::fmt::Debug, found: &dyn std::fmt::Debug| {
        let (set, found) = (format!("{set:?}").to_lowercase(), format!("{found:?}").to_lowercase());
        let advice = "change the key, or use only recordings, or only stores from one encoder";
        let problem = format!("{key} is {set}, but {} has {found}; {advice}", source.display());
        if set == found { Ok(()) } else { Err(Error::Input(problem)) }
    };
    let (detected, features) =
        kind.map_or((InputKind::Mel, audio.n_mels), |it| (InputKind::Features, it.features));
    differs("input.kind", input.kind.get_or_insert(detected), &detected)?;
    differs("input.features", input.features.get_or_insert(features), &features)?;
    let Some(kind) = kind else { return Ok(()) };
    if !audio.has_frame_rate_of(kind.hop, kind.sample_rate) {
        let per_sec = f64::from(kind.sample_rate) / kind.hop as f64;
        return Err(Error::Input(format!(
            "{} has {per_sec} frames a second, so audio.sample_rate = {} must be {per_sec} times audio.hop_length = {}",
            source.display(),
            audio.sample_rate,
            audio.hop_length
        )));
    }
    if let Some(identity) = kind.made_by.get(ENCODER) {
        differs("input.made_by", input.made_by.get_or_insert_with(|| identity.clone()), identity)?;
        *encoder = toml::from_str(&kind.note).unwrap_or_else(|_| encoder.clone());
    }
    Ok(())
}
