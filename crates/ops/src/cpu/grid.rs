//! Cuts a product's result into blocks, one for each task, so that all cores finish soon and together.
//!
//! No dot product is split here, so the grid may depend on the number of cores without changing a bit.

use std::ops::Range;

use super::blocks;

/// One axis of the result.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub(super) len: usize,
    /// The longest block that fits the caches.
    pub(super) longest: usize,
    /// Blocks are multiples of this.
    pub(super) unit: usize,
    /// What a block costs apart from its products (packing the other operand, say), as a number of rows or columns.
    pub(super) overhead: usize,
}

impl Side {
    /// The block sizes worth trying, longest first.
    fn sizes(self, cores: usize) -> Vec<usize> {
        let fewest = self.len.div_ceil(self.longest);
        let size = |count: usize| self.len.div_ceil(count).next_multiple_of(self.unit);
        let mut sizes = Vec::from_iter((fewest..=fewest + 4 * cores).map(size));
        sizes.dedup();
        sizes
    }
}

/// The blocks along both `sides`, for a loop that has `copies` such results.
pub(super) fn grid(sides: [Side; 2], copies: usize) -> [Vec<Range<usize>>; 2] {
    let cores = crate::split_cores();
    let [heights, widths] = sides.map(|side| side.sizes(cores));
    let cost = |sizes: &[usize; 2]| {
        let tasks = copies * sides[0].len.div_ceil(sizes[0]) * sides[1].len.div_ceil(sizes[1]);
        // Cores differ in speed, so the last one is taken to be half a task late.
        let half_rounds = 2 * tasks.div_ceil(cores) + usize::from(cores > 1);
        half_rounds * (sizes[0] + sides[0].overhead) * (sizes[1] + sides[1].overhead)
    };
    let pairs = heights.iter().flat_map(|&height| widths.iter().map(move |&width| [height, width]));
    let sizes = pairs.min_by_key(cost).unwrap_or([heights[0], widths[0]]);
    [0, 1].map(|axis| blocks(sides[axis].len, sizes[axis]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_result_is_cut_finer_for_more_cores() {
        let sides = [
            Side { len: 1034, longest: 768, unit: 6, overhead: 16 },
            Side { len: 512, longest: 256, unit: 64, overhead: 16 },
        ];
        let tasks = [1, 16, 64].map(|cores| {
            crate::split_for(cores, || grid(sides, 1)).iter().map(Vec::len).product::<usize>()
        });
        assert!(tasks[0] == 4 && tasks[1] >= 32 && tasks[2] >= 120, "{tasks:?}");
    }
}
