//! One checkpoint: a folder of safetensors and JSON, with a format version and checksums.

mod manifest;
mod store;

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use candle_core::Device;
use consort_ops::Weights;
use serde::{Deserialize, Serialize};

use self::manifest::Manifest;
pub use self::store::CheckpointStore;
use crate::{Error, Result};

const MODEL: &str = "model.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
const PROGRESS: &str = "progress.json";
pub(crate) const CONFIG: &str = "config.toml";

/// Where a run stands, beside its weights and its optimizer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The steps that are done. It is also the position in the data.
    pub step: u64,
    /// The best validation so far.
    pub best: Option<Best>,
    /// Identifies the metric and the validation set that `best` was chosen by.
    pub scoring: String,
    /// The steps that were the best on earlier validation sets. Their checkpoints are kept.
    pub former_bests: Vec<u64>,
    /// Whether this step's validation failed, and so is the first thing to do on resuming.
    pub owes_validation: bool,
    /// How many of the latest steps were skipped as not finite.
    pub skipped_in_a_row: u64,
    /// The schedule's state.
    pub schedule: serde_json::Value,
}

/// A run's best validation. Its score is finite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Best {
    /// The step after which it was made.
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

    /// Whether `path` is a folder that is meant as a checkpoint, whole or not.
    pub fn is_at(path: &Path) -> bool {
        [manifest::FILE, PROGRESS].iter().any(|file| path.join(file).is_file())
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the run stood.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// The config that the run was given, as TOML.
    pub fn config(&self) -> Result<String> {
        let text = String::from_utf8(self.manifest.read_file(&self.path, CONFIG)?);
        text.map_err(|error| damaged(&self.path, CONFIG, error))
    }

    /// The model's weights, on the CPU.
    pub fn weights(&self) -> Result<Weights> {
        self.tensors(MODEL)
    }

    /// The optimizer's state, on the CPU.
    pub fn optimizer_state(&self) -> Result<Weights> {
        self.tensors(OPTIMIZER)
    }

    fn tensors(&self, file: &str) -> Result<Weights> {
        let bytes = self.manifest.read_file(&self.path, file)?;
        let tensors = candle_core::safetensors::load_buffer(&bytes, &Device::Cpu);
        Ok(tensors.map_err(|error| damaged(&self.path, file, error))?.into_iter().collect())
    }

    pub(crate) fn verify(&self) -> Result<()> {
        self.manifest.verify(&self.path)
    }
}

/// Fills an empty folder, and returns once the files are on disk.
fn write(
    folder: &Path,
    progress: &Progress,
    weights: Weights,
    optimizer_state: Weights,
    config: &str,
) -> io::Result<()> {
    fs::write(folder.join(CONFIG), config)?;
    fs::write(folder.join(PROGRESS), serde_json::to_vec_pretty(progress)?)?;
    let permissions = fs::metadata(folder.join(CONFIG))?.permissions();
    for (file, tensors) in [(MODEL, weights), (OPTIMIZER, optimizer_state)] {
        let path = folder.join(file);
        candle_core::safetensors::save(&HashMap::from_iter(tensors), &path)
            .map_err(io::Error::other)?;
        // safetensors goes through a temporary file, which only its owner may read.
        fs::set_permissions(path, permissions.clone())?;
    }
    Manifest::seal(folder, &[CONFIG, PROGRESS, MODEL, OPTIMIZER])
}

fn damaged(folder: &Path, file: &str, cause: impl std::fmt::Display) -> Error {
    Error::DamagedCheckpoint { path: folder.to_owned(), problem: format!("{file}: {cause}") }
}
