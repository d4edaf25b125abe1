//! CPU kernels for 1-D convolution, as matmuls of the channels-last signal with the weights.
//!
//! The time steps of all examples are the rows of one matmul, so it is efficient even for short signals or few channels
//! per group. The adjoint is a polyphase convolution: it has stride 1, and yields `stride` output steps per position.

mod staging;

use self::staging::{Layout, Patches};
use super::{
    Isa, blocks,
    buffer::{Output, fill_blocks},
    conv::Geometry,
    elementwise::{TASK_LEN, sum_parts},
    even_blocks, for_each_task,
    matmul::{BAND_ROWS, DEPTH, Packed, TASK_COLUMNS},
    matrix::Matrix,
    prefetch::Upcoming,
    summation_groups,
    tile::{Store, TILE_ROWS},
};

pub(super) fn forward(isa: Isa, shape: &Geometry, [input, weight, bias]: [&[f32]; 3]) -> Vec<f32> {
    let (patches, result) = (patches_of(isa, shape, input), output_layout(shape));
    let ([_, depth], taps) = (patches.size(), shape.kernel[1]);
    let slots = Vec::from_iter((0..taps).map(Some));
    let weight = arranged(shape, weight, &slots, |output, tap| output * taps + tap);
    let weight_of = |group: usize| {
        let size = [result.channels, depth];
        Matrix::new(&weight[group * size[0] * depth..], size, depth).transposed()
    };
    result.unstage(isa, &products(isa, &patches, weight_of), bias)
}

pub(super) fn adjoint(isa: Isa, shape: &Geometry, [values, weight, bias]: [&[f32]; 3]) -> Vec<f32> {
    let Geometry { in_size: [_, len], stride: [_, stride], padding: [_, padding], .. } = *shape;
    // With a stride above 1, the gaps of a dilated kernel are treated as taps of zero weight.
    let (dilation, gap) = if stride == 1 { (shape.dilation[1], 1) } else { (1, shape.dilation[1]) };
    let span = (shape.kernel[1] - 1) * gap + 1;
    let (taps, first) = (span.div_ceil(stride), padding / stride);
    let (positions, before) = ((padding + len).div_ceil(stride) - first, (taps - 1) * dilation);
    let coarse = output_layout(shape);
    let layout = Layout { before, steps: before + coarse.len.max(first + positions), ..coarse };
    let staged = layout.stage(isa, values);
    let patches = Patches { staged, layout, first, positions, stride: 1, taps, dilation };

    let slots = (0..taps * stride).map(|at| (at < span && at % gap == 0).then_some(at / gap));
    let weight = arranged(shape, weight, &Vec::from_iter(slots), |output, slot| {
        let (group, tap) = (output / coarse.channels, taps - 1 - slot / stride);
        ((group * taps + tap) * coarse.channels + output % coarse.channels) * stride + slot % stride
    });
    let channels = shape.in_channels / shape.groups;
    let size = [patches.size()[1], stride * channels];
    let weight_of = |group: usize| Matrix::new(&weight[group * size[0] * size[1]..], size, size[1]);
    let fine =
        Layout { channels, len, before: padding % stride, steps: positions * stride, ..coarse };
    fine.unstage(isa, &products(isa, &patches, weight_of), bias)
}

pub(super) fn weight_gradient(
    isa: Isa,
    shape: &Geometry,
    input: &[f32],
    gradient: &[f32],
) -> Vec<f32> {
    let (patches, Layout { groups, channels: outputs, len, .. }) =
        (patches_of(isa, shape, input), output_layout(shape));
    let [rows, width] = patches.size();
    // Reorder the gradient to `[out_channels, batch * steps]`.
    let gradient = fill_blocks(gradient.len(), rows * TASK_LEN.div_ceil(rows), |start, block| {
        for (piece, index) in block.chunks_exact_mut(len).zip(start / len..) {
            let plane = index % shape.batch * shape.out_channels + index / shape.batch;
            piece.copy_from_slice(&gradient[plane * len..][..len]);
        }
    });
    let gradient = Matrix::new(&gradient, [shape.out_channels, rows], rows);

    let output_blocks = even_blocks(outputs, 2 * TASK_COLUMNS, TILE_ROWS);
    let column_blocks = even_blocks(width, TASK_COLUMNS, isa.tile_columns());
    let (terms, tasks) = (even_blocks(rows, DEPTH, 2), groups * output_blocks.len());
    let runs = summation_groups(terms.len(), tasks * width.div_ceil(TASK_COLUMNS));
    let parts = Output::new(runs.len() * shape.out_channels * width);
    for_each_task([runs.len(), tasks, column_blocks.len()], |[run, task, block]| {
        let (group, range) =
            (task / output_blocks.len(), &output_blocks[task % output_blocks.len()]);
        let (range, columns) =
            (group * outputs + range.start..group * outputs + range.end, &column_blocks[block]);
        let offset = (run * shape.out_channels + range.start) * width + columns.start;
        // SAFETY: `parts` holds a partial gradient per `run` of rows, and only this task writes this block of it.
        let mut result = unsafe { parts.matrix(offset, [range.len(), columns.len()], width) };
        for (pass, rows) in terms[runs[run].clone()].iter().enumerate() {
            let packed = patches.with_block(isa, group, [rows, columns], |it| Packed::new(isa, it));
            let left = gradient.block(range.clone(), rows.clone());
            packed.multiply(left, result.reborrow(), Store::for_term(pass));
        }
    });
    // SAFETY: the tasks wrote every element of `parts`.
    let by_tap = sum_parts(isa, unsafe { parts.into_vec() }, runs.len());
    let (taps, channels) = (shape.kernel[1], patches.layout.channels);
    fill_blocks(by_tap.len(), width * TASK_LEN.div_ceil(width), |start, block| {
        for (to, from) in block.chunks_exact_mut(width).zip(by_tap[start..].chunks_exact(width)) {
            for (tap, from) in from.chunks_exact(channels).enumerate() {
                to.chunks_exact_mut(taps).zip(from).for_each(|(to, from)| to[tap] = *from);
            }
        }
    })
}

fn output_layout(shape: &Geometry) -> Layout {
    let Geometry { batch, groups, out_channels, out_size: [_, len], .. } = *shape;
    Layout { batch, groups, channels: out_channels / groups, len, before: 0, steps: len }
}

fn patches_of(isa: Isa, shape: &Geometry, input: &[f32]) -> Patches {
    let layout = Layout {
        channels: shape.in_channels / shape.groups,
        len: shape.in_size[1],
        before: shape.padding[1],
        steps: shape.padded_size()[1],
        ..output_layout(shape)
    };
    let [positions, stride, taps, dilation] =
        [shape.out_size, shape.stride, shape.kernel, shape.dilation].map(|pair| pair[1]);
    Patches {
        staged: layout.stage(isa, input),
        layout,
        first: 0,
        positions,
        stride,
        taps,
        dilation,
    }
}

/// Reorders `weight` into vectors over the input channels. Vector number `place(output, slot)` is
/// `weight[output, :, slots[slot]]`, or zeros if `slots[slot]` is `None`. `place` must be one-to-one.
fn arranged(
    shape: &Geometry,
    weight: &[f32],
    slots: &[Option<usize>],
    place: impl Fn(usize, usize) -> usize + Sync,
) -> Vec<f32> {
    let [outputs, channels, _, taps] = shape.weight_dims();
    let runs = Output::new(outputs * slots.len() * channels);
    let tasks = Vec::from_iter(blocks(outputs, TASK_LEN.div_ceil(channels * taps)));
    for_each_task([1, 1, tasks.len()], |[.., task]| {
        for output in tasks[task].clone() {
            let row = weight[output * channels * taps..].chunks_exact(taps);
            for (slot, tap) in slots.iter().enumerate() {
                let start = place(output, slot) * channels;
                // SAFETY: `place` is one-to-one, so no other `(output, slot)` writes this vector.
                let run = unsafe { runs.slice(start..start + channels) };
                match *tap {
                    Some(tap) => run.iter_mut().zip(row.clone()).for_each(|(to, w)| *to = w[tap]),
                    None => run.fill(0.0),
                }
            }
        }
    });
    // SAFETY: `runs` has room for exactly one vector per `(output, slot)`, and each was written.
    unsafe { runs.into_vec() }
}

/// Multiplies each group's patches by its `right` matrix, and stacks the results.
fn products<'a>(
    isa: Isa,
    patches: &Patches,
    right: impl Fn(usize) -> Matrix<'a> + Sync,
) -> Vec<f32> {
    const TASKS_PER_THREAD: usize = 4;
    let ([rows, depth], width, groups) =
        (patches.size(), right(0).size()[1], patches.layout.groups);
    let column_blocks = even_blocks(width, TASK_COLUMNS, isa.tile_columns());
    // The row blocks depend on the thread count, but the result does not: no dot product is split between tasks.
    let wanted = (TASKS_PER_THREAD * crate::split_cores()).div_ceil(groups * column_blocks.len());
    let height = rows.div_ceil(wanted).clamp(8 * BAND_ROWS, 16 * BAND_ROWS);
    let (row_blocks, passes) = (even_blocks(rows, height, TILE_ROWS), even_blocks(depth, DEPTH, 2));

    let output = Output::new(groups * rows * width);
    for_each_task([groups, row_blocks.len(), column_blocks.len()], |[group, i, j]| {
        let (range, columns, right) = (&row_blocks[i], &column_blocks[j], right(group));
        let offset = (group * rows + range.start) * width + columns.start;
        // SAFETY: each task has its own block.
        let mut result = unsafe { output.matrix(offset, [range.len(), columns.len()], width) };
        let bands = Vec::from_iter(blocks(range.len(), BAND_ROWS));
        for (pass, terms) in passes.iter().enumerate() {
            let packed = Packed::new(isa, right.block(terms.clone(), columns.clone()));
            let mut upcoming = Upcoming::default();
            if let Some(next) = passes.get(pass + 1) {
                upcoming.add(right.block(next.clone(), columns.clone()));
            }
            for (index, band) in bands.iter().enumerate() {
                let rows = range.start + band.start..range.start + band.end;
                patches.with_block(isa, group, [&rows, terms], |left| {
                    let (result, lines) =
                        (result.rows(band.clone()), upcoming.share(index, bands.len()));
                    packed.multiply_fetching(left, result, Store::for_term(pass), lines);
                });
            }
        }
    });
    // SAFETY: the tasks cover the output.
    unsafe { output.into_vec() }
}
