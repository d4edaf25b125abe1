//! Gradient accumulation: sums the micro-batches of all ranks, clips, and checks the step for NaN or infinite values.

use std::{collections::HashMap, fmt, time::Instant};

use candle_core::{Tensor, TensorId};
use consort_dist::{Collective, Solo, SumOrder};
use consort_ops::{Parameter, Parameters, Tally, scaled};

use crate::{
    Error, Loss, Metrics, Result,
    buckets::Buckets,
    exchange::gather,
    partial_sums::PartialSums,
    shards::{self, gather_values},
    totals::{LocalTotals, LossSums, Totals},
};

/// Sums one rank's gradients over a step. Each step makes a new accumulator, so there is no `zero_grad` to forget.
#[derive(Debug, Default)]
pub struct Accumulator {
    gradients: PartialSums,
    micro_batches: Vec<LossSums<Tally>>,
    /// Extra values that must be finite for the step to be applied. Identical on all ranks.
    pub(crate) must_be_finite: Tally,
}

/// A step's loss and gradients over the whole global batch. Identical on all ranks.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reduced<'a> {
    /// The weighted mean of the losses.
    pub loss: f64,
    /// The weighted mean of each named loss term.
    pub terms: Metrics,
    /// The L2 norm of the loss's gradient, before clipping.
    pub grad_norm: f64,
    /// The number of examples on all ranks together.
    pub examples: usize,
    /// The trainable parameters that got no gradient on any rank.
    pub unreached: Vec<String>,
    /// Seconds that this rank waited for the other ranks and the sums.
    pub communication_secs: f64,
    /// The gradients; `None` if they or the loss are NaN or infinite, so that the step must be skipped.
    pub gradients: Option<StepGradients<'a>>,
}

impl Accumulator {
    /// An accumulator that adds micro-batches one after another. Its rounding depends on the number of ranks.
    pub fn new() -> Self {
        Self::default()
    }

    /// An accumulator whose result has the same bits on any number of ranks. All ranks must call it together.
    ///
    /// This rank must add `micro_batches` losses, which come after those of the lower ranks in the global batch.
    pub fn ordered(collective: &dyn Collective, micro_batches: usize) -> Result<Self> {
        Ok(Self::in_order(&SumOrder::new(gather(collective, &micro_batches)?), collective.rank()))
    }

    pub(crate) fn in_order(order: &SumOrder, rank: usize) -> Self {
        Self { gradients: PartialSums::new(order, rank), ..Self::default() }
    }

    /// Runs the backward pass of one micro-batch.
    pub fn add(&mut self, loss: Loss) -> Result<()> {
        self.micro_batches.push(LossSums::of(&loss)?);
        loss.backward(|variable, gradient| self.gradients.add(variable, gradient))?;
        self.gradients.next_micro_batch();
        Ok(())
    }

    /// Sums the gradients over all ranks, divides them by the total loss weight, and clips their norm to `max_norm`.
    ///
    /// Give the `last` micro-batch's loss here instead of to `add`, to overlap the sum with its backward pass.
    pub fn reduce<'a>(
        self,
        last: Option<Loss>,
        parameters: &Parameters,
        collective: &'a dyn Collective,
        max_norm: Option<f64>,
    ) -> Result<Reduced<'a>> {
        let owners = shards::owners(&[parameters], collective.world_size());
        let mut reduced = self.reduce_to(&owners, last, parameters, collective, max_norm)?;
        if let Some(gradients) = &mut reduced.gradients {
            let began = Instant::now();
            let sums = gradients.sums.iter_mut().map(|(parameter, sum)| (&*parameter, sum.take()));
            let sums = gather_values(collective, &owners, sums)?;
            gradients.sums.iter_mut().zip(sums).for_each(|(entry, sum)| entry.1 = Some(sum));
            gradients.sharers = &Solo;
            reduced.communication_secs += began.elapsed().as_secs_f64();
        }
        Ok(reduced)
    }

    /// Like `reduce`, but each rank gets the gradients of only the parameters that it owns.
    pub(crate) fn reduce_to<'a>(
        mut self,
        owners: &HashMap<TensorId, usize>,
        last: Option<Loss>,
        parameters: &Parameters,
        world: &'a dyn Collective,
        max_norm: Option<f64>,
    ) -> Result<Reduced<'a>> {
        self.micro_batches.extend(last.as_ref().map(LossSums::of).transpose()?);
        let count = self.micro_batches.len();
        if let Some(expected) = self.gradients.expected().filter(|&expected| expected != count) {
            return Err(Error::Task(
                format!("the accumulator was made for {expected} micro-batches, but got {count}")
                    .into(),
            ));
        }
        let parameters =
            Vec::from_iter(parameters.trainable().map(|param| (param, owners[&param.var.id()])));
        let indices: HashMap<TensorId, usize> =
            parameters.iter().map(|(param, _)| param.var.id()).zip(0..).collect();
        let sequence = last.iter().flat_map(|loss| loss.value.gradient_order());
        let sequence =
            Vec::from_iter(sequence.filter_map(|variable| indices.get(&variable).copied()));
        let order = &self.gradients.order(world.world_size());

        let mut local = LocalTotals {
            micro_batches: self.micro_batches,
            squares: Vec::new(),
            unreached: Vec::new(),
        };
        let mut square = |index: usize, sum: &Tensor| {
            let mut squares = Tally::default();
            squares.add_squares(sum).map(|()| local.squares.push((index, squares)))
        };
        let (is_alone, mut is_finished) = (world.world_size() == 1, vec![false; parameters.len()]);
        let sums = Buckets { parameters: &parameters, sequence: &sequence, order, world }.sum(
            |on_gradient| {
                let mut finish = |gradients: &mut PartialSums, index: usize| {
                    if std::mem::replace(&mut is_finished[index], true) {
                        return Ok(());
                    }
                    let sums = gradients.take(parameters[index].0.var.id())?;
                    match sums.iter().flatten().next() {
                        None => local.unreached.push(index),
                        // On a single rank the gradient is complete, so it is squared for the norm while it is in cache.
                        Some(sum) if is_alone => square(index, sum)?,
                        Some(_) => {}
                    }
                    on_gradient(index, sums)
                };
                if let Some(loss) = last {
                    loss.backward(|variable, gradient| {
                        let Some(&index) = indices.get(&variable) else { return Ok(()) };
                        self.gradients.add(variable, gradient)?;
                        finish(&mut self.gradients, index)
                    })?;
                }
                (0..parameters.len()).try_for_each(|index| finish(&mut self.gradients, index))
            },
        )?;
        for (index, sum) in sums.tensors.iter().enumerate().filter(|_| !is_alone) {
            sum.iter().try_for_each(|sum| square(index, sum))?;
        }

        let (other_values, combine) = local.read(&self.must_be_finite)?;
        let began = Instant::now();
        let Totals { sums: losses, squares, unreached } = combine(world)?;
        let communication_secs = (sums.waited + began.elapsed()).as_secs_f64();

        let weight = losses.weight.get();
        let (loss, grad_norm) = (losses.loss.get() / weight, squares.get().sqrt() / weight);
        // The epsilon 1e-6 matches PyTorch's `clip_grad_norm_`.
        let clip = max_norm.map_or(1.0, |max_norm| (max_norm / (grad_norm + 1e-6)).min(1.0));
        // Optimizers square gradients in single precision, so the squares must be finite too.
        let is_finite = other_values.is_finite()
            && loss.is_finite()
            && ((grad_norm * clip) as f32).powi(2).is_finite();
        let reached = sums
            .tensors
            .into_iter()
            .enumerate()
            .filter(|(index, _)| unreached.binary_search(index).is_err());
        let sums = reached.map(|(index, sum)| (parameters[index].0.clone(), sum)).collect();
        Ok(Reduced {
            loss,
            terms: losses.terms.into_iter().map(|(name, sum)| (name, sum.get() / weight)).collect(),
            grad_norm,
            examples: losses.examples,
            unreached: unreached.iter().map(|&index| parameters[index].0.name.clone()).collect(),
            communication_secs,
            gradients: is_finite.then_some(StepGradients {
                sums,
                factor: clip / weight,
                sharers: world,
            }),
        })
    }
}

/// The finite, averaged and clipped gradients of one step.
///
/// [`Optimizer::step`](crate::Optimizer::step) takes the gradients by value and they cannot be cloned, so they cannot
/// leak into a later step:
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
#[must_use = "gradients change nothing until an optimizer takes them"]
pub struct StepGradients<'a> {
    /// Each parameter that got a gradient. The sum is `None` if another rank updates that parameter.
    sums: Vec<(Parameter, Option<Tensor>)>,
    /// `clip / total loss weight`. A gradient sum is scaled right before its update, while the sum is in cache.
    factor: f64,
    /// The ranks that share the update, for an optimizer that needs a total over all parameters.
    pub(crate) sharers: &'a dyn Collective,
}

impl fmt::Debug for StepGradients<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("StepGradients").field("sums", &self.sums).finish_non_exhaustive()
    }
}

impl StepGradients<'_> {
    /// The parameters that got a gradient, whichever rank updates them.
    pub(crate) fn reached(&self) -> Vec<Parameter> {
        self.sums.iter().map(|(parameter, _)| parameter.clone()).collect()
    }

    /// Calls `update` with each parameter that got a gradient, and that gradient.
    pub fn consume(self, mut update: impl FnMut(&Parameter, Tensor) -> Result<()>) -> Result<()> {
        self.consume_unscaled(|parameter, sum, factor| update(parameter, scaled(&sum, factor)?))
    }

    /// Like `consume`, but gives each gradient unscaled with its factor, which saves a copy.
    pub(crate) fn consume_unscaled(
        self,
        mut update: impl FnMut(&Parameter, Tensor, f64) -> Result<()>,
    ) -> Result<()> {
        let mut local =
            self.sums.into_iter().filter_map(|(parameter, sum)| Some((parameter, sum?)));
        local.try_for_each(|(parameter, sum)| update(&parameter, sum, self.factor))
    }
}
