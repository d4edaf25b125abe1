//! The `doctor` checks specific to separation datasets: missing stems, short songs and mismatched mixtures.

use std::{ffi::OsStr, time::Instant};

use consort_augment::{Pipeline, Transform};
use consort_data::{
    Costs, IndexedFile, Key, Layout, Stopwatch, TimeSpent, Track, find_audio_files,
};
use consort_job::{
    Examples, Result,
    doctor::{Audit, Case, Kind, listen},
};
use ndarray::Array2;

use super::{dataset::MIXTURE, overlap, sources, task::Training};

/// The highest allowed `energy(mixture - sum(stems)) / energy(mixture)`, in dB, for lossless and for lossy files.
const LOSSLESS_DB: f64 = -40.0;
const LOSSY_DB: f64 = -10.0;

const MISSING_STEM: Kind = Kind("missing_stem", "missing stems, for which silence is used");
const SHORT: Kind = Kind("short", "shorter than a chunk, and padded with silence");
const NO_SUM: Kind = Kind("mixture", "the mixture is not the sum of the stems");

/// A song's files. `is_complete` is whether the stems are meant to sum to the mixture.
struct Song<'a> {
    stems: Vec<&'a IndexedFile>,
    mixture: Option<&'a IndexedFile>,
    is_complete: bool,
}

pub(super) fn examine(task: &Training, audit: &mut Audit) -> Result<()> {
    let (config, mixtures, valid) = (task.model.config(), &task.mixtures, task.validation_files());
    if let Ok(example) = mixtures.example(Key::new(config.trainer.train.seed, 1, 0)) {
        let on_stems = mixtures.augmenter.on_stems.iter().map(|(stem, it)| (stem.as_str(), it));
        for (stem, effects) in on_stems.chain([(MIXTURE, &mixtures.augmenter.on_mixture)]) {
            add_undrawn(effects, stem, &example.value.mixture().into_owned(), &mut audit.costs);
        }
    }
    let (tracks, layout) = (mixtures.songs.tracks(), config.data.layout);
    for track in tracks {
        let is_missing = |&stem: &usize| {
            matches!(layout, Layout::Aligned | Layout::WithMixture)
                && track.stems().all(|(index, _)| index != stem)
        };
        let missing = (0..mixtures.stems.len()).filter(is_missing);
        audit.cases.extend(missing.map(|stem| {
            (MISSING_STEM, format!("{} has no {}", track.name(), mixtures.stems[stem]))
        }));
        // Clips and pairs are often shorter than a chunk, and that is no fault.
        if !matches!(layout, Layout::Clips | Layout::Paired)
            && track.frames() < config.audio.chunk_size as u64
        {
            let secs = track.frames() as f64 / f64::from(config.audio.sample_rate);
            audit.cases.insert((SHORT, format!("{} lasts {secs:.2} s", track.name())));
        }
    }
    let fifth = audit.deadline.saturating_duration_since(Instant::now()) / 5;
    let repeated = overlap::find(tracks, &valid, Instant::now() + fifth);
    audit.cases.extend(repeated.into_iter().map(|case| (Kind::OVERLAP, case)));

    let mapping = mixtures.songs.mapping();
    audit
        .notes
        .extend((!mapping.is_empty()).then(|| format!("stems:\n  {}", mapping.join("\n  "))));
    audit.notes.extend(sources::proposal(config));

    let is_complete =
        !layout.has_loose_files() && !layout.reads_only_targets() && !config.data.target_only;
    let train = tracks.iter().map(|track: &Track| Song {
        stems: track.stems().map(|(_, file)| file).collect(),
        mixture: track.mixture(),
        is_complete,
    });
    let is_complete = config.targets() == config.stems.names
        && config.targets().len() > 1
        && !config.data.other_fix;
    let valid = valid.into_iter().map(|(mixture, stems)| Song { stems, mixture, is_complete });
    audit.decode(&Vec::from_iter(train), &Vec::from_iter(valid), Song::check)
}

/// Adds to `costs` each effect that no sampled example drew: timed once, and weighted by its probability.
fn add_undrawn(effects: &Pipeline, stem: &str, audio: &Array2<f32>, costs: &mut Costs) {
    for (name, probability, alone) in effects.each_alone() {
        let (stage, uses) = ((name, stem.to_owned()), probability * costs.examples as f64);
        if ["one_of", "some_of"].contains(&name) || costs.stages.contains_key(&stage) {
            continue;
        }
        let (mut audio, mut watch) = (audio.clone(), Stopwatch::start());
        if alone.apply(&alone.draw(0), &mut audio).is_ok() {
            let TimeSpent { cpu, wall } = watch.lap();
            costs
                .stages
                .insert(stage, TimeSpent { cpu: cpu.mul_f64(uses), wall: wall.mul_f64(uses) });
        }
    }
}

impl Song<'_> {
    fn check(&self, deadline: Instant) -> Result<Option<Vec<Case>>> {
        let first = self.stems.first().filter(|_| self.is_complete && self.mixture.is_none());
        let beside = first.and_then(|stem| mixture_beside(stem));
        let (mixture, mut sum, mut energies) =
            (self.mixture.or(beside.as_ref()), Array2::zeros((0, 0)), [0.0; 2]);
        let files = Vec::from_iter(self.stems.iter().copied().chain(mixture));
        let energy = |audio: &Array2<f32>| audio.fold(0.0, |sum, &x| sum + f64::from(x * x));
        let mut cases = listen(&files, deadline, |index, audio| match index {
            0 => sum = audio,
            _ if index < self.stems.len() => sum += &audio,
            _ => energies = [energies[0] + energy(&(&sum - &audio)), energies[1] + energy(&audio)],
        })?;
        let error_db = 10.0 * (energies[0] / energies[1]).log10();
        let is_exact = files.iter().all(|it| is_lossless(it) && it.format() == files[0].format());
        if let Some((cases, mixture)) = cases.as_mut().zip(mixture).filter(|_| self.is_complete)
            && error_db > if is_exact { LOSSLESS_DB } else { LOSSY_DB }
        {
            let path = mixture.path().display();
            let case = format!("{path} differs from their sum by {error_db:.1} dB of its level");
            cases.push((NO_SUM, case));
        }
        Ok(cases)
    }
}

/// Finds a mixture file next to `stem`. Training does not read it, but it shows whether the stems add up.
fn mixture_beside(stem: &IndexedFile) -> Option<IndexedFile> {
    let files = find_audio_files(stem.path().parent()?).ok()?;
    let is_mixture = |name: &OsStr| name.eq_ignore_ascii_case(MIXTURE);
    IndexedFile::open(files.iter().find(|file| file.file_stem().is_some_and(is_mixture))?).ok()
}

fn is_lossless(file: &IndexedFile) -> bool {
    let extension = file.path().extension().unwrap_or_default();
    ["wav", "flac", "aif", "aiff"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}
