//! CPU kernels for activation functions, the GLU, and their derivatives.

use std::f32::consts::FRAC_1_SQRT_2;

use candle_core::{Result, Tensor};
use pulp::Simd;

use super::{
    Isa,
    buffer::{Output, fill_blocks, fill_rows, read, tensor},
    elementwise::TASK_LEN,
    for_each_row_piece,
    isa::vectorized,
    lanes::{Lanes, each_vector},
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
    pub(super) const IDENTITY: Self = Self { centre: 0.0, scale: 1.0, shift: 0.0 };

    #[inline(always)]
    pub(super) fn of<S: Simd>(self, x: Lanes<S>) -> Lanes<S> {
        (x - self.centre).mul_add(self.scale, self.shift)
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
            let (input, gradient) = (&input[start..], &gradient[start..]);
            vectorized!(isa, |simd| with_function!(activation, |function| {
                each_vector!(simd, block.len(), |at| {
                    at.store(block, at.load(gradient) * function.at(at.load(input)).1);
                });
            }));
        })
    })?;
    tensor(output, input.shape())
}

pub(crate) fn glu(isa: Isa, input: &Tensor, dim: usize) -> Result<Tensor> {
    let mut dims = input.dims().to_vec();
    dims[dim] /= 2;
    let half: usize = dims[dim..].iter().product();
    let output = read([input], |[input]| {
        fill_rows(input.len() / (2 * half), half, |row, columns, result| {
            let [values, gates] = [0, 1].map(|it| &input[(2 * row + it) * half..][columns.clone()]);
            vectorized!(isa, |simd| each_vector!(simd, result.len(), |at| {
                at.store(result, at.load(values) * at.load(gates).sigmoid());
            }));
        })
    })?;
    tensor(output, dims)
}

pub(crate) fn glu_backward(
    isa: Isa,
    input: &Tensor,
    dim: usize,
    gradient: &Tensor,
) -> Result<Tensor> {
    let half: usize = gradient.dims()[dim..].iter().product();
    let output = Output::new(input.elem_count());
    read([input, gradient], |[input, gradient]| {
        for_each_row_piece(gradient.len() / half, half, |row, columns| {
            let place = |part: usize| {
                let start = (2 * row + part) * half;
                start + columns.start..start + columns.end
            };
            let (values, gates) = (&input[place(0)], &input[place(1)]);
            let gradient = &gradient[row * half..][columns.clone()];
            // SAFETY: each call writes only its own columns of its row's values and gates.
            let [d_values, d_gates] = [0, 1].map(|part| unsafe { output.slice(place(part)) });
            vectorized!(isa, |simd| each_vector!(simd, columns.len(), |at| {
                let gate = at.load(gates).sigmoid();
                let passed = at.load(gradient) * gate;
                at.store(d_values, passed);
                at.store(d_gates, passed * at.load(values) * gate.complement());
            }));
        });
    })?;
    // SAFETY: the calls above wrote the values and the gates of every row.
    tensor(unsafe { output.into_vec() }, input.shape())
}

/// Runs `$body` with `$function` bound to the [`Function`] for `$activation`. The match is outside
/// the loop, and the compiler drops whichever of the value and the derivative the loop does not use.
macro_rules! with_function {
    ($activation:expr, |$function:ident| $body:expr) => {{
        use $crate::{Activation as A, cpu::activation as functions};
        $crate::cpu::activation::with_function!(@arms $activation, $function, $body,
            A::Identity => functions::Identity,
            A::Relu => functions::Relu,
            A::LeakyRelu { slope } => functions::LeakyRelu(slope),
            A::Gelu => functions::Gelu,
            A::Elu { alpha } => functions::Elu(alpha),
            A::Tanh => functions::Tanh,
            A::Silu => functions::Silu,
            A::GeluTanh => functions::GeluTanh,
            A::Mish => functions::Mish,
            A::Softplus => functions::Softplus)
    }};
    (@arms $activation:expr, $function:ident, $body:expr, $($case:pat => $value:expr),*) => {
        match $activation {
            $($case => {
                let $function = $value;
                $body
            })*
        }
    };
}
pub(super) use with_function;

/// Fills `output` with `activation(affine(input))`.
pub(super) fn apply(
    isa: Isa,
    activation: Activation,
    affine: Affine,
    input: &[f32],
    output: &mut [f32],
) {
    let input = &input[..output.len()];
    vectorized!(isa, |simd| with_function!(activation, |function| {
        // A local copy stays in registers.
        let local = affine;
        each_vector!(simd, output.len(), |at| {
            at.store(output, function.at(local.of(at.load(input))).0);
        })
    }))
}

pub(super) trait Function: Copy {
    /// The function's value and derivative at `x`.
    fn at<S: Simd>(self, x: Lanes<S>) -> (Lanes<S>, Lanes<S>);
}

macro_rules! function {
    ($(#[$doc:meta])* $name:ident $(($field:ty))?, |$this:ident, $x:ident| $body:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(super) struct $name $((pub(super) $field))?;

        impl Function for $name {
            #[inline(always)]
            fn at<S: Simd>($this, $x: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
                $body
            }
        }
    };
}

function!(Identity, |self, x| (x, x.splat(1.0)));

function!(Relu, |self, x| (x.if_at_most(0.0, 0.0, x), x.if_at_most(0.0, 0.0, 1.0)));

function!(LeakyRelu(f32), |self, x| {
    let slope = x.if_at_most(0.0, self.0, 1.0);
    (x * slope, slope)
});

function!(Elu(f32), |self, x| {
    let slope = x.exp_of_negative() * self.0;
    (x.if_at_most(0.0, slope - self.0, x), x.if_at_most(0.0, slope, 1.0))
});

function!(
    /// The normal CDF uses Abramowitz and Stegun 7.1.26 (absolute error below 1e-7). That formula's
    /// `exp(-x^2 / 2)` is reused for the normal density in the derivative.
    Gelu,
    |self, x| {
        const DENSITY_AT_ZERO: f32 = 0.398_942_3;
        const SERIES: [f32; 5] = [0.127_414_8, -0.142_248_37, 0.710_706_9, -0.726_576, 0.530_702_7];
        let gaussian = (x * x * -0.5).exp_of_negative();
        let t = x.splat(1.0) / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
        let tail = gaussian * t * t.polynomial(SERIES);
        let below = x.if_at_most(0.0, tail, tail.complement());
        (x * below, (x * gaussian).mul_add(DENSITY_AT_ZERO, below))
    }
);

function!(Tanh, |self, x| {
    let value = x.tanh();
    (value, (value * value).complement())
});

function!(Silu, |self, x| {
    let gate = x.sigmoid();
    let value = x * gate;
    (value, value.mul_add(gate.complement(), gate))
});

function!(GeluTanh, |self, x| {
    const TERMS: [f32; 2] = [0.797_884_6, 0.035_677_407];
    let gate = (x * (x * x).mul_add(TERMS[1], TERMS[0])).tanh().mul_add(0.5, 0.5);
    let rise = (x * x).mul_add(6.0 * TERMS[1], 2.0 * TERMS[0]);
    (x * gate, (x * gate * gate.complement()).mul_add(rise, gate))
});

function!(Mish, |self, x| {
    let gate = x.sigmoid();
    let rest = gate.complement() * gate.complement();
    let factor = rest.complement() / (rest + 1.0);
    (x * factor, (x * gate).mul_add((factor * factor).complement(), factor))
});

function!(
    /// With `e = exp(-abs(x))`, `ln(1 + e)` is `2 atanh(e / (2 + e))`, whose series converges quickly.
    Softplus,
    |self, x| {
        const SERIES: [f32; 7] = [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0, 2.0 / 13.0];
        let small = (x.abs() * -1.0).exp_of_negative();
        let ratio = small / (small + 2.0);
        let value = ratio.mul_add((ratio * ratio).polynomial(SERIES), x.if_at_most(0.0, 0.0, x));
        (value, x.if_at_most(0.0, small, 1.0) / (small + 1.0))
    }
);
