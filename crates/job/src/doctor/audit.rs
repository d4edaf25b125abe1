//! The doctor's data checks: every file's header, and as much decoded audio as there is time for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::{Duration, Instant},
};

use consort_data::{AudioFormat, Costs, IndexedFile, Key};
use ndarray::Array2;
use rayon::prelude::*;

use super::{Coverage, Finding};
use crate::{Error, Files, Result};

const BLOCK_FRAMES: u64 = 1 << 19;
/// Samples at or above this level count as full scale. It is a few 16-bit steps below 1.
const FULL_SCALE: f32 = 0.9998;
const CLIPPED_RUN: usize = 3;
/// About -80 dBFS, which is above the level of 16-bit dither.
const SILENT_PEAK: f32 = 1e-4;
const LISTED_CASES: usize = 5;

/// A kind of data problem: its name in the JSON output, and the heading printed above its cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind(pub &'static str, pub &'static str);

/// One data problem: its kind, and where it was found.
pub type Case = (Kind, String);

impl Kind {
    /// Data that is in both the training and the validation set.
    pub const OVERLAP: Self =
        Self("overlap", "in both training and validation, which inflates the validation scores");
    /// Clips whose text is not what is said in them. The report names all of them.
    pub const WRONG_TEXT: Self = Self("wrong_text", "clips whose text does not match their audio");
    const BAD_FILE: Self = Self("bad_file", "training files that are damaged");
    const SAMPLE_RATE: Self =
        Self("sample_rate", "sample rate differs from the model's, so the audio is resampled");
    const CLIPPING: Self = Self("clipping", "clipping");
    const SILENCE: Self = Self("silence", "silent throughout");
}

/// What the doctor has found in the data so far.
#[non_exhaustive]
pub struct Audit {
    /// The problems found.
    pub cases: BTreeSet<Case>,
    /// Facts about the data that are no problems, such as which files make up each stem.
    pub notes: Vec<String>,
    /// The time per loading stage. A task may add stages, such as rare augmentations, that the timed examples missed.
    pub costs: Costs,
    /// When the audit should end.
    pub deadline: Instant,
    pub(super) checked: Coverage,
}

impl Audit {
    pub(super) fn new(costs: Costs, time: Duration) -> Self {
        Self {
            cases: BTreeSet::new(),
            notes: Vec::new(),
            costs,
            deadline: Instant::now() + time,
            checked: Coverage::default(),
        }
    }

    /// Looks for damage, clipping and silence, and for validation files with a training file's name and length.
    pub fn recordings(&mut self, files: &Files) -> Result<()> {
        let mark =
            |file: &IndexedFile| (file.path().file_name().map(ToOwned::to_owned), file.frames());
        let train = Vec::from_iter(files.train.iter().map(|(_, file)| *file));
        let known = BTreeSet::from_iter(
            train.iter().filter(|_| files.must_be_apart).map(|file| mark(file)),
        );
        let shared = files.valid.iter().filter(|file| known.contains(&mark(file)));
        self.cases.extend(shared.map(|file| (Kind::OVERLAP, file.path().display().to_string())));
        self.decode(&train, &files.valid, |file, deadline| listen(&[file], deadline, |_, _| {}))
    }

    /// Calls `check` on validation items for up to half of the remaining time, and then on training items. `check`
    /// returns `None` if its deadline passed. Its errors are fatal for validation items, and warnings for the others.
    pub fn decode<T: Sync>(
        &mut self,
        train: &[T],
        valid: &[T],
        check: impl Fn(&T, Instant) -> Result<Option<Vec<Case>>> + Sync,
    ) -> Result<()> {
        let (deadline, half) =
            (self.deadline, self.deadline.saturating_duration_since(Instant::now()) / 2);
        let valid_cases = valid.par_iter().map(|item| check(item, deadline - half));
        let valid_cases = valid_cases.collect::<Result<Vec<_>>>()?;
        // Shuffled, so that the items checked before the deadline are a fair sample.
        let mut order = Vec::from_iter(0..train.len());
        order.sort_by_cached_key(|&index| Key::new(0, 0, index).value());
        let as_case = |error: Error| Some(vec![(Kind::BAD_FILE, error.to_string())]);
        let in_time = order.into_iter().take_while(|_| Instant::now() < deadline).par_bridge();
        let train_cases: Vec<_> = in_time
            .filter_map(|index| check(&train[index], deadline).unwrap_or_else(as_case))
            .collect();
        let (train_total, valid_total) = (train.len(), valid.len());
        let (train, valid) = (train_cases.len(), valid_cases.iter().flatten().count());
        self.checked = Coverage { train, train_total, valid, valid_total };
        self.cases.extend(valid_cases.into_iter().flatten().chain(train_cases).flatten());
        Ok(())
    }

    pub(super) fn sample_rates(&mut self, files: &Files, model_rate: u32) {
        let mut rates = BTreeMap::<u32, (usize, &Path)>::new();
        for file in files.train.iter().map(|(_, file)| file).chain(&files.valid) {
            rates.entry(file.format().sample_rate).or_insert((0, file.path())).0 += 1;
        }
        rates.remove(&model_rate);
        self.cases.extend(rates.into_iter().map(|(rate, (count, first))| {
            let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            (Kind::SAMPLE_RATE, format!("{rate} Hz: {}{others}", first.display()))
        }));
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let finding = |cases: &[&Case]| {
            let listed = if cases[0].0 == Kind::WRONG_TEXT { cases.len() } else { LISTED_CASES };
            let (Kind(kind, heading), rest) = (cases[0].0, cases.len().saturating_sub(listed));
            let lines = cases.iter().take(listed).map(|(_, case)| format!("\n  {case}"));
            let more = (rest > 0).then(|| format!("\n  and {rest} more"));
            Finding { kind, message: format!("{heading}:{}", String::from_iter(lines.chain(more))) }
        };
        Vec::from_iter(&self.cases).chunk_by(|a, b| a.0 == b.0).map(finding).collect()
    }
}

/// Decodes files in lockstep and reports those that are silent or clip. Returns `None` if the deadline passed.
/// `on_block` gets the file's index and each block of audio.
pub fn listen(
    files: &[&IndexedFile],
    deadline: Instant,
    mut on_block: impl FnMut(usize, Array2<f32>),
) -> Result<Option<Vec<Case>>> {
    let Some(first) = files.first() else { return Ok(None) };
    let multichannel = files.iter().map(|file| file.format().channels).filter(|&count| count > 1);
    let format = AudioFormat { channels: multichannel.min().unwrap_or(1), ..first.format() };
    let frames = files.iter().map(|file| file.frames_at(format.sample_rate)).min().unwrap_or(0);
    let mut levels = vec![(0f32, 0); files.len()];
    for start in (0..frames).step_by(BLOCK_FRAMES as usize) {
        for (index, (file, (peak, clipped))) in files.iter().zip(&mut levels).enumerate() {
            if Instant::now() >= deadline {
                return Ok(None);
            }
            let audio = file.read(format, start, BLOCK_FRAMES.min(frames - start) as usize)?;
            *peak = audio.fold(*peak, |peak, sample| sample.abs().max(peak));
            for channel in audio.rows().into_iter().filter(|_| *peak >= FULL_SCALE) {
                // Float audio can exceed full scale without clipping, so only a flat top counts.
                let samples = channel.to_vec();
                let runs = samples.chunk_by(|a, b| a.abs() >= FULL_SCALE && (a - b).abs() < 1e-6);
                *clipped += runs.map(<[_]>::len).filter(|&run| run >= CLIPPED_RUN).sum::<usize>();
            }
            on_block(index, audio);
        }
    }
    let mut cases = Vec::new();
    for (file, (peak, clipped)) in files.iter().zip(levels) {
        let path = file.path().display();
        cases.extend((peak < SILENT_PEAK).then(|| (Kind::SILENCE, path.to_string())));
        cases.extend((clipped > 0).then(|| {
            (Kind::CLIPPING, format!("{path} has {clipped} samples stuck at full scale"))
        }));
    }
    Ok(Some(cases))
}
