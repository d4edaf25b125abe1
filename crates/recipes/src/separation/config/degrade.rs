//! The `degrade` section, which makes the inputs of the layout `clips`.

use std::path::PathBuf;

use consort_job::config::section;
use serde::{Deserialize, Serialize};

use super::check::{BadSetting, within};

/// A lossy audio codec.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Codec {
    /// MP3 at a constant bitrate, through LAME.
    Mp3,
}

section! {
    /// The `degrade` section: how a clean clip is turned into a model's input.
    DegradeConfig {
        /// Files or folders of noise to add to clean clips. `--noise` sets this key.
        noise: Vec<PathBuf> = Vec::new(),
        /// Lowest signal-to-noise ratio of the added noise, in dB, from -100 to `snr_max_db`.
        snr_min_db: f32 = 0.0,
        /// Highest signal-to-noise ratio of the added noise, in dB, up to 200.
        snr_max_db: f32 = 20.0,
        /// Files or folders of room impulse responses to convolve clean clips with. `--rooms` sets this key.
        rooms: Vec<PathBuf> = Vec::new(),
        /// Probability that a clip gets a room, from 0 to 1. Unset, 0.5 if there is noise or a codec too, and otherwise 1.
        room_probability: Option<f64> = None,
        /// Whether the target keeps the room's reverb, so that the model removes only the noise.
        keep_room: bool = false,
        /// The codec that a clip goes through last: `mp3`. `--codec` sets this key. Unset, none.
        codec: Option<Codec> = None,
        /// Lowest bitrate of the codec, in kbit/s, from 8 to `bitrate_max_kbps`. Each clip draws a standard bitrate.
        bitrate_min_kbps: f32 = 24.0,
        /// Highest bitrate of the codec, in kbit/s, up to 320.
        bitrate_max_kbps: f32 = 128.0,
    }
}

impl DegradeConfig {
    pub(crate) fn is_used(&self) -> bool {
        !self.noise.is_empty() || !self.rooms.is_empty() || self.codec.is_some()
    }

    pub(super) fn check(&self) -> Result<(), BadSetting> {
        within("degrade.snr_max_db", self.snr_max_db, -100.0..=200.0)?;
        within("degrade.snr_min_db", self.snr_min_db, -100.0..=self.snr_max_db)?;
        within("degrade.bitrate_max_kbps", self.bitrate_max_kbps, 8.0..=320.0)?;
        within("degrade.bitrate_min_kbps", self.bitrate_min_kbps, 8.0..=self.bitrate_max_kbps)?;
        within("degrade.room_probability", self.room_probability.unwrap_or(0.0), 0.0..=1.0)
    }
}
