//! The loader's order, bounds, errors and shutdown.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Barrier, mpsc};

use consort_data::{Dataset, Key, Loader, LoaderOptions, RandomSampler, Result, Sampler};

use crate::assert_refused;

struct FromFn<F>(F);

impl<F: Fn(Key) -> Result<Key, usize> + Send + Sync> Dataset for FromFn<F> {
    type Example = Key;
    type Error = usize;

    fn example(&self, key: Key) -> Result<Key, usize> {
        self.0(key)
    }
}

fn sampler() -> Arc<RandomSampler> {
    Arc::new(RandomSampler::new(9, 5, 2).unwrap())
}

fn start<F: Fn(Key) -> Result<Key, usize> + Send + Sync + 'static>(
    example: F,
    steps: RangeInclusive<u64>,
    configure: impl FnOnce(&mut LoaderOptions),
) -> Result<Loader<FromFn<F>>> {
    let mut options = LoaderOptions::default();
    configure(&mut options);
    Loader::start(Arc::new(FromFn(example)), sampler(), steps, options)
}

#[test]
fn steps_follow_the_plan_for_any_workers_prefetch_and_rank() {
    for (workers, prefetch_steps, rank, world_size) in
        [(1, 0, 0, 1), (4, 2, 0, 1), (3, 50, 1, 2), (2, 1, 3, 4)]
    {
        let loader = start(Ok, 4..=20, |options| {
            (options.workers, options.prefetch_steps) = (workers, prefetch_steps);
            (options.rank, options.world_size) = (rank, world_size);
        });
        let loader = loader.unwrap();
        let loaded = std::thread::spawn(|| loader.collect::<Result<Vec<_>, _>>().unwrap());
        let loaded = loaded.join().unwrap();
        assert!(loaded.iter().map(|loaded| loaded.step).eq(4..=20));
        for loaded in loaded {
            let plan = sampler().plan(loaded.step);
            assert_eq!(loaded.fingerprint, plan.fingerprint());
            assert_eq!(loaded.micro_batches, plan.share(rank, world_size));
        }
    }
}

#[test]
fn order_holds_when_the_first_example_finishes_late() {
    let barrier = Barrier::new(2);
    let example = move |key: Key| {
        if key.slot() == 0 || key.slot() == 4 {
            barrier.wait();
        }
        Ok(key)
    };
    let mut loader = start(example, 1..=1, |options| options.workers = 2).unwrap();
    assert_eq!(loader.next().unwrap().unwrap().micro_batches, sampler().plan(1).share(0, 1));
}

#[test]
fn prefetch_runs_ahead_by_its_bound_and_drop_ends_the_threads() {
    let taken = Arc::new(AtomicU64::new(0));
    let (sender, made) = mpsc::channel();
    let seen_taken = Arc::clone(&taken);
    let example = move |key: Key| {
        sender.send(key.step() - seen_taken.load(Ordering::SeqCst)).unwrap();
        Ok(key)
    };
    let mut loader = start(example, 1..=u64::MAX, |options| options.prefetch_steps = 3).unwrap();
    assert_eq!(made.iter().take(15).max(), Some(3));
    for step in 1..10 {
        taken.store(step, Ordering::SeqCst);
        assert_eq!(loader.next().unwrap().unwrap().step, step);
        assert_eq!(made.iter().take(5).collect::<Vec<_>>(), [3; 5]);
    }
    drop(loader);
    assert_eq!(made.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn a_failed_step_gives_its_first_error() {
    let example =
        |key: Key| if key.step() == 2 && key.slot() > 1 { Err(key.slot()) } else { Ok(key) };
    let loader = start(example, 1..=3, |options| options.workers = 3).unwrap();
    let steps: Vec<_> = loader.map(|loaded| loaded.map(|loaded| loaded.step)).collect();
    assert_eq!(steps, [Ok(1), Err(2), Ok(3)]);
}

#[test]
#[should_panic(expected = "the dataset broke")]
fn a_panic_in_a_worker_reaches_the_consumer() {
    start(|_| panic!("the dataset broke"), 1..=9, |_| ()).unwrap().next();
}

#[test]
fn bad_options_are_refused() {
    assert_refused(start(Ok, 1..=1, |options| options.workers = 0).map(drop), &["workers is 0"]);
    assert_refused(start(Ok, 1..=1, |options| options.rank = 1).map(drop), &["rank is 1"]);
}
