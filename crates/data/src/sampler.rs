//! Which examples make up each step.

use xxhash_rust::xxh3::xxh3_64;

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
}

impl Plan {
    /// A plan of these micro-batches, in this order.
    pub fn new(micro_batches: Vec<Vec<Key>>) -> Self {
        Self { micro_batches }
    }

    /// A hash of all keys in order, however they are split into micro-batches.
    pub fn fingerprint(&self) -> u64 {
        let keys = self.micro_batches.iter().flatten();
        xxh3_64(&keys.flat_map(|key| key.value().to_le_bytes()).collect::<Vec<u8>>())
    }

    /// The consecutive micro-batches that fall to `rank`.
    ///
    /// When they do not divide evenly, the first ranks get one more; a share may be empty.
    pub fn share(&self, rank: usize, world_size: usize) -> &[Vec<Key>] {
        if rank >= world_size {
            return &[];
        }
        let count = self.micro_batches.len();
        let start_of = |rank: usize| rank * (count / world_size) + rank.min(count % world_size);
        &self.micro_batches[start_of(rank)..start_of(rank + 1)]
    }
}

/// Gives every example of every step a fresh key, from which the dataset draws what it likes.
#[derive(Debug, Clone)]
pub struct RandomSampler {
    seed: u64,
    global_batch: usize,
    micro_batch: usize,
}

impl RandomSampler {
    /// Steps of `global_batch` examples, split into `micro_batch` each; the last may have fewer.
    pub fn new(seed: u64, global_batch: usize, micro_batch: usize) -> Result<Self> {
        require_positive("the global batch size", global_batch)?;
        require_positive("the micro-batch size", micro_batch)?;
        Ok(Self { seed, global_batch, micro_batch })
    }
}

impl Sampler for RandomSampler {
    fn plan(&self, step: u64) -> Plan {
        let keys: Vec<_> =
            (0..self.global_batch).map(|slot| Key::new(self.seed, step, slot)).collect();
        Plan::new(keys.chunks(self.micro_batch).map(<[Key]>::to_vec).collect())
    }
}
