//! One rank's partial sums of a tensor for each variable, such as its gradient, over that rank's micro-batches.

use std::{collections::HashMap, ops::Range};

use candle_core::{Result, Tensor, TensorId};
use consort_dist::{Owned, SumOrder};
use consort_ops::Parameter;

#[derive(Debug, Default)]
pub(crate) struct PartialSums {
    /// The step's order, and this rank's micro-batches in it. Without an order, all of them make a single term.
    place: Option<(SumOrder, Range<usize>)>,
    finished: usize,
    by_variable: HashMap<TensorId, Stack>,
}

/// One variable's partial sums of the first `terms` micro-batches. `None` is a sum to which none has added anything.
#[derive(Debug, Default)]
struct Stack {
    sums: Vec<Option<Tensor>>,
    terms: usize,
}

impl PartialSums {
    pub(crate) fn new(order: &SumOrder, rank: usize) -> Self {
        Self { place: Some((order.clone(), order.terms_of(rank..rank + 1))), ..Self::default() }
    }

    pub(crate) fn order(&self, world_size: usize) -> SumOrder {
        self.place
            .as_ref()
            .map_or_else(|| SumOrder::new(vec![1; world_size]), |place| place.0.clone())
    }

    /// The number of micro-batches that the order expects from this rank.
    pub(crate) fn expected(&self) -> Option<usize> {
        self.place.as_ref().map(|(_, terms)| terms.len())
    }

    /// Adds the current micro-batch's tensor for `variable`.
    pub(crate) fn add(&mut self, variable: TensorId, tensor: Tensor) -> Result<()> {
        let stack = self.by_variable.entry(variable).or_default();
        match &self.place {
            Some(place) => {
                stack.skip_to(place, self.finished).and_then(|()| stack.push(place, Some(tensor)))
            }
            None => add(stack.sums.pop().flatten(), Some(tensor)).map(|sum| stack.sums.push(sum)),
        }
    }

    pub(crate) fn next_micro_batch(&mut self) {
        self.finished += 1;
    }

    /// Removes a variable's partial sums over all micro-batches. They are contiguous.
    pub(crate) fn take(&mut self, variable: TensorId) -> Result<Vec<Option<Tensor>>> {
        let mut stack = self.by_variable.remove(&variable).unwrap_or_default();
        match &self.place {
            Some(place) => stack.skip_to(place, place.1.len())?,
            None => stack.sums.resize(1, None),
        }
        stack.sums.into_iter().map(|sum| sum.map(|sum| sum.contiguous()).transpose()).collect()
    }
}

impl Stack {
    fn push(
        &mut self,
        (order, terms): &(SumOrder, Range<usize>),
        term: Option<Tensor>,
    ) -> Result<()> {
        self.terms += 1;
        order.push(&mut self.sums, terms.start..terms.start + self.terms, term, add)
    }

    fn skip_to(&mut self, place: &(SumOrder, Range<usize>), terms: usize) -> Result<()> {
        (self.terms..terms).try_for_each(|_| self.push(place, None))
    }
}

fn add(left: Option<Tensor>, right: Option<Tensor>) -> Result<Option<Tensor>> {
    match (left, right) {
        (Some(left), Some(right)) => consort_ops::add(&left, &right).map(Some),
        (left, right) => Ok(left.or(right)),
    }
}

/// A parameter's partial sums as other ranks can add them.
pub(crate) fn for_sending(
    parameter: &Parameter,
    owner: usize,
    sums: Vec<Option<Tensor>>,
) -> Result<Owned> {
    let (shape, device) = (parameter.var.shape().clone(), parameter.var.device());
    // Adding -0.0 changes no bit, whereas adding 0.0 would turn a sum of -0.0 into 0.0.
    let nothing = || Tensor::full(-0f32, &shape, device)?.contiguous();
    let values = sums.into_iter().map(|sum| sum.map_or_else(nothing, Ok)).collect::<Result<_>>()?;
    Ok(Owned { owner, shape, values })
}
