//! The packets of a file's audio track, each with its place in time.

use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::ops::Range;
use std::path::Path;

use symphonia::core::errors::Error as SymphoniaError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::FORMAT_ID_OGG;
use symphonia::core::formats::{FormatReader, SeekMode, SeekTo};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::core::units::Timestamp;

use super::codec::Codec;
use crate::{Error, Result};

/// Ogg files that ffmpeg transcodes have pages stamped a fraction of a block early or late. A jump
/// of this size or more is a lost page instead.
const OGG_JITTER_FRAMES: u64 = 2048;

/// Reads packets and places them end to end, as a decoder that plays the file does.
pub(super) struct Packets<'a> {
    path: &'a Path,
    reader: Box<dyn FormatReader>,
    track_id: u32,
    codec: Codec,
    /// Where the previous packet ended, by its timestamp and by counting frames.
    previous_end: Option<(i64, i64)>,
    /// Whether all timestamps so far agree with the count.
    pub(super) has_exact_timestamps: bool,
}

impl<'a> Packets<'a> {
    pub(super) fn new(
        path: &'a Path,
        reader: Box<dyn FormatReader>,
        track_id: u32,
        codec: Codec,
    ) -> Self {
        Self { path, reader, track_id, codec, previous_end: None, has_exact_timestamps: true }
    }

    pub(super) fn is_ogg(&self) -> bool {
        self.reader.format_info().format == FORMAT_ID_OGG
    }

    /// The next packet and the frames that it decodes to, or `None` at the end, however abrupt.
    pub(super) fn next(&mut self) -> Result<Option<(Packet, Range<i64>)>> {
        let Some(packet) = self.read()? else { return Ok(None) };
        let stamped = self.codec.stamped_span(&packet);
        let (stamped_end, counted_end) =
            self.previous_end.unwrap_or((stamped.start, stamped.start));
        let is_jitter = self.is_ogg() && stamped.start.abs_diff(stamped_end) < OGG_JITTER_FRAMES;
        let start = if is_jitter { counted_end } else { stamped.start };
        let end = start.saturating_add_unsigned(stamped.end.abs_diff(stamped.start));
        self.has_exact_timestamps &= start == stamped.start;
        self.previous_end = Some((stamped.end, end));
        Ok(Some((packet, start..end)))
    }

    /// Like [`next`](Self::next), after a seek to `timestamp` or before it, where there is one.
    pub(super) fn next_near(
        &mut self,
        timestamp: i64,
        stream_end: i64,
    ) -> Result<Option<(Packet, Range<i64>)>> {
        // Seeking one of several multiplexed tracks is not exact.
        if let Some(target) = self.codec.seek_target(timestamp, stream_end)
            && self.reader.tracks().len() == 1
        {
            let to = SeekTo::Timestamp { ts: Timestamp::new(target), track_id: self.track_id };
            self.previous_end = None;
            if self.reader.seek(SeekMode::Accurate, to).is_ok()
                && let Ok(Some((packet, span))) = self.next()
                && span.start <= timestamp
            {
                return Ok(Some((packet, span)));
            }
            *self = Self::new(self.path, open_reader(self.path)?, self.track_id, self.codec);
        }
        self.next()
    }

    fn read(&mut self) -> Result<Option<Packet>> {
        loop {
            return match self.reader.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track_id => continue,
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

pub(super) fn open_reader(path: &Path) -> Result<Box<dyn FormatReader>> {
    let mut file = File::open(path).map_err(|cause| Error::io("open", path, cause))?;
    let mut magic = [0; 8];
    if file.read_exact(&mut magic).is_ok()
        && let Some(container) = unsupported_container(magic)
    {
        return Err(unreadable(path, format!("{container} is not supported")));
    }
    file.rewind().map_err(|cause| Error::io("read", path, cause))?;
    let source = MediaSourceStream::new(Box::new(file), Default::default());
    symphonia::default::get_probe()
        .probe(&Hint::new(), source, Default::default(), Default::default())
        .map_err(|cause| unreadable(path, cause))
}

/// Symphonia would search these for a format that it knows, and can take their samples for MP3.
fn unsupported_container(magic: [u8; 8]) -> Option<&'static str> {
    match (&magic[..4], &magic[4..]) {
        (b"RF64" | b"BW64", _) => Some("RF64"),
        (b"RIFX", _) => Some("big-endian WAV"),
        (b"riff", _) => Some("Wave64"),
        (b"FORM", _) => Some("AIFF"),
        (b"caff", _) => Some("CAF"),
        (_, b"ftyp") => Some("MP4"),
        _ => None,
    }
}

pub(super) fn unreadable(path: &Path, cause: impl Display) -> Error {
    let advice = "replace it, or convert it to plain WAV, FLAC, Ogg Vorbis or MP3";
    Error::file(path, format!("is not readable as audio ({cause}); {advice}"))
}
