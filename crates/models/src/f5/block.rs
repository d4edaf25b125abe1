//! F5-TTS's DiT block: attention and a feed-forward network, with adaptive layer norm conditioned on the flow time.

use candle_core::{Result, Tensor, Var};
use consort_ops::{
    Activation, AttentionOptions, Dropout, Initializer, LinearOptions, NormOptions, ScaleShift,
    Traced, dropout, layer_norm, rms_norm, scale_shift, self_attention,
};

use super::{F5Config, frames::Frames};
use crate::layers::Linear;

pub(super) struct Block {
    /// Projects the time embedding to a shift, a scale and a gate for each of the two residual branches.
    pub(super) modulation: Linear,
    /// The query, key and value projections.
    projections: [Linear; 3],
    /// The scales of the norms of the queries and the keys.
    qk_scales: Option<[Var; 2]>,
    out: Linear,
    feed_forward: [Linear; 2],
    /// Dropout after attention, and inside the feed-forward network.
    dropouts: [Dropout; 2],
    frequencies: Var,
    config: F5Config,
}

impl Block {
    pub(super) fn new(mut init: Initializer, config: &F5Config, frequencies: &Var) -> Result<Self> {
        let (dim, width, hidden) =
            (config.dim, config.heads * config.dim_head, config.ff_mult * config.dim);
        let [queries, keys, values] = ["q", "k", "v"]
            .map(|name| Linear::new(init.scope(format!("attn.to_{name}")), dim, width));
        let scales = config.qk_norm.map(|_| {
            ["q", "k"].map(|name| {
                init.constant(&format!("attn.{name}_norm.weight"), &[config.dim_head], 1.0)
            })
        });
        Ok(Self {
            qk_scales: scales.map(|[queries, keys]| Result::Ok([queries?, keys?])).transpose()?,
            modulation: Linear::zeroed(init.scope("attn_norm.linear"), dim, 6 * dim)?,
            projections: [queries?, keys?, values?],
            out: Linear::new(init.scope("attn.to_out.0"), width, dim)?,
            feed_forward: [
                Linear::new(init.scope("ff.ff.0.0"), dim, hidden)?,
                Linear::new(init.scope("ff.ff.2"), hidden, dim)?,
            ],
            dropouts: ["attn.to_out.1", "ff.ff.1"].map(|name| init.dropout(name, config.dropout)),
            frequencies: frequencies.clone(),
            config: config.clone(),
        })
    }

    /// `modulation` is `[clips, 6 * dim]`, or has one row for all clips.
    pub(super) fn forward(
        &self,
        input: &Traced,
        modulation: &Traced,
        frames: &Frames,
    ) -> Result<Traced> {
        let part = |index: usize| modulation.narrow(1, index * self.config.dim, self.config.dim);
        let gated = |branch: &Traced, gate: usize, residual: &Traced| {
            let (gate, operands) = (part(gate)?, ScaleShift::default().residual(residual));
            match gate.dims() {
                &[1, dim] => scale_shift(branch, 2, operands.scale(&gate.reshape(&[dim])?)),
                _ => scale_shift(branch, 2, operands.scale(&gate).by_example()),
            }
        };
        let mut attended = dropout(
            &self.attend(&modulated(input, &part(1)?, &part(0)?)?, frames)?,
            self.dropouts[0],
        )?;
        if self.sees_padding() {
            attended = frames.valid.apply(&attended)?;
        }
        let x = gated(&attended, 2, input)?;
        let hidden = self.feed_forward[0].forward_hidden(&modulated(&x, &part(4)?, &part(3)?)?)?;
        let between = (Activation::GeluTanh, self.dropouts[1]);
        gated(
            &self.feed_forward[1].forward_activated(&hidden, between, LinearOptions::default())?,
            5,
            &x,
        )
    }

    /// Whether valid frames can depend on padded ones. If not, padded frames may hold any values.
    fn sees_padding(&self) -> bool {
        self.config.upstream_padding
    }

    /// Applies `qk_norm` to the queries, keys and values `[clips, frames, features]`.
    fn normalized(&self, projected: Traced) -> Result<Traced> {
        let Some(scales) = &self.qk_scales else { return Ok(projected) };
        let (width, size) = (projected.dims()[2] / 3, self.config.dim_head);
        let normal = |index: usize| {
            let (part, scale) = (
                projected.narrow(2, index * width, width)?,
                projected.tape().trace(&scales[index])?,
            );
            let heads = part.reshape(&[part.dims().iter().product::<usize>() / size, size])?;
            rms_norm(&heads, &[&scale], NormOptions::default().epsilon(1e-6))?.reshape(part.dims())
        };
        Traced::concat(&[&normal(0)?, &normal(1)?, &projected.narrow(2, 2 * width, width)?], 2)
    }

    fn attend(&self, input: &Traced, frames: &Frames) -> Result<Traced> {
        let (tape, F5Config { heads, dim_head, .. }) = (input.tape(), &self.config);
        let (rotated, mut results) = (self.config.pe_attn_head.unwrap_or(*heads), Vec::new());
        for (first, count) in
            [(0, rotated), (rotated, heads - rotated)].into_iter().filter(|part| part.1 > 0)
        {
            let rows = |variable: &Var| {
                tape.trace(variable)?.narrow(0, first * dim_head, count * dim_head)
            };
            // With partial rotary embedding the heads run in two groups, and concatenating those needs `f32`.
            let options = if count == *heads && self.qk_scales.is_none() {
                LinearOptions::default().allow_bf16()
            } else {
                LinearOptions::default()
            };
            let projected =
                self.normalized(Linear::of_one_input(&self.projections, input, rows, options)?)?;
            let mut options = AttentionOptions::heads(count);
            if first < rotated {
                options = options.rotary(&self.frequencies);
            }
            if !self.sees_padding() || self.config.attn_mask_enabled {
                options = options.key_counts(&frames.lens);
            }
            results.push(self_attention(&projected, options)?);
        }
        self.out.forward(&Traced::concat(&Vec::from_iter(&results), 2)?)
    }
}

/// Adaptive layer norm: `norm(input) * (1 + scale) + shift`, with a `scale` and a `shift` per clip.
pub(super) fn modulated(input: &Traced, scale: &Traced, shift: &Traced) -> Result<Traced> {
    let ones = Tensor::ones(scale.dims()[1], input.dtype(), input.device())?;
    let (zeros, ones) = (input.tape().trace(&ones.zeros_like()?)?, input.tape().trace(&ones)?);
    let scale = scale_shift(scale, 1, ScaleShift::default().shift(&ones))?;
    let options = NormOptions::default().epsilon(1e-6);
    if let &[1, dim] = scale.dims() {
        return layer_norm(input, 2, &scale.reshape(&[dim])?, &shift.reshape(&[dim])?, options);
    }
    let normal = layer_norm(input, 2, &ones, &zeros, options)?;
    scale_shift(&normal, 2, ScaleShift::default().scale(&scale).shift(shift).by_example())
}
