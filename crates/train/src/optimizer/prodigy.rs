//! Prodigy (Mishchenko and Defazio, 2024), with the options of the authors' `prodigyopt`.
//!
//! Prodigy is Adam with the learning rate `lr * d`, where `d` is a lower bound on the distance from the initial weights
//! `w0` to the solution. With weighted sums over the steps, `d = sum(dot(grad, w0 - w)) / l1_norm(sum(grad))`.

use std::collections::BTreeMap;

use candle_core::{Device, Tensor, Var};
use consort_dist::Collective;
use consort_ops::{Elements, Parameters, Tally, UpdateRule, Weights, update_in_place};

use super::{Adam, Groups, Optimizer, OptimizerSettings, State};
use crate::{
    Error, Result, StepGradients,
    exchange::{Float, combine},
};

const ESTIMATE: &str = "estimate";

pub(super) struct Prodigy {
    adam: Adam,
    settings: OptimizerSettings,
    groups: Groups,
    state: State,
    estimate: Estimate,
}

#[derive(Clone, Copy)]
struct Estimate {
    /// The initial `d`. The running sums are divided by it, since they would be tiny otherwise.
    first: f64,
    d: f64,
    /// The largest estimate of `d` so far. `d` itself may be smaller if `growth_rate` limits its growth.
    largest: f64,
    travelled: f64,
    updates: u64,
}

impl Estimate {
    fn new(settings: &OptimizerSettings) -> Self {
        let d = settings.d0.unwrap_or(1e-6);
        Self { first: d, d, largest: d, travelled: 0.0, updates: 0 }
    }

    fn raise(&mut self, candidate: f64, growth_rate: Option<f64>) {
        self.largest = self.largest.max(candidate);
        // The first increase ignores `growth_rate`, since the initial value is only a guess.
        let base = if self.d == self.first { self.d.max(candidate) } else { self.d };
        self.d = growth_rate.map_or(self.largest, |rate| self.largest.min(base * rate));
    }
}

impl Prodigy {
    pub(super) fn new(settings: &OptimizerSettings, groups: Groups) -> Self {
        if settings.lr < 0.1 {
            let lr = settings.lr;
            tracing::warn!("optimizer.lr = {lr} scales down prodigy's own step size; 1 is usual");
        }
        let (adam, estimate) = (Adam::new(settings), Estimate::new(settings));
        Self {
            adam,
            settings: settings.clone(),
            groups,
            state: State::new(settings.name),
            estimate,
        }
    }
}

impl Optimizer for Prodigy {
    fn step(&mut self, gradients: StepGradients, lr: f64) -> Result<()> {
        let Self { adam, settings, groups, state, estimate } = self;
        let Estimate { first, d, updates, .. } = *estimate;
        let mut rate = d * lr;
        if settings.use_bias_correction == Some(true) {
            let corrections = adam.corrections(updates + 1);
            rate *= corrections[1].sqrt() / corrections[0];
        }
        let sums_kept = settings.beta3.unwrap_or(adam.betas[1].sqrt());
        let mut rule = Accumulate {
            kept: [adam.betas[0], adam.betas[1], sums_kept],
            added: [
                d * (1.0 - adam.betas[0]),
                d * d * (1.0 - adam.betas[1]),
                d / first * if settings.safeguard_warmup == Some(true) { d } else { rate },
            ],
            l2: 0.0,
        };

        let (mut reached, mut terms, sharers) = (Vec::new(), Vec::new(), gradients.sharers);
        gradients.consume(|parameter, gradient| {
            let (weight, (lr_factor, decay)) = (&parameter.var, groups.of(&parameter.name));
            if lr * lr_factor == 0.0 {
                return Ok(());
            }
            let (slots, (l2, kept)) = (state.of(&parameter.name), adam.decay.terms(decay, rate));
            let start = slots.get_or("p0", || Var::from_tensor(&weight.detach()))?;
            let (moments, sum) = (Adam::moments(slots, weight)?, slots.get("s", weight)?);
            (slots.updates, rule.l2) = (slots.updates + 1, l2);
            let read = [&gradient, weight.as_tensor(), start.as_tensor()];
            let sums = update_in_place(&rule, [&moments.first, &moments.second, &sum], read)?;
            terms.push((parameter.name.clone(), sums));
            reached.push((weight.clone(), moments, 1.0 - kept));
            Ok(())
        })?;
        let [travelled, norm] = totals(sharers, terms)?;
        if norm == 0.0 {
            return Ok(());
        }

        estimate.travelled = estimate.travelled * sums_kept + d / first * rate * travelled;
        let candidate = settings.d_coef.unwrap_or(1.0) * estimate.travelled / norm;
        estimate.raise(candidate, settings.growth_rate);
        estimate.updates += 1;
        // With `beta1 = 0`, `prodigyopt` scales the gradient by the new `d` instead of the old one.
        let size = if adam.betas[0] == 0.0 { rate * estimate.d / d } else { rate };
        for (weight, moments, shrinkage) in reached {
            let step = Step { size, shrinkage, eps: estimate.d * adam.eps };
            let read = [moments.first.as_tensor(), moments.second.as_tensor()];
            update_in_place(&step, [&weight], read)?;
        }
        Ok(())
    }

    fn is_shardable(&self) -> bool {
        true
    }

    fn state(&self) -> Result<Weights> {
        let Estimate { first, d, largest, travelled, updates } = self.estimate;
        let estimate = Tensor::new(&[first, d, largest, travelled, updates as f64], &Device::Cpu)?;
        let mut state = self.state.save()?;
        state.insert(ESTIMATE.to_owned(), estimate);
        Ok(state)
    }

    fn restore(&mut self, parameters: &Parameters, state: &Weights) -> Result<()> {
        self.state.restore(parameters, state)?;
        let saved = state.get(ESTIMATE).and_then(|estimate| estimate.to_vec1::<f64>().ok());
        self.estimate = match saved.as_deref() {
            Some(&[first, d, largest, travelled, updates]) => {
                Estimate { first, d, largest, travelled, updates: updates as u64 }
            }
            None if state.is_empty() => Estimate::new(&self.settings),
            _ => {
                let problem = format!("the saved state of prodigy lacks its `{ESTIMATE}`");
                return Err(Error::SavedState { problem });
            }
        };
        Ok(())
    }
}

/// Adds up each parameter's two sums in the order of the names, whichever rank has that parameter.
fn totals(sharers: &dyn Collective, terms: Vec<(String, [Tally; 2])>) -> Result<[f64; 2]> {
    let values = Tally::read(&Vec::from_iter(terms.iter().flat_map(|(_, sums)| sums)))?;
    let pairs = values.as_chunks::<2>().0.iter().map(|pair| pair.map(Float::new));
    let local = Vec::from_iter(terms.into_iter().map(|(name, _)| name).zip(pairs));
    let totals = combine(sharers, &local, |ranks| {
        let by_name = BTreeMap::from_iter(ranks.into_iter().flatten());
        [0, 1].map(|index| Float::new(by_name.values().map(|sums| sums[index].get()).sum()))
    })?;
    Ok(totals.map(Float::get))
}

/// Adds the gradient to both moments and to the sum `s`. Returns `[grad * (w0 - w), abs(s)]`, whose sums estimate `d`.
struct Accumulate {
    kept: [f64; 3],
    added: [f64; 3],
    l2: f64,
}

impl UpdateRule<3, 3, 2> for Accumulate {
    #[inline(always)]
    fn apply<T: Elements>(&self, changed: &mut [T; 3], read: [T; 3]) -> [T; 2] {
        let ([first, second, sum], [gradient, weight, start]) = (changed, read);
        let gradient = gradient + weight * self.l2;
        *first = *first * self.kept[0] + gradient * self.added[0];
        *second = *second * self.kept[1] + gradient * self.added[1] * gradient;
        *sum = *sum * self.kept[2] + gradient * self.added[2];
        [gradient * (start - weight), sum.abs()]
    }
}

struct Step {
    size: f64,
    shrinkage: f64,
    eps: f64,
}

impl UpdateRule<1, 2> for Step {
    #[inline(always)]
    fn apply<T: Elements>(&self, [weight]: &mut [T; 1], [first, second]: [T; 2]) -> [T; 0] {
        let shrunk = *weight - *weight * self.shrinkage;
        *weight = shrunk - first * self.size / (second.sqrt() + self.eps);
        []
    }
}
