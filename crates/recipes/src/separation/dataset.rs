//! Training examples: chunks of stems, augmented and summed.

use std::{collections::BTreeMap, sync::Arc};

use candle_core::{Device, Tensor};
use consort_data::{
    AlignedChunks, Chunk, Costs, Key, Layout, Monitor, Sampler, StemOptions, TrainingSongs,
};
use consort_dist::Collective;
use consort_job::{Error, Example, Examples, Result, WHOLE_SET};
use consort_train::Clip;
use ndarray::{Array2, s};

use super::{
    Config,
    augmenter::{Augmenter, DrawLog},
    batch::{Batch, Mix, gather, sum},
    sources,
    storage::Storage,
};

/// Past this many songs, a checkpoint keeps only their number and a hash.
pub(super) const MAX_LISTED_SONGS: usize = 5000;
pub(super) const MIXTURE: &str = "mixture";
/// The shortest chunk tried when measuring memory use. It is long enough for the STFT of a model's own loss.
const MIN_TRIAL_SAMPLES: usize = 16_384;
const MIXING: &str = "mixing";

/// The training set of a separator.
pub struct Mixtures {
    pub(super) songs: TrainingSongs,
    /// The stems that are read, in the order of `songs`.
    pub(super) stems: Vec<String>,
    pub(super) augmenter: Augmenter,
    config: Config,
}

impl Mixtures {
    pub(super) fn open(config: &Config, world: &dyn Collective) -> Result<Self> {
        let (data, targets) = (&config.data, config.targets().to_vec());
        let stems = match data.layout {
            Layout::DryStems => config.reverb.sources().to_vec(),
            layout if data.target_only || layout.reads_only_targets() => targets,
            _ => config.stems.names.clone(),
        };
        Storage::with(&config.cache, world, |storage| {
            // Open the augmenter before the slower dataset scan, so that its errors are reported early.
            let augmenter = Augmenter::open(config, &stems, storage)?;
            let mut options = StemOptions::new(config.audio.format(), config.audio.chunk_size);
            (options.layout, options.min_mean_abs) = (data.layout, data.min_mean_abs);
            options.insists_on_loud = data.insists_on_loud || data.target_only;
            options.max_class_presence = data.max_class_presence;
            options.excluded_stems = config.reverb.exclude_instruments.clone();
            (options.max_bad_files, options.held_out) = (data.max_bad_files, config.held_out());
            if data.layout != Layout::DryStems {
                options.map = config.stem_map()?;
            }
            (options.index, options.cache) = (storage.index.clone(), storage.cache.clone());
            let songs = TrainingSongs::open(&data.sources(), &stems, options);
            let songs = songs.map_err(|error| sources::with_proposal(error, config))?;
            Ok(Self { songs, stems, augmenter, config: config.clone() })
        })
    }

    /// Builds the example of `key` with any augmenter. The augmenter does not affect which chunks are drawn.
    pub(super) fn make(&self, key: Key, augmenter: &Augmenter) -> Result<Example<Mix>> {
        let mut log = DrawLog::default();
        let (mut mixture, mut targets, is_present) = match self.songs.options().layout {
            Layout::DryStems => self.with_reverb(key, augmenter, &mut log)?,
            _ => self.of_stems(key, augmenter, &mut log)?,
        };
        if let Some(degrader) = &augmenter.degrader {
            mixture = Some(degrader.apply(key.stage("degrade"), &mut targets[0], &mut log)?);
        }
        log.apply_effects(&augmenter.on_mixture, MIXTURE, key.stage(MIXTURE), || {
            mixture.get_or_insert_with(|| sum(&targets))
        })?;
        if let Some(samples) = augmenter.chunk_size(key.step()) {
            for audio in targets.iter_mut().chain(&mut mixture) {
                audio.slice_collapse(s![.., ..samples]);
            }
            log.add("all", format!("cut to {samples} samples"));
        }
        let origin = log.text();
        Monitor::lap(MIXING, "");
        let audio_secs = Some(targets[0].ncols() as f64 / f64::from(self.config.audio.sample_rate));
        Ok(Example { value: Mix { mixture, targets, is_present, stack: None }, origin, audio_secs })
    }

    fn silence(&self) -> Array2<f32> {
        let options = self.songs.options();
        Array2::zeros((options.format.channels, options.chunk_frames))
    }

    fn aligned_chunks(&self, key: Key) -> Result<AlignedChunks> {
        let chunks = self.songs.aligned_chunks(key)?;
        Monitor::lap(Costs::READING, "");
        Ok(chunks)
    }

    fn of_stems(&self, key: Key, augmenter: &Augmenter, log: &mut DrawLog) -> Result<Mixed> {
        let (mut aligned, mut mixture) = (Vec::new().into_iter(), None);
        let (layout, mut is_present) = (self.songs.options().layout, Vec::new());
        if layout.is_aligned() {
            let chunks = self.aligned_chunks(key)?;
            // Missing stems are flagged only if all stems are targets. As in MSST, a single target learns silence.
            if layout == Layout::ClassBalanced && self.config.targets() == self.stems {
                is_present.extend(chunks.stems.iter().map(Option::is_some));
            }
            aligned = chunks.stems.into_iter();
            if let Some(Chunk { audio, origin, .. }) = chunks.mixture {
                log.add(MIXTURE, origin);
                mixture = Some(audio);
            }
        }
        let (mut stems, is_pair) = (Vec::new(), layout == Layout::Paired && self.stems.len() == 1);
        for (index, stem) in self.stems.iter().enumerate() {
            let key = key.stage("stem").stage(stem);
            // A pair's input need not contain its target, so both get the same effects. Adding the target's change to
            // the input would leak the target into it.
            if let Some(input) = mixture.as_mut().filter(|_| is_pair) {
                augmenter.add_effects(stem, key, input, &mut DrawLog::default())?;
                augmenter.set_loudness(stem, key, input, &mut DrawLog::default())?;
            }
            // Update a mixture read from disk as `mixture - stem + augmented stem`, which keeps any other sound in it.
            let mut follower = mixture.as_mut().filter(|_| !is_pair && augmenter.changes(stem));
            let mut audio = match aligned.next() {
                None => self.random_stem(index, key, augmenter, log)?,
                Some(None) => {
                    stems.push(self.silence());
                    continue;
                }
                Some(Some(Chunk { mut audio, origin, .. })) => {
                    follower.iter_mut().for_each(|mixture| **mixture -= &audio);
                    log.add(stem, origin);
                    Monitor::lap(MIXING, "");
                    augmenter.add_effects(stem, key, &mut audio, log)?;
                    audio
                }
            };
            augmenter.set_loudness(stem, key, &mut audio, log)?;
            follower.iter_mut().for_each(|mixture| **mixture += &audio);
            stems.push(audio);
            Monitor::lap(MIXING, "");
        }
        let mixture =
            mixture.or_else(|| (self.config.targets() != self.stems).then(|| sum(&stems)));
        let targets =
            self.stems.iter().zip(stems).filter(|(stem, _)| self.config.targets().contains(stem));
        let targets = targets.map(|(_, audio)| audio).collect();
        Monitor::lap(MIXING, "");
        Ok((mixture, targets, is_present))
    }

    /// A stem from a random song and offset, with any mixup of other chunks of that stem.
    fn random_stem(
        &self,
        index: usize,
        key: Key,
        augmenter: &Augmenter,
        log: &mut DrawLog,
    ) -> Result<Array2<f32>> {
        let stem = &self.stems[index];
        let mut chunk = |key: Key| {
            let Chunk { mut audio, origin, .. } = self.songs.random_chunk(index, key)?;
            log.add(stem, origin);
            Monitor::lap(Costs::READING, stem);
            augmenter.add_effects(stem, key, &mut audio, log).map(|()| audio)
        };
        let mut audio = chunk(key)?;
        if let Some(mixup) = &augmenter.mixup {
            let (key, draw) = (key.stage("mixup"), mixup.draw(key.stage("mixup").value()));
            let extras = (0..draw.extra_chunks()).map(|extra| chunk(key.index(extra)));
            mixup.apply(&draw, &mut audio, &extras.collect::<Result<Vec<_>>>()?)?;
            log.add_draw(stem, "mixup", &draw);
            Monitor::lap("mixup", stem);
        }
        Ok(audio)
    }

    fn with_reverb(&self, key: Key, augmenter: &Augmenter, log: &mut DrawLog) -> Result<Mixed> {
        let stems = Vec::from_iter(self.aligned_chunks(key)?.stems.into_iter().flatten());
        let (mut dry, mut wet) = (self.silence(), self.silence());
        if let Some(rooms) = &augmenter.rooms {
            rooms.mix(stems, key, [&mut dry, &mut wet], log)?;
        } else {
            for chunk in &stems {
                log.add(&chunk.origin.name(), &chunk.origin);
                dry += &chunk.audio;
            }
            wet.assign(&dry);
        }
        Monitor::lap(MIXING, "");
        Ok((Some(wet), vec![dry], Vec::new()))
    }
}

/// A mixture unless it is the targets' sum, the targets, and whether the song has each target.
type Mixed = (Option<Array2<f32>>, Vec<Array2<f32>>, Vec<bool>);

impl Examples for Mixtures {
    type Value = Mix;
    type Batch = Batch;

    const LENGTH_KEY: Option<&str> = Some("audio.chunk_size");

    fn items(&self) -> usize {
        self.songs.tracks().len()
    }

    fn example(&self, key: Key) -> Result<Example<Mix>> {
        const TRIES: usize = 100;
        let mut made = self.make(key, &self.augmenter);
        // If an impulse response or noise file is unreadable, count it as a bad file and draw a new example.
        for attempt in 0..TRIES {
            let Err(Error::Augment(consort_augment::Error::Recording { recording, cause, .. })) =
                &made
            else {
                break;
            };
            let problem =
                cause.to_string().trim_start_matches(&format!("{recording}: ")).to_owned();
            let error = consort_data::Error::File { path: recording.into(), problem };
            self.songs.bad_files().tolerate::<()>(Err(error))?;
            made = self.make(key.stage("again").index(attempt), &self.augmenter);
        }
        made
    }

    fn gather(&self, mixes: &mut Vec<Mix>, mix: Mix, count: usize) {
        gather(mixes, mix, count);
    }

    fn collate(&self, mixes: Vec<Mix>, keys: &[Key], device: &Device) -> Result<Batch> {
        Batch::of(mixes, keys[0].slot(), self.config.batch.normalize, device)
    }

    fn sounds(&self, mix: &Mix) -> Result<Vec<Clip>> {
        let (mixture, targets) = (&mix.mixture().into_owned(), &mix.targets);
        let names = self.config.targets().iter().map(String::as_str).chain([MIXTURE]);
        let clip = |(name, audio): (_, &Array2<f32>)| {
            let channels = audio.outer_iter().map(|row| row.to_vec()).collect();
            Clip::new(name, self.config.audio.sample_rate, channels)
        };
        Ok(names.zip(targets.iter().chain([mixture])).map(clip).collect())
    }

    fn sampler(&self, seed: u64, global: usize, micro: usize) -> Result<Arc<dyn Sampler>> {
        Ok(self.songs.sampler(seed, global, micro)?)
    }

    fn facts(&self) -> BTreeMap<String, String> {
        let (tracks, rate) = (self.songs.tracks(), f64::from(self.config.audio.sample_rate));
        let listed = tracks.iter().filter(|_| tracks.len() <= MAX_LISTED_SONGS);
        let lengths = listed.map(|track| {
            (format!("song {}", track.name()), format!("{:.3} s", track.frames() as f64 / rate))
        });
        let summary = format!("{} songs (hash {:016x})", tracks.len(), self.songs.fingerprint());
        lengths.chain([(WHOLE_SET.to_owned(), summary)]).collect()
    }

    fn lengths(&self) -> Vec<usize> {
        let config = &self.config;
        let losses =
            config.loss.terms().map(|(name, _)| config.loss_named(name, None).min_samples());
        let shortest = losses.fold(MIN_TRIAL_SAMPLES, usize::max);
        let lengths = config.model.chunk_sizes(config.audio.chunk_size).into_iter();
        lengths.filter(|&length| length >= shortest || length == config.audio.chunk_size).collect()
    }

    /// A batch for measuring memory use. It is synthetic, so the loader and its count of bad files are unaffected.
    fn trial_batch(&self, _: Key, micro: usize, samples: usize, device: &Device) -> Result<Batch> {
        let tone = |dims: &[usize]| {
            let values =
                (0..dims.iter().product()).map(|at: usize| 0.1 * ((at % 997) as f32).sin());
            Tensor::from_vec(values.collect(), dims, device)
        };
        let (channels, stems) = (self.config.audio.channels, self.config.targets().len());
        let (mixtures, targets) =
            (tone(&[micro, channels, samples])?, tone(&[micro, stems, channels, samples])?);
        Ok(Batch { mixtures, targets, is_present: Vec::new(), first_slot: 0 })
    }
}
