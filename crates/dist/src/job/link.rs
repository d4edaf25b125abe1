//! A rank's end of its link to the hub: calls, heartbeats, and learning that the job is over.

use std::{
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
    wire::{Call, Notice, Operation, PULSE, Report, encode, read_frame, read_message},
};
use crate::{Error, Failure, Result, StopSignals};

pub(super) struct Link {
    pub(super) rank: usize,
    pub(super) activity: Activity,
    timeout_secs: f64,
    socket: Socket,
    writing: Mutex<()>,
    replies: Mutex<Receiver<Vec<u8>>>,
    /// Why the job is over, and whether the hub said so.
    verdict: OnceLock<(Failure, bool)>,
    has_returned: AtomicBool,
}

impl Link {
    /// `hub` names the process at the other end.
    pub(super) fn open(
        socket: Socket,
        rank: usize,
        hub: &'static str,
        timeout_secs: f64,
    ) -> Result<Arc<Self>> {
        socket.set_read_timeout(Some(PULSE)).map_err(Error::Launch)?;
        let (sender, replies) = channel();
        let link = Arc::new(Self {
            rank,
            activity: Activity::default(),
            timeout_secs,
            socket,
            writing: Mutex::default(),
            replies: Mutex::new(replies),
            verdict: OnceLock::new(),
            has_returned: AtomicBool::new(false),
        });
        let (listener, beater) = (link.clone(), link.clone());
        spawn("link", move || listener.listen(hub, sender))?;
        spawn("heartbeat", move || {
            while beater.beat().is_ok() {
                thread::sleep(PULSE);
            }
        })?;
        Ok(LINK.get_or_init(|| link).clone())
    }

    pub(super) fn beat(&self) -> io::Result<()> {
        // Under the lock, so that an older status never follows a newer one.
        let _writing = lock(&self.writing);
        (&self.socket).write_all(&encode(&Report::Heartbeat(self.activity.status()), &[]))
    }

    pub(super) fn report(&self, report: &Report, payload: &[u8]) -> io::Result<()> {
        let _writing = lock(&self.writing);
        (&self.socket).write_all(&encode(report, payload))
    }

    /// Returns the frames of the reply, once all ranks have made this same call.
    pub(super) fn meet(&self, operation: Operation, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        let replies = lock(&self.replies);
        // If this fails, so does the listener, which knows why.
        let _ = self.report(&Report::Call(Call { step: self.activity.step(), operation }), payload);
        let reply = replies.recv().map_err(|_| Error::Job(self.await_verdict()))?;
        let mut rest = reply.as_slice();
        Ok(std::iter::from_fn(|| read_frame(&mut rest).ok()).collect())
    }

    /// Polls a transfer that all ranks have entered, until it is done or the job is over.
    pub(super) fn wait_until(&self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        const SPINS: u32 = 200;
        const YIELDING: Duration = Duration::from_millis(100);
        // If a rank is frozen, the hub's verdict names it, so that should come first.
        let limit = Duration::from_secs_f64(self.timeout_secs) + 10 * PULSE;
        let (mut spins, mut waited) = (0, Duration::ZERO);
        let mut last_poll = Instant::now();
        while !is_done()? {
            if let Some(failure) = self.verdict() {
                return Err(Error::Job(failure.clone()));
            } else if waited > limit {
                return Err(self.fault(format!(
                    "an all-reduce that all had entered stood still for {} s (dist.timeout); \
                     check the network between them",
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
            // Time in which this process did not run, as after Ctrl-Z, does not count.
            waited += std::mem::replace(&mut last_poll, Instant::now()).elapsed().min(PULSE);
        }
        Ok(())
    }

    pub(super) fn fault(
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

    pub(super) fn is_told_by_rank_0(&self) -> bool {
        self.rank != 0 && self.verdict.get().is_some_and(|(_, is_from_hub)| *is_from_hub)
    }

    /// Says that the job has returned, so that its process need not be ended.
    pub(super) fn release(&self) {
        self.has_returned.store(true, Ordering::SeqCst);
        // A launcher kills every rank when one fails, so rank 0 gets time to say why.
        let began = Instant::now();
        while self.is_told_by_rank_0()
            && began.elapsed() < 2 * TIME_TO_RETURN
            && self.beat().is_ok()
        {
            thread::sleep(PULSE / 10);
        }
    }

    pub(super) fn hang_up(&self) {
        // It fails only if the other end has.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    fn listen(&self, hub: &str, replies: Sender<Vec<u8>>) {
        let mut notices = BufReader::new(Patient(self));
        let verdict = loop {
            match read_message(&mut notices) {
                Ok((Notice::Heartbeat, _)) => {}
                Ok((Notice::Reply, payload)) => drop(replies.send(payload)),
                Ok((Notice::Stop(signal), _)) => StopSignals::pass_on(signal),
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
        thread::sleep(TIME_TO_RETURN * if self.is_told_by_rank_0() { 2 } else { 1 });
        if !self.has_returned.load(Ordering::SeqCst) {
            end_process(failure, !self.is_told_by_rank_0());
        }
    }
}

/// Reads from the hub, and gives up when that has been silent for the timeout. It counts pulses
/// and not the clock, which runs on while a process is suspended.
struct Patient<'a>(&'a Link);

impl Read for Patient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        for _ in 0..=(self.0.timeout_secs / PULSE.as_secs_f64()) as u64 {
            match (&self.0.socket).read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}
