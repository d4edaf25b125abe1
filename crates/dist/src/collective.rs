//! The [`Collective`] trait (sums, gathers, broadcast, barrier), and [`Solo`], its single-rank case.

use std::sync::Arc;

use candle_core::{Device, Shape, Tensor};

use crate::{Error, Ready, Result, SumOrder};

/// An all-reduce splits a tensor among the ranks if it has this many elements.
const SPLIT_FROM: usize = 1 << 16;

/// An `f32` tensor that one rank is responsible for, with what this rank has of it.
#[derive(Clone, Debug)]
pub struct Owned {
    /// The rank that gets the tensor's sum, or whose value the others get.
    pub owner: usize,
    /// The tensor's shape.
    pub shape: Shape,
    /// For a sum, this rank's partial sums: one for each of its [subtrees](SumOrder::subtrees). For a gather, the value
    /// on the owner, and nothing elsewhere.
    pub values: Vec<Tensor>,
}

/// Tensors that are summed together. [`Ready`] marks when they have been computed, so they may come from any thread.
pub type Bucket = (Ready, Vec<Owned>);

/// One rank's handle on the process group. Every rank must make the same calls in the same order.
pub trait Collective: Sync {
    /// This process's rank, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// This process's index among the ranks on its host, which selects its GPU.
    fn local_rank(&self) -> usize {
        self.rank()
    }

    /// The number of CPU threads this rank should use: its share of the host's usable cores.
    fn threads(&self) -> usize {
        (usable_cores() / self.world_size()).max(1)
    }

    /// Adds up each tensor's partial sums from all ranks, in `order`. Returns an entry for each tensor of each bucket,
    /// which is the sum, on `device`, if this rank is its owner.
    ///
    /// On a GPU, buckets are queued without waiting for the previous one, so they run back to back.
    fn reduce_scatter(
        &self,
        order: &SumOrder,
        device: &Device,
        buckets: &mut dyn Iterator<Item = Bucket>,
    ) -> Result<Vec<Option<Tensor>>>;

    /// Returns each tensor as its owner has it, on `device`.
    ///
    /// GPU tensors must not depend on work still queued on another thread's CUDA stream.
    fn gather_owned(&self, device: &Device, tensors: Vec<Owned>) -> Result<Vec<Tensor>>;

    /// Replaces each `f32` tensor with its sum over all ranks. Every rank gets the same bits.
    ///
    /// GPU tensors must not depend on work still queued on another thread's CUDA stream.
    fn all_reduce(&self, tensors: &mut [Tensor]) -> Result<()> {
        let (rank, size) = (self.rank(), self.world_size());
        if size == 1 {
            return Ok(());
        }
        let failed = |error: candle_core::Error| Error::Transport { rank, cause: error.into() };
        let gpu = tensors.iter().map(Tensor::device).find(|device| device.is_cuda());
        let device = gpu.cloned().unwrap_or(Device::Cpu);
        let count = |tensor: &Tensor| if tensor.elem_count() < SPLIT_FROM { 1 } else { size };
        let mut parts = Vec::new();
        for tensor in tensors.iter() {
            let (flat, len) = (tensor.detach().flatten_all().map_err(failed)?, tensor.elem_count());
            for index in 0..count(tensor) {
                let [start, end] = [index, index + 1].map(|index| index * len / count(tensor));
                let values = vec![flat.narrow(0, start, end - start).map_err(failed)?];
                parts.push(Owned {
                    owner: parts.len() % size,
                    shape: (end - start).into(),
                    values,
                });
            }
        }
        let (order, bucket) = (SumOrder::new(vec![1; size]), (Ready::default(), parts.clone()));
        let sums = self.reduce_scatter(&order, &device, &mut [bucket].into_iter())?;
        parts.iter_mut().zip(sums).for_each(|(part, sum)| part.values = Vec::from_iter(sum));
        let mut sums = self.gather_owned(&device, parts)?.into_iter();
        for tensor in tensors {
            let sum = Tensor::cat(&Vec::from_iter(sums.by_ref().take(count(tensor))), 0);
            let sum = sum.and_then(|sum| sum.reshape(tensor.shape())?.to_device(tensor.device()));
            *tensor = sum.map_err(failed)?;
        }
        Ok(())
    }

    /// Gathers every rank's bytes, in rank order. Their lengths may differ.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Calls `summarize` on rank 0 with every rank's bytes, and returns its result on every rank.
    ///
    /// The traffic grows with the number of ranks, and not with its square as in [`Collective::all_gather`].
    fn combine(
        &self,
        bytes: &[u8],
        summarize: &mut dyn FnMut(Vec<Vec<u8>>) -> Vec<u8>,
    ) -> Result<Vec<u8>> {
        let all = self.all_gather(bytes)?;
        self.broadcast(0, &if self.rank() == 0 { summarize(all) } else { Vec::new() })
    }

    /// Returns the bytes of rank `root` on every rank.
    fn broadcast(&self, root: usize, bytes: &[u8]) -> Result<Vec<u8>> {
        let payload = if self.rank() == root { bytes } else { &[] };
        let gathered = self.all_gather(payload)?.into_iter().nth(root);
        gathered.ok_or(Error::NoSuchRank { rank: root, world_size: self.world_size() })
    }

    /// Returns once every rank has called it.
    fn barrier(&self) -> Result<()> {
        self.all_gather(&[]).map(drop)
    }

    /// Records this rank's current step and activity, such as `saving`.
    ///
    /// The call counts as progress for stall detection, and the activity is shown if the job stalls. All ranks must
    /// have announced the same step when they enter a collective operation.
    fn announce(&self, _step: u64, _activity: &str) {}

    /// Registers a callback that describes this rank's background work, such as `reading a.wav`.
    ///
    /// The callback runs several times a second, and its text is shown if the job stalls.
    fn announce_background(&self, _background: Background) {}

    /// Records the ID of the GPU that this rank has opened. `None` says that its [former one](Collective::former_gpu)
    /// is gone: if this rank then fails, the job restarts without it.
    fn announce_gpu(&self, _id: Option<u128>) {}

    /// The ID of the GPU that this rank had before the job was restarted.
    fn former_gpu(&self) -> Option<u128> {
        None
    }
}

/// A callback that describes what a rank's background threads are doing. Returns an empty string if they are idle.
pub type Background = Arc<dyn Fn() -> String + Send + Sync>;

/// The number of cores this process may use, given its affinity mask and cgroup quota.
pub(crate) fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Checks the arguments of a sum in `order`, or else of a gather.
pub(crate) fn check(
    world: &dyn Collective,
    order: Option<&SumOrder>,
    tensors: &[Owned],
) -> Result<()> {
    let (rank, world_size) = (world.rank(), world.world_size());
    let refuse = |problem: String| Err(Error::Transport { rank, cause: problem.into() });
    if let Some(size) = order.map(SumOrder::world_size).filter(|&size| size != world_size) {
        return refuse(format!(
            "the order of a sum is for {size} ranks, but there are {world_size}"
        ));
    }
    let subtrees = order.map(|order| order.subtrees(order.terms_of(rank..rank + 1)).len());
    for Owned { owner, shape, values } in tensors {
        let count = subtrees.unwrap_or((*owner == rank).into());
        let fits = |value: &Tensor| {
            value.shape() == shape && (world_size == 1 || value.dtype() == candle_core::DType::F32)
        };
        if *owner >= world_size {
            return Err(Error::NoSuchRank { rank: *owner, world_size });
        } else if values.len() != count || !values.iter().all(fits) {
            return refuse(format!(
                "expected {count} F32 tensors of shape {shape:?}, not {values:?}"
            ));
        }
    }
    Ok(())
}

/// The [`Collective`] of a single rank. Every operation returns its input.
#[derive(Clone, Copy, Debug, Default)]
pub struct Solo;

impl Collective for Solo {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn reduce_scatter(
        &self,
        order: &SumOrder,
        _device: &Device,
        buckets: &mut dyn Iterator<Item = Bucket>,
    ) -> Result<Vec<Option<Tensor>>> {
        let tensors = Vec::from_iter(buckets.flat_map(|(_, tensors)| tensors));
        check(self, Some(order), &tensors)?;
        Ok(tensors.into_iter().map(|mut tensor| tensor.values.pop()).collect())
    }

    fn gather_owned(&self, _device: &Device, tensors: Vec<Owned>) -> Result<Vec<Tensor>> {
        check(self, None, &tensors)?;
        Ok(tensors.into_iter().flat_map(|tensor| tensor.values).collect())
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![bytes.to_vec()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broadcast_comes_from_a_rank_that_exists() {
        assert_eq!(Solo.broadcast(0, b"config").unwrap(), b"config");
        let error = Solo.broadcast(1, b"config").unwrap_err();
        assert_eq!(error.to_string(), "there is no rank 1 in a world of 1");
    }
}
