//! Starting the processes of a data-parallel job, watching them, and letting them agree.
//!
//! Code that is written against [`Collective`] runs unchanged on any number of ranks. [`launch`]
//! runs it on several processes of one host, and ends them all if one dies, freezes or falls out
//! of step.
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
mod host;
mod launch;

pub use collective::{Collective, Solo};
pub use error::{Error, Failure, Result};
pub use launch::{Settings, launch, relay_message};
