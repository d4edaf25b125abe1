//! The supervisor's side: starting the ranks, passing their messages, and ending them.

use std::{
    env,
    fs::File,
    io::{self, BufReader, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::{Child, Command},
    sync::{
        Arc,
        mpsc::{self, Sender},
    },
    thread,
    time::Instant,
};

use super::{
    RANK_VARIABLE, memory,
    watch::{Action, Watch},
    wire::{PULSE, Report, read_report},
};
use crate::{Error, Result, Settings};

/// A rank's next report with its payload, or `None` once its socket has closed.
type Incoming = (usize, Option<(Report, Vec<u8>)>);

pub(super) fn run(settings: &Settings) -> Result<()> {
    let memory = memory::create(settings.devices).map_err(Error::Launch)?;
    let (sender, incoming) = mpsc::channel();
    let start = |rank| Process::start(rank, &memory, sender.clone());
    let mut ranks: Vec<_> =
        (0..settings.devices).map(start).collect::<Result<_, _>>().map_err(Error::Launch)?;

    let (mut watch, mut last_tick) = (Watch::new(settings), Instant::now());
    loop {
        let mut actions = match incoming.recv_timeout(PULSE) {
            Ok((rank, Some((report, payload)))) => watch.hear(rank, report, payload),
            Ok((rank, None)) => watch.lose(rank, &ranks[rank].ending()),
            Err(_) => Vec::new(),
        };
        if last_tick.elapsed() >= PULSE {
            // Time in which this process did not run, as after Ctrl-Z, is not held against a rank.
            actions.extend(watch.tick(last_tick.elapsed().min(2 * PULSE).as_secs_f64()));
            last_tick = Instant::now();
        }
        for action in actions {
            match action {
                Action::Reply(bytes) => {
                    let bytes = Arc::new(bytes);
                    // A rank that has gone is noticed by its reader.
                    ranks.iter().for_each(|rank| drop(rank.replies.send(bytes.clone())));
                }
                Action::Warn(text) => tracing::warn!("{text}"),
                Action::Fail(failure) => return Err(Error::Job(failure)),
                Action::Finish => return Ok(()),
            }
        }
    }
}

/// A rank's process. Dropping this kills it, so that no way out of the supervisor leaves one.
struct Process {
    child: Child,
    replies: Sender<Arc<Vec<u8>>>,
}

impl Process {
    fn start(rank: usize, memory: &File, incoming: Sender<Incoming>) -> io::Result<Self> {
        let (mut socket, theirs) = UnixStream::pair()?;
        let mut reports = BufReader::new(socket.try_clone()?);
        let child = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .env(RANK_VARIABLE, format!("{rank} {}", memory.as_raw_fd()))
            .stdin(OwnedFd::from(theirs))
            .spawn()?;
        let (replies, outgoing) = mpsc::channel::<Arc<Vec<u8>>>();
        let process = Self { child, replies };

        // Threads of their own, since a frozen rank neither reads nor finishes what it writes.
        thread::Builder::new()
            .spawn(move || outgoing.iter().try_for_each(|bytes| socket.write_all(&bytes)))?;
        thread::Builder::new().spawn(move || {
            while let Ok(report) = read_report(&mut reports) {
                incoming.send((rank, Some(report)))?;
            }
            incoming.send((rank, None))
        })?;
        Ok(process)
    }

    /// How a process whose socket has closed ended. Its status can follow a moment later.
    fn ending(&mut self) -> String {
        let began = Instant::now();
        while began.elapsed() < 10 * PULSE {
            match self.child.try_wait() {
                Ok(Some(status)) => return status.to_string(),
                _ => thread::sleep(PULSE / 100),
            }
        }
        "it closed its socket".to_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has already been waited for.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
