//! IIR filters as cascades of biquads (second-order sections).

use std::f64::consts::PI;

use ndarray::Array2;

use super::for_each_pair;

/// Every this many samples, tiny filter states are set to zero before they become subnormal, which is slow.
const FLUSH_EVERY: usize = 128;
/// The sections that filter a block together, with their states in registers.
const GROUP: usize = 4;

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
    const UNCHANGED: Biquad = Biquad { b: [1.0, 0.0, 0.0], a: [0.0; 2] };
    let mut sections = sections.to_vec();
    sections.resize(sections.len().next_multiple_of(GROUP), UNCHANGED);
    for_each_pair(audio, |frames, _| {
        let mut level = frames[0].map(f64::from);
        let mut states: Vec<_> =
            sections.iter().map(|section| section.steady_state(&mut level)).collect();
        let mut wide = [[0.0; 2]; FLUSH_EVERY];

        for block in frames.chunks_mut(FLUSH_EVERY) {
            let wide = &mut wide[..block.len()];
            for (to, from) in wide.as_flattened_mut().iter_mut().zip(block.as_flattened()) {
                *to = f64::from(*from);
            }
            for (group, states) in sections.as_chunks().0.iter().zip(states.as_chunks_mut().0) {
                *states = run_group(group, *states, wide);
            }
            for (to, from) in block.as_flattened_mut().iter_mut().zip(wide.as_flattened()) {
                *to = *from as f32;
            }
            let values = states.as_flattened_mut().as_flattened_mut();
            values.iter_mut().filter(|value| value.abs() < 1e-30).for_each(|value| *value = 0.0);
        }
    });
}

fn run_group(
    sections: &[Biquad; GROUP],
    mut states: [[[f64; 2]; 2]; GROUP],
    frames: &mut [[f64; 2]],
) -> [[[f64; 2]; 2]; GROUP] {
    for frame in frames {
        let mut x = *frame;
        for (Biquad { b, a }, [first, second]) in sections.iter().zip(&mut states) {
            for side in 0..2 {
                let y = b[0] * x[side] + first[side];
                first[side] = (b[1] * x[side] + second[side]) - a[0] * y;
                second[side] = b[2] * x[side] - a[1] * y;
                x[side] = y;
            }
        }
        *frame = x;
    }
    states
}
