//! The hub's end of every link: it carries out what its [`Watch`] decides.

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
    wire::{Notice, PULSE, Report, encode, read_message},
};
use crate::{Failure, Result, Settings, StopSignal, StopSignals};

thread_local! {
    /// What the hub logs is for its own process to print, even if that is a rank.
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
            // Threads of their own, since a frozen rank neither reads nor finishes what it writes.
            let (writer, reports) = (socket.clone(), reports.clone());
            spawn("hub-write", move || {
                notices.iter().try_for_each(|bytes| (&*writer).write_all(&bytes))
            })?;
            spawn("hub-read", move || {
                let mut reader = BufReader::new(&*socket);
                while let Ok(report) = read_message(&mut reader) {
                    reports.send((rank, Some(report)))?;
                }
                reports.send((rank, None))
            })?;
        }
        Ok(Self { incoming, outgoing })
    }

    /// Serves the ranks until the job is over. `ending` tells how a rank that has hung up ended.
    pub(super) fn run(
        &self,
        settings: &Settings,
        mut ending: impl FnMut(usize) -> String,
        signal: impl Fn() -> Option<StopSignal>,
    ) -> Result<(), Failure> {
        IS_HUB.set(true);
        let mut watch = Watch::new(settings, self.outgoing.len());
        let mut last_tick = Instant::now();
        loop {
            let mut actions = match self.incoming.recv_timeout(PULSE) {
                Ok((rank, Some((report, payload)))) => watch.hear(rank, report, payload),
                Ok((rank, None)) => watch.lose(rank, &ending(rank)),
                Err(_) => Vec::new(),
            };
            if last_tick.elapsed() >= PULSE {
                // Time in which this process did not run, as after Ctrl-Z, is not held against a rank.
                actions.extend(watch.tick(last_tick.elapsed().min(2 * PULSE).as_secs_f64()));
                self.tell(&signal().map_or(Notice::Heartbeat, Notice::Stop), &[]);
                StopSignals::acknowledge();
                last_tick = Instant::now();
            }
            for action in actions {
                match action {
                    Action::Reply(bytes) => self.tell(&Notice::Reply, &bytes),
                    Action::Warn(text) => tracing::warn!("{text}"),
                    Action::Fail(failure) => return Err(failure),
                    Action::Finish => return Ok(()),
                }
            }
        }
    }

    /// For the hub of rank 0. That rank hears the verdict last, as it may exit once it has.
    pub(super) fn give_verdict(self, failure: &Failure) {
        let (bytes, began) =
            (Arc::new(encode(&Notice::Verdict(failure.clone()), &[])), Instant::now());
        self.outgoing[1..].iter().for_each(|rank| drop(rank.send(bytes.clone())));
        // Each writer lets go of the bytes when it has sent them.
        while Arc::strong_count(&bytes) > 1 && began.elapsed() < PULSE {
            thread::sleep(PULSE / 100);
        }
        drop(self.outgoing[0].send(bytes));
        // The links stay open until this process ends: the others wait for that, so that rank 0
        // can say why before their launcher kills it.
        std::mem::forget(self);
    }

    fn tell(&self, notice: &Notice, payload: &[u8]) {
        let bytes = Arc::new(encode(notice, payload));
        // A rank that has gone is noticed by its reader.
        self.outgoing.iter().for_each(|rank| drop(rank.send(bytes.clone())));
    }
}
