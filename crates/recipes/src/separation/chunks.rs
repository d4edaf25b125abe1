//! Separating a song of any length in overlapping chunks, blended as MSST blends them.

use consort_models::Blend;
use ndarray::{Array1, Array2, Array3, Array4, ArrayView2, Axis, s};

use crate::Result;

/// How a song is cut.
#[derive(Clone, Copy)]
pub(super) struct Chunking {
    pub(super) samples: usize,
    /// How many chunks cover each sample.
    pub(super) overlap: usize,
    pub(super) batch_size: usize,
    pub(super) blend: Blend,
}

impl Chunking {
    /// Takes `song` `[channels, samples]` to `[stems, channels, samples]`, through `separate` from
    /// `[batch, channels, samples]` to `[batch, stems, channels, samples]`.
    pub(super) fn apply(
        self,
        song: ArrayView2<f32>,
        stems: usize,
        mut separate: impl FnMut(Array3<f32>) -> Result<Array4<f32>>,
    ) -> Result<Array3<f32>> {
        let (channels, song_len) = song.dim();
        let step = self.samples / self.overlap;
        // Mirrored ends give the first and last samples as many chunks as the others.
        let fades = self.blend == Blend::Fade;
        let border = Some(self.samples - step).filter(|it| fades && song_len > 2 * it).unwrap_or(0);
        let padded = mirror(song, border, border);
        let len = padded.ncols();

        let mut sums = Array3::<f32>::zeros((stems, channels, len));
        let mut weights = Array1::<f32>::zeros(len);
        let starts: Vec<usize> = (0..len).step_by(step).collect();
        for starts in starts.chunks(self.batch_size) {
            let span = |start: usize| start..len.min(start + self.samples);
            let mut batch = Array3::zeros((starts.len(), channels, self.samples));
            for (mut chunk, &start) in batch.outer_iter_mut().zip(starts) {
                let part = padded.slice(s![.., span(start)]);
                match fades && part.ncols() > self.samples / 2 {
                    true => chunk.assign(&mirror(part, 0, self.samples - part.ncols())),
                    false => chunk.slice_mut(s![.., ..part.ncols()]).assign(&part),
                }
            }
            for (estimate, &start) in separate(batch)?.outer_iter().zip(starts) {
                let window = self.window(start > 0, start + step < len);
                let window = window.slice(s![..span(start).len()]);
                let weighted = &estimate.slice(s![.., .., ..window.len()]) * &window;
                sums.slice_mut(s![.., .., span(start)]).scaled_add(1.0, &weighted);
                weights.slice_mut(s![span(start)]).scaled_add(1.0, &window);
            }
        }
        sums /= &weights;
        Ok(sums.slice_move(s![.., .., border..border + song_len]))
    }

    /// Linear fades over a tenth of the chunk, on the sides where another chunk takes over.
    fn window(self, fades_in: bool, fades_out: bool) -> Array1<f32> {
        let mut window = Array1::ones(self.samples);
        let fade = self.samples / 10;
        if self.blend == Blend::Fade && self.overlap > 1 && fade > 1 {
            for (index, level) in Array1::linspace(0.0, 1.0, fade).into_iter().enumerate() {
                window[index] = if fades_in { level } else { 1.0 };
                window[self.samples - 1 - index] = if fades_out { level } else { 1.0 };
            }
        }
        window
    }
}

/// Extends `audio` with its reflections, without repeating the end samples.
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
    use super::*;

    #[test]
    fn a_model_that_changes_nothing_gives_back_the_song_at_any_length_and_overlap() {
        for (len, overlap, batch_size) in
            (0..260).flat_map(|len| [(len, 1, 2), (len, 2, 1), (len, 3, 4), (len, 50, 3)])
        {
            let song =
                Array2::from_shape_fn((2, len), |(channel, time)| (1 + channel + time % 7) as f32);
            let chunking = Chunking { samples: 50, overlap, batch_size, blend: Blend::Fade };
            let stems =
                chunking.apply(song.view(), 1, |batch| Ok(batch.insert_axis(Axis(1)))).unwrap();
            assert_eq!(stems.dim(), (1, 2, len));
            let is_same = stems.iter().zip(&song).all(|(a, b)| (a - b).abs() < 1e-4);
            assert!(is_same, "{len} samples, overlap {overlap}");
        }
    }

    #[test]
    fn mirroring_skips_the_end_samples() {
        let mirrored = mirror(ndarray::array![[1.0, 2.0, 3.0, 4.0]].view(), 2, 3);
        assert_eq!(mirrored, ndarray::array![[3.0, 2.0, 1.0, 2.0, 3.0, 4.0, 3.0, 2.0, 1.0]]);
    }
}
