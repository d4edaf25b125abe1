//! How the ranks of an outside launcher learn where rank 0 listens, and go there.

use std::{
    fs, io,
    sync::mpsc::{RecvTimeoutError, channel},
    thread,
    time::{Duration, Instant},
};

use socket2::Socket;

use super::{
    Place,
    door::{Door, Invitation, connect},
    host_name, store,
};
use crate::{
    Failure,
    job::{end_process, sum::Mpi},
};

/// The size of an invitation that travels through MPI.
const INVITATION_BYTES: usize = 4096;
const MAX_HOSTS: usize = 32;
/// Ports that are made from a job's name. Systems hand out higher ones by themselves.
const PORTS: std::ops::Range<u16> = 20_000..30_000;

pub(super) struct Meeting<'a> {
    place: &'a Place,
    mpi: Option<&'a mut Mpi>,
    timeout_secs: f64,
    deadline: Instant,
}

impl<'a> Meeting<'a> {
    pub(super) fn new(place: &'a Place, mpi: Option<&'a mut Mpi>, timeout_secs: f64) -> Self {
        let deadline = Instant::now() + Duration::from_secs_f64(timeout_secs);
        Self { place, mpi, timeout_secs, deadline }
    }

    /// On rank 0: a socket to each other rank.
    pub(super) fn host(mut self) -> io::Result<Vec<Socket>> {
        let Place { launcher, world_size, has_store, .. } = *self.place;
        let is_told = has_store || self.mpi.is_some();
        let mut invitation = if is_told { self.fresh_invitation() } else { self.agreed()? };
        let port = invitation.port;
        let door = Door::open(self.place.is_one_host == Some(true), port).map_err(|error| {
            io::Error::other(format!("cannot listen on port {port}: {error}; set MASTER_PORT"))
        })?;
        invitation.port = door.port()?;
        if self.mpi.is_some() {
            self.through_mpi(Some(&invitation))?;
        } else if has_store {
            store::set(self.store()?, &serde_json::to_vec(&invitation)?)?;
        }

        let ranks = door.admit(invitation.token, world_size, self.deadline);
        let missing = (1..).zip(&ranks).filter(|(_, socket)| socket.is_none());
        let missing = Vec::from_iter(missing.map(|(rank, _)| format!("rank {rank}"))).join(", ");
        ranks.into_iter().collect::<Option<_>>().ok_or_else(|| {
            io::Error::other(format!(
                "{missing} of {launcher}'s {world_size} did not reach rank 0 on port {} in {} s \
                 (dist.timeout); if this process is a job of its own, set dist.ignore_launcher = true",
                invitation.port, self.timeout_secs
            ))
        })
    }

    /// On another rank: a socket to rank 0.
    pub(super) fn attend(mut self) -> io::Result<Socket> {
        let known = match (&self.mpi, self.place.has_store) {
            (Some(_), _) => Some(self.through_mpi(None)?),
            (None, true) => None,
            (None, false) => Some(self.agreed()?),
        };
        let attempt = || match &known {
            Some(invitation) => invitation.accept(self.place.rank),
            // Read each time, since what is there may be from before a restart.
            None => serde_json::from_slice::<Invitation>(&store::get(self.store()?)?)?
                .accept(self.place.rank),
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

    /// For any free port, with every address that this host may be known by.
    fn fresh_invitation(&self) -> Invitation {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
        let public = interfaces.filter(|each| !each.is_loopback() && !each.is_link_local());
        let addresses = public.map(|interface| interface.ip().to_string()).take(MAX_HOSTS);
        let hosts = self.place.first_host.iter().cloned().chain(addresses).chain([host_name()]);
        let hosts = self.loopback().unwrap_or_else(|| hosts.collect());
        Invitation { hosts, port: 0, token: fastrand::u128(..).to_le_bytes() }
    }

    /// The invitation that each rank can work out for itself.
    fn agreed(&self) -> io::Result<Invitation> {
        let Place { launcher, world_size, first_host, port, job_name, .. } = self.place;
        let hosts = self.loopback().or_else(|| Some(vec![first_host.clone()?]));
        let hosts = hosts.ok_or_else(|| {
            io::Error::other(format!(
                "{launcher} does not tell where rank 0 is; set MASTER_ADDR to its host, and \
                 MASTER_PORT to a free port there"
            ))
        })?;
        let is_nameless = job_name.is_empty() && port.is_none() && self.loopback().is_some();
        let starter = is_nameless.then(|| launching_process(self.place.rank_variable));
        let name = format!("consort {world_size} {job_name} {starter:?}");
        let hash = xxhash_rust::xxh3::xxh3_128(name.as_bytes());
        let port = port.unwrap_or(PORTS.start + (hash % PORTS.len() as u128) as u16);
        Ok(Invitation { hosts, port, token: hash.to_le_bytes() })
    }

    fn loopback(&self) -> Option<Vec<String>> {
        (self.place.is_one_host == Some(true)).then(|| vec!["127.0.0.1".to_owned()])
    }

    fn store(&self) -> io::Result<std::net::TcpStream> {
        let address = self.place.first_host.as_ref().zip(self.place.port);
        let (host, port) = address.ok_or(io::Error::other("set MASTER_ADDR and MASTER_PORT"))?;
        connect(host, port)
    }

    /// Starts MPI, which cannot be interrupted, so another thread keeps the deadline.
    fn through_mpi(&mut self, own: Option<&Invitation>) -> io::Result<Invitation> {
        let ((_is_starting, starting), secs) = (channel::<()>(), self.timeout_secs);
        let late = format!("not every rank has started MPI after {secs} s (dist.timeout)");
        thread::Builder::new().spawn(move || {
            if starting.recv_timeout(Duration::from_secs_f64(secs))
                == Err(RecvTimeoutError::Timeout)
            {
                end_process(&Failure::new(late), true);
            }
        })?;
        let mut message = serde_json::to_vec(&own)?;
        message.resize(INVITATION_BYTES, b' ');
        if let Some(mpi) = &mut self.mpi {
            mpi.start(self.place.world_size, &mut message).map_err(io::Error::other)?;
        }
        Ok(serde_json::from_slice(&message)?)
    }
}

/// The nearest ancestor that is no rank itself, as a script that starts this program would be.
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
