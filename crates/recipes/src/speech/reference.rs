//! Preparing a reference recording and its text as upstream does: at most 12 s, ending at a pause.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use candle_core::Device;
use consort_data::{AudioFile, AudioFormat};
use consort_job::{Error, Result};

use super::{Config, sentences};
use crate::recognition::{
    Recognizer,
    errors::letters,
    pauses::{self, BLOCKS_PER_SEC, power_of},
};

/// Lengths are in blocks of 10 ms.
const MAX_BLOCKS: usize = 12 * BLOCKS_PER_SEC;
/// Only the start of a long recording is read.
const READ_SECS: u64 = 180;
/// The pauses to cut at, as `(blocks, level in dB)`. Short ones are used if the long ones do not suffice.
const PAUSES: [(usize, f32); 2] = [(100, -50.0), (10, -40.0)];
/// The most of a pause that is kept beside the speech on each side of it.
const KEPT_BLOCKS: usize = 100;
const SILENT_DB: f32 = -42.0;
const END_PAUSE_BLOCKS: usize = 5;

/// A recording of the voice to imitate, with its transcript.
#[derive(Clone, Debug)]
pub struct Reference {
    pub(super) path: PathBuf,
    /// Mono, at the model's sample rate.
    pub(super) samples: Vec<f32>,
    /// It ends as upstream's prompt does.
    pub(super) text: String,
}

impl Reference {
    /// Opens recordings, each with its transcript if there is one. Whisper is loaded only if a recording has no text,
    /// or is so long that it is cut and its text with it.
    pub fn open_all(
        sources: &[(PathBuf, Option<String>)],
        config: &Config,
        device: &Device,
    ) -> Result<Vec<Self>> {
        let mut loaded = None;
        let open = |(path, text): &(PathBuf, Option<String>)| {
            Self::open(path, text.as_deref(), config, |samples| {
                let opened =
                    loaded.take().map_or_else(|| Recognizer::open(&config.recognition, device), Ok);
                let recognizer = loaded.insert(opened.map_err(|error| {
                    let advice = "A reference of up to 12 s with its text needs no Whisper";
                    Error::Input(format!(
                        "{} must be transcribed, but {error}. {advice}",
                        path.display()
                    ))
                })?);
                let heard = recognizer.transcribe(samples, config.audio.sample_rate, None)?;
                Ok(if heard.is_credible { heard.text } else { String::new() })
            })
        };
        sources.iter().map(open).collect()
    }

    fn open(
        path: &Path,
        text: Option<&str>,
        config: &Config,
        hear: impl FnOnce(&[f32]) -> Result<String>,
    ) -> Result<Self> {
        let (file, rate) = (AudioFile::open(path)?, config.audio.sample_rate);
        let unusable =
            |problem: &str| Error::Input(format!("the reference {} {problem}", path.display()));
        let len = file.frames_at(rate).min(READ_SECS * u64::from(rate));
        let whole = Vec::from_iter(file.read(
            AudioFormat { sample_rate: rate, channels: 1 },
            0,
            len as usize,
        )?);
        let (levels, block) = (pauses::levels(&whole, rate), pauses::block_len(rate));
        let (blocks, is_loud) =
            (kept_blocks(&levels), |index: &usize| levels[*index] >= power_of(SILENT_DB));
        let ends = blocks.iter().position(is_loud).zip(blocks.iter().rposition(is_loud));
        let blocks = ends.map_or(&[][..], |(first, last)| &blocks[first..=last]);
        let mut samples = Vec::from_iter(
            blocks.iter().flat_map(|&index| whole[index * block..].iter().take(block)).copied(),
        );
        if samples.len() <= config.audio.n_fft {
            return Err(unusable("is silent, or too short"));
        }
        samples.resize(samples.len() + END_PAUSE_BLOCKS * block, 0.0);

        let after = blocks.last().map_or(0, |last| last + 1);
        let is_cut = len < file.frames_at(rate)
            || levels.len() > MAX_BLOCKS && (after..levels.len()).any(|index| is_loud(&index));
        let given = sentences::pieces(text.unwrap_or_default(), usize::MAX).concat();
        let mut text = given.clone();
        if is_cut || given.is_empty() {
            let heard = hear(&samples)?;
            text = if given.is_empty() { heard } else { said_part(&given, &heard).into() };
            if letters(&text).is_empty() {
                return Err(unusable(
                    "has no speech that Whisper recognises; give one of up to 12 s, with its text",
                ));
            }
            let secs = samples.len() as f64 / f64::from(rate);
            tracing::info!("reference: {secs:.1} s of {}, which say: {text}", path.display());
        }
        text += match text.chars().last() {
            Some('。') => "",
            Some('.') => "  ",
            _ => ".  ",
        };
        Ok(Self { path: path.into(), samples, text })
    }
}

/// The blocks of the first 12 s of speech, up to a pause if there is one. Long pauses are shortened.
fn kept_blocks(levels: &[f32]) -> Vec<usize> {
    let mut kept = Vec::new();
    for pause in PAUSES {
        kept.clear();
        for span in between_pauses(levels, pause) {
            if kept.len() > MAX_BLOCKS / 2 && kept.len() + span.len() > MAX_BLOCKS {
                break;
            }
            kept.extend(span);
        }
        if kept.len() <= MAX_BLOCKS {
            break;
        }
    }
    kept.truncate(MAX_BLOCKS);
    kept
}

/// The stretches of speech, each with up to half of the pauses around it.
fn between_pauses(levels: &[f32], (len, decibels): (usize, f32)) -> Vec<Range<usize>> {
    let mut is_pause = vec![false; levels.len()];
    for (start, window) in levels.windows(len).enumerate() {
        if window.iter().sum::<f32>() <= len as f32 * power_of(decibels) {
            is_pause[start..start + len].fill(true);
        }
    }
    let (mut spans, mut start) = (Vec::<Range<usize>>::new(), 0usize);
    for run in is_pause.chunk_by(|a, b| a == b) {
        if !run[0] {
            let mut span = start.saturating_sub(KEPT_BLOCKS)..start + run.len() + KEPT_BLOCKS;
            if let Some(last) = spans.last_mut().filter(|last| last.end > span.start) {
                let middle = (last.end - KEPT_BLOCKS + start) / 2;
                (last.end, span.start) = (middle, middle);
            }
            spans.push(span);
        }
        start += run.len();
    }
    spans.into_iter().map(|span| span.start..span.end.min(levels.len())).collect()
}

/// The start of `text`, in whole words, that is nearest to what was `heard`.
fn said_part<'a>(text: &'a str, heard: &str) -> &'a str {
    let heard = letters(heard);
    let ends = text
        .char_indices()
        .filter(|&(_, letter)| letter == ' ' || letter > '\u{3000}' && letter.is_alphabetic());
    let starts =
        ends.map(|(end, _)| &text[..end]).chain([text]).map(|start| (start, letters(start)));
    let candidates = starts.take_while(|(_, said)| said.len() <= 2 * heard.len());
    // A slightly longer start wins a tie, since Whisper more often misspells a last word than makes one up.
    let nearest = candidates.min_by_key(|(start, said)| {
        (strsim::generic_levenshtein(said, &heard), usize::MAX - start.len())
    });
    nearest.map_or("", |(start, _)| start.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_reference_ends_in_the_last_pause_before_12_s() {
        let kept = |lens: &[usize]| {
            let levels = (0..)
                .zip(lens)
                .flat_map(|(index, &len)| vec![if index % 2 == 0 { 0.01 } else { 0.0 }; len]);
            let blocks = kept_blocks(&Vec::from_iter(levels));
            (blocks.len(), blocks[blocks.len() - 1] + 1)
        };
        assert_eq!(kept(&[500, 20, 500]), (1020, 1020));
        assert_eq!(kept(&[500, 20, 500, 20, 500]), (1030, 1030));
        assert_eq!(kept(&[700, 120, 200, 20, 500]), (760, 760));
        assert_eq!(kept(&[100, 500, 100]), (400, 700));
        assert_eq!(kept(&[2000]), (1200, 1200));
    }

    #[test]
    fn the_text_is_cut_where_the_audio_is() {
        assert_eq!(
            said_part("It is 9 o'clock, Ann. Go to bed.", "it is nine o clock an"),
            "It is 9 o'clock, Ann."
        );
        assert_eq!(said_part("你好，世界。再见。", "你好世界"), "你好，世界。");
        assert_eq!(said_part("Anything", ""), "");
    }
}
