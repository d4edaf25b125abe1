//! Matrix products through cuBLAS.

use candle_core::{Result, Tensor};

use crate::{
    Precision,
    gpu::{
        Gpu,
        descriptors::{Factors, Gemm, Matrix},
    },
    refuse,
};

/// How a batch of products is taken.
#[derive(Clone, Copy)]
pub(super) struct Products {
    gpu: Gpu,
    batch: usize,
    factors: Factors,
    adds: bool,
}

impl Products {
    /// Of `f32` factors. In `bfloat16` they take TF32, which is finer and needs no rounded copy.
    pub(super) fn new(gpu: Gpu, batch: usize) -> Self {
        let factors = if gpu.precision == Precision::F32 { Factors::F32 } else { Factors::Tf32 };
        Self { gpu, batch, factors, adds: false }
    }

    /// Of factors that are stored as `bfloat16`, two in each element of their tensors.
    pub(super) fn of_rounded(gpu: Gpu) -> Self {
        Self { factors: Factors::Bf16, ..Self::new(gpu, 1) }
    }

    /// They are added to what is there.
    pub(super) fn adding(self) -> Self {
        Self { adds: true, ..self }
    }

    /// Writes the product of the first two into the third.
    pub(super) fn run(self, operands: [(&Tensor, Matrix); 3]) -> Result<()> {
        let gemm = Gemm::of(operands.map(|it| it.1), self.batch, self.adds, self.factors)?;
        let factor_bytes = if self.factors == Factors::Bf16 { 2 } else { 4 };
        let address = |operand: usize, bytes: usize| {
            let (tensor, matrix) = operands[operand];
            if matrix.reach(self.batch) * bytes > tensor.elem_count() * size_of::<f32>() {
                refuse!("{} of {matrix:?} do not lie within {:?}", self.batch, tensor.dims());
            }
            Ok(self.gpu.address(tensor)? + (matrix.offset * bytes) as u64)
        };
        let addresses = [address(1, factor_bytes)?, address(0, factor_bytes)?, address(2, 4)?];
        self.gpu.backend.multiply(&gemm, addresses)
    }
}
