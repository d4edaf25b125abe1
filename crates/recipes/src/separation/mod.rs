//! Source separation: training on folders of stems, scoring, and separating files.

mod adversary;
mod audit;
mod audition;
mod augmenter;
mod bag;
mod batch;
mod batches;
mod chunks;
mod config;
mod dataset;
mod degrader;
mod dereverb;
mod ensemble;
mod export;
mod files;
mod model;
mod objective;
mod overlap;
mod ranking;
mod recipe;
mod references;
mod scores;
mod scoring;
mod sources;
mod storage;
mod streaming;
mod synthetic;
mod task;
mod tuning;
mod validation;

pub use audition::{Audition, AugmentOptions, augment};
pub use batches::{Batches, Step};
pub use config::{
    AdversarialConfig, AudioConfig, Augmentations, BatchConfig, CacheConfig, Codec, Config,
    DataConfig, DegradeConfig, InferenceConfig, InitConfig, LossConfig, LossName, LossStftConfig,
    MetricsConfig, ModelConfig, ReverbConfig, ReverbMethods, Separation, StemsConfig,
};
pub use consort_models::Architecture;
pub use ensemble::{EnsembleOptions, EnsembleType, ensemble};
pub use files::{SeparateOptions, Song, Stems, separate_files, separate_song, separate_to_pipe};
pub use model::Model;
pub use objective::WeightedLoss;
pub use recipe::{doctor, train};
pub use synthetic::synthesize_songs;
pub use validation::{SongScores, ValidateOptions, Validation, validate};
