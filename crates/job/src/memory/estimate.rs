//! Estimates a run's memory from trial forward and backward passes.
//!
//! A GPU returns an error when it runs out of memory, so there each size is tried directly. On the CPU the system would
//! kill the process instead, so small trials are scaled up linearly to a lower and an upper bound for the full size.
//! Larger trials are run only while those bounds do not show whether the run fits.

use consort_data::LoaderOptions;
use consort_dist::SumOrder;
use consort_ops::gpu;
use consort_train::{Footprint, Task, memory_trial};

use super::{MIB, peak_mib};
use crate::{DataTask, Examples, Result, feed::Feed};

/// The fraction of the available memory that may be used. The rest is left for allocator overhead.
const USABLE: f64 = 0.9;
/// The first trial on the CPU has one example of about `full_length / FIRST_DIVISOR`.
const FIRST_DIVISOR: usize = 8;
const GROWTH: f64 = 4.0;
/// Trials stop growing once `peak - weights >= ENOUGH * other`, where `other` is the idle process without its weights.
const ENOUGH: f64 = 16.0;
const MIN_OTHER_MIB: f64 = 64.0;

/// The size of a micro-batch: its number of examples, and their length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Size {
    pub(crate) micro: usize,
    pub(crate) length: usize,
}

impl Size {
    fn work(self) -> f64 {
        self.micro as f64 * self.length as f64
    }
}

pub(crate) struct Estimator<'a, T> {
    feed: &'a Feed<T>,
    /// The MiB that this rank may take.
    pub(crate) room: f64,
    pub(crate) full: Size,
    /// The example lengths that can be tried, longest first.
    pub(crate) lengths: Vec<usize>,
    /// The largest trial that was run. `None` on a GPU.
    largest: Option<Trial>,
}

impl<'a, T: DataTask> Estimator<'a, T> {
    /// Returns `None` if the system does not report memory use.
    pub(crate) fn new(feed: &'a Feed<T>, room: Option<f64>) -> Result<Option<Self>> {
        let (device, lengths) = (feed.parameters().device(), feed.task.examples().lengths());
        let Some((room, idle)) = room.zip(peak_mib(device)) else { return Ok(None) };
        let full = Size { micro: feed.micro, length: lengths[0] };
        let length = lengths.iter().copied().rfind(|&length| length >= full.length / FIRST_DIVISOR);
        let (mut next, mut largest) =
            (length.filter(|_| device.is_cpu()).map(|length| Size { micro: 1, length }), None);
        while let Some(size) = next {
            next = largest.insert(Trial::run(feed, size, idle)?).next(full, &lengths, room);
        }
        Ok(Some(Self { feed, room, full, lengths, largest }))
    }

    /// Lower and upper bounds on the MiB that a run with micro-batches of this size needs.
    pub(crate) fn bounds(&self, size: Size) -> Result<[f64; 2]> {
        if let Some(trial) = &self.largest {
            return Ok(trial.bounds(size));
        }
        let idle = gpu::memory(self.feed.parameters().device())
            .map_or(0.0, |memory| memory.used as f64 / MIB);
        match Trial::run(self.feed, size, idle) {
            Err(error) if gpu::is_out_of_memory(&error) => Ok([f64::INFINITY; 2]),
            trial => Ok([trial?.bounds(size)[1]; 2]),
        }
    }

    /// The largest micro-batch of full-length examples, up to `feed.micro`, that is sure to fit. It may be 0.
    pub(crate) fn largest_micro(&self) -> Result<usize> {
        let sizes =
            Vec::from_iter((1..=self.full.micro).rev().map(|micro| Size { micro, ..self.full }));
        Ok(self.first_fitting(&sizes)?.map_or(0, |size| size.micro))
    }

    /// The longest length, below the configured one, at which `micro` examples are sure to fit.
    pub(crate) fn longest(&self, micro: usize) -> Result<Option<usize>> {
        let lengths = T::Examples::LENGTH_KEY.map_or(&[][..], |_| &self.lengths[1..]);
        let sizes = Vec::from_iter(lengths.iter().map(|&length| Size { micro, length }));
        Ok(self.first_fitting(&sizes)?.map(|size| size.length))
    }

    /// Binary search over descending sizes. The largest is tried first, since it usually fits.
    fn first_fitting(&self, sizes: &[Size]) -> Result<Option<Size>> {
        let (mut low, mut high) = (0, sizes.len());
        while low < high {
            let middle = if low == 0 { 0 } else { low.midpoint(high) };
            match self.bounds(sizes[middle])?[1] <= USABLE * self.room {
                true => high = middle,
                false => low = middle + 1,
            }
        }
        Ok(sizes.get(low).copied())
    }
}

/// One trial's measurements of a rank's memory, in MiB.
#[derive(Clone, Copy)]
struct Trial {
    size: Size,
    /// The process's peak memory before any trial ran. `peak` is the same measure after this trial.
    idle: f64,
    peak: f64,
    weights: f64,
    footprint: Footprint,
    /// The batch size, and the number of devices that share it.
    split: [usize; 2],
    /// The MiB of one step's input, per unit of example length.
    input: f64,
}

impl Trial {
    fn run<T: DataTask>(feed: &Feed<T>, size: Size, idle: f64) -> Result<Self> {
        let device = feed.parameters().device();
        let batch = feed.trial_batch(size)?;
        let share = feed.global.div_ceil(feed.devices);
        let mib = |tensor: &candle_core::Tensor| {
            (tensor.elem_count() * tensor.dtype().size_in_bytes()) as f64 / MIB
        };
        let input = feed.inputs(&batch).iter().map(|(_, input)| mib(input)).sum::<f64>()
            * share as f64
            / size.work();
        let on_host = || feed.parameters().iter().map(|param| mib(&param.var)).sum();
        let weights = if device.is_cpu() { on_host() } else { idle };
        let footprint = memory_trial(feed, &feed.settings, feed.devices, &batch)?;
        let peak = peak_mib(device).unwrap_or(idle);
        Ok(Self { size, idle, peak, weights, footprint, split: [feed.global, feed.devices], input })
    }

    /// Lower and upper bounds on a run's MiB with micro-batches of this size. The lower one scales `peak - idle`. The
    /// upper one scales `peak - weights`, since the trial may have reused memory that was already resident when idle.
    fn bounds(&self, size: Size) -> [f64; 2] {
        let scale = size.work() / self.size.work();
        let [least, most] =
            [self.idle, self.weights].map(|base| (self.peak - base).max(0.0) * scale);
        let gradients = self.footprint.gradient_bytes as f64 / MIB;
        let held = self.weights + self.footprint.state_bytes as f64 / MIB;
        let input = self.input * size.length as f64;
        // Partial sums of gradients stay in memory beside the activations. The last pass's gradients replace them.
        let [global, devices] = self.split;
        let count = global.div_ceil(size.micro);
        let order = SumOrder::new(
            (0..devices).map(|rank| count / devices + usize::from(rank < count % devices)),
        );
        let sums = gradients * order.most_held() as f64;
        let passes = if count > devices { least + sums } else { least.max(gradients) };
        let loaded = (LoaderOptions::default().prefetch_steps + 2) as f64;
        let other = if scale < 1.0 { self.other() } else { 0.0 };
        [held + passes + input, held + most + other + sums + loaded * input]
    }

    fn fits(&self, size: Size, room: f64) -> bool {
        self.bounds(size)[1] <= USABLE * room
    }

    /// The MiB of the program itself, and of memory that is free but resident.
    fn other(&self) -> f64 {
        (self.idle - self.weights).max(0.0)
    }

    /// The next larger trial towards `full`, if it is safe to run and would improve the estimate.
    fn next(&self, full: Size, lengths: &[usize], room: f64) -> Option<Size> {
        let (used, enough) = (self.peak - self.weights, ENOUGH * self.other().max(MIN_OTHER_MIB));
        if used >= enough || self.fits(full, room) || self.fixed_mib() > room {
            return None;
        }
        let growth = GROWTH.min((USABLE * room - self.weights) / used).min(2.0 * enough / used);
        let most = growth * self.size.work();
        let next = match (most / full.length as f64) as usize {
            0 => Size { micro: 1, length: *lengths.iter().find(|&&len| len as f64 <= most)? },
            micro => Size { micro: micro.min(full.micro), ..full },
        };
        (next == full && next != self.size || next.work() >= 1.25 * self.size.work())
            .then_some(next)
    }

    /// The MiB needed at any micro-batch size: weights, optimizer state and gradients.
    fn fixed_mib(&self) -> f64 {
        self.weights + (self.footprint.state_bytes + self.footprint.gradient_bytes) as f64 / MIB
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: Size = Size { micro: 64, length: 80_000 };
    const MIB_PER_EXAMPLE: f64 = 400.0;

    /// The trials and the final estimate for a 100 MiB model in a process that uses another 50 MiB.
    fn trials(full: Size, room: f64) -> (Vec<Size>, Trial) {
        let lengths = Vec::from_iter((1..=80).rev().map(|thousands| 1000 * thousands));
        let mut footprint = Footprint::default();
        (footprint.gradient_bytes, footprint.state_bytes) = (100 << 20, 200 << 20);
        let mut sizes = vec![Size { micro: 1, length: 10_000 }];
        loop {
            let trial = sizes[sizes.len() - 1];
            let (peak, split) =
                (150.0 + MIB_PER_EXAMPLE * trial.work() / 80_000.0, [full.micro, 1]);
            assert!(peak <= room, "a trial of {trial:?} would be killed");
            let (idle, weights, input) = (150.0, 100.0, 0.0);
            let estimate = Trial { size: trial, idle, peak, weights, footprint, split, input };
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
            let chosen =
                (1..=64).rfind(|&micro| estimate.fits(Size { micro, ..FULL }, room)).unwrap_or(0);
            // A step of 64 examples keeps up to 6 partial sums of the gradients.
            let sums = |micro: usize| 64usize.div_ceil(micro).ilog2().max(1) as f64;
            let fits = |&micro: &usize| {
                350.0 + 100.0 * sums(micro) + MIB_PER_EXAMPLE * micro as f64 <= room
            };
            let truth = (1..=64).rfind(fits).unwrap_or(0) as f64;
            let near = 0.8 * truth - 1.0..=truth;
            assert!(near.contains(&(chosen as f64)), "{room}: {chosen}");
            assert!(estimate.peak < 2500.0);
            let [least, most] = estimate.bounds(FULL);
            assert!(least <= 26_050.0 && 26_050.0 <= most);
        }
    }
}
