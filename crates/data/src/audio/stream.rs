//! One pass over a file with Symphonia: finding its true length, or decoding a span.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;

use ndarray::{ArrayView1, ArrayViewMut2, s};
use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as SymphoniaError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, SeekMode, SeekTo, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::core::units::Timestamp;

use super::codec::Codec;
use crate::{AudioFormat, Error, Result};

/// An open file with a fresh decoder. Positions are the container's timestamps, in frames.
pub(super) struct Stream<'a> {
    path: &'a Path,
    reader: Box<dyn FormatReader>,
    decoder: Box<dyn AudioDecoder>,
    track: Track,
    codec: Codec,
    pub(super) format: AudioFormat,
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
        // Delay and padding are cut by timestamp instead, which also works after a seek.
        let options = AudioDecoderOptions::default().gapless(false);
        let decoder = symphonia::default::get_codecs().make_audio_decoder(params, &options);
        let decoder = decoder.map_err(|cause| unreadable(path, cause))?;
        let codec = Codec::new(params.codec, format.sample_rate);
        Ok(Self { path, reader, decoder, track, codec, format })
    }

    /// The timestamps of the audio that is really there, without codec delay and padding.
    ///
    /// A header's length only says where to look for the last packet, as files get cut short.
    pub(super) fn measure(mut self) -> Result<Range<i64>> {
        let Some(first) = self.next_packet()? else { return Ok(0..0) };
        let start = self.codec.span(&first).start.max(0);
        let declared_end = self.track.num_frames.and_then(|frames| i64::try_from(frames).ok());
        let mut last = first;
        if let Some(end) = declared_end {
            last = self.packet_at_or_before(end - 1, end)?.unwrap_or(last);
        }
        while let Some(packet) = self.next_packet()? {
            last = packet;
        }
        let last_span = self.codec.span(&last);
        let (end, declared_end) = match (self.codec, declared_end) {
            // A packet cut short still claims its full duration.
            (Codec::Pcm, _) => {
                let frames = self.decoder.decode(&last).map_or(0, |audio| audio.frames());
                (last_span.start.saturating_add(frames as i64), declared_end)
            }
            (Codec::Mp3 { .. }, Some(declared)) if self.track.delay.is_some() => {
                // Files joined end to end are longer than the first one's header says.
                let unpadded_end = last_span.end - i64::from(self.track.padding.unwrap_or(0));
                (last_span.end.min(declared).max(unpadded_end), declared_end)
            }
            (Codec::Mp3 { .. }, _) => (last_span.end, None),
            _ => (last_span.end, declared_end),
        };
        if let Some(declared_end) = declared_end.filter(|&declared_end| end < declared_end) {
            let path = self.path.display();
            tracing::warn!("{path} is cut short: it has {end} of {declared_end} frames");
        }
        Ok(start..end.max(start))
    }

    /// Fills `output` with the frames from `first_frame` on, which must lie within `extent`.
    pub(super) fn decode(
        mut self,
        extent: &Range<i64>,
        first_frame: u64,
        mut output: ArrayViewMut2<f32>,
    ) -> Result<()> {
        let (path, sample_rate) = (self.path, self.format.sample_rate);
        let damaged = |timestamp: i64, cause: &dyn Display| {
            let place = describe_place((timestamp - extent.start) as u64, sample_rate);
            Error::file(path, format!("is damaged at {place}: {cause}; replace or remove it"))
        };
        let start = extent.start + first_frame as i64;
        let end = start + output.ncols() as i64;
        let mut position = start;
        let mut next = self.pre_roll_to(start, extent.end)?;
        let mut planes: Vec<Vec<f32>> = Vec::new();
        loop {
            let packet = next.ok_or_else(|| damaged(position, &"the audio ends early"))?;
            let span = self.codec.span(&packet);
            if span.start > position {
                return Err(damaged(position, &"some audio is missing"));
            }
            let audio = self.decoder.decode(&packet).map_err(|cause| damaged(position, &cause))?;
            if audio.spec().rate() != sample_rate || audio.num_planes() != output.nrows() {
                return Err(damaged(position, &"the sample rate or the channels change"));
            }
            audio.copy_to_vecs_planar(&mut planes);
            let stop = span.end.min(span.start.saturating_add(audio.frames() as i64)).min(end);
            if stop > position {
                let from = (position - span.start) as usize..(stop - span.start) as usize;
                let mut to = output.slice_mut(s![.., (position - start) as usize..]);
                for (mut channel, plane) in to.rows_mut().into_iter().zip(&planes) {
                    let samples = ArrayView1::from(&plane[from.clone()]);
                    channel.slice_mut(s![..from.len()]).assign(&samples);
                }
                position = stop;
            }
            if position == end {
                return Ok(());
            }
            next = self.next_packet()?;
        }
    }

    /// Finds the packet that holds `timestamp`, and prepares the decoder for it.
    fn pre_roll_to(&mut self, timestamp: i64, stream_end: i64) -> Result<Option<Packet>> {
        let mut earlier = VecDeque::new();
        let mut next = self.packet_at_or_before(timestamp, stream_end)?;
        while let Some(packet) = next.take_if(|packet| self.codec.span(packet).end <= timestamp) {
            earlier.push_back(packet);
            if earlier.len() > self.codec.max_pre_roll_packets() {
                earlier.pop_front();
            }
            next = self.next_packet()?;
        }
        for packet in earlier.range(earlier.len() - self.codec.pre_roll_packets(&earlier)..) {
            // These may lack their own pre-roll, and only the state that they leave matters.
            let _ = self.decoder.decode(packet);
        }
        Ok(next)
    }

    /// Seeks towards `timestamp` where that is exact, and reads a packet that is not past it.
    fn packet_at_or_before(&mut self, timestamp: i64, stream_end: i64) -> Result<Option<Packet>> {
        // Seeking one of several multiplexed tracks is not exact.
        if let Some(target) = self.codec.seek_target(timestamp, stream_end)
            && self.reader.tracks().len() == 1
        {
            let to = SeekTo::Timestamp { ts: Timestamp::new(target), track_id: self.track.id };
            if self.reader.seek(SeekMode::Accurate, to).is_ok()
                && let Ok(Some(packet)) = self.next_packet()
                && self.codec.span(&packet).start <= timestamp
            {
                return Ok(Some(packet));
            }
            self.reader = open_reader(self.path)?;
        }
        self.next_packet()
    }

    /// The track's next packet, or `None` at the end of the file, however abrupt.
    fn next_packet(&mut self) -> Result<Option<Packet>> {
        loop {
            return match self.reader.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track.id => continue,
                Ok(packet) => Ok(packet),
                Err(SymphoniaError::IoError(cause)) => match cause.kind() {
                    ErrorKind::UnexpectedEof => Ok(None),
                    _ => Err(Error::io("read", self.path, cause)),
                },
                Err(SymphoniaError::ResetRequired) => {
                    Err(unreadable(self.path, "several streams are chained in it"))
                }
                Err(cause) => Err(unreadable(self.path, cause)),
            };
        }
    }
}

fn open_reader(path: &Path) -> Result<Box<dyn FormatReader>> {
    let file = File::open(path).map_err(|cause| Error::io("open", path, cause))?;
    let source = MediaSourceStream::new(Box::new(file), Default::default());
    symphonia::default::get_probe()
        .probe(&Hint::new(), source, Default::default(), Default::default())
        .map_err(|cause| unreadable(path, cause))
}

pub(super) fn unreadable(path: &Path, cause: impl Display) -> Error {
    let advice = "replace it, or convert it to plain WAV, FLAC, Ogg Vorbis or MP3";
    Error::file(path, format!("is not readable as audio ({cause}); {advice}"))
}

pub(super) fn describe_place(frame: u64, sample_rate: u32) -> String {
    format!("frame {frame} ({:.2} s)", frame as f64 / f64::from(sample_rate))
}
