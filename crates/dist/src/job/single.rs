//! Runs a job as a single rank in this process, with a thread that detects stalls.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError, channel},
    thread,
};

use candle_core::{Device, Tensor};

use super::{
    activity::Activity,
    end_process,
    watch::{Action, Watch},
    wire::{Report, TICK},
};
use crate::{
    Background, Bucket, Collective, Error, Failure, Owned, Result, Settings, Solo, StopSignals,
    SumOrder,
};

#[derive(Default)]
struct SingleRank(Activity);

pub(super) fn run(
    settings: &Settings,
    job: impl FnOnce(&dyn Collective) -> Result<(), Failure>,
) -> Result<()> {
    let rank = &SingleRank::default();
    thread::scope(|scope| {
        let (_is_running, running) = channel();
        let watcher = thread::Builder::new().name("watch".into());
        watcher
            .spawn_scoped(scope, move || rank.watch(settings, &running))
            .map_err(Error::Launch)?;
        job(rank).map_err(Error::Job)
    })
}

impl SingleRank {
    fn watch(&self, settings: &Settings, running: &Receiver<()>) {
        let mut watch = Watch::new(settings, 1);
        while running.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            StopSignals::acknowledge();
            watch.handle(0, Report::Heartbeat(self.0.status()), Vec::new());
            match watch.tick(TICK.as_secs_f64()).pop() {
                Some(Action::Warn(text)) => tracing::warn!("{text}"),
                Some(Action::Fail(failure)) => end_process(&failure, true),
                _ => {}
            }
        }
    }
}

impl Collective for SingleRank {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn reduce_scatter(
        &self,
        order: &SumOrder,
        device: &Device,
        buckets: &mut dyn Iterator<Item = Bucket>,
    ) -> Result<Vec<Option<Tensor>>> {
        Solo.reduce_scatter(order, device, buckets)
    }

    fn gather_owned(&self, device: &Device, tensors: Vec<Owned>) -> Result<Vec<Tensor>> {
        Solo.gather_owned(device, tensors)
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        Solo.all_gather(bytes)
    }

    fn announce(&self, step: u64, activity: &str) {
        self.0.announce(step, activity);
    }

    fn announce_background(&self, background: Background) {
        self.0.set_background(background);
    }
}
