//! Transforms convolution weights to the Winograd domain, and their gradients back from it.

use std::ops::Range;

use super::{
    Direction, Layout,
    transforms::{self, Cells, map_tile},
};
use crate::cpu::{
    Isa, blocks,
    buffer::Scratch,
    isa::{MAX_LANES, vectorized},
    matrix::{Matrix, MatrixMut, copy},
};
use crate::tasks;

pub(super) const TAPS: usize = 9;

/// The transformed kernels from every input channel to a range of output channels.
pub(super) struct Strip {
    pub(super) channels: Range<usize>,
    layout: Layout,
    points: Scratch,
}

impl Strip {
    /// The `[input channels, output channels]` matrix at one of the 36 points of the 6 by 6 Winograd domain.
    pub(super) fn matrix(&self, point: usize) -> Matrix<'_> {
        self.layout.padded(&self.points, point)
    }
}

/// The nine taps of one input channel's kernels in a buffer `[inputs, TAPS, pitch]`.
fn taps(input: usize, lane: usize, pitch: usize) -> Cells {
    Cells { start: input * TAPS * pitch + lane, steps: [3 * pitch, pitch] }
}

/// Transforms `weight`. For `Direction::Adjoint`, `inputs` counts the weight's output channels, and vice versa.
pub(super) fn transform(
    isa: Isa,
    direction: Direction,
    weight: &[f32],
    [inputs, outputs]: [usize; 2],
    strip_width: usize,
) -> Vec<Strip> {
    let transform_strip = |channels: Range<usize>| {
        let layout = Layout { rows: inputs, channels: channels.len() };
        let (pitch, width) = (layout.pitch(), channels.len());
        let mut points = Scratch::new(layout.len());
        let mut staged = Scratch::new(inputs * TAPS * pitch);
        if width < pitch {
            staged.fill(0.0);
        }
        if direction == Direction::Forward {
            let kernels = &weight[channels.start * inputs * TAPS..];
            let from = Matrix::new(kernels, [width, inputs * TAPS], inputs * TAPS);
            copy(
                isa,
                from.transposed(),
                MatrixMut::new(&mut staged, [inputs * TAPS, width], pitch),
            );
        } else {
            for (input, staged) in staged.chunks_mut(TAPS * pitch).enumerate() {
                let kernels = &weight[(input * outputs + channels.start) * TAPS..];
                let from = Matrix::new(kernels, [width, TAPS], TAPS);
                copy(isa, from.transposed(), MatrixMut::new(staged, [TAPS, width], pitch));
                for tap in 0..TAPS / 2 {
                    let (early, late) = staged.split_at_mut((TAPS - 1 - tap) * pitch);
                    early[tap * pitch..][..pitch].swap_with_slice(&mut late[..pitch]);
                }
            }
        }
        let (staged, target) = (&*staged, &mut *points);
        vectorized!(isa, |simd| {
            for input in 0..inputs {
                for lane in (0..pitch).step_by(MAX_LANES) {
                    let to = Cells::points(input * pitch + lane, layout.point_len());
                    map_tile(
                        simd,
                        transforms::Kernel,
                        (staged, taps(input, lane, pitch)),
                        (target, to),
                    );
                }
            }
        });
        Strip { channels, layout, points }
    };
    tasks::map(blocks(outputs, strip_width), transform_strip)
}

/// Turns sums in the transformed domain into `result`, a block `[outputs, inputs * TAPS]` of the
/// weight's gradient.
pub(super) fn restore_gradients(isa: Isa, points: &[f32], layout: Layout, result: MatrixMut) {
    let (pitch, size) = (layout.pitch(), [layout.rows * TAPS, layout.channels]);
    let mut staged = Scratch::new(size[0] * pitch);
    let target = &mut *staged;
    vectorized!(isa, |simd| {
        for input in 0..layout.rows {
            for lane in (0..pitch).step_by(MAX_LANES) {
                let from = Cells::points(input * pitch + lane, layout.point_len());
                let to = taps(input, lane, pitch);
                map_tile(simd, transforms::KernelGradient, (points, from), (target, to));
            }
        }
    });
    copy(isa, Matrix::new(&staged, size, pitch).transposed(), result);
}
