//! `AudioFile`: reads any span of an audio file, at any sample rate and channel count.

use std::fs::File;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use ndarray::{Array2, ArrayView2, s};

use super::converted::Converted;
use super::error::{self, ReadError, describe_time};
use super::format::upmix;
use super::resampling::{RateChange, frames_at};
use super::source::Source;
use super::timeline::Timeline;
use crate::{AudioFormat, Error, Result};

/// Allocations of up to this many samples are assumed to succeed.
const UNCHECKED_SAMPLES: usize = 1 << 24;

/// An audio file whose format and length are known.
///
/// The file may be WAV, AIFF, FLAC, ALAC, MP3, AAC, Vorbis or Opus, whatever its extension says. The codec's delay and
/// padding are removed, so that files of different formats line up. Any other format is decoded by `ffmpeg`, if that
/// is installed, into a temporary file.
///
/// An `AudioFile` holds no handle of its file, so it is cheap to keep, to clone and to read from many threads.
///
/// Reads convert to the format asked for. Mono is repeated to fill the channels, surround is mixed
/// down to stereo by its channel layout (ITU-R BS.775), and stereo is averaged for mono.
#[derive(Debug, Clone)]
pub struct AudioFile {
    path: Arc<Path>,
    /// The size of the file that is read: the original, or the converted copy.
    file_bytes: u64,
    track: usize,
    converted: Option<Arc<Converted>>,
    timeline: Timeline,
}

impl AudioFile {
    pub(crate) fn is_cut_short(&self) -> bool {
        self.timeline.is_cut_short
    }

    pub(super) fn codec_name(&self) -> &'static str {
        if self.converted.is_some() { "decoded by ffmpeg" } else { self.timeline.codec_name }
    }

    /// Reads the header and checks its length against the end of the file.
    ///
    /// MP3, ADTS and Ogg files are scanned in full, to count their packets without decoding them. A truncated file
    /// opens with a warning, and yields the audio that it has.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_track(path.as_ref(), None)
    }

    /// The file's length in seconds. Unlike [`open`](Self::open), this logs no warning.
    pub fn duration_secs(path: impl AsRef<Path>) -> Result<f64> {
        let file = Self::measure(path.as_ref(), 0)?;
        Ok(file.frames() as f64 / f64::from(file.format().sample_rate))
    }

    /// Opens one audio `track` of an MP4 file, counted from 0. `None` is any file's first track.
    pub(crate) fn open_track(path: &Path, track: Option<u8>) -> Result<Self> {
        let file = Self::measure(path, track.unwrap_or(0).into())?;
        if file.is_cut_short() {
            let place = describe_time(file.frames(), file.format().sample_rate);
            tracing::warn!("{} is cut short: it ends at {place}", path.display());
        }
        if file.timeline.has_other_tracks && track.is_none() {
            tracing::warn!(
                "{} has several audio tracks, and only the first is read",
                path.display()
            );
        }
        Ok(file)
    }

    fn measure(path: &Path, track: usize) -> Result<Self> {
        let metadata = path.metadata().map_err(|cause| Error::io("open", path, cause))?;
        if !metadata.is_file() {
            return Err(Error::file(path, "is not a regular file; give the path of an audio file"));
        }
        if metadata.len() == 0 {
            return Err(Error::file(path, "is empty; replace or remove it"));
        }
        let measure = |source: &mut Source| Ok((source.len, Timeline::measure(source)?));
        let opened = |converted, (file_bytes, timeline)| Self {
            path: path.into(),
            file_bytes,
            track,
            converted,
            timeline,
        };
        // Damage is never left to ffmpeg, which would skip it and so shift the audio.
        let measured = with_source(open(path)?, track, measure);
        let fills_gaps = matches!(measured, Err(ReadError::Gaps { .. }));
        let reason = match measured {
            Err(ReadError::Gaps { secs }) => format!("has gaps of {secs:.2} s in all"),
            Err(ReadError::Unsupported(form)) => format!("{form} is not supported"),
            // A broken download can leave thousands of these, and ffmpeg takes a tenth of a second to refuse each.
            Err(ReadError::Unrecognised) if is_text(path)? => {
                let problem = "is not readable as audio (it is text); replace or remove it";
                return Err(Error::file(path, problem));
            }
            Err(ReadError::Unrecognised) if path.extension().is_some() => {
                "is not readable as audio (its format is not recognised)".into()
            }
            measured => return Ok(opened(None, measured.map_err(|error| error.in_file(path))?)),
        };
        let converted = Converted::new(track, reason, fills_gaps);
        let read = |copy| with_source(copy, 0, measure).map_err(|error| error.in_file(path));
        converted.with_copy(path, read).map(|measured| opened(Some(converted), measured))
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file's own sample rate and channel count.
    pub fn format(&self) -> AudioFormat {
        self.timeline.format
    }

    /// The length in frames (samples per channel), at the file's own sample rate.
    pub fn frames(&self) -> u64 {
        self.timeline.frames
    }

    /// The length in frames after resampling to `sample_rate`.
    pub fn frames_at(&self, sample_rate: u32) -> u64 {
        frames_at(self.frames(), self.format().sample_rate, sample_rate)
    }

    /// Decodes the whole file to `[channels, frames]`.
    pub fn read_all(&self, format: AudioFormat) -> Result<Array2<f32>> {
        let frames = usize::try_from(self.frames_at(format.sample_rate)).unwrap_or(usize::MAX);
        self.read(format, 0, frames)
    }

    /// Decodes only the span of [`read_all`](Self::read_all) that begins at `start_frame`.
    ///
    /// For every codec, the samples are bit-identical to that span of the whole file. `start_frame` and `frames` count
    /// at the sample rate of `format`. Frames past the end of the file are zero.
    pub fn read(
        &self,
        format: AudioFormat,
        start_frame: u64,
        frames: usize,
    ) -> Result<Array2<f32>> {
        format.check()?;
        self.check_channels(format.channels)?;
        let end_frame = start_frame.saturating_add(frames as u64);
        let span = start_frame..end_frame.min(self.frames_at(format.sample_rate));
        if span.is_empty() {
            return self.silence(format.channels, frames);
        }
        let speakers = self.timeline.speakers;
        // Downmixing first and upmixing last leaves the fewest channels to resample.
        let audio = if format.sample_rate == self.format().sample_rate {
            speakers.downmix(self.decode(span)?, format.channels)
        } else {
            let change = RateChange::new(self.format().sample_rate, format.sample_rate);
            let input = speakers.downmix(self.decode(change.input_span(&span))?, format.channels);
            change.apply(input.view(), span)?
        };
        if audio.ncols() == frames {
            return Ok(upmix(audio, format.channels));
        }
        let mut padded = self.silence(format.channels, frames)?;
        padded.slice_mut(s![.., ..audio.ncols()]).assign(&audio);
        Ok(padded)
    }

    /// Fails if the file has fewer than `wanted` channels, unless it is mono and can be repeated.
    pub(crate) fn check_channels(&self, wanted: usize) -> Result<()> {
        let found = self.format().channels;
        if found != 1 && found < wanted {
            let problem =
                format!("has {found} channels, but {wanted} are needed; convert it, or use mono");
            return Err(Error::file(&self.path, problem));
        }
        Ok(())
    }

    /// Decodes as much of `span` as the file has, in the file's own format. The span must begin within the file.
    fn decode(&self, span: Range<u64>) -> Result<Array2<f32>> {
        let frames = usize::try_from(span.end.min(self.frames()) - span.start);
        let (path, frames) = (&*self.path, frames.unwrap_or(usize::MAX));
        let zeros = || self.silence(self.format().channels, frames);
        let decode = |source: &mut Source| match source.len == self.file_bytes {
            true => self.timeline.decode(source, (span.start, frames), zeros),
            false => Err(ReadError::Changed),
        };
        let read = |file, track| with_source(file, track, decode).map_err(|it| it.in_file(path));
        let audio = match &self.converted {
            Some(converted) => converted.with_copy(path, |copy| read(copy, 0)),
            None => read(open(path)?, self.track),
        }??;
        self.check_finite(audio.view(), span.start)?;
        Ok(audio)
    }

    fn check_finite(&self, audio: ArrayView2<f32>, start_frame: u64) -> Result<()> {
        // `fold` with `&` has no early exit, so this check vectorises.
        if self.timeline.has_integers
            || audio.fold(true, |all_finite, sample| all_finite & sample.is_finite())
        {
            return Ok(());
        }
        let by_frame = audio.t();
        match by_frame.indexed_iter().find(|(_, sample)| !sample.is_finite()) {
            None => Ok(()),
            Some(((frame, _), sample)) => {
                let place = describe_time(start_frame + frame as u64, self.format().sample_rate);
                let problem = format!("has a sample that is {sample} at {place}; export it again");
                Err(Error::file(&self.path, problem))
            }
        }
    }

    /// Allocates zeros. Returns an error where a corrupt length would otherwise abort the process.
    fn silence(&self, channels: usize, frames: usize) -> Result<Array2<f32>> {
        let too_long = || {
            Error::file(
                &self.path,
                format!("{frames} frames do not fit in memory; read it in parts"),
            )
        };
        let count = channels.checked_mul(frames).ok_or_else(too_long)?;
        // Test a large allocation with `try_reserve`, which can fail without aborting. `vec!` then zeroes for free.
        if count > UNCHECKED_SAMPLES {
            std::hint::black_box(&mut Vec::<f32>::new())
                .try_reserve_exact(count)
                .map_err(|_| too_long())?;
        }
        let samples = vec![0.0; count];
        Array2::from_shape_vec((channels, frames), samples).map_err(|_| too_long())
    }
}

/// Whether a file starts as an error page or a Git LFS pointer does. Silence in raw A-law is letters too, but no spaces.
fn is_text(path: &Path) -> Result<bool> {
    let read = |source: &mut Source| {
        let start = source.bytes(0, 4096)?;
        let is_letter = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
        Ok(start.iter().all(is_letter) && start.iter().any(u8::is_ascii_whitespace))
    };
    with_source(open(path)?, 0, read).map_err(|error| error.in_file(path))
}

pub(super) fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|cause| Error::io("open", path, cause))
}

/// Runs `read` on one track of `file`. Decoders panic on some corrupt input, so a panic becomes an error.
pub(super) fn with_source<T>(
    file: File,
    track: usize,
    read: impl FnOnce(&mut Source) -> error::Result<T>,
) -> error::Result<T> {
    let len = file.metadata().map_err(ReadError::Io)?.len();
    let mut source = Source::new(file, len);
    source.track = track;
    catch_unwind(AssertUnwindSafe(|| read(&mut source)))
        .unwrap_or_else(|_| Err(ReadError::malformed("the decoder failed on its contents")))
}
