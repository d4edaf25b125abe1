//! IIR filters as cascades of biquads (second-order sections).

use std::{array::from_fn, f64::consts::PI};

use ndarray::Array2;

use super::{for_each_pair, vectorized};

/// Every this many samples, tiny filter states are set to zero before they become subnormal, which is slow.
const FLUSH_EVERY: usize = 128;
/// The sections that filter a block together.
const GROUP: usize = 4;
/// The samples by which each section runs behind the one before. They hide the time that values take to change lanes.
const LAG: usize = 4;

/// One value for each section of a group, and each of two channels.
type Lanes = [f64; 2 * GROUP];

/// A second-order section of an IIR filter.
#[derive(Clone, Copy)]
pub struct Biquad {
    b: [f64; 3],
    a: [f64; 2],
}

/// The analog frequency that the bilinear transform maps to `hz`. Caps `hz` just below the Nyquist frequency.
pub(crate) fn prewarp(hz: f64, sample_rate: f64) -> f64 {
    (PI * (hz / sample_rate).min(0.49995)).tan()
}

impl Biquad {
    /// The bilinear transform of a ratio of polynomials in `s`, each with its highest power first.
    pub(crate) fn from_analog(numerator: [f64; 3], denominator: [f64; 3]) -> Self {
        let is_first_order = denominator[0] == 0.0;
        let digital = |[square, linear, constant]: [f64; 3]| match is_first_order {
            true => [linear + constant, constant - linear, 0.0],
            false => {
                [square + linear + constant, 2.0 * (constant - square), square - linear + constant]
            }
        };
        let [a0, a1, a2] = digital(denominator);
        Self { b: digital(numerator).map(|b| b / a0), a: [a1 / a0, a2 / a0] }
    }

    /// A shelving filter that applies `gain_db` to the frequencies above `hz`.
    pub fn high_shelf(hz: f64, gain_db: f64, q: f64, sample_rate: f64) -> Self {
        let (w, a) = (prewarp(hz, sample_rate), 10f64.powf(gain_db / 40.0));
        let width = a.sqrt() * w / q;
        Self::from_analog([a, width, w * w].map(|term| a * term), [1.0, width, a * w * w])
    }

    /// A high-pass filter with its corner at `hz`.
    pub fn high_pass(hz: f64, q: f64, sample_rate: f64) -> Self {
        let w = prewarp(hz, sample_rate);
        Self::from_analog([1.0, 0.0, 0.0], [1.0, w / q, w * w])
    }

    /// Filters one sample. `state` starts as zeros.
    pub fn next(&self, state: &mut [f64; 2], input: f64) -> f64 {
        let (Self { b, a }, output) = (self, self.b[0] * input + state[0]);
        *state = [b[1] * input - a[0] * output + state[1], b[2] * input - a[1] * output];
        output
    }

    /// The filter state after a long constant `input` (one value per channel). Overwrites `input` with the output.
    fn steady_state(&self, input: &mut [f64; 2]) -> [[f64; 2]; 2] {
        let (Self { b, a }, x) = (self, *input);
        *input = x.map(|x| x * (b[0] + b[1] + b[2]) / (1.0 + a[0] + a[1]));
        [[0, 1].map(|i| input[i] - b[0] * x[i]), [0, 1].map(|i| b[2] * x[i] - a[1] * input[i])]
    }
}

/// Filters each channel as if its first sample had always been the input, so that the audio starts without a click.
pub(crate) fn filter(sections: &[Biquad], audio: &mut Array2<f32>) {
    for_each_pair(audio, |frames, _| {
        let mut level = frames[0].map(f64::from);
        let mut groups =
            Vec::from_iter(sections.chunks(GROUP).map(|group| Group::new(group, &mut level)));
        let (delay, samples) = (2 * LAG * (GROUP - 1) * groups.len(), frames.as_flattened_mut());
        for start in (0..samples.len() + delay).step_by(2 * FLUSH_EVERY) {
            let mut block = [[0.0; 2]; FLUSH_EVERY];
            for (to, from) in block.as_flattened_mut().iter_mut().zip(samples.iter().skip(start)) {
                *to = f64::from(*from);
            }
            for group in &mut groups {
                vectorized(
                    #[inline(always)]
                    || group.run(&mut block),
                );
            }
            let results = block.as_flattened().iter().skip(delay.saturating_sub(start));
            for (to, from) in samples[start.saturating_sub(delay)..].iter_mut().zip(results) {
                *to = *from as f32;
            }
        }
    });
}

/// Sections in series that run side by side in one SIMD vector, so that their output is `LAG * (GROUP - 1)` samples late.
#[derive(Clone, Copy, Default)]
struct Group {
    b: [Lanes; 3],
    a: [Lanes; 2],
    states: [Lanes; 2],
    /// The last outputs, oldest first.
    outputs: [Lanes; LAG],
}

impl Group {
    /// Starts as after a long constant `level`, which is overwritten with the output's level.
    fn new(sections: &[Biquad], level: &mut [f64; 2]) -> Self {
        const UNCHANGED: Biquad = Biquad { b: [1.0, 0.0, 0.0], a: [0.0; 2] };
        let mut group = Self::default();
        for index in 0..GROUP {
            let section = sections.get(index).unwrap_or(&UNCHANGED);
            let states = section.steady_state(level);
            let set = |lanes: &mut Lanes, pair: [f64; 2]| lanes.as_chunks_mut().0[index] = pair;
            group.b.iter_mut().zip(section.b).for_each(|(lanes, b)| set(lanes, [b; 2]));
            group.a.iter_mut().zip(section.a).for_each(|(lanes, a)| set(lanes, [a; 2]));
            group.states.iter_mut().zip(states).for_each(|(lanes, state)| set(lanes, state));
            group.outputs.iter_mut().for_each(|lanes| set(lanes, *level));
        }
        group
    }

    #[inline(always)]
    fn run(&mut self, frames: &mut [[f64; 2]; FLUSH_EVERY]) {
        let Self { b, a, states: [mut first, mut second], mut outputs } = *self;
        for frames in frames.as_chunks_mut::<LAG>().0 {
            for (frame, y) in frames.iter_mut().zip(&mut outputs) {
                let x: Lanes = from_fn(|lane| if lane < 2 { frame[lane] } else { y[lane - 2] });
                *y = from_fn(|lane| b[0][lane] * x[lane] + first[lane]);
                first =
                    from_fn(|lane| (b[1][lane] * x[lane] + second[lane]) - a[0][lane] * y[lane]);
                second = from_fn(|lane| b[2][lane] * x[lane] - a[1][lane] * y[lane]);
                *frame = [y[2 * GROUP - 2], y[2 * GROUP - 1]];
            }
        }
        (self.states, self.outputs) = ([first, second], outputs);
        let values = self.states.as_flattened_mut().iter_mut();
        values.filter(|value| value.abs() < 1e-30).for_each(|value| *value = 0.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{derive, uniform};

    #[test]
    fn a_cascade_equals_its_sections_one_after_another() {
        for (count, channels, len) in
            [(1, 1, 1), (3, 2, 11), (4, 3, 128), (7, 2, 120), (9, 1, 700), (50, 2, 300)]
        {
            let shelf = |index| {
                Biquad::high_shelf(
                    100.0 * f64::from(index + 1),
                    f64::from(index % 3 - 1) * 4.0,
                    0.7,
                    16e3,
                )
            };
            let sections = Vec::from_iter((0..count).map(shelf));
            let mut audio = Array2::from_shape_fn((channels, len), |(channel, at)| {
                uniform(derive(channel as u64, "sample", at), -1.0, 1.0)
            });
            let mut expected = audio.mapv(f64::from);
            for mut channel in expected.rows_mut() {
                for section in &sections {
                    let mut state = [0.0; 2];
                    for _ in 0..2000 {
                        section.next(&mut state, channel[0]);
                    }
                    channel.mapv_inplace(|sample| section.next(&mut state, sample));
                }
            }
            filter(&sections, &mut audio);
            let is_near =
                |(found, expected): (&f32, &f64)| (f64::from(*found) - expected).abs() < 1e-6;
            assert!(audio.iter().zip(&expected).all(is_near), "{count} sections on {len} samples");
        }
    }
}
