//! Cutting long recordings at their pauses into a dataset of transcribed clips.

use std::{
    fmt,
    ops::Range,
    path::{Path, PathBuf},
};

use candle_core::Device;
use consort_data::{AudioFile, AudioFormat, FileType, Output, Outputs, Provenance, read_text};
use consort_dist::Collective;
use consort_job::{Error, Result, config::section};
use serde::Serialize;

use super::{RecognitionConfig, Recognizer, errors::letters, network::SAMPLE_RATE, pauses};
use crate::bulk::{self, Job, Source};

/// The blocks that are read at once to measure a recording: a minute.
const READ_BLOCKS: usize = 6000;
/// The speech that a recording's language is detected from, in blocks.
const PROBE_BLOCKS: usize = 3000;

section! {
    /// What [`transcribe`] writes.
    #[derive(Clone, Debug)]
    #[non_exhaustive]
    pub struct DatasetOptions {
        /// A clip goes on through the ends of sentences until it lasts this many seconds.
        pub min_secs: f64 = 2.0,
        /// The longest clip, in seconds, from 1 to 30.
        pub max_secs: f64 = 15.0,
        /// The clips' container and sample type.
        pub file_type: FileType = FileType::WavFloat,
        /// Whether any existing file may be replaced.
        pub overwrites: bool = false,
    }
}

/// A dataset that [`transcribe`] has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DatasetSummary {
    /// Its `metadata.csv`.
    pub path: PathBuf,
    /// The number of clips.
    pub clips: usize,
}

impl fmt::Display for DatasetSummary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {} clips", self.path.display(), self.clips)
    }
}

/// Writes the clips of `inputs` (recordings, or folders of them) to `out/wavs`, and their texts to `out/metadata.csv`.
///
/// Each finished recording has its own list in `out/lists`, and is skipped the next time. The ranks share the recordings.
pub fn transcribe(
    (config, device): (&RecognitionConfig, &Device),
    inputs: &[PathBuf],
    out: &Path,
    options: &DatasetOptions,
    world: &dyn Collective,
) -> Result<DatasetSummary> {
    let DatasetOptions { min_secs, max_secs, file_type, overwrites } = *options;
    if !(1.0..=30.0).contains(&max_secs) || !(0.0..=max_secs).contains(&min_secs) {
        let rule = "--max-secs must be from 1 to 30, and --min-secs from 0 to that";
        return Err(Error::Input(format!("clips cannot last {min_secs} to {max_secs} s; {rule}")));
    }
    file_type.check(1).map_err(Error::Input)?;
    let sources = bulk::sources(inputs, out, clip_name)?;
    let outputs = Outputs::new(overwrites, sources.iter().map(|source| &source.path));
    let metadata =
        outputs.claim(out.join("metadata.csv"), &Provenance::new("transcribe").places(inputs))?;
    world.announce(0, "loading Whisper");
    let recognizer = Recognizer::open(config, device)?;

    let settings = format!("{} {min_secs} {max_secs} {file_type:?}", recognizer.identity);
    let job = |source: &Source| {
        let provenance = Provenance::new("transcribe").contents([&source.path]).settings(&settings);
        let output = outputs
            .claim(out.join("lists").join(&source.name).with_added_extension("txt"), &provenance)?;
        Ok((Job { output, cost: source.cost() }, provenance))
    };
    let (jobs, provenances): (Vec<_>, Vec<_>) = sources.iter().map(job).collect::<Result<_>>()?;
    let outcome = bulk::run(
        ("transcribing", "recordings"),
        &jobs,
        world,
        |index, progress| {
            let claim = |name: &str| Ok(outputs.claim(out.join(name), &provenances[index])?);
            let rows = cut(&recognizer, &sources[index], options, &claim, progress)?;
            Ok(jobs[index].output.write_bytes(rows)?)
        },
        |_| (),
    )?;

    let lists = jobs.iter().enumerate().filter(|(index, _)| !outcome.failed.contains(index));
    let rows = lists
        .map(|(_, job)| read_text(job.output.path(), u64::MAX))
        .collect::<Result<String, _>>()?;
    if world.rank() == 0 && !rows.is_empty() {
        metadata.write_bytes(&rows)?;
    }
    outcome.verdict()?;
    match rows.lines().count() {
        0 => Err(Error::Input(
            "Whisper heard no speech in the recordings; check that they play".into(),
        )),
        clips => Ok(DatasetSummary { path: metadata.path().into(), clips }),
    }
}

/// A recording's path as one file name, without the characters that a list cannot hold.
fn clip_name(relative: &Path) -> PathBuf {
    let is_unsafe = |letter: char| letter.is_control() || "/\\|\"".contains(letter);
    relative.with_extension("").to_string_lossy().replace(is_unsafe, "-").into()
}

/// Writes a recording's clips, and returns their lines of `metadata.csv`.
fn cut(
    recognizer: &Recognizer,
    source: &Source,
    options: &DatasetOptions,
    claim: &dyn Fn(&str) -> Result<Output>,
    progress: &mut dyn FnMut(f64) -> Result<()>,
) -> Result<String> {
    let file = AudioFile::open(&source.path)?;
    let read = |blocks: &Range<usize>, sample_rate: u32| {
        let [start, end] = [blocks.start, blocks.end].map(|block| {
            (block as u64 * u64::from(sample_rate) / pauses::BLOCKS_PER_SEC as u64)
                .min(file.frames_at(sample_rate))
        });
        file.read(AudioFormat { sample_rate, channels: 1 }, start, (end - start) as usize)
    };
    let samples_of = |blocks: &Range<usize>| read(blocks, SAMPLE_RATE).map(Vec::from_iter);
    let mut levels = Vec::new();
    for start in (0..file.frames_at(pauses::BLOCKS_PER_SEC as u32) as usize).step_by(READ_BLOCKS) {
        progress(0.0)?;
        levels.extend(pauses::levels(&samples_of(&(start..start + READ_BLOCKS))?, SAMPLE_RATE));
    }
    let clips = pauses::clips(&levels, [options.min_secs, options.max_secs]);
    // A single clip is often too short to tell its language, and a recording may open with music.
    let probe = clips.get(clips.len() / 3).map(|clip| clip.start..clip.start + PROBE_BLOCKS);
    let language = probe.map(|probe| recognizer.language_of(&samples_of(&probe)?)).transpose()?;

    let (mut rows, rate) = (String::new(), file.format().sample_rate);
    for (number, blocks) in (1..).zip(&clips) {
        progress(blocks.start as f64 / levels.len() as f64)?;
        let transcript = recognizer.transcribe(&samples_of(blocks)?, SAMPLE_RATE, language)?;
        if transcript.is_credible && !letters(&transcript.text).is_empty() {
            let name = format!(
                "wavs/{}-{number:04}.{}",
                source.name.display(),
                options.file_type.extension()
            );
            let (audio, format) =
                (read(blocks, rate)?, AudioFormat { sample_rate: rate, channels: 1 });
            let mut writer =
                claim(&name)?.audio(options.file_type, format, Some(audio.ncols() as u64))?;
            writer.write(audio.view())?;
            writer.finish()?;
            let words =
                transcript.text.split(|letter: char| letter.is_whitespace() || letter == '|');
            rows += &format!(
                "{name}|{}\n",
                Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ")
            );
        }
    }
    let (path, kept) = (source.path.display(), rows.lines().count());
    let language = language.map(|code| format!(" in language {code}")).unwrap_or_default();
    tracing::info!(
        "{path}: {kept} clips{language}, and {} left out as no speech",
        clips.len() - kept
    );
    Ok(rows)
}
