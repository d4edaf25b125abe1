//! Updates buffers, such as batch norm's running statistics, once per step.
//!
//! Every forward pass starts from the buffers as they were when the step began. The step then applies the mean change
//! over all ranks' forward passes. So it does not matter which rank ran which micro-batch, and a skipped step changes
//! no buffer.

use candle_core::{DType, Tensor};
use consort_dist::{Collective, Ready};
use consort_ops::{Parameter, Parameters, Tally, sum_of_squares};

use crate::{
    Result,
    partial_sums::{PartialSums, for_sending},
};

pub(crate) type NewValues<'a> = Vec<(&'a Parameter, Tensor)>;

/// The buffers, with their values at the start of a step.
pub(crate) struct Buffers<'a>(NewValues<'a>);

impl<'a> Buffers<'a> {
    pub(crate) fn of(parameters: &'a Parameters) -> Result<Self> {
        let buffers = parameters.iter().filter(|parameter| !parameter.is_trainable);
        Ok(Self(
            buffers
                .map(|buffer| Ok((buffer, buffer.var.detach().copy()?)))
                .collect::<Result<_>>()?,
        ))
    }

    /// Resets the buffers to their values at the start of the step.
    pub(crate) fn undo(&self) -> Result<()> {
        Ok(self.0.iter().try_for_each(|(buffer, before)| buffer.var.set(before))?)
    }

    /// How the forward pass has changed each buffer.
    fn changes(&self) -> impl Iterator<Item = Result<(&'a Parameter, Tensor)>> {
        self.0.iter().map(|&(buffer, ref before)| {
            let (now, change) =
                (buffer.var.detach(), (buffer.var.detach() - before)?.to_dtype(DType::F32)?);
            // Skip unchanged elements, since an unchanged infinity would give `inf - inf = NaN`.
            Ok((buffer, now.eq(before)?.where_cond(&change.zeros_like()?, &change)?))
        })
    }

    /// Adds how a forward pass changed the buffers to `sums`, and resets them.
    pub(crate) fn collect(&self, sums: &mut PartialSums) -> Result<()> {
        for change in self.changes() {
            let (buffer, change) = change?;
            sums.add(buffer.var.id(), change)?;
        }
        sums.next_micro_batch();
        self.undo()
    }

    /// The name of the first buffer whose change is NaN or infinite.
    pub(crate) fn first_not_finite(&self) -> Result<Option<&'a str>> {
        for change in self.changes() {
            let (buffer, change) = change?;
            if !sum_of_squares(&change)?.is_finite() {
                return Ok(Some(&buffer.name));
            }
        }
        Ok(None)
    }

    /// Returns each buffer with its value after the step. Adds the squared changes to `changes`, for the NaN check.
    pub(crate) fn reduce(
        mut self,
        mut sums: PartialSums,
        world: &dyn Collective,
        changes: &mut Tally,
    ) -> Result<NewValues<'a>> {
        let order = sums.order(world.world_size());
        let Some((first, _)) = self.0.first().filter(|_| order.terms() > 0) else {
            return Ok(Vec::new());
        };
        let (device, mut tensors) = (first.var.device(), Vec::new());
        for (index, (buffer, _)) in self.0.iter().enumerate() {
            tensors.push(for_sending(
                buffer,
                index % world.world_size(),
                sums.take(buffer.var.id())?,
            )?);
        }
        let sums = world.reduce_scatter(
            &order,
            device,
            &mut [(Ready::default(), tensors.clone())].into_iter(),
        )?;
        tensors.iter_mut().zip(sums).for_each(|(tensor, sum)| tensor.values = Vec::from_iter(sum));
        let passes = Tensor::new(order.terms() as f32, device)?;
        for ((_, value), sum) in self.0.iter_mut().zip(world.gather_owned(device, tensors)?) {
            let mean = sum.broadcast_div(&passes)?.to_device(value.device())?;
            changes.add_squares(&mean)?;
            *value = (&*value + mean.to_dtype(value.dtype())?)?;
        }
        Ok(self.0)
    }
}
