//! The separation training task: the loss, and validation.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use candle_core::Tensor;
use consort_data::{IndexedFile, Key, Layout, ValidationSongs};
use consort_dist::Collective;
use consort_job::{
    DataTask, Error, Files, Result, Validation, WHOLE_SET, doctor::Audit, progress::warn_of,
};
use consort_models::{Metric, Ranking, Targets};
use consort_ops::{Parameters, Traced};
use consort_train::{Clip, Criterion, Loss, Metrics, Objective, Pass};

use super::{
    Model,
    adversary::{Adversary, DISCRIMINATORS},
    batch::Batch,
    dataset::{MAX_LISTED_SONGS, Mixtures},
    overlap,
    ranking::Groups,
    scores::combine_songs,
    scoring::Scorer,
};

/// The time limit for comparing the audio of validation songs with training songs of the same length.
const OVERLAP_TIME: Duration = Duration::from_secs(5);

/// A separator in training.
pub struct Training {
    pub(super) model: Model,
    pub(super) adversary: Option<Adversary>,
    pub(super) mixtures: Arc<Mixtures>,
    pub(super) scorer: Option<Scorer>,
}

impl Training {
    fn estimate(&self, pass: &Pass, batch: &Batch) -> Result<Traced> {
        let seed = self.model.config().trainer.train.seed;
        let key =
            |index| Key::new(seed, pass.step, batch.first_slot + index).stage("model").value();
        let tape = pass.with_examples(&Vec::from_iter((0..batch.mixtures.dim(0)?).map(key)));
        let mixtures =
            tape.recomputing(self.model.config().batch.recompute).trace(&batch.mixtures)?;
        Ok(pass.precision.scope(|| self.model.network().forward(&mixtures))?)
    }

    /// Each validation song's mixture file, if it has one, and the files of its stems.
    pub(super) fn validation_files(&self) -> Vec<(Option<&IndexedFile>, Vec<&IndexedFile>)> {
        fn files(
            songs: &ValidationSongs,
            song: usize,
        ) -> (Option<&IndexedFile>, Vec<&IndexedFile>) {
            let mixture = songs.mixture(song);
            (mixture, songs.files(song).skip(mixture.iter().len()).collect())
        }
        let songs = self.scorer.iter().map(Scorer::songs);
        songs.flat_map(|songs| (0..songs.len()).map(|song| files(songs, song))).collect()
    }
}

impl DataTask for Training {
    type Examples = Mixtures;

    fn examples(&self) -> Arc<Mixtures> {
        self.mixtures.clone()
    }

    fn parameters(&self) -> &Parameters {
        self.adversary
            .as_ref()
            .map_or(self.model.network().parameters(), |adversary| &adversary.parameters)
    }

    fn objectives(&self) -> Vec<Objective<'static>> {
        self.adversary.iter().flat_map(|_| Adversary::objectives(&self.model)).collect()
    }

    fn loss(&self, pass: &Pass, batch: &Batch) -> Result<Loss> {
        if let Some(adversary) =
            self.adversary.as_ref().filter(|_| pass.objective == DISCRIMINATORS)
        {
            let estimates =
                pass.precision.scope(|| self.model.network().separate(&batch.mixtures))?;
            return adversary.discriminators_loss(pass, &estimates, &batch.targets);
        }
        let (estimates, groups) = (self.estimate(pass, batch)?, Groups::of(self.model.config()));
        let slots = batch.first_slot..batch.first_slot + batch.mixtures.dim(0)?;
        let ids = Vec::from_iter(slots.clone().map(|slot| groups.of_slot(slot)));
        let limits = (!pass.surveys.is_empty()).then(|| groups.limits(slots, pass.surveys));
        let ranking = limits.as_deref().map_or(Ranking::Groups(&ids), Ranking::Limits);
        let mut targets =
            Targets::from(&batch.targets).with_mixture(&batch.mixtures).with_ranking(ranking);
        if !batch.is_present.is_empty() {
            targets = targets.with_presence(&batch.is_present);
        }
        let loss = self.model.loss(&estimates, targets)?;
        match &self.adversary {
            Some(adversary) => {
                adversary.model_loss(pass, self.model.config(), loss, &estimates, &batch.targets)
            }
            None => Ok(loss.into()),
        }
    }

    fn frozen(&self) -> Vec<String> {
        [
            crate::adapters::frozen(&self.model.config().lora, self.parameters()),
            self.model.network().unused(),
        ]
        .concat()
    }

    fn needs_survey(&self, micro: usize) -> bool {
        self.model.trimming().is_some() && Groups::of(self.model.config()).are_split_by(micro)
    }

    fn survey(&self, pass: &Pass, batch: &Batch) -> Result<Vec<u8>> {
        if pass.objective == DISCRIMINATORS {
            return Ok(Vec::new());
        }
        let trimming =
            self.model.trimming().ok_or_else(|| Error::Failed("no loss is masked".into()))?;
        let errors = trimming.errors(&self.estimate(pass, batch)?, &batch.targets)?;
        Groups::of(self.model.config()).survey(batch.first_slot, &errors)
    }

    fn inputs(&self, batch: &Batch) -> Vec<(String, Tensor)> {
        vec![("mixture".into(), batch.mixtures.clone()), ("stems".into(), batch.targets.clone())]
    }

    fn files(&self) -> Files<'_> {
        let (tracks, options) = (self.mixtures.songs.tracks(), self.mixtures.songs.options());
        let train = tracks.iter().flat_map(|track| {
            let name = if tracks.len() <= MAX_LISTED_SONGS { track.name() } else { WHOLE_SET };
            track.stems().map(move |(_, file)| (name, file))
        });
        let (index, cache) = (Some(options.index.clone()), options.cache.as_ref());
        let valid = self
            .validation_files()
            .into_iter()
            .flat_map(|(mixture, stems)| mixture.into_iter().chain(stems));
        let valid = valid.collect();
        Files { train: train.collect(), valid, must_be_apart: false, index, cache }
    }

    fn describe(&self) {
        let (config, songs) = (self.model.config(), &self.mixtures.songs);
        let size = self.model.network().parameters().trainable_elements();
        let millions = size as f64 / 1e6;
        let targets = config.targets().join(", ");
        tracing::info!("model: {millions:.2} million parameters, estimating {targets}");
        crate::adapters::describe(&config.lora, self.parameters());
        let kind = match config.data.layout {
            Layout::StemFolders | Layout::Manifest => "files",
            Layout::Paired => "pairs",
            Layout::Clips => "clips",
            _ => "songs",
        };
        let (count, minutes, valid) =
            (songs.tracks().len(), songs.duration_secs() / 60.0, self.items());
        let held_out = if config.held_out() > 0.0 { " held out" } else { "" };
        tracing::info!(
            "data: {count} {kind} ({minutes:.1} min) to train on, {valid}{held_out} to validate on"
        );
        songs.mapping().iter().for_each(|line| tracing::info!("  {line}"));
        let terms = config.loss.terms().map(|(name, weight)| match (name, weight) {
            (name, 1.0) => self.model.resolved(name).to_string(),
            (name, weight) => format!("{weight} {}", self.model.resolved(name)),
        });
        let of_discriminators = self.adversary.iter().map(|adversary| {
            let millions = adversary.trainable_elements() as f64 / 1e6;
            format!("the losses of discriminators with {millions:.2} million parameters")
        });
        tracing::info!("loss: {}", Vec::from_iter(terms.chain(of_discriminators)).join(" + "));
        let examples = config.trainer.train.steps.saturating_mul(config.batch.global as u64);
        let secs = config.audio.chunk_size as f64 / f64::from(config.audio.sample_rate);
        let hours = examples as f64 * secs / 3600.0;
        tracing::info!("examples: {examples} of {secs:.2} s, {hours:.2} hours of audio in all");
    }

    fn prepare(&self, world: &dyn Collective) -> Result<()> {
        self.scorer.iter().try_for_each(|scorer| scorer.read_through(&self.model, world))?;
        if world.rank() == 0 {
            let (train, valid) = (self.mixtures.songs.tracks(), self.validation_files());
            let repeated = overlap::find(train, &valid, Instant::now() + OVERLAP_TIME);
            let what =
                "validation songs seem to be training songs too, so their scores are too good";
            warn_of(&repeated, what);
        }
        Ok(())
    }

    fn audit(&self, audit: &mut Audit) -> Result<()> {
        super::audit::examine(self, audit)
    }
}

impl Validation for Training {
    fn items(&self) -> usize {
        self.scorer.as_ref().map_or(0, |scorer| scorer.songs().len())
    }

    fn cost(&self, song: usize) -> u64 {
        self.scorer.as_ref().map_or(0, |scorer| scorer.songs().frames(song))
    }

    fn name(&self, song: usize) -> String {
        self.scorer.as_ref().map_or("", |scorer| scorer.songs().name(song)).to_owned()
    }

    fn fingerprint(&self) -> u64 {
        self.scorer.as_ref().map_or(0, |scorer| scorer.references.fingerprint())
    }

    fn score(&self, song: usize) -> Result<Metrics> {
        self.scorer
            .as_ref()
            .map_or(Ok(Metrics::new()), |scorer| Ok(scorer.score(&self.model, song)?.0))
    }

    fn revise_means(&self, means: &mut Metrics, by_song: &[Metrics]) {
        combine_songs(means, by_song);
    }

    fn criterion(&self) -> Criterion {
        Criterion::Highest(Metric::Sdr.to_string())
    }

    fn clips(&self) -> Result<Vec<Clip>> {
        self.scorer.as_ref().map_or(Ok(Vec::new()), |scorer| scorer.clips(&self.model))
    }
}
