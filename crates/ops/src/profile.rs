//! Timing of ops, forward and backward.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use crate::{CoreTimes, core_times, cpu, gpu, kernels::fast_path};

/// The timing of one call of an op.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpTime {
    /// The op's name, such as `linear`.
    pub name: &'static str,
    /// The shape of the op's first input; for a linear layer, `[rows, input features, output features]`.
    pub dims: Vec<usize>,
    /// Whether this was the op's backward pass.
    pub is_backward: bool,
    /// When the call began.
    pub start: Instant,
    /// The call's total time.
    pub duration: Duration,
    /// The call's time excluding nested ops.
    pub own_duration: Duration,
    /// The call's predicted time on other numbers of cores, excluding nested ops.
    pub own_times: CoreTimes,
    /// The nominal FLOPs of the op's matrix products, or 0. A backward pass counts as twice its forward pass.
    pub flops: f64,
}

/// Times the ops that this thread calls. Until the profiler is dropped, every op synchronises with the GPU.
#[derive(Debug)]
pub struct Profiler(std::marker::PhantomData<*const ()>);

#[derive(Default)]
struct Recorder {
    /// The ops in progress, innermost last, with their starts. Until an op ends, its `duration` and `own_times`
    /// accumulate the time of its nested ops.
    running: Vec<(OpTime, CoreTimes)>,
    finished: Vec<OpTime>,
}

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

impl Profiler {
    /// Starts profiling, and replaces any other profiler on this thread.
    pub fn start() -> Self {
        RECORDER.set(Some(Recorder::default()));
        core_times::set_timed(true);
        Self(std::marker::PhantomData)
    }

    /// Removes and returns the timings of the ops that have ended so far.
    pub fn take(&mut self) -> Vec<OpTime> {
        let take = |recorder: &mut Recorder| std::mem::take(&mut recorder.finished);
        RECORDER.with_borrow_mut(|recorder| recorder.as_mut().map(take).unwrap_or_default())
    }

    /// Measures the CPU kernels' peak FLOP/s on all threads, with data in cache. `None` under `Kernels::Plain`.
    pub fn peak_flops() -> Option<f64> {
        fast_path(&[]).map(cpu::peak_flops)
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        RECORDER.set(None);
        core_times::set_timed(false);
    }
}

/// The name and size of a running op, saved to label its backward pass.
pub(crate) struct Label(OpTime);

impl Label {
    pub(crate) fn current() -> Option<Self> {
        RECORDER.with_borrow(|recorder| Some(Self(recorder.as_ref()?.running.last()?.0.clone())))
    }

    pub(crate) fn time_backward(&self) -> Timer {
        Timer::start(self.0.name, &self.0.dims, 2.0 * self.0.flops, true)
    }
}

/// Times an op until it is dropped.
#[must_use]
pub(crate) struct Timer(());

pub(crate) fn time(name: &'static str, dims: &[usize]) -> Timer {
    time_products(name, dims, 0)
}

pub(crate) fn time_products(name: &'static str, dims: &[usize], multiply_adds: usize) -> Timer {
    Timer::start(name, dims, 2.0 * multiply_adds as f64, false)
}

impl Timer {
    fn start(name: &'static str, dims: &[usize], flops: f64, is_backward: bool) -> Self {
        RECORDER.with_borrow_mut(|recorder| {
            let Some(recorder) = recorder else { return };
            gpu::wait_for_gpus();
            let (dims, start, duration) = (dims.to_vec(), Instant::now(), Duration::ZERO);
            let (own_duration, own_times) = (duration, CoreTimes::default());
            let op =
                OpTime { name, dims, is_backward, start, duration, own_duration, own_times, flops };
            recorder.running.push((op, CoreTimes::now()));
        });
        Self(())
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        RECORDER.with_borrow_mut(|recorder| {
            let Some(Recorder { running, finished }) = recorder else { return };
            let Some((op, start)) = running.pop() else { return };
            gpu::wait_for_gpus();
            let (duration, times) = (op.start.elapsed(), CoreTimes::now() - start);
            if let Some((outer, _)) = running.last_mut() {
                (outer.duration, outer.own_times) =
                    (outer.duration + duration, outer.own_times + times);
            }
            let own_duration = duration.saturating_sub(op.duration);
            finished.push(OpTime { duration, own_duration, own_times: times - op.own_times, ..op });
        });
    }
}
