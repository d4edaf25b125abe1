//! A step's numbers, such as its loss and its gradient's norm, added up in an order that does not depend on the ranks.

use std::collections::BTreeMap;

use consort_dist::Collective;
use consort_ops::Tally;
use serde::{Deserialize, Serialize};

use crate::{
    Loss, Result,
    exchange::{Float, combine},
};

/// The sums of one micro-batch, or of a whole step. `T` is a [`Tally`] until its value has been read from the device.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct LossSums<T> {
    pub(crate) loss: T,
    pub(crate) terms: Vec<(String, T)>,
    pub(crate) weight: Float,
    pub(crate) examples: usize,
}

impl LossSums<Tally> {
    pub(crate) fn of(loss: &Loss) -> Result<Self> {
        let ((sum, terms), weight) = (loss.sums()?, Float::new(loss.weight));
        Ok(Self { loss: sum, terms, weight, examples: loss.examples })
    }
}

#[derive(Serialize, Deserialize)]
struct RankTotals {
    micro_batches: Vec<LossSums<Float>>,
    /// The index and the squared gradient norm of each parameter that this rank owns.
    squares: Vec<(usize, Float)>,
    unreached: Vec<usize>,
}

/// The totals of the global batch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) sums: LossSums<Float>,
    pub(crate) squares: Float,
    /// The indices of the parameters that got no gradient on any rank, in order.
    pub(crate) unreached: Vec<usize>,
}

/// One rank's part of the totals, while it is still on the device.
pub(crate) struct LocalTotals {
    pub(crate) micro_batches: Vec<LossSums<Tally>>,
    pub(crate) squares: Vec<(usize, Tally)>,
    pub(crate) unreached: Vec<usize>,
}

impl LocalTotals {
    /// Returns the value of `extra`, and a function that combines all ranks' totals. On a GPU, this is the step's only
    /// copy to the host.
    pub(crate) fn read(
        self,
        extra: &Tally,
    ) -> Result<(f64, impl FnOnce(&dyn Collective) -> Result<Totals> + use<>)> {
        let mut tallies = vec![extra];
        tallies.extend(self.squares.iter().map(|(_, squares)| squares));
        for sums in &self.micro_batches {
            tallies.extend([&sums.loss].into_iter().chain(sums.terms.iter().map(|(_, sum)| sum)));
        }
        let mut values = Tally::read(&tallies)?.into_iter();
        let mut next = || Float::new(values.next().unwrap_or(f64::NAN));
        let (extra, squares) =
            (next().get(), self.squares.into_iter().map(|(index, _)| (index, next())).collect());
        let read = |LossSums { terms, weight, examples, .. }: LossSums<Tally>| LossSums {
            loss: next(),
            terms: terms.into_iter().map(|(name, _)| (name, next())).collect(),
            weight,
            examples,
        };
        let micro_batches = self.micro_batches.into_iter().map(read).collect();
        let local = RankTotals { micro_batches, squares, unreached: self.unreached };
        Ok((extra, move |world: &dyn Collective| combine(world, &local, Totals::of)))
    }
}

impl Totals {
    /// Adds the losses in the order of the micro-batches, and the squares in the order of the parameters.
    fn of(ranks: Vec<RankTotals>) -> Self {
        let (mut sums, mut terms) = (LossSums::<Float>::default(), BTreeMap::<_, Float>::new());
        for micro_batch in ranks.iter().flat_map(|rank| &rank.micro_batches) {
            sums.loss += micro_batch.loss;
            sums.weight += micro_batch.weight;
            sums.examples += micro_batch.examples;
            micro_batch
                .terms
                .iter()
                .for_each(|(name, sum)| *terms.entry(name.clone()).or_default() += *sum);
        }
        sums.terms = terms.into_iter().collect();
        let squares =
            BTreeMap::from_iter(ranks.iter().flat_map(|rank| rank.squares.iter().copied()));
        let is_unreached =
            |index: &usize| ranks.iter().all(|rank| rank.unreached.binary_search(index).is_ok());
        let unreached = ranks[0].unreached.iter().copied().filter(is_unreached).collect();
        Self {
            sums,
            squares: Float::new(squares.into_values().fold(0.0, |sum, term| sum + term.get())),
            unreached,
        }
    }
}
