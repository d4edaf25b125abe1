//! Socket I/O of the hub, which coordinates the ranks. Feeds their reports to a [`Watch`], and carries out its actions.
//!
//! One thread serves all ranks, and never blocks on a socket, so a frozen rank cannot hold up the others.

use std::{
    cell::Cell,
    collections::VecDeque,
    io::{ErrorKind, Read, Write},
    slice::SliceIndex,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

use super::{
    spawn,
    watch::{Action, Watch},
    wire::{Notice, Report, TICK, encode, read_message, starts_with_message},
};
use crate::{Error, Failure, Result, StopSignal, StopSignals};

const READ_BYTES: usize = 1 << 16;

thread_local! {
    /// True on the hub's thread. Its log messages are printed directly, while a rank's warnings are sent to the hub.
    pub(super) static IS_HUB: Cell<bool> = const { Cell::new(false) };
}

/// A rank's next report with its payload, or `None` once its socket has closed.
type Incoming = (usize, Option<(Report, Vec<u8>)>);

pub(super) struct Hub {
    ranks: Vec<Connection>,
    buffer: Vec<u8>,
}

struct Connection {
    socket: Socket,
    /// The start of a message that has not arrived in full.
    received: Vec<u8>,
    unsent: VecDeque<u8>,
    is_open: bool,
}

impl Connection {
    fn send(&mut self, bytes: &[u8]) {
        if self.is_open {
            self.unsent.extend(bytes);
            self.flush();
        }
    }

    fn flush(&mut self) {
        // An error is ignored: the socket is full, or the next read reports the disconnection.
        if let Ok(len) = (&self.socket).write(self.unsent.as_slices().0) {
            self.unsent.drain(..len);
        }
    }

    /// Reads what has arrived, and returns the reports that it completes.
    fn receive(&mut self, buffer: &mut [u8]) -> Vec<(Report, Vec<u8>)> {
        match (&self.socket).read(buffer).map_err(|error| error.kind()) {
            Ok(len @ 1..) => self.received.extend(&buffer[..len]),
            Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => self.is_open = false,
        }
        let (mut rest, mut reports) = (self.received.as_slice(), Vec::new());
        while self.is_open && starts_with_message(rest) {
            match read_message(&mut rest) {
                Ok(report) => reports.push(report),
                Err(_) => self.is_open = false,
            }
        }
        self.received.drain(..self.received.len() - rest.len());
        reports
    }
}

impl Hub {
    /// Takes a socket for each rank, in order.
    pub(super) fn new(sockets: Vec<Socket>) -> Result<Self> {
        let connect = |socket: Socket| {
            socket.set_nonblocking(true).map_err(Error::Launch)?;
            Ok(Connection { socket, received: Vec::new(), unsent: VecDeque::new(), is_open: true })
        };
        Ok(Self {
            ranks: sockets.into_iter().map(connect).collect::<Result<_>>()?,
            buffer: vec![0; READ_BYTES],
        })
    }

    /// Serves the ranks until the job ends. `describe_exit` says how a disconnected rank exited.
    pub(super) fn run(
        &mut self,
        watch: &mut Watch,
        mut describe_exit: impl FnMut(usize) -> String,
        signal: impl Fn() -> Option<StopSignal>,
    ) -> Result<(), Failure> {
        IS_HUB.set(true);
        let mut last_tick = Instant::now();
        loop {
            let mut actions = Vec::new();
            for (rank, incoming) in self.exchange(TICK) {
                actions.extend(match incoming {
                    Some((report, payload)) => watch.handle(rank, report, payload),
                    None => watch.on_close(rank, &describe_exit(rank)),
                });
            }
            if last_tick.elapsed() >= TICK {
                // Cap the elapsed time, so that suspending this process (Ctrl-Z) does not time out a rank.
                actions.extend(watch.tick(last_tick.elapsed().min(2 * TICK).as_secs_f64()));
                self.send(.., &signal().map_or(Notice::Heartbeat, Notice::Stop), &[]);
                StopSignals::acknowledge();
                last_tick = Instant::now();
            }
            for action in actions {
                match action {
                    Action::Reply(bytes) => self.send(.., &Notice::Reply, &bytes),
                    Action::ReplyToRank0(bytes) => self.send(..1, &Notice::Reply, &bytes),
                    Action::Forward { from, to, payload } => {
                        self.send(to..=to, &Notice::Mail(from), &payload)
                    }
                    Action::Warn(text) => tracing::warn!("{text}"),
                    Action::Fail(failure) => return Err(failure),
                    Action::Finish => return Ok(()),
                }
            }
        }
    }

    /// Tells all ranks that the job failed. For a hub inside rank 0, which is told last, since it may then exit.
    pub(super) fn send_verdict(mut self, failure: &Failure) {
        for ranks in [1..self.ranks.len(), 0..1] {
            self.send(ranks.clone(), &Notice::Verdict(failure.clone()), &[]);
            let is_pending = |rank: &Connection| rank.is_open && !rank.unsent.is_empty();
            let began = Instant::now();
            while self.ranks[ranks.clone()].iter().any(is_pending) && began.elapsed() < TICK {
                self.exchange(TICK / 100);
            }
        }
        // Keep the sockets open until this process exits. The other ranks do not exit until their socket closes, so
        // rank 0 can print the error before the launcher sees a failed rank and kills the rest.
        let _ = spawn("hub-drain", move || {
            loop {
                self.exchange(TICK);
            }
        });
    }

    /// Waits until some socket is ready, for at most `limit`, and then reads and writes what it can.
    fn exchange(&mut self, limit: Duration) -> Vec<Incoming> {
        let open = Vec::from_iter((0..self.ranks.len()).filter(|&rank| self.ranks[rank].is_open));
        let mut sockets = Vec::from_iter(open.iter().map(|&rank| {
            let Connection { socket, unsent, .. } = &self.ranks[rank];
            let writable = if unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
            PollFd::new(socket, PollFlags::IN | writable)
        }));
        // A signal may end the wait early, which does no harm.
        let _ = poll(&mut sockets, Timespec::try_from(limit).ok().as_ref());
        let events = Vec::from_iter(sockets.iter().map(PollFd::revents));

        let mut incoming = Vec::new();
        for (rank, events) in open.into_iter().zip(events) {
            let connection = &mut self.ranks[rank];
            if events.contains(PollFlags::OUT) {
                connection.flush();
            }
            if !events.difference(PollFlags::OUT).is_empty() {
                let reports = connection.receive(&mut self.buffer).into_iter().map(Some);
                incoming.extend(
                    reports
                        .chain((!connection.is_open).then_some(None))
                        .map(|report| (rank, report)),
                );
            }
        }
        incoming
    }

    fn send(
        &mut self,
        ranks: impl SliceIndex<[Connection], Output = [Connection]>,
        notice: &Notice,
        payload: &[u8],
    ) {
        let bytes = encode(notice, payload);
        self.ranks[ranks].iter_mut().for_each(|rank| rank.send(&bytes));
    }
}
