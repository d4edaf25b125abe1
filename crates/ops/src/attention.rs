//! Multi-head attention, with rotary embedding, gates and dropout.

use candle_core::{D, DType, Result, Tensor};

use crate::{
    Dropout, Traced,
    activation::plain_sigmoid,
    bf16::round_and_keep,
    cpu::{
        attention::{Attention, Bias, Rotary, Shape},
        dropout::Masks,
        sequences::Sequences,
    },
    dropout::plain_mask,
    gpu::{self, Family, Gpu, ops::fused_attention},
    kernels::fast_path,
    profile, refuse,
};

/// Options for [`self_attention`], [`cross_attention`] and [`relative_attention`].
#[derive(Clone, Copy, Debug)]
pub struct AttentionOptions<'a> {
    pub(crate) heads: usize,
    pub(crate) is_gated: bool,
    pub(crate) rotary: Option<&'a Tensor>,
    pub(crate) dropout: Dropout,
    pub(crate) key_counts: Option<&'a [usize]>,
    /// The size of a head's values in self-attention. Only the CPU's kernels take one that differs from its keys'.
    pub(crate) value_size: Option<usize>,
}

impl<'a> AttentionOptions<'a> {
    /// Attention with this many heads, and no gates, rotary embedding, padding mask or dropout.
    pub fn heads(heads: usize) -> Self {
        Self {
            heads,
            is_gated: false,
            rotary: None,
            dropout: Dropout::default(),
            key_counts: None,
            value_size: None,
        }
    }

    /// Whether the query input ends in one gate logit per head, whose sigmoid scales that head's output.
    pub fn gated(self, is_gated: bool) -> Self {
        Self { is_gated, ..self }
    }

    /// Rotary position embedding: rotates query and key features `2i` and `2i + 1` by
    /// `position * frequencies[i]` radians. `frequencies` is `[head size / 2]`.
    pub fn rotary(self, frequencies: &'a Tensor) -> Self {
        Self { rotary: Some(frequencies), ..self }
    }

    /// The key padding mask, as the number of valid keys in each example. Later positions are padding.
    pub fn key_counts(self, counts: &'a [usize]) -> Self {
        Self { key_counts: Some(counts), ..self }
    }

    /// Dropout on the attention weights; none by default.
    pub fn dropout(self, dropout: Dropout) -> Self {
        Self { dropout, ..self }
    }
}

/// Self-attention along the second dimension of `input` `[batch, steps, .., features]`, whose
/// features are the concatenated queries, keys and values. The scores are never stored. The result
/// is `bfloat16` only if the input is; see [`allow_bf16`](crate::LinearOptions::allow_bf16).
pub fn self_attention(input: &Traced, options: AttentionOptions) -> Result<Traced> {
    attend(input, None, options)
}

/// Like [`self_attention`], but the features of `context`, which may have any length, are the keys and values.
pub fn cross_attention(
    queries: &Traced,
    context: &Traced,
    options: AttentionOptions,
) -> Result<Traced> {
    attend(queries, Some(context), options)
}

/// Like [`self_attention`] on `[batch, steps, features]`, with a relative position bias added to the scores.
///
/// The bias is `factors[example, query, head] * by_offset[head, steps - 1 + key - query]`, with
/// `factors` `[batch, steps, heads]` and `by_offset` `[heads, 2 * steps - 1]`. Only CPU inference has a
/// fused kernel; otherwise the scores are stored. Rotary embedding is not supported.
pub fn relative_attention(
    input: &Traced,
    by_offset: &Traced,
    factors: &Traced,
    options: AttentionOptions,
) -> Result<Traced> {
    let (batch, steps, _) = input.value.dims3()?;
    let fits = |shape: &Shape| {
        options.rotary.is_none()
            && by_offset.dims() == [shape.heads, 2 * steps - 1]
            && factors.dims() == [batch, steps, shape.heads]
    };
    let Some(shape) = shape_of(input.dims(), None, options).filter(fits) else {
        refuse!(
            "relative_attention: {input:?} does not fit {by_offset:?}, {factors:?}, {options:?}"
        );
    };
    let (tape, inputs, dims) =
        (input.tape(), [input, by_offset, factors], [batch, steps, shape.width()]);
    let _timer =
        profile::time_products("attention", input.dims(), 2 * batch * steps * steps * dims[2]);
    let masks = options.dropout.masks(tape, batch * shape.heads)?;
    let key_counts = options.key_counts.map(<[usize]>::to_vec);
    let isa = fast_path(&inputs.map(|it| &it.value));
    let Some(isa) = isa.filter(|_| !inputs.iter().any(|it| it.needs_gradient())) else {
        return tape.candle(inputs, |[input, by_offset, factors]| {
            let offsets = (0..steps * steps).map(|at| (steps - 1 + at % steps - at / steps) as u32);
            let terms = (by_offset.contiguous()?)
                .index_select(&Tensor::from_iter(offsets, input.device())?, 1)?
                .reshape(((), steps, steps))?;
            let bias = factors.t()?.unsqueeze(3)?.broadcast_mul(&terms)?.flatten_to(1)?;
            plain(shape, [input; 2], None, masks, key_counts, Some(bias))?.reshape(&dims)
        });
    };
    let bias = Bias { by_offset: by_offset.detach(), factors: factors.detach() };
    let attention = Attention {
        isa,
        shape,
        rotary: None,
        masks,
        key_counts,
        input: input.detach(),
        context: None,
    };
    Ok(tape.constant(attention.forward(Some(&bias))?.0.reshape(&dims)?))
}

fn attend(input: &Traced, context: Option<&Traced>, options: AttentionOptions) -> Result<Traced> {
    let other = context.unwrap_or(input);
    let Some(shape) = shape_of(input.dims(), context.map(Traced::dims), options) else {
        let (queries, keys) = (input.dims(), other.dims());
        refuse!("attention from {queries:?} to {keys:?} does not fit {options:?}");
    };
    let (planes, width) = (shape.queries.count() * shape.heads, shape.heads * shape.value_size);
    let multiply_adds = shape.queries.rows() * shape.context.len * (shape.width() + width);
    let _timer = profile::time_products("attention", input.dims(), multiply_adds);
    let (tape, steps) = (input.tape(), shape.queries.len.max(shape.context.len));
    let masks = options.dropout.masks(tape, planes)?;
    let dims = [&input.dims()[..input.dims().len() - 1], &[width]].concat();
    let key_counts = options.key_counts.map(<[usize]>::to_vec);
    let inputs = Vec::from_iter([input].into_iter().chain(context));
    let values = [&input.value, &other.value];
    if fused_attention::takes(shape)
        && let Some(gpu) = Gpu::of(Family::FusedAttention, &values)?
    {
        return fused_attention::attend(
            gpu,
            &inputs,
            shape,
            (options.rotary, masks, key_counts),
            &dims,
        );
    } else if inputs.iter().any(|input| input.is_bf16_on_gpu()) {
        return attend(
            &input.to_f32()?,
            context.map(Traced::to_f32).transpose()?.as_ref(),
            options,
        );
    } else if let Some(gpu) = Gpu::of(Family::Attention, &values)? {
        return gpu::ops::attention::attend(
            gpu,
            &inputs,
            shape,
            (options.rotary, masks, key_counts),
            &dims,
        );
    }
    let frequencies = options.rotary.map(|it| it.detach().to_dtype(DType::F32)?.to_vec1());
    let rotary = frequencies.transpose()?.map(|frequencies| Rotary::new(&frequencies, steps));

    let Some(isa) = fast_path(&[&input.value, &other.value]) else {
        let plain = |inputs: [&Tensor; 2]| {
            plain(shape, inputs, rotary, masks, key_counts, None)?.reshape(dims)
        };
        return tape.candle([input, other], plain);
    };
    let kept = (input.kept(), context.map(Traced::kept));
    let (input, context) = (input.detach(), context.map(Traced::detach));
    let attention = Attention { isa, shape, rotary, masks, key_counts, input, context };
    let (output, log_sums) = attention.forward(None)?;
    let is_needed = inputs.iter().any(|input| input.needs_gradient());
    let (output, kept_output) = round_and_keep(output.reshape(dims)?, is_needed)?;
    let (Attention { rotary, masks, key_counts, .. }, again) = (attention, kept_output.clone());
    let output = tape.record(&inputs, output, move |gradient, _| {
        let (input, context) = (kept.0.value()?, kept.1.map(|kept| kept.value()).transpose()?);
        let attention = Attention { isa, shape, rotary, masks, key_counts, input, context };
        Ok(attention
            .backward(&kept_output.value()?, &log_sums, gradient)?
            .into_iter()
            .map(Some)
            .collect())
    })?;
    Ok(output.remade_by(move || again.value()))
}

fn shape_of(
    input: &[usize],
    context: Option<&[usize]>,
    options: AttentionOptions,
) -> Option<Shape> {
    let AttentionOptions { heads, is_gated, rotary, key_counts, value_size, .. } = options;
    let queries = Sequences::of(input)?;
    let parts = if context.is_some() { 1 } else { 3 - usize::from(value_size.is_some()) };
    let features =
        queries.features.checked_sub(heads * (usize::from(is_gated) + value_size.unwrap_or(0)))?;
    let size =
        features.checked_div(parts * heads).filter(|size| size * parts * heads == features)?;
    let (context, first_key) = match context {
        None => (queries, heads * size),
        Some(dims) => (Sequences::of(dims).filter(|it| it.features == 2 * features)?, 0),
    };
    let fits = (context.outer, context.inner) == (queries.outer, queries.inner)
        && size * context.len > 0
        && key_counts.is_none_or(|lens| {
            lens.len() == context.outer && lens.iter().all(|it| (1..=context.len).contains(it))
        })
        && rotary.is_none_or(|frequencies| size % 2 == 0 && frequencies.dims() == [size / 2]);
    fits.then_some(Shape {
        queries,
        context,
        heads,
        size,
        value_size: value_size.unwrap_or(size),
        first_key,
        is_gated,
    })
}

fn plain(
    shape: Shape,
    [input, context]: [&Tensor; 2],
    rotary: Option<Rotary>,
    masks: Option<Masks>,
    key_counts: Option<Vec<usize>>,
    bias: Option<Tensor>,
) -> Result<Tensor> {
    let Shape { queries: from, context: to, heads, size, first_key, is_gated, .. } = shape;
    // Extracts the queries, keys, values or gates as `[sequences * heads, steps, size]`.
    let part = |source: &Tensor, layout: Sequences, first: usize, size: usize| {
        (source.narrow(D::Minus1, first, heads * size)?)
            .reshape((layout.outer, layout.len, layout.inner * heads, size))?
            .transpose(1, 2)?
            .reshape(((), layout.len, size))
    };
    let rotated = |part: Tensor| {
        let Some(Rotary { cosines, sines }) = &rotary else { return Ok(part) };
        let steps = part.dim(1)?;
        let table = |values: &[f32]| {
            Tensor::from_slice(&values[..steps * size], (steps, size), part.device())?
                .to_dtype(part.dtype())
        };
        let neighbours = Tensor::from_iter((0..size as u32).map(|index| index ^ 1), part.device())?;
        let swapped = part.contiguous()?.index_select(&neighbours, 2)?;
        part.broadcast_mul(&table(cosines)?)? + swapped.broadcast_mul(&table(sines)?)?
    };
    let queries = rotated(part(input, from, 0, size)?)?.contiguous()?;
    let keys = rotated(part(context, to, first_key, size)?)?.t()?.contiguous()?;
    let mut scores = (queries.matmul(&keys)? / (size as f64).sqrt())?;
    if let Some(bias) = bias {
        scores = (scores + bias)?;
    }
    if let Some(counts) = key_counts {
        let mask = |count| (0..to.len).map(move |key| if key < count { 0.0 } else { f32::MIN });
        let padding = Tensor::from_iter(counts.into_iter().flat_map(mask), scores.device())?;
        let padding = padding.to_dtype(scores.dtype())?.reshape((to.outer, 1, to.len))?;
        scores = scores
            .reshape((to.outer, (), to.len))?
            .broadcast_add(&padding)?
            .reshape(scores.shape())?;
    }
    let mut weights = plain_softmax(&scores)?;
    if let Some(masks) = masks {
        weights = (&weights * plain_mask(&masks, &weights)?)?;
    }
    let values = part(context, to, first_key + shape.width(), size)?;
    let mut output = weights.matmul(&values.contiguous()?)?;
    if is_gated {
        let gates = part(input, from, from.features - heads, 1)?;
        output = output.broadcast_mul(&plain_sigmoid(&gates)?)?;
    }
    output.reshape((from.outer, (), from.len, size))?.transpose(1, 2)?.contiguous()
}

/// The softmax over the last dimension, in Candle's differentiable ops.
pub fn plain_softmax(scores: &Tensor) -> Result<Tensor> {
    let exps = scores.broadcast_sub(&scores.detach().max_keepdim(D::Minus1)?)?.exp()?;
    exps.broadcast_div(&exps.sum_keepdim(D::Minus1)?)
}
