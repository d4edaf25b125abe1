//! The validation songs: each one's input, and the true stem of each target.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use consort_data::{AudioFormat, Key, Layout, ValidationOptions, ValidationSongs};
use consort_dist::Collective;
use consort_job::{Error, Result};
use ndarray::{Array2, s};

use super::{Config, DegradeConfig, augmenter::DrawLog, degrader::Degrader, storage::Storage};

/// A clean clip is degraded in memory, so only its start is scored.
const MAX_CLIP_SECS: u64 = 30;

/// An input and its target.
type Pair = Arc<[Array2<f32>; 2]>;

pub(super) struct References {
    pub(super) songs: ValidationSongs,
    targets: Vec<Target>,
    /// The model's format.
    format: AudioFormat,
    degrader: Option<Degrader>,
    /// The last clip that was degraded, with its index.
    degraded: Mutex<Option<(usize, Pair)>>,
    /// A hash of the settings that decide what the songs' inputs and stems are.
    settings: Option<u64>,
}

/// A target's true stem: one of the song's stems, by index, or the mixture minus that stem.
enum Target {
    Stem(usize),
    MixtureLess(usize),
}

impl References {
    /// `None` if the config names no validation folder, and holds no songs out.
    pub(super) fn open(config: &Config, world: &dyn Collective) -> Result<Option<Self>> {
        let (data, mut options) = (&config.data, ValidationOptions::default());
        let folders = if config.held_out() > 0.0 { &data.train } else { &data.valid };
        if folders.is_empty() {
            return Ok(None);
        }
        let is_derived = |stem: &str| data.other_fix && stem == "other";
        let read_for =
            |stem: &String| if is_derived(stem) { "vocals".to_owned() } else { stem.clone() };
        let mut stems: Vec<String> = config.targets().iter().map(read_for).collect();
        stems.sort();
        stems.dedup();
        options.unscored =
            config.stems.names.iter().filter(|name| !stems.contains(name)).cloned().collect();
        (options.map, options.held_out) = (config.stem_map()?, config.held_out());
        options.layout = if config.degrade.is_used() { Layout::Clips } else { data.layout };
        let songs = ValidationSongs::open_with(folders, &stems, &options)?;
        let target = |stem: &String| {
            let index = stems.iter().position(|read| *read == read_for(stem)).unwrap_or_default();
            if is_derived(stem) { Target::MixtureLess(index) } else { Target::Stem(index) }
        };
        let has_clips = (0..songs.len()).any(|song| songs.is_clip(song));
        if has_clips && (!config.degrade.is_used() || config.targets().len() > 1) {
            return Err(Error::Config(
                "clean clips need --noise, --rooms or --codec, and a model of one stem".into(),
            ));
        }
        let open = |storage: &Storage| Degrader::open(config, storage);
        let degrader = has_clips.then(|| Storage::with(&config.cache, world, open)).transpose()?;
        // The folders of noise and rooms are left out, so that moving them changes nothing.
        let DegradeConfig {
            snr_min_db,
            snr_max_db,
            room_probability,
            keep_room,
            noise,
            rooms,
            codec,
            bitrate_min_kbps,
            bitrate_max_kbps,
        } = &config.degrade;
        let degrade =
            (snr_min_db, snr_max_db, room_probability, keep_room, noise.len(), rooms.len());
        let mut settings =
            serde_json::json!([config.stems.map, config.stems.rest, degrade]).to_string();
        settings.extend(codec.map(|codec| {
            serde_json::json!([codec, bitrate_min_kbps, bitrate_max_kbps]).to_string()
        }));
        let settings = (has_clips || options.map.is_used())
            .then(|| Key::new(0, 0, 0).stage(&settings).value());
        let (targets, format) =
            (config.targets().iter().map(target).collect(), config.audio.format());
        Ok(Some(Self { songs, targets, format, degrader, degraded: Mutex::default(), settings }))
    }

    /// A hash of the songs' names and lengths, which stays the same when their folder is moved.
    pub(super) fn fingerprint(&self) -> u64 {
        let add = |key: Key, song| {
            key.stage(self.songs.name(song)).index(self.songs.frames(song) as usize)
        };
        (0..self.songs.len()).fold(Key::new(self.settings.unwrap_or(0), 0, 0), add).value()
    }

    /// The format that a song is scored in: the model's channels at the song's sample rate. A clip has the model's.
    pub(super) fn format(&self, song: usize) -> AudioFormat {
        match self.songs.is_clip(song) {
            true => self.format,
            false => {
                AudioFormat { sample_rate: self.songs.format(song).sample_rate, ..self.format }
            }
        }
    }

    /// The song's length in the [format](Self::format) that it is scored in.
    pub(super) fn frames(&self, song: usize) -> usize {
        self.frames_at(song, self.format(song).sample_rate)
    }

    pub(super) fn frames_at(&self, song: usize, sample_rate: u32) -> usize {
        let limit = if self.songs.is_clip(song) {
            MAX_CLIP_SECS * u64::from(sample_rate)
        } else {
            u64::MAX
        };
        self.songs.frames_at(song, sample_rate).min(limit) as usize
    }

    /// Reads a span of a target's true stem, or of the input for `None`. `format` is the song's or the model's.
    pub(super) fn read(
        &self,
        (song, target): (usize, Option<usize>),
        format: AudioFormat,
        span: Range<usize>,
    ) -> Result<Array2<f32>> {
        if let Some(degrader) = self.degrader.as_ref().filter(|_| self.songs.is_clip(song)) {
            let pair = self.degraded(song, degrader)?;
            return Ok(pair[usize::from(target.is_some())].slice(s![.., span]).to_owned());
        }
        let read = |stem| self.songs.read_span(song, stem, format, span.clone());
        Ok(match target.map(|target| &self.targets[target]) {
            None => read(None)?,
            Some(&Target::Stem(index)) => read(Some(index))?,
            Some(&Target::MixtureLess(index)) => read(None)? - read(Some(index))?,
        })
    }

    /// A clip's input and target. They follow from its name alone, so every validation of every run has the same.
    fn degraded(&self, song: usize, degrader: &Degrader) -> Result<Pair> {
        let mut last = self.degraded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, pair)) = last.as_ref().filter(|(index, _)| *index == song) {
            return Ok(pair.clone());
        }
        let mut target = self.songs.read_span(song, Some(0), self.format, 0..self.frames(song))?;
        let key = Key::new(0, 0, 0).stage(self.songs.name(song));
        let input = degrader.apply(key, &mut target, &mut DrawLog::default())?;
        Ok(last.insert((song, Arc::new([input, target]))).1.clone())
    }
}
