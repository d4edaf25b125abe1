//! Writing WAV and FLAC files, a block at a time.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use flac_codec::encode::{FlacSampleWriter, Options};
use ndarray::{ArrayView2, Axis};

use crate::{AudioFormat, Error, Result};

/// Keeps a WAV header's bytes per second within 32 bits at every sample rate.
const MAX_WAV_CHANNELS: usize = 1024;
const MAX_FLAC_CHANNELS: usize = 8;
/// How many frames are interleaved at a time.
const BLOCK_FRAMES: usize = 1 << 14;

/// The container and the sample type of a file to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileType {
    /// WAV of 32-bit floats, the only type that holds samples beyond full scale.
    #[default]
    WavFloat,
    /// WAV of 24-bit integers.
    Wav24,
    /// WAV of 16-bit integers.
    Wav16,
    /// FLAC of 24 bits.
    Flac24,
    /// FLAC of 16 bits.
    Flac16,
}

impl FileType {
    /// `wav` or `flac`.
    pub fn extension(self) -> &'static str {
        if self.is_flac() { "flac" } else { "wav" }
    }

    fn is_flac(self) -> bool {
        matches!(self, Self::Flac24 | Self::Flac16)
    }

    fn bits(self) -> u16 {
        match self {
            Self::WavFloat => 32,
            Self::Wav24 | Self::Flac24 => 24,
            Self::Wav16 | Self::Flac16 => 16,
        }
    }

    /// The nearest integer sample.
    fn quantize(self, sample: f32) -> i32 {
        let scale = (1u32 << (self.bits() - 1)) as f32;
        (sample * scale).round_ties_even().clamp(-scale, scale - 1.0) as i32
    }
}

/// Writes `audio` (channels by frames) as a 32-bit float WAV file, replacing any file at `path`.
pub fn write_wav(path: impl AsRef<Path>, audio: ArrayView2<f32>, sample_rate: u32) -> Result<()> {
    let (format, frames) = (AudioFormat { sample_rate, channels: audio.nrows() }, audio.ncols());
    let mut writer = AudioWriter::create(path, FileType::WavFloat, format, frames as u64)?;
    writer.write(audio)?;
    writer.finish()
}

/// An audio file in the making.
///
/// It is `<path>.partial` until [`finish`](Self::finish) puts it in the place of any file at
/// `path`, and is removed if the writer is dropped before that. A WAV file past 4 GiB is RF64.
pub struct AudioWriter {
    encoder: Encoder,
    partial: Partial,
    path: PathBuf,
    file_type: FileType,
    channels: usize,
    frames_left: u64,
    peak: f32,
}

enum Encoder {
    /// `is_odd` says that the samples need a byte after them, as a chunk's length is even.
    Wav {
        file: File,
        is_odd: bool,
    },
    Flac(Box<FlacSampleWriter<BufWriter<File>>>),
}

impl AudioWriter {
    /// Begins a file that will have exactly `frames`.
    pub fn create(
        path: impl AsRef<Path>,
        file_type: FileType,
        format: AudioFormat,
        frames: u64,
    ) -> Result<Self> {
        let (path, channels) = (path.as_ref(), format.channels);
        let refuse = |problem: &str| Error::file(path, format!("cannot be written: {problem}"));
        format.check().map_err(|error| refuse(&error.to_string()))?;
        if channels > MAX_WAV_CHANNELS {
            let advice = "pass channels by frames";
            return Err(refuse(&format!("{channels} channels are too many; {advice}")));
        } else if file_type.is_flac() && (channels > MAX_FLAC_CHANNELS || frames == 0) {
            return Err(refuse("FLAC needs 1 to 8 channels and some audio; write WAV"));
        } else if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(refuse("it is not a regular file; choose another name"));
        }
        let failed = |cause| Error::io("write", path, cause);
        let (partial, file) = Partial::create(path).map_err(failed)?;
        let encoder = Encoder::start(file, file_type, format, frames).map_err(failed)?;
        let path = path.into();
        Ok(Self { encoder, partial, path, file_type, channels, frames_left: frames, peak: 0.0 })
    }

    /// Appends `audio`, channels by frames. Integer samples are rounded, without dither.
    pub fn write(&mut self, audio: ArrayView2<f32>) -> Result<()> {
        let (channels, frames) = audio.dim();
        if channels != self.channels || frames as u64 > self.frames_left {
            let problem = format!("has no room for {channels} channels of {frames} frames");
            return Err(Error::file(&self.path, problem));
        }
        self.frames_left -= frames as u64;
        self.peak = audio.fold(self.peak, |peak, sample| peak.max(sample.abs()));
        audio
            .axis_chunks_iter(Axis(1), BLOCK_FRAMES)
            .try_for_each(|block| self.encoder.write(block, self.file_type))
            .map_err(|cause| Error::io("write", &self.path, cause))
    }

    /// The largest absolute sample so far, if the file could not hold it.
    pub fn clipped_peak(&self) -> Option<f32> {
        Some(self.peak).filter(|&peak| peak > 1.0 && self.file_type != FileType::WavFloat)
    }

    /// Completes the file, and gives it its name.
    pub fn finish(self) -> Result<()> {
        let Self { encoder, partial, path, frames_left, .. } = self;
        if frames_left > 0 {
            return Err(Error::file(&path, format!("lacks its last {frames_left} frames")));
        }
        let finished = encoder.finish().and_then(|()| partial.rename(&path));
        finished.map_err(|cause| Error::io("write", &path, cause))
    }
}

impl Encoder {
    fn start(
        mut file: File,
        file_type: FileType,
        format: AudioFormat,
        frames: u64,
    ) -> io::Result<Self> {
        let (bits, samples) = (file_type.bits(), frames.saturating_mul(format.channels as u64));
        if !file_type.is_flac() {
            file.write_all(&wav_header(file_type, format, frames))?;
            return Ok(Self::Wav { file, is_odd: bits == 24 && samples % 2 == 1 });
        }
        let writer = FlacSampleWriter::new(
            BufWriter::new(file),
            Options::default(),
            format.sample_rate,
            bits.into(),
            format.channels as u8,
            Some(samples),
        );
        Ok(Self::Flac(Box::new(writer.map_err(flac_error)?)))
    }

    fn write(&mut self, block: ArrayView2<f32>, file_type: FileType) -> io::Result<()> {
        let mut samples = vec![0; block.len()];
        for (channel, row) in block.outer_iter().enumerate() {
            for (place, &sample) in samples[channel..].iter_mut().step_by(block.nrows()).zip(row) {
                *place = match file_type {
                    FileType::WavFloat => sample.to_bits().cast_signed(),
                    _ => file_type.quantize(sample),
                };
            }
        }
        match self {
            Self::Flac(writer) => writer.write(&samples).map_err(flac_error),
            Self::Wav { file, .. } => file.write_all(&match file_type.bits() {
                16 => low_bytes::<2>(&samples),
                24 => low_bytes::<3>(&samples),
                _ => low_bytes::<4>(&samples),
            }),
        }
    }

    fn finish(self) -> io::Result<()> {
        match self {
            Self::Wav { mut file, is_odd } => file.write_all(&[0][..usize::from(is_odd)]),
            Self::Flac(writer) => writer.finalize().map_err(flac_error),
        }
    }
}

/// Keeps the kind of the system's own errors.
fn flac_error(error: flac_codec::Error) -> io::Error {
    match error {
        flac_codec::Error::Io(cause) => cause,
        other => io::Error::other(other),
    }
}

fn low_bytes<const WIDTH: usize>(samples: &[i32]) -> Vec<u8> {
    let mut bytes = vec![0; WIDTH * samples.len()];
    for (place, sample) in bytes.chunks_exact_mut(WIDTH).zip(samples) {
        place.copy_from_slice(&sample.to_le_bytes()[..WIDTH]);
    }
    bytes
}

/// All that comes before the samples. No WAV crate writes RF64.
fn wav_header(file_type: FileType, format: AudioFormat, frames: u64) -> Vec<u8> {
    const EXTENSIBLE: u16 = 0xfffe;
    /// Follows the plain format tag in an extensible header.
    const GUID_TAIL: &[u8] = b"\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71";
    let (bits, channels) = (file_type.bits(), format.channels as u16);
    let (tag, frame_bytes): (u16, u16) = (if bits == 32 { 3 } else { 1 }, channels * (bits / 8));
    let is_plain = bits == 16 && channels <= 2;
    let speakers: u32 = match channels {
        1 => 0b100,
        2..=18 => (1 << channels) - 1,
        _ => 0,
    };
    let mut layout =
        [if is_plain { tag } else { EXTENSIBLE }, channels].map(u16::to_le_bytes).concat();
    layout.extend(format.sample_rate.to_le_bytes());
    layout.extend((format.sample_rate * u32::from(frame_bytes)).to_le_bytes());
    layout.extend([frame_bytes, bits].map(u16::to_le_bytes).concat());
    if !is_plain {
        layout.extend([22, bits].map(u16::to_le_bytes).concat());
        layout.extend([&speakers.to_le_bytes()[..], &tag.to_le_bytes(), GUID_TAIL].concat());
    }

    let chunk =
        |name: &[u8], body: &[u8]| [name, &(body.len() as u32).to_le_bytes(), body].concat();
    let (layout, data_bytes) = (chunk(b"fmt ", &layout), frames.saturating_mul(frame_bytes.into()));
    let form_bytes = data_bytes.saturating_add(12 + layout.len() as u64 + data_bytes % 2);
    if let Ok(form_bytes) = u32::try_from(form_bytes) {
        let [form, data] = [form_bytes, data_bytes as u32].map(u32::to_le_bytes);
        return [&b"RIFF"[..], &form, b"WAVE", &layout, b"data", &data].concat();
    }
    let sizes = [form_bytes.saturating_add(36), data_bytes, frames].map(u64::to_le_bytes).concat();
    let (sizes, see_sizes) = (chunk(b"ds64", &[&sizes[..], &[0; 4]].concat()), [0xff; 4]);
    [&b"RF64"[..], &see_sizes, b"WAVE", &sizes, &layout, b"data", &see_sizes].concat()
}

/// An unfinished file, which goes when this does.
///
/// Its name is the same each time, so that one left by a killed process is taken over. The lock
/// keeps two live processes apart.
struct Partial {
    path: Option<PathBuf>,
    _lock: File,
}

impl Partial {
    fn create(finished: &Path) -> io::Result<(Self, File)> {
        let path = finished.with_added_extension("partial");
        let file = File::options().write(true).create(true).truncate(false).open(&path)?;
        // A file system that has no locks is written to all the same.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(io::Error::other("another process is writing it"));
        }
        let partial = Self { path: Some(path), _lock: file.try_clone()? };
        file.set_len(0)?;
        Ok((partial, file))
    }

    fn rename(mut self, finished: &Path) -> io::Result<()> {
        self.path.iter().try_for_each(|path| fs::rename(path, finished))?;
        self.path = None;
        Ok(())
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = self.path.take().map(fs::remove_file);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, SeekFrom};

    use super::*;
    use crate::AudioFile;

    #[test]
    fn a_wav_file_past_4_gib_is_rf64_and_reads_to_its_end() {
        let (format, folder) =
            (AudioFormat { sample_rate: 48_000, channels: 1 }, tempfile::tempdir().unwrap());
        for (frames, form) in [((1 << 30) - 16, b"RIFF"), ((1 << 30) + 5, b"RF64")] {
            let (header, path) =
                (wav_header(FileType::WavFloat, format, frames), folder.path().join("sparse.wav"));
            assert_eq!(&header[..4], form);
            let mut file = File::create(&path).unwrap();
            file.write_all(&header).unwrap();
            file.seek(SeekFrom::Current(4 * (frames as i64 - 1))).unwrap();
            // What follows the samples is audio only to a reader that was told no length.
            file.write_all(&[&0.5f32.to_le_bytes()[..], b"JUNK\0\0\0\0"].concat()).unwrap();

            let audio = AudioFile::open(&path).unwrap();
            assert_eq!(audio.frames(), frames);
            assert_eq!(audio.read(format, frames - 2, 2).unwrap(), ndarray::array![[0.0, 0.5]]);
        }
    }
}
