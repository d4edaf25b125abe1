//! Activation functions, alone or fused into a norm.

use candle_core::{Result, Tensor};

use crate::{Traced, cpu, kernels::fast_path};

/// An element-wise non-linearity. All of them keep a NaN, so that none can hide one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// No change.
    #[default]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x` times the normal distribution function of `x`: the exact form, not the one with tanh.
    Gelu,
    /// `x` above zero, and `alpha (exp(x) - 1)` below.
    Elu {
        /// How far below zero the function levels off.
        alpha: f32,
    },
}

/// Applies an activation to every element.
pub fn activate(input: &Traced, activation: Activation) -> Result<Traced> {
    let Some(isa) = fast_path(&[&input.value]) else {
        return input.map(|input| plain(input, activation));
    };
    let kept = input.detach();
    let output = cpu::activation::forward(isa, activation, &kept)?;
    input.tape().record(&[input], output, move |gradient, _| {
        Ok(vec![Some(cpu::activation::backward(isa, activation, &kept, gradient)?)])
    })
}

pub(crate) fn plain(input: &Tensor, activation: Activation) -> Result<Tensor> {
    // Masks stand in for Candle's `relu`, which turns NaN into 0 and has slope 1 at 0.
    let is_positive = || input.detach().gt(0.0)?.to_dtype(input.dtype());
    match activation {
        Activation::Identity => Ok(input.clone()),
        Activation::Relu => input * is_positive()?,
        Activation::Gelu => input * (input * 0.5f64.sqrt())?.erf()?.affine(0.5, 0.5)?,
        Activation::Elu { alpha } => {
            let above = (input * is_positive()?)?;
            let below = (input - &above)?.exp()?.affine(alpha.into(), (-alpha).into())?;
            above + below
        }
    }
}
