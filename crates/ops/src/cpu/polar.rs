//! CPU kernels that turn queries and keys into the complex numbers of the polar position embedding.

use std::f32::consts::SQRT_2;

use candle_core::{Result, Tensor};

use super::{
    Isa,
    activation::{Function, Softplus},
    buffer::{Output, fill_blocks, read, tensor},
    elementwise::{TASK_LEN, sum_parts},
    even_blocks, for_each_task,
    isa::vectorized,
    lanes::each_vector,
    sequences::Sequences,
};

/// The layout of the input, whose rows hold queries, keys, values and gates, and of the output.
#[derive(Clone, Copy)]
pub(crate) struct Polar {
    pub(crate) shape: Sequences,
    pub(crate) heads: usize,
    pub(crate) size: usize,
    /// The size of a head's values in the output.
    pub(crate) value_size: usize,
    pub(crate) gates: usize,
}

impl Polar {
    pub(crate) fn output_features(self) -> usize {
        self.heads * (4 * self.size + self.value_size) + self.gates
    }
}

/// Complex numbers, as rows of `size` real parts followed by `size` imaginary parts.
struct Phasors {
    /// One row for each step.
    steps: Vec<f32>,
    /// One row for each head's queries, and then for each head's keys.
    heads: Vec<f32>,
}

impl Phasors {
    fn new(Polar { shape, heads, size, .. }: Polar, offsets: &[f32], frequencies: &[f32]) -> Self {
        let row = |phases: &[f32], length: f32| {
            Vec::from_iter(
                [f32::cos, f32::sin]
                    .into_iter()
                    .flat_map(|wave| phases.iter().map(move |&phase| length * wave(phase))),
            )
        };
        let of_step = |step| {
            row(&Vec::from_iter(frequencies.iter().map(|frequency| step as f32 * frequency)), 1.0)
        };
        // Attention will divide by the root of the doubled head size, which the queries' length makes up for.
        let queries = row(&vec![0.0; size], SQRT_2).repeat(heads);
        let keys = offsets.chunks(size).flat_map(|offsets| row(offsets, 1.0));
        Self {
            steps: (0..shape.len).flat_map(of_step).collect(),
            heads: queries.into_iter().chain(keys).collect(),
        }
    }
}

/// The real and imaginary part of the product of a step's phasor and a head's.
macro_rules! product {
    ($at:ident, $step:expr, $head:expr, $size:expr) => {{
        let [a, b] = [$at.load($step), $at.load(&$step[$size..])];
        let [c, d] = [$at.load($head), $at.load(&$head[$size..])];
        [a * c - b * d, a * d + b * c]
    }};
}

/// `operands` are the input, the keys' offsets and the frequencies.
pub(crate) fn expand(isa: Isa, polar: Polar, operands: &[Tensor; 3]) -> Result<Tensor> {
    let (Polar { shape, heads, size, .. }, width) = (polar, polar.output_features());
    let output = read(operands.each_ref(), |[input, offsets, frequencies]| {
        let phasors = Phasors::new(polar, offsets, frequencies);
        fill_blocks(shape.rows() * width, TASK_LEN.next_multiple_of(width), |start, block| {
            vectorized!(isa, |simd| for (row, result) in
                (start / width..).zip(block.chunks_exact_mut(width))
            {
                let input = &input[row * shape.features..][..shape.features];
                let step = &phasors.steps[row / shape.inner % shape.len * 2 * size..];
                let (complex, rest) = result.split_at_mut(4 * heads * size);
                for (head, result) in complex.chunks_exact_mut(2 * size).enumerate() {
                    let (real, imaginary) = result.split_at_mut(size);
                    let (input, head) = (&input[head * size..], &phasors.heads[head * 2 * size..]);
                    each_vector!(simd, size, |at| {
                        let (magnitude, [cosine, sine]) =
                            (Softplus.at(at.load(input)).0, product!(at, step, head, size));
                        at.store(real, magnitude * cosine);
                        at.store(imaginary, magnitude * sine);
                    });
                }
                rest.copy_from_slice(&input[2 * heads * size..]);
            });
        })
    })?;
    tensor(output, (shape.rows(), width))
}

/// Returns the gradients of the input and of the offsets.
pub(crate) fn expand_backward(
    isa: Isa,
    polar: Polar,
    operands: &[Tensor; 3],
    gradient: &Tensor,
) -> Result<[Tensor; 2]> {
    const MAX_BLOCKS: usize = 64;
    let (Polar { shape, heads, size, .. }, width) = (polar, polar.output_features());
    let blocks =
        even_blocks(shape.rows(), TASK_LEN.div_ceil(width).max(shape.rows() / MAX_BLOCKS), 1);
    let (d_input, parts) =
        (Output::new(operands[0].elem_count()), Output::new(blocks.len() * heads * size));
    read(
        [&operands[0], &operands[1], &operands[2], gradient],
        |[input, offsets, frequencies, gradient]| {
            let phasors = Phasors::new(polar, offsets, frequencies);
            for_each_task([1, 1, blocks.len()], |[_, _, block]| {
                // SAFETY: `parts` has one row for each task.
                let d_offsets =
                    unsafe { parts.slice(block * heads * size..(block + 1) * heads * size) };
                d_offsets.fill(0.0);
                vectorized!(isa, |simd| for row in blocks[block].clone() {
                    let features = row * shape.features..(row + 1) * shape.features;
                    // SAFETY: each task has its own rows.
                    let (result, input) =
                        (unsafe { d_input.slice(features.clone()) }, &input[features]);
                    let gradient = &gradient[row * width..][..width];
                    let step = &phasors.steps[row / shape.inner % shape.len * 2 * size..];
                    for index in 0..2 * heads {
                        let (result, input) = (&mut result[index * size..], &input[index * size..]);
                        let (gradient, head) =
                            (&gradient[index * 2 * size..], &phasors.heads[index * 2 * size..]);
                        each_vector!(simd, size, |at| {
                            let ((magnitude, slope), [cosine, sine]) =
                                (Softplus.at(at.load(input)), product!(at, step, head, size));
                            let [real, imaginary] = [at.load(gradient), at.load(&gradient[size..])];
                            at.store(result, (real * cosine + imaginary * sine) * slope);
                            if let Some(key) = index.checked_sub(heads) {
                                at.add_to(
                                    &mut d_offsets[key * size..],
                                    (imaginary * cosine - real * sine) * magnitude,
                                );
                            }
                        });
                    }
                    result[2 * heads * size..].copy_from_slice(&gradient[4 * heads * size..]);
                });
            });
        },
    )?;
    // SAFETY: the tasks cover every row.
    let (d_input, parts) = unsafe { (d_input.into_vec(), parts.into_vec()) };
    Ok([
        tensor(d_input, operands[0].shape())?,
        tensor(sum_parts(isa, parts, blocks.len()), (heads, size))?,
    ])
}
