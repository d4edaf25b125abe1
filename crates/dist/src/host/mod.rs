//! Several ranks on one host.
//!
//! A supervisor starts the ranks, and has a private socket pair with each. Every collective call
//! goes to it, so it sees who waits for whom and can tell calls that do not match. Only the
//! elements of an all-reduce go past it, through shared memory. Neither has a name or an address,
//! so nothing else can reach them, and nothing is left when the processes end.

#[allow(unsafe_code)]
mod memory;
mod rank;
mod supervisor;
mod watch;
mod wire;

use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use self::rank::relay_message;
use crate::{Collective, Error, Failure, Result, Settings};

/// Tells a process that it is a rank: its number, and the descriptor of the shared memory.
/// The leading underscore keeps it out of the config's variables.
const RANK_VARIABLE: &str = "_CONSORT_RANK";

pub(crate) fn launch(
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    static HAS_LAUNCHED: AtomicBool = AtomicBool::new(false);
    if HAS_LAUNCHED.swap(true, Ordering::Relaxed) {
        let reason = "a program can launch only once, since its copies start from the top";
        return Err(Error::Launch(std::io::Error::other(reason)));
    }
    match std::env::var(RANK_VARIABLE) {
        Ok(place) => rank::run(&place, settings.devices, job),
        Err(_) => supervisor::run(settings),
    }
}
