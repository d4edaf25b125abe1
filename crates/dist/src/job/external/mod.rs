//! Runs a rank that an external launcher (`mpiexec`, `srun` or `torchrun`) has started, on one host or several.
//!
//! A thread of rank 0 coordinates the ranks (the hub). Each rank exits if the hub reports a failure or goes silent.

mod listener;
mod placement;
mod rendezvous;
mod store;

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::net::UnixStream},
    thread::JoinHandle,
};

use socket2::Socket;

pub(crate) use self::placement::Placement;
use self::rendezvous::Rendezvous;
use super::{
    hub::Hub,
    link::Link,
    rank, spawn,
    transfer::{Mpi, SharedMemory, Transport},
    watch::Watch,
    wire::Operation,
};
use crate::{Backend, Collective, Error, Failure, Result, Settings};

pub(super) fn run(
    place: &Placement,
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    let mut mpi = load_mpi(place, settings.backend)?;
    let rendezvous = Rendezvous::new(place, mpi.as_mut(), settings.timeout);
    let (socket, hub) = match place.rank {
        0 => {
            let (socket, hub) =
                start_hub(rendezvous.accept_ranks().map_err(Error::Launch)?, settings)?;
            (socket, Some(hub))
        }
        _ => (rendezvous.connect().map_err(Error::Launch)?, None),
    };
    let link = Link::open(socket, [place.rank, place.world_size], "rank 0", settings.timeout)?;
    let transport = || match (mpi, settings.backend) {
        (Some(mpi), _) => Ok(Transport::Mpi(mpi)),
        (None, Backend::Tcp) => Ok(Transport::Hub),
        (None, _) => Ok(share_memory(&link, place)?.map_or(Transport::Hub, Transport::Memory)),
    };
    let logged_transport = || {
        transport().inspect(|transport| {
            let via = match transport {
                Transport::Memory(_) => "shared memory",
                Transport::Mpi(_) => "MPI",
                Transport::Hub => "rank 0, which is slower than MPI",
            };
            let Placement { world_size, launcher, .. } = place;
            tracing::info!("ranks: {world_size} from {launcher}; CPUs sum through {via}");
            if settings.restarts > 0 {
                tracing::warn!(
                    "dist.restarts has no effect under {launcher}; use torchrun's --max-restarts, or Slurm's requeueing"
                );
            }
        })
    };
    rank::run(&link, place.local_rank, None, logged_transport, job)?;
    link.hang_up();
    // The hub runs in this process, so wait until the other ranks have received their last reply.
    hub.and_then(|hub| hub.join().ok()).unwrap_or(Ok(())).map_err(Error::Job)
}

pub(super) fn needs_mpi_launcher() -> Error {
    let problem = "is `mpi`, so the job must be started with mpiexec or `srun --mpi`".into();
    Error::Setting { key: "dist.backend", problem }
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Loads MPI if the job should use it. `auto` skips MPI on a single host, since MPI would listen on public addresses.
fn load_mpi(place: &Placement, backend: Backend) -> Result<Option<Mpi>> {
    let launch_error = |problem| Error::Launch(io::Error::other(problem));
    match backend {
        Backend::Mpi if !place.has_pmi => Err(needs_mpi_launcher()),
        Backend::Mpi => Mpi::load().map(Some).map_err(launch_error),
        Backend::Auto if place.has_pmi && place.is_one_host != Some(true) => match Mpi::load() {
            Err(problem) if place.master_addr.is_none() => Err(launch_error(format!(
                "{problem}; or set MASTER_ADDR to rank 0's host, to run without MPI"
            ))),
            mpi => Ok(mpi.ok()),
        },
        _ => Ok(None),
    }
}

/// Starts the hub's thread. Returns rank 0's socket to the hub, and the thread's handle.
fn start_hub(
    others: Vec<Socket>,
    settings: &Settings,
) -> Result<(Socket, JoinHandle<Result<(), Failure>>)> {
    let (rank_end, hub_end) = UnixStream::pair().map_err(Error::Launch)?;
    let mut watch = Watch::new(settings, 1 + others.len());
    let mut hub = Hub::new(std::iter::once(hub_end.into()).chain(others).collect())?;
    let serve = move || {
        let outcome = hub.run(&mut watch, |_| "its link closed".to_owned(), || None);
        outcome.inspect_err(|failure| hub.send_verdict(failure))
    };
    Ok((rank_end.into(), spawn("hub", serve)?))
}

/// Creates shared memory on rank 0, which the other ranks open through `/proc`. `None` unless all of them can.
fn share_memory(link: &Link, place: &Placement) -> Result<Option<SharedMemory>> {
    if place.is_one_host == Some(false) {
        return Ok(None);
    }
    let label = format!("consort-{:x}", fastrand::u128(..));
    let created = (place.rank == 0).then(|| SharedMemory::create(&label, place.world_size).ok());
    let created = created.flatten();
    let address = created.as_ref().map_or(String::new(), |file| {
        format!("/proc/{}/fd/{} {label}", std::process::id(), file.as_raw_fd())
    });
    let addresses = link.call(Operation::Broadcast { root: 0 }, address.as_bytes())?;
    let open = || {
        let (path, label) = str::from_utf8(addresses.first()?).ok()?.split_once(' ')?;
        // Check the label, since on another host or in another container the path is an unrelated process's file.
        fs::read_link(path).ok()?.to_str()?.find(label)?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        SharedMemory::open(&file, place.rank, place.world_size).ok()
    };
    let memory = open();
    let successes = link.call(Operation::AllGather, &[memory.is_some().into()])?;
    Ok(memory.filter(|_| successes.iter().all(|success| *success == [1])))
}
