//! The one call that runs a job on any number of ranks.

use tracing::Level;

use crate::{Collective, Failure, Result, Settings};

/// Runs `job` once on each rank, and watches that none dies, freezes or stalls.
///
/// - Under `mpiexec`, `srun` or `torchrun`, this process is one of the launcher's ranks.
/// - Otherwise, with `settings.devices` above 1, it starts that many copies of the program, with
///   the same arguments, and supervises them; in each copy, this call runs the job. No rank
///   outlives the supervisor, even if that is killed, and only the supervisor returns an error.
/// - Otherwise the job runs here, in a world of one.
///
/// So call it once and early, and do the work inside it: what comes before and after runs in every
/// process. On several ranks, rayon's global pool gets the rank's share of the cores.
///
/// A job that is to be ended, but is stuck where no error can reach it, has its process ended.
pub fn launch(
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    settings.check()?;
    #[cfg(unix)]
    return crate::job::launch(settings, job);
    #[cfg(not(unix))]
    return match settings.devices {
        1 => job(&crate::Solo).map_err(crate::Error::Job),
        _ => Err(crate::Error::Setting { key: "dist.devices", problem: "must be 1 here".into() }),
    };
}

/// For the log output of a program that calls [`launch`]: returns true if a message is not this
/// process's to print.
///
/// A rank's warning or error goes to the supervisor, or else to rank 0, which reports it once
/// through `tracing`, with the rank. Other messages are for rank 0 to print. Of those from before
/// the job began, only errors are printed by every process.
#[doc(hidden)]
pub fn relay_message(level: Level, message: &str) -> bool {
    #[cfg(unix)]
    return crate::job::relay_message(level, message);
    #[cfg(not(unix))]
    return false;
}
