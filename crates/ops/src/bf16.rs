//! Activations that are stored as `bfloat16`.
//!
//! On a GPU these are `bfloat16` tensors. The CPU kernels take only `f32`, so on a CPU the values are
//! rounded to `bfloat16` precision, and only the copies saved for the backward pass take half the memory.

use candle_core::{DType, Result, Tensor};

use crate::{
    Precision, Traced,
    cpu::{self, Isa},
    gpu,
    kept::Kept,
    kernels::fast_path,
};

impl Traced {
    /// Converts this value to `f32`, which every op accepts.
    pub fn to_f32(&self) -> Result<Self> {
        if self.dtype() == DType::F32 {
            return Ok(self.clone());
        }
        let kept = self.kept();
        Ok(self
            .converted(DType::F32)?
            .remade_by(move || gpu::converted(&kept.value()?, DType::F32)))
    }

    pub(crate) fn converted(&self, dtype: DType) -> Result<Self> {
        let original = self.dtype();
        if original == dtype {
            return Ok(self.clone());
        }
        self.tape().record(&[self], gpu::converted(&self.value, dtype)?, move |gradient, _| {
            Ok(vec![Some(gpu::converted(gradient, original)?)])
        })
    }

    /// This value as a GPU kernel for `f32` takes it. Unlike [`Traced::to_f32`], it leaves `f64` as it is.
    pub(crate) fn to_f32_on_gpu(&self) -> Result<Self> {
        if self.is_bf16_on_gpu() { self.to_f32() } else { Ok(self.clone()) }
    }

    pub(crate) fn is_bf16_on_gpu(&self) -> bool {
        self.dtype() == DType::BF16 && !self.device().is_cpu()
    }

    /// Whether bf16 is selected on a CPU with no fast bf16 instructions. There the aim is to reproduce a
    /// GPU's numerics, so ops round wherever a GPU would, even if that saves no time or memory.
    pub(crate) fn is_emulating_bf16(&self) -> bool {
        rounding_isa(&self.value).is_some() && !Precision::Bf16.is_native(self.device())
    }

    pub(crate) fn rounded_if_emulating(self) -> Result<Self> {
        if self.is_emulating_bf16() { self.rounded() } else { Ok(self) }
    }

    /// Rounds the value and its gradient to `bfloat16` precision, only on a CPU under [`Precision::Bf16`].
    pub(crate) fn rounded(&self) -> Result<Self> {
        // Inference keeps nothing for a backward pass, so there rounding would only cost time.
        let is_useful = |_: &Isa| self.tape().is_recording() || self.is_emulating_bf16();
        let Some(isa) = rounding_isa(&self.value).filter(is_useful) else {
            return Ok(self.clone());
        };
        let (value, kept) = match self.kept() {
            Kept::Value(value) => round_and_keep(value, self.needs_gradient())?,
            recipe => (
                cpu::bf16::round(isa, &self.value)?,
                Kept::recipe(move || cpu::bf16::round(isa, &recipe.value()?)),
            ),
        };
        let backward =
            move |gradient: &Tensor, _: &[bool]| Ok(vec![Some(cpu::bf16::round(isa, gradient)?)]);
        Ok(self.tape().record(&[self], value, backward)?.remade_by(move || kept.value()))
    }
}

/// Returns `value` and a copy for the backward pass. On a CPU under [`Precision::Bf16`], both are rounded to bf16.
pub(crate) fn round_and_keep(value: Tensor, is_needed: bool) -> Result<(Tensor, Kept)> {
    match rounding_isa(&value) {
        Some(isa) if is_needed => {
            let packed = cpu::bf16::Packed::new(isa, &value)?;
            Ok((packed.widened()?, Kept::recipe(move || packed.widened())))
        }
        Some(isa) => cpu::bf16::round(isa, &value).map(|value| (value.clone(), Kept::Value(value))),
        None => Ok((value.clone(), Kept::Value(value))),
    }
}

fn rounding_isa(tensor: &Tensor) -> Option<Isa> {
    fast_path(&[tensor]).filter(|_| Precision::current() == Precision::Bf16)
}
