//! Layer norm and RMS norm, for tensors whose last dimension holds the features.

use candle_core::{D, Result, Tensor};

use crate::{
    NormOptions, Traced, activate,
    cpu::layer_norm::{LayerNorm, Pools},
    gpu::{self, Family, Gpu},
    kernels::fast_path,
    profile, refuse,
};

/// Normalises `input` `[.., features]` over all its dimensions from `first_dim` on, then scales
/// it by `weight` and shifts it by `bias`, both `[features]`.
///
/// If `first_dim` is the last dimension, this is PyTorch's `LayerNorm`. If it is 1, this is a
/// channels-last `GroupNorm` with one group.
pub fn layer_norm(
    input: &Traced,
    first_dim: usize,
    weight: &Traced,
    bias: &Traced,
    options: NormOptions,
) -> Result<Traced> {
    let features = input.value.dim(D::Minus1)?;
    let between = input.dims().get(first_dim..input.dims().len() - 1);
    let Some(between) = between.filter(|_| [weight.dims(), bias.dims()] == [[features]; 2]) else {
        refuse!(
            "layer_norm from dimension {first_dim}: {input:?} does not fit {weight:?}, {bias:?}"
        );
    };
    let pools = Pools { rows: between.iter().product(), widths: vec![features] };
    normalise(input, pools, weight, Some(bias), options)
}

/// RMS norm of `input` `[.., features]`. The features are split into consecutive segments: segment `i`
/// is as long as `weights[i]`, is normalised on its own, and is scaled by `weights[i]`.
pub fn rms_norm(input: &Traced, weights: &[&Traced], options: NormOptions) -> Result<Traced> {
    normalise(
        input,
        segments("rms_norm", input, weights)?,
        &Traced::concat(weights, 0)?,
        None,
        options,
    )
}

/// Layer norm of each segment of the features on its own, with segments as in [`rms_norm`].
pub fn grouped_layer_norm(
    input: &Traced,
    weights: &[&Traced],
    biases: &[&Traced],
    options: NormOptions,
) -> Result<Traced> {
    let pools = segments("grouped_layer_norm", input, weights)?;
    if !weights.iter().map(|weight| weight.dims()).eq(biases.iter().map(|bias| bias.dims())) {
        refuse!("grouped_layer_norm: the biases {biases:?} do not fit the weights {weights:?}");
    }
    normalise(
        input,
        pools,
        &Traced::concat(weights, 0)?,
        Some(&Traced::concat(biases, 0)?),
        options,
    )
}

fn segments(op: &str, input: &Traced, weights: &[&Traced]) -> Result<Pools> {
    let widths = weights.iter().map(|weight| weight.value.dims1()).collect::<Result<Vec<_>>>()?;
    if widths.contains(&0) || widths.iter().sum::<usize>() != input.value.dim(D::Minus1)? {
        refuse!("{op}: {input:?} does not fit weights of lengths {widths:?}");
    }
    Ok(Pools { rows: 1, widths })
}

/// With a bias this is layer norm; without one it is RMS norm, which does not subtract the mean.
fn normalise(
    input: &Traced,
    pools: Pools,
    weight: &Traced,
    bias: Option<&Traced>,
    options @ NormOptions { epsilon, activation, .. }: NormOptions,
) -> Result<Traced> {
    let _timer = profile::time("layer_norm", input.dims());
    let (tape, inputs) = (input.tape(), Vec::from_iter([input, weight].into_iter().chain(bias)));
    let values = Vec::from_iter(inputs.iter().map(|it| &it.value));
    let output = if let Some(gpu) = Gpu::of(Family::LayerNorm, &values)? {
        gpu::ops::layer_norm::normalise(gpu, &inputs, &pools, options)?
    } else if let Some(isa) = fast_path(&values) {
        let (input, weight, bias) = (input.detach(), weight.detach(), bias.map(Traced::detach));
        let norm = LayerNorm { isa, pools, epsilon: epsilon as f32, input, weight, bias };
        let (output, moments) = norm.forward()?;
        let (norm, again) = (norm.clone(), norm);
        let backward = move |gradient: &Tensor, _: &[bool]| {
            Ok(norm.backward(&moments, gradient)?.map(Some).into())
        };
        tape.record(&inputs, output, backward)?.remade_by(move || Ok(again.forward()?.0))
    } else {
        tape.candle([input, weight, bias.unwrap_or(weight)], |[input, weight, shift]| {
            let scaled = plain(input, &pools, bias.is_some(), epsilon)?.broadcast_mul(weight)?;
            if bias.is_some() { scaled.broadcast_add(shift) } else { Ok(scaled) }
        })?
    };
    let output = activate(&output, activation)?;
    if options.allows_bf16 { output.rounded_if_emulating() } else { Ok(output) }
}

fn plain(input: &Tensor, pools: &Pools, is_centred: bool, epsilon: f64) -> Result<Tensor> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for &width in &pools.widths {
        let part = input.narrow(D::Minus1, start, width)?;
        let mut pool = part.reshape(((), pools.rows * width))?;
        if is_centred {
            pool = pool.broadcast_sub(&pool.mean_keepdim(1)?)?;
        }
        let deviation = (pool.sqr()?.mean_keepdim(1)? + epsilon)?.sqrt()?;
        parts.push(pool.broadcast_div(&deviation)?.reshape(part.shape())?);
        start += width;
    }
    Tensor::cat(&parts, D::Minus1)
}
