//! Shuffled passes over items of many lengths, in micro-batches of like length and like cost.
//!
//! Items are sorted, longest first, and cut into micro-batches once. Neighbouring micro-batches
//! make a step. Each pass shuffles the steps, and the items within each bucket: a run of
//! micro-batches of one size and nearly one length, which can trade items and keep to the budget.

use std::cmp::Reverse;
use std::ops::Range;

use super::permutation::{pass_key, permute};
use crate::error::require_positive;
use crate::{Error, Key, Plan, Result, Sampler};

/// How much shorter than its longest item a bucket's shortest may be.
const BUCKET_RATIO: f64 = 0.9;

/// The size of a [`BucketSampler`]'s steps.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FrameBudget {
    /// The most frames in a micro-batch, with each item padded to the longest.
    pub frames: u64,
    /// The micro-batches of a global batch. Ranks share best if their number divides it.
    pub micro_batches: usize,
    /// The most items in a micro-batch. By default there is no limit.
    pub max_items: usize,
}

impl FrameBudget {
    /// Steps of `micro_batches`, each of at most `frames`.
    pub fn new(frames: u64, micro_batches: usize) -> Self {
        Self { frames, micro_batches, max_items: usize::MAX }
    }
}

/// Visits every item once in each pass, in steps whose micro-batches keep to a [`FrameBudget`].
///
/// Each key has its [`item`](Key::item). The items of a step are of like length, so there is little
/// padding and ranks get like work, also where the cost grows faster than the length.
#[derive(Debug, Clone)]
pub struct BucketSampler {
    seed: u64,
    /// Each item with its length, longest first.
    sorted: Vec<(usize, u64)>,
    batches: Vec<Batch>,
    buckets: Vec<Range<usize>>,
    batches_per_step: usize,
}

#[derive(Debug, Clone)]
struct Batch {
    places: Range<usize>,
    bucket: usize,
}

impl BucketSampler {
    /// Passes over the items whose `lengths` are given, in the unit of the budget's frames.
    pub fn new(seed: u64, lengths: &[u64], budget: &FrameBudget) -> Result<Self> {
        require_positive("the number of items", lengths.len())?;
        require_positive("the number of micro-batches", budget.micro_batches)?;
        require_positive("the most items in a micro-batch", budget.max_items)?;
        let mut sorted: Vec<_> = lengths.iter().map(|&length| length.max(1)).enumerate().collect();
        sorted.sort_by_key(|&(_, length)| Reverse(length));
        let (item, longest) = sorted[0];
        if longest > budget.frames {
            let expected = format!("at least the {longest} frames of item {item}, the longest");
            return Err(Error::parameter("the frame budget", budget.frames, expected));
        }

        // Cut into just enough further micro-batches that the last step is full too.
        let fewest = cut(&sorted, budget, 1).len();
        let cuts = cut(&sorted, budget, fewest.next_multiple_of(budget.micro_batches));
        let (mut batches, mut buckets) = (Vec::<Batch>::new(), Vec::<Range<usize>>::new());
        for places in cuts {
            let is_like_last = batches.last().is_some_and(|last| last.places.len() == places.len());
            let shortest = sorted[places.end - 1].1 as f64;
            match buckets.last_mut() {
                Some(bucket)
                    if is_like_last && shortest >= BUCKET_RATIO * sorted[bucket.start].1 as f64 =>
                {
                    bucket.end = places.end;
                }
                _ => buckets.push(places.clone()),
            }
            batches.push(Batch { places, bucket: buckets.len() - 1 });
        }
        Ok(Self { seed, sorted, batches, buckets, batches_per_step: budget.micro_batches })
    }

    /// The steps of one pass, which is the same for every pass and on every rank.
    pub fn steps_per_pass(&self) -> u64 {
        self.batches.len().div_ceil(self.batches_per_step) as u64
    }
}

/// Cuts `sorted` into as near to `wanted` micro-batches as the budget and the items allow.
///
/// Each takes an even share of the items that are left, or as many as fit. Later items are shorter,
/// so once a share fits, all the later ones do.
fn cut(sorted: &[(usize, u64)], budget: &FrameBudget, wanted: usize) -> Vec<Range<usize>> {
    let (mut cuts, mut start) = (Vec::new(), 0);
    while let Some(&(_, longest)) = sorted.get(start) {
        let share = (sorted.len() - start).div_ceil(wanted.saturating_sub(cuts.len()).max(1));
        let fitting = usize::try_from(budget.frames / longest).unwrap_or(usize::MAX);
        let end = start + share.min(fitting).min(budget.max_items);
        cuts.push(start..end);
        start = end;
    }
    cuts
}

impl Sampler for BucketSampler {
    fn plan(&self, step: u64) -> Plan {
        let (earlier, steps) = (step.wrapping_sub(1), self.steps_per_pass());
        let pass = pass_key(self.seed, earlier / steps);
        let chosen = permute(pass.stage("steps"), steps as usize, (earlier % steps) as usize);
        let batches = self.batches[chosen * self.batches_per_step..].iter();
        let mut slots = 0..;
        Plan::with_costs(batches.take(self.batches_per_step).map(|batch| {
            let (bucket, order) = (&self.buckets[batch.bucket], pass.index(batch.bucket));
            let (mut keys, mut longest) = (Vec::new(), 0);
            for (place, slot) in batch.places.clone().zip(&mut slots) {
                let place = bucket.start + permute(order, bucket.len(), place - bucket.start);
                let (item, length) = self.sorted[place];
                keys.push(Key::new(self.seed, step, slot).with_item(item));
                longest = longest.max(length);
            }
            let padded_frames = longest * keys.len() as u64;
            (keys, padded_frames)
        }))
    }
}
