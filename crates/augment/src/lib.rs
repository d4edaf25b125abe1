//! Waveform augmentations whose random draws are plain values.
//!
//! Audio is an [`ndarray::Array2<f32>`], channels by frames. A [`Transform`] first draws its
//! parameters from a seed and then applies them. So a draw can be printed, repeated, or applied to
//! several stems, and there is no random state to save or to share between threads.
//!
//! ```
//! use consort_augment::{ChannelSwap, Loudness, Pipeline, Polarity, Transform};
//! use ndarray::array;
//!
//! let pipeline = Pipeline::new()
//!     .then(0.5, ChannelSwap)?
//!     .then(0.5, Polarity)?
//!     .then(1.0, Loudness::new(0.5, 1.5)?)?;
//!
//! let mut vocals = array![[0.1, 0.2], [0.3, 0.4]];
//! let mut drums = &vocals * 2.0;
//! let draw = pipeline.draw(7);
//! pipeline.apply(&draw, &mut vocals)?;
//! pipeline.apply(&draw, &mut drums)?;
//! assert_eq!(drums, &vocals * 2.0, "both stems were treated alike: {draw:?}");
//! # Ok::<(), consort_augment::Error>(())
//! ```

mod basic;
mod error;
mod mixup;
mod pipeline;
mod random;
mod transform;

pub use basic::{ChannelSwap, Loudness, LoudnessDraw, Polarity, Reverse};
pub use error::{Error, Result};
pub use mixup::{Mixup, MixupDraw};
pub use pipeline::{Pipeline, PipelineDraw};
pub use transform::Transform;
