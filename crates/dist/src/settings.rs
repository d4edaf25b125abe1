//! The `dist` section of a config.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How many ranks a job has, how they communicate, and how long they may keep each other waiting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The ranks to start on this host, each a process.
    pub devices: usize,
    /// What carries the sums of tensors that are not on a GPU.
    pub backend: Backend,
    /// Whether each process that a launcher such as `srun` starts is a job of its own.
    pub ignore_launcher: bool,
    /// The seconds that a rank may stay silent, as it does when it is frozen or has not started.
    pub timeout: f64,
    /// The seconds that a live rank may neither compute nor move on before there is a warning.
    pub stall_warning: f64,
    /// The seconds of that after which the job is ended.
    pub stall_timeout: f64,
}

/// The ways to sum tensors that are on CPUs. Those on GPUs take NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// Shared memory on one host; on several, MPI if it is at hand, and otherwise TCP.
    Auto,
    /// MPI, which needs its launcher and `libmpi_abi.so.1`.
    Mpi,
    /// Every rank sends its elements to rank 0. It needs nothing, and is the slowest.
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
        }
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

    /// The ranks that [`launch`](crate::launch) will run a job on: an outside launcher's, if one
    /// started this process, and otherwise `devices`.
    pub fn world_size(&self) -> Result<usize> {
        #[cfg(unix)]
        if let Some(place) = crate::job::Place::of_job(self)? {
            return Ok(place.world_size);
        }
        Ok(self.devices)
    }
}
