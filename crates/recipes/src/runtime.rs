//! The threads and kernels of a process.

use consort_dist::Collective;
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
    /// The gigabytes that a training process may take. Unset, its share of what is spare.
    pub memory_gb: Option<f64>,
    /// Whether training times each op, and writes a trace. A run does not record it.
    pub profile: bool,
}

impl Runtime {
    pub(crate) const MAX_THREADS: usize = 1024;

    /// Runs `job` on a pool of these threads, with these kernels, as one rank of `world`.
    pub fn run<T: Send>(
        &self,
        world: &dyn Collective,
        job: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let (kernels, threads) = (self.kernels()?, self.threads.unwrap_or_else(|| world.threads()));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20);
        let pool =
            pool.thread_name(|index| format!("kernel-{index}")).build().map_err(|error| {
                Error::Failed(format!(
                    "cannot start {threads} threads: {error}; lower runtime.threads"
                ))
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
