//! 3 by 3 convolution by Winograd's F(4 by 4, 3 by 3), with a quarter of the multiplications
//! (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").
//!
//! Each 4 by 4 tile of the output comes from a 6 by 6 tile of the input. Tiles and kernels are
//! transformed to 36 points, where the convolution is one matrix product over channels for each
//! point. The transforms run with channels last, so they vectorise for planes of any size.

mod kernel;
mod tiles;
mod transforms;

use self::tiles::{Images, REGION_TILES, Region};
use super::{
    Isa,
    buffer::{Output, Scratch},
    conv::Geometry,
    elementwise::sum_parts,
    for_each_task,
    grid::{Side, grid},
    isa::MAX_LANES,
    matrix::{Matrix, MatrixMut},
    summation_groups,
    tile::{Store, multiply_tiles},
};
use crate::tasks;

const POINTS: usize = 36;
/// The transformed kernels are stored in *strips* of this many output channels: the width of a matmul register tile.
const STRIP: usize = 64;
/// One task computes the weight gradient for up to this many input channels and this many output channels.
const GRADIENT_BLOCK: usize = 128;
/// Transforming a channel takes about as long as its products with this many channels.
const TRANSFORM_COST: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Forward,
    /// From the output's shape to the input's: kernels are rotated by 180 degrees, and channel roles swapped.
    Adjoint,
}

/// Whether Winograd applies to this shape and saves more than its transforms cost. The batch size
/// is ignored, so that an example's result does not depend on it.
pub(super) fn pays_off(shape: &Geometry) -> bool {
    let [height, width] = shape.in_size;
    (shape.kernel, shape.stride, shape.padding) == ([3, 3], [1, 1], [1, 1])
        && (shape.dilation, shape.out_size) == ([1, 1], shape.in_size)
        && shape.in_channels.min(shape.out_channels) >= 8
        && height.min(width) >= 4
        && height * width >= 256
}

/// The layout of a buffer `[POINTS, rows, channels]`, with each row padded to whole SIMD vectors.
#[derive(Clone, Copy)]
struct Layout {
    rows: usize,
    channels: usize,
}

impl Layout {
    fn pitch(self) -> usize {
        self.channels.next_multiple_of(MAX_LANES)
    }

    /// The stride between points: an odd number of cache lines, so that a tile's points use different cache sets.
    fn point_len(self) -> usize {
        ((self.rows * self.pitch() / MAX_LANES) | 1) * MAX_LANES
    }

    fn len(self) -> usize {
        POINTS * self.point_len()
    }

    fn exact(self, data: &[f32], point: usize) -> Matrix<'_> {
        self.padded(data, point).block(0..self.rows, 0..self.channels)
    }

    fn padded(self, data: &[f32], point: usize) -> Matrix<'_> {
        Matrix::new(&data[point * self.point_len()..], [self.rows, self.pitch()], self.pitch())
    }

    fn padded_mut(self, data: &mut [f32], point: usize) -> MatrixMut<'_> {
        let start = point * self.point_len();
        MatrixMut::new(&mut data[start..], [self.rows, self.pitch()], self.pitch())
    }
}

pub(super) fn convolve(
    isa: Isa,
    shape: &Geometry,
    direction: Direction,
    [input, weight, bias]: [&[f32]; 3],
) -> Vec<f32> {
    let (in_channels, out_channels) = match direction {
        Direction::Forward => (shape.in_channels, shape.out_channels),
        Direction::Adjoint => (shape.out_channels, shape.in_channels),
    };
    let inputs = Images { isa, size: shape.in_size, channels: in_channels };
    let outputs = Images { channels: out_channels, ..inputs };
    // Too few regions for the cores are halved, and then share out narrower strips. No tile's result changes.
    let (wanted, mut strip_width) = (3 * crate::split_cores(), STRIP);
    let mut regions = Region::covering(shape.batch, shape.in_size, REGION_TILES);
    if regions.len() < wanted / 2 {
        (regions, strip_width) =
            (Region::covering(shape.batch, shape.in_size, REGION_TILES / 2), STRIP / 2);
    }
    let strips =
        kernel::transform(isa, direction, weight, [in_channels, out_channels], strip_width);
    let shares =
        Vec::from_iter(strips.chunks(strips.len().div_ceil((wanted / 2).div_ceil(regions.len()))));

    let output = Output::new(shape.out_dims()[0] * out_channels * inputs.plane_len());
    for_each_task([1, shares.len(), regions.len()], |[_, share, region]| {
        let region = &regions[region];
        let tiles_layout = region.layout(in_channels);
        let mut tiles = Scratch::new(tiles_layout.len());
        inputs.transform_inputs(input, region, 0..in_channels, &mut tiles);
        for strip in shares[share] {
            let sums_layout = region.layout(strip.channels.len());
            let mut sums = Scratch::new(sums_layout.len());
            for point in 0..POINTS {
                let (tiles, sums) =
                    (tiles_layout.exact(&tiles, point), sums_layout.padded_mut(&mut sums, point));
                multiply_tiles(isa, tiles, strip.matrix(point), sums, Store::Overwrite);
            }
            // SAFETY: each task has its own channels of its region.
            unsafe {
                outputs.restore_outputs(&sums, region, strip.channels.clone(), bias, &output)
            };
        }
    });
    // Scratch buffers are recycled per thread, so drop the strips on rayon's threads, which allocated them.
    tasks::map(strips, drop);
    // SAFETY: the regions cover every pixel of every example, and the strips cover every channel.
    unsafe { output.into_vec() }
}

pub(super) fn weight_gradient(
    isa: Isa,
    shape: &Geometry,
    input: &[f32],
    gradient: &[f32],
) -> Vec<f32> {
    let Geometry { in_channels, out_channels, .. } = *shape;
    let inputs = Images { isa, size: shape.in_size, channels: in_channels };
    let outputs = Images { channels: out_channels, ..inputs };
    let regions = Region::covering(shape.batch, shape.in_size, REGION_TILES);
    let large_blocks = in_channels.div_ceil(GRADIENT_BLOCK) * out_channels.div_ceil(GRADIENT_BLOCK);
    let groups = summation_groups(regions.len(), large_blocks);
    let side = |len, unit| Side { len, longest: GRADIENT_BLOCK, unit, overhead: TRANSFORM_COST };
    let [in_blocks, out_blocks] =
        grid([side(in_channels, MAX_LANES), side(out_channels, STRIP)], groups.len());

    let pitch = shape.patch_len();
    let parts = Output::new(groups.len() * out_channels * pitch);
    for_each_task([groups.len(), in_blocks.len(), out_blocks.len()], |[group, i, j]| {
        let (ins, outs) = (&in_blocks[i], &out_blocks[j]);
        let sums_layout = Layout { rows: ins.len(), channels: outs.len() };
        let mut sums = Scratch::new(sums_layout.len());
        for (term, region) in regions[groups[group].clone()].iter().enumerate() {
            let (in_layout, out_layout) = (region.layout(ins.len()), region.layout(outs.len()));
            let mut in_tiles = Scratch::new(in_layout.len());
            let mut out_tiles = Scratch::new(out_layout.len());
            inputs.transform_inputs(input, region, ins.clone(), &mut in_tiles);
            outputs.transform_gradients(gradient, region, outs.clone(), &mut out_tiles);
            for point in 0..POINTS {
                let left = in_layout.exact(&in_tiles, point).transposed();
                let right = out_layout.padded(&out_tiles, point);
                let sums = sums_layout.padded_mut(&mut sums, point);
                multiply_tiles(isa, left, right, sums, Store::for_term(term));
            }
        }
        let offset = (group * out_channels + outs.start) * pitch + ins.start * kernel::TAPS;
        // SAFETY: `parts` holds a partial gradient per group of regions, and only this task writes this block of it.
        let result = unsafe { parts.matrix(offset, [outs.len(), ins.len() * kernel::TAPS], pitch) };
        kernel::restore_gradients(isa, &sums, sums_layout, result);
    });
    // SAFETY: the tasks wrote every element of `parts`.
    sum_parts(isa, unsafe { parts.into_vec() }, groups.len())
}
