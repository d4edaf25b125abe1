//! Training examples: chunks of stems, augmented and summed.

use consort_augment::{ChannelSwap, Loudness, Mixup, Pipeline, Polarity, Reverse, Transform};
use consort_data::{Dataset, Key, Source, StemOptions, TrainingSongs};
use ndarray::{Array2, Array3, Axis};

use super::{Augmentations, Config, Effects, Mixing, config::ALL_STEMS};
use crate::{Error, Result, config::nearest};

/// A mixture `[channels, samples]`, and the stems `[targets, channels, samples]` to get from it.
pub(super) struct Example {
    pub(super) mixture: Array2<f32>,
    pub(super) targets: Array3<f32>,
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

    /// A stem from a random song and place, perhaps blended with others of its kind.
    fn random_stem(&self, index: usize, key: Key) -> Result<Array2<f32>> {
        let chunk = |key: Key| {
            let mut chunk = self.songs.random_chunk(index, key)?.audio;
            transform(&self.stems[index].effects, key.stage("effects"), &mut chunk).map(|()| chunk)
        };
        let mut audio = chunk(key)?;
        if let Some(mixup) = &self.mixup {
            let (key, draw) = (key.stage("mixup"), mixup.draw(key.stage("mixup").value()));
            let extras = (0..draw.extra_chunks()).map(|extra| chunk(key.index(extra)));
            mixup.apply(&draw, &mut audio, &extras.collect::<Result<Vec<_>>>()?)?;
        }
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
        let mut chunks = Vec::new();
        for (index, stem) in self.stems.iter().enumerate() {
            let key = key.stage("stem").stage(&stem.name);
            let mut audio = match aligned.next().flatten().map(|chunk| chunk.audio) {
                Some(mut audio) => {
                    transform(&stem.effects, key.stage("effects"), &mut audio).map(|()| audio)?
                }
                None => self.random_stem(index, key)?,
            };
            if let Some(loudness) = &self.loudness {
                transform(loudness, key.stage("loudness"), &mut audio)?;
            }
            chunks.push(audio);
        }

        let mixture = chunks[1..].iter().fold(chunks[0].clone(), |sum, chunk| sum + chunk);
        let targets = self.stems.iter().zip(&chunks).filter(|(stem, _)| stem.is_target);
        let targets: Vec<_> = targets.map(|(_, chunk)| chunk.view()).collect();
        let targets =
            ndarray::stack(Axis(0), &targets).map_err(|error| Error::Failed(error.to_string()))?;
        Ok(Example { mixture, targets })
    }
}

fn transform(transform: &impl Transform, key: Key, audio: &mut Array2<f32>) -> Result<()> {
    Ok(transform.apply(&transform.draw(key.value()), audio)?)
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
