//! CPU kernel that fuses a per-example norm, a GLU, a scale and a residual while the example is in cache.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa,
    activation::Affine,
    blocks,
    buffer::{Output, read, tensor},
    isa::vectorized,
    lanes::{Lanes, each_vector},
    norm::{MomentGradient, SUM_LEN, each_part, moments},
};
use crate::tasks;

/// The arguments of one `gated_norm` call.
pub(crate) struct GatedNorm {
    pub(crate) isa: Isa,
    pub(crate) epsilon: f64,
    /// The input, the norm's weight and bias, and the scale.
    pub(crate) operands: [Tensor; 4],
}

impl GatedNorm {
    /// `[batch size, output channels, elements per channel]`.
    fn sizes(&self) -> [usize; 3] {
        let dims = self.operands[0].dims();
        [dims[0], dims[1] / 2, dims[2..].iter().product()]
    }

    /// A plane is one channel of one example. Returns the element range of this output plane, and the
    /// `(channel, element range)` of the two input planes that hold its GLU values and gates.
    fn planes(&self, example: usize, channel: usize) -> (Range<usize>, [(usize, Range<usize>); 2]) {
        let [_, channels, len] = self.sizes();
        let plane = |index: usize| index * len..(index + 1) * len;
        let halves = [channel, channels + channel].map(|c| (c, plane(2 * example * channels + c)));
        (plane(example * channels + channel), halves)
    }

    /// Returns the output, and each example's mean and inverse standard deviation.
    pub(crate) fn forward(&self, residual: &Tensor) -> Result<(Tensor, Vec<[f32; 2]>)> {
        let ([batch, channels, len], [input, weight, bias, scale]) = (self.sizes(), &self.operands);
        let output = Output::new(residual.elem_count());
        let kept = read(
            [input, weight, bias, scale, residual],
            |[input, weight, bias, scale, residual]| {
                let finish_example = |(example, pool): (usize, &[f32])| {
                    let [centre, variance] = moments(self.isa, [pool]);
                    let rstd = (f64::from(variance) + self.epsilon).sqrt().recip() as f32;
                    each_part(channels, 2 * len, |channel| {
                        let (range, halves) = self.planes(example, channel);
                        let halves = halves.map(|(c, plane)| {
                            (
                                Affine { centre, scale: weight[c] * rstd, shift: bias[c] },
                                &input[plane],
                            )
                        });
                        // SAFETY: no other `(example, channel)` writes to the same elements.
                        let (result, residual) =
                            (unsafe { output.slice(range.clone()) }, &residual[range]);
                        vectorized!(self.isa, |simd| {
                            let ([(value_map, values), (gate_map, gates)], scale) =
                                (halves, scale[channel]);
                            each_vector!(simd, result.len(), |at| {
                                let gated = value_map.of(at.load(values))
                                    * gate_map.of(at.load(gates)).sigmoid();
                                at.store(result, gated.mul_add(scale, at.load(residual)));
                            });
                        });
                    });
                    [centre, rstd]
                };
                tasks::map(input.chunks(input.len() / batch).enumerate(), finish_example)
            },
        )?;
        // SAFETY: the examples cover every plane.
        Ok((tensor(unsafe { output.into_vec() }, residual.shape())?, kept))
    }

    /// Returns the gradients of `operands`, given the statistics that the forward pass returned.
    pub(crate) fn backward(&self, kept: &[[f32; 2]], gradient: &Tensor) -> Result<[Tensor; 4]> {
        let ([_, channels, len], [input, weight, bias, scale]) = (self.sizes(), &self.operands);
        let output = Output::new(input.elem_count());
        let shares = read(
            [input, weight, bias, scale, gradient],
            |[input, weight, bias, scale, gradient]| {
                let differentiate_example = |(example, &[centre, rstd]): (usize, &[f32; 2])| {
                    let affine =
                        |c: usize| Affine { centre, scale: weight[c] * rstd, shift: bias[c] };
                    let shares = each_part(channels, 2 * len, |channel| {
                        let (range, halves) = self.planes(example, channel);
                        // SAFETY: no other `(example, channel)` writes to the same elements.
                        let results =
                            halves.clone().map(|(_, plane)| unsafe { output.slice(plane) });
                        let halves = halves.map(|(c, plane)| (affine(c), &input[plane]));
                        let [a, b, c, d, d_scale] =
                            glu_grads(self.isa, halves, scale[channel], &gradient[range], results);
                        ([[a * f64::from(rstd), b], [c * f64::from(rstd), d]], d_scale)
                    });
                    let halves = |half: usize| shares.iter().map(move |share| share.0[half]);
                    let sums = weight.iter().copied().zip(halves(0).chain(halves(1)));
                    let terms = MomentGradient::of([centre, rstd], 2 * channels * len, sums);
                    each_part(channels, 2 * len, |channel| {
                        for (c, plane) in self.planes(example, channel).1 {
                            // SAFETY: no other `(example, channel)` writes to the same elements.
                            let result = unsafe { output.slice(plane.clone()) };
                            terms.finish(self.isa, affine(c).scale, &input[plane], result);
                        }
                    });
                    shares
                };
                tasks::map(kept.iter().enumerate(), differentiate_example)
            },
        )?;

        let [mut d_weight, mut d_bias, mut d_scale] = [2, 2, 1].map(|n| vec![0.0; n * channels]);
        for (channel, (halves, scale)) in shares.iter().flat_map(|it| it.iter().enumerate()) {
            for (half, [weight, bias]) in halves.iter().enumerate() {
                d_weight[half * channels + channel] += *weight as f32;
                d_bias[half * channels + channel] += *bias as f32;
            }
            d_scale[channel] += *scale as f32;
        }
        // SAFETY: the examples cover every plane.
        let grads = [unsafe { output.into_vec() }, d_weight, d_bias, d_scale];
        let mut operands = self.operands.iter();
        let [a, b, c, d] = grads.map(|x| tensor(x, operands.next().expect("4 operands").shape()));
        Ok([a?, b?, c?, d?])
    }
}

/// Writes `d_values` and `d_gates`, the gradients of the norm's output. Returns, with `x` for the norm's input,
/// `[sum(d_values * (x - mean)), sum(d_values), sum(d_gates * (x - mean)), sum(d_gates), d_scale]`.
fn glu_grads(
    isa: Isa,
    halves: [(Affine, &[f32]); 2],
    scale: f32,
    gradient: &[f32],
    [d_values, d_gates]: [&mut [f32]; 2],
) -> [f64; 5] {
    vectorized!(isa, |simd| {
        let ([(value_map, values), (gate_map, gates)], scale, mut totals) =
            (halves, scale, [0.0; 5]);
        for piece in blocks(gradient.len(), SUM_LEN) {
            let (values, gates) = (&values[piece.clone()], &gates[piece.clone()]);
            let (d_values, d_gates) = (&mut d_values[piece.clone()], &mut d_gates[piece.clone()]);
            let (gradient, mut sums) = (&gradient[piece], [Lanes::of(simd, 0.0); 5]);
            each_vector!(simd, gradient.len(), |at| {
                let (x, y) = (at.load(values), at.load(gates));
                let (value, gate) = (value_map.of(x), gate_map.of(y).sigmoid());
                let passed = at.load(gradient) * gate;
                let (to_value, to_scale) = (passed * scale, passed * value);
                let to_gate = to_value * value * gate.complement();
                at.store(d_values, to_value);
                at.store(d_gates, to_gate);
                sums = [
                    (x - value_map.centre).mul_add(to_value, sums[0]),
                    sums[1] + to_value,
                    (y - value_map.centre).mul_add(to_gate, sums[2]),
                    sums[3] + to_gate,
                    sums[4] + to_scale,
                ];
            });
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total += f64::from(sum.sum());
            }
        }
        totals
    })
}
