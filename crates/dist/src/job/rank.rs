//! One rank of a multi-process job: runs the job, and implements [`Collective`] through the coordinator (the hub).

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
};

use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use super::{
    link::Link,
    lock,
    transfer::{Mover, Transport},
    wire::{Operation, Report},
};
use crate::{
    Background, Bucket, Collective, Error, Failure, Owned, Ready, Result, Solo, SumOrder,
    collective::{check, usable_cores},
};

struct Rank {
    link: Arc<Link>,
    local_rank: usize,
    former_gpu: Option<u128>,
    threads: usize,
    /// Locked for a whole collective operation, so that two threads cannot interleave their calls.
    mover: Mutex<Mover>,
}

/// Runs the job. Returns once all ranks have finished it. If any rank fails, returns the failure that the hub reports.
pub(super) fn run(
    link: &Arc<Link>,
    local_rank: Option<usize>,
    former_gpu: Option<u128>,
    transport: impl FnOnce() -> Result<Transport>,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    let whole_job = || {
        let rank = Rank { former_gpu, ..Rank::join(link, local_rank, transport()?)? };
        // This fails, harmlessly, if the program has already built the global pool.
        let _ = rayon::ThreadPoolBuilder::new().num_threads(rank.threads).build_global();
        job(&rank)?;
        link.call(Operation::Finish, &[])?;
        Ok(lock(&rank.mover).finish(link)?)
    };
    let outcome = catch_unwind(AssertUnwindSafe(whole_job)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(Failure::new(format!("panicked: {text}")))
    });
    let outcome = outcome.map_err(|failure| {
        // A send error is ignored, since `await_verdict` then returns the reason for the lost connection.
        let _ = link.report(&Report::Failed(failure), &[]);
        Error::Job(link.await_verdict())
    });
    link.release();
    outcome
}

/// The host and CPU cores that a rank runs on.
#[derive(Serialize, Deserialize)]
struct Affinity {
    host: String,
    /// The cores in the affinity mask; empty if unknown.
    cores: Vec<usize>,
}

impl Affinity {
    fn of_process() -> Self {
        #[cfg(target_os = "linux")]
        let cores = rustix::thread::sched_getaffinity(None).map_or(Vec::new(), |mask| {
            (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect()
        });
        #[cfg(not(target_os = "linux"))]
        let cores = Vec::new();
        // Identify the host by its boot ID: containers on one host share its cores, but have different host names.
        let host = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        Self { host: host.unwrap_or_else(|_| super::external::host_name()), cores }
    }

    /// Whether two ranks share cores. Ranks that a launcher pinned to separate cores do not.
    fn competes_with(&self, other: &Self) -> bool {
        let overlaps = self.cores.iter().any(|core| other.cores.binary_search(core).is_ok());
        self.host == other.host && (overlaps || self.cores.is_empty())
    }
}

impl Rank {
    fn join(link: &Arc<Link>, local_rank: Option<usize>, transport: Transport) -> Result<Self> {
        let local = Affinity::of_process();
        let message = serde_json::to_vec(&local).map_err(|error| link.error(error))?;
        let ranks = link.call(Operation::AllGather, &message)?;
        let ranks = ranks.iter().map(|json| serde_json::from_slice::<Affinity>(json));
        let ranks: Vec<_> = ranks.collect::<Result<_, _>>().map_err(|error| link.error(error))?;

        let competitors = ranks.iter().filter(|rank| local.competes_with(rank)).count();
        let local_index = ranks[..link.rank].iter().filter(|rank| rank.host == local.host).count();
        Ok(Self {
            link: link.clone(),
            former_gpu: None,
            local_rank: local_rank.unwrap_or(local_index),
            threads: (usable_cores() / competitors.max(1)).max(1),
            mover: Mutex::new(Mover::new(transport)),
        })
    }

    fn call(&self, operation: Operation, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        let _guard = lock(&self.mover);
        self.link.call(operation, payload)
    }
}

impl Collective for Rank {
    fn rank(&self) -> usize {
        self.link.rank
    }

    fn world_size(&self) -> usize {
        self.link.world_size
    }

    fn local_rank(&self) -> usize {
        self.local_rank
    }

    fn threads(&self) -> usize {
        self.threads
    }

    fn reduce_scatter(
        &self,
        order: &SumOrder,
        device: &Device,
        buckets: &mut dyn Iterator<Item = Bucket>,
    ) -> Result<Vec<Option<Tensor>>> {
        if self.world_size() == 1 {
            return Solo.reduce_scatter(order, device, buckets);
        }
        let mut sums = Vec::new();
        for (ready, tensors) in buckets {
            check(self, Some(order), &tensors)?;
            sums.extend(lock(&self.mover).start(
                &self.link,
                Some(order),
                device,
                &ready,
                tensors,
            )?);
        }
        lock(&self.mover).wait(&self.link).map(|()| sums)
    }

    fn gather_owned(&self, device: &Device, tensors: Vec<Owned>) -> Result<Vec<Tensor>> {
        if self.world_size() == 1 {
            return Solo.gather_owned(device, tensors);
        }
        check(self, None, &tensors)?;
        let mut mover = lock(&self.mover);
        let gathered = mover.start(&self.link, None, device, &Ready::default(), tensors)?;
        mover.wait(&self.link).map(|()| gathered.into_iter().flatten().collect())
    }

    fn combine(
        &self,
        bytes: &[u8],
        summarize: &mut dyn FnMut(Vec<Vec<u8>>) -> Vec<u8>,
    ) -> Result<Vec<u8>> {
        let _guard = lock(&self.mover);
        let mut reply = self.link.call(Operation::Combine, bytes)?;
        if self.rank() == 0 {
            reply = self.link.call(Operation::Broadcast { root: 0 }, &summarize(reply))?;
        }
        Ok(reply.pop().unwrap_or_default())
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.call(Operation::AllGather, bytes)
    }

    fn broadcast(&self, root: usize, bytes: &[u8]) -> Result<Vec<u8>> {
        let payload = if self.rank() == root { bytes } else { &[] };
        let from_root = self.call(Operation::Broadcast { root }, payload)?.pop();
        from_root.ok_or(Error::NoSuchRank { rank: root, world_size: self.world_size() })
    }

    fn barrier(&self) -> Result<()> {
        self.call(Operation::Barrier, &[]).map(drop)
    }

    fn announce(&self, step: u64, activity: &str) {
        self.link.activity.announce(step, activity);
        // Send the status now, in case the process is about to die. The link's reader handles a send failure.
        let _ = self.link.send_heartbeat();
    }

    fn announce_background(&self, background: Background) {
        self.link.activity.set_background(background);
    }

    fn announce_gpu(&self, id: Option<u128>) {
        let _ = self.link.report(&Report::Gpu(id), &[]);
    }

    fn former_gpu(&self) -> Option<u128> {
        self.former_gpu
    }
}

#[cfg(test)]
mod tests {
    use super::Affinity;

    #[test]
    fn ranks_share_out_only_the_cores_that_they_have_in_common() {
        let on = |host: &str, cores: &[usize]| Affinity { host: host.into(), cores: cores.into() };
        let others = [on("a", &[0, 1]), on("a", &[1, 2]), on("a", &[2, 3]), on("b", &[0])];
        let competes = others.map(|other| on("a", &[0, 1]).competes_with(&other));
        assert_eq!(competes, [true, true, false, false]);
    }
}
