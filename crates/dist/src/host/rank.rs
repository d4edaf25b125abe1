//! A rank's side: its [`Collective`], and the heartbeat that runs beside its job.

use std::{
    fs::File,
    io::{self, BufReader},
    os::{fd::AsFd, unix::net::UnixStream},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
};

use candle_core::{CpuStorage, Device, Storage, Tensor};
use rustix::{
    process::{Signal, getpid, kill_process},
    time::{ClockId, clock_gettime},
};
use tracing::Level;

use super::{
    RANK_VARIABLE,
    memory::SharedMemory,
    wire::{Call, Operation, PULSE, Report, Status, read_frame, write_report},
};
use crate::{Collective, Error, Failure, Result};

/// Set once this process has begun its job.
static THIS_RANK: OnceLock<Rank> = OnceLock::new();

struct Rank {
    rank: usize,
    world_size: usize,
    reports: Mutex<UnixStream>,
    /// Held for a whole collective operation, so that two threads cannot interleave theirs.
    exchange: Mutex<Exchange>,
    status: Mutex<Status>,
}

struct Exchange {
    replies: BufReader<UnixStream>,
    memory: SharedMemory,
}

pub(super) fn run(
    place: &str,
    world_size: usize,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    let rank = Rank::join(place, world_size).map_err(Error::Launch)?;
    let rank = THIS_RANK.get_or_init(|| rank);
    let heartbeat = thread::Builder::new().name("heartbeat".into()).spawn(|| rank.beat());
    heartbeat.map_err(Error::Launch)?;

    let outcome = catch_unwind(AssertUnwindSafe(|| job(rank))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or_default();
        Err(Failure::new(format!("panicked: {text}")))
    });
    match outcome {
        Ok(()) => rank.meet(&mut lock(&rank.exchange), Operation::Finish, &[]).map(drop),
        Err(failure) => {
            rank.report(&Report::Failed(failure), &[]).map_err(|error| rank.fault(error))
        }
    }
}

pub(crate) fn relay_message(level: Level, message: &str) -> bool {
    match THIS_RANK.get() {
        Some(rank) if level <= Level::WARN => {
            rank.report(&Report::Warning(message.into()), &[]).is_ok()
        }
        Some(rank) => rank.rank != 0,
        None => level != Level::ERROR && std::env::var_os(RANK_VARIABLE).is_some(),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Rank {
    fn join(place: &str, world_size: usize) -> io::Result<Self> {
        let parse = || {
            let (rank, descriptor) = place.split_once(' ')?;
            Some((rank.parse().ok()?, descriptor.parse::<u32>().ok()?))
        };
        let garbled = || io::Error::other(format!("{RANK_VARIABLE} is not for users; unset it"));
        let (rank, descriptor) = parse().ok_or_else(garbled)?;
        // Unlike the heartbeat, this also ends a rank that is frozen when its supervisor dies.
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;

        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        // Or a program that the job starts could read what the supervisor sends.
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        let memory =
            File::options().read(true).write(true).open(format!("/dev/fd/{descriptor}"))?;
        let memory = SharedMemory::open(&memory, rank, world_size)?;
        let exchange =
            Mutex::new(Exchange { replies: BufReader::new(socket.try_clone()?), memory });
        let status = Mutex::default();
        Ok(Self { rank, world_size, reports: Mutex::new(socket), exchange, status })
    }

    fn beat(&self) {
        loop {
            if self.report_status(&mut lock(&self.status)).is_err() {
                // The supervisor is gone, and the job may be stuck where no error can reach it.
                let _ = kill_process(getpid(), Signal::KILL);
            }
            thread::sleep(PULSE);
        }
    }

    fn report_status(&self, status: &mut Status) -> io::Result<()> {
        let used = clock_gettime(ClockId::ProcessCPUTime);
        status.cpu_secs = used.tv_sec as f64 + used.tv_nsec as f64 * 1e-9;
        self.report(&Report::Heartbeat(status.clone()), &[])
    }

    fn report(&self, report: &Report, payload: &[u8]) -> io::Result<()> {
        write_report(&mut *lock(&self.reports), report, payload)
    }

    /// Returns each rank's payload, once all have made this same call.
    fn meet(
        &self,
        exchange: &mut Exchange,
        operation: Operation,
        payload: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        let call = Report::Call(Call { step: lock(&self.status).step, operation });
        self.report(&call, payload)
            .and_then(|()| {
                (0..self.world_size).map(|_| read_frame(&mut exchange.replies)).collect()
            })
            .map_err(|error| self.fault(error))
    }

    fn fault(&self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
        Error::Transport { rank: self.rank, cause: cause.into() }
    }
}

impl Collective for Rank {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_reduce(&self, tensors: &mut [Tensor]) -> Result<()> {
        let dense =
            tensors.iter().map(|tensor| tensor.detach().to_device(&Device::Cpu)?.contiguous());
        let dense: Vec<Tensor> =
            dense.collect::<Result<_, _>>().map_err(|error| self.fault(error))?;
        let guards: Vec<_> = dense.iter().map(Tensor::storage_and_layout).collect();
        let mut inputs = Vec::new();
        for (storage, layout) in &guards {
            let Storage::Cpu(CpuStorage::F32(elements)) = &**storage else {
                return Err(self.fault("an all-reduce through shared memory takes f32 only"));
            };
            inputs.push(&elements[layout.start_offset()..][..layout.shape().elem_count()]);
        }

        let (exchange, lengths) =
            (&mut *lock(&self.exchange), inputs.iter().map(|input| input.len()));
        self.meet(exchange, Operation::AllReduce { lengths: lengths.collect() }, &[])?;
        for (tensor, sums) in tensors.iter_mut().zip(exchange.memory.sum(&inputs)) {
            let summed = Tensor::from_vec(sums, tensor.shape(), tensor.device());
            *tensor = summed.map_err(|error| self.fault(error))?;
        }
        Ok(())
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.meet(&mut lock(&self.exchange), Operation::AllGather, bytes)
    }

    fn broadcast(&self, root: usize, bytes: &[u8]) -> Result<Vec<u8>> {
        let own = if self.rank == root { bytes } else { &[] };
        let all = self.meet(&mut lock(&self.exchange), Operation::Broadcast { root }, own)?;
        all.into_iter()
            .nth(root)
            .ok_or(Error::NoSuchRank { rank: root, world_size: self.world_size })
    }

    fn barrier(&self) -> Result<()> {
        self.meet(&mut lock(&self.exchange), Operation::Barrier, &[]).map(drop)
    }

    fn announce(&self, step: u64, activity: &str) {
        let mut status = lock(&self.status);
        (status.step, status.announcements) = (step, status.announcements + 1);
        activity.clone_into(&mut status.activity);
        // At once, in case it is the last that is heard. The heartbeat deals with a failure.
        let _ = self.report_status(&mut status);
    }
}
