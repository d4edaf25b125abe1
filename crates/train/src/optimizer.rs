//! Optimizers: what turns a step's gradients into new weights.

use std::collections::{BTreeMap, btree_map::Entry};

use candle_core::{DType, Device, Tensor, Var};
use consort_ops::{AdamMoments, AdamStep, Parameters, WeightDecay, Weights, adam_update};

use crate::{OptimizerName, OptimizerSettings, Result, StepGradients};

/// A rule for updating weights, whose state can be saved.
pub trait Optimizer {
    /// Updates the parameters that `gradients` cover, at the learning rate `lr`.
    fn step(&mut self, gradients: StepGradients, lr: f64) -> Result<()>;

    /// All that [`Optimizer::restore`] needs to go on exactly.
    fn state(&self) -> Result<Weights>;

    /// Takes up a saved state, for these parameters.
    fn restore(&mut self, parameters: &Parameters, state: &Weights) -> Result<()>;
}

/// Adam and AdamW, as in PyTorch.
#[derive(Debug)]
pub struct Adam {
    settings: OptimizerSettings,
    by_parameter: BTreeMap<String, ParameterState>,
}

#[derive(Debug)]
struct ParameterState {
    moments: AdamMoments,
    /// Its own count, since a step need not reach every parameter.
    updates: u64,
}

/// What a saved state appends to a parameter's name. These are PyTorch's names.
const STATE_SUFFIXES: [&str; 3] = ["exp_avg", "exp_avg_sq", "step"];

impl Adam {
    /// Adam or AdamW, as `settings` name it.
    pub fn new(settings: &OptimizerSettings) -> Self {
        Self { settings: settings.clone(), by_parameter: BTreeMap::new() }
    }
}

impl Optimizer for Adam {
    fn step(&mut self, gradients: StepGradients, lr: f64) -> Result<()> {
        let OptimizerSettings { name, betas, eps, weight_decay, .. } = self.settings;
        let weight_decay = match name {
            OptimizerName::Adam => WeightDecay::Coupled(weight_decay.unwrap_or(0.0)),
            OptimizerName::AdamW => WeightDecay::Decoupled(weight_decay.unwrap_or(0.01)),
        };
        gradients.consume(|parameter, gradient| {
            let state = match self.by_parameter.entry(parameter.name.clone()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let moments = AdamMoments::zeros_like(&parameter.var)?;
                    entry.insert(ParameterState { moments, updates: 0 })
                }
            };
            state.updates += 1;
            let mut step = AdamStep::new(state.updates, lr);
            (step.betas, step.epsilon, step.weight_decay) = (betas, eps, weight_decay);
            Ok(adam_update(&parameter.var, &state.moments, &gradient, &step)?)
        })
    }

    fn state(&self) -> Result<Weights> {
        let mut state = Weights::new();
        for (name, ParameterState { moments, updates }) in &self.by_parameter {
            let updates = Tensor::new(*updates as i64, &Device::Cpu)?;
            let tensors = [moments.first.detach(), moments.second.detach(), updates];
            state.extend(
                STATE_SUFFIXES.map(|suffix| format!("{name}.{suffix}")).into_iter().zip(tensors),
            );
        }
        Ok(state)
    }

    fn restore(&mut self, parameters: &Parameters, state: &Weights) -> Result<()> {
        self.by_parameter.clear();
        for parameter in parameters.trainable() {
            let saved =
                STATE_SUFFIXES.map(|suffix| state.get(&format!("{}.{suffix}", parameter.name)));
            // No step has reached a parameter that has no state.
            let [Some(first), Some(second), Some(updates)] = saved else { continue };
            let var = |saved: &Tensor| Var::from_tensor(&saved.to_device(parameter.var.device())?);
            let moments = AdamMoments { first: var(first)?, second: var(second)? };
            let updates = updates.to_dtype(DType::I64)?.to_scalar::<i64>()? as u64;
            self.by_parameter.insert(parameter.name.clone(), ParameterState { moments, updates });
        }
        Ok(())
    }
}
