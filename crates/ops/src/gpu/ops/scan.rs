//! The selective scan. One kernel computes it and, with the roles of its operands exchanged, its three gradients.

use candle_core::{Result, Tensor};

use super::{broadcast::sum_columns, lstm::sequences};
use crate::{
    cpu::scan::Scan,
    gpu::{
        Gpu,
        launch::{Fields, Grid, divisor, launch},
    },
};

/// Whether a thread's state fits its registers. The limit must match `scan.cu`.
pub(crate) fn takes(scan: Scan) -> bool {
    scan.size.max(scan.state_size) <= 128
}

/// A vector for each row and head.
struct Operand<'a> {
    tensor: &'a Tensor,
    /// The `Place` of `scan.cu`.
    place: Fields,
    len: usize,
}

fn operand(tensor: &Tensor, [first, pitch, per_head]: [usize; 3], len: usize) -> Operand<'_> {
    Operand { tensor, place: Fields::default().index(first).index(pitch).index(per_head), len }
}

/// The `x`, `B` and `C` of `input`.
fn parts(scan @ Scan { shape, size, state_size, .. }: Scan, input: &Tensor) -> [Operand<'_>; 3] {
    let shared =
        |index| operand(input, [scan.width() + index * state_size, shape.features, 0], state_size);
    [operand(input, [0, shape.features, size], size), shared(0), shared(1)]
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// The scan itself, with its skip connection.
    Output,
    /// A sum over the earlier steps.
    Along,
    /// A sum over the later steps.
    Adjoint,
}

fn decayed_sums(
    gpu: Gpu,
    scan: Scan,
    [_, steps, rates, skips]: &[Tensor; 4],
    [q, k, v]: [&Operand; 3],
    pass: Pass,
) -> Result<Tensor> {
    let output = gpu.output((scan.shape.rows(), scan.heads * v.len))?;
    let (skips, is_adjoint, width) =
        ((pass == Pass::Output).then_some(skips), pass == Pass::Adjoint, &divisor(v.len));
    launch!(
        gpu,
        SCAN::decayed_sums(
            q.tensor,
            &q.place,
            k.tensor,
            &k.place,
            v.tensor,
            &v.place,
            steps,
            rates,
            skips,
            &output,
            &fields(scan),
            width,
            q.len,
            is_adjoint
        ),
        Grid::Threads(scan.shape.count() * scan.heads * v.len)
    )?;
    Ok(output)
}

/// `operands` are the input, the step sizes, the rates and the skips.
pub(crate) fn forward(gpu: Gpu, scan: Scan, operands: &[Tensor; 4]) -> Result<Tensor> {
    let [x, b, c] = &parts(scan, &operands[0]);
    decayed_sums(gpu, scan, operands, [c, b, x], Pass::Output)
}

/// Returns the gradient of each of the `operands`.
pub(crate) fn backward(
    gpu: Gpu,
    scan: Scan,
    operands: &[Tensor; 4],
    gradient: &Tensor,
) -> Result<[Tensor; 4]> {
    let (Scan { shape, heads, size, state_size, .. }, [input, steps, rates, skips]) =
        (scan, operands);
    let ([x, b, c], dy) = (&parts(scan, input), &operand(gradient, [0, scan.width(), size], size));
    let sums = |roles, pass| decayed_sums(gpu, scan, operands, roles, pass);
    let [d_x, d_b, d_c] = &[
        sums([b, c, dy], Pass::Adjoint)?,
        sums([x, dy, c], Pass::Adjoint)?,
        sums([dy, x, b], Pass::Along)?,
    ];
    let (d_input, fields, by_head) =
        (gpu.output(input.shape())?, &fields(scan), || gpu.output(steps.shape()));
    let (d_steps, d_logs, d_skips) = (by_head()?, &by_head()?, &by_head()?);
    launch!(
        gpu,
        SCAN::head_slopes(
            input, gradient, d_x, d_b, d_c, steps, skips, &d_input, &d_steps, d_logs, d_skips,
            fields
        ),
        Grid::Warps(shape.rows() * heads)
    )?;
    launch!(
        gpu,
        SCAN::sum_heads(input, d_b, d_c, d_skips, steps, &d_input, fields),
        Grid::Threads(shape.rows() * state_size)
    )?;
    launch!(
        gpu,
        SCAN::decay_slopes(steps, rates, &d_steps, d_logs, fields),
        Grid::Threads(shape.count() * heads)
    )?;
    Ok([
        d_input,
        d_steps,
        sum_columns(gpu, d_logs, None, heads)?,
        sum_columns(gpu, d_skips, None, heads)?,
    ])
}

/// The `Scan` of `scan.cu`.
fn fields(Scan { shape, heads, size, state_size, is_reversed }: Scan) -> Fields {
    sequences(shape, 1)
        .divisor(heads)
        .divisor(state_size)
        .index(size)
        .index(shape.features)
        .index(is_reversed.into())
}
