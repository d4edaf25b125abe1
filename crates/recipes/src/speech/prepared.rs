//! Reading the `raw.arrow` file of a dataset prepared by upstream F5-TTS.

use std::{fs::File, io::BufReader, panic::catch_unwind, path::Path};

use arrow_array::{Array, cast::AsArray};
use arrow_ipc::reader::StreamReader;

use consort_job::{Error, Result};

/// Audio files, each with the tokens of its transcript.
type Rows = Vec<(std::path::PathBuf, Vec<String>)>;

pub(super) const FILE: &str = "raw.arrow";

/// Each clip's file and tokens. Untokenized text is split into characters.
pub(super) fn read(path: &Path) -> Result<Rows> {
    // Catch panics: the Arrow reader trusts the sizes in a file, and panics on some wrong ones.
    let outcome = catch_unwind(|| rows(path)).unwrap_or_else(|_| Err("it is damaged".into()));
    outcome.map_err(|problem| Error::Input(format!("cannot read {}: {problem}", path.display())))
}

fn rows(path: &Path) -> Result<Rows, Box<dyn std::error::Error>> {
    let mut rows = Vec::new();
    for batch in StreamReader::try_new(BufReader::new(File::open(path)?), None)? {
        let batch = batch?;
        let column = |name| batch.column_by_name(name).ok_or(format!("it has no column `{name}`"));
        let (files, texts) = (strings(column("audio_path")?)?, column("text")?);
        let tokens: Vec<Vec<String>> = match texts.as_list_opt::<i32>() {
            Some(lists) => lists
                .iter()
                .map(|it| it.map_or(Ok(Vec::new()), |it| strings(&it)))
                .collect::<Result<_, _>>()?,
            None => strings(texts)?
                .iter()
                .map(|text| text.chars().map(String::from).collect())
                .collect(),
        };
        let beside = |file: String| {
            Some(path.with_file_name(&file)).filter(|it| it.exists()).unwrap_or(file.into())
        };
        rows.extend(files.into_iter().map(beside).zip(tokens));
    }
    Ok(rows)
}

fn strings(array: &dyn Array) -> Result<Vec<String>, String> {
    let owned = |text: Option<&str>| text.unwrap_or_default().to_owned();
    let short = array.as_string_opt::<i32>().map(|rows| rows.iter().map(owned).collect());
    let long = || array.as_string_opt::<i64>().map(|rows| rows.iter().map(owned).collect());
    short.or_else(long).ok_or_else(|| format!("expected text, but found {}", array.data_type()))
}
