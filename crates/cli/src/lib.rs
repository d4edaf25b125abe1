//! The command line of Consort, as a library. A program that registers a recipe gets `train`,
//! `validate`, `doctor`, `replay`, `export`, `report` and `config` for it.
//!
//! ```no_run
//! // The whole `consort` program. The argument adds separator architectures of your own.
//! let status = consort_cli::App::consort(&[]).main();
//! ```

mod app;
mod arguments;
mod builtin;
mod commands;
mod precisions;
mod session;

pub use app::App;
pub use arguments::{Devices, Flags, Overrides, WeightsArguments};
pub use builtin::hosted;
pub use clap;
pub use session::{Outcome, Session};
