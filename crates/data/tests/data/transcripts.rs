//! A list of clips gives the same paths and texts however it was written.

use std::fs;

use consort_data::{Result, read_transcripts};
use tempfile::tempdir;

use crate::assert_refused;

/// `ROOT` in `text` stands for the list's folder.
fn read(text: &str) -> Result<Vec<[String; 2]>> {
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("wavs")).unwrap();
    for [name, _] in EXPECTED {
        fs::write(folder.path().join(name), "").unwrap();
    }
    let list = folder.path().join("metadata.csv");
    fs::write(&list, text.replace("ROOT", folder.path().to_str().unwrap())).unwrap();
    let relative = |row: consort_data::Transcript| {
        [row.path.strip_prefix(folder.path()).unwrap().to_str().unwrap().to_owned(), row.text]
    };
    Ok(read_transcripts(list)?.into_iter().map(relative).collect())
}

const EXPECTED: [[&str; 2]; 2] = [["wavs/a.wav", "\"Café\", she said; no"], ["wavs/b c.wav", "7"]];
const PLAIN: &str = "wavs/a.wav|\"Café\", she said; no\nwavs/b c.wav|7\n";

#[test]
fn every_usual_form_gives_the_same_clips() {
    let forms = [
        PLAIN,
        &format!("\u{feff}{}\r\n\r\n", PLAIN.replace('\n', "\r\n")),
        &format!("audio_file|text\n{PLAIN}"),
        &PLAIN.replace('|', "\t"),
        &PLAIN.replace('|', ","),
        &PLAIN.replace('|', " | "),
        &PLAIN.replace("wavs/", "ROOT/wavs/"),
        &PLAIN.replace("wavs/", "").replace(".wav", ""),
        "path,text\nwavs/a.wav,\"\"\"Café\"\", she said; no\"\nwavs/b c.wav,7\n",
        "sentence\tspeaker\tpath\n\"\"\"Café\"\", she said; no\"\t1\twavs/a.wav\n7\t2\twavs/b c.wav\n",
        "a|raw|\"Café\", she said; no\nb c|seven|7\n",
    ];
    for form in forms {
        assert_eq!(read(form).unwrap(), EXPECTED, "{form}");
    }
}

#[test]
fn a_text_keeps_its_separators_and_may_be_empty() {
    let rows = read("wavs/a.wav|this|that\nwavs/b c.wav|\n").unwrap();
    assert_eq!(rows, [["wavs/a.wav", "this|that"], ["wavs/b c.wav", ""]]);
}

#[test]
fn a_third_column_without_a_header_is_not_guessed_at() {
    let rows = read("wavs/a.wav|Hello|anna\nwavs/b c.wav|Bye|bert\n");
    assert_refused(rows, &["metadata.csv", "3 cells", "add a header"]);
}
