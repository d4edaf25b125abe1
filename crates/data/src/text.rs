//! Reading a text file of bounded size, however it was saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::{Error, Result};

/// A file's text, with every line ending as `\n`. It is UTF-8 or UTF-16, or else, with a warning,
/// Windows-1252. A file or a pipe of over `max_bytes` is refused without reading more than those.
pub fn read_text(path: impl AsRef<Path>, max_bytes: u64) -> Result<String> {
    let path = path.as_ref();
    let failed = |cause| Error::io("read", path, cause);
    let (file, mut bytes) = (File::open(path).map_err(failed)?, Vec::new());
    let mut file = file.take(max_bytes.saturating_add(1));
    if file.get_ref().metadata().map_err(failed)?.len() > max_bytes
        || file.read_to_end(&mut bytes).map_err(failed)? as u64 > max_bytes
    {
        let problem = format!("is over {}, the limit for such a file; shorten it", size(max_bytes));
        return Err(Error::file(path, problem));
    }
    let (encoding, mark_bytes) = Encoding::for_bom(&bytes).unwrap_or(match bytes[..] {
        [1..=255, 0, ..] => (UTF_16LE, 0),
        [0, 1..=255, ..] => (UTF_16BE, 0),
        _ => (UTF_8, 0),
    });
    let decoded =
        encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_bytes..]);
    let is_guessed = decoded.is_none();
    let text = decoded.unwrap_or_else(|| WINDOWS_1252.decode_without_bom_handling(&bytes).0);
    if text.contains('\0') || (is_guessed && mark_bytes > 0) {
        return Err(Error::file(path, "is not plain text; save it as text or CSV, in UTF-8"));
    }
    if is_guessed {
        let path = path.display();
        tracing::warn!("{path} is not UTF-8, and is read as Windows-1252; save it as UTF-8");
    }
    // DOS ended files with a control character.
    Ok(text.trim_end_matches('\x1a').replace("\r\n", "\n").replace('\r', "\n"))
}

fn size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() as usize / 10).min(3);
    format!("{} {}", bytes >> (10 * power), ["bytes", "KiB", "MiB", "GiB"][power])
}
