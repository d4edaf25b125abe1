//! The parts that every training job shares: layered config, and one implementation of each command.
//!
//! A [`Recipe`] supplies what is specific to one kind of model: its config, its [`Examples`], and a [`DataTask`] with
//! its [`Validation`]. For any recipe, this crate implements the commands `train`, `validate`, `doctor`, `replay` and
//! `export`, and chooses a micro-batch size that fits in memory. `consort-cli` adds the command line.
//!
//! ```
//! use consort_job::config::{BatchConfig, DataConfig, Layer, Schema, job_config};
//!
//! job_config! {
//!     /// The sections `train`, `optimizer`, `dist` and the like come with the macro.
//!     Config {
//!         /// The folders of `--data` and `--valid`.
//!         data: DataConfig = DataConfig::default(),
//!         /// The batch and micro-batch sizes.
//!         batch: BatchConfig = BatchConfig::default(),
//!     }
//! }
//!
//! struct Keys;
//!
//! impl Schema for Keys {
//!     type Config = Config;
//! }
//!
//! let config = Keys.for_training(&[Layer::assignments(&["train.steps=5e3"])?])?.into_config();
//! assert_eq!(config.trainer.train.steps, 5000);
//! assert!(Keys.for_training(&[Layer::assignments(&["batch.globl=8"])?]).is_err());
//! # Ok::<(), consort_job::Error>(())
//! ```

mod bag;
mod batcher;
mod catalogue;
pub mod config;
pub mod doctor;
mod error;
mod export;
mod feed;
mod gpu_report;
mod memory;
mod precision;
pub mod progress;
mod recipe;
mod registry;
mod replay;
mod report;
mod run_inputs;
mod task;
mod trained;
mod training;
mod validation;

pub use catalogue::Released;
pub use consort_train::{DeviceKind, Runtime};
pub use error::{Error, Result};
pub use export::Export;
pub use gpu_report::{GpuReport, KernelReport, LibraryReport};
pub use memory::gpu_room_mib;
pub use precision::InferencePrecision;
pub use recipe::{About, Context, Mode, Recipe};
pub use registry::{Job, Recipes};
pub use replay::{Replay, ReplayOptions};
pub use report::report;
pub use run_inputs::{Files, WHOLE_SET};
pub use task::{DataTask, Example, Examples, Validation};
pub use trained::Trained;
pub use training::train;
pub use validation::{Scores, table};

/// Crates that the expansion of [`job_config!`] refers to.
#[doc(hidden)]
pub mod reexports {
    pub use {consort_dist, consort_train};
}
