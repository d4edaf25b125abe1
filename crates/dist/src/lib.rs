//! The operations through which the processes of a data-parallel run agree with each other.
//!
//! Code that is written against [`Collective`] runs unchanged on any number of ranks. [`Solo`] is
//! the world of one.
//!
//! ```
//! use consort_dist::{Collective, Solo};
//!
//! fn items_in_all(collective: &dyn Collective, mine: &[u8]) -> consort_dist::Result<usize> {
//!     Ok(collective.all_gather(mine)?.iter().map(Vec::len).sum())
//! }
//!
//! assert_eq!(items_in_all(&Solo, &[7, 8, 9])?, 3);
//! # Ok::<(), consort_dist::Error>(())
//! ```

use candle_core::Tensor;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A collective operation that did not complete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank that is not in the world was named.
    #[error("there is no rank {rank} in a world of {world_size}")]
    NoSuchRank {
        /// The rank that was named.
        rank: usize,
        /// The number of ranks.
        world_size: usize,
    },
    /// The means of communication failed.
    #[error("rank {rank} lost touch with the others: {cause}")]
    Transport {
        /// The rank that noticed.
        rank: usize,
        /// What the back end reported.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}

/// One rank's handle on its world. Every rank must make the same calls in the same order.
pub trait Collective {
    /// This process's place, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// Replaces each tensor with its sum over all ranks. Every rank gets the same bits.
    fn all_reduce(&self, tensors: &mut [Tensor]) -> Result<()>;

    /// Every rank's bytes, in the order of the ranks. Their lengths may differ.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// The bytes of rank `root`, on every rank.
    fn broadcast(&self, root: usize, bytes: &[u8]) -> Result<Vec<u8>> {
        let own = if self.rank() == root { bytes } else { &[] };
        let gathered = self.all_gather(own)?.into_iter().nth(root);
        gathered.ok_or(Error::NoSuchRank { rank: root, world_size: self.world_size() })
    }

    /// Returns once every rank has called it.
    fn barrier(&self) -> Result<()> {
        self.all_gather(&[]).map(drop)
    }
}

/// A world of one rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Solo;

impl Collective for Solo {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn all_reduce(&self, _tensors: &mut [Tensor]) -> Result<()> {
        Ok(())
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
