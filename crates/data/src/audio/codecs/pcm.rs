//! Converts uncompressed samples straight from a file's bytes to a `[channels, frames]` array.

use ndarray::{Array2, ArrayViewMut2};

use crate::AudioFormat;
use crate::audio::error::{ReadError, Result};
use crate::audio::fields::Endian;
use crate::audio::source::{KEPT_BUFFER_BYTES, Source};

/// How one sample is stored. Integers with fewer bits than their container are left-justified.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::audio) enum Encoding {
    U8,
    I8,
    I16,
    I24,
    I32,
    F32,
    F64,
    ALaw,
    MuLaw,
}

impl Encoding {
    pub(in crate::audio) fn signed(bits: u64) -> Result<Self> {
        match bits {
            1..=8 => Ok(Self::I8),
            9..=16 => Ok(Self::I16),
            17..=24 => Ok(Self::I24),
            25..=32 => Ok(Self::I32),
            _ => Err(ReadError::unsupported(format_args!("{bits}-bit integer audio"))),
        }
    }

    pub(in crate::audio) fn of(is_float: bool, bits: u64) -> Result<Self> {
        match (is_float, bits) {
            (false, _) => Self::signed(bits),
            (true, 32) => Ok(Self::F32),
            (true, 64) => Ok(Self::F64),
            (true, _) => Err(ReadError::unsupported(format_args!("{bits}-bit float audio"))),
        }
    }

    pub(in crate::audio) fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::ALaw | Self::MuLaw => 1,
            Self::I16 => 2,
            Self::I24 => 3,
            Self::I32 | Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    pub(in crate::audio) fn name(self) -> &'static str {
        match self {
            Self::U8 | Self::I8 => "8-bit PCM",
            Self::I16 => "16-bit PCM",
            Self::I24 => "24-bit PCM",
            Self::I32 => "32-bit PCM",
            Self::F32 => "32-bit float",
            Self::F64 => "64-bit float",
            Self::ALaw => "A-law",
            Self::MuLaw => "mu-law",
        }
    }
}

/// Interleaved samples in a file.
pub(in crate::audio) struct Pcm {
    pub(in crate::audio) format: AudioFormat,
    /// The WAV channel mask, or 0 if the file has none.
    pub(in crate::audio) channel_mask: u32,
    pub(in crate::audio) encoding: Encoding,
    pub(in crate::audio) endian: Endian,
    pub(in crate::audio) offset: u64,
    /// The data size stated in the header. With `None`, the samples run to the end of the file.
    pub(in crate::audio) declared_bytes: Option<u64>,
}

impl Pcm {
    pub(in crate::audio) fn frame_bytes(&self) -> usize {
        self.encoding.bytes() * self.format.channels
    }

    /// Returns the number of frames in the file, and whether the header states more (the file is truncated).
    pub(in crate::audio) fn measure(&self, source: &Source) -> (u64, bool) {
        let available = source.len.saturating_sub(self.offset) / self.frame_bytes() as u64;
        let declared = self.declared_bytes.map_or(available, |it| it / self.frame_bytes() as u64);
        (available.min(declared), available < declared)
    }

    /// Decodes a short span into a new array, which saves zeroing it first. `None` for a long span.
    pub(in crate::audio) fn decode_short(
        &self,
        source: &mut Source,
        first_frame: u64,
        frames: usize,
    ) -> Result<Option<Array2<f32>>> {
        let (channels, frame_bytes) = (self.format.channels, self.frame_bytes());
        if frames > KEPT_BUFFER_BYTES / frame_bytes {
            return Ok(None);
        }
        let bytes = source
            .bytes(self.offset + first_frame * frame_bytes as u64, (frames * frame_bytes) as u64)?;
        let mut samples = Vec::with_capacity(channels * frames);
        self.encoding.convert_into(self.endian, bytes, NewRows { samples: &mut samples, channels });
        Array2::from_shape_vec((channels, frames), samples)
            .map(Some)
            .map_err(|_| ReadError::Changed)
    }

    pub(in crate::audio) fn decode(
        &self,
        source: &mut Source,
        first_frame: u64,
        mut output: ArrayViewMut2<f32>,
    ) -> Result<()> {
        let mut offset = self.offset + first_frame * self.frame_bytes() as u64;
        // Read in blocks, so that a long file is not in memory both as bytes and as floats. A training chunk fits one.
        let block_frames = KEPT_BUFFER_BYTES / self.frame_bytes();
        for mut block in output.axis_chunks_iter_mut(ndarray::Axis(1), block_frames) {
            let count = (block.ncols() * self.frame_bytes()) as u64;
            let bytes = source.bytes(offset, count)?;
            let rows = block.rows_mut().into_iter().map(|row| row.into_slice());
            self.encoding.convert(
                self.endian,
                bytes,
                &mut rows.collect::<Option<Vec<_>>>().expect("rows are contiguous"),
            );
            offset += count;
        }
        Ok(())
    }
}

impl Encoding {
    /// Converts interleaved samples into one row for each channel.
    pub(in crate::audio) fn convert(self, endian: Endian, bytes: &[u8], rows: &mut [&mut [f32]]) {
        self.convert_into(endian, bytes, rows);
    }

    fn convert_into(self, endian: Endian, bytes: &[u8], rows: impl Rows) {
        use Encoding::*;
        use Endian::*;
        let from_16 = |sample: i16| f32::from(sample) / 32_768.0;
        let from_32 = |sample: i32| sample as f32 / 2_147_483_648.0;
        match (self, endian) {
            (U8, _) => rows.unpack(bytes, |[byte]| (f32::from(byte) - 128.0) / 128.0),
            (I8, _) => rows.unpack(bytes, |[byte]| f32::from(byte as i8) / 128.0),
            (I16, Little) => rows.unpack(bytes, |sample| from_16(i16::from_le_bytes(sample))),
            (I16, Big) => rows.unpack(bytes, |sample| from_16(i16::from_be_bytes(sample))),
            (I24, Little) => {
                rows.unpack(bytes, |[a, b, c]| from_32(i32::from_le_bytes([0, a, b, c])))
            }
            (I24, Big) => rows.unpack(bytes, |[a, b, c]| from_32(i32::from_be_bytes([a, b, c, 0]))),
            (I32, Little) => rows.unpack(bytes, |sample| from_32(i32::from_le_bytes(sample))),
            (I32, Big) => rows.unpack(bytes, |sample| from_32(i32::from_be_bytes(sample))),
            (F32, Little) => rows.unpack(bytes, f32::from_le_bytes),
            (F32, Big) => rows.unpack(bytes, f32::from_be_bytes),
            (F64, Little) => rows.unpack(bytes, |sample| f64::from_le_bytes(sample) as f32),
            (F64, Big) => rows.unpack(bytes, |sample| f64::from_be_bytes(sample) as f32),
            (ALaw, _) => rows.unpack(bytes, |[byte]| from_16(expand_a_law(byte))),
            (MuLaw, _) => rows.unpack(bytes, |[byte]| from_16(expand_mu_law(byte))),
        }
    }
}

/// Where deinterleaved samples go. Mono and stereo get fixed strides so that they vectorise.
trait Rows {
    fn unpack<const BYTES: usize>(self, bytes: &[u8], convert: impl Fn([u8; BYTES]) -> f32);
}

/// Rows that are appended to `samples`, one after another.
struct NewRows<'a> {
    samples: &'a mut Vec<f32>,
    channels: usize,
}

impl Rows for NewRows<'_> {
    fn unpack<const BYTES: usize>(self, bytes: &[u8], convert: impl Fn([u8; BYTES]) -> f32) {
        let (from, to) = (bytes.as_chunks::<BYTES>().0, self.samples);
        match self.channels {
            1 => to.extend(from.iter().map(|sample| convert(*sample))),
            2 => {
                let frames = from.as_chunks::<2>().0.iter();
                to.extend(frames.clone().map(|frame| convert(frame[0])));
                to.extend(frames.map(|frame| convert(frame[1])));
            }
            channels => {
                for channel in 0..channels {
                    to.extend(from.chunks_exact(channels).map(|frame| convert(frame[channel])));
                }
            }
        }
    }
}

impl Rows for &mut [&mut [f32]] {
    fn unpack<const BYTES: usize>(self, bytes: &[u8], convert: impl Fn([u8; BYTES]) -> f32) {
        let (samples, channels) = (bytes.as_chunks::<BYTES>().0, self.len());
        match self {
            [mono] => mono.iter_mut().zip(samples).for_each(|(to, from)| *to = convert(*from)),
            [left, right] => {
                let pairs = left.iter_mut().zip(right.iter_mut());
                for ((left, right), frame) in pairs.zip(samples.as_chunks::<2>().0) {
                    (*left, *right) = (convert(frame[0]), convert(frame[1]));
                }
            }
            _ => {
                for (channel, row) in self.iter_mut().enumerate() {
                    let frames = row.iter_mut().zip(samples.chunks_exact(channels));
                    frames.for_each(|(to, frame)| *to = convert(frame[channel]));
                }
            }
        }
    }
}

/// G.711 A-law: a sign, 3 bits of exponent and 4 of mantissa, with every other bit inverted.
fn expand_a_law(byte: u8) -> i16 {
    let code = i16::from(byte ^ 0x55);
    let (exponent, step_middle) = (code >> 4 & 7, (code & 15) * 16 + 8);
    let magnitude = if exponent == 0 { step_middle } else { (step_middle + 256) << (exponent - 1) };
    if code < 128 { -magnitude } else { magnitude }
}

/// G.711 mu-law: a sign, 3 bits of exponent and 4 of mantissa, all inverted. The magnitude is biased.
fn expand_mu_law(byte: u8) -> i16 {
    const BIAS: i16 = 132;
    let code = i16::from(!byte);
    let magnitude = (((code & 15) * 8 + BIAS) << (code >> 4 & 7)) - BIAS;
    if code < 128 { magnitude } else { -magnitude }
}
