//! What it takes, for each codec, to decode from the middle of a file and get the same samples.

use std::collections::VecDeque;
use std::ops::Range;

use symphonia::core::codecs::audio::AudioCodecId;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_FLAC, CODEC_ID_MP3, CODEC_ID_VORBIS};
use symphonia::core::packet::Packet;

const VORBIS_MAX_PACKET_FRAMES: i64 = 4096;
const OGG_MAX_PAGE_PACKETS: i64 = 255;
/// How far back an MP3 frame's data may begin, in the bodies of earlier frames.
const MP3_RESERVOIR_BYTES: usize = 511;
/// Header, checksum and side information: the most of a frame that is not its body.
const MP3_OVERHEAD_BYTES: usize = 38;
/// Frames that fill the transform's overlap and then the synthesis filter.
const MP3_WARM_UP_PACKETS: usize = 2;

/// The codecs whose positions and pre-roll differ.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Codec {
    Pcm,
    Flac,
    Vorbis,
    Mp3 { packet_frames: i64 },
}

impl Codec {
    /// Classifies a codec that has a decoder.
    pub(super) fn new(id: AudioCodecId, sample_rate: u32) -> Self {
        match id {
            CODEC_ID_FLAC => Self::Flac,
            CODEC_ID_VORBIS => Self::Vorbis,
            CODEC_ID_MP3 if sample_rate >= 32_000 => Self::Mp3 { packet_frames: 1152 },
            CODEC_ID_MP3 => Self::Mp3 { packet_frames: 576 },
            _ => Self::Pcm,
        }
    }

    /// Where the container says that `packet`'s frames lie. Codec delay is before 0.
    pub(super) fn stamped_span(self, packet: &Packet) -> Range<i64> {
        let pts = packet.pts;
        match self {
            // Symphonia trims MP3 by a length that may be a guess from the bit rate.
            Self::Mp3 { packet_frames } => pts.get()..pts.get().saturating_add(packet_frames),
            _ => {
                let start = pts.saturating_add(packet.trim_start);
                start.get()..start.saturating_add(packet.dur).saturating_add(packet.trim_end).get()
            }
        }
    }

    /// Where to seek in order to reach `timestamp`, or `None` to walk there from the start.
    pub(super) fn seek_target(self, timestamp: i64, stream_end: i64) -> Option<i64> {
        let target = match self {
            Self::Pcm | Self::Flac => timestamp,
            // A seek can land two packets late. And it counts back from the end of the page that it
            // lands on, which is wrong on the last page, whose end is trimmed: stay before that.
            Self::Vorbis => timestamp
                .min(stream_end.saturating_sub(OGG_MAX_PAGE_PACKETS * VORBIS_MAX_PACKET_FRAMES))
                .saturating_sub(2 * VORBIS_MAX_PACKET_FRAMES),
            // MP3 has no timestamps: an exact seek walks the frames as well, but trips over junk.
            Self::Mp3 { .. } => 0,
        };
        (target > 0).then_some(target)
    }

    /// The most packets that [`pre_roll_packets`](Self::pre_roll_packets) can ask for.
    pub(super) fn max_pre_roll_packets(self) -> usize {
        match self {
            Self::Pcm | Self::Flac => 0,
            Self::Vorbis => 1,
            Self::Mp3 { .. } => MP3_WARM_UP_PACKETS + MP3_RESERVOIR_BYTES,
        }
    }

    /// How many of the `earlier` packets a fresh decoder must see to get the next one right.
    pub(super) fn pre_roll_packets(self, earlier: &VecDeque<Packet>) -> usize {
        let Self::Mp3 { .. } = self else { return earlier.len() };
        let mut reservoir_bytes = 0;
        let reservoir = earlier.iter().rev().skip(MP3_WARM_UP_PACKETS).take_while(|packet| {
            let is_needed = reservoir_bytes < MP3_RESERVOIR_BYTES;
            reservoir_bytes += packet.data.len().saturating_sub(MP3_OVERHEAD_BYTES).max(1);
            is_needed
        });
        (reservoir.count() + MP3_WARM_UP_PACKETS).min(earlier.len())
    }
}
