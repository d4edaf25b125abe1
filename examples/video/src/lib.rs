//! MakeLongVideo's text-to-video training, as an outside team would write it on Consort.
//!
//! Here are a network, its data and its loss. The loop, the ranks, checkpoints, the log and the
//! report are the SDK's.

mod cache;
mod clips;
mod config;
mod diffusion;
mod ffmpeg;
mod list;
mod model;
mod pretrained;
mod task;
mod text;
mod unet;
mod upstream;
mod vae;

pub use config::{Config, Sampling};
pub use diffusion::Diffusion;
pub use ffmpeg::{Framing, Video};
pub use model::Model;
pub use task::train;
pub use text::TextEncoder;
pub use unet::{Block, Unet, UnetConfig};
pub use vae::Vae;
