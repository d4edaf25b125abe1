//! One training loop for any Candle model, designed to rule out the common training bugs.
//!
//! Describe the work as a [`Task`] and hand it to a [`Trainer`]. Micro-batches are weighted exactly, gradients are
//! consumed by the optimizer, a step with NaN or infinite values never reaches the weights, and running the same
//! program again resumes bit for bit, on any number of ranks.
//!
//! ```
//! use candle_core::{Device, Var};
//! use consort_ops::Parameters;
//! use consort_train::{
//!     Batches, Loss, Pass, Settings, Share, StepBatches, Task, TaskResult, Trainer,
//! };
//!
//! /// Moves one number towards 3.
//! struct Guess(Parameters, Var);
//!
//! impl Task for Guess {
//!     type Batch = f64;
//!
//!     fn parameters(&self) -> &Parameters {
//!         &self.0
//!     }
//!
//!     fn batches(&self, share: Share) -> TaskResult<Batches<'_, f64>> {
//!         Ok(Box::new(share.steps.map(|step| Ok(StepBatches::new(vec![3.0], step)))))
//!     }
//!
//!     fn loss(&self, pass: &Pass, target: &f64) -> TaskResult<Loss> {
//!         let error = (self.1.as_tensor() - *target)?.sqr()?;
//!         Ok(Loss::mean_of(pass.trace(&error)?, 1))
//!     }
//! }
//!
//! let mut task = Guess(Parameters::new(), Var::new(0f32, &Device::Cpu)?);
//! task.0.add_trainable("guess", &task.1)?;
//! let mut settings = Settings::default();
//! (settings.train.steps, settings.optimizer.lr) = (200, 0.1);
//!
//! let folder = tempfile::tempdir()?;
//! Trainer::new(&task, &settings, folder.path()).run()?;
//! assert!((task.1.to_scalar::<f32>()? - 3.0).abs() < 0.01);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod accumulator;
mod agreement;
mod average;
mod buckets;
mod buffers;
mod changes;
mod checkpoint;
mod clip;
mod connection;
mod data_wait;
mod error;
mod exchange;
mod log;
mod loss;
mod memory_trial;
mod messages;
mod non_finite;
mod objective;
mod observer;
mod optimizer;
mod partial_sums;
mod patterns;
mod profile;
mod ranges;
mod rank_times;
mod report;
mod run_files;
mod runtime;
mod schedule;
mod seeded;
mod settings;
mod shards;
mod task;
mod tensorboard;
mod terminal;
mod times;
mod totals;
mod trainer;
mod validation;

pub use accumulator::{Accumulator, Reduced, StepGradients};
pub use average::{EmaSettings, MovingAverage};
pub use buckets::bucket_shares;
pub use candle_core;
pub use checkpoint::{Best, Checkpoint, CheckpointStore, Inputs, Progress};
pub use clip::Clip;
pub use connection::connect;
pub use data_wait::{Demand, MAX_WAITING};
pub use error::{Error, Result};
pub use exchange::gather;
pub use loss::Loss;
pub use memory_trial::{Footprint, memory_trial};
pub use messages::{PROGRESS_TARGET, redirect_messages, show_failure, show_messages};
pub use non_finite::NonFiniteCause;
pub use objective::Objective;
pub use observer::{Event, Observer, StepRecord, Summary};
pub use optimizer::{MuonScaling, Optimizer, OptimizerName, OptimizerSettings, ParameterGroup};
pub use profile::{OpCost, Profile};
pub use rank_times::RankTimes;
pub use report::write_report;
pub use runtime::{DeviceKind, Runtime};
pub use schedule::{Constant, Plateau, Schedule, ScheduleName, ScheduleSettings};
pub use seeded::SeededVarMap;
pub use settings::{
    CheckpointSettings, PrecisionChoice, RunSettings, Settings, ValidationSettings,
};
pub use task::{Batches, Criterion, Metrics, Pass, Share, StepBatches, Task, TaskResult};
pub use terminal::{Terminal, clock};
pub use times::Times;
pub use trainer::Trainer;
pub use validation::{ValidationRecord, share_of, validate};
