//! The settings of the loop, one struct for each section of a config.

use candle_core::Device;
use consort_ops::section;
use serde::{Deserialize, Serialize};

use crate::{
    EmaSettings, Error, OptimizerSettings, Result, ScheduleSettings,
    ranges::{self, COUNT, NOT_NEGATIVE},
};

section! {
    /// The settings of a [`Trainer`](crate::Trainer).
    Settings {
        /// The run's length, seed, precision and frozen parameters.
        train: RunSettings = RunSettings::default(),
        /// The optimizer.
        optimizer: OptimizerSettings = OptimizerSettings::default(),
        /// The learning-rate schedule.
        schedule: ScheduleSettings = ScheduleSettings::default(),
        /// The EMA of the weights.
        ema: EmaSettings = EmaSettings::default(),
        /// When to validate, and on which metric.
        validation: ValidationSettings = ValidationSettings::default(),
        /// When to save checkpoints, and how many to keep.
        checkpoint: CheckpointSettings = CheckpointSettings::default(),
    }
}

section! {
    /// The `train` section.
    RunSettings {
        /// Total number of optimizer steps, at least 1. Raising it extends a finished run.
        steps: u64 = 100_000,
        /// Random seed for everything that a run draws, such as initial weights, data order and augmentation.
        seed: u64 = 0,
        /// Precision of the network's matrix products: `f32`, `tf32`, `bf16`, or `auto` (bf16 where it is faster).
        precision: PrecisionChoice = PrecisionChoice::F32,
        /// Number of steps in a row skipped for NaN or infinite values at which the run stops; at least 1.
        max_skipped: u64 = 10,
        /// Early stopping: number of validations in a row without a new best at which the run ends; 0 for never.
        early_stop: u64 = 0,
        /// Name patterns, such as `encoder.*`, of the parameters to freeze.
        freeze: Vec<String> = Vec::new(),
    }
}

/// The number formats that a run can compute in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PrecisionChoice {
    /// Single precision throughout.
    F32,
    /// On a GPU that has TensorFloat-32, the inputs of matrix products are rounded to TF32.
    Tf32,
    /// The inputs of matrix products are rounded to `bfloat16`; all else is single precision.
    Bf16,
    /// For inference only: on a CPU, linear layers multiply in 8 bits. All else is as under `Auto`.
    Int8,
    /// `Bf16` where the device makes it faster, and otherwise `F32`.
    Auto,
}

impl PrecisionChoice {
    /// The precision used on `device` with this thread's kernels. A format that the device lacks falls back to `F32`,
    /// except that a CPU emulates `Bf16`.
    pub fn on(self, device: &Device) -> consort_ops::Precision {
        use consort_ops::Precision::{Bf16, F32, Tf32};
        match self {
            Self::Tf32 if Tf32.is_native(device) => Tf32,
            Self::Bf16 | Self::Int8 | Self::Auto if Bf16.is_native(device) => Bf16,
            Self::Bf16 if device.is_cpu() => Bf16,
            _ => F32,
        }
    }
}

section! {
    /// The `validation` section.
    ValidationSettings {
        /// Steps between validations, at least 1. The last step is always validated.
        every: u64 = 1000,
        /// Whether to validate before the first step as well.
        at_start: bool = false,
        /// Metric for the best checkpoint, plateau schedule and early stopping, e.g. `ema/sdr`. Unset, the task's own.
        metric: Option<String> = None,
        /// Share of a separator's songs to hold out if there is no `--valid`, from 0 to 0.99. Unset, no song is
        /// held out; of clean clips, 5% are, up to about 100.
        share: Option<f64> = None,
    }
}

section! {
    /// The `checkpoint` section.
    CheckpointSettings {
        /// Steps between checkpoints, at least 1. The last step and each new best are saved too.
        every: u64 = 1000,
        /// Longest time between checkpoints, in minutes; 0 for no time limit.
        minutes: f64 = 30.0,
        /// Number of latest checkpoints to keep in addition to the best, at least 1.
        keep: usize = 2,
        /// Number of best checkpoints to keep, at least 1.
        keep_best: usize = 1,
    }
}

impl Settings {
    /// Refuses the first value that is out of range.
    pub fn check(&self) -> Result<()> {
        let Self { train, optimizer, schedule, ema, validation, checkpoint } = self;
        if train.precision == PrecisionChoice::Int8 {
            let problem =
                "cannot be int8, which is for inference only; use f32, tf32, bf16 or auto"
                    .to_owned();
            return Err(Error::Setting { key: "train.precision", problem });
        }
        optimizer.check()?;
        schedule.check()?;
        ema.check()?;
        ranges::check([
            ("train.steps", train.steps as f64, COUNT),
            ("train.max_skipped", train.max_skipped as f64, COUNT),
            ("validation.every", validation.every as f64, COUNT),
            ("checkpoint.every", checkpoint.every as f64, COUNT),
            ("checkpoint.keep", checkpoint.keep as f64, COUNT),
            ("checkpoint.keep_best", checkpoint.keep_best as f64, COUNT),
            ("checkpoint.minutes", checkpoint.minutes, NOT_NEGATIVE),
        ])
    }
}
