//! Element-wise add, multiply and scale, multi-threaded on the CPU or on a GPU.

use candle_core::{Result, Tensor};

use crate::{
    Traced, cpu,
    gpu::{self, Family},
    kept::Kept,
    kernels::{Engine, on},
    profile, refuse,
};

impl Traced {
    /// The sum of two values of one shape.
    pub fn add(&self, other: &Self) -> Result<Self> {
        let sum = add(&self.value, &other.value)?;
        self.tape().record(&[self, other], sum, |gradient, _| Ok(vec![Some(gradient.clone()); 2]))
    }

    /// The element-wise product of two values of one shape.
    pub fn mul(&self, other: &Self) -> Result<Self> {
        let _timer = profile::time("mul", self.dims());
        let others =
            [(other, self), (self, other)].map(|(by, x)| x.needs_gradient().then(|| by.kept()));
        self.tape().record(&[self, other], mul(&self.value, &other.value)?, move |gradient, _| {
            let times = |other: Kept| mul(gradient, &other.value()?);
            others.into_iter().map(|other| other.map(times).transpose()).collect()
        })
    }

    /// Multiplies this value by a scalar.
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
            refuse!("complex_mul needs equal shapes [.., 2, _, _], not {left:?} and {right:?}");
        }
        let _timer = profile::time("complex_mul", self.dims());
        let (left, right) = (self.detach(), other.detach());
        let Some(engine) = Engine::of(Family::Elementwise, &[&left, &right])? else {
            let parts = left.rank() - 3;
            return self.tape().candle([self, other], |[left, right]| {
                let (a, b) = (left.chunk(2, parts)?, right.chunk(2, parts)?);
                let real = ((&a[0] * &b[0])? - (&a[1] * &b[1])?)?;
                Tensor::cat(&[real, ((&a[0] * &b[1])? + (&a[1] * &b[0])?)?], parts)
            });
        };
        let product = on!(engine, elementwise::complex_product(&left, &right, 1.0))?;
        let others = [(right, self), (left, other)].map(|(by, x)| x.needs_gradient().then_some(by));
        self.tape().record(&[self, other], product, move |gradient, _| {
            let times = |other| on!(engine, elementwise::complex_product(gradient, &other, -1.0));
            others.into_iter().map(|other| other.map(times).transpose()).collect()
        })
    }
}

/// The sum of two tensors of one shape, without a gradient.
pub fn add(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let _timer = profile::time("add", left.dims());
    match Engine::of(Family::Elementwise, &[left, right])?.filter(|_| left.dims() == right.dims()) {
        Some(Engine::Cpu(isa)) => cpu::elementwise::zip(isa, left, right, |a, b| a + b),
        Some(Engine::Gpu(gpu)) => gpu::ops::elementwise::add(gpu, left, right),
        None => left.add(right),
    }
}

fn mul(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    match Engine::of(Family::Elementwise, &[left, right])?.filter(|_| left.dims() == right.dims()) {
        Some(Engine::Cpu(isa)) => cpu::elementwise::zip(isa, left, right, |a, b| a * b),
        Some(Engine::Gpu(gpu)) => gpu::ops::elementwise::multiply(gpu, left, right),
        None => left.mul(right),
    }
}

/// `tensor` times `factor`, without a gradient.
pub fn scaled(tensor: &Tensor, factor: f64) -> Result<Tensor> {
    match Engine::of(Family::Elementwise, &[tensor])? {
        Some(Engine::Cpu(isa)) => {
            cpu::elementwise::zip(isa, tensor, tensor, move |a, _| a * factor as f32)
        }
        Some(Engine::Gpu(gpu)) => gpu::ops::elementwise::scale(gpu, tensor, factor as f32),
        None => tensor.detach().affine(factor, 0.0),
    }
}
