//! Depthwise 1-D convolution: each channel has its own kernel.

use candle_core::{Result, Tensor};

use crate::{
    Traced,
    cpu::{depthwise_steps::Reach, sequences::Sequences},
    gpu::Family,
    kernels::{Engine, on},
    profile, refuse,
};

/// Convolves each channel of `input` `[batch, channels, steps]` with its row of `weight` `[channels, 1, taps]`,
/// and adds `bias`. `taps` must be odd, and the input is zero-padded to keep its length.
pub fn depthwise_conv1d(input: &Traced, weight: &Traced, bias: Option<&Traced>) -> Result<Traced> {
    let ((_, channels, steps), taps) = (input.value.dims3()?, weight.value.dim(2)?);
    if weight.dims() != [channels, 1, taps | 1] || bias.is_some_and(|it| it.dims() != [channels]) {
        refuse!("depthwise_conv1d: {input:?} does not fit {weight:?} and {bias:?}");
    }
    let _timer = profile::time("depthwise_conv", input.dims());
    let bias = &bias_or_zeros(bias, weight)?;
    let (tape, inputs) = (input.tape(), [input, weight, bias]);
    let Some(engine) = Engine::of(Family::Filter, &inputs.map(|it| &it.value))? else {
        return tape.candle(inputs, |[input, weight, bias]| {
            let padded = input.pad_with_zeros(2, taps / 2, taps / 2)?;
            (0..taps).try_fold(bias.unsqueeze(1)?, |sum: Tensor, tap| {
                let factors = weight.squeeze(1)?.narrow(1, tap, 1)?;
                padded.narrow(2, tap, steps)?.broadcast_mul(&factors)?.broadcast_add(&sum)
            })
        });
    };
    let (input, weight) = (input.detach(), weight.detach());
    let output = on!(engine, depthwise::convolve(&input, &weight, Some(&bias.value)))?;
    tape.record(&inputs, output, move |gradient, _| {
        let d_input = on!(engine, depthwise::convolve(gradient, &weight, None))?;
        let [d_weight, d_bias] = on!(engine, depthwise::weight_gradients(&input, gradient, taps))?;
        Ok([d_input, d_weight, d_bias].map(Some).into())
    })
}

/// Like [`depthwise_conv1d`] along the second dimension of `input` `[batch, steps, .., channels]`, for any number of
/// taps. Of the `taps - 1` steps of zero padding, `before` come before the input, and the rest after it.
pub fn depthwise_along_steps(
    input: &Traced,
    weight: &Traced,
    bias: Option<&Traced>,
    before: usize,
) -> Result<Traced> {
    let (taps, bias) = (weight.value.dim(2)?, &bias_or_zeros(bias, weight)?);
    let fits = |shape: &Sequences| {
        weight.dims() == [shape.features, 1, taps]
            && bias.dims() == [shape.features]
            && before < taps
    };
    let Some(shape) = Sequences::of(input.dims()).filter(fits) else {
        refuse!(
            "depthwise_along_steps: {input:?} does not fit {weight:?}, {bias:?} and padding {before}"
        );
    };
    let by_tap = weight.reshape(&[shape.features, taps])?.permute(&[1, 0])?;
    let _timer = profile::time("depthwise_conv", input.dims());
    let (tape, inputs) = (input.tape(), [input, &by_tap, bias]);
    let Some(engine) = Engine::of(Family::Filter, &inputs.map(|input| &input.value))? else {
        return tape.candle(inputs, |[input, by_tap, bias]| {
            let padded = input.pad_with_zeros(1, before, taps - 1 - before)?;
            (0..taps).try_fold(bias.clone(), |sum, tap| {
                padded
                    .narrow(1, tap, shape.len)?
                    .broadcast_mul(&by_tap.get(tap)?)?
                    .broadcast_add(&sum)
            })
        });
    };
    let (kept, by_tap, reach) = (input.kept(), by_tap.detach(), Reach { shape, taps, before });
    let output =
        on!(engine, depthwise_steps::convolve(reach, &input.value, &by_tap, Some(&bias.value)))?;
    tape.record(&inputs, output, move |gradient, _| {
        let sums = on!(engine, depthwise_steps::weight_gradients(reach, &kept.value()?, gradient))?;
        let d_input =
            on!(engine, depthwise_steps::convolve(reach.adjoint(), gradient, &by_tap, None))?;
        Ok([d_input, sums.narrow(0, 0, taps)?, sums.get(taps)?].map(Some).into())
    })
}

fn bias_or_zeros(bias: Option<&Traced>, weight: &Traced) -> Result<Traced> {
    let zeros =
        || weight.tape().trace(&Tensor::zeros(weight.dims()[0], weight.dtype(), weight.device())?);
    bias.cloned().map_or_else(zeros, Ok)
}
