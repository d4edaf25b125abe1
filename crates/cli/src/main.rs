//! The `consort` command: it turns flags into config layers, calls a recipe, and prints the result.

mod arguments;
mod commands;
mod messages;

use std::process::ExitCode;

use clap::Parser;

// The system's allocator returns large blocks at once, so each step would fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let command = arguments::Command::parse();
    messages::install();
    match commands::run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            tracing::error!("{}", failure.message);
            ExitCode::from(if failure.is_bad_input { 2 } else { 1 })
        }
    }
}
