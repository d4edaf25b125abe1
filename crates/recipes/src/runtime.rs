//! The threads and kernels of a process.

use consort_ops::Kernels;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The `runtime` section: how a job runs. The thread count changes no result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Runtime {
    /// The thread budget of kernels and loader. Unset, the process's share of the usable cores.
    pub threads: Option<usize>,
    /// `avx512`, `avx2`, `portable` or `plain`. Unset, the fastest that the processor has.
    pub kernels: Option<String>,
}

impl Runtime {
    pub(crate) const MAX_THREADS: usize = 1024;

    /// Runs `job` on a pool of these threads, with these kernels. `ranks` processes share the host.
    pub fn run<T: Send>(&self, ranks: usize, job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let kernels = self.kernels()?;
        // This count respects the affinity mask and a cgroup's quota.
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = self.threads.unwrap_or_else(|| (cores() / ranks.max(1)).max(1));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20).build();
        let pool = pool.map_err(|error| {
            Error::Failed(format!("cannot start {threads} threads: {error}; lower runtime.threads"))
        })?;
        pool.install(|| kernels.scope(job))?
    }

    fn kernels(&self) -> Result<Kernels> {
        let Some(name) = &self.kernels else { return Ok(Kernels::current()) };
        Kernels::available().find(|kernels| kernels.to_string() == *name).ok_or_else(|| {
            let available: Vec<_> =
                Kernels::available().map(|kernels| kernels.to_string()).collect();
            let available = available.join(", ");
            Error::Config(format!(
                "runtime.kernels is `{name}`, but this processor has {available}"
            ))
        })
    }
}
