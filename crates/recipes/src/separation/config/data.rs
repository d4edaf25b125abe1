//! The sections that say where examples come from.

use std::path::PathBuf;

use consort_data::{Layout, Source};
use serde::{Deserialize, Serialize};

/// The `data` section.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DataConfig {
    /// Folders or manifests to train on.
    pub train: Vec<PathBuf>,
    /// The share of the draws of each; if empty, all their songs are equally likely.
    pub weights: Vec<f64>,
    /// Folders of songs to score on.
    pub valid: Vec<PathBuf>,
    /// How the training data is laid out and drawn from.
    pub layout: Layout,
    /// A chunk whose mean absolute value is lower is drawn again.
    pub min_mean_abs: f32,
    /// Whether a quiet aligned draw goes on to other songs, for 100 tries and not 10.
    pub insists_on_loud: bool,
    /// In the layout `class_balanced`, the largest share of songs that a rare stem is in.
    pub max_class_presence: f64,
    /// In the layout `with_mixture`, whether only the mixture and `stems.target` are read.
    pub target_only: bool,
    /// How many files may turn out bad during a run, in each process.
    pub max_bad_files: usize,
    /// Whether validation takes the stem `other` to be the mixture less `vocals`.
    pub other_fix: bool,
}

impl Default for DataConfig {
    fn default() -> Self {
        Self {
            train: Vec::new(),
            weights: Vec::new(),
            valid: Vec::new(),
            layout: Layout::Songs,
            min_mean_abs: 0.0,
            insists_on_loud: false,
            max_class_presence: 0.4,
            target_only: false,
            max_bad_files: 10,
            other_fix: false,
        }
    }
}

impl DataConfig {
    pub(crate) fn sources(&self) -> Vec<Source> {
        let source = |(index, path): (usize, &PathBuf)| match self.weights.get(index) {
            Some(&weight) => Source::weighted(path, weight),
            None => Source::new(path),
        };
        self.train.iter().enumerate().map(source).collect()
    }
}

/// The `cache` section: what is kept on this machine between runs. It changes no result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CacheConfig {
    /// The folder of the index and of decoded audio; unset, the user's cache folder.
    pub folder: Option<PathBuf>,
    /// The most that decoded audio may take, in gigabytes; 0 keeps none.
    pub limit_gb: f64,
    /// Whether to keep also WAV and AIFF that need no resampling, which pays for a slow disk.
    pub uncompressed: bool,
}

impl Default for CacheConfig {
    fn default() -> Self {
        Self { folder: None, limit_gb: 4.0, uncompressed: false }
    }
}
