//! Rendezvous under an external launcher: each rank finds out where rank 0 listens, and connects to it.

use std::{
    fs, io,
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::{Duration, Instant},
};

use socket2::Socket;

use super::{
    Placement, host_name,
    listener::{Endpoint, Listener, connect},
    store,
};
use crate::{
    Failure,
    job::{end_process, transfer::Mpi},
};

/// The fixed size of the MPI broadcast that carries the [`Endpoint`].
const ENDPOINT_BYTES: usize = 4096;
const MAX_HOSTS: usize = 32;
/// How long rank 0 listens on loopback only, if the number of hosts is unknown, before it accepts other hosts.
const LOCAL_WAIT: Duration = Duration::from_secs(10);
/// Without `MASTER_PORT`, the job's name is hashed to a port in this range, which lies below the ephemeral ports.
const PORTS: std::ops::Range<u16> = 20_000..30_000;

pub(super) struct Rendezvous<'a> {
    place: &'a Placement,
    mpi: Option<&'a mut Mpi>,
    timeout_secs: f64,
    deadline: Instant,
}

impl<'a> Rendezvous<'a> {
    pub(super) fn new(place: &'a Placement, mpi: Option<&'a mut Mpi>, timeout_secs: f64) -> Self {
        let deadline = Instant::now() + Duration::from_secs_f64(timeout_secs);
        Self { place, mpi, timeout_secs, deadline }
    }

    /// Runs on rank 0. Returns a socket to each other rank.
    pub(super) fn accept_ranks(mut self) -> io::Result<Vec<Socket>> {
        let Placement { launcher, world_size, has_store, .. } = *self.place;
        let can_publish = has_store || self.mpi.is_some();
        let mut endpoint = if can_publish { self.new_endpoint() } else { self.env_endpoint()? };
        let open = |is_one_host, port| {
            Listener::open(is_one_host, port).map_err(|error| {
                io::Error::other(format!("cannot listen on port {port}: {error}; set MASTER_PORT"))
            })
        };
        // If the launcher does not give the number of hosts, assume one until a rank fails to connect.
        let may_be_local = self.place.is_one_host.is_none() && !can_publish;
        let listener = open(self.place.is_one_host == Some(true) || may_be_local, endpoint.port)?;
        endpoint.port = listener.port()?;
        if self.mpi.is_some() {
            self.mpi_broadcast(Some(&endpoint))?;
        } else if has_store {
            store::set(self.store()?, &serde_json::to_vec(&endpoint)?)?;
        }

        let (token, mut ranks) =
            (self.with_args(&endpoint).token, Vec::from_iter((1..world_size).map(|_| None)));
        let local = self.deadline.min(Instant::now() + LOCAL_WAIT);
        listener.admit(token, &mut ranks, if may_be_local { local } else { self.deadline });
        if ranks.iter().any(Option::is_none) && Instant::now() < self.deadline {
            tracing::info!(
                "now listening for ranks on other hosts too; set LOCAL_WORLD_SIZE to skip this wait"
            );
            open(false, endpoint.port)?.admit(token, &mut ranks, self.deadline);
        }
        let missing = (1..).zip(&ranks).filter(|(_, socket)| socket.is_none());
        let missing = Vec::from_iter(missing.map(|(rank, _)| format!("rank {rank}"))).join(", ");
        ranks.into_iter().collect::<Option<_>>().ok_or_else(|| {
            io::Error::other(format!(
                "{missing} of {launcher}'s {world_size} ranks did not reach rank 0 on port {} in {} s \
                 (dist.timeout); all ranks need the same command line. If this process is a separate job, set dist.ignore_launcher = true",
                endpoint.port, self.timeout_secs
            ))
        })
    }

    /// Runs on every rank but 0. Returns a socket to rank 0.
    pub(super) fn connect(mut self) -> io::Result<Socket> {
        let known = match (&self.mpi, self.place.has_store) {
            (Some(_), _) => Some(self.mpi_broadcast(None)?),
            (None, true) => None,
            (None, false) => Some(self.env_endpoint()?),
        };
        let attempt = || match &known {
            Some(endpoint) => self.with_args(endpoint).connect(self.place.rank),
            // Read torchrun's key-value store on every attempt, since it may hold an address from before a restart.
            None => self
                .with_args(&serde_json::from_slice(&store::get(self.store()?)?)?)
                .connect(self.place.rank),
        };
        loop {
            match attempt() {
                Err(_) if Instant::now() < self.deadline => {
                    thread::sleep(Duration::from_millis(50))
                }
                Err(error) => {
                    let (rank, secs) = (self.place.rank, self.timeout_secs);
                    return Err(io::Error::other(format!(
                        "rank {rank} did not reach rank 0 in {secs} s (dist.timeout): {error}"
                    )));
                }
                socket => return socket,
            }
        }
    }

    /// Hashes the command line into the handshake token, so that only ranks with the same arguments can join. On one
    /// host the working directory is hashed in too, since relative paths depend on it.
    fn with_args(&self, endpoint: &Endpoint) -> Endpoint {
        let folder = std::env::current_dir().ok().filter(|_| self.place.is_one_host == Some(true));
        let args = shared_args(
            std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()),
        );
        let name = format!("{:?} {folder:?} {args:?}", endpoint.token);
        Endpoint {
            token: xxhash_rust::xxh3::xxh3_128(name.as_bytes()).to_le_bytes(),
            ..endpoint.clone()
        }
    }

    /// An endpoint to send to the other ranks: any free port, a random token, and every address of this host.
    fn new_endpoint(&self) -> Endpoint {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let public = interfaces.filter(|nic| !nic.is_loopback() && !nic.is_link_local());
        let addresses = public.map(|interface| interface.ip().to_string()).take(MAX_HOSTS);
        let hosts = self.place.master_addr.iter().cloned().chain(addresses).chain([host_name()]);
        let hosts = self.loopback().unwrap_or_else(|| hosts.collect());
        Endpoint { hosts, port: 0, token: fastrand::u128(..).to_le_bytes() }
    }

    /// The endpoint that every rank can derive from the launcher's variables, without communicating.
    fn env_endpoint(&self) -> io::Result<Endpoint> {
        let Placement { launcher, world_size, master_addr, port, job_name, .. } = self.place;
        let hosts = self.loopback().or_else(|| {
            let here = self.place.is_one_host.is_none().then(|| "127.0.0.1".to_owned());
            Some([master_addr.clone()?].into_iter().chain(here).collect())
        });
        let hosts = hosts.ok_or_else(|| {
            io::Error::other(format!(
                "{launcher} does not provide rank 0's address; set MASTER_ADDR to its host, and \
                 MASTER_PORT to a free port there"
            ))
        })?;
        let is_nameless = job_name.is_empty() && port.is_none() && self.loopback().is_some();
        let starter = is_nameless.then(|| launching_process(self.place.rank_variable));
        let name = format!("consort {world_size} {job_name} {starter:?}");
        let hash = xxhash_rust::xxh3::xxh3_128(name.as_bytes());
        let port = port.unwrap_or(PORTS.start + (hash % PORTS.len() as u128) as u16);
        Ok(Endpoint { hosts, port, token: hash.to_le_bytes() })
    }

    fn loopback(&self) -> Option<Vec<String>> {
        (self.place.is_one_host == Some(true)).then(|| vec!["127.0.0.1".to_owned()])
    }

    fn store(&self) -> io::Result<std::net::TcpStream> {
        let address = self.place.master_addr.as_ref().zip(self.place.port);
        let (host, port) = address.ok_or(io::Error::other("set MASTER_ADDR and MASTER_PORT"))?;
        connect(host, port)
    }

    /// Starts MPI and broadcasts rank 0's endpoint. MPI cannot be interrupted, so on timeout a thread ends the process.
    fn mpi_broadcast(&mut self, endpoint: Option<&Endpoint>) -> io::Result<Endpoint> {
        let ((_is_starting, starting), secs) = (channel::<()>(), self.timeout_secs);
        let late = format!("not every rank has started MPI after {secs} s (dist.timeout)");
        thread::Builder::new().spawn(move || {
            if starting.recv_timeout(Duration::from_secs_f64(secs))
                == Err(RecvTimeoutError::Timeout)
            {
                end_process(&Failure::new(late), true);
            }
        })?;
        let mut message = serde_json::to_vec(&endpoint)?;
        message.resize(ENDPOINT_BYTES, b' ');
        if let Some(mpi) = &mut self.mpi {
            mpi.start(self.place.world_size, &mut message).map_err(io::Error::other)?;
        }
        Ok(serde_json::from_slice(&message)?)
    }
}

/// The command line without what may differ between ranks: local rank, devices, and `runtime`, `dist` and `cache` keys.
fn shared_args(words: impl Iterator<Item = String>) -> Vec<String> {
    const FLAGS: [&str; 3] = ["--local_rank", "--local-rank", "--device_ids"];
    let mut is_in_flag = false;
    let is_shared = |word: &String| {
        is_in_flag = FLAGS.iter().any(|flag| word.starts_with(flag))
            || is_in_flag && word.parse::<u32>().is_ok();
        let setting = word.strip_prefix("--set=").unwrap_or(word);
        let is_machine_key =
            ["runtime.", "dist.", "cache."].iter().any(|prefix| setting.starts_with(prefix));
        !(is_in_flag || word == "--set" || is_machine_key && setting.contains('='))
    };
    words.filter(is_shared).collect()
}

/// The PID of the launcher: the nearest ancestor without the rank variable, which skips wrapper scripts.
fn launching_process(rank_variable: &str) -> u32 {
    let parent_if_rank = |process: u32| {
        let variables = fs::read(format!("/proc/{process}/environ")).ok()?;
        let prefix = format!("{rank_variable}=");
        variables.split(|&byte| byte == 0).find(|pair| pair.starts_with(prefix.as_bytes()))?;
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let parent = std::os::unix::process::parent_id();
    std::iter::successors(Some(parent), |&process| parent_if_rank(process)).last().unwrap_or(parent)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_machine_settings_may_differ_between_ranks() {
        let words = |line: &str| super::shared_args(line.split(' ').map(String::from));
        let args = words(
            "--local-rank=1 train a --device_ids 2 3 --set runtime.cards=1 --set train.seed=1",
        );
        assert_eq!(args, words("--local_rank 0 train a --set train.seed=1"));
        assert_ne!(args, words("train a --set train.seed=2"));
    }
}
