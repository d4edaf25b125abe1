//! The `Optimizer` trait, and the code that the built-in optimizers share.

mod adam;
mod groups;
mod muon;
mod prodigy;
mod radam;
mod rmsprop;
mod settings;
mod sgd;
mod soap;
mod state;

use candle_core::{Tensor, Var};
use consort_ops::{AdamQueue, Average, Parameters, WeightDecay, Weights, scaled, update_in_place};

use self::{
    adam::Adam,
    groups::Groups,
    muon::Muon,
    prodigy::Prodigy,
    radam::RAdam,
    rmsprop::RmsProp,
    sgd::Sgd,
    soap::Soap,
    state::{Slots, State},
};
pub use self::{
    groups::ParameterGroup,
    settings::{MuonScaling, OptimizerName, OptimizerSettings},
};
use crate::{MovingAverage, Result, StepGradients, average::Lerp};

/// A rule for updating weights, whose state can be saved.
pub trait Optimizer {
    /// Updates the parameters that `gradients` cover, at the learning rate `lr`.
    fn step(&mut self, gradients: StepGradients, lr: f64) -> Result<()>;

    /// Like [`Optimizer::step`], for a step that [`MovingAverage::update`] will follow. The built-in optimizers fuse
    /// the EMA update into their own loop over each weight; the results are the same.
    fn step_with_average(
        &mut self,
        gradients: StepGradients,
        lr: f64,
        _average: &mut MovingAverage,
    ) -> Result<()> {
        self.step(gradients, lr)
    }

    /// Whether ranks may share the work: each then gives [`Optimizer::step`] and [`Optimizer::restore`] only its own
    /// parameters, and keeps only their state. That is right if each parameter is updated independently of the others,
    /// and its state is named `<parameter>.<slot>`. Otherwise every rank updates every parameter.
    fn is_shardable(&self) -> bool {
        false
    }

    /// The state that [`Optimizer::restore`] needs to resume exactly. The tensors may share storage with the optimizer,
    /// and then change with the next step.
    fn state(&self) -> Result<Weights>;

    /// Restores a saved state for these parameters.
    fn restore(&mut self, parameters: &Parameters, state: &Weights) -> Result<()>;
}

impl<T: Optimizer + ?Sized> Optimizer for Box<T> {
    fn step(&mut self, gradients: StepGradients, lr: f64) -> Result<()> {
        (**self).step(gradients, lr)
    }

    fn step_with_average(
        &mut self,
        gradients: StepGradients,
        lr: f64,
        average: &mut MovingAverage,
    ) -> Result<()> {
        (**self).step_with_average(gradients, lr, average)
    }

    fn is_shardable(&self) -> bool {
        (**self).is_shardable()
    }

    fn state(&self) -> Result<Weights> {
        (**self).state()
    }

    fn restore(&mut self, parameters: &Parameters, state: &Weights) -> Result<()> {
        (**self).restore(parameters, state)
    }
}

impl OptimizerSettings {
    /// Builds the optimizer that these settings describe, for the trainable tensors in `parameters`.
    pub fn build(&self, parameters: &Parameters) -> Result<Box<dyn Optimizer>> {
        self.check()?;
        let groups = Groups::new(&self.groups, parameters)?;
        let method: Box<dyn Method> = match self.name {
            OptimizerName::Adam | OptimizerName::AdamW => Box::new(Adam::new(self)),
            OptimizerName::Sgd => Box::new(Sgd::new(self)),
            OptimizerName::RAdam => Box::new(RAdam(Adam::new(self))),
            OptimizerName::RmsProp => Box::new(RmsProp::new(self)),
            OptimizerName::Muon => Box::new(Muon::new(self)),
            OptimizerName::Soap => Box::new(Soap::new(self)),
            OptimizerName::Prodigy => return Ok(Box::new(Prodigy::new(self, groups))),
        };
        Ok(Box::new(PerParameter { method, groups, state: State::new(self.name) }))
    }
}

/// An algorithm that updates each parameter independently of the others.
trait Method {
    fn update(&self, update: Update) -> Result<()>;

    /// Multiplies the gradient by `factor`, then updates the weight and its EMA, `average`. An implementation may
    /// instead push this work onto the queue, where it is done by the time that `AdamQueue::finish` returns.
    fn scale_update_and_average(
        &self,
        update: Update,
        factor: f64,
        average: Option<Average>,
        _queue: &mut AdamQueue,
    ) -> Result<()> {
        let weight = update.weight;
        self.update(Update { gradient: &scaled(update.gradient, factor)?, ..update })?;
        if let Some(Average { value, share }) = average {
            update_in_place(&Lerp(share), [value], [weight.as_tensor()])?;
        }
        Ok(())
    }
}

struct Update<'a> {
    weight: &'a Var,
    gradient: &'a Tensor,
    /// The parameter's optimizer state, whose `updates` already counts this update.
    slots: &'a mut Slots,
    /// The learning rate, including the group's `lr_factor`.
    lr: f64,
    /// The group's weight decay, if it overrides the optimizer's.
    weight_decay: Option<f64>,
}

struct PerParameter {
    method: Box<dyn Method>,
    groups: Groups,
    state: State,
}

impl PerParameter {
    fn update_all(
        &mut self,
        gradients: StepGradients,
        lr: f64,
        mut average: Option<&mut MovingAverage>,
    ) -> Result<()> {
        let mut queue = AdamQueue::default();
        gradients.consume_unscaled(|parameter, gradient, factor| {
            let (lr_factor, weight_decay) = self.groups.of(&parameter.name);
            let (slots, lr) = (self.state.of(&parameter.name), lr * lr_factor);
            slots.updates += 1;
            let (weight, gradient) = (&parameter.var, &gradient);
            let update = Update { weight, gradient, slots, lr, weight_decay };
            let average = average.as_mut().and_then(|average| average.delegate(parameter));
            self.method.scale_update_and_average(update, factor, average, &mut queue)
        })?;
        Ok(queue.finish()?)
    }
}

impl Optimizer for PerParameter {
    fn step(&mut self, gradients: StepGradients, lr: f64) -> Result<()> {
        self.update_all(gradients, lr, None)
    }

    fn step_with_average(
        &mut self,
        gradients: StepGradients,
        lr: f64,
        average: &mut MovingAverage,
    ) -> Result<()> {
        self.update_all(gradients, lr, Some(average))
    }

    fn is_shardable(&self) -> bool {
        true
    }

    fn state(&self) -> Result<Weights> {
        self.state.save()
    }

    fn restore(&mut self, parameters: &Parameters, state: &Weights) -> Result<()> {
        self.state.restore(parameters, state)
    }
}

/// An optimizer's weight decay, which a parameter group can override.
#[derive(Clone, Copy)]
struct Decay {
    amount: f64,
    is_decoupled: bool,
}

impl Decay {
    fn new(settings: &OptimizerSettings) -> Self {
        use OptimizerName::{AdamW, Muon, Prodigy, Soap};
        let is_decoupled = matches!(settings.name, AdamW | Muon | Prodigy | Soap);
        Self {
            amount: settings.weight_decay.unwrap_or(if matches!(settings.name, AdamW | Soap) {
                0.01
            } else {
                0.0
            }),
            is_decoupled: settings.decoupled_weight_decay.unwrap_or(is_decoupled),
        }
    }

    fn for_group(self, group_decay: Option<f64>) -> WeightDecay {
        let kind = if self.is_decoupled { WeightDecay::Decoupled } else { WeightDecay::Coupled };
        kind(group_decay.unwrap_or(self.amount))
    }

    /// Returns `(l2, kept)`, for `gradient += l2 * weight` (L2 decay) and `weight *= kept` (decoupled decay).
    fn terms(self, group_decay: Option<f64>, lr: f64) -> (f64, f64) {
        self.for_group(group_decay).terms(lr)
    }
}
