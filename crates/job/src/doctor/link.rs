//! Measures how fast the ranks of a job can sum tensors.

use std::time::Instant;

use candle_core::{DType, Device, Tensor};
use consort_dist::Collective;

use crate::Result;

/// The elements of the timed all-reduce on each rank, and at most on all ranks together.
const LEN: usize = 1 << 23;
const TOTAL_LEN: usize = 1 << 26;
const ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    /// The time of one small collective operation.
    pub(super) latency_secs: f64,
    /// The bytes of each rank that an all-reduce gets through in a second.
    pub(super) bytes_per_sec: f64,
}

impl Link {
    /// All ranks must call it together.
    pub(super) fn measure(world: &dyn Collective, device: &Device) -> Result<Self> {
        let fastest = |operation: &mut dyn FnMut() -> consort_dist::Result<()>| {
            (0..=ROUNDS).try_fold(f64::INFINITY, |best, _| {
                world.barrier()?;
                let began = Instant::now();
                operation().map(|()| best.min(began.elapsed().as_secs_f64()))
            })
        };
        let len = LEN.min(TOTAL_LEN / world.world_size());
        let mut tensors = [Tensor::zeros(len, DType::F32, device)?];
        let latency_secs = fastest(&mut || world.barrier()).map_err(consort_train::Error::from)?;
        let secs =
            fastest(&mut || world.all_reduce(&mut tensors)).map_err(consort_train::Error::from)?;
        // An all-reduce is two collective operations.
        let moving_secs = (secs - 2.0 * latency_secs).max(0.1 * secs);
        Ok(Self { latency_secs, bytes_per_sec: (len * size_of::<f32>()) as f64 / moving_secs })
    }
}
