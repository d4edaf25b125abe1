//! What a loader's threads are doing, and where their time has gone.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::{Key, lock};

/// A view of a [`Loader`](crate::Loader)'s threads from any other thread. Clones share it.
///
/// It sees reads through [`IndexedFile`](crate::IndexedFile), [`AudioCache`](crate::AudioCache) and
/// [`TrainingSongs`](crate::TrainingSongs), and any other work in a [`Monitor::stage`]. Asking never waits for a read, even a stuck one.
#[derive(Debug, Clone, Default)]
pub struct Monitor(Arc<Mutex<Vec<Arc<Mutex<Worker>>>>>);

/// What one thread is busy with. It displays as a phrase for a report.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Activity {
    /// The example that it is making.
    pub key: Key,
    /// The file that it is reading, if any.
    pub file: Option<Arc<Path>>,
    /// How long it has been at that read, or else at that example.
    pub elapsed: Duration,
}

/// The work of all threads together, over the examples that they have finished.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadingTotals {
    /// The examples made.
    pub examples: u64,
    /// The reads that they took, with those of chunks that were then rejected.
    pub reads: u64,
    /// The time of the examples, reading included.
    pub making: TimeSpent,
    /// The time of reading, decoding and resampling.
    pub reading: TimeSpent,
}

/// Time by two clocks. Their difference was spent waiting, for a disk or for a core.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TimeSpent {
    /// Time that passed.
    pub wall: Duration,
    /// Time that the thread ran. Outside Unix this is the wall time.
    pub cpu: Duration,
}

#[derive(Debug, Default)]
struct Worker {
    example: Option<(Key, Instant)>,
    read: Option<(Arc<Path>, Instant)>,
    finished: LoadingTotals,
    stages: BTreeMap<&'static str, Duration>,
    /// Of the example in hand.
    unfinished: LoadingTotals,
}

thread_local! {
    static WORKER: RefCell<Option<Arc<Mutex<Worker>>>> = const { RefCell::new(None) };
}

impl Monitor {
    /// A monitor to put in [`LoaderOptions`](crate::LoaderOptions).
    pub fn new() -> Self {
        Self::default()
    }

    /// What each busy thread is doing. It is empty while the loader is ahead.
    pub fn activities(&self) -> Vec<Activity> {
        let activity = |worker: &Arc<Mutex<Worker>>| {
            let worker = lock(worker);
            let (key, started) = worker.example?;
            let (file, read_started) = worker.read.clone().unzip();
            Some(Activity { key, file, elapsed: read_started.unwrap_or(started).elapsed() })
        };
        lock(&self.0).iter().filter_map(activity).collect()
    }

    /// The work so far of every loader that was given this monitor.
    pub fn totals(&self) -> LoadingTotals {
        let mut totals = LoadingTotals::default();
        lock(&self.0).iter().for_each(|worker| totals.add(lock(worker).finished));
        totals
    }

    /// Does `work` as a named part of making an example, perhaps on a file. Stages do not nest.
    /// Outside a loader's threads it is simply done.
    pub fn stage<T>(name: &'static str, file: Option<&Path>, work: impl FnOnce() -> T) -> T {
        let Some(worker) = WORKER.with_borrow(Clone::clone) else { return work() };
        let start = Instant::now();
        lock(&worker).read = file.map(|file| (file.into(), start));
        let result = work();
        let mut worker = lock(&worker);
        *worker.stages.entry(name).or_default() += start.elapsed();
        worker.read = None;
        result
    }

    /// A phrase that names the files which the threads are reading, for the report of a stall.
    pub fn files_in_hand(&self) -> String {
        let files = self.activities().into_iter().filter_map(|activity| activity.file);
        Vec::from_iter(files.map(|file| format!("reading {}", file.display()))).join(", ")
    }

    /// A phrase that names the slowest stage, and the threads that so many examples a second take.
    pub fn bottleneck(&self, examples_per_sec: f64) -> Option<String> {
        let (totals, threads) = (self.totals(), lock(&self.0).clone());
        let mut stages = BTreeMap::from([("reading", totals.reading.wall)]);
        for (name, time) in threads.iter().flat_map(|it| lock(it).stages.clone()) {
            *stages.entry(name).or_default() += time;
        }
        let (all, named) = (totals.making.wall, stages.values().sum::<Duration>());
        stages.insert("other work", all.saturating_sub(named));
        let (name, time) =
            stages.into_iter().max_by_key(|it| it.1).filter(|_| totals.examples > 0)?;
        let (share, secs) = (
            100.0 * time.div_duration_f64(all.max(named)),
            all.as_secs_f64() / totals.examples as f64,
        );
        Some(format!(
            "{name} is {share:.0}% of loading; at {:.0} ms for an example, a device needs {:.1} loader threads, and has {}",
            1e3 * secs,
            examples_per_sec * secs,
            threads.len()
        ))
    }

    pub(crate) fn watch_this_thread(&self) -> Watch {
        let worker = Arc::<Mutex<Worker>>::default();
        lock(&self.0).push(Arc::clone(&worker));
        WORKER.set(Some(Arc::clone(&worker)));
        Watch(worker)
    }
}

/// A thread's own end of a [`Monitor`].
pub(crate) struct Watch(Arc<Mutex<Worker>>);

impl Watch {
    pub(crate) fn example<T>(&self, key: Key, make: impl FnOnce() -> T) -> T {
        lock(&self.0).example = Some((key, Instant::now()));
        let (example, making) = TimeSpent::on(make);
        let mut worker = lock(&self.0);
        let work = LoadingTotals { examples: 1, making, ..std::mem::take(&mut worker.unfinished) };
        worker.finished.add(work);
        (worker.example, worker.read) = (None, None);
        example
    }
}

/// Runs `read`, and tells this thread's monitor if it has one.
pub(crate) fn reading<T>(path: &Arc<Path>, read: impl FnOnce() -> T) -> T {
    let Some(worker) = WORKER.with_borrow(Clone::clone) else { return read() };
    lock(&worker).read = Some((Arc::clone(path), Instant::now()));
    let (audio, reading) = TimeSpent::on(read);
    let mut worker = lock(&worker);
    worker.unfinished.add(LoadingTotals { reads: 1, reading, ..LoadingTotals::default() });
    worker.read = None;
    audio
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (step, slot, secs) = (self.key.step(), self.key.slot(), self.elapsed.as_secs_f64());
        match &self.file {
            Some(file) => write!(f, "reading {} for {secs:.1} s", file.display()),
            None => write!(f, "computing for {secs:.1} s"),
        }?;
        write!(f, " (example {slot} of step {step})")
    }
}

impl LoadingTotals {
    fn add(&mut self, other: Self) {
        self.examples += other.examples;
        self.reads += other.reads;
        self.making += other.making;
        self.reading += other.reading;
    }
}

impl TimeSpent {
    fn on<T>(work: impl FnOnce() -> T) -> (T, Self) {
        let mut watch = Stopwatch::start();
        (work(), watch.lap())
    }
}

impl AddAssign for TimeSpent {
    fn add_assign(&mut self, other: Self) {
        self.wall += other.wall;
        self.cpu += other.cpu;
    }
}

/// Times the stages of one thread's work, such as those of making an example.
#[derive(Debug)]
pub struct Stopwatch {
    wall: Instant,
    cpu: Option<Duration>,
}

impl Stopwatch {
    /// Begins the first lap.
    pub fn start() -> Self {
        Self { wall: Instant::now(), cpu: thread_cpu_time() }
    }

    /// The time since the last lap, which must have been on this thread.
    pub fn lap(&mut self) -> TimeSpent {
        let before = std::mem::replace(self, Self::start());
        let wall = self.wall - before.wall;
        let cpu = self.cpu.zip(before.cpu).map(|(now, then)| now.saturating_sub(then));
        TimeSpent { wall, cpu: cpu.unwrap_or(wall) }
    }
}

#[cfg(unix)]
fn thread_cpu_time() -> Option<Duration> {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().ok()
}

#[cfg(not(unix))]
fn thread_cpu_time() -> Option<Duration> {
    None
}
