//! The `inference` section: how whole songs are separated.

use consort_job::config::section;
use consort_models::Blend;
use consort_train::PrecisionChoice;

section! {
    /// The `inference` section.
    InferenceConfig {
        /// Chunks per forward pass, up to 65536; 0 means enough to fill a GPU, or one on a CPU. It affects the
        /// result only by rounding.
        batch_size: usize = 0,
        /// Mean number of chunks that cover each sample, from 1 to the chunk size. It may be a fraction, such as 1.1.
        #[serde(serialize_with = "whole_if_possible")]
        num_overlap: f64 = 2.0,
        /// Chunk length for inference, in samples, from 1 to 16777216. Unset, `audio.chunk_size`.
        chunk_size: Option<usize> = None,
        /// How overlapping chunks are blended: `fade`, `average` or `triangle`. Unset, the model family's default.
        blend: Option<Blend> = None,
        /// Whether a song is normalised to zero mean and unit standard deviation, and its stems scaled back.
        normalize: bool = false,
        /// Test-time augmentation: whether the outputs for the plain, channel-swapped and negated input are averaged.
        tta: bool = false,
        /// Number of evenly spaced circular shifts of the song whose outputs are averaged, from 1 (no shift) to 100.
        bigshifts: usize = 1,
        /// Inference precision: `f32`, `tf32`, `bf16`, `auto`, or `int8` (for CPUs). Unset, `train.precision` on a GPU
        /// and `f32` on a CPU.
        precision: Option<PrecisionChoice> = None,
    }
}

/// Writes 2 and not 2.0, as MSST's configs and earlier runs have it.
fn whole_if_possible<S: serde::Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    match *value == (*value as u64) as f64 {
        true => serializer.serialize_u64(*value as u64),
        false => serializer.serialize_f64(*value),
    }
}
