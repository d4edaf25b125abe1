//! The selective scan of Mamba-2 (Dao and Gu, "Transformers are SSMs"): a linear recurrence whose input sets its decay.

use candle_core::{D, Result, Tensor};

use crate::{
    Traced,
    cpu::{scan::Scan, sequences::Sequences},
    gpu::{self, Family},
    kernels::{Engine, on},
    profile, refuse,
};

/// Options for [`selective_scan`].
#[derive(Clone, Copy, Debug)]
pub struct ScanOptions {
    state_size: usize,
    is_reversed: bool,
}

impl ScanOptions {
    /// A scan from the first step to the last, with this many state values for each feature.
    pub fn state_size(state_size: usize) -> Self {
        Self { state_size, is_reversed: false }
    }

    /// Whether the scan runs from the last step to the first.
    pub fn reversed(self, is_reversed: bool) -> Self {
        Self { is_reversed, ..self }
    }
}

/// Scans along the second dimension of `input` `[batch, steps, .., features]`, from a zero state, and in `f32` at any
/// [`Precision`](crate::Precision).
///
/// The features are each head's `x`, and then the `B` and `C` of `state_size` values that all heads share. With a head's
/// `Δ` from `step_sizes` `[batch, steps, .., heads]`, and its `A` and `D` from `rates` and `skips` `[heads]`, each step
/// sets `state = exp(Δ A) state + Δ outer(x, B)`, and gives `state · C + D x`. `Δ A` must not be positive.
pub fn selective_scan(
    input: &Traced,
    step_sizes: &Traced,
    [rates, skips]: [&Traced; 2],
    ScanOptions { state_size, is_reversed }: ScanOptions,
) -> Result<Traced> {
    let (heads, leading) = (rates.value.dims1()?, &input.dims()[..input.dims().len().max(1) - 1]);
    let scan = Sequences::of(input.dims()).and_then(|shape| {
        let width = shape.features.checked_sub(2 * state_size)?;
        let size = width
            .checked_div(heads)
            .filter(|size| size * heads == width && size * state_size * shape.len > 0)?;
        let fits = skips.dims() == [heads] && step_sizes.dims() == [leading, &[heads]].concat();
        fits.then_some(Scan { shape, heads, size, state_size, is_reversed })
    });
    let Some(scan) = scan else {
        refuse!(
            "selective_scan: {input:?} does not fit {step_sizes:?}, {rates:?}, {skips:?} and states of {state_size}"
        );
    };
    let (inputs, dims) = ([input, step_sizes, rates, skips], [leading, &[scan.width()]].concat());
    let _timer = profile::time("selective_scan", input.dims());
    let engine = Engine::of(Family::Scan, &inputs.map(|input| &input.value))?;
    let Some(engine) =
        engine.filter(|engine| matches!(engine, Engine::Cpu(_)) || gpu::ops::scan::takes(scan))
    else {
        return input.tape().candle(inputs, |inputs| plain(scan, inputs)?.reshape(dims));
    };
    let operands = inputs.map(Traced::detach);
    let output = on!(engine, scan::forward(scan, &operands))?.reshape(dims)?;
    let ([_, step_sizes, rates, skips], kept) = (operands, input.kept());
    input.tape().record(&inputs, output, move |gradient, _| {
        let operands = [kept.value()?, step_sizes, rates, skips];
        Ok(on!(engine, scan::backward(scan, &operands, gradient))?.map(Some).into())
    })
}

fn plain(scan: Scan, [input, step_sizes, rates, skips]: [&Tensor; 4]) -> Result<Tensor> {
    let Scan { shape: Sequences { outer, len, .. }, heads, size, state_size, is_reversed } = scan;
    let count = scan.shape.count();
    let mut state = Tensor::zeros((count, heads, size, state_size), input.dtype(), input.device())?;
    let mut outputs = Vec::new();
    for turn in 0..len {
        let step = if is_reversed { len - 1 - turn } else { turn };
        let features = input.narrow(1, step, 1)?.reshape((count, ()))?;
        let x = features.narrow(1, 0, scan.width())?.reshape((count, heads, size, 1))?;
        let [b, c] = [0, 1].map(|index| {
            features
                .narrow(1, scan.width() + index * state_size, state_size)?
                .reshape((count, 1, 1, state_size))
        });
        let delta = step_sizes.narrow(1, step, 1)?.reshape((count, heads, 1, 1))?;
        let decay = delta.broadcast_mul(&rates.reshape((heads, 1, 1))?)?.exp()?;
        state = (state.broadcast_mul(&decay)? + x.broadcast_mul(&delta)?.broadcast_mul(&b?)?)?;
        let direct = x.broadcast_mul(&skips.reshape((heads, 1, 1))?)?;
        outputs.push(
            (state.broadcast_mul(&c?)?.sum_keepdim(D::Minus1)? + direct)?.reshape((outer, ()))?,
        );
    }
    if is_reversed {
        outputs.reverse();
    }
    Tensor::stack(&outputs, 1)
}
