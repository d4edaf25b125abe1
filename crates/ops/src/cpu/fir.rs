//! CPU kernel for FIR filtering, by FFT overlap-save.

use candle_core::{D, Result, Tensor};
use realfft::RealFftPlanner;

use super::buffer::{read, tensor};
use crate::tasks;

const PLANNED: &str = "the plan made these buffers";

/// Samples `delay..delay + len` of each row's full convolution.
pub(crate) fn convolve(signal: &Tensor, taps: &[f32], delay: usize, len: usize) -> Result<Tensor> {
    let (samples, history) = (signal.dim(D::Minus1)?, taps.len() - 1);
    let n_fft = (4 * taps.len()).next_power_of_two();
    let mut planner = RealFftPlanner::new();
    let (forward, inverse) = (planner.plan_fft_forward(n_fft), planner.plan_fft_inverse(n_fft));
    let (mut padded, mut response) = (forward.make_input_vec(), forward.make_output_vec());
    padded.iter_mut().zip(taps).for_each(|(to, tap)| *to = tap / n_fft as f32);
    forward.process(&mut padded, &mut response).expect(PLANNED);

    let fill_block = |row: &[f32], start: usize, block: &mut [f32]| {
        let (mut frame, mut spectrum) = (forward.make_input_vec(), forward.make_output_vec());
        let known = row.get(start.saturating_sub(history)..).unwrap_or_default();
        let places = frame[history.saturating_sub(start)..].iter_mut();
        places.zip(known).for_each(|(to, sample)| *to = *sample);
        forward.process(&mut frame, &mut spectrum).expect(PLANNED);
        spectrum.iter_mut().zip(&response).for_each(|(value, gain)| *value *= gain);
        // The inverse real FFT rejects complex DC and Nyquist bins, and a NaN input makes their imaginary parts NaN.
        (spectrum[0].im, spectrum[n_fft / 2].im) = (0.0, 0.0);
        inverse.process(&mut spectrum, &mut frame).expect(PLANNED);
        block.copy_from_slice(&frame[history..][..block.len()]);
    };
    let (mut output, step) = (vec![0.0; signal.elem_count() / samples * len], n_fft - history);
    read([signal], |[signal]| {
        tasks::map(output.chunks_mut(len).zip(signal.chunks(samples)), |(filtered, row)| {
            let blocks = filtered.chunks_mut(step).enumerate();
            tasks::map(blocks, |(index, block)| fill_block(row, delay + index * step, block));
        });
    })?;
    tensor(output, [&signal.dims()[..signal.rank() - 1], &[len]].concat())
}
