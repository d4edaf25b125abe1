//! The CPU kernels, for `f32`.
//!
//! The way that a sum is split depends on the shapes alone, and the partial sums are added in a
//! fixed order, so no result depends on the number of threads. In these files a *task* is one rayon job,
//! `pitch` is a row stride, `rstd` is an inverse standard deviation, and `d_x` is the gradient of `x`.

pub(crate) mod activation;
pub(crate) mod adam;
pub(crate) mod attention;
pub(crate) mod bf16;
pub(crate) mod broadcast;
mod buffer;
mod cells;
pub(crate) mod conv;
mod conv1d;
pub(crate) mod copy;
pub(crate) mod depthwise;
pub(crate) mod depthwise_steps;
pub(crate) mod distance;
pub(crate) mod dropout;
pub(crate) mod elementwise;
pub(crate) mod fir;
pub(crate) mod gated_norm;
mod grid;
mod int8;
mod isa;
mod lanes;
pub(crate) mod layer_norm;
pub(crate) mod linear;
pub(crate) mod magnitudes;
mod matmul;
mod matrix;
pub(crate) mod neighbors;
pub(crate) mod norm;
pub(crate) mod packed;
pub(crate) mod polar;
mod prefetch;
pub(crate) mod prelu;
pub(crate) mod recurrent;
pub(crate) mod scan;
pub(crate) mod sequences;
pub(crate) mod spectral_distance;
pub(crate) mod stft;
mod tile;
pub(crate) mod update;
mod winograd;

use std::ops::Range;

pub(crate) use self::{buffer::tensor, isa::Isa, tile::peak_flops};
use crate::tasks;

/// Cuts `0..len` into consecutive ranges of at most `size`.
fn blocks(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Cuts `0..len` into the fewest near-equal ranges of at most about `size`. All but the last are multiples of `unit`.
fn even_blocks(len: usize, size: usize, unit: usize) -> Vec<Range<usize>> {
    blocks(len, len.div_ceil(len.div_ceil(size)).next_multiple_of(unit)).collect()
}

/// Runs `task` on every triple of indices below `counts`, in parallel.
fn for_each_task(counts: [usize; 3], task: impl Fn([usize; 3]) + Sync) {
    let [outer, middle, inner] = counts;
    tasks::run(outer * middle * inner, &|index| {
        task([index / inner / middle, index / inner % middle, index % inner])
    });
}

/// Runs `task` on every row of `width` elements, or on pieces of long ones, in parallel.
fn for_each_row_piece(rows: usize, width: usize, task: impl Fn(usize, Range<usize>) + Sync) {
    let pieces = Vec::from_iter(blocks(width, elementwise::TASK_LEN));
    let row_blocks = Vec::from_iter(blocks(rows, elementwise::TASK_LEN.div_ceil(width)));
    for_each_task([1, row_blocks.len(), pieces.len()], |[_, i, j]| {
        row_blocks[i].clone().for_each(|row| task(row, pieces[j].clone()));
    });
}

/// Splits `0..terms` into groups, each of which yields a partial sum. The result is already split into `other_tasks`
/// blocks, so the number of groups aims for `groups * other_tasks >= WANTED_TASKS`.
fn summation_groups(terms: usize, other_tasks: usize) -> Vec<Range<usize>> {
    const WANTED_TASKS: usize = 16;
    const MIN_TERMS: usize = 4;
    // Partial sums of this many terms cost next to nothing, so a long sum aims for four times the tasks.
    const MANY_TERMS: usize = 16;
    let groups = WANTED_TASKS.div_ceil(other_tasks);
    let groups = (terms / MANY_TERMS).clamp(groups, 4 * groups).min(terms.div_ceil(MIN_TERMS));
    (0..groups).map(|group| terms * group / groups..terms * (group + 1) / groups).collect()
}
