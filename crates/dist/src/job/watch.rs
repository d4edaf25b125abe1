//! The state machine of the ranks' coordinator (the hub), free of I/O and clocks. It decides when a collective
//! operation is complete, and when a rank is dead, frozen (no heartbeat), stalled (no progress) or desynchronised.

use std::collections::HashSet;

use super::wire::{Call, Operation, Report, Status, frames};
use crate::{Failure, Settings};

/// After one rank fails, how long the others get to fail too, or to finish writing their files.
const GRACE_SECS: f64 = 2.0;
/// A rank is idle if it uses less than this fraction of one core. Heartbeats and periodic reports alone use less.
const BUSY_SHARE: f64 = 0.025;
/// Past this many different warnings, earlier ones are forgotten and may be shown again.
const REMEMBERED_WARNINGS: usize = 10_000;

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    /// Send these bytes to every rank.
    Reply(Vec<u8>),
    ReplyToRank0(Vec<u8>),
    Forward {
        from: usize,
        to: usize,
        payload: Vec<u8>,
    },
    Warn(String),
    Fail(Failure),
    Finish,
}

pub(super) struct Watch {
    settings: Settings,
    ranks: Vec<Rank>,
    /// The first rank that entered the current call, and the number of ranks in that call.
    waiting: Option<(usize, usize)>,
    warnings: HashSet<String>,
    /// The rank that failed first, and the seconds since.
    first_failure: Option<(usize, f64)>,
    culprit: Option<Culprit>,
}

/// What is known of the rank whose crash, error or silence ended the job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Culprit {
    pub(super) step: u64,
    /// Whether the rank was killed or froze, as it can through no fault of the job.
    pub(super) is_from_outside: bool,
}

#[derive(Default)]
struct Rank {
    state: State,
    status: Status,
    silent_secs: f64,
    /// Seconds since the rank's last progress: a call of `Collective::announce`, or a completed collective call.
    stuck_secs: f64,
    /// Seconds since the rank last made progress or used the CPU.
    idle_secs: f64,
    /// The rank's CPU time when `idle_secs` was last reset.
    idle_from_cpu_secs: f64,
    has_warned: bool,
    gpu: Option<Option<u128>>,
}

#[derive(Default)]
enum State {
    #[default]
    Working,
    Waiting(Call, Vec<u8>),
    Failed(Failure),
    /// Has passed the final barrier, but not yet exited.
    Finished,
    Exited,
}

impl Rank {
    fn mark_progress(&mut self) {
        (self.stuck_secs, self.has_warned) = (0.0, false);
        self.reset_idle();
    }

    fn reset_idle(&mut self) {
        (self.idle_secs, self.idle_from_cpu_secs) = (0.0, self.status.cpu_secs);
    }

    fn is_running(&self) -> bool {
        matches!(self.state, State::Working | State::Finished)
    }
}

impl Watch {
    pub(super) fn new(settings: &Settings, world_size: usize) -> Self {
        let ranks = (0..world_size).map(|_| Rank::default()).collect();
        let (settings, warnings) = (settings.clone(), HashSet::new());
        Self { settings, ranks, waiting: None, warnings, first_failure: None, culprit: None }
    }

    /// After a failure, `None` if the ranks were out of sync or all failed alike.
    pub(super) fn culprit(&self) -> Option<Culprit> {
        self.culprit.filter(|_| self.ranks.len() == 1 || !self.have_all_failed_alike())
    }

    /// What each rank has announced of its GPU, if anything.
    pub(super) fn gpus(&self) -> impl Iterator<Item = Option<Option<u128>>> {
        self.ranks.iter().map(|rank| rank.gpu)
    }

    pub(super) fn handle(&mut self, index: usize, report: Report, payload: Vec<u8>) -> Vec<Action> {
        let rank = &mut self.ranks[index];
        rank.silent_secs = 0.0;
        match report {
            Report::Heartbeat(status) => {
                let has_announced = status.announcements != rank.status.announcements;
                let used_secs = status.cpu_secs - rank.idle_from_cpu_secs;
                rank.status = status;
                if has_announced {
                    rank.mark_progress();
                } else if used_secs > BUSY_SHARE * rank.idle_secs.max(1.0) {
                    rank.reset_idle();
                }
                Vec::new()
            }
            Report::Warning(text) => {
                if self.warnings.len() >= REMEMBERED_WARNINGS {
                    self.warnings.clear();
                }
                let is_new = self.warnings.insert(text.clone());
                Vec::from_iter(is_new.then(|| Action::Warn(format!("rank {index}: {text}"))))
            }
            Report::Call(call) => {
                rank.state = State::Waiting(call, payload);
                Vec::from_iter(self.resolve_failure().or_else(|| self.resolve_call(index)))
            }
            Report::Mail(to) => vec![Action::Forward { from: index, to, payload }],
            Report::Gpu(id) => {
                rank.gpu = Some(id);
                Vec::new()
            }
            Report::Failed(failure) => self.fail(index, failure, false),
        }
    }

    /// Handles a rank whose link has closed. `cause` describes how its process exited.
    pub(super) fn on_close(&mut self, index: usize, cause: &str) -> Vec<Action> {
        match self.ranks[index].state {
            State::Failed(_) => Vec::new(),
            State::Finished | State::Exited => {
                self.ranks[index].state = State::Exited;
                let is_over = self.ranks.iter().all(|rank| matches!(rank.state, State::Exited));
                Vec::from_iter(is_over.then_some(Action::Finish))
            }
            _ => {
                let Status { step, activity, .. } = &self.ranks[index].status;
                let is_killed = cause.contains("SIGKILL");
                let hint = if is_killed { "; was the host out of memory?" } else { "" };
                let message = format!("died ({cause}) while {activity} at step {step}{hint}");
                self.fail(index, Failure::new(message), is_killed)
            }
        }
    }

    pub(super) fn tick(&mut self, secs: f64) -> Vec<Action> {
        if let Some((_, since)) = &mut self.first_failure {
            *since += secs;
            return Vec::from_iter(self.resolve_failure());
        }
        for rank in self.ranks.iter_mut().filter(|rank| !matches!(rank.state, State::Exited)) {
            rank.silent_secs += secs;
            if rank.is_running() {
                (rank.stuck_secs, rank.idle_secs) = (rank.stuck_secs + secs, rank.idle_secs + secs);
            }
        }

        let Settings { timeout, stall_warning, stall_timeout, .. } = self.settings;
        let fail = |message: String| vec![Action::Fail(Failure::new(message))];
        if let Some(index) = self.ranks.iter().position(|rank| rank.silent_secs > timeout) {
            self.blame(index, true);
            let states = self.activities();
            return fail(format!(
                "rank {index} is frozen or cut off: silent for {timeout} s (dist.timeout){states}"
            ));
        }
        // Skip the stall checks while a rank is silent: it may be frozen, which `dist.timeout` covers.
        if self.ranks.iter().any(|rank| rank.silent_secs > 1.0) {
            return Vec::new();
        }
        if let Some(index) = self.ranks.iter().position(|rank| rank.idle_secs > stall_timeout) {
            self.blame(index, true);
            let (limit, states) =
                (format!("{stall_timeout} s (dist.stall_timeout)"), self.activities());
            return fail(format!("rank {index} made no progress for {limit}{states}"));
        }
        // A rank that keeps using the CPU may be healthy, so it gets a warning but never fails the job.
        let is_stalled =
            |rank: &Rank| rank.idle_secs > stall_warning || rank.stuck_secs > stall_timeout;
        let Some(index) = self.ranks.iter().position(|rank| is_stalled(rank) && !rank.has_warned)
        else {
            return Vec::new();
        };
        self.ranks.iter_mut().for_each(|rank| rank.has_warned |= is_stalled(rank));
        let (secs, states) = (self.ranks[index].stuck_secs, self.activities());
        vec![Action::Warn(format!("rank {index} has made no progress for {secs:.0} s{states}"))]
    }

    fn blame(&mut self, index: usize, is_from_outside: bool) {
        self.culprit
            .get_or_insert(Culprit { step: self.ranks[index].status.step, is_from_outside });
    }

    fn fail(&mut self, index: usize, failure: Failure, is_from_outside: bool) -> Vec<Action> {
        self.blame(index, is_from_outside);
        self.ranks[index].state = State::Failed(failure);
        self.first_failure.get_or_insert((index, 0.0));
        Vec::from_iter(self.resolve_failure())
    }

    fn resolve_failure(&self) -> Option<Action> {
        let (index, since) = self.first_failure?;
        let State::Failed(failure) = &self.ranks[index].state else { return None };
        if since < GRACE_SECS && self.ranks.iter().any(Rank::is_running) {
            return None;
        }
        let mut failure = failure.clone();
        if !self.have_all_failed_alike() {
            failure.message = format!("rank {index}: {}", failure.message);
        }
        Some(Action::Fail(failure))
    }

    fn have_all_failed_alike(&self) -> bool {
        let State::Failed(first) = &self.ranks[0].state else { return false };
        self.ranks.iter().all(|rank| matches!(&rank.state, State::Failed(other) if other == first))
    }

    /// Counts rank `index` into the current call, in constant time unless it is the last rank.
    fn resolve_call(&mut self, index: usize) -> Option<Action> {
        let (first, count) = self.waiting.get_or_insert((index, 0));
        let pair = [index.min(*first), index.max(*first)];
        let [State::Waiting(call, _), State::Waiting(other, _)] =
            pair.map(|index| &self.ranks[index].state)
        else {
            return None;
        };
        if call != other {
            let sides =
                format!("rank {} is in {call}, but rank {} is in {other}", pair[0], pair[1]);
            return Some(Action::Fail(Failure::new(format!("the ranks are out of sync: {sides}"))));
        }
        *count += 1;
        if *count < self.ranks.len() || self.first_failure.is_some() {
            return None;
        }
        let Call { step, operation } = call.clone();
        let mut payloads = self.ranks.iter().filter_map(|rank| match &rank.state {
            State::Waiting(_, payload) => Some(payload.as_slice()),
            _ => None,
        });
        let reply = match operation {
            Operation::AllGather | Operation::Combine => frames(payloads),
            Operation::Broadcast { root } => frames(payloads.nth(root)),
            _ => Vec::new(),
        };
        for (index, rank) in self.ranks.iter_mut().enumerate() {
            rank.mark_progress();
            rank.state = match operation {
                Operation::Finish => State::Finished,
                Operation::Combine if index > 0 => State::Waiting(
                    Call { step, operation: Operation::Broadcast { root: 0 } },
                    Vec::new(),
                ),
                _ => State::Working,
            };
        }
        let is_combining = operation == Operation::Combine;
        self.waiting = (is_combining && self.ranks.len() > 1).then_some((1, self.ranks.len() - 1));
        Some(if is_combining { Action::ReplyToRank0(reply) } else { Action::Reply(reply) })
    }

    /// What the ranks are doing, for timeout and stall messages. Consecutive ranks that do the same share a line.
    fn activities(&self) -> String {
        let describe = |rank: &Rank| match &rank.state {
            State::Waiting(call, _) => format!("waiting in {call}"),
            State::Finished | State::Exited => "finished the job".to_owned(),
            _ => {
                let Status { step, activity, background, .. } = &rank.status;
                let separator = if background.is_empty() { "" } else { ", " };
                format!("{activity} at step {step}{separator}{background}")
            }
        };
        let activities = Vec::from_iter(self.ranks.iter().map(describe).enumerate());
        let line = |alike: &[(usize, String)]| match alike {
            [(first, activity), .., (last, _)] => {
                format!("\n  ranks {first} to {last}: {activity}")
            }
            _ => format!("\n  rank {}: {}", alike[0].0, alike[0].1),
        };
        activities.chunk_by(|a, b| a.1 == b.1).map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The warnings and failures in two simulated hours, while rank 0 waits and rank 1 reports `status(second)`.
    fn two_hours(status: impl Fn(u64) -> Status) -> Vec<(u64, String)> {
        let mut watch = Watch::new(&Settings::default(), 2);
        watch.handle(0, Report::Call(Call { step: 7, operation: Operation::Barrier }), Vec::new());
        let mut events = Vec::new();
        for second in 1..7200 {
            watch.handle(0, Report::Heartbeat(Status::default()), Vec::new());
            let status = Status { step: 7, activity: "saving".into(), ..status(second) };
            watch.handle(1, Report::Heartbeat(status), Vec::new());
            match watch.tick(1.0).pop() {
                Some(Action::Warn(text)) => events.push((second, text)),
                Some(Action::Fail(failure)) => {
                    return [events, vec![(second, failure.message)]].concat();
                }
                other => assert_eq!(other, None),
            }
        }
        events
    }

    #[test]
    fn an_idle_rank_causes_one_warning_and_then_a_failure() {
        let states = "\n  rank 0: waiting in a barrier at step 7\n  rank 1: saving at step 7";
        let expected = [
            (61, format!("rank 1 has made no progress for 61 s{states}")),
            (1801, format!("rank 1 made no progress for 1800 s (dist.stall_timeout){states}")),
        ];
        assert_eq!(two_hours(|_| Status::default()), expected);
        let writing_reports =
            |second| Status { cpu_secs: (second / 30) as f64 * 0.2, ..Status::default() };
        assert_eq!(two_hours(writing_reports), expected);
    }

    #[test]
    fn a_slow_but_healthy_rank_trips_nothing() {
        let working = |second| Status {
            announcements: second / 1000,
            cpu_secs: second as f64,
            ..Status::default()
        };
        assert_eq!(two_hours(working), []);
        assert_eq!(
            two_hours(|second| Status { announcements: second / 50, ..Status::default() }),
            []
        );
    }

    #[test]
    fn a_busy_rank_without_progress_causes_only_a_warning() {
        let events = two_hours(|second| Status { cpu_secs: second as f64, ..Status::default() });
        assert_eq!(Vec::from_iter(events.iter().map(|event| event.0)), [1801]);
    }
}
