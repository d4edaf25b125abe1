//! Element-wise kernels and sums.

use candle_core::{Result, Tensor};

use super::{
    Isa,
    buffer::{fill_blocks, fill_rows, read, tensor},
    isa::vectorized,
    lanes::each_vector,
};
use crate::tasks;

/// The elements that one task handles: enough to be worth waking a thread for.
pub(super) const TASK_LEN: usize = 1 << 14;

/// Combines two tensors of one shape.
pub(crate) fn zip(
    isa: Isa,
    left: &Tensor,
    right: &Tensor,
    combine: impl Fn(f32, f32) -> f32 + Sync,
) -> Result<Tensor> {
    let combined = read([left, right], |[left, right]| {
        fill_blocks(left.len(), TASK_LEN, |start, block| {
            vectorized!(isa, |_| {
                for ((result, &a), &b) in block.iter_mut().zip(&left[start..]).zip(&right[start..])
                {
                    *result = combine(a, b);
                }
            })
        })
    })?;
    tensor(combined, left.shape())
}

/// The complex product of two `[.., 2, rows, columns]` tensors. A `sign` of -1 conjugates `right` first.
pub(crate) fn complex_product(
    isa: Isa,
    left: &Tensor,
    right: &Tensor,
    sign: f32,
) -> Result<Tensor> {
    let plane: usize = left.dims()[left.rank() - 2..].iter().product();
    let product = read([left, right], |[left, right]| {
        fill_rows(left.len() / plane, plane, |row, columns, result| {
            let [a, b, c, d] = [(left, 0), (left, 1), (right, 0), (right, 1)]
                .map(|(data, part)| &data[(row / 2 * 2 + part) * plane..][columns.clone()]);
            let (first, second, signs) =
                if row % 2 == 0 { (c, d, [1.0, -sign]) } else { (d, c, [sign, 1.0]) };
            vectorized!(isa, |simd| each_vector!(simd, result.len(), |at| {
                let term = at.load(a) * at.load(first) * signs[0];
                at.store(result, term + at.load(b) * at.load(second) * signs[1]);
            }));
        })
    })?;
    tensor(product, left.shape())
}

pub(crate) fn sum_of_squares(isa: Isa, input: &Tensor) -> Result<f64> {
    read([input], |[input]| {
        // Sum in `f64`, where the square of a finite `f32` cannot overflow.
        let sum_block = |block: &[f32]| {
            vectorized!(isa, |_| lane_sum(block, block, |x, _| f64::from(x) * f64::from(x)))
        };
        tasks::map(input.chunks(TASK_LEN), sum_block).iter().sum()
    })
}

/// `sum(term(left[i], right[i]))`, with one accumulator per SIMD lane so that the loop vectorises.
#[inline(always)]
pub(super) fn lane_sum<T>(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> T) -> T
where
    T: Copy + Default + std::ops::AddAssign,
{
    const LANES: usize = 32;
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut lanes = [T::default(); LANES];
    for (a, b) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] += term(a[lane], b[lane]);
        }
    }
    // Without `black_box`, the compiler would use narrower SIMD vectors in the loop above, to suit this final sum.
    let mut total = T::default();
    for lane in std::hint::black_box(lanes) {
        total += lane;
    }
    for (&a, &b) in left_rest.iter().zip(right_rest) {
        total += term(a, b);
    }
    total
}

/// Sums, element-wise and in order, `count` equal-length partial results that are stored back to back.
pub(super) fn sum_parts(isa: Isa, parts: Vec<f32>, count: usize) -> Vec<f32> {
    if count == 1 {
        return parts;
    }
    let len = parts.len() / count;
    fill_blocks(len, TASK_LEN, |start, block| {
        block.copy_from_slice(&parts[start..][..block.len()]);
        vectorized!(isa, |_| {
            for part in parts.chunks(len).skip(1) {
                for (sum, term) in block.iter_mut().zip(&part[start..]) {
                    *sum += term;
                }
            }
        })
    })
}
