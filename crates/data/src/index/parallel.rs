//! Doing one thing to many items on several threads, with progress.
//!
//! These are threads of its own and not a pool's. They mostly wait for the disk, and their caller
//! may hold a file lock that another task of a pool would wait for.

use std::sync::{Mutex, mpsc};
use std::thread;

use super::{Index, IndexPhase};
use crate::error::Faults;
use crate::{Result, lock};

impl Index {
    /// The result of `work` for each item, or `None` with its fault noted. Both keep their order.
    pub(crate) fn try_map<I: Sync, T: Send>(
        &self,
        phase: IndexPhase,
        items: &[I],
        faults: &mut Faults,
        work: impl Fn(&I) -> Result<T> + Sync,
    ) -> Vec<Option<T>> {
        let threads = self.threads.clamp(1, 256).min(items.len());
        let lot = (items.len() / (100 * threads.max(1))).clamp(1, 256);
        let mut results: Vec<_> = items.iter().map(|_| None).collect();
        let lots = Mutex::new(items.chunks(lot).zip(results.chunks_mut(lot)).enumerate());
        let failures = Mutex::new(Vec::new());
        let take_lots = |report: &mut dyn FnMut(usize)| {
            while let Some((number, (items, results))) = { lock(&lots).next() } {
                for (item, result) in items.iter().zip(results) {
                    *result = work(item).map_err(|it| lock(&failures).push((number, it))).ok();
                }
                report(items.len());
            }
        };
        let mut done = 0;
        let mut advance = |count| {
            done += count;
            self.report(phase, done, items.len());
        };
        thread::scope(|scope| {
            let (sender, counts) = mpsc::channel();
            for sender in std::iter::repeat_n(sender, threads) {
                let worker = move || take_lots(&mut |count| sender.send(count).unwrap_or(()));
                // If the system refuses threads, what they leave is done below.
                let _ = thread::Builder::new().name("index".into()).spawn_scoped(scope, worker);
            }
            if threads > 0 {
                advance(0);
            }
            counts.into_iter().for_each(&mut advance);
        });
        take_lots(&mut advance);
        let mut failures = std::mem::take(&mut *lock(&failures));
        failures.sort_by_key(|&(number, _)| number);
        failures.into_iter().for_each(|(_, fault)| faults.push(fault));
        results
    }
}
