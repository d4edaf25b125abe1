//! Development tasks, run as `cargo xtask TASK`.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod bench;
mod conformance;
mod consort;
mod demo;
mod tidy;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Build in release mode and run `consort train`; with no config and no --data, the demo
    #[command(disable_help_flag = true)]
    Train {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Compare the models with reference cases computed by PyTorch
    Conformance {
        /// The folder that holds a folder for each case
        folder: PathBuf,
        /// The cases to run; by default, all that Consort has a model for
        cases: Vec<String>,
    },
    /// Time a training step against PyTorch's
    Bench(bench::Options),
    /// Check the dependencies between crates, and the source files' form
    Tidy,
}

fn main() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    let result = match Task::parse() {
        Task::Train { arguments } if demo::is_wanted(&arguments) => demo::run(&arguments),
        Task::Train { arguments } => {
            consort::Binary::build().and_then(|binary| binary.run("train", &arguments))
        }
        Task::Conformance { folder, cases } => conformance::run(&folder, &cases).map(done),
        Task::Bench(options) => bench::run(&options).map(done),
        Task::Tidy => tidy::run().map(done),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
