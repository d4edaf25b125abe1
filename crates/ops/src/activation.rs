//! Activation functions, alone or fused into a norm.

use candle_core::{Result, Tensor};

use crate::{
    Traced,
    gpu::Family,
    kernels::{Engine, on},
    profile, refuse,
};

/// An element-wise activation function. Every variant propagates NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// No change.
    #[default]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x` above zero, and `slope x` below.
    LeakyRelu {
        /// The slope below zero.
        slope: f32,
    },
    /// `x` times the standard normal CDF of `x`: the exact GELU, not the tanh approximation.
    Gelu,
    /// `x` above zero, and `alpha (exp(x) - 1)` below.
    Elu {
        /// The function saturates at `-alpha`.
        alpha: f32,
    },
    /// The hyperbolic tangent.
    Tanh,
    /// `x * sigmoid(x)`, also called Swish.
    Silu,
    /// The tanh approximation of [`Activation::Gelu`].
    GeluTanh,
    /// `x tanh(ln(1 + exp(x)))`.
    Mish,
    /// `ln(1 + exp(x))`.
    Softplus,
}

/// Applies an activation to every element.
pub fn activate(input: &Traced, activation: Activation) -> Result<Traced> {
    if activation == Activation::Identity {
        return Ok(input.clone());
    }
    let _timer = profile::time("activation", input.dims());
    let Some(engine) = Engine::of(Family::Elementwise, &[&input.value])? else {
        return input.map(|input| plain(input, activation));
    };
    let (kept, again) = (input.kept(), input.kept());
    let output = on!(engine, activation::forward(activation, &input.value))?;
    let output = input.tape().record(&[input], output, move |gradient, _| {
        Ok(vec![Some(on!(engine, activation::backward(activation, &kept.value()?, gradient))?)])
    })?;
    Ok(output.remade_by(move || on!(engine, activation::forward(activation, &again.value()?))))
}

/// The gated linear unit: the first half of `dim` times the sigmoid of the second half.
pub fn glu(input: &Traced, dim: usize) -> Result<Traced> {
    if !input.value.dim(dim)?.is_multiple_of(2) {
        refuse!("glu cannot halve dimension {dim} of {:?}", input.dims());
    }
    let _timer = profile::time("glu", input.dims());
    let Some(engine) = Engine::of(Family::Elementwise, &[&input.value])? else {
        return input.map(|input| plain_glu(input, dim));
    };
    let kept = input.detach();
    input.tape().record(&[input], on!(engine, activation::glu(&kept, dim))?, move |gradient, _| {
        Ok(vec![Some(on!(engine, activation::glu_backward(&kept, dim, gradient))?)])
    })
}

pub(crate) fn plain_glu(input: &Tensor, dim: usize) -> Result<Tensor> {
    let half = input.dim(dim)? / 2;
    input.narrow(dim, 0, half)? * plain_sigmoid(&input.narrow(dim, half, half)?)?
}

pub(crate) fn plain(input: &Tensor, activation: Activation) -> Result<Tensor> {
    // Masks replace Candle's `relu`, which turns NaN into 0 and has derivative 1 at 0.
    let is_positive = || input.detach().gt(0.0)?.to_dtype(input.dtype());
    match activation {
        Activation::Identity => Ok(input.clone()),
        Activation::Relu => input * is_positive()?,
        Activation::LeakyRelu { slope } => {
            input * is_positive()?.affine(1.0 - f64::from(slope), slope.into())?
        }
        Activation::Gelu => input * (input * 0.5f64.sqrt())?.erf()?.affine(0.5, 0.5)?,
        Activation::Elu { alpha } => {
            let above = (input * is_positive()?)?;
            let below = (input - &above)?.exp()?.affine(alpha.into(), (-alpha).into())?;
            above + below
        }
        Activation::Tanh => input.tanh(),
        Activation::Silu => input * plain_sigmoid(input)?,
        Activation::GeluTanh => {
            let inner = (input * input.sqr()?.affine(0.044_715, 1.0)?)?;
            input * (inner * std::f64::consts::FRAC_2_PI.sqrt())?.tanh()?.affine(0.5, 0.5)?
        }
        Activation::Mish => {
            // `tanh(softplus(x))`, in a form that cannot overflow.
            let rest = plain_sigmoid(input)?.affine(-1.0, 1.0)?.sqr()?;
            input * (rest.affine(-1.0, 1.0)? / (rest + 1.0)?)?
        }
        Activation::Softplus => {
            let above = (input * is_positive()?)?;
            ((input - (&above * 2.0)?)?.exp()? + 1.0)?.log()? + above
        }
    }
}

pub(crate) fn plain_sigmoid(input: &Tensor) -> Result<Tensor> {
    (input * 0.5)?.tanh()?.affine(0.5, 0.5)
}
