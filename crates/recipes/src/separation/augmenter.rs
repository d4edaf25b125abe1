//! The augmentations of a config, built and ready to apply.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use consort_augment::{Loudness, Mixup, Pipeline, Recordings, Transform, keys};
use consort_data::{Key, Layout, Monitor};
use consort_job::{Error, Result, config::nearest};
use ndarray::Array2;

use super::storage::Storage;
use super::{Augmentations, Config, config::ALL_STEMS, degrader::Degrader, dereverb::Rooms};

/// The augmentations of a run. The default value changes nothing.
#[derive(Default)]
pub(super) struct Augmenter {
    pub(super) on_stems: BTreeMap<String, Pipeline>,
    pub(super) on_mixture: Pipeline,
    pub(super) mixup: Option<Mixup>,
    loudness: Option<Loudness>,
    pub(super) rooms: Option<Rooms>,
    pub(super) degrader: Option<Degrader>,
    /// The lengths that a step's examples may be cropped to; empty if they are not cropped.
    chunk_sizes: Vec<usize>,
    seed: u64,
}

/// A readable log of the files and augmentations that went into one example.
#[derive(Default)]
pub(super) struct DrawLog {
    /// The events, grouped by their subject, which is usually a stem.
    events: Vec<(String, Vec<String>)>,
}

impl DrawLog {
    pub(super) fn add(&mut self, subject: &str, event: impl ToString) {
        match self.events.last_mut().filter(|(last, _)| last == subject) {
            Some((_, events)) => events.push(event.to_string()),
            None => self.events.push((subject.to_owned(), vec![event.to_string()])),
        }
    }

    pub(super) fn add_draw(&mut self, subject: &str, stage: &str, draw: &impl serde::Serialize) {
        self.add(subject, format!("{stage} {}", serde_json::to_string(draw).unwrap_or_default()));
    }

    /// Draws the parameters of `transform`, applies it, and logs it as `stage`.
    pub(super) fn apply(
        &mut self,
        (stage, transform): (&'static str, &impl Transform),
        stem: &str,
        key: Key,
        audio: &mut Array2<f32>,
    ) -> Result<()> {
        let draw = transform.draw(key.stage(stage).value());
        transform.apply(&draw, audio)?;
        self.add_draw(stem, stage, &draw);
        Monitor::lap(stage, stem);
        Ok(())
    }

    /// `audio` is called only if an effect is drawn.
    pub(super) fn apply_effects<'a>(
        &mut self,
        effects: &Pipeline,
        subject: &str,
        key: Key,
        audio: impl FnOnce() -> &'a mut Array2<f32>,
    ) -> Result<()> {
        let draw = effects.draw(key.stage("effects").value());
        if draw.applied().next().is_some() {
            effects.apply_timed(&draw, audio(), &mut |stage, _| Monitor::lap(stage, subject))?;
            self.add(subject, draw);
        }
        Ok(())
    }

    pub(super) fn text(&self) -> String {
        let line = |(subject, events): &(_, Vec<_>)| format!("{subject}: {}", events.join(", "));
        Vec::from_iter(self.events.iter().map(line)).join("; ")
    }
}

impl Augmenter {
    /// Builds the augmentations of `stems`. This opens the folders of recordings, and loads LAME if it is needed.
    pub(super) fn open(config: &Config, stems: &[String], storage: &Storage) -> Result<Self> {
        let (none, format) = (Augmentations::default(), config.audio.format());
        let settings = if config.augmentations.enable { &config.augmentations } else { &none };
        let mut augmenter = Self {
            on_mixture: settings.on_mixture(format.sample_rate)?,
            chunk_sizes: if settings.chunk_size_augm { config.chunk_sizes() } else { Vec::new() },
            seed: config.trainer.train.seed,
            ..Self::default()
        };
        warn_of_unused(config, settings, stems);
        if config.data.layout == Layout::DryStems {
            return Ok(Self { rooms: Some(Rooms::open(config, storage)?), ..augmenter });
        }
        if config.data.layout == Layout::Clips {
            augmenter.degrader = Some(Degrader::open(config, storage)?);
        }

        let opened = RefCell::new(BTreeMap::<PathBuf, Arc<dyn Recordings>>::new());
        let open: keys::OpenRecordings = &|path: &Path| {
            if !opened.borrow().contains_key(path) {
                opened.borrow_mut().insert(path.into(), storage.recordings(&[path], format)?);
            }
            Ok(opened.borrow()[path].clone())
        };
        for stem in stems {
            let effects =
                keys::stem_pipeline(&settings.block_of(stem), format.sample_rate, open)
                    .map_err(|error| Error::Config(format!("augmentations of {stem}: {error}")))?;
            augmenter.on_stems.insert(stem.clone(), effects);
        }
        let (low, high) = (settings.loudness_min, settings.loudness_max);
        let mixup = settings.mixup.then(|| Mixup::new(settings.mixup_probs.clone(), low, high));
        augmenter.mixup = mixup.transpose()?;
        augmenter.loudness = settings.loudness.then(|| Loudness::new(low, high)).transpose()?;
        Ok(augmenter)
    }

    pub(super) fn changes(&self, stem: &str) -> bool {
        self.loudness.is_some() || self.on_stems.get(stem).is_some_and(|it| it.stages().len() > 0)
    }

    pub(super) fn add_effects(
        &self,
        stem: &str,
        key: Key,
        audio: &mut Array2<f32>,
        log: &mut DrawLog,
    ) -> Result<()> {
        self.on_stems
            .get(stem)
            .map_or(Ok(()), |effects| log.apply_effects(effects, stem, key, || audio))
    }

    pub(super) fn set_loudness(
        &self,
        stem: &str,
        key: Key,
        audio: &mut Array2<f32>,
        log: &mut DrawLog,
    ) -> Result<()> {
        self.loudness.iter().try_for_each(|it| log.apply(("loudness", it), stem, key, audio))
    }

    /// The length that all examples of `step` are cropped to. It is identical on every rank.
    pub(super) fn chunk_size(&self, step: u64) -> Option<usize> {
        let key = Key::new(self.seed, step, 0).stage("chunk_size");
        self.chunk_sizes.get(key.below(self.chunk_sizes.len() as u64) as usize).copied()
    }
}

fn warn_of_unused(config: &Config, settings: &Augmentations, stems: &[String]) {
    let layout = config.data.layout;
    if layout == Layout::DryStems {
        if settings.loudness || settings.mixup || !settings.effects.is_empty() {
            tracing::warn!(
                "dataset type 8 augments stems through the section `reverb`, so per-stem effects, \
                 loudness and mixup are ignored"
            );
        }
        return;
    }
    if config.reverb != Default::default() {
        tracing::warn!("the section `reverb` is ignored, as it needs dataset type 8");
    }
    for name in settings.effects.keys().filter(|name| *name != ALL_STEMS && !stems.contains(name)) {
        let near = nearest(name, stems).map_or("", String::as_str);
        tracing::warn!("augmentations.{name} is ignored: no stem has that name (nearest: {near})");
    }
    if settings.mixup && layout.is_aligned() {
        tracing::warn!("augmentations.mixup is ignored, as it needs dataset type 1, 2 or 3");
    }
}
