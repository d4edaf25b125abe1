//! Decides whether the supervisor restarts a job that has failed, and on which devices.

use serde::{Deserialize, Serialize};

use super::watch::Culprit;
use crate::{Failure, Settings};

/// A rank's device, which it keeps across restarts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Seat {
    pub(super) local_rank: usize,
    /// The GPU's ID. Its index would not do, since the driver renumbers the GPUs when one is gone.
    pub(super) gpu: Option<u128>,
}

pub(super) struct Restarts {
    pub(super) seats: Vec<Seat>,
    allowed: usize,
    made: usize,
    /// The step of the last failure, and the number of failures in a row at that step.
    streak: (u64, usize),
}

impl Restarts {
    pub(super) fn new(settings: &Settings) -> Self {
        let seats =
            (0..settings.devices).map(|local_rank| Seat { local_rank, gpu: None }).collect();
        Self { seats, allowed: settings.restarts, made: 0, streak: (0, 0) }
    }

    /// Returns the warning to show before the restart, or else the failure that ends the job. `gpus` is what each rank
    /// has announced.
    pub(super) fn after(
        &mut self,
        failure: Failure,
        culprit: Option<Culprit>,
        mut gpus: impl Iterator<Item = Option<Option<u128>>>,
    ) -> Result<String, Failure> {
        let (before, message) = (self.seats.len(), &failure.message);
        self.seats.retain_mut(|seat| match gpus.next().flatten() {
            Some(announced) => {
                seat.gpu = announced;
                announced.is_some()
            }
            None => true,
        });
        let end = |reason: String| {
            Err(Failure {
                message: format!("{message}\nnot restarted: {reason}"),
                ..failure.clone()
            })
        };
        // Dropping a GPU completes the restart that found it gone, and is not another one.
        match self.seats.len() {
            0 => return end("no GPU is left".into()),
            left if left < before => {
                return Ok(format!("{message}\ngoing on with {left} of {before} GPUs"));
            }
            _ => {}
        }
        let is_final = self.allowed == 0 || failure.is_bad_input || failure.signal.is_some();
        let Some(Culprit { step, is_from_outside }) = culprit.filter(|_| !is_final) else {
            return Err(failure);
        };
        let count = if self.streak.0 == step { self.streak.1 + 1 } else { 1 };
        (self.streak, self.made) = ((step, count), self.made + 1);
        // Kills and freezes can hit one step twice by chance, so they get one more try.
        if count >= 2 + usize::from(is_from_outside) {
            end(format!("the job has failed {count} times in a row at step {step}"))
        } else if self.made > self.allowed {
            end(format!("all restarts are used up (dist.restarts = {})", self.allowed))
        } else {
            Ok(format!(
                "{message}\nrestarting the job ({} of {} restarts)",
                self.made, self.allowed
            ))
        }
    }
}
