//! [`SumOrder`]: an order of additions that depends only on the number of terms, and not on which rank has which.

use std::ops::Range;

/// The order in which the terms of a sum are added, such as the gradients of a step's micro-batches.
///
/// The terms are the leaves of a binary tree, which splits each range of terms in the middle. Each rank has consecutive
/// terms, and adds up the subtrees that lie wholly within them. [`reduce_scatter`](crate::Collective::reduce_scatter)
/// makes the remaining additions. Any number of ranks therefore makes the same additions, and gets the same bits.
///
/// ```
/// // Rank 1 has terms 2 and 3 of ((0 + 1) + 2) + (3 + 4), so it cannot add them to each other.
/// let order = consort_dist::SumOrder::new([2, 2, 1]);
/// assert_eq!(order.subtrees(order.terms_of(0..1)), [0..2]);
/// assert_eq!(order.subtrees(order.terms_of(1..2)), [2..3, 3..4]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SumOrder {
    /// Each rank's first term, and then the number of terms.
    starts: Vec<usize>,
}

impl SumOrder {
    /// The order for ranks that have these numbers of terms. Rank 0 has the first terms.
    pub fn new(counts: impl IntoIterator<Item = usize>) -> Self {
        let mut starts = vec![0];
        counts.into_iter().for_each(|count| starts.push(starts[starts.len() - 1] + count));
        Self { starts }
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.starts.len() - 1
    }

    /// The number of terms on all ranks together.
    pub fn terms(&self) -> usize {
        self.starts[self.world_size()]
    }

    /// The terms that these ranks have. A rank past the last has none.
    pub fn terms_of(&self, ranks: Range<usize>) -> Range<usize> {
        let start = |rank: usize| self.starts[rank.min(self.world_size())];
        start(ranks.start)..start(ranks.end)
    }

    /// The largest subtrees within `terms`, in order. Whoever has only these terms ends with one partial sum for each.
    pub fn subtrees(&self, terms: Range<usize>) -> Vec<Range<usize>> {
        let (mut found, mut unvisited) = (Vec::new(), Vec::new());
        unvisited.push(0..self.terms());
        while let Some(Range { start, end }) = unvisited.pop() {
            if start.max(terms.start) >= end.min(terms.end) {
                continue;
            } else if terms.start <= start && end <= terms.end {
                found.push(start..end);
            } else {
                let middle = start + (end - start).div_ceil(2);
                unvisited.extend([middle..end, start..middle]);
            }
        }
        found
    }

    /// Appends a term or a subtree's sum to the partial `sums` before it, and makes each addition that this completes.
    /// `covered` is the range of all terms in `sums` and `value`.
    pub fn push<T, E>(
        &self,
        sums: &mut Vec<T>,
        covered: Range<usize>,
        value: T,
        mut add: impl FnMut(T, T) -> Result<T, E>,
    ) -> Result<(), E> {
        let unfinished = self.subtrees(covered).len().saturating_sub(1).min(sums.len());
        let total =
            sums.drain(unfinished..).rev().try_fold(value, |right, left| add(left, right))?;
        sums.push(total);
        Ok(())
    }

    /// The most partial sums that any rank holds while it computes a term, or after its last one.
    pub fn most_held(&self) -> usize {
        let shares = self.starts.windows(2);
        let prefixes = shares.flat_map(|share| (share[0]..=share[1]).map(|end| share[0]..end));
        prefixes.map(|terms| self.subtrees(terms).len()).max().unwrap_or(0)
    }
}
