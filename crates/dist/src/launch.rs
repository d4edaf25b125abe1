//! The one call that runs a job on any number of ranks.

use serde::{Deserialize, Serialize};
use tracing::Level;

use crate::{Collective, Error, Failure, Result, Solo};

/// The `dist` section of a config.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The ranks to start on this host, each a process.
    pub devices: usize,
    /// The seconds that a rank may stay silent, as it does when it is frozen.
    pub timeout: f64,
    /// The seconds that a live rank may neither compute nor move on before there is a warning.
    pub stall_warning: f64,
    /// The seconds of that after which the job is ended.
    pub stall_timeout: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { devices: 1, timeout: 30.0, stall_warning: 60.0, stall_timeout: 1800.0 }
    }
}

impl Settings {
    const MAX_DEVICES: usize = 256;

    /// Refuses the first value that is out of range.
    pub fn check(&self) -> Result<()> {
        let values = [
            ("dist.devices", self.devices as f64, Self::MAX_DEVICES as f64),
            ("dist.timeout", self.timeout, 1e9),
            ("dist.stall_warning", self.stall_warning, 1e9),
            ("dist.stall_timeout", self.stall_timeout, 1e9),
        ];
        match values.into_iter().find(|(_, value, most)| !(1.0..=*most).contains(value)) {
            Some((key, value, most)) => {
                let problem = format!("is {value}, but must be from 1 to {most}");
                Err(Error::Setting { key, problem })
            }
            None => Ok(()),
        }
    }
}

/// Runs `job` once on each of `settings.devices` ranks.
///
/// With one, it runs in this process. With more, this process starts that many copies of the
/// program, with the same arguments, and supervises them; in each copy, this call runs the job.
/// So call it once and early, and do the work inside it: what comes before and after runs in every
/// process. Only the supervisor returns the job's error, so that it is reported once. No rank
/// outlives the supervisor, even if that is killed.
pub fn launch(
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    settings.check()?;
    if settings.devices == 1 {
        return job(&Solo).map_err(Error::Job);
    }
    #[cfg(unix)]
    return crate::host::launch(settings, job);
    #[cfg(not(unix))]
    return Err(Error::Setting { key: "dist.devices", problem: "must be 1 on this system".into() });
}

/// For a program's log output: returns true if a message is not this process's to print.
///
/// In a rank that [`launch`] started, a warning or error goes to the supervisor, which reports it
/// once through `tracing`, with the rank. Other messages are for rank 0 to print. Those from
/// before the job began are dropped, since the supervisor came the same way.
pub fn relay_message(level: Level, message: &str) -> bool {
    #[cfg(unix)]
    return crate::host::relay_message(level, message);
    #[cfg(not(unix))]
    return false;
}
