//! The doctor's check that each clip's text is what is said in it.

use std::collections::BTreeSet;

use consort_dist::Solo;
use consort_job::{
    Result,
    doctor::{Audit, Kind},
    progress::Watch,
};

use super::clips::Clip;
use crate::recognition::{Recognizer, errors::letters};

/// A text is wrong if more than this share of its letters must change to give the transcript.
const MOST_EDITS: f64 = 0.5;

pub(super) fn check(recognizer: &Recognizer, clips: &[&Clip], audit: &mut Audit) -> Result<()> {
    let (mut watch, mut seen) = (Watch::new(&Solo), BTreeSet::new());
    for (clip, done) in clips.iter().zip(0..) {
        watch.at("transcribing", done, clips.len() as u64)?;
        if !seen.insert((clip.file.path(), &clip.text)) {
            continue;
        }
        let heard = match recognizer.transcribe_file(&clip.file) {
            // The check of the recordings reports a damaged file.
            Err(error) if error.is_bad_input() => continue,
            heard => heard?.text,
        };
        if distance(&clip.text, &heard) > MOST_EDITS {
            let (path, text) = (clip.file.path().display(), &clip.text);
            audit.cases.insert((
                Kind::WRONG_TEXT,
                format!("{path} has {text:?}, but Whisper hears {heard:?}"),
            ));
        }
    }
    audit.notes.push(format!("Whisper checked the texts of {} clips", seen.len()));
    Ok(())
}

/// The share of letters that differ, from 0 to 1.
fn distance(text: &str, heard: &str) -> f64 {
    let [text, heard] = [text, heard].map(letters);
    strsim::generic_levenshtein(&text, &heard) as f64 / text.len().max(heard.len()).max(1) as f64
}
