//! The two halves of Apollo's blocks: a transformer layer across the bands, and convolutional layers along time.

use candle_core::{Device, Result, Tensor, Var};
use consort_ops::{
    Activation::Silu, AttentionOptions, Initializer, LinearOptions, Traced, activate,
    depthwise_along_steps, grouped_linear, linear, self_attention,
};

use super::HEADS;
use crate::layers::{Conv, Linear, RmsNorm, rotary_frequencies};

const TAPS: usize = 7;
/// The positions in upstream's rotary tables.
const TABLE_ROWS: usize = 100;

pub(super) struct BandAttention {
    norms: [RmsNorm; 2],
    /// Gives each head's query, key and value in turn.
    to_qkv: Var,
    frequencies: Tensor,
    to_out: Linear,
    /// Gives the feed-forward network's gates, and then its values.
    widening: Var,
    narrowing: Linear,
}

impl BandAttention {
    pub(super) fn new(mut init: Initializer, dim: usize) -> Result<Self> {
        let frequencies = rotary_frequencies(dim / HEADS);
        let angles = (0..TABLE_ROWS).flat_map(|row| {
            frequencies.iter().flat_map(move |frequency| [row as f32 * frequency; 2])
        });
        let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape((TABLE_ROWS, ()))?;
        init.redundant("cos_freq", &angles.cos()?);
        init.redundant("sin_freq", &angles.sin()?);
        let mut pointwise = |name: &str, outputs, inputs| {
            init.layer_weight(&format!("{name}.weight"), &[outputs, inputs, 1])
        };
        Ok(Self {
            to_qkv: pointwise("weight", 3 * dim, dim)?,
            to_out: Linear { weight: pointwise("output", dim, dim)?, bias: None },
            widening: pointwise("MLP.1", 8 * dim, dim)?,
            narrowing: Linear { weight: pointwise("MLP_output", dim, 4 * dim)?, bias: None },
            norms: [
                RmsNorm::with_epsilon(init.scope("input_norm"), dim)?,
                RmsNorm::with_epsilon(init.scope("MLP.0"), dim)?,
            ],
            frequencies: Tensor::new(frequencies, init.device())?,
        })
    }

    /// Takes and gives `[sequences, bands, dim]`.
    pub(super) fn forward(&self, input: &Traced) -> Result<Traced> {
        let (tape, dim) = (input.tape(), input.dims()[2]);
        let to_qkv = tape
            .trace(&self.to_qkv)?
            .reshape(&[HEADS, 3, dim / HEADS * dim])?
            .permute(&[1, 0, 2])?
            .reshape(&[3 * dim, dim])?;
        let projected = grouped_linear(
            &self.norms[0].before_layer(input)?,
            &[&to_qkv],
            LinearOptions::default().allow_bf16(),
        )?;
        let mixed =
            self_attention(&projected, AttentionOptions::heads(HEADS).rotary(&self.frequencies))?;
        let x = self.to_out.forward_with(&mixed, LinearOptions::default().residual(input))?;
        drop((projected, mixed));

        let (normal, weight) =
            (self.norms[1].forward(&x)?, tape.trace(&self.widening)?.reshape(&[8 * dim, dim])?);
        let half = |index: usize| {
            activate(&linear(&normal, &weight.narrow(0, index * 4 * dim, 4 * dim)?)?, Silu)
        };
        // Upstream applies SiLU to both halves, and then to the gates again.
        let gates = activate(&half(0)?, Silu)?;
        self.narrowing.forward_with(&gates.mul(&half(1)?)?, LinearOptions::default().residual(&x))
    }
}

/// A residual layer along the second dimension of `[batch, frames, bands, dim]`, as in ConvNeXt.
pub(super) struct TimeLayer {
    depthwise: Conv,
    norm: RmsNorm,
    layers: [Linear; 2],
}

impl TimeLayer {
    pub(super) fn new(mut init: Initializer, dim: usize) -> Result<Self> {
        Ok(Self {
            depthwise: Conv::same(init.scope(0), &[dim, 1, TAPS])?,
            norm: RmsNorm::with_epsilon(init.scope(1), dim)?,
            layers: [
                Linear::of_dims(init.scope(2), &[4 * dim, dim, 1])?,
                Linear::of_dims(init.scope(4), &[dim, 4 * dim, 1])?,
            ],
        })
    }

    pub(super) fn forward(&self, input: &Traced) -> Result<Traced> {
        let (weight, bias) =
            (input.tape().trace(&self.depthwise.weight)?, self.depthwise.traced_bias(input)?);
        let smooth = depthwise_along_steps(input, &weight, bias.as_ref(), TAPS / 2)?;
        let hidden = self.layers[0].forward_hidden(&self.norm.before_layer(&smooth)?)?;
        self.layers[1]
            .forward_with(&hidden, LinearOptions::default().input_activation(Silu).residual(input))
    }
}
