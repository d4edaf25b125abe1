//! Socket I/O of the hub, which coordinates the ranks. Feeds their reports to a [`Watch`], and carries out its actions.

use std::{
    cell::Cell,
    io::{BufReader, Write},
    sync::{
        Arc,
        mpsc::{Receiver, Sender, channel},
    },
    thread,
    time::Instant,
};

use socket2::Socket;

use super::{
    spawn,
    watch::{Action, Watch},
    wire::{Notice, Report, TICK, encode, read_message},
};
use crate::{Failure, Result, StopSignal, StopSignals};

thread_local! {
    /// True on the hub's thread. Its log messages are printed directly, while a rank's warnings are sent to the hub.
    pub(super) static IS_HUB: Cell<bool> = const { Cell::new(false) };
}

/// A rank's next report with its payload, or `None` once its socket has closed.
type Incoming = (usize, Option<(Report, Vec<u8>)>);

pub(super) struct Hub {
    incoming: Receiver<Incoming>,
    outgoing: Vec<Sender<Arc<Vec<u8>>>>,
}

impl Hub {
    /// Takes a socket for each rank, in order.
    pub(super) fn new(sockets: Vec<Socket>) -> Result<Self> {
        let ((reports, incoming), mut outgoing) = (channel(), Vec::new());
        for (rank, socket) in sockets.into_iter().map(Arc::new).enumerate() {
            let (sender, notices) = channel::<Arc<Vec<u8>>>();
            outgoing.push(sender);
            // Each rank gets its own writer and reader thread, so that a frozen rank cannot block the hub.
            let (writer, reports) = (socket.clone(), reports.clone());
            spawn("hub-write", move || {
                notices.iter().try_for_each(|bytes| (&*writer).write_all(&bytes))
            })?;
            spawn("hub-read", move || {
                let mut reader = BufReader::new(&*socket);
                while let Ok(report) = read_message(&mut reader) {
                    reports.send((rank, Some(report))).ok()?;
                }
                reports.send((rank, None)).ok()
            })?;
        }
        Ok(Self { incoming, outgoing })
    }

    /// Serves the ranks until the job ends. `describe_exit` says how a disconnected rank exited.
    pub(super) fn run(
        &self,
        watch: &mut Watch,
        mut describe_exit: impl FnMut(usize) -> String,
        signal: impl Fn() -> Option<StopSignal>,
    ) -> Result<(), Failure> {
        IS_HUB.set(true);
        let mut last_tick = Instant::now();
        loop {
            let mut actions = match self.incoming.recv_timeout(TICK) {
                Ok((rank, Some((report, payload)))) => watch.handle(rank, report, payload),
                Ok((rank, None)) => watch.on_close(rank, &describe_exit(rank)),
                Err(_) => Vec::new(),
            };
            if last_tick.elapsed() >= TICK {
                // Cap the elapsed time, so that suspending this process (Ctrl-Z) does not time out a rank.
                actions.extend(watch.tick(last_tick.elapsed().min(2 * TICK).as_secs_f64()));
                self.send_all(&signal().map_or(Notice::Heartbeat, Notice::Stop), &[]);
                StopSignals::acknowledge();
                last_tick = Instant::now();
            }
            for action in actions {
                match action {
                    Action::Reply(bytes) => self.send_all(&Notice::Reply, &bytes),
                    Action::ReplyToRank0(bytes) => self.send(0, &Notice::Reply, &bytes),
                    Action::Forward { from, to, payload } => {
                        self.send(to, &Notice::Mail(from), &payload)
                    }
                    Action::Warn(text) => tracing::warn!("{text}"),
                    Action::Fail(failure) => return Err(failure),
                    Action::Finish => return Ok(()),
                }
            }
        }
    }

    /// Tells all ranks that the job failed. For a hub inside rank 0, which is told last, since it may then exit.
    pub(super) fn send_verdict(self, failure: &Failure) {
        let (bytes, began) =
            (Arc::new(encode(&Notice::Verdict(failure.clone()), &[])), Instant::now());
        self.outgoing[1..].iter().for_each(|rank| drop(rank.send(bytes.clone())));
        // Wait until the message is sent: each writer thread then drops its reference to `bytes`.
        while Arc::strong_count(&bytes) > 1 && began.elapsed() < TICK {
            thread::sleep(TICK / 100);
        }
        drop(self.outgoing[0].send(bytes));
        // Keep the sockets open until this process exits. The other ranks do not exit until their socket closes, so
        // rank 0 can print the error before the launcher sees a failed rank and kills the rest.
        std::mem::forget(self);
    }

    fn send(&self, rank: usize, notice: &Notice, payload: &[u8]) {
        let _ = self.outgoing[rank].send(Arc::new(encode(notice, payload)));
    }

    fn send_all(&self, notice: &Notice, payload: &[u8]) {
        let bytes = Arc::new(encode(notice, payload));
        // Send errors are ignored, since the rank's reader thread reports the disconnection.
        self.outgoing.iter().for_each(|rank| drop(rank.send(bytes.clone())));
    }
}
