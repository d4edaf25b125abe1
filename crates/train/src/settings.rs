//! The settings of the loop, one struct for each section of a config.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Declares a section: a struct that refuses unknown keys, with each default beside its field.
macro_rules! section {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$meta])* pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
}

section! {
    /// Everything that a [`Trainer`](crate::Trainer) can be told.
    Settings {
        /// The length of the run.
        train: RunSettings = RunSettings::default(),
        /// The weight update.
        optimizer: OptimizerSettings = OptimizerSettings::default(),
        /// The learning rate over time.
        schedule: ScheduleSettings = ScheduleSettings::default(),
        /// When to score the model.
        validation: ValidationSettings = ValidationSettings::default(),
        /// When to save it.
        checkpoint: CheckpointSettings = CheckpointSettings::default(),
    }
}

section! {
    /// The `train` section.
    RunSettings {
        /// The optimizer steps of the whole run. Raising it extends a finished run.
        steps: u64 = 100_000,
        /// The one seed, which a task keys all its draws with.
        seed: u64 = 0,
        /// The number format of the passes.
        precision: Precision = Precision::F32,
        /// How many steps in a row may be skipped as not finite before the run stops.
        max_skipped: u64 = 10,
    }
}

/// The number formats that a run can compute in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// Single precision throughout.
    F32,
}

section! {
    /// The `optimizer` section.
    OptimizerSettings {
        /// The algorithm.
        name: OptimizerName = OptimizerName::Adam,
        /// The learning rate, before the schedule scales it.
        lr: f64 = 1e-4,
        /// How much of each of Adam's two moments is kept at each step.
        betas: [f64; 2] = [0.9, 0.999],
        /// What is added to the root of the second moment.
        eps: f64 = 1e-8,
        /// The pull towards zero. Unset, it is PyTorch's: 0 for Adam and 0.01 for AdamW.
        weight_decay: Option<f64> = None,
        /// The largest L2 norm of all gradients together; 0 for no limit.
        grad_clip: f64 = 0.0,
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
}

section! {
    /// The `schedule` section.
    ScheduleSettings {
        /// The rule.
        name: ScheduleName = ScheduleName::Plateau,
        /// How many validations without progress the plateau schedule lets pass.
        patience: u64 = 2,
        /// What it then multiplies the rate by.
        factor: f64 = 0.95,
    }
}

/// The built-in schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ScheduleName {
    /// [`Constant`](crate::Constant).
    Constant,
    /// [`Plateau`](crate::Plateau).
    Plateau,
}

section! {
    /// The `validation` section.
    ValidationSettings {
        /// The steps from one validation to the next. The last step always has one.
        every: u64 = 1000,
        /// Whether to validate before the first step as well.
        at_start: bool = false,
    }
}

section! {
    /// The `checkpoint` section.
    CheckpointSettings {
        /// The steps from one checkpoint to the next. The last step and each new best have one.
        every: u64 = 1000,
        /// How many of the latest checkpoints are kept, beside the best.
        keep: usize = 2,
    }
}

impl Settings {
    /// Refuses the first value that is out of range.
    pub fn check(&self) -> Result<()> {
        type Rule = (fn(f64) -> bool, &'static str);
        const COUNT: Rule = (|value| value >= 1.0, "at least 1");
        const POSITIVE: Rule = (|value| value > 0.0, "above 0");
        const NOT_NEGATIVE: Rule = (|value| value >= 0.0, "0 or more");
        const BETA: Rule = (|value| (0.0..1.0).contains(&value), "at least 0 and below 1");
        const FACTOR: Rule = (|value| value > 0.0 && value <= 1.0, "above 0 and at most 1");

        let Self { train, optimizer, schedule, validation, checkpoint } = self;
        let values = [
            ("train.steps", train.steps as f64, COUNT),
            ("train.max_skipped", train.max_skipped as f64, COUNT),
            ("optimizer.lr", optimizer.lr, NOT_NEGATIVE),
            ("optimizer.betas", optimizer.betas[0], BETA),
            ("optimizer.betas", optimizer.betas[1], BETA),
            ("optimizer.eps", optimizer.eps, POSITIVE),
            ("optimizer.weight_decay", optimizer.weight_decay.unwrap_or(0.0), NOT_NEGATIVE),
            ("optimizer.grad_clip", optimizer.grad_clip, NOT_NEGATIVE),
            ("schedule.factor", schedule.factor, FACTOR),
            ("validation.every", validation.every as f64, COUNT),
            ("checkpoint.every", checkpoint.every as f64, COUNT),
            ("checkpoint.keep", checkpoint.keep as f64, COUNT),
        ];
        for (key, value, (holds, rule)) in values {
            if !(value.is_finite() && holds(value)) {
                return Err(Error::Setting {
                    key,
                    problem: format!("is {value}, but must be {rule}"),
                });
            }
        }
        Ok(())
    }
}
