//! One checkpoint: a folder of safetensors and JSON, with a format version and checksums.

mod assembly;
mod manifest;
mod saver;
mod store;
mod tensor_file;

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use candle_core::{Device, Tensor};
use consort_ops::{Parameters, Weights, sum_of_squares};
use serde::{Deserialize, Serialize};

use self::manifest::Manifest;
pub use self::store::CheckpointStore;
pub(crate) use self::{assembly::Assembly, saver::Saver, tensor_file::TensorFile};
use crate::{Error, Result, changes};

const MODEL: &str = "model.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
const AVERAGE: &str = "average.safetensors";
const PROGRESS: &str = "progress.json";
pub(crate) const CONFIG: &str = "config.toml";

/// A run's state other than its weights and optimizer, saved as `progress.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The number of completed steps, which is also the position in the data.
    pub step: u64,
    /// The best validations so far, best first. Their checkpoints are kept.
    pub bests: Vec<Best>,
    /// The best score among the regular validations (every `validation.every` steps), negated if lower is better.
    pub regular_best: Option<f64>,
    /// The number of regular validations in a row that have not beaten `regular_best`, for early stopping.
    pub validations_since_best: u64,
    /// The parameters that have had no gradient yet. Non-empty only in the first steps.
    pub unreached: Vec<String>,
    /// Identifies the metric and the validation set that `bests` were chosen by.
    pub scoring: String,
    /// The steps whose checkpoints are never pruned: the best on earlier validation sets, and those that existed when
    /// the run was resumed with a lower `checkpoint.keep` or `keep_best`, or with the EMA turned off.
    pub former_bests: Vec<u64>,
    /// Whether this step's validation was interrupted, and so must run first on resuming.
    pub owes_validation: bool,
    /// The number of consecutive steps, ending at `step`, that were skipped for NaN or infinite values.
    pub skipped_in_a_row: u64,
    /// The state of each objective's learning-rate schedule, by objective name.
    pub schedules: BTreeMap<String, serde_json::Value>,
    /// The task's [`data_facts`](crate::Task::data_facts).
    pub data_facts: BTreeMap<String, String>,
    /// Hashes of the initial weights and the audio. Older checkpoints lack them.
    #[serde(default)]
    pub inputs: Inputs,
}

/// Content hashes of a run's inputs other than its config. Unknown hashes are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Inputs {
    /// The name and the hash of the initial weights; both empty if the run started from scratch.
    pub start: Option<[String; 2]>,
    /// Hashes of the training audio, by the name of a song or of the whole set.
    pub audio: BTreeMap<String, String>,
    /// The hash of the validation audio.
    pub validation_audio: Option<String>,
}

/// One of a run's best validations. Its score is finite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Best {
    /// The step after which the validation ran.
    pub step: u64,
    /// The metric that was compared.
    pub metric: String,
    /// That metric's value.
    pub score: f64,
}

/// A checkpoint on disk. Each file is compared with its checksum before it is used.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    manifest: Manifest,
    progress: Progress,
}

impl Checkpoint {
    /// Opens a checkpoint's folder.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let manifest = Manifest::read(&path)?;
        let progress = serde_json::from_slice(&manifest.read_file(&path, PROGRESS)?);
        let progress = progress.map_err(|error| damaged(&path, PROGRESS, error))?;
        Ok(Self { path, manifest, progress })
    }

    /// Whether `path` looks like a checkpoint folder, intact or not.
    pub fn is_at(path: &Path) -> bool {
        [manifest::FILE, PROGRESS].iter().any(|file| path.join(file).is_file())
    }

    /// The checkpoint's folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The run's progress when the checkpoint was saved.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// The config that the run was given, as TOML.
    pub fn config(&self) -> Result<String> {
        let text = String::from_utf8(self.manifest.read_file(&self.path, CONFIG)?);
        text.map_err(|error| damaged(&self.path, CONFIG, error))
    }

    /// A line for each setting that differs in `config` (TOML), among the keys for which `is_chosen` is true.
    pub fn changes_to(
        &self,
        config: &str,
        is_chosen: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>> {
        let [mut old, mut new] = [&self.config()?, config].map(changes::settings_of);
        for settings in [&mut old, &mut new] {
            settings.retain(|key, _| is_chosen(key));
        }
        Ok(changes::between(&old, &new))
    }

    /// The model's weights, on the CPU.
    pub fn weights(&self) -> Result<Weights> {
        self.tensors(MODEL)
    }

    /// The optimizer's state, on the CPU.
    pub fn optimizer_state(&self) -> Result<Weights> {
        self.tensors(OPTIMIZER)
    }

    /// The EMA weights, on the CPU, if the run keeps an EMA.
    pub fn average(&self) -> Result<Option<Weights>> {
        self.manifest.lists(AVERAGE).then(|| self.tensors(AVERAGE)).transpose()
    }

    /// Reads only some tensors, and so compares no checksum. Some rank must have verified the checkpoint.
    pub(crate) fn part_of_optimizer_state(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Weights> {
        self.part_of(OPTIMIZER, is_wanted)
    }

    /// Like `part_of_optimizer_state`. It is empty if the run kept no EMA.
    pub(crate) fn part_of_average(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Weights> {
        if self.manifest.lists(AVERAGE) {
            self.part_of(AVERAGE, is_wanted)
        } else {
            Ok(Weights::new())
        }
    }

    fn part_of(&self, file: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Weights> {
        let path = self.path.join(file);
        tensor_file::read_some(&path, is_wanted).map_err(Error::io("read", &path))
    }

    fn tensors(&self, file: &str) -> Result<Weights> {
        let bytes = self.manifest.read_file(&self.path, file)?;
        let tensors = candle_core::safetensors::load_buffer(&bytes, &Device::Cpu);
        Ok(tensors.map_err(|error| damaged(&self.path, file, error))?.into_iter().collect())
    }

    /// A hash of the model's weights, which is the 64-bit XXH3 of their file in hexadecimal.
    pub fn weights_hash(&self) -> &str {
        self.manifest.checksum(MODEL)
    }

    pub(crate) fn verify(&self) -> Result<()> {
        self.manifest.verify(&self.path, &[CONFIG, MODEL, OPTIMIZER])
    }

    /// Like `verify`, but skips the optimizer's state, which only resuming needs.
    fn verify_weights(&self) -> Result<()> {
        self.manifest.verify(&self.path, &[CONFIG, MODEL])
    }
}

/// A checkpoint that is still to be written.
///
/// A snapshot shares storage with the live weights and optimizer state, since copies would double the memory. Forward
/// and backward passes can run during the write, but a weight update must first call [`Saver::wait_for_tensors`].
pub(crate) struct Snapshot {
    progress: Progress,
    config: String,
    tensor_files: Vec<(&'static str, TensorFile)>,
    writing: Arc<Writing>,
}

#[derive(Default)]
struct Writing {
    /// Rises with each file that is written or flushed, to tell a slow disk from a stuck one.
    advances: AtomicUsize,
    /// Whether all tensors are in their files, though perhaps not yet synced to disk.
    has_tensors: AtomicBool,
}

impl Snapshot {
    /// Fails if a weight is NaN or infinite. An empty `average` (the EMA) gets no file.
    pub(crate) fn take(
        progress: &Progress,
        parameters: &Parameters,
        optimizer_state: TensorFile,
        average: TensorFile,
        config: &str,
    ) -> Result<Self> {
        for parameter in parameters.iter() {
            // Infinities are allowed in a buffer, which may be a mask.
            let squares = sum_of_squares(&parameter.var)?;
            if squares.is_nan() || (squares.is_infinite() && parameter.is_trainable) {
                let name = parameter.name.clone();
                return Err(Error::NonFiniteWeight { name, step: progress.step });
            }
        }
        let copy = |(name, tensor): (String, Tensor)| match tensor.device() {
            // Buffers are copied, since a forward pass changes them.
            Device::Cpu if parameters.get(&name).is_some_and(|it| !it.is_trainable) => {
                Ok((name, tensor.copy()?))
            }
            _ => Ok((name, tensor.to_device(&Device::Cpu)?)),
        };
        let average = (!average.is_empty()).then_some((AVERAGE, average));
        // The model comes last, since training waits for the files that other ranks send.
        let files = [(OPTIMIZER, optimizer_state)].into_iter().chain(average);
        let tensor_files =
            files.chain([(MODEL, parameters.weights().into())]).map(|(name, file)| {
                let held = file.held.into_iter().map(copy).collect::<Result<_>>()?;
                Ok((name, TensorFile { held, ..file }))
            });
        let tensor_files = tensor_files.collect::<Result<_>>()?;
        Ok(Self {
            progress: progress.clone(),
            config: config.to_owned(),
            tensor_files,
            writing: Arc::default(),
        })
    }

    /// Fills an empty folder, and returns once the files are on disk.
    fn write(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(CONFIG), &self.config)?;
        fs::write(folder.join(PROGRESS), serde_json::to_vec_pretty(&self.progress)?)?;
        let permissions = fs::metadata(folder.join(CONFIG))?.permissions();
        for (file, tensors) in &self.tensor_files {
            let path = folder.join(file);
            tensors.write(&path)?;
            // safetensors creates files that only their owner may read, so give them the config file's permissions.
            fs::set_permissions(path, permissions.clone())?;
            self.advance();
        }
        self.writing.has_tensors.store(true, Ordering::Release);
        let files = self.tensor_files.iter().map(|(file, _)| *file).chain([CONFIG, PROGRESS]);
        Manifest::seal(folder, &Vec::from_iter(files), || self.advance())
    }

    fn advance(&self) {
        self.writing.advances.fetch_add(1, Ordering::Relaxed);
    }
}

fn damaged(folder: &Path, file: &str, cause: impl std::fmt::Display) -> Error {
    Error::DamagedCheckpoint { path: folder.to_owned(), problem: format!("{file}: {cause}") }
}
