//! [`launch`], the entry point that runs a job on any number of ranks.

use std::{ffi::OsString, path::PathBuf, sync::OnceLock};

use tracing::Level;

use crate::{Collective, Failure, Result, Settings};

pub(crate) static RANK_COMMAND: OnceLock<(PathBuf, Vec<OsString>)> = OnceLock::new();

/// Runs `job` once on each rank, and stops all ranks if one crashes, freezes or stalls.
///
/// - Under `mpiexec`, `srun` or `torchrun`, this process is one of the launcher's ranks.
/// - Otherwise, with `settings.devices` above 1 or with `settings.restarts`, this starts a copy of the program for
///   each device, with the same arguments, and becomes their supervisor. In each copy, this call runs the job. Only the supervisor
///   returns an error, and the ranks end with it even if it is killed. A restart runs `job` from its beginning.
/// - Otherwise the job runs in this process, as the only rank.
///
/// Call `launch` once and early, and do the work inside `job`: code before and after the call runs in every process.
/// With several ranks, rayon's global pool is sized to the rank's share of the cores.
///
/// If the job must stop but `job` does not return, for example from a blocked read, its process is forced to exit.
pub fn launch(
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    settings.check()?;
    #[cfg(unix)]
    return crate::job::launch(settings, job);
    #[cfg(not(unix))]
    return match settings.devices {
        1 if settings.restarts > 0 => Err(crate::Error::Setting {
            key: "dist.restarts",
            problem: "needs Unix; set it to 0, or use Linux or WSL".into(),
        }),
        1 => job(&crate::Solo).map_err(crate::Error::Job),
        devices => Err(crate::Error::Setting {
            key: "dist.devices",
            problem: format!(
                "is {devices}, but Consort runs on one device on Windows; set it to 1, or use Linux or WSL"
            ),
        }),
    };
}

/// Sets the command with which [`launch`] starts each rank, where running this executable again would not do: Python's
/// executable, for example, does not know its virtual environment. Only the first call has an effect.
pub fn start_ranks_with(program: PathBuf, arguments: Vec<OsString>) {
    RANK_COMMAND.get_or_init(|| (program, arguments));
}

/// Routes a log message in a program that calls [`launch`]. Returns true if this process should not print it.
///
/// Warnings and errors are sent to the supervisor, or else to rank 0, which logs each once through `tracing`, with the
/// sender's rank. Only rank 0 prints other messages. Before the job starts, only errors are printed by every process.
#[doc(hidden)]
#[cfg_attr(not(unix), expect(unused_variables))]
pub fn relay_message(level: Level, message: &str) -> bool {
    #[cfg(unix)]
    return crate::job::relay_message(level, message);
    #[cfg(not(unix))]
    return false;
}
