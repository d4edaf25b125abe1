//! The one parallel loop of the CPU kernels. While a profiler runs, it times each task.

use std::{
    cell::Cell,
    sync::{Mutex, PoisonError},
};

use rayon::prelude::*;

use crate::{CoreTimes, Kernels, Precision, core_times, packed, scoped};

thread_local! {
    static CORES: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs `work` with kernels that split their work as they would on `cores` threads. No result changes.
///
/// A [`Profiler`](crate::Profiler) then sees the tasks that a larger machine would run.
pub fn split_for<T>(cores: usize, work: impl FnOnce() -> T) -> T {
    scoped::with(&CORES, Some(cores.max(1)), work)
}

/// The number of threads that kernels split their work for: rayon's, unless [`split_for`] says otherwise.
pub fn split_cores() -> usize {
    CORES.get().unwrap_or_else(rayon::current_num_threads)
}

/// Runs `work` on all `items` at once, with this thread's kernels, precision and packed weights.
///
/// The items share the threads, so one item's serial parts overlap the kernels of the others.
pub fn side_by_side<I: Send, T: Send>(items: Vec<I>, work: impl Fn(I) -> T + Sync) -> Vec<T> {
    let (kernels, precision, weights) =
        (Kernels::current(), Precision::current(), packed::current());
    let cores = split_cores().div_ceil(items.len().max(1));
    map(items, |item| {
        let work = || precision.scope(|| split_for(cores, || work(item)));
        kernels.known_scope(|| packed::scope(weights.clone(), work))
    })
}

/// Runs `task` on each index below `count`, in parallel.
pub(crate) fn run(count: usize, task: &(dyn Fn(usize) + Sync)) {
    // One rayon job per task, so that no thread is left with a long queue of them at the end.
    let indices = (0..count).into_par_iter().with_max_len(1);
    match count {
        1 => task(0),
        _ if core_times::is_timed() => {
            core_times::time_loop(|| indices.map(|index| CoreTimes::of(|| task(index)).1).collect())
        }
        _ => indices.for_each(task),
    }
}

/// Runs `task` on each item in parallel, and returns the results in order.
pub(crate) fn map<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    task: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    let slots = Vec::from_iter(items.into_iter().map(|item| Mutex::new((Some(item), None))));
    run(slots.len(), &|index| {
        let mut slot = slots[index].lock().unwrap_or_else(PoisonError::into_inner);
        slot.1 = slot.0.take().map(&task);
    });
    slots.into_iter().filter_map(|slot| slot.into_inner().ok()?.1).collect()
}

/// Like [`map`] over `0..count`, for calls so short that each task makes `per_task` of them.
pub(crate) fn map_indices<T: Send>(
    count: usize,
    per_task: usize,
    call: impl Fn(usize) -> T + Sync,
) -> Vec<T> {
    let task = |start: usize| Vec::from_iter((start..count.min(start + per_task)).map(&call));
    map((0..count).step_by(per_task), task).into_iter().flatten().collect()
}
