//! Layered configuration: where values come from, and how they are merged and checked.
//!
//! A job takes a list of [`Layer`]s, lowest first. Every key in them is read or refused.

mod environment;
mod file;
mod layer;
mod resolve;
mod values;
pub(crate) mod yaml;

pub use layer::Layer;
pub(crate) use layer::{Entry, Kind};
pub use resolve::{Resolved, Setting};
pub(crate) use resolve::{Schema, resolve};
pub(crate) use values::{coerce, flatten, nearest};
