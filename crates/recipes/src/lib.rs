//! The built-in recipes. Each joins data, augmentation and a model into a training task, with config and inference.
//!
//! ```
//! use consort_recipes::{
//!     config::{Layer, preset},
//!     separation,
//! };
//!
//! let layers = [
//!     preset("small")?,
//!     Layer::assignments(&["stems.names=[vocals, other]", "train.steps=500"])?,
//! ];
//! let config = separation::Config::for_training(&layers)?.into_config();
//! assert_eq!(config.trainer.train.steps, 500);
//!
//! let model = separation::Model::new(&config, &config.runtime.device(&consort_dist::Solo)?)?;
//! let stems = model.separate(ndarray::Array2::zeros((2, 1000)).view())?;
//! assert_eq!(stems.dim(), (2, 2, 1000));
//! # Ok::<(), consort_recipes::Error>(())
//! ```
//!
//! The feature `speech`, which is on by default, adds F5-TTS with its Chinese dictionary and
//! Arrow file reader. The feature `cuda` trains and infers on NVIDIA GPUs.

/// Embeds the named files of the folder `presets`, as `(name, TOML)` pairs.
macro_rules! presets {
    ($($name:literal)*) => {
        vec![$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/presets/", $name, ".toml")))),*]
    };
}

mod adapters;
mod bulk;
mod inputs;
mod inspection;
pub mod pretraining;
pub mod recognition;
pub mod separation;
#[cfg(feature = "speech")]
pub mod speech;
pub mod voice;

pub use candle_core;
pub use consort_data::FileType;
pub use consort_job::{DeviceKind, Error, Recipes, Result, Runtime, Trained};
pub use inspection::{Inspection, inspect};
pub use ndarray;

/// The built-in recipes. `separation` may include a program's custom model families.
pub fn all(separation: separation::Separation) -> Recipes {
    let recipes = Recipes::default().with(separation);
    #[cfg(feature = "speech")]
    let recipes = recipes.with(speech::Speech);
    recipes.with(voice::Vocoding).with(pretraining::Pretraining)
}

/// Layered configuration, and the built-in presets.
pub mod config {
    pub use consort_job::config::*;

    /// A built-in config. `demo`, `small`, `f5_tiny`, `hifigan_small` and `pase_small` train on a
    /// CPU. The others are published models; the error for an unknown name lists them.
    pub fn preset(name: &str) -> crate::Result<Layer> {
        crate::all(Default::default()).preset(name)
    }
}
