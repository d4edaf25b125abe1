//! A training loop of your own, built from Consort's public parts. It fits a polynomial to a sine.
//!
//! `cargo run -p consort-examples --bin own_loop -- RUN [DEVICES]`. Running it again resumes.
#![allow(clippy::print_stdout)]

use std::{env, path::PathBuf};

use anyhow::Context;
use candle_core::{Device, Tensor};
use consort_data::{Key, RandomSampler, Sampler};
use consort_ops::{Initializer, Parameters, Tape, linear};
use consort_train::{Accumulator, CheckpointStore, Loss, Progress, ScheduleName, Settings};

const STEPS: u64 = 400;

/// Each key seeds one random `x`, which gives the inputs `[1, x, x², x³]` and the target `sin(2x)`.
fn examples(keys: &[Key]) -> candle_core::Result<(Tensor, Tensor)> {
    let numbers = keys.iter().map(|key| 2.0 * fastrand::Rng::with_seed(key.value()).f32() - 1.0);
    let powers = numbers.clone().flat_map(|x| [1.0, x, x * x, x * x * x]);
    let sines = Tensor::from_iter(numbers.map(|x| (2.0 * x).sin()), &Device::Cpu)?;
    Ok((Tensor::from_iter(powers, &Device::Cpu)?.reshape(((), 4))?, sines.unsqueeze(1)?))
}

fn main() -> anyhow::Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).context("usage: own_loop RUN [DEVICES]")?);
    let mut settings = Settings::default();
    settings.schedule.name = ScheduleName::Cosine;
    let mut dist = consort_dist::Settings::default();
    dist.devices = env::args().nth(2).map_or(Ok(1), |count| count.parse())?;

    Ok(consort_dist::launch(&dist, |world| {
        let mut parameters = Parameters::new();
        let weight =
            Initializer::new(&mut parameters, 0, &Device::Cpu).layer_weight("weight", &[1, 4])?;
        let mut optimizer = settings.optimizer.build(&parameters)?;
        let (schedule, sampler) = (settings.schedule.build(STEPS), RandomSampler::new(0, 32, 8)?);

        let (store, mut progress) = (CheckpointStore::of_run(&folder), Progress::default());
        if let Some(checkpoint) = store.last()? {
            parameters.load(&checkpoint.weights()?)?;
            optimizer.restore(&parameters, &checkpoint.optimizer_state()?)?;
            progress = checkpoint.progress().clone();
        }
        for step in progress.step + 1..=STEPS {
            world.announce(step, "training");
            let plan = sampler.plan(step);
            let micro_batches = plan.share(world.rank(), world.world_size());
            let mut accumulator = Accumulator::ordered(world, micro_batches.len())?;
            for keys in micro_batches {
                let ((powers, sines), tape) = (examples(keys)?, Tape::recording());
                let guesses = linear(&tape.trace(&powers)?, &tape.trace(&weight)?)?;
                let error = guesses.map(|guesses| (guesses - sines)?.sqr()?.mean_all())?;
                accumulator.add(Loss::mean_of(error, keys.len()))?;
            }
            let reduced = accumulator.reduce(None, &parameters, world, Some(1.0))?;
            // There are no gradients if any rank had NaN or infinite values, so all ranks skip the step.
            if let Some(gradients) = reduced.gradients {
                optimizer.step(gradients, 0.1 * schedule.factor(step))?;
            }
            progress.step = step;
            if step % 100 == 0 && world.rank() == 0 {
                store.save(&progress, &parameters, &optimizer, "")?;
                store.prune(2)?;
                println!("step {step}: loss {:.6}", reduced.loss);
            }
        }
        Ok(())
    })?)
}
