//! CPU kernels for depthwise convolution along the steps of channels-last sequences. Weights are `[taps, channels]`.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa,
    buffer::{fill_blocks, read, read_all, tensor},
    elementwise::{TASK_LEN, sum_parts},
    even_blocks,
    isa::vectorized,
    lanes::{Lanes, each_vector},
    sequences::Sequences,
};

/// Which steps a convolution reads: tap `j` of step `t` reads step `t + j - before`.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    pub(crate) shape: Sequences,
    pub(crate) taps: usize,
    pub(crate) before: usize,
}

impl Reach {
    pub(crate) fn adjoint(self) -> Self {
        Self { before: self.taps - 1 - self.before, ..self }
    }

    /// The taps of `row` that read the input rather than padding.
    #[inline(always)]
    fn taps_of(self, row: usize) -> Range<usize> {
        let step = row / self.shape.inner % self.shape.len;
        self.before.saturating_sub(step)..self.taps.min(self.shape.len + self.before - step)
    }

    #[inline(always)]
    fn start_of(self, row: usize, tap: usize) -> usize {
        (row + tap * self.shape.inner - self.before * self.shape.inner) * self.shape.features
    }
}

/// The forward pass if `bias` is given. Without `bias` this is the adjoint, which reverses the taps.
pub(crate) fn convolve(
    isa: Isa,
    reach: Reach,
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let width = reach.shape.features;
    let output = read_all([Some(input), Some(weight), bias], |data| {
        fill_blocks(data[0].len(), TASK_LEN.next_multiple_of(width), |start, block| {
            let mut terms = Vec::with_capacity(reach.taps);
            vectorized!(isa, |simd| for (row, result) in
                (start / width..).zip(block.chunks_exact_mut(width))
            {
                terms.clear();
                terms.extend(reach.taps_of(row).map(|tap| {
                    let index = if bias.is_some() { tap } else { reach.taps - 1 - tap };
                    [
                        &data[0][reach.start_of(row, tap)..][..width],
                        &data[1][index * width..][..width],
                    ]
                }));
                each_vector!(simd, width, |at| {
                    let mut sum =
                        if bias.is_some() { at.load(data[2]) } else { Lanes::of(simd, 0.0) };
                    for [input, weight] in &terms {
                        sum = at.load(input).mul_add(at.load(weight), sum);
                    }
                    at.store(result, sum);
                });
            });
        })
    })?;
    tensor(output, input.shape())
}

/// Returns `[taps + 1, channels]`: the gradient of the weight, and then of the bias.
pub(crate) fn weight_gradients(
    isa: Isa,
    reach: Reach,
    input: &Tensor,
    gradient: &Tensor,
) -> Result<Tensor> {
    const MAX_BLOCKS: usize = 64;
    let (Reach { shape, taps, .. }, width) = (reach, reach.shape.features);
    let blocks =
        even_blocks(shape.rows(), TASK_LEN.div_ceil(width).max(shape.rows() / MAX_BLOCKS), 1);
    let len = (taps + 1) * width;
    let parts = read([input, gradient], |[input, gradient]| {
        fill_blocks(blocks.len() * len, len, |start, sums| {
            sums.fill(0.0);
            vectorized!(isa, |simd| for row in blocks[start / len].clone() {
                let gradient = &gradient[row * width..][..width];
                for tap in reach.taps_of(row) {
                    let (sums, input) = (
                        &mut sums[tap * width..][..width],
                        &input[reach.start_of(row, tap)..][..width],
                    );
                    each_vector!(simd, width, |at| at
                        .add_to(sums, at.load(gradient) * at.load(input)));
                }
                each_vector!(simd, width, |at| at
                    .add_to(&mut sums[taps * width..], at.load(gradient)));
            });
        })
    })?;
    tensor(sum_parts(isa, parts, blocks.len()), (taps + 1, width))
}
