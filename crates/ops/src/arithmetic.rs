//! Element-wise arithmetic, on all threads.

use candle_core::{DType, Result, Tensor};

use crate::{Traced, cpu, kernels::fast_path};

impl Traced {
    /// The sum of two values of one shape.
    pub fn add(&self, other: &Self) -> Result<Self> {
        let sum = add(&self.value, &other.value)?;
        self.tape().record(&[self, other], sum, |gradient, _| Ok(vec![Some(gradient.clone()); 2]))
    }

    /// The element-wise product of two values of one shape.
    pub fn mul(&self, other: &Self) -> Result<Self> {
        let (left, right) = (self.detach(), other.detach());
        self.tape().record(&[self, other], mul(&left, &right)?, move |gradient, wanted| {
            Ok(vec![
                wanted[0].then(|| mul(gradient, &right)).transpose()?,
                wanted[1].then(|| mul(gradient, &left)).transpose()?,
            ])
        })
    }
}

pub(crate) fn add(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    match fast_path(&[left, right]).filter(|_| left.dims() == right.dims()) {
        Some(isa) => cpu::elementwise::zip(isa, left, right, |a, b| a + b),
        None => left.add(right),
    }
}

fn mul(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    match fast_path(&[left, right]).filter(|_| left.dims() == right.dims()) {
        Some(isa) => cpu::elementwise::zip(isa, left, right, |a, b| a * b),
        None => left.mul(right),
    }
}

/// `tensor` times `factor`, without a gradient.
pub fn scaled(tensor: &Tensor, factor: f64) -> Result<Tensor> {
    match fast_path(&[tensor]) {
        Some(isa) => cpu::elementwise::zip(isa, tensor, tensor, move |a, _| a * factor as f32),
        None => tensor.detach().affine(factor, 0.0),
    }
}

/// The sum of the squared elements, in double precision. It is finite only if they all are.
pub fn sum_of_squares(tensor: &Tensor) -> Result<f64> {
    match fast_path(&[tensor]) {
        Some(isa) => cpu::elementwise::sum_of_squares(isa, tensor),
        None => tensor.detach().to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar(),
    }
}
