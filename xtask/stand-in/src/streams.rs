//! Simulated CUDA streams, whose work stays queued until something waits for it.
//!
//! This exposes missing synchronisation: work that reads another stream's result without an event finds it unwritten.

use std::{cell::RefCell, collections::VecDeque, task::Poll, thread, time::Duration};

use crate::{
    Handle,
    counts::trace,
    error::{Result, fail},
    machine::Machine,
    memory::Memory,
};

/// `CU_STREAM_PER_THREAD`. The handles below it mean a context's legacy stream.
const PER_THREAD: Handle = 2;

pub(crate) struct Stream {
    pub(crate) gpu: usize,
    /// A destroyed stream still finishes its work.
    pub(crate) is_destroyed: bool,
    queue: VecDeque<Entry>,
    done: u64,
}

/// Queued work, called with the memory and the GPU's index. Only NCCL returns `Pending`, until the peers join.
type Work = Box<dyn FnMut(&mut Memory, usize) -> Result<Poll<()>> + Send>;

enum Entry {
    Wait(Mark),
    Work(&'static str, Work),
}

/// A position in a stream's queue, as an event records it.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    stream: Handle,
    entries: u64,
}

impl Machine {
    pub(crate) fn new_stream(&mut self, gpu: usize) -> Handle {
        let handle = self.new_handle();
        let stream = Stream { gpu, is_destroyed: false, queue: VecDeque::new(), done: 0 };
        self.streams.insert(handle, stream);
        handle
    }

    /// The stream that a handle means on this thread, and its GPU, which must be usable.
    pub(crate) fn stream(&mut self, handle: Handle) -> Result<(Handle, usize)> {
        thread_local!(static THREAD_STREAMS: RefCell<Vec<(usize, Handle)>> = RefCell::default());
        if handle > PER_THREAD {
            let Some(stream) = self.streams.get(&handle).filter(|it| !it.is_destroyed) else {
                fail!(InvalidHandle, "{handle:#x} is not a live stream")
            };
            return self.require_usable(stream.gpu).map(|()| (handle, stream.gpu));
        }
        let gpu = self.current()?;
        if handle < PER_THREAD {
            return Ok((self.contexts[gpu].legacy_stream, gpu));
        }
        let entry = THREAD_STREAMS.with_borrow_mut(|streams| {
            streams.iter().find(|it| it.0 == gpu).copied().unwrap_or_else(|| {
                streams.push((gpu, self.new_stream(gpu)));
                streams[streams.len() - 1]
            })
        });
        Ok((entry.1, gpu))
    }

    /// Resolves a stream handle that must belong to `gpu`, whose context must be current.
    pub(crate) fn stream_on(&mut self, gpu: usize, handle: Handle) -> Result<Handle> {
        self.require_current(gpu)?;
        match self.stream(handle)? {
            (stream, owner) if owner == gpu => Ok(stream),
            (_, owner) => {
                fail!(InvalidHandle, "work of GPU {gpu} is given a stream of GPU {owner}")
            }
        }
    }

    fn push(&mut self, stream: Handle, entry: Entry) {
        self.streams.get_mut(&stream).expect("streams are kept").queue.push_back(entry);
    }

    /// Queues work that does not count as a launch, such as an allocation or a copy to or from the host.
    pub(crate) fn queue(
        &mut self,
        stream: Handle,
        name: &'static str,
        mut work: impl FnMut(&mut Memory, usize) -> Result + Send + 'static,
    ) {
        trace(name);
        let work = move |memory: &mut Memory, gpu| work(memory, gpu).map(Poll::Ready);
        self.push(stream, Entry::Work(name, Box::new(work)));
    }

    pub(crate) fn launch(
        &mut self,
        stream: Handle,
        name: &'static str,
        work: impl FnMut(&mut Memory, usize) -> Result + Send + 'static,
    ) {
        self.memory.counts.launches += 1;
        self.queue(stream, name, work);
    }

    pub(crate) fn launch_collective(&mut self, stream: Handle, name: &'static str, work: Work) {
        self.memory.counts.launches += 1;
        self.push(stream, Entry::Work(name, work));
    }

    pub(crate) fn queue_wait(&mut self, stream: Handle, mark: Mark) {
        self.push(stream, Entry::Wait(mark));
    }

    /// The position after all work that has been queued on a stream so far.
    pub(crate) fn end_of(&self, stream: Handle) -> Mark {
        let Stream { done, queue, .. } = &self.streams[&stream];
        Mark { stream, entries: done + queue.len() as u64 }
    }

    pub(crate) fn has_reached(&self, mark: Mark) -> bool {
        self.streams[&mark.stream].done >= mark.entries
    }

    /// Runs a stream up to the mark. Other streams run only as far as this stream waits for them.
    pub(crate) fn advance(&mut self, mark: Mark) -> Result<Poll<()>> {
        loop {
            let stream = self.streams.get_mut(&mark.stream).expect("streams are kept");
            let gpu = stream.gpu;
            if let Some(code) = self.contexts[gpu].sticky {
                return Err(code.into());
            }
            let Some(entry) = stream.queue.front_mut().filter(|_| stream.done < mark.entries)
            else {
                return Ok(Poll::Ready(()));
            };
            let progress = match entry {
                &mut Entry::Wait(other) => self.advance(other)?,
                Entry::Work(name, work) => match (*name, work(&mut self.memory, gpu)) {
                    (_, Ok(progress)) => progress,
                    (name, Err(error)) => {
                        self.report(name, &error);
                        self.contexts[gpu].sticky = Some(error.code);
                        continue;
                    }
                },
            };
            if progress.is_pending() {
                return Ok(progress);
            }
            let stream = self.streams.get_mut(&mark.stream).expect("streams are kept");
            stream.queue.pop_front();
            stream.done += 1;
        }
    }

    pub(crate) fn ends_on(&self, gpu: usize) -> Vec<Mark> {
        let on_gpu = self.streams.iter().filter(|(_, stream)| stream.gpu == gpu);
        let mut ends = Vec::from_iter(on_gpu.map(|(&handle, _)| self.end_of(handle)));
        // Sort the newest stream first, so that the order is the same in every run.
        ends.sort_by_key(|mark| std::cmp::Reverse(mark.stream));
        ends
    }
}

/// Blocks the host until the marks that `begin` returns are reached.
pub(crate) fn wait(begin: impl FnOnce(&mut Machine) -> Result<Vec<Mark>>) -> Result {
    let mut marks = begin(&mut Machine::lock())?;
    loop {
        let (mut machine, mut pending) = (Machine::lock(), Vec::new());
        for mark in marks {
            if machine.advance(mark)?.is_pending() {
                pending.push(mark);
            } else {
                // At every wait, a pool releases the memory above its threshold.
                let gpu = machine.streams[&mark.stream].gpu;
                let usage = &mut machine.memory.usage[gpu];
                usage.trim(usage.release_threshold);
            }
        }
        if pending.is_empty() {
            return Ok(());
        }
        drop(machine);
        marks = pending;
        thread::sleep(Duration::from_millis(1));
    }
}
