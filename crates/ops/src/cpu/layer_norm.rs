//! CPU kernels for layer norm and RMS norm. A *pool* is a set of elements that share a mean and variance. A pool within
//! one row is finished while it is in cache; a pool of several rows needs an extra pass over memory for its sums.

use std::ops::Range;

use candle_core::{Result, Tensor};
use pulp::Simd;

use super::{
    Isa,
    buffer::{Output, read_all, tensor},
    elementwise::{TASK_LEN, sum_parts},
    even_blocks, for_each_task,
    isa::vectorized,
    lanes::{each_vector, sum_vectors},
};
use crate::tasks;

/// The shape of the pools: each row is cut into segments of `widths` features, and a pool is one segment of
/// `rows` consecutive rows. If `rows > 1`, there is only one segment.
#[derive(Clone)]
pub(crate) struct Pools {
    pub(crate) rows: usize,
    pub(crate) widths: Vec<usize>,
}

/// The arguments of one norm call. Without a bias it is RMS norm, so the mean counts as zero.
#[derive(Clone)]
pub(crate) struct LayerNorm {
    pub(crate) isa: Isa,
    pub(crate) pools: Pools,
    pub(crate) epsilon: f32,
    pub(crate) input: Tensor,
    pub(crate) weight: Tensor,
    pub(crate) bias: Option<Tensor>,
}

impl LayerNorm {
    fn features(&self) -> usize {
        self.weight.elem_count()
    }

    fn row_blocks(&self) -> Vec<Range<usize>> {
        const MAX_BLOCKS: usize = 64;
        let rows = self.input.elem_count() / self.features();
        even_blocks(rows, TASK_LEN.div_ceil(self.features()).max(rows / MAX_BLOCKS), 1)
    }

    /// `(pool index, first feature, element range)` for each segment of `rows`.
    #[inline(always)]
    fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
        let (Pools { rows: pooled, widths }, features) = (&self.pools, self.features());
        rows.flat_map(move |row| {
            let pools = (row / pooled * widths.len()..).zip(widths);
            pools.scan(0, move |end, (pool, width)| {
                let first = std::mem::replace(end, *end + width);
                Some((pool, first, row * features + first..row * features + *end))
            })
        })
    }

    /// Averages `measure` over the rows of each pool. Empty if the pools have one row.
    fn pooled(&self, measure: impl Fn(usize, Range<usize>) -> [f64; 2] + Sync) -> Vec<[f64; 2]> {
        let rows = self.pools.rows;
        if rows == 1 {
            return Vec::new();
        }
        let (count, features) = (self.input.elem_count() / self.features(), self.features());
        let per_row = tasks::map_indices(count, TASK_LEN.div_ceil(features), |row| {
            measure(row / rows, row * features..(row + 1) * features)
        });
        let mean = |pool: &[[f64; 2]]| {
            [0, 1].map(|part| pool.iter().map(|row| row[part]).sum::<f64>() / rows as f64)
        };
        per_row.chunks(rows).map(mean).collect()
    }

    #[inline(always)]
    fn mean_and_variance(&self, simd: impl Simd, values: &[f32]) -> [f32; 2] {
        let len = values.len();
        let mean = match self.bias {
            Some(_) => sum_vectors!(simd, len, |at| at.load(values)) / len as f32,
            None => 0.0,
        };
        let squares = sum_vectors!(simd, len, |at| {
            let centred = at.load(values) - mean;
            centred * centred
        });
        [mean, squares / len as f32]
    }

    /// Returns the output, and each pool's mean and inverse standard deviation.
    pub(crate) fn forward(&self) -> Result<(Tensor, Vec<f32>)> {
        let (blocks, Pools { rows, widths }) = (self.row_blocks(), &self.pools);
        let output = Output::new(self.input.elem_count());
        let moments =
            Output::new(2 * self.input.elem_count() / self.features() / rows * widths.len());
        read_all([Some(&self.input), Some(&self.weight), self.bias.as_ref()], |data| {
            let (input, weight, bias) = (data[0], data[1], data[2]);
            let pooled = self.pooled(|_, row| {
                let moments =
                    vectorized!(self.isa, |simd| self.mean_and_variance(simd, &input[row]));
                let [mean, variance] = moments.map(f64::from);
                [mean, variance + mean * mean]
            });
            for_each_task([1, 1, blocks.len()], |[_, _, block]| {
                vectorized!(self.isa, |simd| for (pool, first, run) in
                    self.runs(blocks[block].clone())
                {
                    let is_first = *rows == 1 || run.start == pool * rows * run.len();
                    // SAFETY: each task has its own rows.
                    let (result, input) = (unsafe { output.slice(run.clone()) }, &input[run]);
                    let [mean, variance] = match pooled.get(pool) {
                        Some(&[mean, square]) => [mean as f32, (square - mean * mean).abs() as f32],
                        None => self.mean_and_variance(simd, input),
                    };
                    let (rstd, weight) =
                        ((variance + self.epsilon).sqrt().recip(), &weight[first..]);
                    each_vector!(simd, input.len(), |at| {
                        let scaled = (at.load(input) - mean) * rstd * at.load(weight);
                        at.store(
                            result,
                            if bias.is_empty() { scaled } else { scaled + at.load(&bias[first..]) },
                        );
                    });
                    if is_first {
                        // SAFETY: only a pool's first row writes the pool's moments.
                        unsafe { moments.slice(2 * pool..2 * pool + 2) }
                            .copy_from_slice(&[mean, rstd]);
                    }
                });
            });
        })?;
        // SAFETY: the tasks cover every row.
        let (output, moments) = unsafe { (output.into_vec(), moments.into_vec()) };
        Ok((tensor(output, self.input.shape())?, moments))
    }

    /// The gradients of the input, the weight and the bias.
    pub(crate) fn backward(&self, moments: &[f32], gradient: &Tensor) -> Result<[Tensor; 3]> {
        let (isa, blocks, features) = (self.isa, self.row_blocks(), self.features());
        let output = Output::new(self.input.elem_count());
        let parts = [(); 2].map(|()| Output::new(blocks.len() * features));
        read_all([&self.input, &self.weight, gradient].map(Some), |data| {
            let (input, weight, gradient) = (data[0], data[1], data[2]);
            let pooled = self.pooled(|pool, row| {
                let operands = [&input[row.clone()], weight, &gradient[row]];
                vectorized!(isa, |simd| means(simd, operands, moments[2 * pool])).map(f64::from)
            });
            for_each_task([1, 1, blocks.len()], |[_, _, block]| {
                let range = block * features..(block + 1) * features;
                // SAFETY: each of `parts` is `[blocks, features]`, and only this task writes row `block`.
                let [d_weight, d_bias] = [0, 1].map(|i| unsafe { parts[i].slice(range.clone()) });
                d_weight.fill(0.0);
                d_bias.fill(0.0);
                vectorized!(
                    isa,
                    |simd| for (pool, first, run) in self.runs(blocks[block].clone()) {
                        // SAFETY: each task has its own rows.
                        let result = unsafe { output.slice(run.clone()) };
                        let (input, weight, gradient) =
                            (&input[run.clone()], &weight[first..], &gradient[run]);
                        let (mean, rstd) = (moments[2 * pool], moments[2 * pool + 1]);
                        let [offset, slope] = match pooled.get(pool) {
                            Some(means) => means.map(|it| it as f32),
                            None => means(simd, [input, weight, gradient], mean),
                        };
                        let (offset, slope) =
                            (if self.bias.is_some() { offset } else { 0.0 }, slope * rstd);
                        let (d_weight, d_bias) = (&mut d_weight[first..], &mut d_bias[first..]);
                        each_vector!(simd, input.len(), |at| {
                            let (normal, grad) =
                                ((at.load(input) - mean) * rstd, at.load(gradient));
                            let direct = grad.mul_add(at.load(weight), -offset);
                            at.store(result, normal.mul_add(-slope, direct) * rstd);
                            at.add_to(d_weight, grad * normal);
                            at.add_to(d_bias, grad);
                        });
                    }
                );
            });
        })?;
        // SAFETY: the tasks wrote every element of `output` and `parts`.
        let (output, parts) = unsafe { (output.into_vec(), parts.map(|it| it.into_vec())) };
        let [d_weight, d_bias] = parts.map(|it| tensor(sum_parts(isa, it, blocks.len()), features));
        Ok([tensor(output, self.input.shape())?, d_weight?, d_bias?])
    }
}

/// Returns `mean(gradient * weight)` and `mean(gradient * weight * centred input)`.
#[inline(always)]
fn means(simd: impl Simd, [input, weight, gradient]: [&[f32]; 3], mean: f32) -> [f32; 2] {
    let len = input.len();
    let plain = sum_vectors!(simd, len, |at| at.load(gradient) * at.load(weight));
    let centred =
        sum_vectors!(simd, len, |at| at.load(gradient) * at.load(weight) * (at.load(input) - mean));
    [plain / len as f32, centred / len as f32]
}
