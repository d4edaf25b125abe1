//! Normalisation with its activation. One task takes one pool of planes through all its passes,
//! while they are in cache; the backward pass recomputes what it needs from the input.

use std::ops::Range;

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::{
    Isa,
    activation::{Affine, apply, chain},
    blocks,
    buffer::{Output, read, tensor},
    elementwise::lane_sum,
    isa::vectorized,
};
use crate::Activation;

/// The elements that are summed in single precision before the sum moves to double.
const SUM_LEN: usize = 2048;

/// Which planes (one channel of one example) share a mean and a variance.
#[derive(Clone, Copy)]
pub(crate) enum Pooling {
    /// Each example's channels, in this many runs.
    Groups(usize),
    /// Each channel, across the batch.
    Batch,
}

/// One use of a norm.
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

    fn pool_len(&self) -> f64 {
        (self.input.elem_count() / self.pools()) as f64
    }

    /// The channel and the elements of each plane of a pool.
    fn planes(&self, pool: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (batch, channels) = (self.input.dims()[0], self.channels());
        let len = self.input.elem_count() / (batch * channels);
        let (first, step, count) = match self.pooling {
            Pooling::Groups(groups) => (pool * channels / groups, 1, channels / groups),
            Pooling::Batch => (pool, channels, batch),
        };
        let planes = (first..).step_by(step).take(count);
        planes.map(move |plane| (plane % channels, plane * len..(plane + 1) * len))
    }

    fn inverse_deviation(&self, variance: f32) -> f32 {
        (f64::from(variance) + self.epsilon).sqrt().recip() as f32
    }

    fn average(&self, input: &[f32], pool: usize, term: impl Fn(f32) -> f32 + Copy) -> f32 {
        let pieces = self.planes(pool).flat_map(|(_, plane)| input[plane].chunks(SUM_LEN));
        let sum = |piece: &[f32]| vectorized!(self.isa, |_| lane_sum(piece, piece, |x, _| term(x)));
        (pieces.map(|piece| f64::from(sum(piece))).sum::<f64>() / self.pool_len()) as f32
    }
}

/// Returns the result, and the mean and variance of each pool: `fixed`, if that is given.
pub(crate) fn forward(norm: &Norm, fixed: Option<[Tensor; 2]>) -> Result<(Tensor, [Tensor; 2])> {
    let fixed = match fixed {
        Some([means, variances]) => Some([means.to_vec1::<f32>()?, variances.to_vec1()?]),
        None => None,
    };
    let output = Output::new(norm.input.elem_count());
    let tensors = [&norm.input, &norm.weight, &norm.bias];
    let (means, variances) = read(tensors, |[input, weight, bias]| {
        let normalise_pool = |pool: usize| {
            let (mean, variance) = match &fixed {
                Some([means, variances]) => (means[pool], variances[pool]),
                None => {
                    let mean = norm.average(input, pool, |x| x);
                    (mean, norm.average(input, pool, move |x| (x - mean) * (x - mean)))
                }
            };
            let unit = norm.inverse_deviation(variance);
            for (channel, plane) in norm.planes(pool) {
                let affine =
                    Affine { centre: mean, scale: weight[channel] * unit, shift: bias[channel] };
                // SAFETY: each plane is in one pool.
                let result = unsafe { output.slice(plane.clone()) };
                apply(norm.isa, norm.activation, affine, &input[plane], result);
            }
            (mean, variance)
        };
        (0..norm.pools()).into_par_iter().map(normalise_pool).unzip()
    })?;
    // SAFETY: the pools cover every plane.
    let output = tensor(unsafe { output.into_vec() }, norm.input.shape())?;
    Ok((output, [tensor(means, norm.pools())?, tensor(variances, norm.pools())?]))
}

/// A plane's share of the gradients of its channel's weight and bias.
struct PlaneGradient {
    channel: usize,
    weight: f64,
    bias: f64,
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
            let (mean, unit) = (means[pool], norm.inverse_deviation(variances[pool]));
            let affine = |channel: usize| Affine {
                centre: mean,
                scale: weight[channel] * unit,
                shift: bias[channel],
            };
            // SAFETY: each plane is in one pool.
            let own = |plane: &Range<usize>| unsafe { output.slice(plane.clone()) };
            let mut planes: Vec<_> =
                norm.planes(pool).map(|(channel, plane)| (channel, own(&plane), plane)).collect();

            let mut shares = Vec::new();
            for (channel, result, plane) in &mut planes {
                let (input, gradient) = (&input[plane.clone()], &gradient[plane.clone()]);
                let [plain, centred] = chain_plane(norm, affine(*channel), input, gradient, result);
                let weight = centred * f64::from(unit);
                shares.push(PlaneGradient { channel: *channel, weight, bias: plain });
            }

            // Each element also acts through the pool's mean and its variance.
            let pooled = |part: fn(&PlaneGradient) -> f64| {
                let terms =
                    shares.iter().map(|share| f64::from(weight[share.channel]) * part(share));
                (terms.sum::<f64>() / norm.pool_len()) as f32
            };
            let offset = pooled(|share| share.bias) * unit;
            let slope = pooled(|share| share.weight) * unit * unit;
            for (channel, result, plane) in planes {
                let terms = [affine(channel).scale, offset, mean, slope];
                vectorized!(norm.isa, |_| {
                    let [scale, offset, mean, slope] = terms;
                    for (dx, &x) in result.iter_mut().zip(&input[plane]) {
                        *dx = *dx * scale - offset - (x - mean) * slope;
                    }
                });
            }
            shares
        };
        (0..norm.pools()).into_par_iter().map(differentiate_pool).collect::<Vec<_>>()
    })?;

    let [mut of_weight, mut of_bias] = [(); 2].map(|()| vec![0.0; norm.channels()]);
    for share in shares.iter().flatten() {
        of_weight[share.channel] += share.weight as f32;
        of_bias[share.channel] += share.bias as f32;
    }
    // SAFETY: the pools cover every plane.
    let of_input = tensor(unsafe { output.into_vec() }, norm.input.shape())?;
    Ok([of_input, tensor(of_weight, norm.channels())?, tensor(of_bias, norm.channels())?])
}

/// Fills `chained` with the gradient before the activation. Returns its sum, and the sum of its
/// products with the centred input.
fn chain_plane(
    norm: &Norm,
    affine: Affine,
    input: &[f32],
    gradient: &[f32],
    chained: &mut [f32],
) -> [f64; 2] {
    let (mut sums, centre) = ([0.0; 2], affine.centre);
    for piece in blocks(input.len(), SUM_LEN) {
        let (input, chained) = (&input[piece.clone()], &mut chained[piece.clone()]);
        chain(norm.isa, norm.activation, affine, input, &gradient[piece], chained);
        vectorized!(norm.isa, |_| {
            sums[0] += f64::from(lane_sum(chained, chained, |dz, _| dz));
            sums[1] += f64::from(lane_sum(chained, input, move |dz, x| dz * (x - centre)));
        });
    }
    sums
}
