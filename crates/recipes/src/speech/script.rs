//! What `speak` is asked to say: a list of texts, each of which may switch between named voices.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use consort_job::{Error, Result};

/// About 20 hours of speech.
const MAX_SCRIPT_BYTES: u64 = 1 << 20;
const MAX_LIST_BYTES: u64 = 1 << 24;
/// Upstream's name for the voice that a text starts in.
pub const MAIN_VOICE: &str = "main";

/// Reads a text file of up to 1 MiB to speak.
pub fn read_script(path: &Path) -> Result<String> {
    Ok(consort_data::read_text(path, MAX_SCRIPT_BYTES)?)
}

/// Reads a file of up to 16 MiB with a text on each line. Returns each text's file name, without an extension, and the text.
///
/// Lines of the form `name|text`, as in a `metadata.csv`, name their files. Others are numbered by line.
pub fn read_list(path: &Path) -> Result<Vec<(PathBuf, String)>> {
    parse_list(&consort_data::read_text(path, MAX_LIST_BYTES)?)
        .map_err(|problem| Error::Input(format!("{}: {problem}", path.display())))
}

fn parse_list(list: &str) -> Result<Vec<(PathBuf, String)>, String> {
    let list = list.replace("\r\n", "\n");
    let lines = (1..).zip(list.split(['\n', '\r'])).map(|(number, line)| {
        (number, line.trim_end_matches(|letter: char| letter == '|' || letter.is_whitespace()))
    });
    let lines = lines.filter(|(_, line)| !line.is_empty());
    let has_names = lines.clone().next().ok_or("it has no text")?.1.contains('|');
    if !has_names && lines.clone().all(|(_, line)| looks_like_columns(line)) {
        return Err("every line seems to start with a column of names; write `name|text`, or a space after the comma if it is all text".into());
    }
    let (mut texts, mut taken) = (Vec::new(), BTreeMap::new());
    for (number, line) in lines {
        let (name, text) = match Vec::from_iter(line.split('|').map(str::trim))[..] {
            [text] if !has_names => (format!("{number:04}"), text.to_owned()),
            ["audio_file" | "path", "text"] if texts.is_empty() => continue,
            [name, text] if has_names => match (unquoted(name), unquoted(text)) {
                (Some(name), Some(text)) => (file_stem(name).into(), text.replace("\"\"", "\"")),
                _ => (file_stem(name.trim_matches('"')).into(), text.into()),
            },
            _ => {
                return Err(format!(
                    "line {number} has another number of `|`; write every line as `name|text`, or none"
                ));
            }
        };
        if name.is_empty() || name.starts_with('.') {
            return Err(format!("line {number} has no file name before its `|`"));
        } else if let Some(other) = taken.insert(name.to_lowercase(), number) {
            return Err(format!("lines {other} and {number} both name {name}; rename one"));
        }
        texts.push((name.into(), text));
    }
    Ok(texts)
}

/// Whether a tab, comma or semicolon joins the first word to the next, as it does in a table and not in prose.
fn looks_like_columns(line: &str) -> bool {
    line.trim().split_once(['\t', ',', ';']).is_some_and(|(first, rest)| {
        first.bytes().all(|byte| byte.is_ascii_graphic())
            && rest.starts_with(|letter: char| letter.is_alphabetic() || letter == '"')
    })
}

fn unquoted(field: &str) -> Option<&str> {
    field.strip_prefix('"')?.strip_suffix('"')
}

/// The last part of a path, without an audio file's extension.
fn file_stem(path: &str) -> &str {
    let name = path.rsplit(['/', '\\', ':']).next().unwrap_or_default();
    let is_audio = |extension: &str| {
        consort_data::AUDIO_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
    };
    name.rsplit_once('.')
        .filter(|(_, extension)| is_audio(extension))
        .map_or(name, |(stem, _)| stem)
}

/// Splits `text` at tags such as `[anna]` into `(voice, text)`. With only the main voice, brackets are just text.
pub(super) fn turns<'a, V>(
    text: &'a str,
    voices: &'a BTreeMap<String, V>,
) -> Result<Vec<(&'a V, &'a str)>> {
    let has_tags = voices.keys().any(|name| name != MAIN_VOICE);
    let (mut turns, mut voice, mut start) = (Vec::new(), MAIN_VOICE, 0);
    for (open, _) in text.match_indices('[').filter(|_| has_tags) {
        let name =
            text[open + 1..].split(|letter: char| !is_in_name(letter)).next().unwrap_or_default();
        if !name.is_empty() && text[open + 1 + name.len()..].starts_with(']') {
            turns.push((voice, &text[start..open]));
            (voice, start) = (name, open + name.len() + 2);
        }
    }
    turns.push((voice, &text[start..]));
    turns.retain(|(_, text)| !text.trim().is_empty());
    if turns.is_empty() {
        return Err(Error::Input("there is no text to speak".into()));
    }
    let with_voice = |(name, text): (&str, &'a str)| match voices.get(name) {
        Some(voice) => Ok((voice, text)),
        None if name == MAIN_VOICE => Err(Error::Input(
            "the text does not start with a voice's tag; add one, or give --reference".into(),
        )),
        None => Err(Error::Input(format!(
            "the text has the tag [{name}], but there is no such voice; add --voice {name}=FILE"
        ))),
    };
    turns.into_iter().map(with_voice).collect()
}

/// Whether a voice's name may have this character.
pub fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_' || letter == '-'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_numbers_or_names_its_files_within_the_output_folder() {
        let pairs = |pairs: [(&str, &str); 2]| {
            Ok(pairs.map(|(name, text)| (name.into(), text.into())).to_vec())
        };
        assert_eq!(parse_list("One.\r\n\r\n Two.\r"), pairs([("0001", "One."), ("0003", "Two.")]));
        assert_eq!(
            parse_list("audio_file|text\n../a.WAV | One\nv1.2|Two"),
            pairs([("a", "One"), ("v1.2", "Two")])
        );
        assert_eq!(
            parse_list("\"a\"|\"Say \"\"one\"\"\"|\n||\nb|\"Two\""),
            pairs([("a", "Say \"one\""), ("b", "\"Two\"")])
        );
        assert_eq!(parse_list("Yes, sir\n1,000"), pairs([("0001", "Yes, sir"), ("0002", "1,000")]));
        for (list, problem) in [
            ("a.wav,One\nb.wav,Two", "column of names"),
            ("a\tOne", "column of names"),
            ("a|b\nc", "line 2"),
            ("a|b\nA.wav|c", "lines 1 and 2"),
            ("..|a", "no file name"),
            (" ", "no text"),
        ] {
            assert!(parse_list(list).unwrap_err().contains(problem), "{list}");
        }
    }

    #[test]
    fn tags_switch_voices_only_if_there_are_several() {
        let mut voices = BTreeMap::from([(MAIN_VOICE.to_owned(), 0)]);
        assert_eq!(turns("a [b] c", &voices).unwrap(), [(&0, "a [b] c")]);
        voices.insert("b".into(), 1);
        assert_eq!(
            turns("a [b] c [d e][main]f[b] ", &voices).unwrap(),
            [(&0, "a "), (&1, " c [d e]"), (&0, "f")]
        );
        assert!(turns("[x] a", &voices).unwrap_err().to_string().contains("--voice x=FILE"));
    }
}
