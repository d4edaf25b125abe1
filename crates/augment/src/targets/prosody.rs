//! Pitch, voicing, level and zero crossings. The pitch is YIN's (de Cheveigné and Kawahara, "YIN, a
//! fundamental frequency estimator for speech and music").

use super::TargetOptions;
use crate::dsp::{copy_padded, energy, vectorized};

pub(super) const VALUES: usize = 4;
/// The first dip of the normalised difference that is within this of the deepest is the period.
const MARGIN: f32 = 0.1;
/// A frame whose dip is not below this is not voiced.
const MAX_APERIODICITY: f32 = 0.35;
const LANES: usize = 32;

/// The values of one centred frame after another.
pub(super) fn compute(options: &TargetOptions, samples: &[f32]) -> Vec<f32> {
    let TargetOptions { hop, window, low_hz, high_hz, .. } = *options;
    let rate = f64::from(options.sample_rate);
    let [shortest, longest] = [(rate / high_hz).floor() as usize, (rate / low_hz).ceil() as usize];
    let width = (3 * longest / 2).next_multiple_of(LANES);
    let (mut around, mut frame) = (vec![0.0; width + longest + 1], vec![0.0; window]);
    let (mut pitches, mut values) = (Vec::new(), Vec::new());
    for middle in (0..samples.len() / hop).map(|frame| (frame * hop) as isize) {
        copy_padded(samples, middle - ((width + longest / 2) / 2) as isize, &mut around);
        pitches.push(period(&around, width, shortest).map(|period| (rate as f32 / period).ln()));

        let start = middle - (window / 2) as isize;
        copy_padded(samples, start, &mut frame);
        let inside =
            &samples[start.max(0) as usize..samples.len().min((start + window as isize) as usize)];
        let crossings =
            inside.array_windows().filter(|[a, b]| (*a < -1e-10) != (*b < -1e-10)).count();
        let level = (energy(&frame) / window as f64).sqrt() as f32;
        values.push([0.0, 0.0, level, crossings as f32 / window as f32]);
    }
    let voiced = Vec::from_iter(
        pitches.iter().enumerate().filter_map(|(frame, pitch)| Some((frame, (*pitch)?))),
    );
    for (frame, own) in values.iter_mut().enumerate() {
        let next = voiced.partition_point(|it| it.0 < frame);
        own[0] = match (voiced[..next].last(), voiced.get(next)) {
            (Some(from), Some(to)) => {
                from.1 + (to.1 - from.1) * (frame - from.0) as f32 / (to.0 - from.0) as f32
            }
            (Some(only), None) | (None, Some(only)) => only.1,
            (None, None) => low_hz.ln() as f32,
        };
        own[1] = f32::from(pitches[frame].is_some());
    }
    values.into_flattened()
}

/// In samples, from `shortest` to one less than those that `around` has beyond `width`.
fn period(around: &[f32], width: usize, shortest: usize) -> Option<f32> {
    let (mut dips, mut total) = (differences(around, width), 0.0);
    let raw = dips.clone();
    for (lag, dip) in dips.iter_mut().enumerate() {
        total += *dip;
        *dip = if total > 0.0 { *dip * lag as f32 / total } else { 1.0 };
    }
    let minima = || {
        (shortest..dips.len() - 1)
            .filter(|&lag| dips[lag] < dips[lag - 1] && dips[lag] <= dips[lag + 1])
    };
    let deepest =
        minima().map(|lag| dips[lag]).min_by(f32::total_cmp).filter(|&it| it < MAX_APERIODICITY)?;
    let lag = minima().find(|&lag| dips[lag] <= deepest + MARGIN)?;
    let (slope, bend) = (raw[lag - 1] - raw[lag + 1], raw[lag - 1] - 2.0 * raw[lag] + raw[lag + 1]);
    Some(lag as f32 + if bend > 0.0 { (0.5 * slope / bend).clamp(-1.0, 1.0) } else { 0.0 })
}

/// For each lag, the sum of the squared differences of the first `width` samples from later ones.
fn differences(around: &[f32], width: usize) -> Vec<f32> {
    let mut all = vec![0.0; around.len() - width + 1];
    let totals = &mut all;
    vectorized(
        #[inline(always)]
        move || {
            for (total, later) in totals.iter_mut().zip(around.windows(width)) {
                let mut sums = [0.0f32; LANES];
                for (first, second) in
                    around.as_chunks::<LANES>().0.iter().zip(later.as_chunks::<LANES>().0)
                {
                    for lane in 0..LANES {
                        sums[lane] += (first[lane] - second[lane]) * (first[lane] - second[lane]);
                    }
                }
                // Hidden, or the loop above would be shaped after this sum, in narrow vectors.
                *total = std::hint::black_box(sums).iter().sum();
            }
        },
    );
    all
}
