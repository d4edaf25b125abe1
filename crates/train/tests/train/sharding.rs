//! Each rank keeps only its share of the optimizer's state and the EMA, and that changes no bit.

use std::{fs, ops::Range, path::Path, sync::Mutex, thread, time::Duration};

use candle_core::{Device, Tensor};
use consort_dist::Collective;
use consort_ops::{Initializer, Parameters, Tape, Traced, Weights, linear};
use consort_train::{
    Accumulator, Batches, Loss, Metrics, Optimizer, OptimizerName, Pass, Result, Settings, Share,
    StepBatches, StepGradients, Task, TaskResult, Trainer,
};
use tempfile::tempdir;

use crate::{
    ranks::on_each_rank,
    regression::{logged, settings},
};

const WIDTH: usize = 6;
const MICRO_BATCHES: usize = 7;

/// A stack of linear layers. Each micro-batch skips other layers, and all skip the last.
struct Stack {
    parameters: Parameters,
    slow_micro_batch: Option<usize>,
}

fn share_of(rank: usize, world_size: usize) -> Range<usize> {
    rank * MICRO_BATCHES / world_size..(rank + 1) * MICRO_BATCHES / world_size
}

impl Stack {
    fn new() -> Self {
        let mut parameters = Parameters::new();
        let mut init = Initializer::new(&mut parameters, 3, &Device::Cpu);
        for layer in 0..12 {
            init.layer_weight(&format!("layer.{layer:02}"), &[WIDTH, WIDTH]).unwrap();
        }
        Self { parameters, slow_micro_batch: None }
    }

    fn error(&self, tape: &Tape, index: usize) -> candle_core::Result<Traced> {
        let inputs = Tensor::from_iter(
            (0..WIDTH).map(|at| ((index * WIDTH + at) as f32).sin()),
            &Device::Cpu,
        )?;
        let mut state = tape.trace(&inputs.unsqueeze(0)?)?;
        for (layer, weight) in self.parameters.iter().enumerate().take(11) {
            if !(layer + index).is_multiple_of(3) {
                state = state.add(&linear(&state, &tape.trace(&weight.var)?)?)?;
            }
        }
        state.map(|state| state.sqr()?.mean_all())
    }

    fn values(&self) -> Vec<Vec<Vec<f32>>> {
        self.parameters.iter().map(|weight| weight.var.to_vec2().unwrap()).collect()
    }
}

impl Task for Stack {
    type Batch = usize;

    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn batches(&self, share: Share) -> TaskResult<Batches<'_, usize>> {
        let local = share_of(share.rank, share.world_size);
        Ok(Box::new(
            share.steps.map(move |step| Ok(StepBatches::new(local.clone().collect(), step))),
        ))
    }

    fn loss(&self, pass: &Pass, &index: &usize) -> TaskResult<Loss> {
        if self.slow_micro_batch == Some(index) {
            thread::sleep(Duration::from_millis(400));
        }
        Ok(Loss::mean_of(self.error(pass, index)?, 1 + index % 2))
    }

    fn optional(&self) -> Vec<String> {
        vec!["layer.11".into()]
    }

    fn validation_items(&self) -> usize {
        2
    }

    fn score(&self, item: usize) -> TaskResult<Metrics> {
        let error = self.error(&Tape::inference(), item)?.detach().to_scalar::<f32>()?;
        Ok([("loss".to_owned(), error.into())].into())
    }
}

/// An optimizer that records the most elements of state that it has held.
struct Watched<'a> {
    inner: Box<dyn Optimizer>,
    is_shardable: bool,
    most: &'a Mutex<usize>,
}

impl Watched<'_> {
    fn note(&self) -> Result<()> {
        let (state, mut most) = (self.inner.state()?, self.most.lock().unwrap());
        *most = state
            .values()
            .filter(|tensor| tensor.rank() == 2)
            .map(Tensor::elem_count)
            .sum::<usize>()
            .max(*most);
        Ok(())
    }
}

impl Optimizer for Watched<'_> {
    fn step(&mut self, gradients: StepGradients, lr: f64) -> Result<()> {
        self.inner.step(gradients, lr).and_then(|()| self.note())
    }

    fn is_shardable(&self) -> bool {
        self.is_shardable && self.inner.is_shardable()
    }

    fn state(&self) -> Result<Weights> {
        self.inner.state()
    }

    fn restore(&mut self, parameters: &Parameters, state: &Weights) -> Result<()> {
        self.inner.restore(parameters, state).and_then(|()| self.note())
    }
}

/// Trains two steps on each number of ranks in turn. Returns the last checkpoint's tensor files, the logged numbers, and
/// the most optimizer state that a rank held.
fn train(
    name: OptimizerName,
    is_shardable: bool,
    world_sizes: [usize; 3],
) -> (Vec<Vec<u8>>, Vec<serde_json::Value>, usize) {
    let (run, most) = (tempdir().unwrap(), Mutex::new(0));
    for (world_size, steps) in world_sizes.into_iter().zip([2, 4, 6]) {
        let mut settings = settings(steps, 2);
        (settings.optimizer.name, settings.optimizer.grad_clip, settings.ema.decay) =
            (name, 0.5, 0.8);
        settings.optimizer.momentum = (name == OptimizerName::Sgd).then_some(0.9);
        on_each_rank(world_size, |world| {
            let task = Stack::new();
            let optimizer = Watched {
                inner: settings.optimizer.build(&task.parameters).unwrap(),
                is_shardable,
                most: &most,
            };
            Trainer::new(&task, &settings, run.path())
                .optimizer(optimizer)
                .collective(&world)
                .run()
                .unwrap();
        });
    }
    let read =
        |file| fs::read(run.path().join(format!("checkpoints/step-6/{file}.safetensors"))).unwrap();
    let numbers = [("step", "/loss"), ("step", "/grad_norm"), ("validation", "/metrics")];
    let numbers = numbers.map(|(event, pointer)| logged(run.path(), event, pointer)).concat();
    (["model", "optimizer", "average"].map(read).into(), numbers, most.into_inner().unwrap())
}

#[test]
fn every_optimizer_gives_one_ranks_bytes_from_a_share_of_its_state() {
    use OptimizerName::*;
    for name in [Adam, AdamW, Sgd, RAdam, RmsProp, Muon, Prodigy] {
        let (files, numbers, whole) = train(name, true, [1; 3]);
        for (is_shardable, world_sizes) in [(true, [4; 3]), (true, [3, 1, 13]), (false, [2, 5, 3])]
        {
            let found = train(name, is_shardable, world_sizes);
            assert_eq!(found.1, numbers, "{name} on {world_sizes:?}");
            assert!(found.0 == files, "{name} on {world_sizes:?}");
            assert_eq!(found.2, if world_sizes == [4; 3] { whole * 3 / 11 } else { whole });
        }
    }
}

#[test]
fn a_loop_of_ones_own_gives_one_ranks_bits() {
    let weights_on = |world_size| {
        on_each_rank(world_size, |world| {
            let (task, local) = (Stack::new(), share_of(world.rank(), world_size));
            let mut optimizer = Settings::default().optimizer.build(&task.parameters).unwrap();
            for _ in 0..5 {
                let mut accumulator = Accumulator::ordered(&world, local.len()).unwrap();
                for index in local.clone() {
                    accumulator
                        .add(Loss::mean_of(task.error(&Tape::recording(), index).unwrap(), 1))
                        .unwrap();
                }
                let reduced = accumulator.reduce(None, &task.parameters, &world, None).unwrap();
                optimizer.step(reduced.gradients.unwrap(), 0.1).unwrap();
            }
            task.values()
        })
    };
    assert_eq!(weights_on(3), vec![weights_on(1).remove(0); 3]);
}

#[test]
fn the_log_and_the_report_name_a_straggler() {
    let folder = tempdir().unwrap();
    let run: &Path = folder.path();
    on_each_rank(3, |world| {
        let task = Stack { slow_micro_batch: Some(2), ..Stack::new() };
        Trainer::new(&task, &settings(3, 3), run).collective(&world).run().unwrap();
    });
    assert_eq!(logged(run, "step", "/straggler"), [1; 3]);
    assert_eq!(logged(run, "step", "/ranks/2/micro_batches"), [3.0; 3]);
    assert!(logged(run, "step", "/ranks/1/compute").iter().all(|secs| secs.as_f64() >= Some(0.4)));
    let report = fs::read_to_string(run.join("report.html")).unwrap();
    assert!(report.contains("rank 1 is a straggler") && report.contains("<th>Data wait</th>"));
}
