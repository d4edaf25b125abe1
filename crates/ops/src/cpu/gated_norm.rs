//! A norm of each example, a gated linear unit, a scale and a residual, while the example is in cache.

use std::ops::Range;

use candle_core::{Result, Tensor};
use rayon::prelude::*;

use super::{
    Isa,
    activation::Affine,
    blocks,
    buffer::{Output, read, tensor},
    isa::vectorized,
    lanes::{Lanes, each_vector},
    norm::{Pull, SUM_LEN, each_part, moments},
};

/// One use of the op.
pub(crate) struct GatedNorm {
    pub(crate) isa: Isa,
    pub(crate) epsilon: f64,
    /// The input, the norm's weight and bias, and the scale.
    pub(crate) operands: [Tensor; 4],
}

impl GatedNorm {
    /// The examples, the channels of the result, and the elements of a plane.
    fn sizes(&self) -> [usize; 3] {
        let dims = self.operands[0].dims();
        [dims[0], dims[1] / 2, dims[2..].iter().product()]
    }

    /// For one channel of the result: its elements, and the channel and the elements of its values
    /// and of its gates.
    fn planes(&self, example: usize, channel: usize) -> (Range<usize>, [(usize, Range<usize>); 2]) {
        let [_, channels, len] = self.sizes();
        let plane = |index: usize| index * len..(index + 1) * len;
        let halves =
            [channel, channels + channel].map(|it| (it, plane(2 * example * channels + it)));
        (plane(example * channels + channel), halves)
    }

    /// The result, and for each example its mean and one over its deviation.
    pub(crate) fn forward(&self, residual: &Tensor) -> Result<(Tensor, Vec<[f32; 2]>)> {
        let ([batch, channels, len], [input, weight, bias, scale]) = (self.sizes(), &self.operands);
        let output = Output::new(residual.elem_count());
        let kept = read(
            [input, weight, bias, scale, residual],
            |[input, weight, bias, scale, residual]| {
                let finish_example = |(example, pool): (usize, &[f32])| {
                    let [centre, variance] = moments(self.isa, [pool]);
                    let unit = (f64::from(variance) + self.epsilon).sqrt().recip() as f32;
                    each_part(channels, 2 * len, |channel| {
                        let (own, halves) = self.planes(example, channel);
                        let halves = halves.map(|(it, plane)| {
                            (
                                Affine { centre, scale: weight[it] * unit, shift: bias[it] },
                                &input[plane],
                            )
                        });
                        // SAFETY: each plane is done once.
                        let (result, residual) =
                            (unsafe { output.slice(own.clone()) }, &residual[own]);
                        vectorized!(self.isa, |simd| {
                            let ([(of_value, values), (of_gate, gates)], scale) =
                                (halves, scale[channel]);
                            each_vector!(simd, result.len(), |at| {
                                let gated = of_value.of(at.load(values))
                                    * of_gate.of(at.load(gates)).sigmoid();
                                at.store(result, gated.mul_add(scale, at.load(residual)));
                            });
                        });
                    });
                    [centre, unit]
                };
                input.par_chunks(input.len() / batch).enumerate().map(finish_example).collect()
            },
        )?;
        // SAFETY: the examples cover every plane.
        Ok((tensor(unsafe { output.into_vec() }, residual.shape())?, kept))
    }

    /// The gradients of the operands.
    pub(crate) fn backward(&self, kept: &[[f32; 2]], gradient: &Tensor) -> Result<[Tensor; 4]> {
        let ([_, channels, len], [input, weight, bias, scale]) = (self.sizes(), &self.operands);
        let output = Output::new(input.elem_count());
        let shares = read(
            [input, weight, bias, scale, gradient],
            |[input, weight, bias, scale, gradient]| {
                let differentiate_example = |(example, &[centre, unit]): (usize, &[f32; 2])| {
                    let affine =
                        |it: usize| Affine { centre, scale: weight[it] * unit, shift: bias[it] };
                    let shares = each_part(channels, 2 * len, |channel| {
                        let (own, halves) = self.planes(example, channel);
                        // SAFETY: each plane is done once.
                        let results =
                            halves.clone().map(|(_, plane)| unsafe { output.slice(plane) });
                        let halves = halves.map(|(it, plane)| (affine(it), &input[plane]));
                        let [a, b, c, d, of_scale] =
                            chain(self.isa, halves, scale[channel], &gradient[own], results);
                        ([[a * f64::from(unit), b], [c * f64::from(unit), d]], of_scale)
                    });
                    let halves = |half: usize| shares.iter().map(move |share| share.0[half]);
                    let sums = weight.iter().copied().zip(halves(0).chain(halves(1)));
                    let pull = Pull::of([centre, unit], 2 * channels * len, sums);
                    each_part(channels, 2 * len, |channel| {
                        for (it, plane) in self.planes(example, channel).1 {
                            // SAFETY: each plane is done once.
                            let result = unsafe { output.slice(plane.clone()) };
                            pull.finish(self.isa, affine(it).scale, &input[plane], result);
                        }
                    });
                    shares
                };
                kept.par_iter().enumerate().map(differentiate_example).collect::<Vec<_>>()
            },
        )?;

        let [mut of_weight, mut of_bias, mut of_scale] =
            [2, 2, 1].map(|it| vec![0.0; it * channels]);
        for (channel, (halves, own)) in shares.iter().flat_map(|it| it.iter().enumerate()) {
            for (half, [weight, bias]) in halves.iter().enumerate() {
                of_weight[half * channels + channel] += *weight as f32;
                of_bias[half * channels + channel] += *bias as f32;
            }
            of_scale[channel] += *own as f32;
        }
        // SAFETY: the examples cover every plane.
        let all = [unsafe { output.into_vec() }, of_weight, of_bias, of_scale];
        let mut likes = self.operands.iter();
        let [a, b, c, d] = all.map(|it| tensor(it, likes.next().expect("one for each").shape()));
        Ok([a?, b?, c?, d?])
    }
}

/// Fills `results` with the gradients of the normalised values and gates. Returns for each the sum
/// of its products with the centred input and its own sum, and then the gradient of the scale.
fn chain(
    isa: Isa,
    halves: [(Affine, &[f32]); 2],
    scale: f32,
    gradient: &[f32],
    [of_values, of_gates]: [&mut [f32]; 2],
) -> [f64; 5] {
    vectorized!(isa, |simd| {
        let ([(of_value, values), (of_gate, gates)], scale, mut totals) = (halves, scale, [0.0; 5]);
        for piece in blocks(gradient.len(), SUM_LEN) {
            let (values, gates) = (&values[piece.clone()], &gates[piece.clone()]);
            let (of_values, of_gates) =
                (&mut of_values[piece.clone()], &mut of_gates[piece.clone()]);
            let (gradient, mut sums) = (&gradient[piece], [Lanes::of(simd, 0.0); 5]);
            each_vector!(simd, gradient.len(), |at| {
                let (x, y) = (at.load(values), at.load(gates));
                let (value, gate) = (of_value.of(x), of_gate.of(y).sigmoid());
                let passed = at.load(gradient) * gate;
                let (to_value, to_scale) = (passed * scale, passed * value);
                let to_gate = to_value * value * gate.complement();
                at.store(of_values, to_value);
                at.store(of_gates, to_gate);
                sums = [
                    (x - of_value.centre).mul_add(to_value, sums[0]),
                    sums[1] + to_value,
                    (y - of_value.centre).mul_add(to_gate, sums[2]),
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
