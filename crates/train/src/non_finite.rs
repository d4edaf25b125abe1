//! Finds where a step's NaN or infinite values came from, by running its micro-batches again one at a time.

use std::{collections::HashMap, fmt};

use candle_core::Tensor;
use consort_dist::Collective;
use consort_ops::{Tally, sum_of_squares};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, Task, buffers::Buffers, exchange::gather, objective::BuiltObjective};

/// The first tensor that was NaN or infinite in one rank's share of a skipped step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NonFiniteCause {
    /// The rank that found the tensor.
    pub rank: usize,
    /// A description of the tensor: an input, a loss term, a parameter's gradient or a buffer.
    pub tensor: String,
    /// The examples that the tensor came from, as the task describes them.
    pub examples: Vec<String>,
}

impl fmt::Display for NonFiniteCause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "  on rank {}, {} is NaN or infinite", self.rank, self.tensor)?;
        self.examples.iter().try_for_each(|example| write!(formatter, "\n    {example}"))
    }
}

/// Searches this rank's micro-batches, and gathers the causes that all ranks found.
pub(crate) fn find<T: Task>(
    task: &T,
    objective: &BuiltObjective,
    step: u64,
    batches: &[T::Batch],
    collective: &dyn Collective,
) -> Result<Vec<NonFiniteCause>> {
    let rank = collective.rank();
    let mut searches = batches.iter().map(|batch| search(task, objective, step, batch).transpose());
    let local = searches.find_map(|found| found).transpose()?;
    let local = local.map(|(tensor, examples)| NonFiniteCause { rank, tensor, examples });
    let causes = Vec::from_iter(gather(collective, &local)?.into_iter().flatten());
    if !causes.is_empty() {
        return Ok(causes);
    }
    let tensor = "the mean over the batch, or its gradient's squared norm,".to_owned();
    let examples = batches.iter().flat_map(|batch| task.examples(batch)).collect();
    gather(collective, &NonFiniteCause { rank, tensor, examples })
}

fn search<T: Task>(
    task: &T,
    objective: &BuiltObjective,
    step: u64,
    batch: &T::Batch,
) -> Result<Option<(String, Vec<String>)>> {
    let mut examples = task.examples(batch);
    for (name, input) in task.inputs(batch) {
        if !is_finite(&input)? {
            if input.dims().first() == Some(&examples.len()) {
                let mut rows = (0..).map(|index| input.get(index).and_then(|row| is_finite(&row)));
                examples.retain(|_| !matches!(rows.next(), Some(Ok(true))));
            }
            return Ok(Some((format!("the input `{name}`"), examples)));
        }
    }

    let buffers = Buffers::of(task.parameters())?;
    let loss = task.loss(&objective.pass(step), batch).map_err(Error::Task)?;
    let buffer = buffers.first_not_finite()?.map(|name| format!("the buffer `{name}`"));
    buffers.undo()?;
    let (sum, terms) = loss.sums()?;
    let (sum, values) = (sum.value()?, Tally::read(&Vec::from_iter(terms.iter().map(|it| &it.1)))?);
    let term = terms.iter().zip(values).find(|(_, sum)| !sum.is_finite()).map(|(term, _)| term);
    let mut first = (term.map(|(name, _)| format!("the loss term `{name}`")))
        .or_else(|| (!sum.is_finite()).then(|| "the loss".to_owned()));
    if first.is_none() {
        let names: HashMap<_, _> =
            objective.parameters.iter().map(|param| (param.var.id(), &param.name)).collect();
        loss.backward(|variable, gradient| {
            if let (None, Some(name)) = (&first, names.get(&variable))
                && !is_finite(&gradient)?
            {
                first = Some(format!("the gradient of `{name}`"));
            }
            Ok(())
        })?;
    }
    Ok(first.or(buffer).map(|tensor| (tensor, examples)))
}

fn is_finite(tensor: &Tensor) -> candle_core::Result<bool> {
    Ok(sum_of_squares(tensor)?.is_finite())
}
