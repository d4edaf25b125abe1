//! Lists of audio files with what is said in them, as a `metadata.csv` is.

use std::path::{Path, PathBuf};

use super::{Row, Table, delimited::Rows, find_columns, json_lines, read_text};
use crate::{Error, Result};

const COLUMNS: [&[&str]; 2] =
    [Table::PATH_COLUMN, &["text", "transcript", "transcription", "sentence"]];
/// The likeliest first, since a path or a text may hold the later ones.
const SEPARATORS: [char; 4] = ['|', '\t', ',', ';'];

/// One row of a list of clips.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transcript {
    /// The audio file, which need not exist.
    pub path: PathBuf,
    /// What is said. It may be empty.
    pub text: String,
    /// The line on which the row starts, counted from 1.
    pub line: usize,
}

/// Reads a [`Table`] of paths and texts, with a header or without.
///
/// Without one, or with one of just those two, a row's text is all that follows its path, quotes and
/// separators too. A file is looked for as [`Table::path_in`] does, and then in the folder `wavs`
/// beside the table, with `.wav` added if need be. LJSpeech's three columns give their last.
pub fn read_transcripts(path: impl AsRef<Path>) -> Result<Vec<Transcript>> {
    let (path, text) = (path.as_ref(), &read_text(path.as_ref())?);
    let table = match separator_of(path, text) {
        Some(separator) => of_two_columns(path, text, separator)?,
        None => Table::read(path, &COLUMNS)?,
    };
    let transcript = |row: &Row| {
        let text = row.cells.get(1).cloned().unwrap_or_default();
        Ok(Transcript { path: find(&table, row)?, text, line: row.line })
    };
    table.rows.iter().map(transcript).collect()
}

fn header_places(row: &Row) -> Option<Vec<usize>> {
    find_columns(row.cells.iter().map(String::as_str), &COLUMNS).ok()
}

/// `None` for a table that has some other header.
fn separator_of(path: &Path, text: &str) -> Option<char> {
    const LOOKED_AT: usize = 50;
    let table = Table { path: path.into(), rows: Vec::new() };
    for separator in SEPARATORS {
        let mut rows = Rows::new(path, text, separator).take(LOOKED_AT).flatten().enumerate();
        if let Some((index, header)) = rows.find(|(_, row)| header_places(row).is_some()) {
            let is_plain =
                index == 0 && header.cells.len() == 2 && header_places(&header)? == [0, 1];
            return is_plain.then_some(separator);
        }
    }
    let count = |separator: char, counts: &dyn Fn(&Row) -> bool| {
        let rows = Rows::new(path, text, separator).with_open_end().take(LOOKED_AT).flatten();
        rows.filter(|row| row.cells.len() == 2 && counts(row)).count()
    };
    let names_file = |row: &Row| find(&table, row).is_ok_and(|path| path.is_file());
    let found = SEPARATORS.into_iter().find(|&it| count(it, &names_file) > 0);
    found
        .or_else(|| SEPARATORS.into_iter().find(|&it| count(it, &|_| true) > 0))
        .filter(|_| !json_lines::is_json(text))
}

fn of_two_columns(path: &Path, text: &str, separator: char) -> Result<Table> {
    let mut rows = Rows::new(path, text, separator).with_open_end().collect::<Result<Vec<_>>>()?;
    let count = rows.len();
    rows.retain(|row| header_places(row).is_none());
    let extra = |row: &Row| row.cells.get(1).map_or(0, |text| text.matches(separator).count());
    // Commas are too common in speech to tell anything.
    let has_more_columns = matches!(separator, '|' | '\t')
        && rows.len() == count.max(2)
        && rows.iter().all(|row| extra(row) > 0 && extra(row) == extra(&rows[0]));
    if has_more_columns {
        if extra(&rows[0]) > 1 || Path::new(&rows[0].cells[0]).extension().is_some() {
            let problem = format!(
                "every row has {} cells, so it is not clear which is the text; add a header that \
                 calls two of the columns `audio_file` and `text`",
                extra(&rows[0]) + 2
            );
            return Err(Error::file(path, problem));
        }
        for row in &mut rows {
            row.cells[1] = row.cells[1].rsplit(separator).next().unwrap_or_default().trim().into();
        }
    }
    Ok(Table { path: path.into(), rows })
}

fn find(table: &Table, row: &Row) -> Result<PathBuf> {
    let (named, cell) = (table.path_in(row, 0)?, &row.cells[0]);
    let folder = table.path.parent().unwrap_or(Path::new(""));
    let others = [format!("wavs/{cell}"), format!("wavs/{cell}.wav"), format!("{cell}.wav")];
    let mut places = [named.clone()].into_iter().chain(others.map(|it| folder.join(it)));
    Ok(places.find(|path| path.is_file()).unwrap_or(named))
}
