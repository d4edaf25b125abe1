//! Telling loud chunks from quiet ones, and remembering where files are quiet.
//!
//! A chunk's level is the sum of its absolute samples. The map only ever proves a chunk quiet that
//! measuring would have found quiet, so what it holds saves reads and changes no draw.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use ndarray::{ArrayView1, ArrayView2, s};

use super::StemOptions;
use crate::lock;

const BLOCKS_PER_CHUNK: usize = 32;
const BLOCK_FRAMES: Range<usize> = 64..1 << 16;
/// Far more than the sums of a block and of its parts can differ by rounding.
const MARGIN: f64 = 1.001;

/// Where a chunk of one stem is.
#[derive(Debug, Clone, Copy)]
pub(super) struct Place {
    pub(super) track: usize,
    pub(super) stem: usize,
    pub(super) offset: u64,
    pub(super) track_frames: u64,
}

#[derive(Debug)]
pub(super) struct LoudnessMap {
    loud_sum: f64,
    chunk_frames: u64,
    block_frames: u64,
    /// By track and stem, the level of each block; infinite until it is known. Only files that have
    /// given a quiet chunk are here.
    levels: Mutex<HashMap<(usize, usize), Vec<f32>>>,
}

impl LoudnessMap {
    pub(super) fn new(options: &StemOptions) -> Self {
        let block_frames =
            (options.chunk_frames / BLOCKS_PER_CHUNK).clamp(BLOCK_FRAMES.start, BLOCK_FRAMES.end);
        Self {
            loud_sum: options.loud_sum(),
            chunk_frames: options.chunk_frames as u64,
            block_frames: block_frames as u64,
            levels: Mutex::default(),
        }
    }

    pub(super) fn is_quiet(&self, level: f64) -> bool {
        level < self.loud_sum
    }

    /// A level that the chunk at `place` does not exceed; infinite if any of it is unknown.
    pub(super) fn ceiling(&self, place: Place) -> f64 {
        let levels = lock(&self.levels);
        let Some(levels) = levels.get(&(place.track, place.stem)) else { return f64::INFINITY };
        MARGIN * levels[self.blocks(place)].iter().copied().map(f64::from).sum::<f64>()
    }

    /// The level of `audio`, the chunk at `place`, if it is quiet.
    ///
    /// A loud chunk is usually known from its first block, and the rest is not looked at.
    pub(super) fn quiet_level(&self, place: Place, audio: ArrayView2<f32>) -> Option<f64> {
        let (mut sum, mut whole_blocks) = (0.0, Vec::new());
        for block in self.blocks(place) {
            if !self.is_quiet(sum) {
                return None;
            }
            let start = block as u64 * self.block_frames;
            let end = place.track_frames.min(start + self.block_frames);
            let [from, to] =
                [start, end].map(|frame| frame.saturating_sub(place.offset).min(self.chunk_frames));
            let level = level(audio.slice(s![.., from as usize..to as usize]));
            sum += level;
            if to - from == end - start {
                whole_blocks.push((block, level as f32));
            }
        }
        if !self.is_quiet(sum) {
            return None;
        }
        let mut levels = lock(&self.levels);
        let unknown =
            || vec![f32::INFINITY; place.track_frames.div_ceil(self.block_frames) as usize];
        let levels = levels.entry((place.track, place.stem)).or_insert_with(unknown);
        whole_blocks.into_iter().for_each(|(block, level)| levels[block] = level);
        Some(sum)
    }

    /// The blocks that the chunk at `place` touches.
    fn blocks(&self, place: Place) -> Range<usize> {
        let end = place.track_frames.min(place.offset.saturating_add(self.chunk_frames));
        (place.offset / self.block_frames) as usize..end.div_ceil(self.block_frames) as usize
    }
}

/// The sum of absolute samples, added in an order that is the same on every machine.
pub(super) fn level(audio: ArrayView2<f32>) -> f64 {
    const LANES: usize = 16;
    /// Short enough for sums in `f32` to lose next to nothing.
    const RUN: usize = 256 * LANES;
    let of_run = |run: &[f32]| {
        let (mut sums, (rows, rest)) = ([0.0_f32; LANES], run.as_chunks::<LANES>());
        for row in rows {
            sums.iter_mut().zip(row).for_each(|(sum, sample)| *sum += sample.abs());
        }
        sums.iter().chain(rest).map(|part| f64::from(part.abs())).sum::<f64>()
    };
    let of_samples = |samples: &[f32]| samples.chunks(RUN).map(of_run).sum::<f64>();
    let of_channel = |channel: ArrayView1<f32>| {
        channel.as_slice().map_or_else(|| of_samples(&channel.to_vec()), of_samples)
    };
    audio.rows().into_iter().map(of_channel).sum()
}
