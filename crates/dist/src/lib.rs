//! Launches and monitors the processes (ranks) of a data-parallel job, and provides their collective operations.
//!
//! Code that is written against [`Collective`] runs unchanged on any number of ranks. [`launch`]
//! runs it on processes that it starts, or that `mpiexec`, `srun` or `torchrun` have started, and
//! stops or restarts them all if one crashes, hangs or desynchronises. Sums that follow a [`SumOrder`]
//! have the same bits on any number of ranks.
//!
//! ```
//! use consort_dist::{Settings, launch};
//!
//! // With `settings.devices = 4`, four copies of this program would each run the closure.
//! let settings = Settings::default();
//! launch(&settings, |world| {
//!     let ranks = world.all_gather(&[world.rank() as u8])?;
//!     assert_eq!(ranks.len(), world.world_size());
//!     Ok(())
//! })?;
//! # Ok::<(), consort_dist::Error>(())
//! ```

mod collective;
mod error;
#[cfg(unix)]
mod job;
mod launch;
mod order;
mod ready;
#[cfg_attr(not(unix), allow(dead_code))]
mod routes;
mod settings;
mod signals;

pub use candle_core;
pub use collective::{Background, Bucket, Collective, Owned, Solo};
pub use error::{Error, Failure, Result};
pub use launch::{launch, relay_message, start_ranks_with};
pub use order::SumOrder;
pub use ready::Ready;
pub use routes::Traffic;
pub use settings::{Backend, Settings};
pub use signals::{StopSignal, StopSignals};
