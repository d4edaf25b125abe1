//! CPU kernels for per-row L1 and L2 losses, and their gradients.

use candle_core::{D, Result, Tensor};

use super::{
    Isa,
    buffer::{fill_blocks, read, tensor},
    elementwise::{TASK_LEN, lane_sum},
    isa::vectorized,
};
use crate::Distance;
use crate::tasks;

/// The operands of a loss. The backward pass recomputes the errors from them, which costs less than saving the errors.
pub(crate) struct Errors {
    pub(crate) estimate: Tensor,
    pub(crate) target: Option<Tensor>,
    pub(crate) distance: Distance,
}

static ZEROS: [f32; TASK_LEN] = [0.0; TASK_LEN];

pub(crate) fn means(isa: Isa, errors: &Errors) -> Result<Tensor> {
    let limits = errors.limits()?;
    let len = errors.estimate.dim(D::Minus1)?;
    let (rows, blocks) = (errors.estimate.elem_count() / len, len.div_ceil(TASK_LEN));
    let sums: Vec<f32> = read(errors.both(), |both| {
        let sum_block = |task: usize| {
            let (row, start) = (task / blocks, task % blocks * TASK_LEN);
            let [a, b] = errors.spans(both, row * len + start, TASK_LEN.min(len - start));
            vectorized!(isa, |_| match &errors.distance {
                Distance::Absolute => lane_sum(a, b, |a, b| (a - b).abs()),
                Distance::Squared => lane_sum(a, b, |a, b| (a - b) * (a - b)),
                Distance::SquaredBelow(_) => {
                    let limit = limits[row];
                    lane_sum(a, b, |a, b| (a - b) * (a - b) * is_below(a - b, limit))
                }
            })
        };
        tasks::map_indices(rows * blocks, TASK_LEN.div_ceil(len), sum_block)
    })?;
    let mean = |sums: &[f32]| sums.iter().copied().map(f64::from).sum::<f64>() / len as f64;
    tensor(sums.chunks(blocks).map(|sums| mean(sums) as f32).collect(), rows)
}

/// The gradient of the estimate, given the gradient of the row means.
pub(crate) fn gradient(isa: Isa, errors: &Errors, d_means: &Tensor) -> Result<Tensor> {
    let limits = errors.limits()?;
    let (len, [estimate, target]) = (errors.estimate.dim(D::Minus1)?, errors.both());
    let gradient = read([estimate, target, d_means], |[estimate, target, d_means]| {
        fill_blocks(estimate.len(), TASK_LEN, |mut start, mut block| {
            while !block.is_empty() {
                let (row, count) = (start / len, block.len().min(len - start % len));
                let part;
                (part, block) = block.split_at_mut(count);
                let (pair, factor) =
                    (errors.spans([estimate, target], start, count), d_means[row] / len as f32);
                vectorized!(isa, |_| match &errors.distance {
                    Distance::Absolute => fill(part, pair, |error| factor * sign(error)),
                    Distance::Squared => fill(part, pair, |error| 2.0 * factor * error),
                    Distance::SquaredBelow(_) => {
                        let limit = limits[row];
                        fill(part, pair, |error| 2.0 * factor * error * is_below(error, limit));
                    }
                });
                start += count;
            }
        })
    })?;
    tensor(gradient, errors.estimate.shape())
}

impl Errors {
    fn limits(&self) -> Result<Vec<f32>> {
        self.distance.limits().map_or(Ok(Vec::new()), |limits| limits.flatten_all()?.to_vec1())
    }

    fn both(&self) -> [&Tensor; 2] {
        [&self.estimate, self.target.as_ref().unwrap_or(&self.estimate)]
    }

    fn spans<'a>(&self, [a, b]: [&'a [f32]; 2], start: usize, len: usize) -> [&'a [f32]; 2] {
        [&a[start..][..len], if self.target.is_some() { &b[start..][..len] } else { &ZEROS[..len] }]
    }
}

#[inline(always)]
fn fill(results: &mut [f32], [a, b]: [&[f32]; 2], derivative: impl Fn(f32) -> f32) {
    for ((result, a), b) in results.iter_mut().zip(a).zip(b) {
        *result = derivative(a - b);
    }
}

#[inline(always)]
fn sign(error: f32) -> f32 {
    if error == 0.0 { 0.0 } else { 1f32.copysign(error) }
}

#[inline(always)]
fn is_below(error: f32, limit: f32) -> f32 {
    if error * error < limit { 1.0 } else { 0.0 }
}
