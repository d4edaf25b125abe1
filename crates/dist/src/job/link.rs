//! A rank's connection to the hub, which coordinates the ranks. Sends collective calls and heartbeats, and receives
//! replies and, if the job fails, the verdict: the one failure that all ranks report.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, BufReader, ErrorKind, Read, Write},
    net::Shutdown,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, Sender, channel},
    },
    thread,
    time::{Duration, Instant},
};

use socket2::Socket;

use super::{
    LINK, TIME_TO_RETURN,
    activity::Activity,
    end_process, lock, spawn,
    wire::{Call, Notice, Operation, Report, TICK, encode, read_frame, read_message},
};
use crate::{Error, Failure, Result, StopSignals};

pub(super) struct Link {
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) activity: Activity,
    timeout_secs: f64,
    socket: Socket,
    writing: Mutex<()>,
    replies: Mutex<Receiver<Vec<u8>>>,
    /// Payloads that the hub has forwarded, by sender.
    mail: Mutex<HashMap<usize, VecDeque<Vec<u8>>>>,
    /// The failure that ended the job, and whether it came from the hub (true) or from losing the link (false).
    verdict: OnceLock<(Failure, bool)>,
    has_returned: AtomicBool,
}

impl Link {
    /// Starts the reader and heartbeat threads. `hub` names the process at the other end, for error messages.
    pub(super) fn open(
        socket: Socket,
        [rank, world_size]: [usize; 2],
        hub: &'static str,
        timeout_secs: f64,
    ) -> Result<Arc<Self>> {
        socket.set_read_timeout(Some(TICK)).map_err(Error::Launch)?;
        let (sender, replies) = channel();
        let link = Arc::new(Self {
            rank,
            world_size,
            activity: Activity::default(),
            timeout_secs,
            socket,
            writing: Mutex::default(),
            replies: Mutex::new(replies),
            mail: Mutex::default(),
            verdict: OnceLock::new(),
            has_returned: AtomicBool::new(false),
        });
        let (reader, heartbeat) = (link.clone(), link.clone());
        spawn("link", move || reader.listen(hub, sender))?;
        spawn("heartbeat", move || {
            while heartbeat.send_heartbeat().is_ok() {
                thread::sleep(TICK);
            }
        })?;
        Ok(LINK.get_or_init(|| link).clone())
    }

    pub(super) fn send_heartbeat(&self) -> io::Result<()> {
        // Read the status under the lock, so that an older status is never sent after a newer one.
        let _writing = lock(&self.writing);
        (&self.socket).write_all(&encode(&Report::Heartbeat(self.activity.status()), &[]))
    }

    pub(super) fn report(&self, report: &Report, payload: &[u8]) -> io::Result<()> {
        let _writing = lock(&self.writing);
        (&self.socket).write_all(&encode(report, payload))
    }

    /// Makes a collective call. Blocks until all ranks have made it, and returns the payloads that the call gives this rank.
    pub(super) fn call(&self, operation: Operation, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        let replies = lock(&self.replies);
        // A send error is ignored, since the reader thread then fails too and sets the verdict.
        let _ = self.report(&Report::Call(Call { step: self.activity.step(), operation }), payload);
        let reply = replies.recv().map_err(|_| Error::Job(self.await_verdict()))?;
        let mut rest = reply.as_slice();
        Ok(std::iter::from_fn(|| read_frame(&mut rest).ok()).collect())
    }

    pub(super) fn take_mail(&self, sender: usize) -> Option<Vec<u8>> {
        lock(&self.mail).get_mut(&sender)?.pop_front()
    }

    /// Polls `is_done` for a transfer that all ranks have entered, until it finishes, times out or the job fails.
    pub(super) fn wait_until(&self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        const SPINS: u32 = 200;
        const YIELDING: Duration = Duration::from_millis(100);
        // Time out a little later than the hub does, since the hub's error is better: it names the frozen rank.
        let limit = Duration::from_secs_f64(self.timeout_secs) + 10 * TICK;
        let (mut spins, mut waited) = (0, Duration::ZERO);
        let mut last_poll = Instant::now();
        while !is_done()? {
            if let Some(failure) = self.verdict() {
                return Err(Error::Job(failure.clone()));
            } else if waited > limit {
                return Err(self.error(format!(
                    "a transfer of tensors hung for {} s (dist.timeout) after all ranks had entered it; \
                     check the network between the ranks",
                    self.timeout_secs
                )));
            } else if spins < SPINS {
                spins += 1;
                std::hint::spin_loop();
            } else if waited < YIELDING {
                thread::yield_now();
            } else {
                thread::sleep(Duration::from_micros(200));
            }
            // Cap each interval, so that time spent suspended (Ctrl-Z) does not count.
            waited += std::mem::replace(&mut last_poll, Instant::now()).elapsed().min(TICK);
        }
        Ok(())
    }

    pub(super) fn error(
        &self,
        cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Error {
        Error::Transport { rank: self.rank, cause: cause.into() }
    }

    pub(super) fn verdict(&self) -> Option<&Failure> {
        self.verdict.get().map(|(failure, _)| failure)
    }

    pub(super) fn await_verdict(&self) -> Failure {
        self.verdict.wait().0.clone()
    }

    pub(super) fn rank_0_reports(&self) -> bool {
        self.rank != 0 && self.verdict.get().is_some_and(|(_, is_from_hub)| *is_from_hub)
    }

    /// Records that the job has returned, so that the reader thread does not force the process to exit.
    pub(super) fn release(&self) {
        self.has_returned.store(true, Ordering::SeqCst);
        // A launcher kills every rank when one fails, so give rank 0 time to print the error first.
        let began = Instant::now();
        while self.rank_0_reports()
            && began.elapsed() < 2 * TIME_TO_RETURN
            && self.send_heartbeat().is_ok()
        {
            thread::sleep(TICK / 10);
        }
    }

    pub(super) fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn listen(&self, hub: &str, replies: Sender<Vec<u8>>) {
        let mut notices = BufReader::new(TimeoutReader(self));
        let verdict = loop {
            match read_message(&mut notices) {
                Ok((Notice::Heartbeat, _)) => {}
                Ok((Notice::Reply, payload)) => drop(replies.send(payload)),
                Ok((Notice::Mail(sender), payload)) => {
                    lock(&self.mail).entry(sender).or_default().push_back(payload)
                }
                Ok((Notice::Stop(signal), _)) => StopSignals::forward(signal),
                Ok((Notice::Verdict(failure), _)) => break (failure, true),
                Err(_) if self.has_returned.load(Ordering::SeqCst) => return,
                Err(error) => {
                    let (rank, secs) = (self.rank, self.timeout_secs);
                    let what = match error.kind() {
                        ErrorKind::TimedOut => format!(
                            "is frozen or cut off from rank {rank}: silent for {secs} s (dist.timeout)"
                        ),
                        _ => format!("died: its link to rank {rank} closed"),
                    };
                    self.hang_up();
                    break (Failure::new(format!("{hub} {what}")), false);
                }
            }
        };
        let (failure, _) = self.verdict.get_or_init(|| verdict);
        drop(replies);
        thread::sleep(TIME_TO_RETURN * if self.rank_0_reports() { 2 } else { 1 });
        if !self.has_returned.load(Ordering::SeqCst) {
            end_process(failure, !self.rank_0_reports());
        }
    }
}

/// Fails after `timeout_secs` without data. Counts short read timeouts, so time spent suspended (Ctrl-Z) is left out.
struct TimeoutReader<'a>(&'a Link);

impl Read for TimeoutReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        for _ in 0..=(self.0.timeout_secs / TICK.as_secs_f64()) as u64 {
            match (&self.0.socket).read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}
