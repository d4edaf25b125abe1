//! Fetching memory ahead of its use, so that a product's arithmetic hides the wait.

use super::matrix::Matrix;

/// The floats of a cache line.
pub(super) const LINE: usize = 16;

/// An address within a cache line. It is never read, so it may point anywhere.
pub(super) type Line = *const f32;

/// Into the nearest cache.
#[inline(always)]
pub(super) fn fetch_near(line: Line) {
    // SAFETY: a prefetch of any address is harmless.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
    }
    let _ = line;
}

/// Into the second cache.
#[inline(always)]
pub(super) fn fetch(line: Line) {
    // SAFETY: a prefetch of any address is harmless.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.cast());
    }
    let _ = line;
}

/// The lines that a kernel will need next, for a product to fetch a few at a time.
#[derive(Default)]
pub(super) struct Upcoming(pub(super) Vec<Line>);

impl Upcoming {
    /// `rows` runs of `len` elements, `pitch` apart.
    pub(super) fn add_runs(&mut self, start: Line, [rows, len]: [usize; 2], pitch: usize) {
        self.0.reserve(rows * (len / LINE + 2));
        for row in 0..rows {
            let start = start.wrapping_add(row * pitch);
            let lines = (start.addr() / size_of::<f32>() % LINE + len).div_ceil(LINE);
            self.0.extend((0..lines).map(|line| start.wrapping_add(line * LINE)));
        }
    }

    pub(super) fn add(&mut self, matrix: Matrix) {
        let matrix = if matrix.has_contiguous_rows() { matrix } else { matrix.transposed() };
        self.add_runs(matrix.as_ptr(), matrix.size(), matrix.strides()[0]);
    }

    /// One of `parts` equal shares.
    pub(super) fn share(&self, part: usize, parts: usize) -> &[Line] {
        share(&self.0, part, parts)
    }
}

pub(super) fn share(lines: &[Line], part: usize, parts: usize) -> &[Line] {
    &lines[lines.len() * part / parts..lines.len() * (part + 1) / parts]
}
