//! Samplers, which choose the examples of each step, and the split of a step across ranks.

mod buckets;
mod passes;
mod permutation;

use xxhash_rust::xxh3::xxh3_64;

pub use self::buckets::{BucketSampler, FrameBudget};
pub use self::passes::PassSampler;
use crate::error::require_positive;
use crate::{Key, Result};

/// Chooses the examples of each step, as a pure function of its seed and the step.
pub trait Sampler: Send + Sync {
    /// The global batch of `step`. Steps count from 1.
    fn plan(&self, step: u64) -> Plan;
}

/// The micro-batches of one global batch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    micro_batches: Vec<Vec<Key>>,
    /// The cost of each micro-batch, or `None` if all cost the same.
    costs: Option<Vec<u64>>,
}

impl Plan {
    /// A plan of these micro-batches, in this order.
    pub fn new(micro_batches: Vec<Vec<Key>>) -> Self {
        Self { micro_batches, costs: None }
    }

    /// A plan of micro-batches that differ in cost, which may be in any unit.
    pub fn with_costs(micro_batches: impl IntoIterator<Item = (Vec<Key>, u64)>) -> Self {
        let (micro_batches, costs) = micro_batches.into_iter().unzip();
        Self { micro_batches, costs: Some(costs) }
    }

    /// A hash of all keys in order, however they are split into micro-batches.
    pub fn fingerprint(&self) -> u64 {
        let keys = self.micro_batches.iter().flatten();
        xxh3_64(&keys.flat_map(|key| key.value().to_le_bytes()).collect::<Vec<u8>>())
    }

    /// The micro-batches of `rank`. A share may be empty.
    ///
    /// Ranks get consecutive micro-batches in plan order, so that their gradients can be added in one order on any
    /// number of ranks. Without costs, the first ranks get one more if the split is uneven. With costs, the shares cost
    /// about the same.
    pub fn share(&self, rank: usize, world_size: usize) -> Vec<&[Key]> {
        if rank >= world_size {
            return Vec::new();
        }
        let count = self.micro_batches.len();
        let even_start = |rank: usize| rank * (count / world_size) + rank.min(count % world_size);
        let share = match self.costs.as_ref().filter(|_| count > world_size) {
            Some(costs) => share_by_cost(costs, rank, world_size),
            None => even_start(rank)..even_start(rank + 1),
        };
        self.micro_batches[share].iter().map(Vec::as_slice).collect()
    }
}

/// Each rank in turn takes at least one micro-batch, and goes on while that brings it nearer to an even share of the rest.
fn share_by_cost(costs: &[u64], rank: usize, world_size: usize) -> std::ops::Range<usize> {
    let cost = |index: usize| u128::from(costs[index].max(1));
    let (mut share, mut rest) = (0..0, (0..costs.len()).map(cost).sum::<u128>());
    for ranks_left in (world_size - rank..=world_size).rev() {
        let mut load = cost(share.end);
        share = share.end..share.end + 1;
        while share.end + ranks_left <= costs.len()
            && (2 * load + cost(share.end)) * ranks_left as u128 <= 2 * rest
        {
            (load, share.end) = (load + cost(share.end), share.end + 1);
        }
        rest -= load;
    }
    share
}

/// Gives every example of every step a fresh key, from which the dataset draws with replacement.
#[derive(Debug, Clone)]
pub struct RandomSampler {
    seed: u64,
    global_batch: usize,
    micro_batch: usize,
}

impl RandomSampler {
    /// Steps of `global_batch` examples, in micro-batches of `micro_batch`. The last micro-batch may be smaller.
    pub fn new(seed: u64, global_batch: usize, micro_batch: usize) -> Result<Self> {
        require_positive("the global batch size", global_batch)?;
        require_positive("the micro-batch size", micro_batch)?;
        Ok(Self { seed, global_batch, micro_batch })
    }

    fn plan_with(&self, step: u64, complete: impl Fn(Key) -> Key) -> Plan {
        let keys: Vec<_> =
            (0..self.global_batch).map(|slot| complete(Key::new(self.seed, step, slot))).collect();
        Plan::new(keys.chunks(self.micro_batch).map(<[Key]>::to_vec).collect())
    }
}

impl Sampler for RandomSampler {
    fn plan(&self, step: u64) -> Plan {
        self.plan_with(step, |key| key)
    }
}
