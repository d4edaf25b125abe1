//! A CUDA event that marks when tensors on a GPU have been computed.

use candle_core::Device;
#[cfg(feature = "cuda")]
use candle_core::cuda::{WrapErr, cudarc::driver::CudaEvent};

/// Marks the end of the work that a thread had queued on a device when the marker was created.
///
/// [`Collective::reduce_scatter`](crate::Collective::reduce_scatter) waits for that work and
/// for no later work, so gradients are summed while the rest of the backward pass runs. The default marker waits
/// for all work that has been queued by the time of the sum.
#[derive(Clone, Debug, Default)]
pub struct Ready {
    #[cfg(feature = "cuda")]
    pub(crate) event: Option<std::sync::Arc<CudaEvent>>,
}

impl Ready {
    /// Marks the work that this thread has queued on `device` so far. Blocks until it is done, except on CUDA.
    pub fn now(device: &Device) -> candle_core::Result<Self> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => {
                Ok(Self { event: Some(gpu.cuda_stream().record_event(None).w()?.into()) })
            }
            _ => device.synchronize().map(|()| Self::default()),
        }
    }

    pub(crate) fn wait(&self) -> candle_core::Result<()> {
        #[cfg(feature = "cuda")]
        self.event.iter().try_for_each(|event| event.synchronize().w())?;
        Ok(())
    }
}
