//! Timing the loader, stage by stage.

use std::time::Instant;

use consort_augment::{Pipeline, Transform};
use consort_data::{Dataset, Key, TimeSpent};
use ndarray::Array2;

use super::{Finding, FindingKind};
use crate::{
    Result,
    costs::{Costs, Meter},
    separation::{dataset::MIXTURE, task::Separation},
};

const BATCH: usize = 4;
const WARM_UP_STEPS: u64 = 4;
const TIMED_STEPS: u64 = 250;

/// Runs the real loader until `deadline`, or for a thousand examples.
pub(super) fn measure(
    task: &Separation,
    deadline: Instant,
    findings: &mut Vec<Finding>,
) -> Result<Costs> {
    let (mixtures, seed) = (&task.mixtures, task.model.config().trainer.train.seed);
    let steps = task.load((BATCH, BATCH), 1..=WARM_UP_STEPS + TIMED_STEPS, (0, 1))?;
    let mut warm_up = Costs::default();
    for (step, loaded) in (1..).zip(steps) {
        if let Err(error) = loaded {
            let message = format!("training would stop after a while: {error}");
            findings.push(Finding { kind: FindingKind::BadFile, message });
            break;
        }
        if Instant::now() >= deadline {
            break;
        }
        if step == WARM_UP_STEPS {
            warm_up = std::mem::take(&mut mixtures.costs());
        }
    }
    let mut costs = std::mem::take(&mut *mixtures.costs());
    if costs.examples < warm_up.examples {
        costs.add(warm_up);
    }

    let Ok(example) = mixtures.example(Key::new(seed, 1, 0)) else { return Ok(costs) };
    let on_stems = mixtures.augmenter.on_stems.iter().map(|(stem, it)| (stem.as_str(), it));
    for (stem, effects) in on_stems.chain([(MIXTURE, &mixtures.augmenter.on_mixture)]) {
        add_undrawn(effects, stem, &example.mixture, &mut costs);
    }
    Ok(costs)
}

/// Times each effect that was too rare to come up, and counts it by its probability.
fn add_undrawn(effects: &Pipeline, stem: &str, audio: &Array2<f32>, costs: &mut Costs) {
    for (name, probability, alone) in effects.each_alone() {
        let is_group = ["one_of", "some_of"].contains(&name);
        if is_group || costs.stages.contains_key(&(name, stem.to_owned())) {
            continue;
        }
        let (mut audio, mut meter) = (audio.clone(), Meter::start());
        if alone.apply(&alone.draw(0), &mut audio).is_ok() {
            meter.lap(name, stem);
        }
        let uses = probability * costs.examples as f64;
        costs.stages.extend(meter.costs.stages.into_iter().map(|(stage, time)| {
            (stage, TimeSpent { cpu: time.cpu.mul_f64(uses), wall: time.wall.mul_f64(uses) })
        }));
    }
}
