//! Makes a model's input from a clean clip, with a room, noise and a codec.

use consort_augment::{BackgroundNoise, Mp3, RoomResponse};
use consort_data::Key;
use consort_job::Result;
use ndarray::Array2;

use super::{Codec, Config, augmenter::DrawLog, dataset::MIXTURE, storage::Storage};

pub(super) struct Degrader {
    noise: Option<BackgroundNoise>,
    rooms: Option<RoomResponse>,
    codec: Option<Mp3>,
    room_probability: f64,
    keeps_room: bool,
}

impl Degrader {
    pub(super) fn open(config: &Config, storage: &Storage) -> Result<Self> {
        let settings = &config.degrade;
        let open = |paths: &[_]| {
            (!paths.is_empty())
                .then(|| storage.recordings(paths, config.audio.format()))
                .transpose()
        };
        let snr_db = settings.snr_min_db..=settings.snr_max_db;
        let noise =
            open(&settings.noise)?.map(|noise| BackgroundNoise::new(noise, snr_db)).transpose()?;
        let bitrates = settings.bitrate_min_kbps..=settings.bitrate_max_kbps;
        let codec = settings
            .codec
            .map(|Codec::Mp3| Mp3::constant_bitrate(config.audio.sample_rate, bitrates))
            .transpose()?;
        Ok(Self {
            rooms: open(&settings.rooms)?.map(RoomResponse::new).transpose()?,
            room_probability: settings
                .room_probability
                .unwrap_or(if noise.is_some() || codec.is_some() { 0.5 } else { 1.0 }),
            keeps_room: settings.keep_room,
            noise,
            codec,
        })
    }

    /// Returns the input for `target`, which gets the room too if the model is to keep it.
    pub(super) fn apply(
        &self,
        key: Key,
        target: &mut Array2<f32>,
        log: &mut DrawLog,
    ) -> Result<Array2<f32>> {
        let mut input = target.clone();
        let has_room =
            (key.stage("has_room").value() as f64) < self.room_probability * u64::MAX as f64;
        if let Some(rooms) = self.rooms.as_ref().filter(|_| has_room) {
            log.apply(("room", rooms), MIXTURE, key, &mut input)?;
        }
        if self.keeps_room {
            target.assign(&input);
        }
        self.noise
            .iter()
            .try_for_each(|noise| log.apply(("noise", noise), MIXTURE, key, &mut input))?;
        self.codec
            .iter()
            .try_for_each(|codec| log.apply(("codec", codec), MIXTURE, key, &mut input))?;
        Ok(input)
    }
}
