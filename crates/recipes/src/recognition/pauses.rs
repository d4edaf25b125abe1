//! Finding the pauses in speech, from the level of each *block* of 10 ms.

use std::ops::Range;

pub(crate) const BLOCKS_PER_SEC: usize = 100;
/// A pause this long usually ends a sentence.
const SENTENCE_PAUSE: usize = 35;
/// A clip always ends at a pause this long, however short it is.
const LONG_PAUSE: usize = 150;
/// The silence kept at each end of a clip.
const MARGIN: usize = 12;

pub(crate) fn block_len(sample_rate: u32) -> usize {
    sample_rate as usize / BLOCKS_PER_SEC
}

/// The mean square of each block.
pub(crate) fn levels(samples: &[f32], sample_rate: u32) -> Vec<f32> {
    let mean_square = |block: &[f32]| {
        block.iter().map(|sample| sample * sample).sum::<f32>() / block.len() as f32
    };
    samples.chunks(block_len(sample_rate)).map(mean_square).collect()
}

pub(crate) fn power_of(decibels: f32) -> f32 {
    10f32.powf(decibels / 10.0)
}

/// The level that tells speech from pauses: 30 dB below loud speech, or 6 dB above the noise if that is higher.
fn threshold(levels: &[f32]) -> f32 {
    let mut sorted =
        Vec::from_iter(levels.iter().copied().filter(|&level| level > power_of(-90.0)));
    sorted.sort_by(f32::total_cmp);
    let [noise, loud] =
        [2, 95].map(|percent| sorted.get(sorted.len() * percent / 100).copied().unwrap_or(1.0));
    (noise * power_of(6.0)).clamp(loud * power_of(-30.0), loud * power_of(-12.0))
}

/// Cuts a recording into clips of speech, in blocks. A clip ends at the first sentence's end after `min_secs`. If it
/// would pass `max_secs`, it ends at its quietest moment instead.
pub(crate) fn clips(levels: &[f32], [min_secs, max_secs]: [f64; 2]) -> Vec<Range<usize>> {
    let [shortest, longest] =
        [min_secs, max_secs].map(|secs| (secs * BLOCKS_PER_SEC as f64) as usize);
    let (threshold, longest) = (threshold(levels), longest.max(4 * MARGIN));
    let next_speech = |from: usize| (from..levels.len()).find(|&block| levels[block] > threshold);
    let (mut clips, mut done) = (Vec::new(), 0);
    while let Some(first) = next_speech(done) {
        let start = first.saturating_sub(MARGIN).max(done);
        let mut last = first;
        done = loop {
            let (next, end) = (next_speech(last + 1), levels.len().min(last + 1 + MARGIN));
            let pause = next.map_or(usize::MAX, |next| next - last - 1);
            if end - start > longest {
                let level_around = |&block: &usize| {
                    levels[block - MARGIN / 2..block + MARGIN / 2].iter().sum::<f32>()
                };
                let places = start + (longest / 3).max(MARGIN + 1)..=start + longest - MARGIN / 2;
                break places
                    .min_by(|a, b| level_around(a).total_cmp(&level_around(b)))
                    .unwrap_or(end);
            } else if pause >= LONG_PAUSE || pause >= SENTENCE_PAUSE && end - start >= shortest {
                break end;
            }
            last = next.unwrap_or(last);
        };
        clips.push(start..done);
    }
    clips
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Alternating pauses and speech, in blocks.
    fn recording(lens: &[usize], noise: f32) -> Vec<f32> {
        (0..)
            .zip(lens)
            .flat_map(|(index, &len)| vec![if index % 2 == 0 { noise } else { 0.01 }; len])
            .collect()
    }

    #[test]
    fn clips_end_after_sentences_at_any_noise_level() {
        for noise in [0.0, 1e-7, 1e-4] {
            let levels = recording(&[100, 50, 40, 200, 10, 100, 40, 60, 200, 30], noise);
            assert_eq!(clips(&levels, [2.0, 15.0]), [88..512, 528..612, 788..830], "{noise}");
            assert!((390..400).contains(&clips(&levels, [2.0, 3.8])[0].end));
        }
        assert!(clips(&[0.0; 500], [2.0, 15.0]).is_empty());
    }

    #[test]
    fn no_speech_is_lost_and_no_clip_is_too_long() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let lens = Vec::from_iter(
                (0..random.usize(2..12))
                    .map(|index| random.usize(1..if index % 2 == 0 { 60 } else { 900 })),
            );
            let levels = recording(&lens, 1e-8);
            let clips = clips(&levels, [1.0, 3.0]);
            assert!(
                clips.iter().all(|clip| (1..=300).contains(&clip.len()))
                    && clips.is_sorted_by(|a, b| a.end <= b.start),
                "{lens:?}"
            );
            assert!(
                (0..levels.len())
                    .all(|block| levels[block] < 1e-3
                        || clips.iter().any(|clip| clip.contains(&block))),
                "{lens:?}"
            );
        }
    }
}
