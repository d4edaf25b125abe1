//! Activations as arithmetic without branches or library calls, so that loops over them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use candle_core::{Result, Tensor};

use super::{
    Isa,
    buffer::{fill_blocks, read, tensor},
    elementwise::TASK_LEN,
    isa::vectorized,
};
use crate::Activation;

/// The map `(x - centre) * scale + shift` that a norm applies before its activation.
#[derive(Clone, Copy)]
pub(super) struct Affine {
    pub(super) centre: f32,
    pub(super) scale: f32,
    pub(super) shift: f32,
}

impl Affine {
    const IDENTITY: Self = Self { centre: 0.0, scale: 1.0, shift: 0.0 };

    #[inline(always)]
    fn of(self, x: f32) -> f32 {
        (x - self.centre) * self.scale + self.shift
    }
}

pub(crate) fn forward(isa: Isa, activation: Activation, input: &Tensor) -> Result<Tensor> {
    let output = read([input], |[input]| {
        fill_blocks(input.len(), TASK_LEN, |start, block| {
            apply(isa, activation, Affine::IDENTITY, &input[start..], block);
        })
    })?;
    tensor(output, input.shape())
}

pub(crate) fn backward(
    isa: Isa,
    activation: Activation,
    input: &Tensor,
    gradient: &Tensor,
) -> Result<Tensor> {
    let output = read([input, gradient], |[input, gradient]| {
        fill_blocks(input.len(), TASK_LEN, |start, block| {
            chain(isa, activation, Affine::IDENTITY, &input[start..], &gradient[start..], block);
        })
    })?;
    tensor(output, input.shape())
}

/// Runs `$body` with `$function` giving the value and slope of `$activation`. The choice is made
/// outside the loop, and the compiler drops whichever of the two the loop does not use.
macro_rules! with_function {
    ($activation:expr, |$function:ident| $body:block) => {
        with_function!(@arms $activation, $function, $body,
            Activation::Identity => (identity, 0.0),
            Activation::Relu => (relu, 0.0),
            Activation::Gelu => (gelu, 0.0),
            Activation::Elu { alpha } => (elu, alpha))
    };
    (@arms $activation:expr, $function:ident, $body:block, $($case:pat => ($f:ident, $p:expr)),*) => {
        match $activation {
            $($case => {
                let $function = ($f, $p);
                $body
            })*
        }
    };
}

/// Fills `output` with the activation of the affine map of `input`.
pub(super) fn apply(
    isa: Isa,
    activation: Activation,
    affine: Affine,
    input: &[f32],
    output: &mut [f32],
) {
    vectorized!(isa, |_| with_function!(activation, |function| {
        let (affine, (function, parameter)) = (affine, function);
        for (y, &x) in output.iter_mut().zip(input) {
            *y = function(affine.of(x), parameter).0;
        }
    }))
}

/// Fills `output` with `gradient` times the activation's slope at the affine map of `input`.
pub(super) fn chain(
    isa: Isa,
    activation: Activation,
    affine: Affine,
    input: &[f32],
    gradient: &[f32],
    output: &mut [f32],
) {
    vectorized!(isa, |_| with_function!(activation, |function| {
        let (affine, (function, parameter)) = (affine, function);
        for ((chained, &x), &dy) in output.iter_mut().zip(input).zip(gradient) {
            *chained = dy * function(affine.of(x), parameter).1;
        }
    }))
}

#[inline(always)]
fn identity(x: f32, _: f32) -> (f32, f32) {
    (x, 1.0)
}

#[inline(always)]
fn relu(x: f32, _: f32) -> (f32, f32) {
    if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) }
}

#[inline(always)]
fn elu(x: f32, alpha: f32) -> (f32, f32) {
    let slope = alpha * exp_of_negative(x);
    if x <= 0.0 { (slope - alpha, slope) } else { (x, 1.0) }
}

/// Takes the normal distribution's tail from Abramowitz and Stegun 7.1.26 (error below 1e-7),
/// whose exponential is also the density that the slope needs.
#[inline(always)]
fn gelu(x: f32, _: f32) -> (f32, f32) {
    const DENSITY_AT_ZERO: f32 = 0.398_942_3;
    let bell = exp_of_negative(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = 0.710_706_9 + t * (-0.726_576 + t * 0.530_702_7);
    let tail = bell * t * (0.127_414_8 + t * (-0.142_248_37 + t * series));
    let below = if x < 0.0 { tail } else { 1.0 - tail };
    (x * below, below + x * bell * DENSITY_AT_ZERO)
}

/// `exp(x)` for `x` up to zero, as a power of two times a short series. Very small results are
/// zero, which keeps slow subnormal numbers out of the products that follow.
#[inline(always)]
fn exp_of_negative(x: f32) -> f32 {
    // Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    const FLOOR: f32 = -40.0;
    let clamped = if x > FLOOR { x } else { FLOOR };
    let rounded = clamped * LOG2_E + ROUNDER;
    let exponent = rounded - ROUNDER;
    let r = clamped - exponent * LN_2[0] - exponent * LN_2[1];
    let series = 1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0)));
    let value =
        (1.0 + r * (1.0 + r * (0.5 + r * series))) * f32::from_bits(rounded.to_bits() << 23);
    if x > FLOOR { value } else { 0.0 }
}
