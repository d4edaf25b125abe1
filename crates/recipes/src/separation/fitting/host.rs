//! Fitting a run into the host's memory, where a trial that is too large would be killed.
//!
//! A pass's memory grows in proportion to its samples, so small trial passes bound a large one's.
//! They grow only while those bounds leave the answer open.

use consort_data::LoaderOptions;
use consort_train::{Footprint, Task, rehearse};

use super::{Judgement, USABLE, batch};
use crate::{
    Result,
    memory::{self, MIB},
    separation::{Config, task::Separation},
};

/// The first trial has this fraction of a chunk, and no fewer samples than the losses' frames need.
const FIRST_DIVISOR: usize = 8;
const MIN_SAMPLES: usize = 16_384;
const GROWTH: f64 = 4.0;
/// Once a pass is this many times all that the process holds beside it, larger ones tell no more.
const TELLING: f64 = 16.0;
const MIN_OTHER_MIB: f64 = 64.0;

/// One forward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Size {
    micro: usize,
    samples: usize,
}

impl Size {
    fn work(self) -> f64 {
        self.micro as f64 * self.samples as f64
    }
}

/// What a rank's run needs, as far as one trial shows it. Sizes are in MiB.
#[derive(Clone, Copy)]
struct Estimate {
    trial: Size,
    /// The process's peak before any trial, and after this one.
    idle: f64,
    peak: f64,
    weights: f64,
    footprint: Footprint,
    /// The examples that a rank has in a step.
    share: usize,
    /// A step's audio for each sample of a chunk.
    audio: f64,
}

impl Estimate {
    /// The least and the most that a run with such passes needs. For the most, all that the process
    /// held beside its weights counts as the trial's, since freed memory stays resident.
    fn bounds(&self, size: Size) -> [f64; 2] {
        let scale = size.work() / self.trial.work();
        let [least, most] =
            [self.idle, self.weights].map(|base| (self.peak - base).max(0.0) * scale);
        let gradients = self.footprint.gradient_bytes as f64 / MIB;
        let held = self.weights + self.footprint.state_bytes as f64 / MIB;
        let audio = self.audio * size.samples as f64;
        // A lone pass frees its activations as it makes the gradients.
        let passes = if size.micro < self.share { least + gradients } else { least.max(gradients) };
        let loaded = (LoaderOptions::default().prefetch_steps + 2) as f64;
        let other = if scale < 1.0 { self.other() } else { 0.0 };
        [held + passes + audio, held + most + other + gradients + loaded * audio]
    }

    fn fits(&self, size: Size, room: f64) -> bool {
        self.bounds(size)[1] <= USABLE * room
    }

    /// The program, and memory that is free but resident.
    fn other(&self) -> f64 {
        (self.idle - self.weights).max(0.0)
    }

    /// The next trial on the way to `full`, if one is safe and would tell more.
    fn next(&self, full: Size, lengths: &[usize], room: f64) -> Option<Size> {
        let (used, enough) = (self.peak - self.weights, TELLING * self.other().max(MIN_OTHER_MIB));
        if used >= enough || self.fits(full, room) || self.held_alone() > room {
            return None;
        }
        let growth = GROWTH.min((USABLE * room - self.weights) / used).min(2.0 * enough / used);
        let most = growth * self.trial.work();
        let next = match (most / full.samples as f64) as usize {
            0 => Size { micro: 1, samples: *lengths.iter().find(|&&it| it as f64 <= most)? },
            micro => Size { micro: micro.min(full.micro), ..full },
        };
        (next == full && next != self.trial || next.work() >= 1.25 * self.trial.work())
            .then_some(next)
    }

    /// What the run holds whatever its passes are.
    fn held_alone(&self) -> f64 {
        self.weights + (self.footprint.state_bytes + self.footprint.gradient_bytes) as f64 / MIB
    }

    /// The largest pass of whole chunks up to `full` that surely fits; 0 if none does.
    fn largest_micro(&self, full: Size, room: f64) -> usize {
        (1..=full.micro).rfind(|&micro| self.fits(Size { micro, ..full }, room)).unwrap_or(0)
    }
}

/// This rank's largest micro-batch, or why it has none. `None` if the system does not tell.
pub(super) fn largest_micro(
    task: &Separation,
    may_shrink: bool,
    room: f64,
    ranks: usize,
) -> Result<Option<Judgement>> {
    let config = task.model.config();
    let full = Size { micro: config.batch.micro_size(), samples: config.audio.chunk_size };
    let lengths = Vec::from_iter(config.model.chunk_sizes(full.samples));
    let estimate = measure(task, full, &lengths, room, ranks)?;
    Ok(estimate.map(|estimate| judge(config, &estimate, (full, &lengths), may_shrink, room)))
}

/// `None` where the system does not tell a process its memory.
fn measure(
    task: &Separation,
    full: Size,
    lengths: &[usize],
    room: f64,
    ranks: usize,
) -> Result<Option<Estimate>> {
    let (config, Some(idle)) = (task.model.config(), memory::peak_mib()) else { return Ok(None) };
    let elements: usize = task.parameters().iter().map(|each| each.var.elem_count()).sum();
    let (share, planes) = (config.batch.global.div_ceil(ranks), 1 + config.targets().len());
    let [weights, audio] = [elements, share * planes * config.audio.channels]
        .map(|elements| (elements * size_of::<f32>()) as f64 / MIB);

    let shortest = (full.samples / FIRST_DIVISOR).max(MIN_SAMPLES);
    let samples = lengths.iter().copied().rfind(|&length| length >= shortest);
    let mut trial = Size { micro: 1, samples: samples.unwrap_or(full.samples) };
    loop {
        let footprint =
            match rehearse(task, &config.trainer, &batch(task, trial.micro, trial.samples)?) {
                Ok(footprint) => footprint,
                // A loss may need more samples than the model does.
                Err(_) if trial.samples < full.samples => {
                    trial.samples = full.samples;
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
        let peak = memory::peak_mib().unwrap_or(idle);
        let estimate = Estimate { trial, idle, peak, weights, footprint, share, audio };
        match estimate.next(full, lengths, room) {
            Some(next) => trial = next,
            None => return Ok(Some(estimate)),
        }
    }
}

/// One rank's largest micro-batch, or why it has none.
fn judge(
    config: &Config,
    estimate: &Estimate,
    (full, lengths): (Size, &[usize]),
    may_shrink: bool,
    room: f64,
) -> Judgement {
    let largest = estimate.largest_micro(full, room);
    let size = if may_shrink { Size { micro: largest.max(1), ..full } } else { full };
    let [least, most] = estimate.bounds(size);
    if most <= room {
        return Ok(size.micro);
    }

    let mut ways = Vec::new();
    if largest > 0 {
        ways.push(format!(
            "--set batch.micro={largest} (or auto), for the same steps in more passes"
        ));
    }
    if !config.batch.recompute && estimate.held_alone() < room {
        ways.push(
            "--set batch.recompute=true, which keeps far less and runs each block twice".into(),
        );
    }
    let shorter = [size.micro, 1].into_iter().find_map(|micro| {
        lengths
            .iter()
            .map(|&samples| Size { micro, samples })
            .find(|&it| it.samples < full.samples && estimate.fits(it, room))
    });
    if let Some(Size { micro, samples }) =
        shorter.filter(|it| it.micro == size.micro || largest == 0)
    {
        let and =
            if micro == size.micro { String::new() } else { format!(" --set batch.micro={micro}") };
        ways.push(format!("--set audio.chunk_size={samples}{and}, for shorter examples"));
    } else if largest == 0 {
        ways.push(format!(
            "a smaller model or batch.global, or train.freeze: the weights, their gradients and the \
             optimizer take {:.0} MiB, and a step's audio {:.0} MiB",
            estimate.held_alone(),
            estimate.audio * full.samples as f64
        ));
    }
    let source = match config.runtime.memory_gb {
        Some(_) => "runtime.memory_gb allows",
        None => {
            ways.push(
                "--set runtime.memory_gb=N, if there is more memory than the system reports".into(),
            );
            "there is room for"
        }
    };
    let message = format!(
        "with batch.micro = {} each device needs {least:.0} to {most:.0} MiB, and {source} {room:.0}. \
         Ways out:\n  {}",
        size.micro,
        ways.join("\n  ")
    );
    if least > room {
        return Err(format!("the run does not fit in memory: {message}"));
    }
    tracing::warn!("the run may not fit in memory: {message}");
    Ok(size.micro)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: Size = Size { micro: 64, samples: 80_000 };
    const MIB_PER_EXAMPLE: f64 = 400.0;

    /// The trials of a model of 100 MiB in a process of 50 more, and the last estimate.
    fn trials(full: Size, room: f64) -> (Vec<Size>, Estimate) {
        let lengths = Vec::from_iter((1..=80).rev().map(|thousands| 1000 * thousands));
        let mut footprint = Footprint::default();
        (footprint.gradient_bytes, footprint.state_bytes) = (100 << 20, 200 << 20);
        let mut sizes = vec![Size { micro: 1, samples: 10_000 }];
        loop {
            let trial = sizes[sizes.len() - 1];
            let (peak, share) = (150.0 + MIB_PER_EXAMPLE * trial.work() / 80_000.0, full.micro);
            assert!(peak <= room, "a trial of {trial:?} would be killed");
            let estimate =
                Estimate { trial, idle: 150.0, peak, weights: 100.0, footprint, share, audio: 0.0 };
            match estimate.next(full, &lengths, room) {
                Some(next) => sizes.push(next),
                None => return (sizes, estimate),
            }
        }
    }

    #[test]
    fn a_run_that_clearly_fits_has_one_small_trial() {
        assert_eq!(trials(Size { micro: 2, ..FULL }, 16_000.0).0.len(), 1);
    }

    #[test]
    fn the_choice_fits_and_is_near_the_largest_that_does() {
        for room in (1000..30_000).step_by(250).map(f64::from) {
            let estimate = trials(FULL, room).1;
            let (chosen, truth) =
                (estimate.largest_micro(FULL, room), (room - 450.0) / MIB_PER_EXAMPLE);
            assert!(
                chosen as f64 <= truth && chosen as f64 + 1.0 >= 0.8 * truth.min(64.0),
                "{room}: {chosen}"
            );
            assert!(estimate.peak < 2500.0);
            let [least, most] = estimate.bounds(FULL);
            assert!(least <= 26_050.0 && 26_050.0 <= most);
        }
    }
}
