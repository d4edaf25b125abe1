//! Mel filter banks, matching librosa's and torchaudio's defaults.

/// Slaney's mel scale is linear up to this frequency, and logarithmic above.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;

/// librosa's default mel filters (Slaney scale, equal area) from 0 Hz to Nyquist, `[bands][n_fft / 2 + 1]`.
pub fn filter_bank(sample_rate: u32, n_fft: usize, bands: usize) -> Vec<Vec<f32>> {
    filter_bank_within(sample_rate, n_fft, bands, [0.0, f64::from(sample_rate) / 2.0])
}

/// [`filter_bank`] between the two frequencies of `range`, in hertz.
pub(crate) fn filter_bank_within(
    sample_rate: u32,
    n_fft: usize,
    bands: usize,
    range: [f64; 2],
) -> Vec<Vec<f32>> {
    triangles(sample_rate, n_fft, (bands, range), [mels, hertz], |width| 2.0 / width)
}

/// torchaudio's default mel filters (HTK scale, equal height) from 0 Hz to Nyquist.
pub(crate) fn htk_filter_bank(sample_rate: u32, n_fft: usize, bands: usize) -> Vec<Vec<f32>> {
    let scale: [fn(f64) -> f64; 2] =
        [|hertz| (hertz / 700.0).ln_1p(), |mels| 700.0 * mels.exp_m1()];
    triangles(sample_rate, n_fft, (bands, [0.0, f64::from(sample_rate) / 2.0]), scale, |_| 1.0)
}

fn triangles(
    sample_rate: u32,
    n_fft: usize,
    (bands, range): (usize, [f64; 2]),
    [mels, hertz]: [fn(f64) -> f64; 2],
    peak: fn(f64) -> f64,
) -> Vec<Vec<f32>> {
    let rate = f64::from(sample_rate);
    let [first_mels, last_mels] = range.map(mels);
    let step_mels = (last_mels - first_mels) / (bands + 1) as f64;
    let edges =
        Vec::from_iter((0..bands + 2).map(|edge| hertz(first_mels + edge as f64 * step_mels)));
    let filter = |&[low, centre, high]: &[f64; 3]| {
        let weight = |bin: usize| {
            let at = bin as f64 * rate / n_fft as f64;
            let height = f64::min((at - low) / (centre - low), (high - at) / (high - centre));
            (height.max(0.0) * peak(high - low)) as f32
        };
        (0..=n_fft / 2).map(weight).collect()
    };
    edges.array_windows().map(filter).collect()
}

/// Above the knee, 27 mels multiply the frequency by 6.4.
fn log_step() -> f64 {
    6.4f64.ln() / 27.0
}

fn mels(hertz: f64) -> f64 {
    let ratio = hertz / KNEE_HERTZ;
    if ratio < 1.0 { KNEE_MELS * ratio } else { KNEE_MELS + ratio.ln() / log_step() }
}

fn hertz(mels: f64) -> f64 {
    let above = mels - KNEE_MELS;
    KNEE_HERTZ * if above < 0.0 { mels / KNEE_MELS } else { (above * log_step()).exp() }
}
