//! Transforms regions of images to and from the Winograd domain, one slab of `MAX_LANES` channels at a time.

use std::ops::Range;

use super::{
    Layout,
    transforms::{self, Cells, Map, map_tile},
};
use crate::cpu::{
    Isa, blocks,
    buffer::{Output, Scratch},
    even_blocks,
    isa::{MAX_LANES, vectorized},
    matrix::{Matrix, MatrixMut, copy},
};

/// The side of an output tile.
const SIDE: usize = 4;
/// The number of tiles in a region, chosen so that they and their transforms about fill a core's L2 cache.
pub(super) const REGION_TILES: usize = 64;
const REGION_COLUMNS: usize = 32;

/// A rectangle of tiles in one example.
pub(super) struct Region {
    example: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Region {
    /// Regions of up to `tiles` tiles, which is at least [`REGION_COLUMNS`].
    pub(super) fn covering(batch: usize, [height, width]: [usize; 2], tiles: usize) -> Vec<Self> {
        let column_blocks = even_blocks(width.div_ceil(SIDE), REGION_COLUMNS, 2);
        let row_blocks = even_blocks(height.div_ceil(SIDE), tiles / column_blocks[0].len(), 1);
        let mut regions = Vec::new();
        for example in 0..batch {
            for rows in &row_blocks {
                let region = |columns| Self { example, rows: rows.clone(), columns };
                regions.extend(column_blocks.iter().cloned().map(region));
            }
        }
        regions
    }

    pub(super) fn layout(&self, channels: usize) -> Layout {
        Layout { rows: self.rows.len() * self.columns.len(), channels }
    }
}

/// A region's pixels with a margin around them, for one slab: `[rows, columns, MAX_LANES]`.
struct Slab<'a> {
    region: &'a Region,
    margin: usize,
    size: [usize; 2],
    cells: Scratch,
}

impl<'a> Slab<'a> {
    fn new(region: &'a Region, margin: usize) -> Self {
        let size = [&region.rows, &region.columns].map(|tiles| tiles.len() * SIDE + 2 * margin);
        Self { region, margin, size, cells: Scratch::new(size[0] * size[1] * MAX_LANES) }
    }

    /// `[offset in the channel, offset in the slab, pixel count]` for each slab row inside an image of this size.
    fn lines(&self, [height, width]: [usize; 2]) -> impl Iterator<Item = [usize; 3]> + use<> {
        let Self { region, margin, size, .. } = *self;
        let [top, left] = [region.rows.start * SIDE, region.columns.start * SIDE];
        let rows = top.saturating_sub(margin)..height.min(top + size[0] - margin);
        let columns = left.saturating_sub(margin)..width.min(left + size[1] - margin);
        rows.map(move |row| {
            let cell = (row + margin - top) * size[1] + columns.start + margin - left;
            [row * width + columns.start, cell * MAX_LANES, columns.len()]
        })
    }

    /// For each tile, `[its location in this slab, its location in a Winograd-domain buffer]`. That buffer has
    /// `layout`, and the slab's first channel is its channel number `channel`.
    fn tiles(&self, layout: Layout, channel: usize) -> impl Iterator<Item = [Cells; 2]> + use<> {
        let (columns, steps) = (self.region.columns.len(), [self.size[1] * MAX_LANES, MAX_LANES]);
        let (pitch, point_len) = (layout.pitch(), layout.point_len());
        (0..layout.rows).map(move |tile| {
            let start = SIDE * (tile / columns * steps[0] + tile % columns * steps[1]);
            [Cells { start, steps }, Cells::points(tile * pitch + channel, point_len)]
        })
    }
}

/// The shape of a tensor `[batch, channels, height, width]`.
#[derive(Clone, Copy)]
pub(super) struct Images {
    pub(super) isa: Isa,
    pub(super) size: [usize; 2],
    pub(super) channels: usize,
}

impl Images {
    pub(super) fn plane_len(&self) -> usize {
        self.size[0] * self.size[1]
    }

    fn plane_start(&self, region: &Region, channel: usize) -> usize {
        (region.example * self.channels + channel) * self.plane_len()
    }

    /// Fills `points` with the transformed 6 by 6 input tiles of a region.
    pub(super) fn transform_inputs(
        &self,
        images: &[f32],
        region: &Region,
        channels: Range<usize>,
        points: &mut [f32],
    ) {
        self.transform(transforms::Input, images, region, channels, points);
    }

    /// Fills `points` with the transformed 4 by 4 tiles of the output's gradient.
    pub(super) fn transform_gradients(
        &self,
        images: &[f32],
        region: &Region,
        channels: Range<usize>,
        points: &mut [f32],
    ) {
        self.transform(transforms::OutputGradient, images, region, channels, points);
    }

    fn transform<const FROM: usize>(
        &self,
        map: impl Map<FROM, 6> + Copy,
        images: &[f32],
        region: &Region,
        channels: Range<usize>,
        points: &mut [f32],
    ) {
        let layout = region.layout(channels.len());
        let mut slab = Slab::new(region, (FROM - SIDE) / 2);
        for lanes in blocks(channels.len(), MAX_LANES) {
            // Zero the padding once, since nothing overwrites it. Zero again if the last slab has fewer channels.
            if lanes.start == 0 || lanes.len() < MAX_LANES {
                slab.cells.fill(0.0);
            }
            let planes = &images[self.plane_start(region, channels.start + lanes.start)..];
            for [in_plane, in_slab, pixels] in slab.lines(self.size) {
                let from =
                    Matrix::new(&planes[in_plane..], [lanes.len(), pixels], self.plane_len());
                let to =
                    MatrixMut::new(&mut slab.cells[in_slab..], [pixels, lanes.len()], MAX_LANES);
                copy(self.isa, from.transposed(), to);
            }
            let (tiles, cells) = (slab.tiles(layout, lanes.start), &*slab.cells);
            vectorized!(self.isa, |simd| {
                for [from, to] in tiles {
                    map_tile(simd, map, (cells, from), (points, to));
                }
            });
        }
    }

    /// Transforms `points` back to pixels, adds any `bias`, and writes them to this region and `channels` of `output`.
    ///
    /// # Safety
    /// Nothing else uses those pixels meanwhile.
    pub(super) unsafe fn restore_outputs(
        &self,
        points: &[f32],
        region: &Region,
        channels: Range<usize>,
        bias: &[f32],
        output: &Output,
    ) {
        let layout = region.layout(channels.len());
        let mut slab = Slab::new(region, 0);
        for lanes in blocks(channels.len(), MAX_LANES) {
            let (tiles, cells) = (slab.tiles(layout, lanes.start), &mut *slab.cells);
            vectorized!(self.isa, |simd| {
                for [to, from] in tiles {
                    map_tile(simd, transforms::Output, (points, from), (cells, to));
                }
                if let Some(biases) =
                    bias.get(channels.start + lanes.start..channels.start + lanes.end)
                {
                    let mut terms = [0.0; MAX_LANES];
                    terms[..biases.len()].copy_from_slice(biases);
                    for cell in cells.as_chunks_mut::<MAX_LANES>().0 {
                        cell.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
                    }
                }
            });
            let planes = self.plane_start(region, channels.start + lanes.start);
            for [in_plane, in_slab, pixels] in slab.lines(self.size) {
                let from = Matrix::new(&slab.cells[in_slab..], [pixels, lanes.len()], MAX_LANES);
                let size = [lanes.len(), pixels];
                // SAFETY: the caller's promise.
                let to = unsafe { output.matrix(planes + in_plane, size, self.plane_len()) };
                copy(self.isa, from.transposed(), to);
            }
        }
    }
}
