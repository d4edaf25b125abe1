//! Every effect that a key can name, in the order in which they apply.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::pipeline::AnyTransform;
use crate::*;

type Range = RangeInclusive<f32>;

/// A key that holds a probability, and how to make its transform.
pub(super) struct Effect {
    pub(super) key: &'static str,
    pub(super) ranges: &'static [Ranged],
    pub(super) build: Build,
}

/// The end of a range's two keys with `*` for `min` or `max`, the transform's name for the
/// parameter, and the range that upstream ships.
pub(super) struct Ranged(pub(super) &'static str, pub(super) &'static str, pub(super) Range);

pub(super) enum Build {
    Plain(fn(&Inputs) -> Built),
    /// Also has a key that ends in `_backend`, whose value does not matter.
    Codec(fn(&Inputs) -> Built),
    /// Also has a key that ends in `_path`.
    Recorded(fn(&Inputs, Arc<dyn Recordings>) -> Built),
}

pub(super) struct Inputs {
    pub(super) rate: u32,
    pub(super) ranges: Vec<Range>,
}

pub(super) type Built = Result<Arc<dyn AnyTransform>>;

impl Inputs {
    fn range(&self, index: usize) -> Range {
        self.ranges[index].clone()
    }

    /// The ranges after the first.
    fn sweep(&self) -> SweepRanges {
        let [rate_hz, depth, feedback, mix] = [1, 2, 3, 4].map(|index| self.range(index));
        SweepRanges { rate_hz, depth, feedback, mix }
    }

    fn band(&self, shape: BandShape) -> Built {
        any(EqBand::new(self.rate, shape, self.range(0), self.range(1), self.range(2))?)
    }
}

fn any(transform: impl Transform + 'static) -> Built {
    Ok(Arc::new(transform))
}

const fn plain(
    key: &'static str,
    ranges: &'static [Ranged],
    build: fn(&Inputs) -> Built,
) -> Effect {
    Effect { key, ranges, build: Build::Plain(build) }
}

const DEPTH: Ranged = Ranged("depth_*", "depth", 0.25..=0.95);
const FEEDBACK: Ranged = Ranged("feedback_*", "feedback", 0.0..=0.5);
const MIX: Ranged = Ranged("mix_*", "mix", 0.1..=0.9);
const ROLLOFF: Ranged = Ranged("*_rolloff", "rolloff_db", 12.0..=24.0);
const BAND: &[Ranged] = &[
    Ranged("*_center_freq", "frequency_hz", 200.0..=4000.0),
    Ranged("*_bandwidth_fraction", "bandwidth_fraction", 0.5..=1.99),
    ROLLOFF,
];
const SHELF_GAIN: Ranged = Ranged("*_gain_db", "gain_db", -18.0..=18.0);
const SHELF_Q: Ranged = Ranged("*_q", "q", 0.1..=0.999);

pub(super) const ON_MIXTURE: &[Effect] = &[Effect {
    key: "mp3_compression_on_mixture",
    ranges: &[Ranged("bitrate_*", "bitrate_kbps", 32.0..=320.0)],
    build: Build::Codec(|it| any(Mp3::constant_bitrate(it.rate, it.range(0))?)),
}];

pub(super) const ON_STEMS: &[Effect] = &[
    plain("channel_shuffle", &[], |_| any(ChannelSwap)),
    plain("random_inverse", &[], |_| any(Reverse)),
    plain("random_polarity", &[], |_| any(Polarity)),
    plain("pitch_shift", &[Ranged("*_semitones", "semitones", -5.0..=5.0)], |it| {
        any(PitchShift::new(it.rate, it.range(0))?)
    }),
    plain("seven_band_parametric_eq", &[Ranged("*_gain_db", "gain_db", -9.0..=9.0)], |it| {
        any(SevenBandEq::new(it.rate, it.range(0))?)
    }),
    plain("tanh_distortion", &[Ranged("*", "amount", 0.1..=0.7)], |it| {
        any(TanhDistortion::new(it.range(0))?)
    }),
    Effect {
        key: "mp3_compression",
        ranges: &[Ranged("*_bitrate", "bitrate_kbps", 32.0..=320.0)],
        build: Build::Codec(|it| any(Mp3::constant_bitrate(it.rate, it.range(0))?)),
    },
    plain("gaussian_noise", &[Ranged("*_amplitude", "amplitude", 0.001..=0.015)], |it| {
        any(GaussianNoise::new(it.range(0))?)
    }),
    plain("time_stretch", &[Ranged("*_rate", "rate", 0.8..=1.25)], |it| {
        any(TimeStretch::new(it.rate, it.range(0))?)
    }),
    plain(
        "pedalboard_reverb",
        &[
            Ranged("room_size_*", "room_size", 0.1..=0.9),
            Ranged("damping_*", "damping", 0.1..=0.9),
            Ranged("wet_level_*", "wet_level", 0.1..=0.9),
            Ranged("dry_level_*", "dry_level", 0.1..=0.9),
            Ranged("width_*", "width", 0.9..=1.0),
        ],
        |it| {
            let [room_size, damping, wet_level, dry_level, width] =
                std::array::from_fn(|index| it.range(index));
            any(Reverb::new(
                it.rate,
                ReverbRanges { room_size, damping, wet_level, dry_level, width },
            )?)
        },
    ),
    plain(
        "pedalboard_chorus",
        &[
            Ranged("centre_delay_ms_*", "center_delay_ms", 3.0..=10.0),
            Ranged("rate_hz_*", "rate_hz", 1.0..=7.0),
            DEPTH,
            FEEDBACK,
            MIX,
        ],
        |it| any(Chorus::new(it.rate, it.range(0), it.sweep())?),
    ),
    plain(
        "pedalboard_phazer",
        &[
            Ranged("centre_frequency_hz_*", "center_hz", 200.0..=12000.0),
            Ranged("rate_hz_*", "rate_hz", 1.0..=10.0),
            DEPTH,
            FEEDBACK,
            MIX,
        ],
        |it| any(Phaser::new(it.rate, it.range(0), it.sweep())?),
    ),
    plain("pedalboard_distortion", &[Ranged("drive_db_*", "drive_db", 1.0..=25.0)], |it| {
        any(Drive::new(it.range(0))?)
    }),
    plain("pedalboard_pitch_shift", &[Ranged("semitones_*", "semitones", -7.0..=7.0)], |it| {
        any(PitchShift::new(it.rate, it.range(0))?)
    }),
    plain(
        "pedalboard_resample",
        &[Ranged("target_sample_rate_*", "target_sample_rate", 4000.0..=44100.0)],
        |it| any(Resample::new(it.rate, it.range(0))?),
    ),
    plain("pedalboard_bitcrash", &[Ranged("bit_depth_*", "bit_depth", 4.0..=16.0)], |it| {
        any(BitCrush::new(it.range(0))?)
    }),
    plain(
        "pedalboard_mp3_compressor",
        &[Ranged("pedalboard_mp3_compressor_*", "vbr_quality", 0.0..=9.999)],
        |it| any(Mp3::variable_bitrate(it.rate, it.range(0))?),
    ),
    // MSST lacks the rest. Their ranges are audiomentations' defaults.
    Effect {
        key: "room_response",
        ranges: &[],
        build: Build::Recorded(|_, responses| any(RoomResponse::new(responses)?)),
    },
    Effect {
        key: "background_noise",
        ranges: &[Ranged("*_snr_db", "snr_db", 3.0..=30.0)],
        build: Build::Recorded(|it, noises| any(BackgroundNoise::new(noises, it.range(0))?)),
    },
    plain(
        "low_pass_filter",
        &[Ranged("*_cutoff_freq", "frequency_hz", 150.0..=7500.0), ROLLOFF],
        |it| any(Filter::low_pass(it.rate, it.range(0), it.range(1))?),
    ),
    plain(
        "high_pass_filter",
        &[Ranged("*_cutoff_freq", "frequency_hz", 20.0..=2400.0), ROLLOFF],
        |it| any(Filter::high_pass(it.rate, it.range(0), it.range(1))?),
    ),
    plain("band_pass_filter", BAND, |it| {
        any(Filter::band_pass(it.rate, it.range(0), it.range(1), it.range(2))?)
    }),
    plain("band_stop_filter", BAND, |it| {
        any(Filter::band_stop(it.rate, it.range(0), it.range(1), it.range(2))?)
    }),
    plain(
        "low_shelf_filter",
        &[Ranged("*_center_freq", "center_hz", 50.0..=4000.0), SHELF_GAIN, SHELF_Q],
        |it| it.band(BandShape::LowShelf),
    ),
    plain(
        "peaking_filter",
        &[
            Ranged("*_center_freq", "center_hz", 50.0..=7500.0),
            Ranged("*_gain_db", "gain_db", -24.0..=24.0),
            Ranged("*_q", "q", 0.5..=5.0),
        ],
        |it| it.band(BandShape::Peak),
    ),
    plain(
        "high_shelf_filter",
        &[Ranged("*_center_freq", "center_hz", 300.0..=7500.0), SHELF_GAIN, SHELF_Q],
        |it| it.band(BandShape::HighShelf),
    ),
];
