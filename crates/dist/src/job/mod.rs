//! Starts a job's processes and keeps them synchronised.
//!
//! Each rank has a socket (its link) to one coordinator (the hub): the supervisor process that started the ranks or,
//! under an external launcher, a thread of rank 0. Every collective call goes to the hub, so the hub sees which ranks
//! are waiting and detects mismatched calls. Only tensors may bypass the hub (see `transfer`). When a
//! job fails, the one failure that all ranks report is called the verdict.

mod activity;
mod external;
mod hub;
mod link;
mod rank;
mod restarts;
mod single;
mod supervisor;
mod transfer;
mod watch;
mod wire;

use std::{
    io::Write,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tracing::Level;

pub(crate) use self::external::Placement;
use self::{link::Link, wire::Report};
use crate::{Backend, Collective, Error, Failure, Result, Settings};

/// Set by the supervisor for each child, to tell the child its place in the job. The leading underscore
/// keeps the name from being read as a `CONSORT_*` config override.
const RANK_VARIABLE: &str = "_CONSORT_RANK";
/// After a failure, how long the job's closure has to return before its process is forced to exit.
const TIME_TO_RETURN: Duration = Duration::from_secs(1);

/// Set once this process is one of several ranks.
static LINK: OnceLock<Arc<Link>> = OnceLock::new();
static HAS_LAUNCHED: AtomicBool = AtomicBool::new(false);

pub(crate) fn launch(
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    let (place, has_launched) =
        (Placement::of_job(settings)?, HAS_LAUNCHED.swap(true, Ordering::Relaxed));
    if place.is_none() && !settings.starts_processes() {
        return single::run(settings, job);
    }
    if has_launched {
        let reason = "`launch` can start several ranks only once, since each reruns the program";
        return Err(Error::Launch(std::io::Error::other(reason)));
    }
    match (place, std::env::var(RANK_VARIABLE)) {
        (Some(place), _) => external::run(&place, settings, job),
        (None, Ok(variable)) => supervisor::run_rank(&variable, settings, job),
        (None, Err(_)) if settings.backend == Backend::Mpi => Err(external::needs_mpi_launcher()),
        (None, Err(_)) => supervisor::run(settings),
    }
}

pub(crate) fn relay_message(level: Level, message: &str) -> bool {
    match LINK.get() {
        _ if hub::IS_HUB.get() => false,
        Some(link) if link.verdict().is_some() => link.rank_0_reports(),
        Some(link) if level <= Level::WARN => {
            link.report(&Report::Warning(message.into()), &[]).is_ok()
        }
        Some(link) => link.rank != 0,
        None if level == Level::ERROR => false,
        None if std::env::var_os(RANK_VARIABLE).is_some() => true,
        None => {
            let is_follower = matches!(Placement::of_process(), Ok(Some(place)) if place.rank != 0);
            is_follower && !HAS_LAUNCHED.load(Ordering::Relaxed)
        }
    }
}

/// Exits the process of a job that is stuck. Skips exit handlers, since they may be stuck too.
fn end_process(failure: &Failure, should_log: bool) -> ! {
    if should_log && tracing::enabled!(Level::ERROR) {
        tracing::error!("{}", failure.message);
    } else if should_log {
        let _ = writeln!(std::io::stderr(), "error: {}", failure.message);
    }
    signal_hook::low_level::exit(Error::Job(failure.clone()).exit_status().into())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map_err(Error::Launch)
}
