//! Separating a song of any length in overlapping chunks, blended as MSST or Demucs blends them.

use std::ops::Range;

use consort_job::Result;
use consort_models::Blend;
use ndarray::{Array1, Array2, Array3, ArrayView2, Axis, Zip, s};

/// How a song is split into chunks.
#[derive(Clone, Copy)]
pub(super) struct Chunking {
    pub(super) samples: usize,
    /// How many chunks cover each sample, on average.
    pub(super) overlap: f64,
    pub(super) batch_size: usize,
    pub(super) blend: Blend,
    /// The fewest samples that the model takes, if it prefers a short chunk to a padded one.
    pub(super) shortest: Option<usize>,
}

struct Input {
    samples: usize,
    /// How many of the samples come before the chunk's start.
    lead: usize,
}

impl Chunking {
    pub(super) fn step(self) -> usize {
        (self.samples as f64 / self.overlap) as usize
    }

    /// The model's input for a chunk that starts `left` samples before the end of the song.
    fn input_for(self, left: usize) -> Input {
        if self.blend != Blend::Triangle || left >= self.samples {
            return Input { samples: self.samples, lead: 0 };
        }
        let samples =
            self.shortest.map_or(self.samples, |shortest| left.max(shortest).min(self.samples));
        Input { samples, lead: (samples - left) / 2 }
    }

    /// A chunk's overlap-add weights: ones, with a linear fade over a tenth of the chunk at each end that fades.
    /// The fade is shorter if neighbouring chunks share less than that. A triangle fades over the whole chunk.
    fn window(self, fades_in: bool, fades_out: bool) -> Array1<f32> {
        if self.blend == Blend::Triangle {
            let height = self.samples.div_ceil(2) as f32;
            return Array1::from_shape_fn(self.samples, |at| {
                (at + 1).min(self.samples - at) as f32 / height
            });
        }
        let mut window = Array1::ones(self.samples);
        let fade = (self.samples / 10).min(self.samples - self.step());
        if self.blend == Blend::Fade && fade > 1 {
            for (index, level) in Array1::linspace(0.0, 1.0, fade).into_iter().enumerate() {
                window[index] = if fades_in { level } else { 1.0 };
                window[self.samples - 1 - index] = if fades_out { level } else { 1.0 };
            }
        }
        window
    }
}

/// Computes any span of a song's stems by overlap-add. Between calls it keeps only partial sums past the span's end.
///
/// A sample's value does not depend on which spans are requested. If spans are consecutive, each chunk is separated
/// only once.
pub(super) struct Blender {
    chunking: Chunking,
    song_len: usize,
    /// The reflect padding at each end of the song, so that edge samples are covered by as many chunks as the others.
    /// `position` and `next_start` are offsets into the padded song.
    border: usize,
    /// Where `sums` and `weights` begin.
    position: usize,
    /// The start of the first chunk not yet added to `sums` and `weights`.
    next_start: usize,
    /// `[stems, channels, samples]`
    sums: Array3<f32>,
    weights: Array1<f32>,
}

impl Blender {
    pub(super) fn new(
        chunking: Chunking,
        (stems, channels, song_len): (usize, usize, usize),
    ) -> Self {
        let border = chunking.samples - chunking.step();
        let has_border = chunking.blend == Blend::Fade && song_len > 2 * border;
        let border = if has_border { border } else { 0 };
        let (sums, weights) = (Array3::zeros((stems, channels, 0)), Array1::zeros(0));
        Self { chunking, song_len, border, position: 0, next_start: 0, sums, weights }
    }

    /// Returns the stems `[stems, channels, samples]` of `span`, which must not be empty.
    ///
    /// `read` returns a span of the song. `separate` maps `[batch, channels, samples]` to each chunk's stems.
    pub(super) fn stems(
        &mut self,
        span: Range<usize>,
        read: &mut dyn FnMut(Range<usize>) -> Result<Array2<f32>>,
        separate: &dyn Fn(Array3<f32>) -> Result<Vec<Array3<f32>>>,
    ) -> Result<Array3<f32>> {
        let Chunking { samples, batch_size, .. } = self.chunking;
        let (step, len) = (self.chunking.step(), self.padded_len());
        let (first, end) = (span.start + self.border, span.end + self.border);
        if first != self.position {
            (self.position, self.weights) = (first, Array1::zeros(0));
            self.next_start = (first + 1).saturating_sub(samples).next_multiple_of(step);
        }
        let needed = end.saturating_sub(self.next_start).div_ceil(step);
        let starts = (self.next_start..len).step_by(step).take(needed.next_multiple_of(batch_size));
        let starts = Vec::from_iter(starts);
        if let Some(last) = starts.last() {
            self.extend_to(len.min(last + samples));
            self.next_start = last + step;
        }
        let chunking = self.chunking;
        let input_at = |start: usize| chunking.input_for(len - start);
        let is_as_long = |a: &usize, b: &usize| input_at(*a).samples == input_at(*b).samples;
        for starts in starts.chunks(batch_size).flat_map(|starts| starts.chunk_by(is_as_long)) {
            let mut batch =
                Array3::zeros((starts.len(), self.sums.dim().1, input_at(starts[0]).samples));
            for (mut place, &start) in batch.outer_iter_mut().zip(starts) {
                let lead = input_at(start).lead;
                let chunk = self.chunk(start.saturating_sub(lead), read)?;
                let silence = lead.saturating_sub(start);
                place.slice_mut(s![.., silence..silence + chunk.ncols()]).assign(&chunk);
            }
            for (estimate, &start) in separate(batch)?.iter().zip(starts) {
                let window = self.chunking.window(start > 0, start + step < len);
                let kept = start.max(first)..len.min(start + samples);
                let [from, to] =
                    [start, first].map(|origin| kept.start - origin..kept.end - origin);
                let (window, lead) = (window.slice(s![from.clone()]), input_at(start).lead);
                let from = from.start + lead..from.end + lead;
                Zip::from(self.sums.slice_mut(s![.., .., to.clone()]))
                    .and(estimate.slice(s![.., .., from]))
                    .and_broadcast(window)
                    .for_each(|sum, sample, weight| *sum += sample * weight);
                self.weights.slice_mut(s![to]).scaled_add(1.0, &window);
            }
        }
        let done = span.len();
        let stems = &self.sums.slice(s![.., .., ..done]) / &self.weights.slice(s![..done]);
        self.sums.slice_collapse(s![.., .., done..]);
        self.weights.slice_collapse(s![done..]);
        self.position = end;
        Ok(stems)
    }

    /// Sets the length of a song that is still arriving through a pipe. The last chunks of a song are blended
    /// differently, so the caller must read over two chunks at first, and then stay a batch of chunks ahead.
    pub(super) fn lengthen(&mut self, song_len: usize) {
        self.song_len = song_len;
    }

    fn padded_len(&self) -> usize {
        self.song_len + 2 * self.border
    }

    fn extend_to(&mut self, end: usize) {
        let ((stems, channels, _), held) = (self.sums.dim(), self.weights.len());
        let mut sums = Array3::zeros((stems, channels, end - self.position));
        let mut weights = Array1::zeros(end - self.position);
        sums.slice_mut(s![.., .., ..held]).assign(&self.sums.slice(s![.., .., ..held]));
        weights.slice_mut(s![..held]).assign(&self.weights);
        (self.sums, self.weights) = (sums, weights);
    }

    /// The chunk at `start`. The caller zero-pads it if it is short.
    fn chunk(
        &self,
        start: usize,
        read: &mut dyn FnMut(Range<usize>) -> Result<Array2<f32>>,
    ) -> Result<Array2<f32>> {
        let (Chunking { samples, blend, .. }, border) = (self.chunking, self.border);
        let end = self.padded_len().min(start + samples);
        let (before, after) =
            (border.saturating_sub(start), end.saturating_sub(border + self.song_len));
        // Read more than the chunk if needed, since the samples that the padding mirrors may lie outside it.
        let first = start.saturating_sub(border).min(self.song_len - 1 - after);
        let last = (end - border).min(self.song_len).max(before + 1);
        let wider = mirror(read(first..last)?.view(), before, after);
        let skipped = start + before - border - first;
        let chunk = wider.slice_move(s![.., skipped..skipped + end - start]);
        Ok(match blend == Blend::Fade && chunk.ncols() > samples / 2 {
            true => mirror(chunk.view(), 0, samples - chunk.ncols()),
            false => chunk,
        })
    }
}

/// Reflect-pads `audio`, without repeating the edge samples.
fn mirror(audio: ArrayView2<f32>, before: usize, after: usize) -> Array2<f32> {
    let len = audio.len_of(Axis(1));
    let mut extended = Array2::zeros((audio.nrows(), before + len + after));
    extended.slice_mut(s![.., before..before + len]).assign(&audio);
    if before > 0 {
        extended.slice_mut(s![.., ..before]).assign(&audio.slice(s![.., 1..=before; -1]));
    }
    if after > 0 {
        let reflection = audio.slice(s![.., len - 1 - after..len - 1; -1]);
        extended.slice_mut(s![.., before + len..]).assign(&reflection);
    }
    extended
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn song(len: usize) -> Array2<f32> {
        Array2::from_shape_fn((2, len), |(channel, time)| (1 + channel + time * time % 17) as f32)
    }

    /// A test model whose output depends on each sample's position, and on the far end of the chunk.
    fn reverse(batch: Array3<f32>) -> Result<Vec<Array3<f32>>> {
        unchanged(batch.slice_move(s![.., .., ..; -1]))
    }

    fn unchanged(batch: Array3<f32>) -> Result<Vec<Array3<f32>>> {
        Ok(batch.outer_iter().map(|chunk| chunk.insert_axis(Axis(0)).to_owned()).collect())
    }

    fn blended(
        chunking: Chunking,
        song: &Array2<f32>,
        spans: impl Iterator<Item = Range<usize>>,
        separate: &dyn Fn(Array3<f32>) -> Result<Vec<Array3<f32>>>,
    ) -> Array2<f32> {
        let mut blender = Blender::new(chunking, (1, 2, song.ncols()));
        let mut stem = Array2::zeros(song.dim());
        for span in spans {
            let mut read = |span| Ok(song.slice(s![.., span]).to_owned());
            let part = blender.stems(span.clone(), &mut read, separate).unwrap();
            stem.slice_mut(s![.., span]).assign(&part.index_axis(Axis(0), 0));
        }
        stem
    }

    /// The reference implementation, with the whole song in memory.
    fn reversed_at_once(chunking: Chunking, song: &Array2<f32>) -> Array2<f32> {
        let (size, step, fades) =
            (chunking.samples, chunking.step(), chunking.blend == Blend::Fade);
        let border = if fades && song.ncols() > 2 * (size - step) { size - step } else { 0 };
        let padded = mirror(song.view(), border, border);
        let len = padded.ncols();
        let (mut sums, mut weights) = (Array2::<f32>::zeros((2, len)), Array1::<f32>::zeros(len));
        for start in (0..len).step_by(step) {
            let part = padded.slice(s![.., start..len.min(start + size)]);
            let missing = if fades && part.ncols() > size / 2 { size - part.ncols() } else { 0 };
            let (chunk, window) =
                (mirror(part, 0, missing), chunking.window(start > 0, start + step < len));
            for ((channel, time), _) in part.indexed_iter() {
                let sample = chunk.get((channel, size - 1 - time)).unwrap_or(&0.0);
                sums[(channel, start + time)] += sample * window[time];
                weights[start + time] += if channel == 0 { window[time] } else { 0.0 };
            }
        }
        (sums / weights).slice_move(s![.., border..border + song.ncols()])
    }

    fn cases() -> impl Iterator<Item = (usize, Chunking)> {
        let cuts =
            [(1.0, 2), (1.01, 1), (1.05, 2), (1.1, 1), (1.5, 3), (2.0, 1), (3.0, 4), (30.0, 3)];
        (1..160).flat_map(move |len| {
            cuts.into_iter().flat_map(move |(overlap, batch_size)| {
                [Blend::Fade, Blend::Average].map(|blend| {
                    (len, Chunking { samples: 30, overlap, batch_size, blend, shortest: None })
                })
            })
        })
    }

    fn spans(len: usize, size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
        (0..len).step_by(size).map(move |start| start..len.min(start + size))
    }

    #[test]
    fn a_model_that_changes_nothing_gives_back_the_song_at_any_length_and_overlap() {
        let triangles = [None, Some(8)].into_iter().flat_map(|shortest| {
            cases().map(move |(len, it)| (len, Chunking { blend: Blend::Triangle, shortest, ..it }))
        });
        for (len, chunking) in cases().chain(triangles) {
            let song = song(len);
            let stem = blended(chunking, &song, spans(len, 64), &unchanged);
            let is_same = stem.iter().zip(&song).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(is_same, "{len} samples, overlap {}", chunking.overlap);
        }
    }

    #[test]
    fn spans_in_any_order_are_those_of_the_whole_song() {
        for (len, chunking) in cases() {
            let song = song(len);
            let expected = reversed_at_once(chunking, &song);
            assert_eq!(blended(chunking, &song, spans(len, 7), &reverse), expected);
            assert_eq!(blended(chunking, &song, spans(len, 41).rev(), &reverse), expected);
        }
    }

    #[test]
    fn spans_in_order_separate_each_chunk_once() {
        let chunking = Chunking {
            samples: 30,
            overlap: 3.0,
            batch_size: 4,
            blend: Blend::Fade,
            shortest: None,
        };
        let chunks = Cell::new(0);
        let count = |batch: Array3<f32>| {
            chunks.set(chunks.get() + batch.dim().0);
            reverse(batch)
        };
        blended(chunking, &song(200), spans(200, 7), &count);
        assert_eq!(chunks.get(), (200 + 2 * 20) / 10);
    }

    #[test]
    fn mirroring_skips_the_end_samples() {
        let mirrored = mirror(ndarray::array![[1.0, 2.0, 3.0, 4.0]].view(), 2, 3);
        assert_eq!(mirrored, ndarray::array![[3.0, 2.0, 1.0, 2.0, 3.0, 4.0, 3.0, 2.0, 1.0]]);
    }
}
