//! The sections that every job has, and the checks that all are made of.

use std::{fmt::Display, ops::RangeInclusive};

use consort_train::{MuonScaling, ParameterGroup, Settings};

use crate::{DeviceKind, Runtime};

/// Declares a section: a struct that refuses unknown keys, with each default beside its field.
macro_rules! section {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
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
pub(crate) use section;

/// A key, and the rest of a sentence about its value.
pub(crate) type Fault = (String, String);

pub(crate) fn within<T: PartialOrd + Display>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), Fault> {
    match range.contains(&value) {
        true => Ok(()),
        false => {
            fault(key, format!("is {value}, but must be from {} to {}", range.start(), range.end()))
        }
    }
}

pub(crate) fn fault(key: &str, problem: impl Into<String>) -> Result<(), Fault> {
    Err((key.to_owned(), problem.into()))
}

pub(crate) fn check_common(
    trainer: &Settings,
    dist: &consort_dist::Settings,
    runtime: &Runtime,
) -> Result<(), Fault> {
    within("runtime.threads", runtime.threads.unwrap_or(1), 1..=1024)?;
    within("runtime.memory_gb", runtime.memory_gb.unwrap_or(1.0), 0.001..=1e6)?;
    if let Err(consort_dist::Error::Setting { key, problem }) = dist.check() {
        return fault(key, problem);
    }
    match trainer.check() {
        Err(consort_train::Error::Setting { key, problem }) => fault(key, problem),
        other => other.or_else(|error| fault("train", error.to_string())),
    }
}

/// For [`Schema::example`](super::Schema::example).
pub(crate) fn set_every_common_key(trainer: &mut Settings, runtime: &mut Runtime) {
    (runtime.device, runtime.cards, runtime.threads) = (Some(DeviceKind::Cpu), vec![0], Some(0));
    (runtime.kernels, runtime.memory_gb) = (Some(String::new()), Some(0.0));
    trainer.train.freeze = vec![String::new()];
    let Settings { optimizer: o, schedule: s, .. } = trainer;
    [o.weight_decay, o.eps, o.momentum, o.alpha, o.adamw_lr, o.adamw_weight_decay] = [Some(0.0); 6];
    [o.d0, o.d_coef, o.growth_rate, o.beta3, s.power, s.gamma] = [Some(0.0); 6];
    [o.decoupled_weight_decay, o.nesterov, o.centered] = [Some(false); 3];
    [o.use_bias_correction, o.safeguard_warmup] = [Some(false); 2];
    [s.steps, s.cycles, s.step_size] = [Some(0); 3];
    (o.betas, o.ns_steps, o.adjust_lr_fn) = (Some([0.0; 2]), Some(0), Some(MuonScaling::Original));
    o.groups = vec![ParameterGroup::new("")];
    o.groups[0].weight_decay = Some(0.0);
}
