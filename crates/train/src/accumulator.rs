//! From micro-batch losses to the one set of gradients, and the one verdict, of a step.

use candle_core::{DType, Tensor};
use consort_dist::Collective;
use consort_ops::{Gradients, Parameter, Parameters, scaled, sum_of_squares};
use serde::{Deserialize, Serialize};

use crate::{
    Loss, Result,
    exchange::{Float, gather},
};

/// Sums one rank's gradients over a step. Each step makes its own, so none can be left over.
#[derive(Debug, Default)]
pub struct Accumulator {
    gradients: Gradients,
    loss: f64,
    weight: f64,
    examples: usize,
}

/// What the ranks tell each other before they sum their gradients.
#[derive(Serialize, Deserialize)]
struct Totals {
    loss: Float,
    weight: Float,
    examples: usize,
    has_gradient: Vec<bool>,
}

/// A step over the whole global batch. It is the same on every rank.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reduced {
    /// The weighted mean of the losses.
    pub loss: f64,
    /// The L2 norm of its gradient, before clipping.
    pub grad_norm: f64,
    /// The examples of all ranks.
    pub examples: usize,
    /// The ranks whose own loss is not finite.
    pub non_finite_ranks: Vec<usize>,
    /// The gradients; `None` if they or the loss are not finite, so that they cannot be applied.
    pub gradients: Option<StepGradients>,
}

impl Accumulator {
    /// An accumulator for a new step.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs the backward pass of one micro-batch.
    pub fn add(&mut self, loss: Loss) -> Result<()> {
        let value = loss.value.detach();
        self.loss += loss.factor * value.to_dtype(DType::F64)?.reshape(())?.to_scalar::<f64>()?;
        self.weight += loss.weight;
        self.examples += loss.examples;
        let gradients = loss.value.backward_from(&(value.ones_like()? * loss.factor)?)?;
        Ok(self.gradients.accumulate(gradients)?)
    }

    /// Sums over the ranks, divides by the global weight, and limits the norm to `max_norm`.
    pub fn reduce(
        mut self,
        parameters: &Parameters,
        collective: &dyn Collective,
        max_norm: Option<f64>,
    ) -> Result<Reduced> {
        let own: Vec<_> =
            parameters.trainable().map(|each| self.gradients.take(&each.var)).collect();
        let totals = Totals {
            loss: Float::new(self.loss),
            weight: Float::new(self.weight),
            examples: self.examples,
            has_gradient: own.iter().map(Option::is_some).collect(),
        };
        let ranks = gather(collective, &totals)?;

        let (mut reached, mut sums) = (Vec::new(), Vec::new());
        for (index, (parameter, gradient)) in parameters.trainable().zip(own).enumerate() {
            if ranks.iter().any(|rank| rank.has_gradient.get(index) == Some(&true)) {
                sums.push(gradient.map_or_else(|| parameter.var.zeros_like(), Ok)?);
                reached.push(parameter.clone());
            }
        }
        collective.all_reduce(&mut sums)?;

        let weight: f64 = ranks.iter().map(|rank| rank.weight.get()).sum();
        let loss = ranks.iter().map(|rank| rank.loss.get()).sum::<f64>() / weight;
        let squares: f64 = sums.iter().map(sum_of_squares).sum::<candle_core::Result<_>>()?;
        let grad_norm = squares.sqrt() / weight;
        // The small term is PyTorch's.
        let clip = max_norm.map_or(1.0, |max_norm| (max_norm / (grad_norm + 1e-6)).min(1.0));
        // Optimizers square gradients in single precision, so the squares must be finite too.
        let is_finite = loss.is_finite() && ((grad_norm * clip) as f32).powi(2).is_finite();

        let gradients = StepGradients { parameters: reached, sums, factor: clip / weight };
        let examples = ranks.iter().map(|rank| rank.examples).sum();
        let non_finite_ranks =
            (0..ranks.len()).filter(|&rank| !ranks[rank].loss.get().is_finite()).collect();
        Ok(Reduced {
            loss,
            grad_norm,
            examples,
            non_finite_ranks,
            gradients: is_finite.then_some(gradients),
        })
    }
}

/// The finite, averaged and clipped gradients of one step.
///
/// [`Optimizer::step`](crate::Optimizer::step) takes them by value and they cannot be cloned, so
/// they reach no later step:
///
/// ```
/// use consort_train::{Optimizer, Result, StepGradients};
///
/// fn update(optimizer: &mut dyn Optimizer, gradients: StepGradients) -> Result<()> {
///     optimizer.step(gradients, 1e-3)
/// }
/// ```
///
/// ```compile_fail,E0382
/// use consort_train::{Optimizer, Result, StepGradients};
///
/// fn update(optimizer: &mut dyn Optimizer, gradients: StepGradients) -> Result<()> {
///     optimizer.step(gradients, 1e-3)?;
///     optimizer.step(gradients, 1e-3)
/// }
/// ```
///
/// ```compile_fail,E0599
/// use consort_train::{Optimizer, Result, StepGradients};
///
/// fn update(optimizer: &mut dyn Optimizer, gradients: StepGradients) -> Result<()> {
///     optimizer.step(gradients.clone(), 1e-3)
/// }
/// ```
#[derive(Debug)]
#[must_use = "gradients change nothing until an optimizer takes them"]
pub struct StepGradients {
    parameters: Vec<Parameter>,
    sums: Vec<Tensor>,
    /// Applied to one sum at a time, which is then still in cache for its update.
    factor: f64,
}

impl StepGradients {
    /// Hands over each parameter that the step reached, with its gradient.
    pub fn consume(self, mut update: impl FnMut(&Parameter, Tensor) -> Result<()>) -> Result<()> {
        let mut pairs = self.parameters.iter().zip(self.sums);
        pairs.try_for_each(|(parameter, sum)| update(parameter, scaled(&sum, self.factor)?))
    }
}
