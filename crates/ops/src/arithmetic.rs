//! Element-wise arithmetic, on all threads.

use candle_core::{DType, Result, Tensor};

use crate::{Traced, cpu, kernels::fast_path, profile, refuse};

impl Traced {
    /// The sum of two values of one shape.
    pub fn add(&self, other: &Self) -> Result<Self> {
        let sum = add(&self.value, &other.value)?;
        self.tape().record(&[self, other], sum, |gradient, _| Ok(vec![Some(gradient.clone()); 2]))
    }

    /// The element-wise product of two values of one shape.
    pub fn mul(&self, other: &Self) -> Result<Self> {
        let _timer = profile::time("mul", self.dims());
        let (left, right) = (self.detach(), other.detach());
        self.tape().record(&[self, other], mul(&left, &right)?, move |gradient, wanted| {
            Ok(vec![
                wanted[0].then(|| mul(gradient, &right)).transpose()?,
                wanted[1].then(|| mul(gradient, &left)).transpose()?,
            ])
        })
    }

    /// This value times a number.
    pub fn times(&self, factor: f64) -> Result<Self> {
        let _timer = profile::time("mul", self.dims());
        self.tape().record(&[self], scaled(&self.value, factor)?, move |gradient, _| {
            Ok(vec![Some(scaled(gradient, factor)?)])
        })
    }

    /// The product of two complex values `[.., 2, rows, columns]`: real parts, then imaginary.
    pub fn complex_mul(&self, other: &Self) -> Result<Self> {
        if self.dims() != other.dims() || !matches!(self.dims(), [.., 2, _, _]) {
            let (left, right) = (self.dims(), other.dims());
            refuse!("complex_mul needs one shape [.., 2, _, _], not {left:?} and {right:?}");
        }
        let _timer = profile::time("complex_mul", self.dims());
        let (left, right) = (self.detach(), other.detach());
        let Some(isa) = fast_path(&[&left, &right]) else {
            let parts = left.rank() - 3;
            return self.tape().candle([self, other], |[left, right]| {
                let (a, b) = (left.chunk(2, parts)?, right.chunk(2, parts)?);
                let real = ((&a[0] * &b[0])? - (&a[1] * &b[1])?)?;
                Tensor::cat(&[real, ((&a[0] * &b[1])? + (&a[1] * &b[0])?)?], parts)
            });
        };
        let product = cpu::elementwise::complex_product(isa, &left, &right, 1.0)?;
        let others =
            [(right, self), (left, other)].map(|(it, of)| of.needs_gradient().then_some(it));
        self.tape().record(&[self, other], product, move |gradient, _| {
            let by = |other| cpu::elementwise::complex_product(isa, gradient, &other, -1.0);
            others.into_iter().map(|other| other.map(by).transpose()).collect()
        })
    }
}

pub(crate) fn add(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let _timer = profile::time("add", left.dims());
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
