//! Ranks that `mpiexec`, `srun` or `torchrun` has started, on one host or several.
//!
//! There is no supervisor, so a thread of rank 0 is the hub, and each rank ends itself on its
//! verdict or its silence.

mod door;
mod meeting;
mod place;
mod store;

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::net::UnixStream},
    thread::JoinHandle,
};

use socket2::Socket;

use self::meeting::Meeting;
pub(crate) use self::place::Place;
use super::{
    hub::Hub,
    link::Link,
    rank, spawn,
    sum::{Carrier, Mpi, SharedMemory},
    wire::Operation,
};
use crate::{Backend, Collective, Error, Failure, Result, Settings};

pub(super) fn run(
    place: &Place,
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    let mut mpi = load_mpi(place, settings.backend)?;
    let meeting = Meeting::new(place, mpi.as_mut(), settings.timeout);
    let (socket, hub) = match place.rank {
        0 => {
            let (socket, hub) = start_hub(meeting.host().map_err(Error::Launch)?, settings)?;
            (socket, Some(hub))
        }
        _ => (meeting.attend().map_err(Error::Launch)?, None),
    };
    let link = Link::open(socket, place.rank, "rank 0", settings.timeout)?;
    let carrier = || match (mpi, settings.backend) {
        (Some(mpi), _) => Ok(Carrier::Mpi(mpi)),
        (None, Backend::Tcp) => Ok(Carrier::Hub),
        (None, _) => Ok(share_memory(&link, place)?.map_or(Carrier::Hub, Carrier::Memory)),
    };
    let announced = || {
        carrier().inspect(|carrier| {
            let means = match carrier {
                Carrier::Memory(_) => "shared memory",
                Carrier::Mpi(_) => "MPI",
                Carrier::Hub => "rank 0, which is slower than MPI",
            };
            let Place { world_size, launcher, .. } = place;
            tracing::info!("ranks: {world_size} from {launcher}; CPUs sum through {means}");
        })
    };
    rank::run(&link, place.local_rank, announced, job)?;
    link.hang_up();
    // The hub lives in this process, so the others must have heard their last reply.
    hub.and_then(|hub| hub.join().ok()).unwrap_or(Ok(())).map_err(Error::Job)
}

pub(super) fn needs_mpi_launcher() -> Error {
    let problem = "is `mpi`, which needs ranks that mpiexec or `srun --mpi` has started".into();
    Error::Setting { key: "dist.backend", problem }
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// One host does without, since MPI would listen on its public addresses.
fn load_mpi(place: &Place, backend: Backend) -> Result<Option<Mpi>> {
    let refusal = |problem| Error::Launch(io::Error::other(problem));
    match backend {
        Backend::Mpi if !place.suits_mpi => Err(needs_mpi_launcher()),
        Backend::Mpi => Mpi::load().map(Some).map_err(refusal),
        Backend::Auto if place.suits_mpi && place.is_one_host != Some(true) => match Mpi::load() {
            Err(problem) if place.first_host.is_none() => Err(refusal(format!(
                "{problem}; or set MASTER_ADDR to rank 0's host, to do without MPI"
            ))),
            mpi => Ok(mpi.ok()),
        },
        _ => Ok(None),
    }
}

/// Returns rank 0's own socket to it.
fn start_hub(
    others: Vec<Socket>,
    settings: &Settings,
) -> Result<(Socket, JoinHandle<Result<(), Failure>>)> {
    let (own, hubs) = UnixStream::pair().map_err(Error::Launch)?;
    let hub = Hub::new(std::iter::once(hubs.into()).chain(others).collect())?;
    let settings = settings.clone();
    let serve = move || {
        let outcome = hub.run(&settings, |_| "its link closed".to_owned(), || None);
        outcome.inspect_err(|failure| hub.give_verdict(failure))
    };
    Ok((own.into(), spawn("hub", serve)?))
}

/// Rank 0's memory, which the others open through `/proc`; `None` unless all of them can.
fn share_memory(link: &Link, place: &Place) -> Result<Option<SharedMemory>> {
    if place.is_one_host == Some(false) {
        return Ok(None);
    }
    let label = format!("consort-{:x}", fastrand::u128(..));
    let own = (place.rank == 0).then(|| SharedMemory::create(&label, place.world_size).ok());
    let own = own.flatten();
    let address = own.as_ref().map_or(String::new(), |file| {
        format!("/proc/{}/fd/{} {label}", std::process::id(), file.as_raw_fd())
    });
    let addresses = link.meet(Operation::Broadcast { root: 0 }, address.as_bytes())?;
    let open = || {
        let (path, label) = str::from_utf8(addresses.first()?).ok()?.split_once(' ')?;
        // On another host, or in another container, that path is some other process's file.
        fs::read_link(path).ok()?.to_str()?.find(label)?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        SharedMemory::open(&file, place.rank, place.world_size).ok()
    };
    let memory = open();
    let successes = link.meet(Operation::AllGather, &[memory.is_some().into()])?;
    Ok(memory.filter(|_| successes.iter().all(|success| *success == [1])))
}
