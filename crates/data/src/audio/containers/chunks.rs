//! The chunks of WAV and AIFF files.

use crate::audio::fault::Result;
use crate::audio::fields::Endian;
use crate::audio::source::Source;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Framing {
    /// A name and a size of 4 bytes each, and bodies padded to an even size.
    Riff(Endian),
    /// A GUID that begins with the name, a size of 8 bytes that counts both, and padding to 8.
    Wave64,
}

#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub(super) name: [u8; 4],
    /// Where the body begins.
    pub(super) offset: u64,
    /// The size of the body as the file states it.
    pub(super) size: u64,
}

impl Chunk {
    pub(super) fn end(self) -> u64 {
        self.offset.saturating_add(self.size)
    }

    /// As much of the body as any header's fields take.
    pub(super) fn head(self, source: &mut Source) -> Result<Vec<u8>> {
        Ok(source.bytes(self.offset, self.size.min(64))?.to_vec())
    }
}

impl Framing {
    /// The chunk whose header is at `offset`, unless the file ends there or has no name there.
    pub(super) fn chunk(self, source: &mut Source, offset: u64) -> Result<Option<Chunk>> {
        let header_bytes = if self == Self::Wave64 { 24 } else { 8 };
        let header = source.bytes(offset, header_bytes)?;
        let is_name = |name: &&[u8; 4]| name.iter().all(|byte| (b' '..=b'~').contains(byte));
        let name = header.first_chunk().filter(is_name);
        Ok(name.filter(|_| header.len() as u64 == header_bytes).map(|&name| {
            let size = match self {
                Self::Riff(endian) => endian.number(&header[4..]),
                Self::Wave64 => Endian::Little.number(&header[16..]).saturating_sub(header_bytes),
            };
            Chunk { name, offset: offset + header_bytes, size }
        }))
    }

    pub(super) fn after(self, source: &mut Source, chunk: Chunk) -> Result<Option<Chunk>> {
        let padding = chunk.size.wrapping_neg() % if self == Self::Wave64 { 8 } else { 2 };
        let padded = self.chunk(source, chunk.end().saturating_add(padding))?;
        // Some writers leave out the padding.
        let is_sound =
            |next: Chunk| next.end() <= source.len || matches!(&next.name, b"data" | b"SSND");
        if padded.is_some_and(is_sound) {
            return Ok(padded);
        }
        Ok(self.chunk(source, chunk.end())?.or(padded))
    }
}
