//! Loading a speech dataset's clips and transcripts, and skipping unusable clips with a warning.

use std::path::{Path, PathBuf};

use consort_data::{IndexedFile, Split, read_transcripts};
use consort_job::{Error, Result, progress::warn_of};
use rayon::prelude::*;

use super::{Config, prepared};
use crate::inputs::open_files;

const LIST: &str = "metadata.csv";
/// A larger list takes seconds to read, so reading it is logged.
const SLOW_LIST_BYTES: u64 = 1 << 21;

pub(super) struct Clip {
    pub(super) file: IndexedFile,
    /// The number of spectrogram frames.
    pub(super) frames: usize,
    pub(super) tokens: Vec<String>,
    /// The transcript. A prepared dataset has only tokens, which are joined.
    pub(super) text: String,
}

impl Clip {
    pub(super) fn name(&self) -> String {
        self.file.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// The clips of `sources` that are at most `max_frames` long. `key` is the setting that lists them.
pub(super) fn open(
    config: &Config,
    key: &str,
    sources: &[PathBuf],
    max_frames: u64,
) -> Result<Vec<Clip>> {
    let Config { audio, data, .. } = config;
    let split = if key == "data.valid" { Split::Validation } else { Split::Training };
    let mut clips = Vec::new();
    for source in sources {
        let (list, rows) = rows_of(config, source, split)?;
        let (files, texts): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        for (file, (tokens, text)) in open_files(&list, &files)?.into_iter().zip(texts) {
            let frames = audio.frames_of(file.frames_at(audio.sample_rate) as usize);
            clips.push(Clip { frames, file, tokens, text });
        }
    }
    // The STFT reflect-pads half an FFT frame at each end, and a clip must be longer than that.
    let shortest = data.min_secs.max((audio.n_fft / 2 + 1) as f64 / f64::from(audio.sample_rate));
    let filters: [(String, Test); 4] = [
        ("without text".into(), &|clip| clip.tokens.iter().all(|it| it.trim().is_empty())),
        (format!("under data.min_secs = {}", data.min_secs), &|clip| {
            clip.file.duration_secs() < shortest
        }),
        (format!("over data.max_secs = {}", data.max_secs), &|clip| {
            clip.file.duration_secs() > data.max_secs
        }),
        (format!("over batch.frames = {max_frames}"), &|clip| clip.frames as u64 > max_frames),
    ];
    let count = clips.len();
    for (reason, applies) in filters {
        let names =
            Vec::from_iter(clips.extract_if(.., |clip| applies(clip)).map(|clip| clip.name()));
        warn_of(&names, &format!("of {count} clips of {key} are left out, as {reason}"));
    }
    let cut = Vec::from_iter(clips.iter().filter(|it| it.tokens.len() > it.frames).map(Clip::name));
    let what = "have more tokens than frames, so their texts are truncated; check the transcripts";
    warn_of(&cut, &format!("clips of {key} {what}"));
    if clips.is_empty() && !sources.is_empty() {
        return Err(Error::Input(format!("none of the {count} clips of {key} can be used")));
    }
    Ok(clips)
}

type Test<'a> = &'a dyn Fn(&Clip) -> bool;

/// Audio files, each with its transcript as tokens and as text.
type Rows = Vec<(PathBuf, (Vec<String>, String))>;

/// Finds the clip list at or in `source`, and returns its path and rows.
fn rows_of(config: &Config, source: &Path, split: Split) -> Result<(PathBuf, Rows)> {
    let places = [source.into(), source.join(LIST), source.join(prepared::FILE)];
    let Some(list) = places.into_iter().chain(split.list_in(source)).find(|path| path.is_file())
    else {
        let (source, arrow) = (source.display(), prepared::FILE);
        return Err(Error::Input(format!(
            "{source} is neither a list of clips nor a folder with a {LIST} or a {arrow}"
        )));
    };
    if list.metadata().is_ok_and(|metadata| metadata.len() > SLOW_LIST_BYTES) {
        tracing::info!("reading {}", list.display());
    }
    let rows = match list.extension().is_some_and(|extension| extension == "arrow") {
        true => {
            let with_text =
                |(path, tokens): (_, Vec<String>)| (path, (tokens.clone(), tokens.concat()));
            prepared::read(&list)?.into_iter().map(with_text).collect()
        }
        false => read_transcripts(&list)?
            .into_par_iter()
            .map(|row| (row.path, (config.text.tokenizer.tokens(&row.text), row.text)))
            .collect(),
    };
    Ok((list, rows))
}
