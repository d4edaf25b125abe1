//! Short runs of small models on synthesised songs, through the recipes that `consort train` calls.

use std::{
    cell::Cell,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use consort_dist::{Collective, Solo};
use consort_job::{
    Job,
    config::{Layer, Purpose},
};
use consort_models::FAMILIES;
use consort_recipes::separation;
use consort_train::{Event, Metrics};

use super::{Setup, counts::Counts};

const RATE: u32 = 16_000;
/// The folders of the songs for training and for validation.
pub(super) const SONGS: [&str; 2] = ["train", "valid"];
const COMMON: &str = "stems.names=drums,bass audio.sample_rate=16000 audio.chunk_size=3968 \
    batch.global=4 batch.micro=2 loss.group=2 optimizer.lr=0.001 optimizer.grad_clip=1 train.steps=20 \
    inference.batch_size=4 inference.num_overlap=1";

/// The `key=value` settings of a small model of `family`, separated by spaces.
pub(super) fn settings_of(family: &str) -> Result<String> {
    let family = FAMILIES.iter().find(|it| it.name == family).context("there is no such family")?;
    let model: serde_json::Value = family.test_cases[0].parse()?;
    let target = if family.has_one_stem { " stems.target=bass" } else { "" };
    Ok(format!("{COMMON}{target} model={model} loss.names={}", family.test_loss))
}

pub(super) struct Runs<'a> {
    pub(super) setup: &'a Setup,
    pub(super) scratch: &'a Path,
    count: Cell<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum On {
    Cpu,
    Gpu,
}

/// The results of one call of `train`. For a resumed run, they cover only the new steps.
#[derive(Default)]
pub(super) struct Outcome {
    pub(super) losses: Vec<f64>,
    /// The scores of the last validation.
    pub(super) scores: Metrics,
    /// The kernel launches and copies of the third step, if this system counts them.
    pub(super) counts: Option<Counts>,
}

impl<'a> Runs<'a> {
    pub(super) fn new(setup: &'a Setup, scratch: &'a Path) -> Result<Self> {
        let stems = ["drums", "bass"].map(String::from);
        separation::synthesize_songs(&scratch.join(SONGS[0]), 0..4, &stems, RATE, 2)?;
        separation::synthesize_songs(&scratch.join(SONGS[1]), 9..10, &stems, RATE, 1)?;
        Ok(Self { setup, scratch, count: Cell::new(0) })
    }

    pub(super) fn new_folder(&self) -> PathBuf {
        self.count.set(self.count.get() + 1);
        self.scratch.join(format!("run-{}-{}", std::process::id(), self.count.get()))
    }

    /// A job for a small separator of `family`. `settings` are `key=value` pairs separated by spaces.
    pub(super) fn config(&self, family: &str, on: On, settings: &str) -> Result<Box<dyn Job>> {
        let base = Layer::flag("the check", "model.type", family)?;
        self.job(base, SONGS, on, &[&settings_of(family)?, settings])
    }

    /// `data` names the training and validation data in the scratch folder. `lines` hold `key=value` settings.
    pub(super) fn job(
        &self,
        base: Layer,
        data: [&str; 2],
        on: On,
        lines: &[&str],
    ) -> Result<Box<dyn Job>> {
        let device = if on == On::Gpu { "runtime.device=cuda" } else { "runtime.device=cpu" };
        let mut layers = vec![base];
        for (key, name) in ["data.train", "data.valid"].into_iter().zip(data) {
            layers.push(Layer::flag("the check", key, [self.scratch.join(name)])?);
        }
        for line in [device].iter().chain(lines) {
            layers.push(Layer::assignments(&Vec::from_iter(line.split_whitespace()))?);
        }
        Ok(consort_recipes::all(Default::default()).job(&layers, Purpose::Training)?.into_config())
    }

    pub(super) fn train(&self, family: &str, on: On, settings: &str) -> Result<Outcome> {
        train(&*self.config(family, on, settings)?, &self.new_folder(), &Solo, |_| {})
    }
}

pub(super) fn train(
    job: &dyn Job,
    folder: &Path,
    world: &dyn Collective,
    mut watch: impl FnMut(&Event) + Send,
) -> Result<Outcome> {
    let (mut outcome, mut counts) = (Outcome::default(), Vec::new());
    let mut observer = |event: &Event| {
        watch(event);
        match event {
            Event::Step(record) => {
                outcome.losses.push(record.loss);
                counts.extend(Counts::now());
            }
            Event::Validated { record, .. } => outcome.scores = record.metrics.clone(),
            _ => {}
        }
    };
    job.runtime().run(world, || job.train(folder, None, world, &mut observer))?;
    outcome.counts = counts.get(1..3).map(|steps| steps[1].since(steps[0]));
    Ok(outcome)
}

/// Fails unless two runs' losses agree within the relative tolerance `bound`. Describes the largest difference.
pub(super) fn compare(found: &[f64], expected: &[f64], bound: f64) -> Result<String> {
    ensure!(
        found.len() == expected.len() && !found.is_empty(),
        "found {found:?}, expected {expected:?}"
    );
    let mut worst = 0f64;
    for ((found, expected), step) in found.iter().zip(expected).zip(1..) {
        let error = (found / expected - 1.0).abs();
        ensure!(error <= bound, "loss {step} is {found}, not {expected} within {bound:e}");
        worst = worst.max(error);
    }
    Ok(format!("{} losses within {worst:.1e}", found.len()))
}

#[cfg(test)]
mod tests {
    use super::compare;

    #[test]
    fn losses_that_differ_are_missing_or_are_nan_fail() {
        assert!(compare(&[1.0, 2.001], &[1.0, 2.0], 1e-3).is_ok());
        for found in [&[1.0, 2.01][..], &[1.0], &[1.0, f64::NAN]] {
            assert!(compare(found, &[1.0, 2.0], 1e-3).is_err(), "{found:?}");
        }
    }
}
