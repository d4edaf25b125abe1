//! The supervisor, which starts one copy of this program per rank on this host, and kills them when the job ends or restarts.
//!
//! Each rank has a private socket to the supervisor (its link), and inherits the shared memory for tensors. Neither
//! has a name or an address, so other processes cannot connect, and nothing is left behind on exit.

use std::{
    env,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::{Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::{
    RANK_VARIABLE,
    hub::Hub,
    link::Link,
    rank,
    restarts::{Restarts, Seat},
    transfer::{SharedMemory, Transport},
    watch::Watch,
    wire::TICK,
};
use crate::{
    Backend, Collective, Error, Failure, Result, Settings, StopSignals, collective::usable_cores,
    launch::RANK_COMMAND,
};

const THREADS: &str = "RAYON_NUM_THREADS";
/// How long a killed rank has to exit. A process that is stuck in a broken GPU's driver never does.
const TIME_TO_DIE: Duration = Duration::from_secs(30);

/// What the supervisor tells a child, in [`RANK_VARIABLE`].
#[derive(Serialize, Deserialize)]
struct Assignment {
    rank: usize,
    world_size: usize,
    seat: Seat,
    /// The file descriptor of the shared memory.
    memory: i32,
}

pub(super) fn run(settings: &Settings) -> Result<()> {
    let (signals, mut restarts) = (StopSignals::catch(), Restarts::new(settings));
    loop {
        let mut watch = Watch::new(settings, restarts.seats.len());
        match run_once(&restarts.seats, &mut watch, &signals) {
            Err(Error::Job(failure)) if signals.received().is_none() => {
                let news = restarts.after(failure, watch.culprit(), watch.gpus());
                tracing::warn!("{}", news.map_err(Error::Job)?);
            }
            outcome => return outcome,
        }
    }
}

fn run_once(seats: &[Seat], watch: &mut Watch, signals: &StopSignals) -> Result<()> {
    let world_size = seats.len();
    let start_all = || {
        let file = SharedMemory::create("consort", world_size)?;
        rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty())?;
        let memory = file.as_raw_fd();
        let start = |(rank, &seat)| Process::start(&Assignment { rank, world_size, seat, memory });
        seats.iter().enumerate().map(start).collect::<io::Result<_>>()
    };
    let (mut ranks, sockets): (Vec<_>, Vec<_>) = start_all().map_err(Error::Launch)?;

    let mut fatal_signal = None;
    let describe_exit = |rank: usize| {
        let status = ranks[rank].exit_status(10 * TICK);
        fatal_signal = fatal_signal.or(status.and_then(|status| status.signal()));
        status.map_or("it closed its socket".to_owned(), |status| status.to_string())
    };
    let mut hub = Hub::new(sockets)?;
    let outcome = hub.run(watch, describe_exit, || signals.received());
    // Kill the ranks before their links close, or they would report that the supervisor died.
    ranks.iter_mut().for_each(|rank| drop(rank.0.kill()));
    drop(ranks);
    outcome.map_err(|failure| match signals.received() {
        // A rank died of the stop signal, which the job was not catching. Report a stop, not a crash.
        Some(signal) if fatal_signal == Some(signal.0) => Error::Job(Failure {
            signal: Some(signal),
            ..Failure::new(format!("ended by {signal}"))
        }),
        _ => Error::Job(failure),
    })
}

/// Runs the job in a child process started by [`run`]. If the job fails, this waits to be killed.
pub(super) fn run_rank(
    variable: &str,
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    let (Assignment { rank, world_size, seat, .. }, socket, memory) =
        inherit(variable).map_err(Error::Launch)?;
    let link = Link::open(socket, [rank, world_size], "the supervisor", settings.timeout)?;
    let transport = || match settings.backend {
        Backend::Tcp => Ok(Transport::Hub),
        _ => SharedMemory::open(&memory, rank, world_size)
            .map(Transport::Memory)
            .map_err(Error::Launch),
    };
    rank::run(&link, Some(seat.local_rank), seat.gpu, transport, job)
}

fn inherit(variable: &str) -> io::Result<(Assignment, Socket, File)> {
    let malformed = |_| io::Error::other(format!("{RANK_VARIABLE} is for internal use; unset it"));
    let assignment: Assignment = serde_json::from_str(variable).map_err(malformed)?;
    // A frozen rank cannot notice its link closing, so have the kernel kill it when the supervisor dies.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;

    let socket = Socket::from(io::stdin().as_fd().try_clone_to_owned()?);
    // The socket was passed as stdin. Replace stdin, or a subprocess of the job could read the supervisor's messages.
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let path = format!("/dev/fd/{}", assignment.memory);
    Ok((assignment, socket, File::options().read(true).write(true).open(path)?))
}

/// A rank's child process. Killed on drop, so that no exit path of the supervisor leaves an orphan.
struct Process(Child);

impl Process {
    fn start(assignment: &Assignment) -> io::Result<(Self, Socket)> {
        let threads = (usable_cores() / assignment.world_size).max(1);
        let (ours, theirs) = UnixStream::pair()?;
        let (program, arguments) = match RANK_COMMAND.get() {
            Some(command) => command.clone(),
            None => (env::current_exe()?, env::args_os().skip(1).collect()),
        };
        let child = Command::new(program)
            .args(arguments)
            .env(RANK_VARIABLE, serde_json::to_string(assignment)?)
            // Candle sizes its thread pools from this variable only.
            .env(THREADS, env::var_os(THREADS).unwrap_or_else(|| threads.to_string().into()))
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        Ok((Self(child), ours.into()))
    }

    /// The exit status of a process that is ending, unless that takes longer than `limit`.
    fn exit_status(&mut self, limit: Duration) -> Option<ExitStatus> {
        let began = Instant::now();
        while began.elapsed() < limit {
            match self.0.try_wait() {
                Ok(Some(status)) => return Some(status),
                _ => thread::sleep(TICK / 100),
            }
        }
        None
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The error is ignored, since the call fails only if the child has already been reaped.
        let _ = self.0.kill();
        self.exit_status(TIME_TO_DIE);
    }
}
