//! The `consort` command: it turns flags into config layers, calls a recipe, and prints the result.

mod arguments;
mod commands;
mod messages;

use std::process::ExitCode;

use clap::Parser;
use consort_dist::Failure;

// The system's allocator returns large blocks at once, so each step would fault them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // Nor should this one return them after a second, as the next step needs them again.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, -1);
    let command = arguments::Command::parse();
    messages::install(matches!(command, arguments::Command::Train { .. }));
    let Err(error) = commands::run(command) else { return ExitCode::SUCCESS };
    match error {
        consort_dist::Error::Job(Failure { signal: Some(_), .. }) => tracing::info!("{error}"),
        _ => tracing::error!("{error}"),
    }
    ExitCode::from(error.exit_status())
}
