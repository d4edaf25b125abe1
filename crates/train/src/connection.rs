//! Checks the ranks' GPUs and starts NCCL, before training allocates GPU memory.

use std::env;

use candle_core::{DType, Device, Tensor};
use consort_dist::Collective;
use consort_ops::gpu;

use crate::{Error, Result, buckets::LEN_PER_RANK, exchange::gather};

/// A rank's GPU UUID and its `NCCL_HOSTID`, which can make NCCL treat two processes as separate hosts.
type GpuId = Option<([u8; 16], Option<String>)>;

/// Checks that either each rank has its own GPU or no rank has one. Then starts NCCL, so that NCCL's buffers are
/// allocated before free memory is measured. Every rank must call it.
pub fn connect(world: &dyn Collective, device: &Device) -> Result<()> {
    if world.world_size() == 1 {
        return Ok(());
    }
    let local: GpuId = gpu::describe(device).map(|gpu| (gpu.uuid, env::var("NCCL_HOSTID").ok()));
    check(&gather(world, &local)?).map_err(Error::Runtime)?;
    if local.is_some() {
        gpu::require_nccl().map_err(crate::runtime::unavailable)?;
        // NCCL allocates more memory at the first transfer to each peer. A large all-reduce uses all of the routes.
        world.all_reduce(&mut [Tensor::zeros(2 * LEN_PER_RANK, DType::F32, device)?])?;
    }
    Ok(())
}

fn check(ids: &[GpuId]) -> Result<(), String> {
    for (rank, id) in ids.iter().enumerate().skip(1) {
        if id.is_some() != ids[0].is_some() {
            let [with, without] = if id.is_some() { [rank, 0] } else { [0, rank] };
            return Err(format!(
                "rank {with} has a GPU, but rank {without} has none; --device cuda shows why, and \
                 --device cpu runs all ranks on the CPU"
            ));
        }
        if let Some(other) = ids[..rank].iter().position(|it| it.is_some() && it == id) {
            return Err(format!(
                "ranks {other} and {rank} would train on the same GPU; start one rank for each GPU \
                 (--devices), and name a GPU for each in runtime.cards or leave it unset"
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check;

    #[test]
    fn ranks_need_a_gpu_each_or_none() {
        let on = |gpu: u8, host: Option<&str>| Some(([gpu; 16], host.map(str::to_owned)));
        assert_eq!(check(&[None, None]), Ok(()));
        assert_eq!(check(&[on(0, None), on(1, None)]), Ok(()));
        assert_eq!(check(&[on(0, Some("a")), on(0, Some("b"))]), Ok(()));
        let shared = check(&[on(0, None), on(1, None), on(1, None)]).unwrap_err();
        assert!(shared.starts_with("ranks 1 and 2 would train on the same GPU"), "{shared}");
        let mixed = check(&[None, on(0, None)]).unwrap_err();
        assert!(mixed.starts_with("rank 1 has a GPU, but rank 0 has none"), "{mixed}");
    }
}
