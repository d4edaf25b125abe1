//! Adam and AdamW, as in PyTorch.

use candle_core::Var;
use consort_ops::{AdamMoments, AdamQueue, AdamStep, Average};

use super::{Decay, Method, OptimizerSettings, Slots, Update};
use crate::Result;

/// Adam's hyperparameters, which RAdam, Prodigy, Muon and SOAP reuse.
pub(super) struct Adam {
    pub(super) betas: [f64; 2],
    pub(super) eps: f64,
    pub(super) decay: Decay,
}

impl Adam {
    pub(super) fn new(settings: &OptimizerSettings) -> Self {
        Self {
            betas: settings.betas.unwrap_or([0.9, 0.999]),
            eps: settings.eps.unwrap_or(1e-8),
            decay: Decay::new(settings),
        }
    }

    pub(super) fn moments(slots: &mut Slots, weight: &Var) -> Result<AdamMoments> {
        let (first, second) = (slots.get("exp_avg", weight)?, slots.get("exp_avg_sq", weight)?);
        Ok(AdamMoments { first, second })
    }

    /// The bias corrections that the two moments are divided by at update `number`.
    pub(super) fn corrections(&self, number: u64) -> [f64; 2] {
        self.betas.map(|beta| 1.0 - beta.powf(number as f64))
    }
}

impl Method for Adam {
    fn update(&self, update: Update) -> Result<()> {
        let mut queue = AdamQueue::default();
        self.scale_update_and_average(update, 1.0, None, &mut queue)?;
        Ok(queue.finish()?)
    }

    fn scale_update_and_average(
        &self,
        Update { weight, gradient, slots, lr, weight_decay }: Update,
        factor: f64,
        average: Option<Average>,
        queue: &mut AdamQueue,
    ) -> Result<()> {
        let mut step = AdamStep::new(slots.updates, lr);
        (step.gradient_factor, step.average) = (factor, average);
        (step.betas, step.epsilon) = (self.betas, self.eps);
        step.weight_decay = self.decay.for_group(weight_decay);
        Ok(queue.push(weight, &Self::moments(slots, weight)?, gradient, &step)?)
    }
}
