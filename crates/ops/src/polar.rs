//! Attention with the polar position embedding (PoPE) of Gopalakrishnan and others, "Decoupling the 'What' and 'Where'
//! With Polar Coordinate Positional Embeddings".

use std::f64::consts::SQRT_2;

use candle_core::{D, DType, Result, Tensor};

use crate::{
    Activation, AttentionOptions, Traced, activation,
    cpu::{polar::Polar, sequences::Sequences},
    gpu::Family,
    kernels::{Engine, on},
    profile, refuse, self_attention,
};

/// Like [`self_attention`], with each feature `i` of a query or key turned into a complex number.
///
/// Its magnitude is the feature's softplus, and its phase is `position * frequencies[i]`, plus `offsets[head, i]` for a
/// key. `frequencies` is `[head size]`, and `offsets` is `[heads, head size]`.
pub fn polar_attention(
    input: &Traced,
    frequencies: &Tensor,
    offsets: &Traced,
    options: AttentionOptions,
) -> Result<Traced> {
    let (input, (heads, size)) = (input.to_f32_on_gpu()?, offsets.value.dims2()?);
    let gates = if options.is_gated { heads } else { 0 };
    let fits = |shape: &Sequences| {
        shape.features == 3 * heads * size + gates
            && (options.heads, frequencies.dims()) == (heads, &[size])
            && options.rotary.is_none()
    };
    let Some(shape) = Sequences::of(input.dims()).filter(fits) else {
        refuse!(
            "polar_attention: {input:?} does not fit {frequencies:?}, {offsets:?}, {options:?}"
        );
    };
    let engine = Engine::of(Family::Polar, &[&input.value, &offsets.value])?;
    // Only the CPU's attention takes values that are narrower than the keys. Elsewhere they are padded with zeros.
    let value_size = if matches!(engine, Some(Engine::Cpu(_))) { size } else { 2 * size };
    let polar = Polar { shape, heads, size, value_size, gates };
    let expanded = expand(engine, polar, [&input, offsets], frequencies.detach())?;
    let output =
        self_attention(&expanded, AttentionOptions { value_size: Some(value_size), ..options })?;
    if value_size == size {
        return Ok(output);
    }
    let dims = [&input.dims()[..input.dims().len() - 1], &[heads * size]].concat();
    let by_head = output.to_f32_on_gpu()?.reshape(&[shape.rows() * heads, value_size])?;
    by_head.narrow(1, 0, size)?.reshape(&dims)
}

/// Replaces each head's query and key with its real parts and then its imaginary parts.
fn expand(
    engine: Option<Engine>,
    polar: Polar,
    inputs: [&Traced; 2],
    frequencies: Tensor,
) -> Result<Traced> {
    let (tape, _timer) = (inputs[0].tape(), profile::time("polar", inputs[0].dims()));
    let dims =
        [&inputs[0].dims()[..inputs[0].dims().len() - 1], &[polar.output_features()]].concat();
    let Some(engine) = engine else {
        return tape.candle(inputs, |inputs| plain(polar, inputs, &frequencies)?.reshape(dims));
    };
    let operands = [inputs[0].detach(), inputs[1].detach(), frequencies];
    let kept = operands.clone();
    let forward = move || on!(engine, polar::expand(polar, &operands))?.reshape(&dims[..]);
    let output = tape.record(&inputs, forward()?, move |gradient, _| {
        Ok(on!(engine, polar::expand_backward(polar, &kept, gradient))?.map(Some).into())
    })?;
    Ok(output.remade_by(forward))
}

fn plain(polar: Polar, [input, offsets]: [&Tensor; 2], frequencies: &Tensor) -> Result<Tensor> {
    let Polar { shape: Sequences { outer, len, inner, .. }, heads, size, gates, .. } = polar;
    let part = |index: usize| {
        input
            .narrow(D::Minus1, index * heads * size, heads * size)?
            .reshape((outer, len, inner, heads, size))
    };
    let positions = Tensor::arange(0f32, len as f32, input.device())?.reshape((len, 1, 1, 1))?;
    let phases =
        positions.broadcast_mul(&frequencies.to_dtype(DType::F32)?)?.to_dtype(input.dtype())?;
    let complex = |part: Tensor, phases: &Tensor| {
        let magnitudes = activation::plain(&part, Activation::Softplus)?;
        Tensor::cat(
            &[magnitudes.broadcast_mul(&phases.cos()?)?, magnitudes.broadcast_mul(&phases.sin()?)?],
            4,
        )
    };
    // Attention will divide by the root of the doubled head size, which the queries' factor makes up for.
    let queries = (complex(part(0)?, &phases)? * SQRT_2)?;
    let keys = complex(part(1)?, &phases.broadcast_add(offsets)?)?;
    let mut parts = vec![queries, keys, part(2)?.pad_with_zeros(4, 0, size)?];
    if gates > 0 {
        parts.push(input.narrow(D::Minus1, 3 * heads * size, gates)?);
    }
    let rows = parts.iter().map(|part| part.reshape((polar.shape.rows(), ())));
    Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 1)
}
