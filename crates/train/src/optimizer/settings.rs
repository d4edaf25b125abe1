//! The `optimizer` section, and which optimizer reads which of its keys.

use consort_ops::section;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{ParameterGroup, Soap};
use crate::{
    Error, Result,
    ranges::{self, BELOW_ONE, COUNT, NOT_NEGATIVE, POSITIVE, Range},
};

section! {
    /// The `optimizer` section. An unset key has the default of the optimizer's reference implementation.
    OptimizerSettings {
        /// Optimizer: `adam`, `adamw`, `sgd`, `radam`, `rmsprop`, `prodigy`, `muon` or `soap`.
        name: OptimizerName = OptimizerName::Adam,
        /// Base learning rate, which the schedule scales; 0 or more. For Prodigy, use 1.
        lr: f64 = 1e-4,
        /// Gradient clipping: the maximum L2 norm of all gradients together; 0 for no clipping.
        grad_clip: f64 = 0.0,
        /// Weight decay, 0 or more. Unset, 0.01 for AdamW and SOAP, and 0 for the other optimizers.
        weight_decay: Option<f64> = None,
        /// Adam, RAdam and Prodigy: whether weight decay shrinks the weights directly, as in AdamW, instead of adding
        /// to the gradient. Unset, true only for Prodigy.
        decoupled_weight_decay: Option<bool> = None,
        /// Adam, AdamW, RAdam, Prodigy, Muon and SOAP: decay rates of the first and second moments, each at least 0 and
        /// below 1. Unset, `[0.9, 0.999]`, or `[0.9, 0.95]` for Muon's AdamW and `[0.95, 0.95]` for SOAP.
        betas: Option<[f64; 2]> = None,
        /// Epsilon in the update's denominator, above 0; not for SGD. Unset, 1e-8, or 1e-10 for Muon's AdamW.
        eps: Option<f64> = None,
        /// SGD, RMSprop and Muon: momentum, at least 0 and below 1. Unset, 0.95 for Muon and otherwise 0.
        momentum: Option<f64> = None,
        /// SGD and Muon: whether to use Nesterov momentum. Unset, false for SGD and true for Muon.
        nesterov: Option<bool> = None,
        /// RMSprop: decay rate of the mean squared gradient, at least 0 and below 1. Unset, 0.99.
        alpha: Option<f64> = None,
        /// RMSprop: whether to divide by the gradient's standard deviation instead of its RMS. Unset, false.
        centered: Option<bool> = None,
        /// Prodigy: initial estimate of the step size `d`, above 0. Unset, 1e-6.
        d0: Option<f64> = None,
        /// Prodigy: multiplier of each estimate of the step size `d`, above 0. Unset, 1.
        d_coef: Option<f64> = None,
        /// Prodigy: largest factor by which the step size `d` grows in one step, at least 1. Unset, no limit.
        growth_rate: Option<f64> = None,
        /// Prodigy: decay rate of the sums that estimate `d`, at least 0 and below 1. Unset, `sqrt(betas[1])`.
        beta3: Option<f64> = None,
        /// Prodigy: whether to apply Adam's bias correction. Unset, false.
        use_bias_correction: Option<bool> = None,
        /// Prodigy: whether to keep a learning-rate warm-up from inflating the step size `d`. Unset, false.
        safeguard_warmup: Option<bool> = None,
        /// Muon: Newton-Schulz iterations per update, from 1 to 99. Unset, 5.
        ns_steps: Option<usize> = None,
        /// Muon: how a matrix's shape scales its learning rate: `original`, or `match_rms_adamw` (used if unset).
        adjust_lr_fn: Option<MuonScaling> = None,
        /// Muon: base learning rate of the vectors and scalars, which AdamW updates; 0 or more. Unset, `optimizer.lr`.
        adamw_lr: Option<f64> = None,
        /// Muon: weight decay of the vectors and scalars, which AdamW updates; 0 or more. Unset, `weight_decay`.
        adamw_weight_decay: Option<f64> = None,
        /// SOAP: steps between updates of the eigenbases, at least 1. Unset, 10.
        precondition_frequency: Option<u64> = None,
        /// SOAP: longest side of a matrix that is preconditioned, from 1 to 16384. Unset, 1024.
        max_precond_dim: Option<usize> = None,
        /// Parameter groups, each with a name `pattern` and its own `lr_factor` or `weight_decay`. A parameter belongs
        /// to the first group that matches.
        groups: Vec<ParameterGroup> = Vec::new(),
    }
}

/// The built-in optimizers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerName {
    /// Adam, with weight decay added to the gradient.
    Adam,
    /// Adam with decoupled weight decay.
    AdamW,
    /// Gradient descent, with plain or Nesterov momentum.
    Sgd,
    /// Rectified Adam, which damps the update while the second moment is still uncertain.
    RAdam,
    /// RMSprop, which divides the gradient by its running root mean square.
    RmsProp,
    /// Adam that estimates its own step size.
    Prodigy,
    /// Orthogonalised momentum for matrices and convolution kernels, and AdamW for the rest.
    Muon,
    /// Adam in the eigenbasis of each matrix's gradient statistics, and AdamW for the rest.
    Soap,
}

impl fmt::Display for OptimizerName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The factor by which Muon scales a matrix's learning rate. The names are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MuonScaling {
    /// `sqrt(max(1, rows / columns))`.
    Original,
    /// `0.2 * sqrt(max(rows, columns))`, so that AdamW's learning rates carry over.
    MatchRmsAdamw,
}

impl OptimizerSettings {
    /// The minimum number of values that the optimizer keeps for a weight of shape `dims`.
    pub(crate) fn state_len(&self, dims: &[usize]) -> usize {
        let momentum = usize::from(self.momentum.is_some_and(|momentum| momentum > 0.0));
        let slots = match self.name {
            OptimizerName::Adam
            | OptimizerName::AdamW
            | OptimizerName::RAdam
            | OptimizerName::Soap => 2,
            OptimizerName::Sgd => momentum,
            OptimizerName::RmsProp => 1 + momentum + usize::from(self.centered == Some(true)),
            OptimizerName::Prodigy => 4,
            OptimizerName::Muon => 1,
        };
        let squares = (self.name == OptimizerName::Soap).then(|| Soap::new(self).squares_len(dims));
        slots * dims.iter().product::<usize>() + squares.unwrap_or(0)
    }

    /// Refuses a key that the chosen optimizer does not read, or a value that is out of range.
    pub fn check(&self) -> Result<()> {
        const ITERATIONS: Range = (|value| (1.0..100.0).contains(&value), "from 1 to 99");
        const SIDE: Range = (|value| (1.0..=16384.0).contains(&value), "from 1 to 16384");
        self.check_read()?;
        ranges::check([
            ("optimizer.lr", Some(self.lr), NOT_NEGATIVE),
            ("optimizer.grad_clip", Some(self.grad_clip), NOT_NEGATIVE),
            ("optimizer.weight_decay", self.weight_decay, NOT_NEGATIVE),
            ("optimizer.betas", self.betas.map(|betas| betas[0]), BELOW_ONE),
            ("optimizer.betas", self.betas.map(|betas| betas[1]), BELOW_ONE),
            ("optimizer.eps", self.eps, POSITIVE),
            ("optimizer.momentum", self.momentum, BELOW_ONE),
            ("optimizer.alpha", self.alpha, BELOW_ONE),
            ("optimizer.d0", self.d0, POSITIVE),
            ("optimizer.d_coef", self.d_coef, POSITIVE),
            ("optimizer.growth_rate", self.growth_rate, COUNT),
            ("optimizer.beta3", self.beta3, BELOW_ONE),
            ("optimizer.ns_steps", self.ns_steps.map(|steps| steps as f64), ITERATIONS),
            (
                "optimizer.precondition_frequency",
                self.precondition_frequency.map(|steps| steps as f64),
                COUNT,
            ),
            ("optimizer.max_precond_dim", self.max_precond_dim.map(|size| size as f64), SIDE),
            ("optimizer.adamw_lr", self.adamw_lr, NOT_NEGATIVE),
            ("optimizer.adamw_weight_decay", self.adamw_weight_decay, NOT_NEGATIVE),
        ])?;
        self.groups.iter().try_for_each(|group| group.check(self.name))?;

        let refuse = |key, problem: &str| Err(Error::Setting { key, problem: problem.to_owned() });
        let lacks_momentum = self.name == OptimizerName::Sgd && self.momentum.unwrap_or(0.0) == 0.0;
        if self.nesterov == Some(true) && lacks_momentum {
            return refuse("optimizer.nesterov", "needs optimizer.momentum above 0, such as 0.9");
        }
        if self.lr == 0.0 && self.adamw_lr.is_some_and(|lr| lr > 0.0) {
            return refuse("optimizer.adamw_lr", "needs optimizer.lr above 0");
        }
        Ok(())
    }

    fn check_read(&self) -> Result<()> {
        use OptimizerName::{Adam, AdamW, Muon, Prodigy, RAdam, RmsProp, Sgd, Soap};
        let is_decoupling_set = self.decoupled_weight_decay.is_some();
        let keys: &[(_, _, &[_])] = &[
            ("optimizer.decoupled_weight_decay", is_decoupling_set, &[Adam, RAdam, Prodigy]),
            ("optimizer.betas", self.betas.is_some(), &[Adam, AdamW, RAdam, Prodigy, Muon, Soap]),
            (
                "optimizer.eps",
                self.eps.is_some(),
                &[Adam, AdamW, RAdam, RmsProp, Prodigy, Muon, Soap],
            ),
            ("optimizer.momentum", self.momentum.is_some(), &[Sgd, RmsProp, Muon]),
            ("optimizer.nesterov", self.nesterov.is_some(), &[Sgd, Muon]),
            ("optimizer.alpha", self.alpha.is_some(), &[RmsProp]),
            ("optimizer.centered", self.centered.is_some(), &[RmsProp]),
            ("optimizer.d0", self.d0.is_some(), &[Prodigy]),
            ("optimizer.d_coef", self.d_coef.is_some(), &[Prodigy]),
            ("optimizer.growth_rate", self.growth_rate.is_some(), &[Prodigy]),
            ("optimizer.beta3", self.beta3.is_some(), &[Prodigy]),
            ("optimizer.use_bias_correction", self.use_bias_correction.is_some(), &[Prodigy]),
            ("optimizer.safeguard_warmup", self.safeguard_warmup.is_some(), &[Prodigy]),
            ("optimizer.ns_steps", self.ns_steps.is_some(), &[Muon]),
            ("optimizer.adjust_lr_fn", self.adjust_lr_fn.is_some(), &[Muon]),
            ("optimizer.adamw_lr", self.adamw_lr.is_some(), &[Muon]),
            ("optimizer.adamw_weight_decay", self.adamw_weight_decay.is_some(), &[Muon]),
            ("optimizer.precondition_frequency", self.precondition_frequency.is_some(), &[Soap]),
            ("optimizer.max_precond_dim", self.max_precond_dim.is_some(), &[Soap]),
        ];
        ranges::check_read(self.name, keys)
    }
}
