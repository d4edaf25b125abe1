//! Decodes, samples and prefetches audio for training, reproducibly.
//!
//! Audio is an [`ndarray::Array2<f32>`], channels by frames. A [`Sampler`] names the examples of
//! each step by [`Key`], a [`Dataset`] turns a key into an example, and a [`Loader`] does that
//! ahead of time on its own threads. Every random draw is a function of its key, so a run gives the
//! same examples with any number of workers or ranks, and can start at any step.
//!
//! ```
//! use std::sync::Arc;
//!
//! use consort_data::{
//!     AudioFormat, Dataset, Error, Key, Loader, LoaderOptions, RandomSampler, StemFolders,
//!     StemOptions, write_wav,
//! };
//! use ndarray::Array2;
//!
//! /// Pairs vocals and drums from different places.
//! struct RandomMixes(StemFolders);
//!
//! impl Dataset for RandomMixes {
//!     type Example = Array2<f32>;
//!     type Error = Error;
//!
//!     fn example(&self, key: Key) -> Result<Array2<f32>, Error> {
//!         Ok(self.0.random_chunk(0, key)? + self.0.random_chunk(1, key)?)
//!     }
//! }
//!
//! let folder = tempfile::tempdir()?;
//! let song = folder.path().join("song");
//! std::fs::create_dir(&song)?;
//! let tone = Array2::from_shape_fn((1, 48_000), |(_, frame)| (0.05 * frame as f32).sin());
//! write_wav(song.join("vocals.wav"), tone.view(), 48_000)?;
//! write_wav(song.join("drums.wav"), tone.view(), 48_000)?;
//!
//! let options = StemOptions::new(AudioFormat { sample_rate: 44_100, channels: 2 }, 4096);
//! let stems = ["vocals".to_owned(), "drums".to_owned()];
//! let dataset = RandomMixes(StemFolders::open(&[folder.path().into()], &stems, options)?);
//! let sampler = Arc::new(RandomSampler::new(7, 8, 4)?);
//!
//! for step in Loader::start(Arc::new(dataset), sampler, 1..=3, LoaderOptions::default())? {
//!     let micro_batches = step?.micro_batches;
//!     assert_eq!(micro_batches.len(), 2);
//!     assert_eq!(micro_batches[0][0].dim(), (2, 4096));
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod audio;
mod error;
mod folders;
mod key;
mod loader;
mod sampler;

pub use audio::{AudioFile, AudioFormat, resample, write_wav};
pub use error::{Error, Result};
pub use folders::{Song, StemFolders, StemOptions, ValidationSongs, find_audio_files};
pub use key::Key;
pub use loader::{Dataset, LoadedStep, Loader, LoaderOptions};
pub use sampler::{Plan, RandomSampler, Sampler};
