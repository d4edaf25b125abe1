//! Scoring a model on validation songs.

use std::collections::BTreeMap;

use consort_data::{Key, Song, ValidationSongs};
use consort_dist::Collective;
use consort_models::Comparison;
use consort_train::{Clip, Metrics};
use ndarray::{Array2, CowArray, Ix2};

use super::{Config, Model};
use crate::{Error, Result};

const CLIP_SECS: usize = 6;
/// -80 dB, which is above the dither and rounding of 16-bit files.
const SILENT_PEAK: f32 = 1e-4;

/// Validation songs, and how to get each target's true stem from them.
pub(super) struct Scorer {
    pub(super) songs: ValidationSongs,
    references: Vec<Reference>,
    folder_labels: Vec<String>,
}

/// The index of a file among those that are read of each song.
enum Reference {
    Stem(usize),
    MixtureLess(usize),
}

impl Reference {
    /// `None` if it is silent, since a ratio to silence says nothing.
    fn of<'a>(&self, song: &'a Song) -> Option<CowArray<'a, f32, Ix2>> {
        let audio: CowArray<f32, Ix2> = match *self {
            Self::Stem(index) => song.stems[index].view().into(),
            Self::MixtureLess(index) => (&song.mixture - &song.stems[index]).into(),
        };
        audio.iter().any(|sample| sample.abs() >= SILENT_PEAK).then_some(audio)
    }
}

impl Scorer {
    /// `None` if the config names no validation folder.
    pub(super) fn open(config: &Config) -> Result<Option<Self>> {
        let (names, folders) = (&config.stems.names, &config.data.valid);
        if folders.is_empty() {
            return Ok(None);
        }
        let is_derived = |stem: &str| config.data.other_fix && stem == "other";
        let file_of =
            |stem: &String| if is_derived(stem) { "vocals".to_owned() } else { stem.clone() };
        let mut files: Vec<String> = config.targets().iter().map(file_of).collect();
        files.sort();
        files.dedup();
        let unscored: Vec<String> =
            names.iter().filter(|name| !files.contains(name)).cloned().collect();
        let songs = ValidationSongs::open_part(folders, &files, &unscored)?;
        let reference = |stem: &String| {
            let index = files.iter().position(|file| *file == file_of(stem)).unwrap_or_default();
            if is_derived(stem) { Reference::MixtureLess(index) } else { Reference::Stem(index) }
        };
        let references = config.targets().iter().map(reference).collect();
        Ok(Some(Self { songs, references, folder_labels: config.folder_labels() }))
    }

    /// A hash of the songs' names and lengths, which stays the same when their folder is moved.
    pub(super) fn fingerprint(&self) -> u64 {
        let add = |key: Key, song| {
            key.stage(self.songs.name(song)).index(self.songs.frames(song) as usize)
        };
        (0..self.songs.len()).fold(Key::new(0, 0, 0), add).value()
    }

    /// What the folder of a song is called, if there are several.
    pub(super) fn folder(&self, song: usize) -> Option<&String> {
        self.folder_labels.get(self.songs.folder(song))
    }

    /// Decodes a rank's share of the songs, so that a fault inside a file cannot end a run at
    /// its first validation, before anything is saved. Nor can a lack of anything to score.
    pub(super) fn read_through(&self, model: &Model, world: &dyn Collective) -> Result<()> {
        let (config, mut has_criterion) = (model.config(), false);
        for song in (world.rank()..self.songs.len()).step_by(world.world_size()) {
            let (audio, name) = (self.read(model, song)?, self.songs.name(song));
            for (reference, stem) in self.references.iter().zip(config.targets()) {
                match reference.of(&audio) {
                    Some(_) => has_criterion |= config.criterion_covers(self.folder(song), stem),
                    None => tracing::warn!("{stem} is silent in {name}, and is not scored there"),
                }
            }
        }
        let verdicts = world.all_gather(&[has_criterion.into()]);
        if !verdicts.map_err(consort_train::Error::from)?.concat().contains(&1) {
            return Err(Error::Input(
                "validation.metric would have no score, since its stems are silent in all of its \
                 songs; choose another, or other --valid folders"
                    .to_owned(),
            ));
        }
        Ok(())
    }

    fn read(&self, model: &Model, song: usize) -> Result<Song> {
        Ok(self.songs.read(song, model.format_at(self.songs.format(song).sample_rate))?)
    }

    /// The middle of the first song, and the stems that the model makes of it.
    pub(super) fn clips(&self, model: &Model) -> Result<Vec<Clip>> {
        let (format, song) = (model.config().audio.format(), self.songs.name(0));
        let Song { mixture, .. } =
            self.songs.read_middle(0, format, CLIP_SECS * format.sample_rate as usize)?;
        let stems = model.separate(mixture.view())?;
        let names = model.config().targets().iter().map(String::as_str);
        let all = std::iter::once(("mixture", mixture.view())).chain(names.zip(stems.outer_iter()));
        Ok(Vec::from_iter(all.map(|(name, audio)| {
            let channels = audio.outer_iter().map(|channel| channel.to_vec()).collect();
            Clip::new(format!("{song}/{name}"), format.sample_rate, channels)
        })))
    }

    /// The scores of one song at its own sample rate, and the stems that got them.
    pub(super) fn score(&self, model: &Model, song: usize) -> Result<(Metrics, Vec<Array2<f32>>)> {
        let (config, sample_rate) = (model.config(), self.songs.format(song).sample_rate);
        let (audio, metrics) = (self.read(model, song)?, config.scored_metrics());
        let estimates = model.separate_at(audio.mixture.view(), sample_rate)?;
        let mut scores = Metrics::new();
        for (index, stem) in config.targets().iter().enumerate() {
            let Some(reference) = self.references[index].of(&audio) else { continue };
            let (estimate, mixture) = (estimates[index].view(), audio.mixture.view());
            let mut comparison = Comparison::new(reference.view(), estimate, mixture, sample_rate);
            comparison.sdr_limit_db = config.metrics.k_sdr;
            for (metric, score) in metrics.iter().zip(comparison.scores(&metrics)?) {
                let of_folder = self.folder(song).map(|label| format!("{label}:{metric}/{stem}"));
                scores.extend(of_folder.map(|name| (name, score)));
                scores.insert(format!("{metric}/{stem}"), score);
            }
        }
        average_stems(&mut scores);
        Ok((scores, estimates))
    }
}

/// Sets each `metric` to the mean of the scores `metric/stem`. For a set of songs, this makes every
/// stem count alike, however many songs it is silent in.
pub(super) fn average_stems(scores: &mut Metrics) {
    let mut families = BTreeMap::<String, Vec<f64>>::new();
    for (name, &score) in scores.iter() {
        if let Some((family, _)) = name.split_once('/') {
            families.entry(family.to_owned()).or_default().push(score);
        }
    }
    let mean = |all: Vec<f64>| all.iter().sum::<f64>() / all.len() as f64;
    scores.extend(families.into_iter().map(|(family, all)| (family, mean(all))));
}
