//! Separating a song as a stream of blocks, with optional normalisation, circular shifts and test-time augmentation.

use std::{collections::VecDeque, ops::Range};

use candle_core::Tensor;
use consort_job::{Error, InferencePrecision, Result};
use ndarray::{Array2, Array3, Array4, ArrayView2, ArrayView3, Axis, s};

use super::{
    Model,
    chunks::{Blender, Chunking},
};

/// The minimum length of an output block, in samples. In this file, `frames` are samples per channel.
const BLOCK_FRAMES: usize = 1 << 16;
/// The block size for measuring a song's mean and standard deviation.
const LEVEL_FRAMES: usize = 1 << 18;

/// Reads a span of a song, as `[channels, samples]` in the model's format.
pub(super) type Read<'a> = dyn FnMut(Range<usize>) -> Result<Array2<f32>> + 'a;

/// The streaming separation of one song.
pub(super) struct SongStream<'a> {
    model: &'a Model,
    chunking: Chunking,
    /// The chunks in one forward pass. A CPU may run several passes at once.
    pass_size: usize,
    precision: InferencePrecision,
    frames: usize,
    level: Option<Level>,
}

impl<'a> SongStream<'a> {
    /// Prepares the separation. With `inference.normalize`, this reads the whole song once.
    pub(super) fn new(model: &'a Model, frames: usize, read: &mut Read) -> Result<Self> {
        let pass_size = model.inference_batch_size()?;
        let mut chunking = chunking(model, pass_size);
        if pass_size == 1 {
            chunking.batch_size = model.chunks_at_once(chunking.samples);
        }
        let level =
            model.config().inference.normalize.then(|| Level::of(frames, read)).transpose()?;
        Ok(Self { model, chunking, pass_size, precision: model.precision(), frames, level })
    }

    /// The length of the blocks that [`SongStream::run`] outputs.
    pub(super) fn block_frames(&self) -> usize {
        BLOCK_FRAMES.max(self.chunking.step() * self.chunking.batch_size)
    }

    /// How far a read may lie from the furthest position read so far, in samples. Wrapping around the song is exempt.
    pub(super) fn reach(&self) -> usize {
        2 * (self.block_frames() + self.chunking.samples)
    }

    /// Passes the stems to `sink` in order, as blocks of `[stems, channels, samples]`.
    pub(super) fn run(
        &self,
        read: &mut Read,
        sink: &mut dyn FnMut(Array3<f32>) -> Result<()>,
    ) -> Result<()> {
        let (config, frames) = (self.model.config(), self.frames);
        let (stems, channels) = (config.targets().len(), config.audio.channels);
        // Each circular shift has its own overlap-add state, which works on the song rotated right by that shift.
        let shifts = config.inference.bigshifts;
        let start = |index| {
            (index * (frames / shifts), Blender::new(self.chunking, (stems, channels, frames)))
        };
        let mut blenders = Vec::from_iter((0..shifts).map(start));
        for span in blocks(frames, self.block_frames()) {
            let mut sum = Array3::zeros((stems, channels, span.len()));
            for (shift, blender) in &mut blenders {
                let mut read_shifted = |span: Range<usize>| {
                    let mut audio = Array2::zeros((channels, span.len()));
                    for (place, part) in rotated(span, frames - *shift, frames) {
                        audio.slice_mut(s![.., place]).assign(&read(part)?);
                    }
                    if let Some(Level { mean, std }) = self.level {
                        audio.mapv_inplace(|sample| (sample - mean) / std);
                    }
                    Ok(audio)
                };
                for (place, part) in rotated(span.clone(), *shift, frames) {
                    let part = blender.stems(part, &mut read_shifted, &|it| self.estimate(it))?;
                    sum.slice_mut(s![.., .., place]).scaled_add(1.0, &part);
                }
            }
            sum /= shifts as f32;
            if let Some(Level { mean, std }) = self.level {
                sum.mapv_inplace(|sample| sample * std + mean);
            }
            sink(sum)?;
        }
        Ok(())
    }

    /// Separates a song while it arrives, and gives the same stems as [`run`](Self::run) without normalising or shifts.
    /// `next` returns more of the song, or `None` at its end.
    pub(super) fn run_live(
        model: &Model,
        next: &mut dyn FnMut() -> Result<Option<Array2<f32>>>,
        sink: &mut dyn FnMut(Array3<f32>) -> Result<()>,
    ) -> Result<()> {
        let (chunking, precision) = (chunking(model, 1), model.precision());
        let stream =
            SongStream { model, chunking, pass_size: 1, precision, frames: 0, level: None };
        let (stems, channels) = (model.config().targets().len(), model.config().audio.channels);
        let (samples, step) = (stream.chunking.samples, stream.chunking.step());
        let (mut song, mut has_ended) = (Recent::new(channels), false);
        let (mut blender, mut done) = (None, 0);
        loop {
            while !has_ended && song.end() <= (done + step + samples).max(2 * samples) {
                match next()? {
                    Some(block) => song.append(block.view()),
                    None => has_ended = true,
                }
            }
            let span = done..song.end().min(done + step);
            if span.is_empty() {
                return Ok(());
            }
            let blender = blender.get_or_insert_with(|| {
                Blender::new(stream.chunking, (stems, channels, song.end()))
            });
            blender.lengthen(song.end());
            done = span.end;
            sink(blender.stems(span, &mut |span| Ok(song.read(span)), &|it| stream.estimate(it))?)?;
            song.forget_before(done.saturating_sub(2 * samples));
        }
    }

    /// Separates a batch of chunks, and returns each one's stems.
    fn estimate(&self, batch: Array3<f32>) -> Result<Vec<Array3<f32>>> {
        let passes = Vec::from_iter(batch.axis_chunks_iter(Axis(0), self.pass_size));
        let stems = consort_ops::side_by_side(passes, |chunks| {
            Ok(Vec::from_iter(self.averaged(chunks)?.outer_iter().map(|stems| stems.to_owned())))
        });
        Ok(stems.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Overlap-add is linear, so test-time augmentation can be averaged here, per chunk.
    fn averaged(&self, batch: ArrayView3<f32>) -> Result<Array4<f32>> {
        let mut stems = self.forward(batch)?;
        if self.model.config().inference.tta {
            stems += &self.forward(batch.slice(s![.., ..; -1, ..]))?.slice(s![.., .., ..; -1, ..]);
            stems -= &self.forward((-&batch).view())?;
            stems /= 3.0;
        }
        Ok(stems)
    }

    fn forward(&self, batch: ArrayView3<f32>) -> Result<Array4<f32>> {
        let samples = Vec::from_iter(batch.as_standard_layout().iter().copied());
        let stems = Tensor::from_vec(samples, batch.dim(), self.model.device())?;
        let stems = self.precision.scope(|| self.model.network().separate(&stems))?;
        let (examples, channels, samples) = batch.dim();
        let expected = [examples, self.model.config().targets().len(), channels, samples];
        if stems.dims() != expected {
            let found = stems.dims();
            return Err(Error::Failed(format!(
                "the model's output has shape {found:?}, but {expected:?} was expected"
            )));
        }
        Array4::from_shape_vec(expected, stems.flatten_all()?.to_vec1()?)
            .map_err(|error| Error::Failed(error.to_string()))
    }
}

fn chunking(model: &Model, batch_size: usize) -> Chunking {
    let (config, inference) = (model.config(), &model.config().inference);
    Chunking {
        samples: inference.chunk_size.unwrap_or(config.audio.chunk_size),
        overlap: inference.num_overlap,
        batch_size,
        blend: inference.blend.unwrap_or_else(|| model.network().blend()),
        shortest: model.network().shortest_chunk(),
    }
}

/// The latest part of a song that is still arriving.
pub(super) struct Recent {
    start: usize,
    channels: Vec<VecDeque<f32>>,
}

impl Recent {
    pub(super) fn new(channels: usize) -> Self {
        Self { start: 0, channels: vec![VecDeque::new(); channels] }
    }

    pub(super) fn end(&self) -> usize {
        self.start + self.channels[0].len()
    }

    pub(super) fn append(&mut self, block: ArrayView2<f32>) {
        self.channels.iter_mut().zip(block.rows()).for_each(|(held, row)| held.extend(row));
    }

    pub(super) fn read(&self, span: Range<usize>) -> Array2<f32> {
        let shape = (self.channels.len(), span.len());
        Array2::from_shape_fn(shape, |(channel, at)| {
            self.channels[channel][span.start - self.start + at]
        })
    }

    pub(super) fn forget_before(&mut self, frame: usize) {
        self.channels.iter_mut().for_each(|held| drop(held.drain(..frame - self.start)));
        self.start = frame;
    }
}

pub(super) fn blocks(frames: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..frames).step_by(size).map(move |start| start..frames.min(start + size))
}

/// Shifts `span` circularly within `0..len`. Returns its one or two parts, each as `(range within the span, shifted
/// range)`.
fn rotated(
    span: Range<usize>,
    shift: usize,
    len: usize,
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let start = (span.start + shift) % len;
    let head = span.len().min(len - start);
    let parts = [(0..head, start..start + head), (head..span.len(), 0..span.len() - head)];
    parts.into_iter().filter(|(place, _)| !place.is_empty())
}

/// The mean and standard deviation of a song, mixed down to mono.
#[derive(Clone, Copy)]
struct Level {
    mean: f32,
    std: f32,
}

impl Level {
    fn of(frames: usize, read: &mut Read) -> Result<Self> {
        let (mut sum, mut squares) = (0.0, 0.0);
        for span in blocks(frames, LEVEL_FRAMES) {
            for sample in read(span)?.mean_axis(Axis(0)).into_iter().flatten().map(f64::from) {
                (sum, squares) = (sum + sample, squares + sample * sample);
            }
        }
        let [mean, power] = [sum, squares].map(|total| total / frames.max(1) as f64);
        let std = (power - mean * mean).max(0.0).sqrt() as f32;
        let is_silent = std <= f32::EPSILON;
        Ok(Self { mean: mean as f32, std: if is_silent { 1.0 } else { std } })
    }
}
