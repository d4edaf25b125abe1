//! Convolution as matrix products over patches, which are gathered one cache-sized block at a
//! time. Large 3 by 3 convolutions go to [`winograd`] instead.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa, blocks,
    buffer::{Output, Scratch, read, tensor},
    elementwise::sum_parts,
    even_blocks, for_each_task,
    matmul::{TASK_COLUMNS, TASK_ROWS, multiply},
    matrix::{Matrix, MatrixMut},
    summation_groups,
    tile::{Store, TILE_ROWS},
    winograd::{self, Direction},
};

/// The rows of a block of patches.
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
    pub(crate) padding: [usize; 2],
}

impl Geometry {
    pub(crate) fn patch_len(&self) -> usize {
        self.in_channels * self.taps()
    }

    pub(crate) fn out_dims(&self) -> [usize; 4] {
        [self.batch, self.out_channels, self.out_size[0], self.out_size[1]]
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
    }

    /// Runs of input channels whose patches have about `rows` rows.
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

    /// Calls `visit` for each stretch of output `pixels` whose `tap` falls inside the input, with
    /// its place among `pixels` and the first input pixel; the others follow at the stride.
    fn for_each_stretch(
        &self,
        tap: usize,
        pixels: &Range<usize>,
        mut visit: impl FnMut(Range<usize>, usize),
    ) {
        let Self { in_size: [height, width], out_size: [_, out_width], stride, padding, .. } =
            *self;
        let (tap_row, tap_column) = (tap / self.kernel[1], tap % self.kernel[1]);
        let first_inside = padding[1].saturating_sub(tap_column).div_ceil(stride[1]);
        let end_inside = (width + padding[1]).saturating_sub(tap_column).div_ceil(stride[1]);
        for out_row in pixels.start / out_width..pixels.end.div_ceil(out_width) {
            let row = (out_row * stride[0] + tap_row).wrapping_sub(padding[0]);
            let line = out_row * out_width;
            let start = pixels.start.max(line + first_inside);
            let end = pixels.end.min(line + end_inside.min(out_width));
            if row < height && start < end {
                let column = (start - line) * stride[1] + tap_column - padding[1];
                visit(start - pixels.start..end - pixels.start, row * width + column);
            }
        }
    }

    /// Calls `work` with the patches of some channels at some output pixels of one example.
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
        if self.padding != [0, 0] {
            patches.fill(0.0);
        }
        for (row, patch) in patches.chunks_mut(size[1]).enumerate() {
            let plane = &planes[row / self.taps() * self.in_pixels()..];
            self.for_each_stretch(row % self.taps(), pixels, |places, first| {
                let (to, from) = (&mut patch[places], &plane[first..]);
                // Constant strides let the common cases vectorise.
                match self.stride[1] {
                    1 => gather(to, from, 1),
                    2 => gather(to, from, 2),
                    stride => gather(to, from, stride),
                }
            });
        }
        work(Matrix::new(&patches, size, size[1]));
    }

    /// Adds patches at some output pixels to the planes of their channels.
    fn scatter(&self, patches: &[f32], pixels: &Range<usize>, planes: &mut [f32]) {
        for (row, patch) in patches.chunks(pixels.len()).enumerate() {
            let plane = &mut planes[row / self.taps() * self.in_pixels()..];
            self.for_each_stretch(row % self.taps(), pixels, |places, first| {
                let sums = plane[first..].chunks_mut(self.stride[1]);
                sums.zip(&patch[places]).for_each(|(sum, term)| sum[0] += term);
            });
        }
    }
}

#[inline(always)]
fn gather(to: &mut [f32], from: &[f32], stride: usize) {
    let Some((last, rest)) = to.split_last_mut() else { return };
    *last = from[rest.len() * stride];
    rest.iter_mut().zip(from.chunks_exact(stride)).for_each(|(to, from)| *to = from[0]);
}

pub(crate) fn forward(
    isa: Isa,
    shape: &Geometry,
    input: &Tensor,
    weight: &Tensor,
) -> Result<Tensor> {
    let output = read([input, weight], |[input, weight]| match winograd::pays(shape) {
        true => winograd::convolve(isa, shape, Direction::Forward, input, weight),
        false => convolve(isa, shape, input, shape.weight_matrix(weight)),
    })?;
    tensor(output, &shape.out_dims())
}

fn convolve(isa: Isa, shape: &Geometry, input: &[f32], weight: Matrix) -> Vec<f32> {
    let Geometry { batch, out_channels, .. } = *shape;
    let pitch = shape.out_pixels();
    let pixel_blocks: Vec<_> = blocks(pitch, TASK_COLUMNS).collect();
    let row_blocks = even_blocks(out_channels, TASK_ROWS, TILE_ROWS);
    let channel_blocks = shape.channel_blocks(PATCH_ROWS);

    let output = Output::new(batch * out_channels * pitch);
    for_each_task([batch, pixel_blocks.len(), row_blocks.len()], |[example, i, j]| {
        let (pixels, rows) = (&pixel_blocks[i], &row_blocks[j]);
        let offset = (example * out_channels + rows.start) * pitch + pixels.start;
        for (term, channels) in channel_blocks.iter().enumerate() {
            // SAFETY: each task has its own channels and pixels of one example.
            let result = unsafe { output.matrix(offset, [rows.len(), pixels.len()], pitch) };
            let weight = weight.block(rows.clone(), shape.patch_rows(channels));
            shape.with_patches(input, (example, channels, pixels), |patches| {
                multiply(isa, weight, patches, result, Store::for_term(term));
            });
        }
    });
    // SAFETY: the tasks cover the output.
    unsafe { output.into_vec() }
}

/// Takes `values` shaped like the output back to the input's shape: the gradient of a
/// convolution's input, and the forward pass of a transposed one.
pub(crate) fn adjoint(
    isa: Isa,
    shape: &Geometry,
    values: &Tensor,
    weight: &Tensor,
) -> Result<Tensor> {
    let Geometry { batch, in_channels, out_channels, in_size, .. } = *shape;
    let output = read([values, weight], |[values, weight]| {
        let transposed = shape.weight_matrix(weight).transposed();
        if winograd::pays(shape) {
            winograd::convolve(isa, shape, Direction::Adjoint, values, weight)
        } else if shape.is_pointwise() {
            let swapped =
                Geometry { in_channels: out_channels, out_channels: in_channels, ..*shape };
            convolve(isa, &swapped, values, transposed)
        } else {
            spread(isa, shape, values, transposed)
        }
    })?;
    tensor(output, (batch, in_channels, in_size[0], in_size[1]))
}

/// Patches overlap, so each task takes whole planes.
fn spread(isa: Isa, shape: &Geometry, values: &[f32], transposed: Matrix) -> Vec<f32> {
    let Geometry { batch, in_channels, out_channels, .. } = *shape;
    let channel_blocks = shape.channel_blocks(TASK_ROWS / 2);

    let output = Output::new(batch * in_channels * shape.in_pixels());
    for_each_task([1, batch, channel_blocks.len()], |[_, example, block]| {
        let channels = &channel_blocks[block];
        let start = (example * in_channels + channels.start) * shape.in_pixels();
        // SAFETY: each task has its own channels of one example.
        let planes = unsafe { output.slice(start..start + channels.len() * shape.in_pixels()) };
        planes.fill(0.0);
        let weight = transposed.block(shape.patch_rows(channels), 0..out_channels);
        for pixels in blocks(shape.out_pixels(), TASK_COLUMNS) {
            let size = [weight.size()[0], pixels.len()];
            let mut patches = Scratch::new(size[0] * size[1]);
            let values = shape.out_matrix(values, example).block(0..out_channels, pixels.clone());
            let result = MatrixMut::new(&mut patches, size, size[1]);
            multiply(isa, weight, values, result, Store::Overwrite);
            shape.scatter(&patches, &pixels, planes);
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
    let output = read([input, gradient], |[input, gradient]| match winograd::pays(shape) {
        true => winograd::weight_gradient(isa, shape, input, gradient),
        false => correlate(isa, shape, input, gradient),
    })?;
    tensor(output, (shape.out_channels, shape.in_channels, shape.kernel[0], shape.kernel[1]))
}

fn correlate(isa: Isa, shape: &Geometry, input: &[f32], gradient: &[f32]) -> Vec<f32> {
    let (out_channels, pitch) = (shape.out_channels, shape.patch_len());
    let pixel_blocks: Vec<_> = blocks(shape.out_pixels(), TASK_COLUMNS).collect();
    let row_blocks = even_blocks(out_channels, TASK_ROWS, TILE_ROWS);
    // Multiples of 16 channels make rows of whole vectors.
    let channel_blocks = even_blocks(shape.in_channels, TASK_COLUMNS.div_ceil(shape.taps()), 16);
    let terms = shape.batch * pixel_blocks.len();
    let groups = summation_groups(terms, row_blocks.len() * channel_blocks.len());

    let parts = Output::new(groups.len() * out_channels * pitch);
    for_each_task([groups.len(), row_blocks.len(), channel_blocks.len()], |[group, i, j]| {
        let (rows, channels) = (&row_blocks[i], &channel_blocks[j]);
        let columns = shape.patch_rows(channels);
        let offset = (group * out_channels + rows.start) * pitch + columns.start;
        for (index, term) in groups[group].clone().enumerate() {
            let (example, pixels) =
                (term / pixel_blocks.len(), &pixel_blocks[term % pixel_blocks.len()]);
            // SAFETY: each task has its own block of its group's part.
            let result = unsafe { parts.matrix(offset, [rows.len(), columns.len()], pitch) };
            let gradient = shape.out_matrix(gradient, example).block(rows.clone(), pixels.clone());
            shape.with_patches(input, (example, channels, pixels), |patches| {
                multiply(isa, gradient, patches.transposed(), result, Store::for_term(index));
            });
        }
    });
    // SAFETY: the tasks cover every part.
    sum_parts(isa, unsafe { parts.into_vec() }, groups.len())
}
