//! A trial forward and backward pass that changes nothing, to measure how much memory training takes.

use consort_ops::Tape;

use crate::{
    Error, Pass, Result, Settings, Task, buffers::Buffers, objective::frozen, shards::largest_share,
};

/// The memory that a run needs in addition to its weights and one micro-batch's activations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The size of one set of gradients.
    pub gradient_bytes: usize,
    /// The size of the optimizer's state and the EMA, on the rank that has the most.
    pub state_bytes: usize,
}

/// Runs `batch` forward and backward as a run with `settings` on `world_size` ranks would, but drops each gradient once it
/// is complete, and leaves the task's weights and buffers as they were.
pub fn memory_trial<T: Task>(
    task: &T,
    settings: &Settings,
    world_size: usize,
    batch: &T::Batch,
) -> Result<Footprint> {
    let (parameters, frozen) = (task.parameters(), frozen(task, settings)?);
    let trained = parameters.trainable().filter(|param| !frozen.contains(param.name.as_str()));
    let tape = Tape::recording_for(trained.map(|param| &param.var));
    let buffers = Buffers::of(parameters)?;
    let precision = settings.train.precision.on(parameters.device());
    let loss = task.loss(
        &Pass { step: 1, objective: "", precision, surveys: &[], micro_batches: 0, tape },
        batch,
    );
    buffers.undo()?;
    let (mut gradient_bytes, mut optimizer_bytes) = (0, 0);
    loss.map_err(Error::Task)?.backward(|_, gradient| {
        let element_bytes = gradient.dtype().size_in_bytes();
        gradient_bytes += gradient.elem_count() * element_bytes;
        optimizer_bytes += settings.optimizer.state_len(gradient.dims()) * element_bytes;
        Ok(())
    })?;
    let averaged = parameters.iter().filter(|_| settings.ema.decay > 0.0);
    let average_bytes = averaged.map(|it| it.var.elem_count() * it.var.dtype().size_in_bytes());
    let all_state = optimizer_bytes + average_bytes.sum::<usize>();
    let share =
        largest_share(parameters, world_size) as f64 / largest_share(parameters, 1).max(1) as f64;
    let state_bytes = (all_state as f64 * share) as usize;
    Ok(Footprint { gradient_bytes, state_bytes })
}
