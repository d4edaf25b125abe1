//! The loop on several ranks, through a [`Collective`] between threads.

use std::{
    path::Path,
    sync::{
        Mutex,
        mpsc::{Receiver, Sender, channel},
    },
    thread,
};

use candle_core::{DType, Device, Tensor};
use consort_dist::{Bucket, Collective, Owned, Result, SumOrder};
use consort_train::{Task, Trainer};
use tempfile::tempdir;

use crate::regression::{Regression, logged, numbers, settings};

/// A channel to and from each rank. A rank that ends closes its channels, so that no other waits for it.
pub(crate) struct Threads {
    rank: usize,
    outgoing: Vec<Sender<Vec<u8>>>,
    incoming: Vec<Mutex<Receiver<Vec<u8>>>>,
}

fn world(size: usize) -> Vec<Threads> {
    let rank = |rank| Threads { rank, outgoing: Vec::new(), incoming: Vec::new() };
    let mut ranks: Vec<_> = (0..size).map(rank).collect();
    for (from, to) in (0..size * size).map(|pair| (pair / size, pair % size)) {
        let (sender, receiver) = channel();
        ranks[from].outgoing.push(sender);
        ranks[to].incoming.push(Mutex::new(receiver));
    }
    ranks
}

impl Threads {
    /// All ranks' values of a tensor, in rank order.
    fn all_values(&self, Owned { shape, values, .. }: &Owned) -> Result<Vec<Tensor>> {
        let floats =
            values.iter().flat_map(|value| value.flatten_all().unwrap().to_vec1::<f32>().unwrap());
        let bytes = self.all_gather(&Vec::from_iter(floats.flat_map(f32::to_ne_bytes)))?.concat();
        let tensor =
            |bytes| Tensor::from_raw_buffer(bytes, DType::F32, shape.dims(), &Device::Cpu).unwrap();
        Ok(bytes.chunks(4 * shape.elem_count()).map(tensor).collect())
    }
}

impl Collective for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.incoming.len()
    }

    fn reduce_scatter(
        &self,
        order: &SumOrder,
        _: &Device,
        buckets: &mut dyn Iterator<Item = Bucket>,
    ) -> Result<Vec<Option<Tensor>>> {
        let sum = |tensor: Owned| {
            let subtrees = (0..self.world_size())
                .flat_map(|rank| order.subtrees(order.terms_of(rank..rank + 1)));
            let mut sums = Vec::new();
            for (value, terms) in self.all_values(&tensor)?.into_iter().zip(subtrees) {
                order.push(&mut sums, 0..terms.end, value, |a, b| a + b).unwrap();
            }
            Ok(sums.pop().filter(|_| tensor.owner == self.rank))
        };
        buckets.flat_map(|(_, tensors)| tensors).map(sum).collect()
    }

    fn gather_owned(&self, _: &Device, tensors: Vec<Owned>) -> Result<Vec<Tensor>> {
        tensors.iter().map(|tensor| Ok(self.all_values(tensor)?.remove(0))).collect()
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.outgoing.iter().for_each(|rank| rank.send(bytes.to_vec()).unwrap());
        Ok(self.incoming.iter().map(|rank| rank.lock().unwrap().recv().unwrap()).collect())
    }
}

/// Each rank's weight after training, with a NaN in rank 0's share of step 4.
fn train(world_size: usize, steps: u64, run: &Path) -> Vec<Vec<f32>> {
    let train_rank = |collective: Threads| {
        let task = Regression::new().with(|task| {
            (task.split, task.steps_with_nan) = (vec![3, 1, 2, 2, 4], vec![4]);
            (task.validation_items, task.scripted_scores) = (59, vec![1.0; 10]);
        });
        let mut settings = settings(steps, 2);
        (settings.schedule.patience, settings.schedule.factor) = (1, 0.5);
        Trainer::new(&task, &settings, run).collective(&collective).run().unwrap();
        task.weight()
    };
    on_each_rank(world_size, train_rank)
}

pub(crate) fn on_each_rank<T: Send>(
    world_size: usize,
    job: impl Fn(Threads) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let ranks =
            Vec::from_iter(world(world_size).into_iter().map(|rank| scope.spawn(|| job(rank))));
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

#[test]
fn ranks_that_differ_all_stop_and_name_the_first_difference() {
    for (has_other_weight, expected) in
        [(true, "on rank 2 the hash of weight"), (false, "on rank 2 optimizer.lr is 0.5")]
    {
        let run = tempdir().unwrap();
        let errors = on_each_rank(3, |collective| {
            let (task, mut settings) = (Regression::new(), settings(2, 2));
            let weight = &task.parameters().trainable().next().unwrap().var;
            match (collective.rank, has_other_weight) {
                (2, true) => weight.set(&weight.neg().unwrap()).unwrap(),
                (2, false) => settings.optimizer.lr = 0.5,
                _ => {}
            }
            Trainer::new(&task, &settings, run.path())
                .collective(&collective)
                .run()
                .unwrap_err()
                .to_string()
        });
        assert!(errors.iter().all(|error| error.contains(expected)), "{errors:?}");
    }
}

#[test]
fn any_number_of_ranks_gives_the_run_of_one() {
    let alone = tempdir().unwrap();
    let expected = train(1, 10, alone.path()).remove(0);
    assert_eq!(numbers(alone.path(), "step", "/lr")[5..7], [0.05, 0.025]);
    assert_eq!(logged(alone.path(), "step", "/faults/0/rank")[3], 0);
    // With six ranks and five micro-batches, one rank gets none.
    for (first, second) in [(2, 3), (6, 2)] {
        let run = tempdir().unwrap();
        train(first, 6, run.path());
        let weights = train(second, 10, run.path());
        assert_eq!(weights, vec![expected.clone(); second]);
        for field in
            ["/step", "/lr", "/loss", "/grad_norm", "/terms", "/skipped", "/faults", "/examples"]
        {
            assert_eq!(logged(run.path(), "step", field), logged(alone.path(), "step", field));
        }
        assert_eq!(numbers(run.path(), "validation", "/items"), [59.0; 5]);
        assert_eq!(numbers(run.path(), "validation", "/metrics/item"), [29.0; 5]);
    }
}
