//! A small regression task with injectable failures, and helpers that read its runs.

use std::{fs, path::Path};

use candle_core::{Device, Tensor, Var};
use consort_ops::{Initializer, Parameters, Tape, linear};
use consort_train::{
    Batches, Criterion, Loss, Metrics, Pass, Result, Settings, Share, StepBatches, Summary, Task,
    TaskResult, Trainer,
};
use serde_json::Value;

const FEATURES: usize = 5;

/// Fits a linear map to the sum of its inputs, by mean squared error.
pub(crate) struct Regression {
    parameters: Parameters,
    weight: Var,
    /// A buffer that sums every input, standing in for a running mean.
    total_input: Var,
    /// The sizes of each step's micro-batches.
    pub(crate) split: Vec<usize>,
    pub(crate) steps_with_nan: Vec<u64>,
    /// The step at which the run ends without a chance to save, as if it were killed.
    pub(crate) failing_step: Option<u64>,
    pub(crate) step_without_data: Option<u64>,
    pub(crate) step_without_validation_data: Option<u64>,
    /// The step at which the buffer overflows, though the loss does not.
    pub(crate) overflowing_step: Option<u64>,
    pub(crate) validation_items: usize,
    /// The score after each step, in place of the measured one.
    pub(crate) scripted_scores: Vec<f64>,
    pub(crate) step: std::cell::Cell<u64>,
}

impl Regression {
    pub(crate) fn new() -> Self {
        let mut parameters = Parameters::new();
        let mut init = Initializer::new(&mut parameters, 7, &Device::Cpu);
        let weight = init.layer_weight("weight", &[1, FEATURES]).unwrap();
        let total_input =
            init.buffer("total_input", &Tensor::new(0f32, &Device::Cpu).unwrap()).unwrap();
        init.buffer("mask", &Tensor::new(f32::NEG_INFINITY, &Device::Cpu).unwrap()).unwrap();
        Self {
            parameters,
            weight,
            total_input,
            split: vec![8],
            steps_with_nan: Vec::new(),
            failing_step: None,
            step_without_data: None,
            step_without_validation_data: None,
            overflowing_step: None,
            validation_items: 3,
            scripted_scores: Vec::new(),
            step: 0.into(),
        }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub(crate) fn weight(&self) -> Vec<f32> {
        self.weight.flatten_all().unwrap().to_vec1().unwrap()
    }

    pub(crate) fn total_input(&self) -> f32 {
        self.total_input.to_scalar().unwrap()
    }

    pub(crate) fn train(&self, settings: &Settings, folder: &Path) -> Result<Summary> {
        Trainer::new(self, settings, folder).run()
    }

    fn features(&self, step: u64, slots: std::ops::Range<usize>) -> candle_core::Result<Tensor> {
        let example = |slot: usize| {
            let mut random = fastrand::Rng::with_seed(step << 16 | slot as u64);
            let is_bad = slot == 0 && self.steps_with_nan.contains(&step);
            [(); FEATURES].map(|()| if is_bad { f32::NAN } else { random.f32() - 0.3 })
        };
        Tensor::from_iter(slots.flat_map(example), &Device::Cpu)?.reshape(((), FEATURES))
    }

    fn error(&self, tape: &Tape, inputs: &Tensor) -> candle_core::Result<consort_ops::Traced> {
        let outputs = linear(&tape.trace(inputs)?, &tape.trace(&self.weight)?)?;
        outputs.map(|outputs| (outputs - inputs.sum_keepdim(1)?)?.sqr()?.mean_all())
    }
}

impl Task for Regression {
    type Batch = Tensor;

    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn batches(&self, share: Share) -> TaskResult<Batches<'_, Tensor>> {
        Ok(Box::new(share.steps.map(move |step| {
            if self.step_without_data == Some(step) {
                return Err("the disk with the data went away".into());
            }
            self.step.set(step);
            let first_of = |rank: usize| (rank * self.split.len()).div_ceil(share.world_size);
            let local = (first_of(share.rank)..first_of(share.rank + 1)).map(|index| {
                let start = self.split[..index].iter().sum();
                self.features(step, start..start + self.split[index])
            });
            Ok(StepBatches::new(local.collect::<Result<_, _>>()?, step))
        })))
    }

    fn loss(&self, pass: &Pass, inputs: &Tensor) -> TaskResult<Loss> {
        if self.failing_step == Some(self.step.get()) {
            return Err("the model broke".into());
        }
        let extra =
            if self.overflowing_step == Some(self.step.get()) { f64::INFINITY } else { 0.0 };
        self.total_input.set(&((self.total_input.detach() + inputs.sum_all()?)? + extra)?)?;
        let error = self.error(pass, inputs)?;
        Ok(Loss::mean_of(error.clone(), inputs.dim(0)?).with_term("error", &error.detach()))
    }

    fn inputs(&self, inputs: &Tensor) -> Vec<(String, Tensor)> {
        vec![("features".into(), inputs.clone())]
    }

    fn examples(&self, inputs: &Tensor) -> Vec<String> {
        (0..inputs.dims()[0]).map(|row| format!("row {row}")).collect()
    }

    fn validation_items(&self) -> usize {
        self.validation_items
    }

    fn score(&self, item: usize) -> TaskResult<Metrics> {
        if self.step_without_validation_data == Some(self.step.get()) {
            return Err("the song went away".into());
        }
        let error = self.error(&Tape::inference(), &self.features(0, item..item + 1)?)?;
        let measured = -f64::from(error.detach().to_scalar::<f32>()?);
        let scripted = self.scripted_scores.get((self.step.get() as usize).wrapping_sub(1));
        let score = scripted.copied().unwrap_or(measured);
        Ok(Metrics::from([("score".into(), score), ("item".into(), item as f64)]))
    }

    fn criterion(&self) -> Criterion {
        Criterion::Highest("score".into())
    }
}

/// Validates and saves after every `every` steps.
pub(crate) fn settings(steps: u64, every: u64) -> Settings {
    let mut settings = Settings::default();
    (settings.train.steps, settings.optimizer.lr) = (steps, 0.05);
    (settings.validation.every, settings.checkpoint.every) = (every, every);
    settings
}

/// The value at the JSON `pointer` in each log line of the kind `event`.
pub(crate) fn logged(run: &Path, event: &str, pointer: &str) -> Vec<Value> {
    let log = fs::read_to_string(run.join("metrics.jsonl")).unwrap();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let field = |line: Value| line.pointer(pointer).cloned().unwrap_or_default();
    lines.filter(|line| line["event"] == event).map(field).collect()
}

pub(crate) fn numbers(run: &Path, event: &str, pointer: &str) -> Vec<f64> {
    logged(run, event, pointer).iter().map(|value| value.as_f64().unwrap()).collect()
}

pub(crate) fn checkpoint_names(run: &Path) -> Vec<String> {
    let entries = fs::read_dir(run.join("checkpoints")).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
pub(crate) fn assert_close<T: Copy + Into<f64> + std::fmt::Debug>(found: &[T], expected: &[T]) {
    let is_close = |(&a, &b): (&T, &T)| (a.into() - b.into()).abs() <= 1e-5 * b.into().abs();
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(is_close), "{found:?} is not {expected:?}");
}
