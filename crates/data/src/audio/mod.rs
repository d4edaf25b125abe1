//! Reading, converting and writing audio files.

mod codec;
mod file;
mod format;
mod packets;
mod resample;
mod stream;
mod write;

pub use file::AudioFile;
pub use format::AudioFormat;
pub use resample::resample;
pub use write::write_wav;
