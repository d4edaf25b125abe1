//! CPU kernels for depthwise 1-D convolution and its gradients.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa,
    buffer::{fill_blocks, read, read_all, tensor},
    elementwise::TASK_LEN,
    isa::vectorized,
    lanes::{each_vector, sum_vectors},
};
use crate::tasks;

/// The output steps for which kernel element `tap` reads the input rather than padding, and the first input step read.
#[inline(always)]
fn reach(tap: usize, taps: usize, steps: usize) -> (Range<usize>, usize) {
    let [early, late] =
        [(taps / 2).saturating_sub(tap), tap.saturating_sub(taps / 2)].map(|it| it.min(steps));
    (early..steps - late, late)
}

/// The forward pass if `bias` is given. Without `bias` this is the adjoint, which reverses the taps.
pub(crate) fn convolve(
    isa: Isa,
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let ((_, channels, steps), taps) = (input.dims3()?, weight.dim(2)?);
    let output = read_all([Some(input), Some(weight), bias], |data| {
        fill_blocks(data[0].len(), TASK_LEN.next_multiple_of(steps), |start, block| {
            let rows = (start / steps..).zip(block.chunks_exact_mut(steps));
            vectorized!(isa, |simd| for (row, result) in rows {
                let channel = row % channels;
                result.fill(data[2].get(channel).copied().unwrap_or(0.0));
                for (tap, &factor) in data[1][channel * taps..][..taps].iter().enumerate() {
                    let tap = if bias.is_some() { tap } else { taps - 1 - tap };
                    let (places, first) = reach(tap, taps, steps);
                    let (sums, terms) = (&mut result[places], &data[0][row * steps + first..]);
                    each_vector!(simd, sums.len(), |at| at.add_to(sums, at.load(terms) * factor));
                }
            });
        })
    })?;
    tensor(output, input.shape())
}

/// Returns the gradients of the weight and of the bias.
pub(crate) fn weight_gradients(
    isa: Isa,
    input: &Tensor,
    gradient: &Tensor,
    taps: usize,
) -> Result<[Tensor; 2]> {
    let (batch, channels, steps) = input.dims3()?;
    let (d_taps, d_bias): (Vec<_>, Vec<_>) = read([input, gradient], |[input, gradient]| {
        let sum_channel = |channel: usize| {
            let (mut d_taps, mut d_bias) = (vec![0.0; taps], 0.0);
            vectorized!(isa, |simd| for example in 0..batch {
                let start = (example * channels + channel) * steps;
                d_bias += sum_vectors!(simd, steps, |at| at.load(&gradient[start..]));
                for (tap, sum) in d_taps.iter_mut().enumerate() {
                    let (places, first) = reach(tap, taps, steps);
                    let (left, right) =
                        (&gradient[start + places.start..], &input[start + first..]);
                    *sum += sum_vectors!(simd, places.len(), |at| at.load(left) * at.load(right));
                }
            });
            (d_taps, d_bias)
        };
        tasks::map(0..channels, sum_channel).into_iter().unzip()
    })?;
    Ok([tensor(d_taps.concat(), (channels, 1, taps))?, tensor(d_bias, channels)?])
}
