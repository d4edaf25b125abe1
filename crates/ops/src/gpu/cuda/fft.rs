//! FFTs through cuFFT.

use std::collections::HashMap;

use candle_core::{
    Error, Result,
    cuda::{
        WrapErr,
        cudarc::{cufft::sys, driver::CudaStream},
    },
};
use consort_cuda::Library;

use crate::gpu::{
    backend::Address,
    descriptors::{Direction, Fft},
};

/// Data of ever new lengths would otherwise fill the card with plans.
const MAX_PLANS: usize = 128;

#[derive(Default)]
pub(super) struct Plans(HashMap<Fft, Plan>);

struct Plan(sys::cufftHandle);

fn check(status: sys::cufftResult) -> Result<()> {
    status.result().map_err(|error| Error::Msg(format!("cuFFT failed: {:?}", error.0)))
}

impl Plans {
    /// The addresses must hold all that `fft` describes.
    pub(super) unsafe fn transform(
        &mut self,
        stream: &CudaStream,
        fft: &Fft,
        [input, output]: [Address; 2],
    ) -> Result<()> {
        if !self.0.contains_key(fft) {
            if self.0.len() >= MAX_PLANS {
                stream.synchronize().w()?;
                self.0.clear();
            }
            self.0.insert(*fft, Plan::new(stream, fft)?);
        }
        // SAFETY: the caller's.
        check(unsafe {
            match fft.direction {
                Direction::ToSpectra => sys::cufftExecR2C(self.0[fft].0, input as _, output as _),
                Direction::ToFrames => sys::cufftExecC2R(self.0[fft].0, input as _, output as _),
            }
        })
    }
}

impl Plan {
    fn new(stream: &CudaStream, fft: &Fft) -> Result<Self> {
        Library::Cufft.load().map_err(Error::Msg)?;
        let Fft { direction, mut len, distances: [from, to], batch } = *fft;
        let kind = match direction {
            Direction::ToSpectra => sys::cufftType::CUFFT_R2C,
            Direction::ToFrames => sys::cufftType::CUFFT_C2R,
        };
        let (mut handle, [mut input, mut output]) = (0, fft.distances);
        // SAFETY: each array has the one element of a transform of rank 1, and the stream outlives
        // the plan.
        unsafe {
            check(sys::cufftPlanMany(
                &mut handle,
                1,
                &mut len,
                &mut input,
                1,
                from,
                &mut output,
                1,
                to,
                kind,
                batch,
            ))?;
            let plan = Self(handle);
            check(sys::cufftSetStream(handle, stream.cu_stream().cast())).map(|()| plan)
        }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: the plan is live, and nothing that uses it is under way.
        unsafe { sys::cufftDestroy(self.0) };
    }
}
