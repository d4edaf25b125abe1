//! CPU kernels for convolution, as matmuls over im2col patches that are gathered one cache-sized
//! block at a time. Large 3 by 3 convolutions go to [`winograd`] instead.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa, blocks,
    buffer::{Output, Scratch, read, read_all, tensor},
    conv1d,
    elementwise::sum_parts,
    even_blocks, for_each_task,
    grid::{Side, grid},
    isa::vectorized,
    matmul::{PACKING_COST, Rows, STRIP, TASK_COLUMNS, TASK_ROWS, multiply},
    matrix::{Matrix, MatrixMut},
    summation_groups,
    tile::{Store, TILE_ROWS},
    winograd::{self, Direction},
};

/// The target number of rows in one block of the im2col matrix.
const PATCH_ROWS: usize = 256;

/// The sizes of one convolution. Pairs are `[height, width]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(crate) batch: usize,
    pub(crate) in_channels: usize,
    pub(crate) out_channels: usize,
    pub(crate) in_size: [usize; 2],
    pub(crate) out_size: [usize; 2],
    pub(crate) kernel: [usize; 2],
    pub(crate) stride: [usize; 2],
    pub(crate) dilation: [usize; 2],
    /// The padding before the input. The padding after it follows from the sizes.
    pub(crate) padding: [usize; 2],
    /// The number of channel groups. Only a 1-D convolution has more than one.
    pub(crate) groups: usize,
    /// Whether the convolution is 1-D, along the width, and so uses the kernels in [`conv1d`].
    pub(crate) is_line: bool,
}

impl Geometry {
    pub(crate) fn patch_len(&self) -> usize {
        self.in_channels / self.groups * self.taps()
    }

    pub(crate) fn out_dims(&self) -> [usize; 4] {
        [self.batch, self.out_channels, self.out_size[0], self.out_size[1]]
    }

    pub(crate) fn weight_dims(&self) -> [usize; 4] {
        [self.out_channels, self.in_channels / self.groups, self.kernel[0], self.kernel[1]]
    }

    /// The input's size with its leading padding, and as much trailing padding as the kernel reaches.
    pub(crate) fn padded_size(&self) -> [usize; 2] {
        let Self { in_size, out_size, kernel, stride, dilation, padding, .. } = *self;
        [0, 1].map(|axis| {
            let span = (kernel[axis] - 1) * dilation[axis] + 1;
            ((out_size[axis] - 1) * stride[axis] + span).max(padding[axis] + in_size[axis])
        })
    }

    fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    fn in_pixels(&self) -> usize {
        self.in_size[0] * self.in_size[1]
    }

    fn out_pixels(&self) -> usize {
        self.out_size[0] * self.out_size[1]
    }

    /// Whether the patches are the input itself.
    fn is_pointwise(&self) -> bool {
        (self.kernel, self.stride, self.padding) == ([1, 1], [1, 1], [0, 0])
            && self.in_size == self.out_size
    }

    /// Blocks of input channels whose im2col matrices have about `rows` rows.
    fn channel_blocks(&self, rows: usize) -> Vec<Range<usize>> {
        even_blocks(self.in_channels, rows.div_ceil(self.taps()), 1)
    }

    fn patch_rows(&self, channels: &Range<usize>) -> Range<usize> {
        channels.start * self.taps()..channels.end * self.taps()
    }

    /// One example of a tensor shaped like the output, as channels by pixels.
    fn out_matrix<'a>(&self, elements: &'a [f32], example: usize) -> Matrix<'a> {
        let size = [self.out_channels, self.out_pixels()];
        Matrix::new(&elements[example * size[0] * size[1]..], size, size[1])
    }

    fn weight_matrix<'a>(&self, weight: &'a [f32]) -> Matrix<'a> {
        Matrix::new(weight, [self.out_channels, self.patch_len()], self.patch_len())
    }

    /// The contiguous ranges of output `pixels` for which kernel element `tap` reads the input rather than padding,
    /// as `(range relative to pixels.start, first input pixel read)`. The later input pixels are one stride apart.
    fn stretches(&self, tap: usize, pixels: &Range<usize>) -> Vec<(Range<usize>, usize)> {
        let mut stretches = Vec::new();
        let Self { in_size: [height, width], out_size: [_, out_width], stride, padding, .. } =
            *self;
        let tap_row = tap / self.kernel[1] * self.dilation[0];
        let tap_column = tap % self.kernel[1] * self.dilation[1];
        let first_inside = padding[1].saturating_sub(tap_column).div_ceil(stride[1]);
        let end_inside = (width + padding[1]).saturating_sub(tap_column).div_ceil(stride[1]);
        for out_row in pixels.start / out_width..pixels.end.div_ceil(out_width) {
            let row = (out_row * stride[0] + tap_row).wrapping_sub(padding[0]);
            let line = out_row * out_width;
            let start = pixels.start.max(line + first_inside);
            let end = pixels.end.min(line + end_inside.min(out_width));
            if row < height && start < end {
                let column = (start - line) * stride[1] + tap_column - padding[1];
                stretches.push((start - pixels.start..end - pixels.start, row * width + column));
            }
        }
        stretches
    }

    /// Calls `work` with one example's im2col block `[channels * taps, pixels]`, where `pixels` are output pixels.
    fn with_patches(
        &self,
        input: &[f32],
        (example, channels, pixels): (usize, &Range<usize>, &Range<usize>),
        work: impl FnOnce(Matrix),
    ) {
        let planes = &input[(example * self.in_channels + channels.start) * self.in_pixels()..];
        let size = [channels.len() * self.taps(), pixels.len()];
        if self.is_pointwise() {
            return work(Matrix::new(&planes[pixels.start..], size, self.in_pixels()));
        }
        let mut patches = Scratch::new(size[0] * size[1]);
        for tap in 0..self.taps() {
            let stretches = self.stretches(tap, pixels);
            for channel in 0..channels.len() {
                let patch = &mut patches[(channel * self.taps() + tap) * size[1]..][..size[1]];
                let mut done = 0;
                for (places, first) in &stretches {
                    patch[done..places.start].iter_mut().for_each(|gap| *gap = 0.0);
                    let to = &mut patch[places.clone()];
                    let from = &planes[channel * self.in_pixels() + first..];
                    // Constant strides let the common cases vectorise.
                    match self.stride[1] {
                        1 => to.copy_from_slice(&from[..to.len()]),
                        2 => gather(to, from, 2),
                        4 => gather(to, from, 4),
                        stride => gather(to, from, stride),
                    }
                    done = places.end;
                }
                patch[done..].fill(0.0);
            }
        }
        work(Matrix::new(&patches, size, size[1]));
    }

    /// col2im: adds the patches of the output `pixels` to `planes`, which hold the input pixels `owned`.
    fn scatter(
        &self,
        isa: Isa,
        patches: Matrix,
        [pixels, owned]: [&Range<usize>; 2],
        planes: &mut MatrixMut,
    ) {
        let stride = self.stride[1];
        for tap in 0..self.taps() {
            for (places, first) in self.stretches(tap, pixels) {
                let [start, end] = [owned.start, owned.end]
                    .map(|edge| edge.saturating_sub(first).div_ceil(stride).min(places.len()));
                vectorized!(
                    isa,
                    |_| for channel in (0..planes.size()[0]).filter(|_| start < end) {
                        let terms =
                            &patches.row(channel * self.taps() + tap)[places.start..][start..end];
                        let sums = &mut planes.row(channel)[first + start * stride - owned.start..];
                        if stride == 1 {
                            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
                        } else {
                            sums.chunks_mut(stride)
                                .zip(terms)
                                .for_each(|(sum, term)| sum[0] += term);
                        }
                    }
                );
            }
        }
    }

    /// Splits the input's pixels into ranges, each paired with the range of output pixels that read it.
    fn input_runs(&self) -> Vec<[Range<usize>; 2]> {
        const PIXELS: usize = 8 * TASK_COLUMNS;
        // The minimum range, in output rows (columns for a one-row image). Outputs at a boundary are computed twice.
        const MIN_LINES: usize = 16;
        let axis = usize::from(self.in_size[0].max(self.out_size[0]) == 1);
        let units = if axis == 0 { [self.in_size[1], self.out_size[1]] } else { [1, 1] };
        let (stride, padding) = (self.stride[axis], self.padding[axis]);
        let reach = (self.kernel[axis] - 1) * self.dilation[axis];
        let runs =
            even_blocks(self.in_size[axis], (PIXELS / units[1]).max(MIN_LINES) * stride, stride);
        let with_readers = |lines: Range<usize>| {
            let [first, end] = [(lines.start + padding).saturating_sub(reach), lines.end + padding]
                .map(|edge| edge.div_ceil(stride).min(self.out_size[axis]) * units[1]);
            [lines.start * units[0]..lines.end * units[0], first..end]
        };
        runs.into_iter().map(with_readers).collect()
    }
}

#[inline(always)]
fn gather(to: &mut [f32], from: &[f32], stride: usize) {
    let Some((last, rest)) = to.split_last_mut() else { return };
    *last = from[rest.len() * stride];
    rest.iter_mut().zip(from.chunks_exact(stride)).for_each(|(to, from)| *to = from[0]);
}

/// Adds `bias[first + row]` to each row. Does nothing if `bias` is empty.
fn add_bias(isa: Isa, mut rows: MatrixMut, bias: &[f32], first: usize) {
    let terms = bias.iter().skip(first).take(rows.size()[0]);
    vectorized!(isa, |_| for (row, &term) in terms.enumerate() {
        rows.row(row).iter_mut().for_each(|sum| *sum += term);
    });
}

pub(crate) fn forward(
    isa: Isa,
    shape: &Geometry,
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let output =
        read_all([Some(input), Some(weight), bias], |data| match winograd::pays_off(shape) {
            _ if shape.is_line => conv1d::forward(isa, shape, [data[0], data[1], data[2]]),
            true => winograd::convolve(isa, shape, Direction::Forward, [data[0], data[1], data[2]]),
            false => convolve(isa, shape, data[0], shape.weight_matrix(data[1]), data[2]),
        })?;
    tensor(output, &shape.out_dims())
}

/// The output channels. Each block of them gathers and packs the patches again.
fn output_side(shape: &Geometry) -> Side {
    Side {
        len: shape.out_channels,
        longest: TASK_ROWS,
        unit: TILE_ROWS,
        overhead: 3 * PACKING_COST,
    }
}

fn convolve(isa: Isa, shape: &Geometry, input: &[f32], weight: Matrix, bias: &[f32]) -> Vec<f32> {
    let Geometry { batch, out_channels, .. } = *shape;
    let pitch = shape.out_pixels();
    let pixels = Side { len: pitch, longest: TASK_COLUMNS, unit: STRIP, overhead: PACKING_COST };
    let [row_blocks, pixel_blocks] = grid([output_side(shape), pixels], batch);
    let channel_blocks = shape.channel_blocks(PATCH_ROWS);

    let output = Output::new(batch * out_channels * pitch);
    for_each_task([batch, pixel_blocks.len(), row_blocks.len()], |[example, i, j]| {
        let (pixels, rows) = (&pixel_blocks[i], &row_blocks[j]);
        let offset = (example * out_channels + rows.start) * pitch + pixels.start;
        // SAFETY: each task has its own channels and pixels of one example.
        let mut result = unsafe { output.matrix(offset, [rows.len(), pixels.len()], pitch) };
        for (term, channels) in channel_blocks.iter().enumerate() {
            let weight = weight.block(rows.clone(), shape.patch_rows(channels));
            shape.with_patches(input, (example, channels, pixels), |patches| {
                multiply(isa, weight, patches, result.reborrow(), Store::for_term(term));
            });
        }
        add_bias(isa, result, bias, rows.start);
    });
    // SAFETY: the tasks cover the output.
    unsafe { output.into_vec() }
}

/// Maps `values`, shaped like the output, back to the input's shape. This is a convolution's input
/// gradient, and a transposed convolution's forward pass.
pub(crate) fn adjoint(
    isa: Isa,
    shape: &Geometry,
    values: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let Geometry { batch, in_channels, out_channels, in_size, .. } = *shape;
    let output = read_all([Some(values), Some(weight), bias], |data| {
        let (values, weight, bias) = (data[0], data[1], data[2]);
        let transposed = shape.weight_matrix(weight).transposed();
        if shape.is_line {
            conv1d::adjoint(isa, shape, [values, weight, bias])
        } else if winograd::pays_off(shape) {
            winograd::convolve(isa, shape, Direction::Adjoint, [values, weight, bias])
        } else if shape.is_pointwise() {
            let swapped =
                Geometry { in_channels: out_channels, out_channels: in_channels, ..*shape };
            convolve(isa, &swapped, values, transposed, bias)
        } else {
            spread(isa, shape, values, transposed, bias)
        }
    })?;
    tensor(output, (batch, in_channels, in_size[0], in_size[1]))
}

/// The adjoint for any shape. Patches overlap, so each task owns a range of pixels and computes all patches over it.
fn spread(
    isa: Isa,
    shape: &Geometry,
    values: &[f32],
    transposed: Matrix,
    bias: &[f32],
) -> Vec<f32> {
    let Geometry { batch, in_channels, out_channels, .. } = *shape;
    let (channel_blocks, runs) = (shape.channel_blocks(TASK_ROWS), shape.input_runs());

    let output = Output::new(batch * in_channels * shape.in_pixels());
    for_each_task([batch, runs.len(), channel_blocks.len()], |[example, run, block]| {
        let (channels, [owned, readers]) = (&channel_blocks[block], &runs[run]);
        let start = (example * in_channels + channels.start) * shape.in_pixels() + owned.start;
        // SAFETY: each task has its own channels and pixels of one example.
        let mut planes =
            unsafe { output.matrix(start, [channels.len(), owned.len()], shape.in_pixels()) };
        for (row, channel) in channels.clone().enumerate() {
            planes.row(row).fill(bias.get(channel).copied().unwrap_or(0.0));
        }
        let weight = transposed.block(shape.patch_rows(channels), 0..out_channels);
        for pixels in blocks(readers.len(), TASK_COLUMNS) {
            let pixels = readers.start + pixels.start..readers.start + pixels.end;
            let values = shape.out_matrix(values, example).block(0..out_channels, pixels.clone());
            let mut patches = Rows::new(weight.size()[0], pixels.len(), TASK_COLUMNS + 16);
            multiply(isa, weight, values, patches.matrix_mut(), Store::Overwrite);
            shape.scatter(isa, patches.matrix(), [&pixels, owned], &mut planes);
        }
    });
    // SAFETY: the tasks cover the output.
    unsafe { output.into_vec() }
}

pub(crate) fn weight_gradient(
    isa: Isa,
    shape: &Geometry,
    input: &Tensor,
    gradient: &Tensor,
) -> Result<Tensor> {
    let output = read([input, gradient], |[input, gradient]| match winograd::pays_off(shape) {
        _ if shape.is_line => conv1d::weight_gradient(isa, shape, input, gradient),
        true => winograd::weight_gradient(isa, shape, input, gradient),
        false => correlate(isa, shape, input, gradient),
    })?;
    tensor(output, &shape.weight_dims())
}

fn correlate(isa: Isa, shape: &Geometry, input: &[f32], gradient: &[f32]) -> Vec<f32> {
    let (out_channels, pitch) = (shape.out_channels, shape.patch_len());
    let pixel_blocks: Vec<_> = blocks(shape.out_pixels(), TASK_COLUMNS).collect();
    let (longest, overhead) =
        (TASK_COLUMNS.div_ceil(shape.taps()), PACKING_COST.div_ceil(shape.taps()));
    let large_blocks = out_channels.div_ceil(TASK_ROWS) * shape.in_channels.div_ceil(longest);
    let groups = summation_groups(shape.batch * pixel_blocks.len(), large_blocks);
    // With a multiple of 16 channels, a block's rows are a whole number of SIMD vectors.
    let channels = Side { len: shape.in_channels, longest, unit: 16, overhead };
    let [row_blocks, channel_blocks] = grid([output_side(shape), channels], groups.len());

    let parts = Output::new(groups.len() * out_channels * pitch);
    for_each_task([groups.len(), row_blocks.len(), channel_blocks.len()], |[group, i, j]| {
        let (rows, channels) = (&row_blocks[i], &channel_blocks[j]);
        let columns = shape.patch_rows(channels);
        let offset = (group * out_channels + rows.start) * pitch + columns.start;
        for (index, term) in groups[group].clone().enumerate() {
            let (example, pixels) =
                (term / pixel_blocks.len(), &pixel_blocks[term % pixel_blocks.len()]);
            // SAFETY: `parts` holds a partial gradient per group, and only this task writes this block of it.
            let result = unsafe { parts.matrix(offset, [rows.len(), columns.len()], pitch) };
            let gradient = shape.out_matrix(gradient, example).block(rows.clone(), pixels.clone());
            shape.with_patches(input, (example, channels, pixels), |patches| {
                multiply(isa, gradient, patches.transposed(), result, Store::for_term(index));
            });
        }
    });
    // SAFETY: the tasks wrote every element of `parts`.
    sum_parts(isa, unsafe { parts.into_vec() }, groups.len())
}
