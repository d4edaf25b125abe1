//! The RoFormers' transformers, along the second dimension of `[batch, steps, .., features]`.

use std::{cell::OnceCell, f64::consts::TAU};

use candle_core::{D, Result, Tensor, Var};
use consort_ops::{
    Activation, AttentionOptions, Dropout, Initializer, LinearOptions, Traced, dropout,
    grouped_linear, plain_softmax, polar_attention, self_attention,
};

use super::{Linear, RmsNorm};

#[derive(Clone, Copy)]
pub(crate) struct TransformerSizes {
    pub(crate) dim: usize,
    pub(crate) heads: usize,
    pub(crate) dim_head: usize,
    /// The hidden size of the feed-forward networks, as a multiple of `dim`.
    pub(crate) ff_mult: usize,
    pub(crate) attn_dropout: f64,
    pub(crate) ff_dropout: f64,
}

/// How attention tells the steps apart.
#[derive(Clone, Copy)]
pub(crate) enum Positions<'a> {
    /// The rotary embedding, of this many of each head's features.
    Rotary(usize),
    /// The polar embedding. The first layer creates its frequencies and offsets, and the others share them.
    Polar(&'a OnceCell<[Var; 2]>),
    /// Attention is between features, each a vector over the steps. Upstream calls it linear attention.
    AsFeatures,
}

/// The usual frequencies of a rotary embedding of `size` features.
pub(crate) fn rotary_frequencies(size: usize) -> Vec<f32> {
    (0..size / 2).map(|pair| 10_000f32.powf((2 * pair) as f32 / size as f32).recip()).collect()
}

pub(crate) struct Transformer {
    layers: Vec<(Attention, FeedForward)>,
    norm: Option<RmsNorm>,
}

impl Transformer {
    pub(crate) fn new(
        mut init: Initializer,
        sizes: TransformerSizes,
        positions: Positions,
        depth: usize,
        has_norm: bool,
    ) -> Result<Self> {
        let layer = |index| {
            let mut init = init.scope(format!("layers.{index}"));
            let attention = Attention::new(init.scope(0), sizes, positions)?;
            Ok((attention, FeedForward::new(init.scope("1.net"), sizes)?))
        };
        let layers = (0..depth).map(layer).collect::<Result<_>>()?;
        let norm = has_norm.then(|| RmsNorm::new(init.scope("norm"), sizes.dim)).transpose()?;
        Ok(Self { layers, norm })
    }

    pub(crate) fn forward(&self, input: &Traced) -> Result<Traced> {
        let mut x = input.clone();
        for (attention, feed_forward) in &self.layers {
            x = feed_forward.forward(&attention.forward(&x)?)?;
        }
        self.norm.as_ref().map_or(Ok(x.clone()), |norm| norm.forward(&x))
    }
}

/// A residual feed-forward network.
pub(crate) struct FeedForward {
    norm: RmsNorm,
    layers: [Linear; 2],
    dropouts: [Dropout; 2],
}

impl FeedForward {
    pub(crate) fn new(mut init: Initializer, sizes: TransformerSizes) -> Result<Self> {
        let (dim, hidden) = (sizes.dim, sizes.ff_mult * sizes.dim);
        Ok(Self {
            norm: RmsNorm::new(init.scope(0), dim)?,
            layers: [
                Linear::new(init.scope(1), dim, hidden)?,
                Linear::new(init.scope(4), hidden, dim)?,
            ],
            dropouts: ["3", "5"].map(|name| init.dropout(name, sizes.ff_dropout)),
        })
    }

    fn forward(&self, input: &Traced) -> Result<Traced> {
        self.forward_with(input, |var| input.tape().trace(var))
    }

    /// Adds half of the network's output to `input`.
    pub(crate) fn forward_halved(&self, input: &Traced) -> Result<Traced> {
        self.forward_with(input, |var| input.tape().trace(var)?.times(0.5))
    }

    /// `trace` gives the second layer's parameters.
    fn forward_with(
        &self,
        input: &Traced,
        trace: impl Fn(&Var) -> Result<Traced>,
    ) -> Result<Traced> {
        let hidden = self.layers[0].forward_hidden(&self.norm.before_layer(input)?)?;
        let (weight, bias) =
            (trace(&self.layers[1].weight)?, self.layers[1].bias.as_ref().map(&trace).transpose()?);
        let options = LinearOptions::default()
            .input_activation(Activation::Gelu)
            .input_dropout(self.dropouts[0]);
        grouped_linear(
            &hidden,
            &[&weight],
            options.bias(bias.as_ref()).dropout(self.dropouts[1]).residual(input),
        )
    }
}

/// A residual attention layer.
pub(crate) struct Attention {
    norm: RmsNorm,
    to_qkv: Linear,
    mixing: Mixing,
    to_out: Linear,
    sizes: TransformerSizes,
    /// Dropout of the attention weights, and of the output.
    dropouts: [Dropout; 2],
}

enum Mixing {
    /// The embedding is polar if it has offsets, and otherwise rotary.
    Steps {
        to_gates: Linear,
        frequencies: Var,
        offsets: Option<Var>,
    },
    Features {
        temperature: Var,
    },
}

impl Attention {
    pub(crate) fn new(
        mut init: Initializer,
        sizes: TransformerSizes,
        positions: Positions,
    ) -> Result<Self> {
        let TransformerSizes { dim, heads, dim_head, attn_dropout: rate, .. } = sizes;
        let embedding = match positions {
            Positions::Rotary(size) => {
                let frequencies = Tensor::new(rotary_frequencies(size), init.device())?;
                Some((init.buffer("rotary_embed.freqs", &frequencies)?, None))
            }
            Positions::Polar(shared) => {
                let [frequencies, offsets] =
                    polar_embedding(init.scope("pope_embed"), sizes, shared)?;
                Some((frequencies, Some(offsets)))
            }
            Positions::AsFeatures => None,
        };
        let (mixing, [qkv_name, out_name], out_rate) = match embedding {
            Some((frequencies, offsets)) => {
                let to_gates = Linear::new(init.scope("to_gates"), dim, heads)?;
                (Mixing::Steps { to_gates, frequencies, offsets }, ["to_qkv", "to_out.0"], rate)
            }
            None => {
                let temperature = init.constant("temperature", &[heads, 1, 1], 1.0)?;
                (Mixing::Features { temperature }, ["to_qkv.0", "to_out.1"], 0.0)
            }
        };
        Ok(Self {
            norm: RmsNorm::new(init.scope("norm"), dim)?,
            to_qkv: Linear::without_bias(init.scope(qkv_name), dim, 3 * heads * dim_head)?,
            mixing,
            to_out: Linear::without_bias(init.scope(out_name), heads * dim_head, dim)?,
            sizes,
            dropouts: [init.dropout("attend", rate), init.dropout("to_out", out_rate)],
        })
    }

    pub(crate) fn forward(&self, input: &Traced) -> Result<Traced> {
        let (tape, normal) = (input.tape(), self.norm.before_layer(input)?);
        let mixed = match &self.mixing {
            Mixing::Steps { to_gates, frequencies, offsets } => {
                // One matrix product computes the queries, keys and values, followed by the gates.
                let weights = [tape.trace(&self.to_qkv.weight)?, tape.trace(&to_gates.weight)?];
                let before = weights[0].dims()[0];
                let bias = to_gates.bias.as_ref().map(|bias| tape.trace(bias)?.pad(0, before, 0));
                let (weight, bias) = (Traced::concat(&weights.each_ref(), 0)?, bias.transpose()?);
                let options = LinearOptions::default().bias(bias.as_ref()).allow_bf16();
                self.mix_steps(
                    &grouped_linear(&normal, &[&weight], options)?,
                    frequencies,
                    offsets.as_ref(),
                )?
            }
            Mixing::Features { temperature } => {
                self.mix_features(&self.to_qkv.forward(&normal)?, &tape.trace(temperature)?)?
            }
        };
        self.to_out.forward_with(
            &mixed,
            LinearOptions::default().dropout(self.dropouts[1]).residual(input),
        )
    }

    fn mix_steps(
        &self,
        projected: &Traced,
        frequencies: &Var,
        offsets: Option<&Var>,
    ) -> Result<Traced> {
        let options = AttentionOptions::heads(self.sizes.heads).gated(true);
        let Some(offsets) = offsets else {
            // Features beyond the embedding's have a frequency of zero.
            let unrotated = self.sizes.dim_head / 2 - frequencies.elem_count();
            let frequencies = frequencies.as_detached_tensor().pad_with_zeros(0, 0, unrotated)?;
            return self_attention(
                projected,
                options.rotary(&frequencies).dropout(self.dropouts[0]),
            );
        };
        // Candle's own `clamp` would halve the gradient at the bound, where the offsets start.
        let offsets = projected.tape().trace(offsets)?.map(|offsets| {
            let clamped = offsets.detach().clamp(-TAU, 0.0)?;
            clamped.eq(&offsets.detach())?.where_cond(offsets, &clamped)
        })?;
        // As upstream, this drops no attention weights.
        polar_attention(projected, frequencies, &offsets, options)
    }

    /// Attention between the features of each head, where each feature is a vector over the steps.
    fn mix_features(&self, projected: &Traced, temperature: &Traced) -> Result<Traced> {
        const SCALE: f64 = 8.0;
        let (batch, steps, features) = candle_core::Shape::from(projected.dims()).dims3()?;
        let (tape, size) = (projected.tape(), features / 3 / self.sizes.heads);
        let parts = projected
            .reshape(&[batch, steps, 3 * self.sizes.heads, size])?
            .permute(&[0, 2, 3, 1])?;
        let [queries, keys, values] =
            [0, 1, 2].map(|part| parts.narrow(1, part * self.sizes.heads, self.sizes.heads));
        let weights =
            tape.candle([&queries?, &keys?, temperature], |[queries, keys, temperature]| {
                let unit = |x: &Tensor| {
                    x.broadcast_div(&(x.sqr()?.sum_keepdim(D::Minus1)? + 1e-24)?.sqrt()?)
                };
                let scores = unit(queries)?.matmul(&unit(keys)?.t()?)?;
                plain_softmax(&scores.broadcast_mul(&(temperature.exp()? * SCALE)?)?)
            })?;
        let weights = dropout(&weights, self.dropouts[0])?;
        let mixed =
            tape.candle([&weights, &values?], |[weights, values]| weights.matmul(values))?;
        mixed.permute(&[0, 3, 1, 2])?.reshape(&[batch, steps, features / 3])
    }
}

fn polar_embedding(
    mut init: Initializer,
    sizes: TransformerSizes,
    shared: &OnceCell<[Var; 2]>,
) -> Result<[Var; 2]> {
    if let Some([frequencies, offsets]) = shared.get() {
        init.redundant("inv_freqs", frequencies);
        init.redundant("bias", offsets);
        return Ok([frequencies.clone(), offsets.clone()]);
    }
    let frequencies = Tensor::new(rotary_frequencies(2 * sizes.dim_head), init.device())?;
    let embedding = [
        init.buffer("inv_freqs", &frequencies)?,
        init.constant("bias", &[sizes.heads, sizes.dim_head], 0.0)?,
    ];
    Ok(shared.get_or_init(|| embedding).clone())
}
