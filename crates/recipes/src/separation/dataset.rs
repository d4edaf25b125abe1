//! Training examples: chunks of stems, augmented and summed.

use std::sync::Arc;

use consort_augment::{ChannelSwap, Loudness, Mixup, Pipeline, Polarity, Reverse, Transform};
use consort_data::{Chunk, Dataset, Key, Sampler, Source, StemOptions, TrainingSongs};
use ndarray::{Array2, Array3, Axis};

use super::{Augmentations, Config, Effects, Mixing, config::ALL_STEMS};
use crate::{Error, Result, config::nearest};

/// A mixture `[channels, samples]`, and the stems `[targets, channels, samples]` to get from it.
pub(super) struct Example {
    pub(super) mixture: Array2<f32>,
    pub(super) targets: Array3<f32>,
    /// Each stem's file and offset, and the augmentations that were drawn for it.
    pub(super) origin: String,
}

pub(super) struct Mixtures {
    pub(super) songs: TrainingSongs,
    mixing: Mixing,
    stems: Vec<Stem>,
    mixup: Option<Mixup>,
    loudness: Option<Loudness>,
}

struct Stem {
    name: String,
    is_target: bool,
    effects: Pipeline,
}

impl Mixtures {
    pub(super) fn open(config: &Config) -> Result<Self> {
        let (names, mixing) = (&config.stems.names, config.data.mixing);
        let mut options = StemOptions::new(config.audio.format(), config.audio.chunk_size);
        options.min_mean_abs = config.data.min_mean_abs;
        let sources: Vec<_> = config.data.train.iter().map(Source::new).collect();
        let songs = TrainingSongs::open(&sources, names, options)?;

        let none = Augmentations::default();
        let settings = if config.augmentations.enable { &config.augmentations } else { &none };
        for name in
            settings.effects.keys().filter(|name| *name != ALL_STEMS && !names.contains(name))
        {
            let near = nearest(name, names).map_or("", String::as_str);
            tracing::warn!(
                "augmentations.{name} is ignored: no stem has that name (nearest: {near})"
            );
        }
        if settings.mixup && mixing == Mixing::Aligned {
            tracing::warn!("augmentations.mixup is ignored, as it needs data.mixing = \"random\"");
        }
        let (low, high) = (settings.loudness_min, settings.loudness_max);
        let mixup = settings.mixup.then(|| Mixup::new(settings.mixup_probs.clone(), low, high));
        let loudness = settings.loudness.then(|| Loudness::new(low, high));
        let stem = |name: &String| {
            let is_target = config.targets().contains(name);
            Ok(Stem { name: name.clone(), is_target, effects: effects_of(name, settings)? })
        };
        let stems = names.iter().map(stem).collect::<Result<_>>()?;
        Ok(Self {
            songs,
            mixing,
            stems,
            mixup: mixup.transpose()?,
            loudness: loudness.transpose()?,
        })
    }

    pub(super) fn sampler(&self, config: &Config) -> Result<Arc<dyn Sampler>> {
        let Config { trainer, batch, .. } = config;
        Ok(self.songs.sampler(trainer.train.seed, batch.global, batch.micro_size())?)
    }

    /// A stem from a random song and place, perhaps blended with others of its kind.
    fn random_stem(&self, index: usize, key: Key, story: &mut Vec<String>) -> Result<Array2<f32>> {
        let mut chunk = |key: Key| {
            self.stems[index].with_effects(self.songs.random_chunk(index, key)?, key, story)
        };
        let mut audio = chunk(key)?;
        if let Some(mixup) = &self.mixup {
            let (key, draw) = (key.stage("mixup"), mixup.draw(key.stage("mixup").value()));
            let extras = (0..draw.extra_chunks()).map(|extra| chunk(key.index(extra)));
            mixup.apply(&draw, &mut audio, &extras.collect::<Result<Vec<_>>>()?)?;
            story.push(format!("{draw:?}"));
        }
        Ok(audio)
    }
}

impl Stem {
    fn with_effects(&self, chunk: Chunk, key: Key, story: &mut Vec<String>) -> Result<Array2<f32>> {
        let Chunk { mut audio, origin, .. } = chunk;
        let draw = transform(&self.effects, key.stage("effects"), &mut audio)?;
        story.push(format!("{origin} {draw}"));
        Ok(audio)
    }
}

impl Dataset for Mixtures {
    type Example = Example;
    type Error = Error;

    fn example(&self, key: Key) -> Result<Example> {
        let mut aligned = match self.mixing {
            Mixing::Aligned => self.songs.aligned_chunks(key)?.stems.into_iter(),
            Mixing::Random => Vec::new().into_iter(),
        };
        let (mut chunks, mut stories) = (Vec::new(), Vec::new());
        for (index, stem) in self.stems.iter().enumerate() {
            let (key, mut story) = (key.stage("stem").stage(&stem.name), Vec::new());
            let mut audio = match aligned.next().flatten() {
                Some(chunk) => stem.with_effects(chunk, key, &mut story)?,
                None => self.random_stem(index, key, &mut story)?,
            };
            if let Some(loudness) = &self.loudness {
                story
                    .push(format!("{:?}", transform(loudness, key.stage("loudness"), &mut audio)?));
            }
            chunks.push(audio);
            stories.push(format!("{}: {}", stem.name, story.join(", ")));
        }

        let mixture = chunks[1..].iter().fold(chunks[0].clone(), |sum, chunk| sum + chunk);
        let targets = self.stems.iter().zip(&chunks).filter(|(stem, _)| stem.is_target);
        let targets: Vec<_> = targets.map(|(_, chunk)| chunk.view()).collect();
        let targets =
            ndarray::stack(Axis(0), &targets).map_err(|error| Error::Failed(error.to_string()))?;
        Ok(Example { mixture, targets, origin: stories.join("; ") })
    }
}

fn transform<T: Transform>(transform: &T, key: Key, audio: &mut Array2<f32>) -> Result<T::Draw> {
    let draw = transform.draw(key.value());
    transform.apply(&draw, audio)?;
    Ok(draw)
}

/// A stem's own probabilities come before those for all stems, and reach no other stem.
fn effects_of(stem: &str, settings: &Augmentations) -> Result<Pipeline> {
    let probability = |effect: fn(&Effects) -> Option<f64>| {
        let set =
            [stem, ALL_STEMS].into_iter().find_map(|name| effect(settings.effects.get(name)?));
        set.unwrap_or(0.0).max(0.0)
    };
    Ok(Pipeline::new()
        .then(probability(|effects| effects.channel_shuffle), ChannelSwap)?
        .then(probability(|effects| effects.random_inverse), Reverse)?
        .then(probability(|effects| effects.random_polarity), Polarity)?)
}
