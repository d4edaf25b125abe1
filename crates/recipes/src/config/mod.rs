//! Layered configuration: where values come from, and how they are merged and checked.
//!
//! A job takes a list of [`Layer`]s, lowest first. Every key in them is read or refused.

mod common;
mod environment;
mod faults;
mod file;
mod layer;
mod presets;
mod resolve;
mod values;
pub(crate) mod yaml;

pub(crate) use common::{Fault, check_common, fault, section, set_every_common_key, within};
pub use layer::Layer;
pub(crate) use layer::{Entry, Kind};
pub use presets::preset;
pub use resolve::{Resolved, Setting};
pub(crate) use resolve::{Schema, resolve};
pub(crate) use values::{coerce, flatten, nearest};
