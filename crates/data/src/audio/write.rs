//! Writing WAV files.

use std::io;
use std::path::Path;

use hound::{SampleFormat, WavSpec, WavWriter};
use ndarray::ArrayView2;

use crate::{AudioFormat, Error, Result};

/// WAV counts bytes in 32 bits, and that includes its header.
const MAX_SAMPLES: usize = (u32::MAX as usize - 128) / size_of::<f32>();
/// Keeps the header's bytes per second within 32 bits at every sample rate.
const MAX_CHANNELS: usize = 1024;

/// Writes `audio` (channels by frames) as a 32-bit float WAV file, replacing any file at `path`.
pub fn write_wav(path: impl AsRef<Path>, audio: ArrayView2<f32>, sample_rate: u32) -> Result<()> {
    let path = path.as_ref();
    let (channels, frames) = audio.dim();
    let refuse = |problem: String| Error::file(path, format!("cannot be written: {problem}"));
    AudioFormat { sample_rate, channels }.check().map_err(|error| refuse(error.to_string()))?;
    if channels > MAX_CHANNELS {
        return Err(refuse(format!("{channels} channels are too many; pass channels by frames")));
    }
    if audio.len() > MAX_SAMPLES {
        return Err(refuse(format!(
            "{frames} frames exceed WAV's limit of 4 GiB; split the audio"
        )));
    }
    let spec = WavSpec {
        channels: channels as u16,
        sample_rate,
        bits_per_sample: 32,
        sample_format: SampleFormat::Float,
    };
    let write = || {
        let mut writer = WavWriter::create(path, spec)?;
        audio.t().iter().try_for_each(|&sample| writer.write_sample(sample))?;
        writer.finalize()
    };
    write().map_err(|error| match error {
        hound::Error::IoError(cause) => Error::io("write", path, cause),
        other => Error::io("write", path, io::Error::other(other)),
    })
}
