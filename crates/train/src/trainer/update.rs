//! One objective's part of a step: forward, backward, the sum over all ranks, and the optimizer. Start at [`Update::run`].

use consort_dist::{Collective, SumOrder};

use crate::{
    Accumulator, Error, Loss, MovingAverage, NonFiniteCause, Pass, Reduced, Result, StepGradients,
    Task,
    buffers::{Buffers, NewValues},
    checkpoint::Saver,
    non_finite,
    objective::BuiltObjective,
    partial_sums::PartialSums,
    shards::Shards,
    times::{Phase, Stopwatch},
};

pub(super) struct Update<'a, 'b, T> {
    pub(super) task: &'a T,
    pub(super) objective: &'a mut BuiltObjective<'b>,
    /// The EMA, if the optimizer is to fuse its update with the weight update.
    pub(super) average: Option<&'a mut MovingAverage>,
    pub(super) step: u64,
    pub(super) collective: &'a dyn Collective,
    pub(super) shards: &'a Shards<'b>,
    pub(super) order: &'a SumOrder,
    pub(super) saver: &'a mut Saver,
    pub(super) stopwatch: &'a mut Stopwatch,
}

struct ForwardState<'a> {
    buffers: Buffers<'a>,
    buffer_changes: PartialSums,
    surveys: Vec<Vec<u8>>,
    micro_batches: usize,
}

impl<'a, T: Task> Update<'a, '_, T> {
    /// Returns the global batch's loss and gradient norm and, if the step was skipped as NaN or infinite, the causes.
    pub(super) fn run(
        mut self,
        batches: &[T::Batch],
    ) -> Result<(Reduced<'a>, Option<Vec<NonFiniteCause>>)> {
        let (mut state, mut gradients) =
            (self.survey(batches)?, Accumulator::in_order(self.order, self.collective.rank()));
        for batch in &batches[..batches.len().saturating_sub(1)] {
            let loss = self.forward(batch, &mut state)?;
            self.backward(loss, &mut gradients)?;
        }
        // The sum over the ranks overlaps with the last backward pass. A rank may have no micro-batch at all.
        let last_loss = batches.last().map(|batch| self.forward(batch, &mut state)).transpose()?;
        let (mut reduced, buffers) = self.backward_and_reduce(last_loss, gradients, state)?;
        let Some(gradients) = reduced.gradients.take() else {
            return Ok((reduced, Some(self.find_causes(batches)?)));
        };
        self.apply(gradients, buffers)?;
        Ok((reduced, None))
    }

    /// Gathers the [`Task::survey`] of all ranks' micro-batches, if the task needs them.
    fn survey(&mut self, batches: &[T::Batch]) -> Result<ForwardState<'a>> {
        let (buffers, mut surveys) = (Buffers::of(self.task.parameters())?, Vec::new());
        if self.task.needs_survey() {
            self.collective.announce(self.step, "ranking the examples");
            let mut framed = Vec::new();
            for batch in batches {
                let survey = self
                    .task
                    .survey(&self.objective.pass(self.step), batch)
                    .map_err(Error::Task)?;
                buffers.undo()?;
                framed.extend((survey.len() as u64).to_le_bytes().into_iter().chain(survey));
            }
            for bytes in self.collective.all_gather(&framed)? {
                let mut rest = bytes.as_slice();
                while let Some((len, after)) = rest.split_first_chunk() {
                    let survey;
                    (survey, rest) = after.split_at(u64::from_le_bytes(*len) as usize);
                    surveys.push(survey.to_vec());
                }
            }
        }
        self.stopwatch.lap(Phase::Forward);
        let buffer_changes = PartialSums::new(self.order, self.collective.rank());
        Ok(ForwardState { buffers, buffer_changes, surveys, micro_batches: batches.len() })
    }

    fn forward(&mut self, batch: &T::Batch, state: &mut ForwardState) -> Result<Loss> {
        self.collective.announce(self.step, "computing gradients");
        let pass = Pass {
            surveys: &state.surveys,
            micro_batches: state.micro_batches,
            ..self.objective.pass(self.step)
        };
        let loss = self.task.loss(&pass, batch).map_err(Error::Task)?;
        state.buffers.collect(&mut state.buffer_changes)?;
        self.stopwatch.lap(Phase::Forward);
        Ok(loss)
    }

    fn backward(&mut self, loss: Loss, gradients: &mut Accumulator) -> Result<()> {
        gradients.add(loss)?;
        self.stopwatch.lap(Phase::Backward);
        Ok(())
    }

    fn backward_and_reduce(
        &mut self,
        loss: Option<Loss>,
        mut gradients: Accumulator,
        state: ForwardState<'a>,
    ) -> Result<(Reduced<'a>, NewValues<'a>)> {
        let buffers = state.buffers.reduce(
            state.buffer_changes,
            self.collective,
            &mut gradients.must_be_finite,
        )?;
        self.stopwatch.lap(Phase::Communication);
        let BuiltObjective { parameters, max_norm, optimizer, .. } = &*self.objective;
        let reduced = match optimizer.is_shardable() {
            true => gradients.reduce_to(
                self.shards.owners(),
                loss,
                parameters,
                self.collective,
                *max_norm,
            )?,
            false => gradients.reduce(loss, parameters, self.collective, *max_norm)?,
        };
        self.stopwatch.lap(Phase::Backward);
        self.stopwatch.shift(reduced.communication_secs, Phase::Backward, Phase::Communication);
        Ok((reduced, buffers))
    }

    fn apply(&mut self, gradients: StepGradients, buffers: NewValues) -> Result<()> {
        if self.saver.wait_for_tensors(|| self.collective.announce(self.step, "saving")) {
            self.stopwatch.lap(Phase::Saving);
        }
        let (lr, reached) = (self.objective.lr(self.step), gradients.reached());
        match &mut self.average {
            Some(average) => self.objective.optimizer.step_with_average(gradients, lr, average)?,
            None => self.objective.optimizer.step(gradients, lr)?,
        }
        buffers.iter().try_for_each(|(buffer, value)| buffer.var.set(value))?;
        let is_shared = self.collective.world_size() > 1 && self.objective.optimizer.is_shardable();
        if is_shared {
            // Wait for the GPU, so that the optimizer's time is not counted as communication.
            self.task.parameters().device().synchronize()?;
        }
        self.stopwatch.lap(Phase::Optimizer);
        if is_shared {
            self.shards.gather(reached.iter())?;
            self.stopwatch.lap(Phase::Communication);
        }
        Ok(())
    }

    fn find_causes(&mut self, batches: &[T::Batch]) -> Result<Vec<NonFiniteCause>> {
        let causes =
            non_finite::find(self.task, self.objective, self.step, batches, self.collective)?;
        self.stopwatch.lap(Phase::Other);
        Ok(causes)
    }
}
