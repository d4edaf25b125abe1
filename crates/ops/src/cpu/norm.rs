//! CPU kernels for instance, group and batch norm, fused with an activation. A *plane* is one channel
//! of one example, and a *pool* is the planes that share a mean and variance. Each task finishes one
//! pool while it is in cache. The backward pass recomputes what it needs from the input.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa,
    activation::{Affine, Function, apply, with_function},
    blocks,
    buffer::{Output, read, tensor},
    elementwise::TASK_LEN,
    isa::vectorized,
    lanes::{Lanes, each_vector, sum_vectors},
};
use crate::Activation;
use crate::tasks;

/// How many elements are summed in `f32` before the partial sum is added in `f64`.
pub(super) const SUM_LEN: usize = 2048;

/// Collects `work(0..count)`, where each call handles `len` elements. Parallel only if the total overflows the cache.
pub(super) fn each_part<T: Send>(
    count: usize,
    len: usize,
    work: impl Fn(usize) -> T + Sync + Send,
) -> Vec<T> {
    const CACHED: usize = 1 << 17;
    match count * len > CACHED {
        true => tasks::map_indices(count, TASK_LEN.div_ceil(len), work),
        false => (0..count).map(work).collect(),
    }
}

/// The mean and variance of all the elements in `runs`.
pub(super) fn moments<'a>(isa: Isa, runs: impl IntoIterator<Item = &'a [f32]>) -> [f32; 2] {
    let pieces = Vec::from_iter(runs.into_iter().flat_map(|run| run.chunks(SUM_LEN)));
    let measure = |index: usize| {
        let (piece, len) = (pieces[index], pieces[index].len());
        vectorized!(isa, |simd| {
            let mean = sum_vectors!(simd, len, |at| at.load(piece)) / len as f32;
            let squares = sum_vectors!(simd, len, |at| {
                let centred = at.load(piece) - mean;
                centred * centred
            });
            [len as f64, mean.into(), squares.into()]
        })
    };
    let parts = each_part(pieces.len(), pieces[0].len(), measure);
    let count: f64 = parts.iter().map(|[len, ..]| len).sum();
    let mean = parts.iter().map(|[len, mean, _]| len * mean).sum::<f64>() / count;
    let squares = parts.iter().map(|[len, part, squares]| squares + len * (part - mean).powi(2));
    [mean as f32, (squares.sum::<f64>() / count) as f32]
}

/// The part of the input gradient that flows through a pool's mean and variance:
/// `offset + (x - mean) * slope` is subtracted from each element's gradient.
#[derive(Clone, Copy)]
pub(super) struct MomentGradient {
    mean: f32,
    offset: f32,
    slope: f32,
}

impl MomentGradient {
    /// `len` is the pool's element count. `sums` yields `(weight, [weight gradient, bias gradient])` for each plane.
    pub(super) fn of(
        [mean, rstd]: [f32; 2],
        len: usize,
        sums: impl Iterator<Item = (f32, [f64; 2])>,
    ) -> Self {
        let add = |total: [f64; 2], (weight, grads): (f32, [f64; 2])| {
            [0, 1].map(|part| total[part] + f64::from(weight) * grads[part])
        };
        let [slope, offset] = sums.fold([0.0; 2], add).map(|sum| (sum / len as f64) as f32 * rstd);
        Self { mean, offset, slope: slope * rstd }
    }

    /// Turns one plane's `gradient` of the norm's output (before the activation) into that of its input, in place.
    pub(super) fn finish(self, isa: Isa, scale: f32, input: &[f32], gradient: &mut [f32]) {
        vectorized!(isa, |simd| {
            let (Self { mean, offset, slope }, scale) = (self, scale);
            each_vector!(simd, gradient.len(), |at| {
                let direct = at.load(gradient).mul_add(scale, -offset);
                at.store(gradient, (at.load(input) - mean).mul_add(-slope, direct));
            });
        });
    }
}

/// Which planes (one channel of one example) share a mean and a variance.
#[derive(Clone, Copy)]
pub(crate) enum Pooling {
    /// Each example's channels, in this many groups.
    Groups(usize),
    /// Each channel, across the batch.
    Batch,
}

/// The arguments of one norm call.
#[derive(Clone)]
pub(crate) struct Norm {
    pub(crate) isa: Isa,
    pub(crate) pooling: Pooling,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    pub(crate) input: Tensor,
    pub(crate) weight: Tensor,
    pub(crate) bias: Tensor,
}

impl Norm {
    fn channels(&self) -> usize {
        self.input.dims()[1]
    }

    fn pools(&self) -> usize {
        match self.pooling {
            Pooling::Groups(groups) => self.input.dims()[0] * groups,
            Pooling::Batch => self.channels(),
        }
    }

    fn pools_per_task(&self) -> usize {
        TASK_LEN.div_ceil(self.input.elem_count() / self.pools())
    }

    /// `[planes per pool, elements per plane]`.
    fn pool_size(&self) -> [usize; 2] {
        let planes = self.input.dims()[0] * self.channels();
        [planes / self.pools(), self.input.elem_count() / planes]
    }

    /// Maps `work` over the channel and element range of each plane of `pool`.
    fn each_plane<T: Send>(
        &self,
        pool: usize,
        work: impl Fn(usize, Range<usize>) -> T + Sync,
    ) -> Vec<T> {
        let ([count, len], channels) = (self.pool_size(), self.channels());
        let (first, step) = match self.pooling {
            Pooling::Groups(_) => (pool * count, 1),
            Pooling::Batch => (pool, channels),
        };
        let first_channel = first % channels;
        each_part(count, len, |index| {
            let plane = first + index * step;
            let channel = if step == channels { first_channel } else { first_channel + index };
            work(channel, plane * len..(plane + 1) * len)
        })
    }

    fn inverse_std(&self, variance: f32) -> f32 {
        (f64::from(variance) + self.epsilon).sqrt().recip() as f32
    }
}

/// Returns the output, and each pool's mean and variance, which come from `fixed` if that is given.
pub(crate) fn forward(norm: &Norm, fixed: Option<[Tensor; 2]>) -> Result<(Tensor, [Tensor; 2])> {
    let fixed = match fixed {
        Some([means, variances]) => Some([means.to_vec1::<f32>()?, variances.to_vec1()?]),
        None => None,
    };
    let output = Output::new(norm.input.elem_count());
    let tensors = [&norm.input, &norm.weight, &norm.bias];
    let (means, variances) = read(tensors, |[input, weight, bias]| {
        let normalise_pool = |pool: usize| {
            let len = input.len() / norm.pools();
            let [mean, variance] = match (&fixed, norm.pooling) {
                (Some([means, variances]), _) => [means[pool], variances[pool]],
                (None, Pooling::Groups(_)) => moments(norm.isa, [&input[pool * len..][..len]]),
                (None, Pooling::Batch) => {
                    moments(norm.isa, norm.each_plane(pool, |_, plane| &input[plane]))
                }
            };
            let rstd = norm.inverse_std(variance);
            norm.each_plane(pool, |channel, plane| {
                let affine =
                    Affine { centre: mean, scale: weight[channel] * rstd, shift: bias[channel] };
                // SAFETY: each plane is in one pool.
                let result = unsafe { output.slice(plane.clone()) };
                apply(norm.isa, norm.activation, affine, &input[plane], result);
            });
            (mean, variance)
        };
        tasks::map_indices(norm.pools(), norm.pools_per_task(), normalise_pool).into_iter().unzip()
    })?;
    // SAFETY: the pools cover every plane.
    let output = tensor(unsafe { output.into_vec() }, norm.input.shape())?;
    Ok((output, [tensor(means, norm.pools())?, tensor(variances, norm.pools())?]))
}

/// The gradients of the input, the weight and the bias.
pub(crate) fn backward(
    norm: &Norm,
    [means, variances]: &[Tensor; 2],
    gradient: &Tensor,
) -> Result<[Tensor; 3]> {
    let output = Output::new(norm.input.elem_count());
    let tensors = [&norm.input, &norm.weight, &norm.bias, means, variances, gradient];
    let shares = read(tensors, |[input, weight, bias, means, variances, gradient]| {
        let differentiate_pool = |pool: usize| {
            let (mean, rstd) = (means[pool], norm.inverse_std(variances[pool]));
            let affine = |channel: usize| Affine {
                centre: mean,
                scale: weight[channel] * rstd,
                shift: bias[channel],
            };
            // SAFETY: each plane is in one pool.
            let out = |plane: &Range<usize>| unsafe { output.slice(plane.clone()) };
            let shares = norm.each_plane(pool, |channel, plane| {
                let (input, gradient) = (&input[plane.clone()], &gradient[plane.clone()]);
                let [centred, plain] =
                    chain_plane(norm, affine(channel), input, gradient, out(&plane));
                (channel, [centred * f64::from(rstd), plain])
            });
            let sums = shares.iter().map(|&(channel, sums)| (weight[channel], sums));
            let terms = MomentGradient::of([mean, rstd], input.len() / norm.pools(), sums);
            norm.each_plane(pool, |channel, plane| {
                terms.finish(norm.isa, affine(channel).scale, &input[plane.clone()], out(&plane));
            });
            shares
        };
        tasks::map_indices(norm.pools(), norm.pools_per_task(), differentiate_pool)
    })?;

    let [mut d_weight, mut d_bias] = [(); 2].map(|()| vec![0.0; norm.channels()]);
    for &(channel, [weight, bias]) in shares.iter().flatten() {
        d_weight[channel] += weight as f32;
        d_bias[channel] += bias as f32;
    }
    // SAFETY: the pools cover every plane.
    let d_input = tensor(unsafe { output.into_vec() }, norm.input.shape())?;
    Ok([d_input, tensor(d_weight, norm.channels())?, tensor(d_bias, norm.channels())?])
}

/// Fills `chained` with the pre-activation gradient `g`. Returns `sum(g * centred input)` and `sum(g)`.
fn chain_plane(
    norm: &Norm,
    affine: Affine,
    input: &[f32],
    gradient: &[f32],
    chained: &mut [f32],
) -> [f64; 2] {
    vectorized!(norm.isa, |simd| with_function!(norm.activation, |function| {
        let (mut sums, affine) = ([0.0; 2], affine);
        for piece in blocks(input.len(), SUM_LEN) {
            let (input, gradient) = (&input[piece.clone()], &gradient[piece.clone()]);
            let (chained, [mut centred, mut plain]) =
                (&mut chained[piece], [Lanes::of(simd, 0.0); 2]);
            each_vector!(simd, input.len(), |at| {
                let x = at.load(input);
                let passed = at.load(gradient) * function.at(affine.of(x)).1;
                at.store(chained, passed);
                (centred, plain) = ((x - affine.centre).mul_add(passed, centred), plain + passed);
            });
            sums = [sums[0] + f64::from(centred.sum()), sums[1] + f64::from(plain.sum())];
        }
        sums
    }))
}
