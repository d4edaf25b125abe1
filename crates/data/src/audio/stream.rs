//! One pass over a file: finding its true length, or decoding a span.

use std::collections::VecDeque;
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;

use ndarray::{ArrayView1, ArrayViewMut2, s};
use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
use symphonia::core::formats::{Track, TrackType};
use symphonia::core::packet::Packet;

use super::codec::Codec;
use super::packets::{Packets, open_reader, unreadable};
use crate::{AudioFormat, Error, Result};

/// An open file with a fresh decoder. Positions are on the container's timeline, in frames.
pub(super) struct Stream<'a> {
    path: &'a Path,
    packets: Packets<'a>,
    decoder: Box<dyn AudioDecoder>,
    track: Track,
    codec: Codec,
    pub(super) format: AudioFormat,
}

/// Where a file's audio lies on its container's timeline, without codec delay and padding.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Extent {
    /// Whether the file ends before it says that it does.
    pub(super) is_cut_short: bool,
    start: i64,
    end: i64,
    /// If not, a seek could be off by some frames, so reads count packets from the start.
    has_exact_timestamps: bool,
}

impl Extent {
    pub(super) fn frames(self) -> u64 {
        self.start.abs_diff(self.end)
    }
}

impl<'a> Stream<'a> {
    pub(super) fn open(path: &'a Path) -> Result<Self> {
        let reader = open_reader(path)?;
        let no_audio = || unreadable(path, "no audio track of a known codec");
        let track = reader.default_track(TrackType::Audio).ok_or_else(no_audio)?.clone();
        let params = track.codec_params.as_ref().and_then(|p| p.audio()).ok_or_else(no_audio)?;
        let format = AudioFormat {
            sample_rate: params.sample_rate.unwrap_or(0),
            channels: params.channels.as_ref().map_or(0, |channels| channels.count()),
        };
        format.check().map_err(|cause| unreadable(path, cause))?;
        // Delay and padding are cut by position instead, which also works after a seek.
        let options = AudioDecoderOptions::default().gapless(false);
        let decoder = symphonia::default::get_codecs().make_audio_decoder(params, &options);
        let decoder = decoder.map_err(|cause| unreadable(path, cause))?;
        let codec = Codec::new(params.codec, format.sample_rate);
        // Its side channel takes 33 bits, which overflow in Symphonia's decoder without an error.
        if codec == Codec::Flac && params.bits_per_sample == Some(32) && format.channels == 2 {
            return Err(unreadable(path, "stereo FLAC is supported below 32 bits only"));
        }
        let packets = Packets::new(path, reader, track.id, codec);
        Ok(Self { path, packets, decoder, track, codec, format })
    }

    /// Finds the audio that is really there.
    ///
    /// A header's length only says where to look for the last packet, as files get cut short. Ogg
    /// files are walked in full, to learn whether their timestamps can be trusted for seeking.
    pub(super) fn measure(mut self) -> Result<Extent> {
        let Some(mut last) = self.packets.next()? else { return Ok(Extent::default()) };
        let start = last.1.start.max(0);
        let declared_end = self.track.num_frames.and_then(|frames| i64::try_from(frames).ok());
        if let Some(end) = declared_end
            && !self.packets.is_ogg()
        {
            last = self.packets.next_near(end - 1, end)?.unwrap_or(last);
        }
        while let Some((packet, span)) = self.packets.next()? {
            if span.start > last.1.end {
                let frame = last.1.end.max(start).abs_diff(start);
                return Err(self.damaged(frame, "some audio is missing"));
            }
            last = (packet, span);
        }
        let (packet, span) = last;
        let (end, promised_end) = match (self.codec, declared_end) {
            // A packet cut short still claims its full duration.
            (Codec::Pcm, _) => {
                let frames = self.decoder.decode(&packet).map_or(0, |audio| audio.frames());
                (span.start.saturating_add(frames as i64), declared_end)
            }
            (Codec::Mp3 { .. }, Some(declared)) if self.track.delay.is_some() => {
                // Files joined end to end are longer than the first one's header says.
                let unpadded_end = span.end - i64::from(self.track.padding.unwrap_or(0));
                (span.end.min(declared).max(unpadded_end), declared_end)
            }
            (Codec::Mp3 { .. }, _) => (span.end, None),
            (_, Some(declared)) if self.packets.is_ogg() => (span.end.min(declared), None),
            (Codec::Flac | Codec::Vorbis, _) => (span.end, declared_end),
        };
        let path = self.path.display();
        let promised_end = promised_end.filter(|&promised_end| end < promised_end);
        let is_cut_short =
            promised_end.is_some() || (self.packets.is_ogg() && declared_end.is_none());
        if let Some(promised_end) = promised_end {
            tracing::warn!("{path} is cut short: it has {end} of {promised_end} frames");
        } else if is_cut_short {
            tracing::warn!("{path} is cut short: it lacks its last page");
        }
        let has_exact_timestamps = self.packets.has_exact_timestamps;
        Ok(Extent { start, end: end.max(start), has_exact_timestamps, is_cut_short })
    }

    /// Fills `output` with the frames from `first_frame` on, which must lie within `extent`.
    pub(super) fn decode(
        mut self,
        extent: Extent,
        first_frame: u64,
        mut output: ArrayViewMut2<f32>,
    ) -> Result<()> {
        let start = extent.start + first_frame as i64;
        let mut next = self.pre_roll_to(start, extent)?;
        let mut planes: Vec<Vec<f32>> = Vec::new();
        let mut filled = 0;
        loop {
            let (frame, position) = (first_frame + filled as u64, start + filled as i64);
            let Some((packet, span)) = next.filter(|(_, span)| span.start <= position) else {
                return Err(self.damaged(frame, "some audio is missing"));
            };
            let audio = match self.decoder.decode(&packet) {
                Ok(audio) => audio,
                Err(cause) => return Err(self.damaged(frame, cause)),
            };
            let (sample_rate, channels) = (audio.spec().rate(), audio.num_planes());
            if (AudioFormat { sample_rate, channels }) != self.format {
                return Err(self.damaged(frame, "the sample rate or the channels change"));
            }
            audio.copy_to_vecs_planar(&mut planes);
            let usable = audio.frames().min(span.start.abs_diff(span.end) as usize);
            let skipped = usable.min(span.start.abs_diff(position) as usize);
            let count = (usable - skipped).min(output.ncols() - filled);
            for (mut channel, plane) in output.rows_mut().into_iter().zip(&planes) {
                let samples = ArrayView1::from(&plane[skipped..skipped + count]);
                channel.slice_mut(s![filled..filled + count]).assign(&samples);
            }
            filled += count;
            if filled == output.ncols() {
                return Ok(());
            }
            next = self.packets.next()?;
        }
    }

    /// Finds the packet that holds `position`, and prepares the decoder for it.
    fn pre_roll_to(
        &mut self,
        position: i64,
        extent: Extent,
    ) -> Result<Option<(Packet, Range<i64>)>> {
        let mut next = if extent.has_exact_timestamps {
            self.packets.next_near(position, extent.end)?
        } else {
            self.packets.next()?
        };
        let mut earlier = VecDeque::new();
        while let Some((packet, _)) = next.take_if(|(_, span)| span.end <= position) {
            earlier.push_back(packet);
            if earlier.len() > self.codec.max_pre_roll_packets() {
                earlier.pop_front();
            }
            next = self.packets.next()?;
        }
        for packet in earlier.range(earlier.len() - self.codec.pre_roll_packets(&earlier)..) {
            // These may lack their own pre-roll, and only the state that they leave matters.
            let _ = self.decoder.decode(packet);
        }
        Ok(next)
    }

    fn damaged(&self, frame: u64, cause: impl Display) -> Error {
        let place = describe_place(frame, self.format.sample_rate);
        Error::file(self.path, format!("is damaged at {place}: {cause}; replace or remove it"))
    }
}

pub(super) fn describe_place(frame: u64, sample_rate: u32) -> String {
    format!("frame {frame} ({:.2} s)", frame as f64 / f64::from(sample_rate))
}
