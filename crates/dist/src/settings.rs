//! The `dist` section of a config.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The number of ranks, how they communicate, and the timeouts that detect a hung rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// Number of ranks (processes) to start on this host, from 1 to 256. Under a launcher such as `torchrun`, leave it
    /// at 1 or match the launcher's world size.
    pub devices: usize,
    /// Back end for CPU tensors: `auto` (shared memory on one host; across hosts, MPI if available,
    /// otherwise TCP), `mpi` or `tcp`. GPU tensors use NCCL.
    pub backend: Backend,
    /// Whether to ignore a launcher such as `srun`, and run each process that it starts as a separate job.
    pub ignore_launcher: bool,
    /// Seconds before the job fails if a rank does not connect, a rank sends no heartbeat, or a transfer hangs.
    /// From 1 to 1e9.
    pub timeout: f64,
    /// Seconds that a live rank may sit idle (no progress, almost no CPU use) before a warning. From 1 to 1e9.
    pub stall_warning: f64,
    /// Seconds that a live rank may sit idle (no progress, almost no CPU use) before the job fails. From 1 to 1e9.
    pub stall_timeout: f64,
    /// Number of times that the job restarts by itself after a rank crashes, freezes or loses its GPU. A launcher such
    /// as `torchrun` does its own restarting.
    pub restarts: usize,
}

/// Back ends for CPU tensors. GPU tensors use NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// Shared memory on one host; across hosts, MPI if available, otherwise TCP.
    Auto,
    /// MPI. Needs an MPI launcher and `libmpi_abi.so.1`.
    Mpi,
    /// Tensors go over sockets, by way of rank 0 or the supervisor. Needs no library, and is the slowest.
    Tcp,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            devices: 1,
            backend: Backend::Auto,
            ignore_launcher: false,
            timeout: 30.0,
            stall_warning: 60.0,
            stall_timeout: 1800.0,
            restarts: 0,
        }
    }
}

impl Settings {
    const MAX_DEVICES: usize = 256;

    /// Returns an error for the first value that is out of range.
    pub fn check(&self) -> Result<()> {
        let values = [
            ("dist.devices", self.devices as f64, Self::MAX_DEVICES as f64),
            ("dist.timeout", self.timeout, 1e9),
            ("dist.stall_warning", self.stall_warning, 1e9),
            ("dist.stall_timeout", self.stall_timeout, 1e9),
        ];
        match values.into_iter().find(|(_, value, max)| !(1.0..=*max).contains(value)) {
            Some((key, value, max)) => {
                let problem = format!("is {value}, but must be from 1 to {max}");
                Err(Error::Setting { key, problem })
            }
            None => Ok(()),
        }
    }

    /// Whether the job runs in child processes of this one, unless an external launcher has started it.
    pub fn starts_processes(&self) -> bool {
        self.devices > 1 || self.restarts > 0
    }

    /// The number of ranks that [`launch`](crate::launch) will use: an external launcher's, or else `devices`.
    pub fn world_size(&self) -> Result<usize> {
        #[cfg(unix)]
        if let Some(place) = crate::job::Placement::of_job(self)? {
            return Ok(place.world_size);
        }
        Ok(self.devices)
    }

    /// This process's rank, if an external launcher has started several.
    pub fn external_rank(&self) -> Result<Option<usize>> {
        #[cfg(unix)]
        return Ok(crate::job::Placement::of_job(self)?.map(|place| place.rank));
        #[cfg(not(unix))]
        return Ok(None);
    }
}
