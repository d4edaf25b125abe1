//! The device, threads and kernels of a process.

use std::sync::Once;

use candle_core::Device;
use consort_dist::Collective;
use consort_ops::{
    Kernels,
    gpu::{self, Unavailable},
};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The `runtime` section: how a job runs. The thread count changes no result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Runtime {
    /// Device to compute on: `cpu` or `cuda`. Unset, a GPU if the build supports CUDA and there is one, else the CPU.
    pub device: Option<DeviceKind>,
    /// GPU index of each rank on a host. Empty, rank N uses GPU N, or GPU 0 if that is the only one it sees.
    pub cards: Vec<usize>,
    /// CPU threads per process for kernels and the data loader, from 1 to 1024. Unset, an equal share of the cores.
    pub threads: Option<usize>,
    /// Kernels: `avx512`, `avx2`, `portable`, or `plain` (slow Candle ops, also on a GPU). Unset, the fastest.
    pub kernels: Option<String>,
    /// Memory limit of a training process, in GB, from 0.001 to 1,000,000: GPU memory if it trains on a GPU, and
    /// otherwise RAM. Unset, the process's share of the free memory.
    pub memory_gb: Option<f64>,
    /// Whether training times each op and writes a trace. Not saved in the run's config.
    pub profile: bool,
    /// Number of cores that the CPU kernels split their work for, from 1 to 1024, so that a profile can predict a
    /// larger machine. Unset, `runtime.threads`. Not saved in the run's config.
    pub split_cores: Option<usize>,
    /// Whether an output may replace any file, and not only Consort's earlier output for the same input. Inputs are never replaced.
    /// Not saved in the run's config.
    pub overwrite: bool,
}

/// What a job computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU for each rank.
    Cuda,
}

impl Runtime {
    /// Runs `job` on a pool of these threads, with these kernels, as one rank of `world`.
    pub fn run<T: Send, E: From<Error> + Send>(
        &self,
        world: &dyn Collective,
        job: impl FnOnce() -> Result<T, E> + Send,
    ) -> Result<T, E> {
        let (kernels, threads) = (self.kernels()?, self.threads.unwrap_or_else(|| world.threads()));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20);
        let pool =
            pool.thread_name(|index| format!("kernel-{index}")).build().map_err(|error| {
                Error::Runtime(format!(
                    "cannot start {threads} threads: {error}; lower runtime.threads"
                ))
            })?;
        let cores = self.split_cores.unwrap_or(threads);
        pool.install(|| kernels.scope(|| consort_ops::split_for(cores, job)))
            .map_err(Error::from)?
    }

    /// The device of this rank of `world`. After a restart of the job, that is the GPU that the rank had before.
    pub fn device(&self, world: &dyn Collective) -> Result<Device> {
        let id_of = |index| gpu::uuid(index).map(u128::from_be_bytes);
        let (index, device) = match world.former_gpu() {
            Some(id) => {
                let index = (0..gpu::count().unwrap_or(0)).find(|&index| id_of(index) == Some(id));
                let opened =
                    index.ok_or("the driver no longer shows it".to_owned()).and_then(|index| {
                        Ok((index, gpu::open(index).map_err(|reason| reason.to_string())?))
                    });
                opened.map_err(|reason| {
                    world.announce_gpu(None);
                    Error::Task(format!("its GPU is gone: {reason}").into())
                })?
            }
            None => match self.gpu_index(world.local_rank(), gpu::count)? {
                Some(index) => (index, gpu::open(index).map_err(unavailable)?),
                None => return Ok(Device::Cpu),
            },
        };
        id_of(index).into_iter().for_each(|id| world.announce_gpu(Some(id)));
        if self.kernels()? != Kernels::Plain {
            gpu::require_nvrtc().map_err(unavailable)?;
        }
        Ok(device)
    }

    /// The settings that a run saves in its config: `threads` and `kernels`. The others apply to one launch only.
    pub fn lasting(&self) -> Self {
        Self { threads: self.threads, kernels: self.kernels.clone(), ..Self::default() }
    }

    /// The log line that names a run's devices and threads. Call it inside [`Runtime::run`].
    pub fn describe(devices: usize, device: &Device) -> String {
        let kind = gpu::describe(device)
            .map_or(format!("CPU, {} kernels", Kernels::current()), |it| it.name);
        format!("devices: {devices} ({kind}), threads on each: {}", rayon::current_num_threads())
    }

    /// The index of this rank's GPU; `None` for the CPU.
    fn gpu_index(
        &self,
        local_rank: usize,
        count: impl FnOnce() -> Result<usize, Unavailable>,
    ) -> Result<Option<usize>> {
        if self.device == Some(DeviceKind::Cpu) {
            return Ok(None);
        }
        let count = match (count(), self.device) {
            (Err(Unavailable::Feature), None) => return Ok(None),
            // Fall back to the CPU only if there is no GPU or no driver. A broken driver is an error, to be repaired.
            (found @ (Ok(0) | Err(Unavailable::Driver(_))), None) => {
                let reason = found.map_or_else(|it| it.to_string(), |_| "there is no GPU".into());
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    tracing::warn!(
                        "running on the CPU, since {reason}; --device cpu silences this"
                    );
                });
                return Ok(None);
            }
            (found, _) => found.map_err(unavailable)?,
        };
        let wanted = match self.cards[..] {
            // `srun`, for example, shows each rank only its own GPU. `connect` refuses a GPU that is shared.
            [] if count == 1 => 0,
            [] => local_rank,
            [only] => only,
            ref cards => *cards.get(local_rank).ok_or_else(|| {
                Error::Runtime(format!("runtime.cards is {cards:?}, fewer GPUs than ranks"))
            })?,
        };
        (wanted < count)
            .then_some(Some(wanted))
            .ok_or_else(|| unavailable(Unavailable::NoSuchGpu { wanted, count }))
    }

    fn kernels(&self) -> Result<Kernels> {
        let Some(name) = &self.kernels else { return Ok(Kernels::current()) };
        Kernels::available().find(|kernels| kernels.to_string() == *name).ok_or_else(|| {
            let available: Vec<_> =
                Kernels::available().map(|kernels| kernels.to_string()).collect();
            let available = available.join(", ");
            Error::Runtime(format!(
                "runtime.kernels is `{name}`, but this processor has {available}"
            ))
        })
    }
}

pub(crate) fn unavailable(reason: Unavailable) -> Error {
    Error::Runtime(format!("cannot run on a GPU: {reason}. --device cpu runs without one"))
}

#[cfg(test)]
mod tests {
    use super::{DeviceKind::*, *};

    fn choose(
        device: Option<DeviceKind>,
        cards: &[usize],
        rank: usize,
        count: Result<usize, Unavailable>,
    ) -> Result<Option<usize>, String> {
        let runtime = Runtime { device, cards: cards.to_vec(), ..Runtime::default() };
        runtime.gpu_index(rank, || count).map_err(|error| error.to_string())
    }

    #[test]
    fn a_gpu_is_the_default_just_when_there_is_one() {
        for count in [Ok(0), Err(Unavailable::Feature), Err(Unavailable::Driver("none".into()))] {
            assert_eq!(choose(None, &[1], 0, count), Ok(None));
        }
        assert_eq!(choose(Some(Cpu), &[], 0, Ok(4)), Ok(None));
        assert_eq!(choose(None, &[], 2, Ok(4)), Ok(Some(2)));
        assert_eq!(choose(None, &[3, 1], 1, Ok(4)), Ok(Some(1)));
        assert_eq!(choose(Some(Cuda), &[0], 3, Ok(1)), Ok(Some(0)));
        assert_eq!(choose(None, &[], 3, Ok(1)), Ok(Some(0)));
    }

    #[test]
    fn what_is_missing_is_named() {
        let cases = [
            (choose(Some(Cuda), &[], 0, Err(Unavailable::Feature)), "--features cuda"),
            (choose(Some(Cuda), &[], 0, Err(Unavailable::Driver("none".into()))), "NVIDIA driver"),
            (choose(None, &[], 0, Err(Unavailable::Unusable("too old".into()))), "too old"),
            (choose(Some(Cuda), &[], 0, Ok(0)), "no GPU 0: the driver shows 0"),
            (choose(None, &[], 2, Ok(2)), "no GPU 2: the driver shows 2"),
            (choose(None, &[0, 1], 2, Ok(4)), "runtime.cards"),
        ];
        cases
            .iter()
            .for_each(|(it, text)| assert!(it.clone().unwrap_err().contains(text), "{it:?}"));
    }
}
