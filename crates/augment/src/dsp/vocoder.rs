//! A phase vocoder: changes speed and keeps pitch.
//!
//! Each output STFT frame is an input frame with its bins' phases rotated, equally in all channels to keep the stereo
//! image. The first pass makes a draft signal, with rotations that continue the previous frame's phases. All bins
//! around a spectral peak share one rotation (Laroche and Dolson's identity phase locking). At an onset the rotations
//! are a pure delay instead, which keeps the attack's shape and timing. The second pass is one Griffin-Lim iteration:
//! it combines the input's magnitudes with the phases of the draft's STFT.

use ndarray::Array2;
use rustfft::num_complex::Complex32;

use super::paired_stft::{PairedStft, Spectrum};
use super::{channels, energy, gain_between, vectorized};

const WINDOW_SECS: f64 = 0.046;
/// How many STFT frames overlap each sample.
const OVERLAP: usize = 4;
/// A frame has an onset if, in at least `ONSET_SHARE` of its bins, the power is `ONSET_RISE` times that a hop earlier.
const ONSET_RISE: f32 = 4.0;
const ONSET_SHARE: f32 = 0.35;
/// The bins between two local minima (valleys) form a peak if `mean power > PROMINENCE * valley power`.
const PROMINENCE: f32 = 1.25;

/// Returns `frames` samples per channel, where sample `n` sounds like the input at `n * speed`.
///
/// `sample_rate` only sizes the window.
pub(crate) fn stretch(
    audio: &mut Array2<f32>,
    sample_rate: f64,
    speed: f64,
    frames: usize,
) -> Array2<f32> {
    let mut result = Array2::zeros((audio.nrows(), frames));
    if audio.is_empty() || result.is_empty() {
        return result;
    }
    let mut draft = Array2::zeros(result.dim());
    let (sources, mut drafts) = (channels(audio), channels(&mut draft));
    let mut targets = channels(&mut result);

    let size = fast_size(WINDOW_SECS * sample_rate);
    let (mut stft, bins) = (PairedStft::new(size, OVERLAP), size / 2 + 1);
    let mut phases = Phases::new(bins, speed);
    let (half, hop) = ((size / 2) as isize, (size / OVERLAP) as isize);
    // The second pass runs `OVERLAP - 1` frames behind, where the draft is complete, so keep the recent input spectra.
    let mut spectra = vec![vec![Complex32::ZERO; bins]; sources.len().next_multiple_of(2)];
    let mut recent = vec![spectra.clone(); OVERLAP];
    let mut agreement = vec![Complex32::ZERO; bins];
    let lag = size as isize - hop;
    vectorized(
        #[inline(always)]
        || {
            for start in (-lag..frames as isize + lag).step_by(size / OVERLAP) {
                let from = ((start + half) as f64 * speed).round() as isize - half;
                recent.rotate_right(1);
                phases.begin_frame();
                stft.analyse(&sources, from - hop, &mut spectra);
                for (frame_before, hop_before) in recent[1].iter().zip(&spectra) {
                    phases.add_earlier(frame_before, hop_before);
                }
                stft.analyse(&sources, from, &mut recent[0]);
                let rotations = phases.rotations(&recent[0]);
                stft.add_rotated(&recent[0], rotations, &mut drafts, start);
                if start < 0 {
                    continue;
                }

                let oldest = &recent[OVERLAP - 1];
                agreement.fill(Complex32::ZERO);
                stft.analyse(&drafts, start - lag, &mut spectra);
                for (draft, spectrum) in spectra.iter().zip(oldest) {
                    add_correlation(&mut agreement, draft, spectrum);
                }
                agreement.iter_mut().for_each(|bin| *bin = unit_phasor(*bin));
                stft.add_rotated(oldest, &agreement, &mut targets, start - lag);
            }
        },
    );

    // Overlapping frames of noise partly cancel, so restore the lost energy.
    let used = ((frames as f64 * speed).ceil() as usize).min(sources[0].len());
    let wanted = sources.iter().map(|source| energy(&source[..used])).sum::<f64>() / speed;
    let found = targets.iter().map(|target| energy(target)).sum();
    result *= gain_between(found, wanted).clamp(0.8, 1.25);
    result
}

/// The nearest fast FFT size: 4, 5, 6 or 7 times a power of two.
fn fast_size(wanted: f64) -> usize {
    let wanted = wanted.max(32.0);
    let unit = 1 << ((wanted as usize).ilog2() - 2);
    (wanted / unit as f64).round() as usize * unit
}

/// `value` scaled to magnitude 1, or 1 (no rotation) if it is too small, too large or NaN.
#[inline(always)]
fn unit_phasor(value: Complex32) -> Complex32 {
    let square = value.norm_sqr();
    let (is_usable, scale) = ((square > 1e-36) & (square < f32::MAX), 1.0 / square.sqrt());
    let part = |part: f32, otherwise| if is_usable { part * scale } else { otherwise };
    Complex32::new(part(value.re, 1.0), part(value.im, 0.0))
}

/// Adds `to * conj(from)` to each bin. Its angle is the rotation that turns `from` into `to`.
#[inline(always)]
fn add_correlation(sums: &mut [Complex32], to: &[Complex32], from: &[Complex32]) {
    sums.iter_mut().zip(to.iter().zip(from)).for_each(|(sum, (to, from))| *sum += to * from.conj());
}

#[inline(always)]
fn add_power(sums: &mut [f32], spectrum: &[Complex32]) {
    sums.iter_mut().zip(spectrum).for_each(|(sum, bin)| *sum += bin.norm_sqr());
}

/// Tracks the first pass's phase rotations from frame to frame. `drift` and the powers are summed over the channels.
struct Phases {
    speed: f32,
    rotations: Spectrum,
    /// `previous_frame * conj(input one hop before this frame)`. Its angle is the phase jump that stretching causes.
    drift: Spectrum,
    power: Vec<f32>,
    /// The power of the input one hop before this frame.
    earlier_power: Vec<f32>,
    /// The rotations that move this frame's onset to its stretched position.
    delay: Spectrum,
    /// The bins from one local minimum of the power up to the next are a *run*. This is 0 for a run's first bin, and all
    /// ones for the others.
    continues: Vec<u32>,
    /// Each bin's run.
    run_of: Vec<u32>,
    /// Each run's last bin, and its sums of the power, the earlier power and the drift's two parts.
    runs: Vec<(usize, [f32; 4])>,
    /// Each run's summed drift if it is a peak, and otherwise zero, which leaves each bin its own.
    shared: Spectrum,
}

impl Phases {
    fn new(bins: usize, speed: f64) -> Self {
        Self {
            speed: speed as f32,
            rotations: vec![Complex32::ONE; bins],
            drift: vec![Complex32::ZERO; bins],
            power: vec![0.0; bins],
            earlier_power: vec![0.0; bins],
            delay: vec![Complex32::ONE; bins],
            continues: vec![u32::MAX; bins],
            run_of: vec![0; bins],
            runs: vec![(0, [0.0; 4]); bins],
            shared: vec![Complex32::ZERO; bins],
        }
    }

    fn begin_frame(&mut self) {
        self.power.fill(0.0);
        self.earlier_power.fill(0.0);
        self.drift.fill(Complex32::ZERO);
    }

    #[inline(always)]
    fn add_earlier(&mut self, frame_before: &[Complex32], hop_before: &[Complex32]) {
        add_power(&mut self.earlier_power, hop_before);
        add_correlation(&mut self.drift, frame_before, hop_before);
    }

    #[inline(always)]
    fn rotations(&mut self, spectra: &[Spectrum]) -> &[Complex32] {
        for spectrum in spectra {
            add_power(&mut self.power, spectrum);
        }
        self.drift.iter_mut().zip(&self.rotations).for_each(|(drift, rotation)| *drift *= rotation);
        let has_onset = self.find_onset(spectra);

        // Nothing here branches on a run's length or kind, which are too irregular for the branch predictor. The masks
        // have a loop of their own, since the compiler turns a mask that it has just computed into a branch.
        for (mask, [before, power, after]) in
            self.continues[1..].iter_mut().zip(self.power.array_windows())
        {
            *mask = if (power < before) & (power <= after) { 0 } else { u32::MAX };
        }
        let (mut run, mut totals) = (0, [0f32; 4]);
        let terms = self.power.iter().zip(&self.earlier_power).zip(&self.drift);
        for (bin, ((&mask, run_of), ((&power, &earlier), drift))) in
            self.continues.iter().zip(&mut self.run_of).zip(terms).enumerate()
        {
            run += !mask & 1;
            for (total, term) in totals.iter_mut().zip([power, earlier, drift.re, drift.im]) {
                *total = f32::from_bits(total.to_bits() & mask) + term;
            }
            (*run_of, self.runs[run as usize]) = (run, (bin, totals));
        }
        let mut first = 0;
        for (shared, &(last, [power, earlier, re, im])) in
            self.shared.iter_mut().zip(&self.runs[..=run as usize])
        {
            let valley = self.power[first].min(self.power[last]);
            let is_peak = power > PROMINENCE * valley * (last + 1 - first) as f32;
            *shared = [Complex32::ZERO, Complex32::new(re, im)][usize::from(is_peak)];
            if has_onset && power > ONSET_RISE * earlier {
                self.drift[first..=last].copy_from_slice(&self.delay[first..=last]);
                *shared = Complex32::ZERO;
            }
            first = last + 1;
        }
        for (rotation, &run) in self.rotations.iter_mut().zip(&self.run_of) {
            *rotation = self.shared[run as usize];
        }
        for (rotation, &own) in self.rotations.iter_mut().zip(&self.drift) {
            let is_own = (rotation.re == 0.0) & (rotation.im == 0.0);
            *rotation = unit_phasor(*rotation + own * f32::from(is_own));
        }
        &self.rotations
    }

    /// Whether the frame has an onset. If so, sets `delay`.
    #[inline(always)]
    fn find_onset(&mut self, spectra: &[Spectrum]) -> bool {
        let powers = self.power.iter().zip(&self.earlier_power);
        let rises = powers.map(|(now, earlier)| *now > ONSET_RISE * earlier);
        let rising = rises.clone().map(u32::from).sum::<u32>();
        if (rising as f32) < ONSET_SHARE * self.power.len() as f32 {
            return false;
        }
        // The phase's slope over frequency tells the onset's distance from the window's centre.
        let mut slope = Complex32::ZERO;
        for spectrum in spectra {
            for ((pair, power), rises) in spectrum.windows(2).zip(&self.power).zip(rises.clone()) {
                if rises {
                    slope -= pair[1] * pair[0].conj() / (pair[1].norm_sqr() + power);
                }
            }
        }
        let step = Complex32::cis(unit_phasor(slope).arg() * (1.0 / self.speed - 1.0));
        let mut rotation = Complex32::ONE;
        for bin in &mut self.delay {
            *bin = rotation;
            rotation *= step;
        }
        true
    }
}
