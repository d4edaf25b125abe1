//! Buffers, such as running means, through one step.
//!
//! Every forward pass starts from the values that the step began with, and the step ends on the
//! mean of what the passes of all ranks made of them. So the result does not depend on which rank
//! ran which pass, and a step that is skipped leaves no trace.

use candle_core::{DType, Device, Tensor, Var};
use consort_dist::Collective;
use consort_ops::Parameters;

use crate::Result;

pub(crate) struct BufferUpdate<'a> {
    buffers: Vec<(&'a Var, Tensor)>,
    /// The sum of each buffer's changes.
    changes: Vec<Tensor>,
    passes: usize,
}

impl<'a> BufferUpdate<'a> {
    pub(crate) fn begin(parameters: &'a Parameters) -> Result<Self> {
        let (mut buffers, mut changes) = (Vec::new(), Vec::new());
        for buffer in parameters.iter().filter(|parameter| !parameter.is_trainable) {
            buffers.push((&buffer.var, buffer.var.detach().copy()?));
            changes.push(Tensor::zeros(buffer.var.shape(), DType::F32, buffer.var.device())?);
        }
        Ok(Self { buffers, changes, passes: 0 })
    }

    /// Notes what a pass did to the buffers, and undoes it.
    pub(crate) fn collect(&mut self) -> Result<()> {
        for ((var, before), sum) in self.buffers.iter().zip(&mut self.changes) {
            *sum = (&*sum + (var.detach() - before)?.to_dtype(DType::F32)?)?;
            var.set(before)?;
        }
        self.passes += 1;
        Ok(())
    }

    pub(crate) fn apply(mut self, collective: &dyn Collective) -> Result<()> {
        if self.buffers.is_empty() {
            return Ok(());
        }
        self.changes.push(Tensor::new(self.passes as f32, &Device::Cpu)?);
        collective.all_reduce(&mut self.changes)?;
        let passes = &self.changes[self.buffers.len()];
        for ((var, before), sum) in self.buffers.iter().zip(&self.changes) {
            let mean = sum.broadcast_div(&passes.to_device(sum.device())?)?;
            var.set(&(before + mean.to_dtype(before.dtype())?)?)?;
        }
        Ok(())
    }
}
