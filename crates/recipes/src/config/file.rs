//! Reading TOML and YAML as people save them.

use std::{fs::File, io::Read, path::Path};

use serde_json::Value;

use crate::{Error, Result};

/// Some of PASE's files list 60,000 room responses.
const MAX_BYTES: u64 = 16 << 20;
const MAX_DEPTH: usize = 16;

/// The file's top-level table. Its extension says which language it is in.
pub(super) fn read(path: &Path) -> Result<Value> {
    let parse = || {
        let text = read_text(path)?;
        let extension = path.extension().map(|extension| extension.to_ascii_lowercase());
        let table = match extension.as_ref().and_then(|extension| extension.to_str()) {
            Some("toml") => parse_toml(&text)?,
            Some("yaml" | "yml" | "json") => parse_yaml(&text)?,
            _ if text.trim_start().starts_with('{') => parse_yaml(&text)?,
            _ => parse_toml(&text).or_else(|_| parse_yaml(&text)).unwrap_or_default(),
        };
        match table.as_object().is_some_and(|sections| !sections.is_empty()) {
            true => Ok(table),
            false => {
                Err("it holds no settings; a config is a .toml or .yaml file of sections".into())
            }
        }
    };
    parse().map_err(|fault: String| Error::Config(format!("config {}: {fault}", path.display())))
}

/// Text in UTF-8 or, after a byte-order mark, UTF-16. Other bytes pass only within comments,
/// since a guess at their encoding could name the wrong stem or folder.
fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? as u64 > MAX_BYTES {
        return Err(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20));
    }
    let utf16 = |units: &[u8], decode: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &units.as_chunks().0.iter().copied().map(decode).collect::<Vec<_>>(),
        )
    };
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xFE, 0xFF, units @ ..] => utf16(units, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, text @ ..] | text => String::from_utf8_lossy(text).into_owned(),
    };
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let is_garbled = |line: &str| {
        line.split('#')
            .next()
            .is_some_and(|code| code.contains([char::REPLACEMENT_CHARACTER, '\0']))
    };
    match text.lines().position(is_garbled) {
        Some(index) => Err(format!("line {} is not UTF-8 text; save the file as UTF-8", index + 1)),
        None => Ok(text),
    }
}

pub(super) fn parse_toml(text: &str) -> Result<Value, String> {
    toml::from_str(text).map_err(abridge)
}

fn parse_yaml(text: &str) -> Result<Value, String> {
    let options = serde_saphyr::options! {
        // `no` may be a stem's name; the key's type decides later whether it means false.
        strict_booleans: true,
        budget: serde_saphyr::budget! { max_depth: MAX_DEPTH },
    };
    serde_saphyr::from_str_with_options(text, options).map_err(abridge)
}

/// A parser's message, without the whole of a very long line that it quotes.
fn abridge(error: impl ToString) -> String {
    // That advice is for programmers.
    let message = error
        .to_string()
        .replace(", set DuplicateKeyPolicy in Options if acceptable", "; keep one");
    let start = |line: &str| line.chars().take(200).collect::<String>();
    Vec::from_iter(message.lines().map(start)).join("\n")
}

/// A value from a flag or a variable: a number, a truth value or a list as in YAML, or else text.
pub(super) fn parse_value(text: &str) -> Value {
    let text = text.trim();
    let is_structured = text.starts_with(['[', '{', '"', '\'']);
    let is_word = !text.is_empty() && !text.contains([' ', '#', ':']);
    match parse_yaml(text) {
        Ok(value) if is_structured || (is_word && !value.is_string()) => value,
        _ => Value::from(text),
    }
}
