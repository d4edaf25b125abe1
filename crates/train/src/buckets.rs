//! Sends gradients to their owners in buckets, overlapped with the backward pass, as PyTorch's DDP does.
//!
//! The buckets follow the order in which rank 0's backward pass will finish the gradients. They change no bit of a sum.

use std::{
    mem::take,
    panic::resume_unwind,
    sync::mpsc::{Receiver, channel},
    thread,
    time::{Duration, Instant},
};

use candle_core::Tensor;
use consort_dist::{Collective, Owned, Ready, SumOrder};
use consort_ops::{Parameter, Parameters};

use crate::{Result, exchange::broadcast, partial_sums::for_sending, shards::owners};

/// The elements of a bucket for each rank, so that a bucket has a few tensors for every owner and keeps all links busy.
pub(crate) const LEN_PER_RANK: usize = 1 << 21;

pub(crate) struct Sums {
    /// The summed gradient of each parameter that this rank owns. On a single rank, `None` if it got no gradient.
    pub(crate) tensors: Vec<Option<Tensor>>,
    /// The time from this rank's last gradient to the end of the sum.
    pub(crate) waited: Duration,
}

type OnGradient<'a> = &'a mut dyn FnMut(usize, Vec<Option<Tensor>>) -> candle_core::Result<()>;

pub(crate) struct Buckets<'a> {
    /// Each parameter with its owner.
    pub(crate) parameters: &'a [(&'a Parameter, usize)],
    /// The indices of the parameters, as they are expected to be finished. Another sequence only reduces the overlap.
    pub(crate) sequence: &'a [usize],
    pub(crate) order: &'a SumOrder,
    pub(crate) world: &'a dyn Collective,
}

impl Buckets<'_> {
    /// Sums the gradients over all ranks. `compute` must pass each parameter's index and partial sums to its callback once.
    pub(crate) fn sum(
        &self,
        compute: impl FnOnce(OnGradient) -> candle_core::Result<()>,
    ) -> Result<Sums> {
        if self.world.world_size() == 1 {
            let mut tensors = vec![None; self.parameters.len()];
            compute(&mut |index, mut sums| {
                tensors[index] = sums.pop().flatten();
                Ok(())
            })?;
            return Ok(Sums { tensors, waited: Duration::ZERO });
        }

        thread::scope(|scope| {
            let (sender, receiver) = channel();
            let reducer = scope.spawn(move || self.send(&receiver));
            let (mut finished, mut len) = (Vec::new(), 0);
            let hand_over = |finished: Vec<(usize, Owned)>| {
                let Some(&(last, _)) = finished.last() else { return Ok(()) };
                let ready = Ready::now(self.parameters[last].0.var.device())?;
                // If the other thread has failed, joining it returns the error.
                let _ = sender.send((finished, ready));
                candle_core::Result::Ok(())
            };
            compute(&mut |index, sums| {
                let (parameter, owner) = self.parameters[index];
                finished.push((index, for_sending(parameter, owner, sums)?));
                len += parameter.var.elem_count();
                if len >= LEN_PER_RANK * self.world.world_size() {
                    len = 0;
                    hand_over(take(&mut finished))?;
                }
                Ok(())
            })?;
            hand_over(finished)?;
            drop(sender);
            // Wait for the GPU first, so that its compute time is not counted as communication.
            self.parameters
                .first()
                .map(|(first, _)| first.var.device().synchronize())
                .transpose()?;
            let began = Instant::now();
            let tensors = reducer.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            Ok(Sums { tensors, waited: began.elapsed() })
        })
    }

    /// The body of the sending thread. It ends early if the backward pass fails and so stops handing over gradients.
    fn send(
        &self,
        receiver: &Receiver<(Vec<(usize, Owned)>, Ready)>,
    ) -> Result<Vec<Option<Tensor>>> {
        let Some((first, _)) = self.parameters.first() else { return Ok(Vec::new()) };
        let lens =
            Vec::from_iter(self.parameters.iter().map(|(parameter, _)| parameter.var.elem_count()));
        let (mut arrived, mut latest) = (vec![None; lens.len()], Ready::default());
        let plan =
            plan(&lens, &broadcast(self.world, &self.sequence.to_vec())?, self.world.world_size());
        let mut buckets = plan.iter().map_while(|bucket| {
            while bucket.iter().any(|&index| arrived[index].is_none()) {
                let (gradients, ready) = receiver.recv().ok()?;
                latest = ready;
                gradients.into_iter().for_each(|(index, gradient)| arrived[index] = Some(gradient));
            }
            Some((
                latest.clone(),
                bucket.iter().filter_map(|&index| arrived[index].take()).collect(),
            ))
        });
        let sums = self.world.reduce_scatter(self.order, first.var.device(), &mut buckets)?;
        let mut tensors = vec![None; lens.len()];
        for (&index, sum) in plan.iter().flatten().zip(sums) {
            tensors[index] =
                sum.map(|sum| sum.to_device(self.parameters[index].0.var.device())).transpose()?;
        }
        Ok(tensors)
    }
}

/// The elements that each rank owns of each bucket, for a model of a step's time.
#[doc(hidden)]
pub fn bucket_shares(parameters: &Parameters, world_size: usize) -> Vec<Vec<usize>> {
    let (owners, variables) = (
        owners(&[parameters], world_size),
        Vec::from_iter(parameters.trainable().map(|parameter| &parameter.var)),
    );
    let shares = |bucket: Vec<usize>| {
        let mut lens = vec![0; world_size];
        bucket.into_iter().for_each(|index| {
            lens[owners[&variables[index].id()]] += variables[index].elem_count()
        });
        lens
    };
    plan(&Vec::from_iter(variables.iter().map(|var| var.elem_count())), &[], world_size)
        .into_iter()
        .map(shares)
        .collect()
}

/// The parameter indices in each bucket: first those in `sequence`, and then all others.
fn plan(lens: &[usize], sequence: &[usize], world_size: usize) -> Vec<Vec<usize>> {
    let (mut unplanned, mut buckets) = (Vec::from_iter(lens.iter().map(Some)), Vec::new());
    let (mut bucket, mut total) = (Vec::new(), 0);
    for index in sequence.iter().copied().chain(0..lens.len()) {
        let Some(len) = unplanned.get_mut(index).and_then(Option::take) else { continue };
        bucket.push(index);
        total += len;
        if total >= LEN_PER_RANK * world_size {
            total = 0;
            buckets.push(take(&mut bucket));
        }
    }
    buckets.extend(Some(bucket).filter(|bucket| !bucket.is_empty()));
    buckets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_parameter_is_in_one_bucket_and_the_earliest_gradients_go_first() {
        let lens = [1, LEN_PER_RANK, LEN_PER_RANK, 6 * LEN_PER_RANK, 0];
        assert_eq!(plan(&lens, &[3, 2, 9, 2, 1], 2), [vec![3], vec![2, 1], vec![0, 4]]);
    }
}
