//! A job's processes, and how they keep in step.
//!
//! Each rank has a link to one hub: the supervisor that started them, or a thread of rank 0 if an
//! outside launcher did. Every collective call goes there, so the hub sees who waits for whom and
//! can tell calls that do not match. Only the elements of an all-reduce go past it (`sum`).

mod activity;
mod alone;
mod hub;
mod link;
mod outside;
mod rank;
mod sum;
mod supervisor;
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

pub(crate) use self::outside::Place;
use self::{link::Link, wire::Report};
use crate::{Backend, Collective, Error, Failure, Result, Settings};

/// Tells a process that a supervisor started it: its rank, and the descriptor of the shared memory.
/// The leading underscore keeps it out of the config's variables.
const RANK_VARIABLE: &str = "_CONSORT_RANK";
/// How long a job that is to end has to return, before its process is ended.
const TIME_TO_RETURN: Duration = Duration::from_secs(1);

/// Set once this process is one of several ranks.
static LINK: OnceLock<Arc<Link>> = OnceLock::new();
static HAS_LAUNCHED: AtomicBool = AtomicBool::new(false);

pub(crate) fn launch(
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    let (place, has_launched) =
        (Place::of_job(settings)?, HAS_LAUNCHED.swap(true, Ordering::Relaxed));
    if place.is_none() && settings.devices == 1 {
        return alone::run(settings, job);
    }
    if has_launched {
        let reason = "a program can launch several ranks only once, since each starts from the top";
        return Err(Error::Launch(std::io::Error::other(reason)));
    }
    match (place, std::env::var(RANK_VARIABLE)) {
        (Some(place), _) => outside::run(&place, settings, job),
        (None, Ok(variable)) => supervisor::run_rank(&variable, settings, job),
        (None, Err(_)) if settings.backend == Backend::Mpi => Err(outside::needs_mpi_launcher()),
        (None, Err(_)) => supervisor::run(settings),
    }
}

pub(crate) fn relay_message(level: Level, message: &str) -> bool {
    match LINK.get() {
        _ if hub::IS_HUB.get() => false,
        Some(link) if link.verdict().is_some() => link.is_told_by_rank_0(),
        Some(link) if level <= Level::WARN => {
            link.report(&Report::Warning(message.into()), &[]).is_ok()
        }
        Some(link) => link.rank != 0,
        None if level == Level::ERROR => false,
        None if std::env::var_os(RANK_VARIABLE).is_some() => true,
        None => {
            let is_follower = matches!(Place::of_process(), Ok(Some(place)) if place.rank != 0);
            is_follower && !HAS_LAUNCHED.load(Ordering::Relaxed)
        }
    }
}

/// For a job that does not return. Exit handlers are passed over, since they may be stuck too.
fn end_process(failure: &Failure, should_tell: bool) -> ! {
    if should_tell && tracing::enabled!(Level::ERROR) {
        tracing::error!("{}", failure.message);
    } else if should_tell {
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
