//! Scoring a model on validation songs.

use consort_data::{Key, Song, ValidationSongs};
use consort_dist::{Collective, Solo};
use consort_train::{Clip, Metrics, ValidationRecord};
use ndarray::{Array2, Zip, s};

use super::{Config, Model};
use crate::{Error, Result};

pub(super) const SDR: &str = "sdr";
const CLIP_SECS: usize = 6;

/// Scores `model` on the songs of `data.valid`. `on_song` hears each song's name and scores.
pub fn validate(
    model: &Model,
    step: u64,
    mut on_song: impl FnMut(&str, &Metrics),
) -> Result<ValidationRecord> {
    let Some(scorer) = Scorer::open(model.config())? else {
        return Err(Error::Config("there are no songs to score; give --valid DIR".to_owned()));
    };
    let costs: Vec<u64> = (0..scorer.songs.len()).map(|song| scorer.songs.frames(song)).collect();
    Ok(consort_train::validate(step, &costs, &Solo, |song| {
        let scores = scorer.score(model, song)?;
        on_song(scorer.songs.name(song), &scores);
        Ok(scores)
    })?)
}

/// Validation songs, and how to get each target's true stem from them.
pub(super) struct Scorer {
    pub(super) songs: ValidationSongs,
    references: Vec<Reference>,
}

/// The index of a file among those that are read of each song.
enum Reference {
    Stem(usize),
    MixtureLess(usize),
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
        Ok(Some(Self { songs, references: config.targets().iter().map(reference).collect() }))
    }

    /// A hash of the songs' names and lengths, which stays the same when their folder is moved.
    pub(super) fn fingerprint(&self) -> u64 {
        let add = |key: Key, song| {
            key.stage(self.songs.name(song)).index(self.songs.frames(song) as usize)
        };
        (0..self.songs.len()).fold(Key::new(0, 0, 0), add).value()
    }

    /// Decodes a rank's share of the songs, so that a fault inside a file cannot end a run at
    /// its first validation, before anything is saved.
    pub(super) fn read_through(&self, model: &Model, world: &dyn Collective) -> Result<()> {
        (world.rank()..self.songs.len())
            .step_by(world.world_size())
            .try_for_each(|song| self.read(model, song).map(drop))
    }

    fn read(&self, model: &Model, song: usize) -> Result<Song> {
        Ok(self.songs.read(song, model.format_at(self.songs.format(song).sample_rate))?)
    }

    /// The middle of the first song, and the stems that the model makes of it.
    pub(super) fn clips(&self, model: &Model) -> Result<Vec<Clip>> {
        let (format, song) = (model.config().audio.format(), self.songs.name(0));
        let whole = self.songs.read(0, format)?.mixture;
        let len = whole.ncols().min(CLIP_SECS * format.sample_rate as usize);
        let mixture = whole.slice(s![.., (whole.ncols() - len) / 2..]).slice_move(s![.., ..len]);
        let stems = model.separate(mixture)?;
        let names = model.config().targets().iter().map(String::as_str);
        let all = std::iter::once(("mixture", mixture.view())).chain(names.zip(stems.outer_iter()));
        Ok(Vec::from_iter(all.map(|(name, audio)| {
            let channels = audio.outer_iter().map(|channel| channel.to_vec()).collect();
            Clip::new(format!("{song}/{name}"), format.sample_rate, channels)
        })))
    }

    /// The SDR of each stem of one song, and their mean, at the song's own sample rate.
    pub(super) fn score(&self, model: &Model, song: usize) -> Result<Metrics> {
        let sample_rate = self.songs.format(song).sample_rate;
        let Song { mixture, stems, .. } = self.read(model, song)?;
        let estimates = model.separate_at(mixture.view(), sample_rate)?;
        let scores =
            self.references.iter().zip(&estimates).map(|(reference, estimate)| match *reference {
                Reference::Stem(index) => sdr(&stems[index], estimate),
                Reference::MixtureLess(index) => sdr(&(&mixture - &stems[index]), estimate),
            });
        let names = model.config().targets().iter().map(|stem| format!("{SDR}/{stem}"));
        let mut metrics: Metrics = names.zip(scores).collect();
        metrics.insert(SDR.to_owned(), metrics.values().sum::<f64>() / metrics.len() as f64);
        Ok(metrics)
    }
}

/// The signal-to-distortion ratio over all channels of a whole song, in decibels, as in MSST.
fn sdr(reference: &Array2<f32>, estimate: &Array2<f32>) -> f64 {
    const FLOOR: f64 = 1e-8;
    let (signal, distortion) =
        Zip::from(reference).and(estimate).fold((FLOOR, FLOOR), |sums, &r, &e| {
            let (r, e) = (f64::from(r), f64::from(e));
            (sums.0 + r * r, sums.1 + (r - e) * (r - e))
        });
    10.0 * (signal / distortion).log10()
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::sdr;

    #[test]
    fn sdr_is_the_energy_ratio_in_decibels_and_keeps_a_nan() {
        let reference = array![[3.0, 0.0], [0.0, -4.0]];
        assert!((sdr(&reference, &(&reference * 0.9)) - 20.0).abs() < 1e-4);
        assert!(sdr(&reference, &(&reference * 0.0)).abs() < 1e-9);
        assert!(sdr(&reference, &(&reference * f32::NAN)).is_nan());
    }
}
