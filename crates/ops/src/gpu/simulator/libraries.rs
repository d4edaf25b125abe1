//! What NVIDIA's documentation says that its libraries compute from their descriptors, and refuse.
//!
//! Each function is unsafe to call unless its addresses hold all that its descriptor describes.

use std::slice;

use candle_core::{Error, Result};
use realfft::{RealFftPlanner, num_complex::Complex};

use crate::{
    gpu::{
        backend::Address,
        descriptors::{Convolution, Direction, Factors, Fft, Gemm},
    },
    refuse,
};

/// Tensor cores ignore the last 13 bits.
fn as_tf32(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & !0x1fff)
}

pub(super) unsafe fn multiply(gemm: &Gemm, addresses: [Address; 3]) -> Result<()> {
    let Gemm { transposes, m, n, k, leading, strides, batch, beta, factors } = *gemm;
    let stored_rows = [if transposes[0] { k } else { m }, if transposes[1] { n } else { k }, m];
    if (0..3).any(|index| leading[index] < stored_rows[index].max(1)) {
        refuse!("CUBLAS_STATUS_INVALID_VALUE: {gemm:?}");
    }
    let place = |operand: usize, matrix: i32, row: i32, column: i32| {
        let is_transposed = transposes.get(operand) == Some(&true);
        let (row, column) = if is_transposed { (column, row) } else { (row, column) };
        (i64::from(matrix) * strides[operand] + i64::from(row + column * leading[operand])) as usize
    };
    // SAFETY: the caller's.
    let factor = |operand: usize, place: usize| unsafe {
        match (factors, addresses[operand]) {
            (Factors::F32, start) => *(start as *const f32).add(place),
            (Factors::Tf32, start) => as_tf32(*(start as *const f32).add(place)),
            (Factors::Bf16, start) => {
                f32::from_bits(u32::from(*(start as *const u16).add(place)) << 16)
            }
        }
    };
    for matrix in 0..batch {
        let lines = |operand: usize, count: i32| {
            let at = |line, depth| if operand == 0 { (line, depth) } else { (depth, line) };
            let places = (0..count).flat_map(|line| (0..k).map(move |depth| at(line, depth)));
            Vec::from_iter(
                places.map(|(row, column)| factor(operand, place(operand, matrix, row, column))),
            )
        };
        let (rows, columns) = (lines(0, m), lines(1, n));
        for (column, right) in (0..).zip(columns.chunks(k as usize)) {
            for (row, left) in (0..).zip(rows.chunks(k as usize)) {
                let sum: f64 = left.iter().zip(right).map(|(a, b)| f64::from(a * b)).sum();
                // SAFETY: the caller's.
                let result =
                    unsafe { &mut *(addresses[2] as *mut f32).add(place(2, matrix, row, column)) };
                // With a beta of zero, what is there need not be a number.
                *result = sum as f32 + if beta == 0.0 { 0.0 } else { beta * *result };
            }
        }
    }
    Ok(())
}

pub(super) unsafe fn convolve(convolution: &Convolution, addresses: [Address; 3]) -> Result<()> {
    let Convolution { pass, dims: [x, w, y], padding, stride, dilation, groups, allows_tf32 } =
        *convolution;
    let fits = |axis: usize| {
        let room = x[2 + axis] + 2 * padding[axis] - ((w[2 + axis] - 1) * dilation[axis] + 1);
        room >= 0 && y[2 + axis] == 1 + room / stride[axis]
    };
    if [x[0], x[1], w[0]] != [y[0], w[1] * groups, y[1]]
        || w[0] % groups != 0
        || !fits(0)
        || !fits(1)
    {
        refuse!("CUDNN_STATUS_BAD_PARAM: {convolution:?}");
    }
    let (written, strides) = (pass as usize, convolution.strides());
    let len = |operand: usize| convolution.dims[operand].iter().product::<i32>() as usize;
    let [first, second] = [(written + 1) % 3, (written + 2) % 3].map(|operand| {
        // SAFETY: the caller's.
        let values =
            unsafe { slice::from_raw_parts(addresses[operand] as *const f32, len(operand)) };
        Vec::from_iter(
            values.iter().map(|&it| f64::from(if allows_tf32 { as_tf32(it) } else { it })),
        )
    });
    let mut sums = vec![0.0; len(written)];
    let grid = |rows: i32, columns: i32| {
        (0..rows).flat_map(move |row| (0..columns).map(move |it| (row, it)))
    };
    // Each pixel of the output with each tap that falls within the input.
    let mut meetings = Vec::new();
    for ((p, q), (r, s)) in
        grid(y[2], y[3]).flat_map(|pixel| grid(w[2], w[3]).map(move |tap| (pixel, tap)))
    {
        let (h, v) = (
            p * stride[0] + r * dilation[0] - padding[0],
            q * stride[1] + s * dilation[1] - padding[1],
        );
        if (0..x[2]).contains(&h) && (0..x[3]).contains(&v) {
            let pixels = [(h, v), (r, s), (p, q)];
            meetings.push(
                [0, 1, 2].map(|it| pixels[it].0 * strides[it][2] + pixels[it].1 * strides[it][3]),
            );
        }
    }
    for (n, (k, c)) in (0..x[0]).flat_map(|n| grid(w[0], w[1]).map(move |pair| (n, pair))) {
        let planes = [(n, k / (w[0] / groups) * w[1] + c), (k, c), (n, k)];
        let starts =
            [0, 1, 2].map(|it| planes[it].0 * strides[it][0] + planes[it].1 * strides[it][1]);
        for pixels in &meetings {
            let at = |turn: usize| {
                (starts[(written + turn) % 3] + pixels[(written + turn) % 3]) as usize
            };
            sums[at(0)] += first[at(1)] * second[at(2)];
        }
    }
    // SAFETY: the caller's.
    let results =
        unsafe { slice::from_raw_parts_mut(addresses[written] as *mut f32, len(written)) };
    results.iter_mut().zip(sums).for_each(|(result, sum)| *result = sum as f32);
    Ok(())
}

pub(super) unsafe fn transform(fft: &Fft, addresses: [Address; 2]) -> Result<()> {
    let (len, mut planner) = (fft.len as usize, RealFftPlanner::<f32>::new());
    let (of_frames, of_spectra) =
        if fft.direction == Direction::ToSpectra { (0, 1) } else { (1, 0) };
    for index in 0..fft.batch as usize {
        let start = |side: usize| index * fft.distances[side] as usize;
        // SAFETY: the caller's.
        let (frame, spectrum) = unsafe {
            let frame = (addresses[of_frames] as *mut f32).add(start(of_frames));
            let spectrum = (addresses[of_spectra] as *mut Complex<f32>).add(start(of_spectra));
            (
                slice::from_raw_parts_mut(frame, len),
                slice::from_raw_parts_mut(spectrum, len / 2 + 1),
            )
        };
        // realfft scales neither way, overwrites its input, and refuses outer bins that are not real.
        let outcome = match fft.direction {
            Direction::ToSpectra => planner.plan_fft_forward(len).process(frame, spectrum),
            Direction::ToFrames => planner.plan_fft_inverse(len).process(spectrum, frame),
        };
        outcome.map_err(Error::wrap)?;
    }
    Ok(())
}
