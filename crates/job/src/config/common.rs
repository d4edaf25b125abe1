//! The config sections that every job has, and helpers for validating values.

use std::{
    fmt::Display,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use consort_ops::section;
use consort_train::{DeviceKind, MuonScaling, ParameterGroup, Runtime, Settings};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, DeserializeOwned},
};

use serde_json::Value;

use super::{Entry, coerce};
use crate::Error;

/// The config of a job. [`job_config!`](crate::job_config) declares one.
pub trait JobConfig:
    Clone + Default + Serialize + DeserializeOwned + Send + Sync + 'static
{
    /// The `dist` section.
    fn dist(&self) -> &consort_dist::Settings;
    /// The `runtime` section.
    fn runtime(&self) -> &Runtime;
    /// The trainer's sections.
    fn settings(&self) -> &Settings;
    /// `batch.micro`.
    fn micro(&self) -> Option<Micro>;
    /// Mutable access to the trainer's sections, `runtime` and `batch.micro`.
    fn parts_mut(&mut self) -> (&mut Settings, &mut Runtime, &mut Option<Micro>);
    /// The paths of `data.train` and `data.valid`.
    fn data_paths_mut(&mut self) -> Vec<&mut PathBuf>;
}

/// Declares a job's config: the sections listed, with their defaults, plus the sections that every job has.
///
/// The config needs a `data` section with `train` and `valid`, and a `batch` section with `micro`, such as
/// [`DataConfig`](crate::config::DataConfig) and [`BatchConfig`](crate::config::BatchConfig). After the braces,
/// `trainer = …` overrides the defaults of the trainer's sections.
#[macro_export]
macro_rules! job_config {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty = $default:expr,)* } $(trainer = $trainer:expr)?) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$meta])* pub $field: $type,)*
            /// The sections `train`, `optimizer`, `schedule`, `ema`, `validation` and `checkpoint`.
            #[serde(flatten)]
            pub trainer: $crate::reexports::consort_train::Settings,
            /// Distributed training: the number of processes, and their timeouts.
            pub dist: $crate::reexports::consort_dist::Settings,
            /// The device, threads and kernels.
            pub runtime: $crate::Runtime,
        }

        impl Default for $name {
            fn default() -> Self {
                let trainer = None$(.or(Some($trainer)))?.unwrap_or_default();
                Self { $($field: $default,)* trainer, dist: Default::default(), runtime: Default::default() }
            }
        }

        impl $crate::config::JobConfig for $name {
            fn dist(&self) -> &$crate::reexports::consort_dist::Settings { &self.dist }
            fn runtime(&self) -> &$crate::Runtime { &self.runtime }
            fn settings(&self) -> &$crate::reexports::consort_train::Settings { &self.trainer }
            fn micro(&self) -> Option<$crate::config::Micro> { self.batch.micro }
            fn parts_mut(&mut self) -> (&mut $crate::reexports::consort_train::Settings, &mut $crate::Runtime, &mut Option<$crate::config::Micro>) {
                (&mut self.trainer, &mut self.runtime, &mut self.batch.micro)
            }
            fn data_paths_mut(&mut self) -> Vec<&mut std::path::PathBuf> {
                self.data.train.iter_mut().chain(&mut self.data.valid).collect()
            }
        }
    };
}

section! {
    /// The `data` section.
    DataConfig {
        /// Paths of the training data. `--data` sets this key.
        train: Vec<PathBuf> = Vec::new(),
        /// Paths of the validation data, in the same form as `data.train`. `--valid` sets this key.
        valid: Vec<PathBuf> = Vec::new(),
    }
}

section! {
    /// The `batch` section.
    BatchConfig {
        /// Batch size: examples per optimizer step, summed over all devices, from 1 to 65536.
        global: usize = 16,
        /// Micro-batch size: examples per forward pass, from 1 to 65536, or `auto` to fit the memory. Unset, the
        /// whole batch, or a quarter of it for a vocoder.
        micro: Option<Micro> = None,
    }
}

impl BatchConfig {
    /// A `batch` section with these sizes, for a recipe whose defaults differ from the usual ones.
    pub fn new(global: usize, micro: Option<Micro>) -> Self {
        Self { global, micro }
    }
}

/// The micro-batch size: examples per forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Micro {
    /// `auto`: as large as fits in memory. A run chooses once, and records the number.
    Auto,
    /// This many examples.
    #[serde(untagged)]
    Examples(usize),
}

impl Micro {
    /// The number of examples, or `None` for `auto`.
    pub fn examples(self) -> Option<usize> {
        match self {
            Self::Auto => None,
            Self::Examples(count) => Some(count),
        }
    }
}

impl<'de> Deserialize<'de> for Micro {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        match value.as_u64() {
            Some(count) => Ok(Self::Examples(count as usize)),
            None if value == "auto" => Ok(Self::Auto),
            None => Err(de::Error::custom("expected a whole number, or auto")),
        }
    }
}

/// Refuses batch sizes that give some of `devices` no micro-batch.
pub fn check_no_device_is_idle(global: usize, micro: usize, devices: usize) -> crate::Result<()> {
    let advice = match global / devices {
        _ if global.div_ceil(micro) >= devices => return Ok(()),
        0 => format!("use at most {global} devices, or raise batch.global"),
        smaller => format!("add --set batch.micro={smaller}, or use fewer devices"),
    };
    Err(Error::Config(format!(
        "each of {devices} devices needs a micro-batch, but batch.global = {global} with \
         batch.micro = {micro} leaves some idle; {advice}"
    )))
}

/// The number of devices that these entries ask for, by which an upstream config's batch per device is multiplied.
pub fn devices_of<'a>(entries: impl Iterator<Item = &'a Entry> + Clone) -> crate::Result<u64> {
    let last = |key: &str, like: Value| {
        Some(coerce(&entries.clone().filter(|entry| entry.key == key).last()?.value, &like))
    };
    let mut dist = consort_dist::Settings::default();
    dist.devices =
        last("dist.devices", 0.into()).and_then(|count| count.as_u64()).unwrap_or(1).max(1)
            as usize;
    dist.ignore_launcher =
        last("dist.ignore_launcher", false.into()).is_some_and(|is_on| is_on == true);
    Ok(dist.world_size().map_err(|error| Error::Config(error.to_string()))? as u64)
}

/// Makes a path absolute, without following symlinks.
pub fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

/// Makes paths absolute, so that a run can be resumed from its saved config in any working directory.
pub fn make_absolute<'a>(paths: impl IntoIterator<Item = &'a mut PathBuf>) {
    paths.into_iter().for_each(|path| *path = absolute(path));
}

/// Serialises a config as the TOML that a run saves.
pub fn to_toml(config: &impl Serialize) -> crate::Result<String> {
    toml::to_string(config).map_err(|error| Error::Config(error.to_string()))
}

/// An invalid key, and its problem phrased to follow the key's name, such as "is 0, but must be from 1 to 8".
pub type BadSetting = (String, String);

/// Refuses a value outside its range.
pub fn within<T: PartialOrd + Display>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), BadSetting> {
    match range.contains(&value) {
        true => Ok(()),
        false => bad_setting(
            key,
            format!("is {value}, but must be from {} to {}", range.start(), range.end()),
        ),
    }
}

/// Returns an error for `key`.
pub fn bad_setting(key: &str, problem: impl Into<String>) -> Result<(), BadSetting> {
    Err((key.to_owned(), problem.into()))
}

/// Reports a model's invalid setting `name` under the config key `{section}.{name}`. Other errors are ignored.
pub fn in_section<T>(section: &str, checked: consort_models::Result<T>) -> Result<(), BadSetting> {
    let Err(consort_models::Error::Setting { name, problem }) = checked else { return Ok(()) };
    bad_setting(&format!("{section}.{name}"), problem)
}

pub(super) fn check_common(config: &impl JobConfig, trainer: &Settings) -> Result<(), BadSetting> {
    let (dist, runtime, values) =
        (config.dist(), config.runtime(), super::leaves(config).unwrap_or_default());
    for key in ["batch.global", "batch.micro"] {
        within(key, values.get(key).and_then(|size| size.as_u64()).unwrap_or(1), 1..=1 << 16)?;
    }
    within("runtime.threads", runtime.threads.unwrap_or(1), 1..=1024)?;
    within("runtime.split_cores", runtime.split_cores.unwrap_or(1), 1..=1024)?;
    within("runtime.memory_gb", runtime.memory_gb.unwrap_or(1.0), 0.001..=1e6)?;
    within("validation.share", trainer.validation.share.unwrap_or(0.0), 0.0..=0.99)?;
    if let Err(consort_dist::Error::Setting { key, problem }) = dist.check() {
        return bad_setting(key, problem);
    }
    match trainer.check() {
        Err(consort_train::Error::Setting { key, problem }) => bad_setting(key, problem),
        other => other.or_else(|error| bad_setting("train", error.to_string())),
    }
}

/// See [`Schema::set_every_key`](super::Schema::set_every_key).
pub(super) fn set_every_common_key(config: &mut impl JobConfig) {
    let (trainer, runtime, micro) = config.parts_mut();
    *micro = Some(Micro::Examples(0));
    (runtime.device, runtime.cards, runtime.threads) = (Some(DeviceKind::Cpu), vec![0], Some(0));
    runtime.split_cores = Some(0);
    (runtime.kernels, runtime.memory_gb) = (Some(String::new()), Some(0.0));
    (trainer.train.freeze, trainer.validation.share) = (vec![String::new()], Some(0.0));
    let Settings { optimizer: o, schedule: s, .. } = trainer;
    [o.weight_decay, o.eps, o.momentum, o.alpha, o.adamw_lr, o.adamw_weight_decay] = [Some(0.0); 6];
    [o.d0, o.d_coef, o.growth_rate, o.beta3, s.power, s.gamma] = [Some(0.0); 6];
    [o.decoupled_weight_decay, o.nesterov, o.centered] = [Some(false); 3];
    [o.use_bias_correction, o.safeguard_warmup] = [Some(false); 2];
    [s.steps, s.cycles, s.step_size] = [Some(0); 3];
    (o.betas, o.ns_steps, o.adjust_lr_fn) = (Some([0.0; 2]), Some(0), Some(MuonScaling::Original));
    (o.precondition_frequency, o.max_precond_dim) = (Some(0), Some(0));
    o.groups = vec![ParameterGroup::new("")];
    o.groups[0].weight_decay = Some(0.0);
}
