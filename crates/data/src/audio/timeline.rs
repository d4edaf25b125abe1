//! Builds a seek table for a file, and decodes any span of it reproducibly.
//!
//! Opening a packet stream counts its packets and records a seek point (`Mark`) every few seconds. A read starts from a
//! mark, and first decodes and discards a few packets (pre-roll) to warm up the decoder. For codecs whose state depends
//! on all earlier packets, every read, even of the whole file, restarts the decoder at every mark. So the value of a
//! frame (one sample per channel) never depends on the span that it is read with.

use std::ops::Range;
use std::sync::Arc;

use ndarray::{Array2, ArrayViewMut2, s};

use super::codecs::{Codec, Decoder, Setup, sbr};
use super::containers::{Contents, Ending, Packets};
use super::error::{ReadError, Result};
use super::filler::Filler;
use super::source::Source;
use super::speakers::Speakers;
use crate::AudioFormat;

/// Longer than any pre-roll. Closer marks would cost more in decoder restarts than they save in seeks.
const MARK_SPACING_FRAMES: u64 = 1 << 17;

/// A file's format, length and seek points, found when it is opened.
#[derive(Debug, Clone)]
pub(super) struct Timeline {
    pub(super) format: AudioFormat,
    pub(super) speakers: Speakers,
    pub(super) codec_name: &'static str,
    pub(super) frames: u64,
    /// Whether the file is shorter than its headers state.
    pub(super) is_cut_short: bool,
    pub(super) has_other_tracks: bool,
    /// Whether the samples are stored as integers, which cannot be NaN or infinite.
    pub(super) has_integers: bool,
    /// The packet streams: several if Ogg or MP3 files were concatenated, and none for PCM and native FLAC.
    streams: Arc<[Stream]>,
}

#[derive(Debug)]
struct Stream {
    header_offset: u64,
    /// The decoded frames that are audio, and not the codec's delay or padding.
    kept: Range<u64>,
    /// Seek points. The first is at the first packet.
    marks: Vec<Mark>,
}

#[derive(Debug, Clone, Copy)]
struct Mark {
    position: u64,
    /// The frame at which the marked packet ends. The end is stored since the start can depend on the previous packet.
    end_frame: u64,
}

/// Rejects HE-AAC that does not declare itself, which would otherwise decode to its lower band only.
fn refuse_sbr(source: &mut Source) -> Result<()> {
    let Contents::Packets(_, mut packets) = Contents::open(source, 0)? else { return Ok(()) };
    match sbr::is_in(std::iter::from_fn(|| packets.next(source).ok()?)) {
        true => Err(ReadError::unsupported("HE-AAC")),
        false => Ok(()),
    }
}

impl Timeline {
    pub(super) fn measure(source: &mut Source) -> Result<Self> {
        let mut contents = Contents::open(source, 0)?;
        let (format, codec_name) = (contents.format(), contents.codec_name());
        let (has_integers, speakers) = (contents.has_integers(), contents.speakers(source)?);
        let mut has_other_tracks = false;
        if let Contents::Packets(setup, packets) = &contents {
            has_other_tracks = packets.has_other_tracks();
            if setup.codec == Codec::Aac && format.sample_rate <= sbr::MAX_CORE_RATE {
                refuse_sbr(source)?;
            }
        }
        let (mut streams, mut header_offset) = (Vec::new(), 0);
        let (mut frames, mut is_cut_short) = (0, false);
        loop {
            match &mut contents {
                Contents::Pcm(pcm) => (frames, is_cut_short) = pcm.measure(source),
                Contents::Flac(flac) => (frames, is_cut_short) = flac.measure(source)?,
                Contents::Packets(setup, packets) => {
                    let (marks, ending) = count(source, setup, packets.as_mut(), frames)?;
                    frames += ending.kept.end - ending.kept.start;
                    is_cut_short |= ending.is_cut_short;
                    streams.push(Stream { header_offset, kept: ending.kept, marks });
                    if let Some(offset) = ending.next_stream {
                        header_offset = offset;
                        let damaged = |error: ReadError| error.at(frames, format.sample_rate);
                        contents = Contents::open(source, offset).map_err(damaged)?;
                        if contents.format() != format {
                            return Err(ReadError::format_changes());
                        }
                        continue;
                    }
                }
            }
            return Ok(Self {
                format,
                speakers,
                codec_name,
                frames,
                is_cut_short,
                has_other_tracks,
                has_integers,
                streams: streams.into(),
            });
        }
    }

    /// Fills `output` with the frames from `first_frame` on. They must all lie within the file.
    ///
    /// `zeros` allocates the result, unless the codec makes its own.
    pub(super) fn decode<E>(
        &self,
        source: &mut Source,
        (first_frame, frames): (u64, usize),
        zeros: impl Fn() -> std::result::Result<Array2<f32>, E>,
    ) -> Result<std::result::Result<Array2<f32>, E>> {
        let contents = self.streams.is_empty().then(|| self.reopen(source, 0)).transpose()?;
        if let Some(Contents::Pcm(pcm)) = &contents {
            if pcm.measure(source).0 != self.frames {
                return Err(ReadError::Changed);
            } else if let Some(audio) = pcm.decode_short(source, first_frame, frames)? {
                return Ok(Ok(audio));
            }
        }
        let mut zeros = zeros();
        let Ok(output) = zeros.as_mut().map(|zeros| zeros.view_mut()) else { return Ok(zeros) };
        match contents {
            None => self.decode_streams(source, first_frame, output),
            Some(Contents::Pcm(pcm)) => pcm.decode(source, first_frame, output),
            Some(Contents::Flac(mut flac)) => flac.decode(source, first_frame, self.frames, output),
            Some(_) => Err(ReadError::Changed),
        }?;
        Ok(zeros)
    }

    fn decode_streams(
        &self,
        source: &mut Source,
        first_frame: u64,
        mut output: ArrayViewMut2<f32>,
    ) -> Result<()> {
        let (end_frame, mut stream_start) = (first_frame + output.ncols() as u64, 0);
        for stream in self.streams.iter() {
            let stream_end = stream_start + (stream.kept.end - stream.kept.start);
            let span = first_frame.max(stream_start)..end_frame.min(stream_end);
            if !span.is_empty() {
                let Contents::Packets(setup, mut packets) =
                    self.reopen(source, stream.header_offset)?
                else {
                    return Err(ReadError::Changed);
                };
                let columns =
                    (span.start - first_frame) as usize..(span.end - first_frame) as usize;
                let first_decoded = stream.kept.start + (span.start - stream_start);
                let mut filler = Filler::new(output.slice_mut(s![.., columns]), first_decoded);
                stream.decode(source, &setup, packets.as_mut(), &mut filler).map_err(|error| {
                    error.at(span.start + filler.filled as u64, self.format.sample_rate)
                })?;
            }
            stream_start = stream_end;
        }
        Ok(())
    }

    /// Reads the headers again. They are not kept between reads, so that a large set of files takes little memory.
    fn reopen(&self, source: &mut Source, offset: u64) -> Result<Contents> {
        let contents = Contents::open(source, offset)?;
        if contents.format() == self.format { Ok(contents) } else { Err(ReadError::Changed) }
    }
}

/// Counts a stream's packets without decoding them. `frames_before` is only for positions in errors.
fn count(
    source: &mut Source,
    setup: &Setup,
    packets: &mut dyn Packets,
    frames_before: u64,
) -> Result<(Vec<Mark>, Ending)> {
    let mut decoder = Decoder::new(setup)?;
    let (mut marks, mut frames) = (Vec::<Mark>::new(), 0);
    loop {
        let damaged =
            move |error: ReadError| error.at(frames_before + frames, setup.format.sample_rate);
        let position = packets.position();
        frames += match setup.packet_frames {
            Some(packet_frames) if packets.skip() => packet_frames,
            _ => match packets.next(source).map_err(damaged)? {
                Some(packet) => decoder.count(&packet).map_err(damaged)?,
                None => {
                    let mut ending = packets.ending(frames).map_err(damaged)?;
                    let end = ending.kept.end.min(frames);
                    ending.kept = ending.kept.start.min(end)..end;
                    marks.shrink_to_fit();
                    return Ok((marks, ending));
                }
            },
        };
        packets.note_count(frames);
        if marks.last().is_none_or(|mark| frames >= mark.end_frame + MARK_SPACING_FRAMES) {
            marks.push(Mark { position, end_frame: frames });
        }
    }
}

impl Stream {
    fn decode(
        &self,
        source: &mut Source,
        setup: &Setup,
        packets: &mut dyn Packets,
        filler: &mut Filler,
    ) -> Result<()> {
        let mut decoder = Decoder::new(setup)?;
        while !filler.is_full() {
            let index = self.marks[1..].partition_point(|mark| mark.end_frame <= filler.next_frame);
            // `run` is the frames to decode without a restart: from one mark to the next if the codec needs restarts.
            let run = if setup.codec.has_unbounded_memory() {
                let start = if index == 0 { 0 } else { self.marks[index].end_frame };
                start..self.marks.get(index + 1).map_or(u64::MAX, |mark| mark.end_frame)
            } else {
                filler.next_frame..u64::MAX
            };
            let mark = self.marks[index.saturating_sub(1)];
            packets.seek(source, mark.position)?;
            let mut next = || packets.next(source)?.ok_or_else(ReadError::missing_audio);

            let (mut packet, mut earlier) = (next()?, Vec::new());
            decoder.count(&packet)?;
            let (mut start, mut end) = (0, mark.end_frame);
            while end <= run.start {
                earlier.push(std::mem::replace(&mut packet, next()?));
                (start, end) = (end, end + decoder.count(&packet)?);
            }
            decoder.reset()?;
            for packet in &earlier[earlier.len() - setup.codec.pre_roll_packets(&earlier)..] {
                match decoder.decode(packet) {
                    // The first MP3 packets may fail, as they refer to earlier bytes. They only fill the bit reservoir.
                    Err(error) if setup.codec != Codec::Mp3 => return Err(error),
                    _ => {}
                }
            }
            loop {
                let planes = decoder.decode(&packet)?;
                if setup
                    .packet_frames
                    .is_some_and(|len| planes[0].len() as u64 != len && start + len < self.kept.end)
                {
                    return Err(ReadError::missing_audio());
                }
                filler.fill(planes, start);
                start += planes[0].len() as u64;
                if filler.is_full() || start >= run.end {
                    break;
                }
                packet = next()?;
            }
        }
        Ok(())
    }
}
