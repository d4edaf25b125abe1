//! SCNet's separation network: LSTMs or transformers across bins and along time, on `[batch, bins, frames, features]`.

use std::{f64::consts::TAU, sync::Arc};

use candle_core::Result;
use consort_ops::{Conv2dOptions, Initializer, LinearOptions, Traced, checkpoint, conv2d};

use super::{ScnetConfig, Variant};
use crate::layers::{
    Constant, LayerNorm, Linear, Positions, Recurrent, RecurrentKind, Transformer,
    TransformerSizes, dims4,
};

pub(super) struct DualPaths {
    layers: Vec<[Arc<Path>; 2]>,
    /// The cached matrices of the Fourier transform along time and of its inverse.
    bases: [Constant; 2],
}

struct Path {
    norm: LayerNorm,
    core: Core,
}

enum Core {
    Lstm(Recurrent, Linear),
    Transformer(Transformer),
}

impl Path {
    /// Creates the path across the bins for an `index` of 0, and along time for 1.
    fn new(
        init: &mut Initializer,
        config: &ScnetConfig,
        variant: Variant,
        index: usize,
        dim: usize,
    ) -> Result<Self> {
        let core = if let Variant::Transformers(config) = variant {
            let (heads, dim_head) = (config.tran_heads, config.tran_dim_head);
            let (attn_dropout, ff_dropout) = (config.tran_attn_dropout, config.tran_ff_dropout);
            let sizes =
                TransformerSizes { dim, heads, dim_head, ff_mult: 4, attn_dropout, ff_dropout };
            let (init, positions) = (
                init.scope(["freq_layer", "time_layer"][index]),
                Positions::Rotary(config.tran_rotary_embedding_dim),
            );
            Core::Transformer(Transformer::new(init, sizes, positions, config.tran_depth, true)?)
        } else {
            let hidden = dim * config.expand;
            let lstm = Recurrent::new(
                init.scope(format!("lstm_layers.{index}")),
                RecurrentKind::Lstm,
                0,
                [dim, hidden],
                true,
            )?;
            Core::Lstm(
                lstm,
                Linear::new(init.scope(format!("linear_layers.{index}")), 2 * hidden, dim)?,
            )
        };
        Ok(Self {
            norm: LayerNorm::of_example(init.scope(format!("norm_layers.{index}")), dim)?,
            core,
        })
    }

    /// `layout` has this path's steps as its second dimension.
    fn forward(&self, input: &Traced, layout: &[usize]) -> Result<Traced> {
        let (normal, residual) =
            (self.norm.forward(input)?.reshape(layout)?, input.reshape(layout)?);
        let output = match &self.core {
            Core::Lstm(lstm, linear) => linear.forward_with(
                &lstm.forward(&normal)?,
                LinearOptions::default().residual(&residual),
            ),
            Core::Transformer(transformer) => transformer.forward(&normal)?.add(&residual),
        };
        output?.reshape(input.dims())
    }
}

impl DualPaths {
    pub(super) fn new(
        mut init: Initializer,
        config: &ScnetConfig,
        variant: Variant,
        channels: usize,
    ) -> Result<Self> {
        let mut layers = Vec::new();
        for index in 0..config.num_dplayer {
            let mut init = init.scope(format!("dp_modules.{index}"));
            let mut path = |path| {
                Path::new(&mut init, config, variant, path, channels * (1 + index % 2))
                    .map(Arc::new)
            };
            layers.push([path(0)?, path(1)?]);
        }
        Ok(Self { layers, bases: Default::default() })
    }

    /// Runs all layers. The number of frames must be even.
    pub(super) fn forward(&self, mut x: Traced) -> Result<Traced> {
        let frames = dims4(&x)?[2];
        for (index, paths) in self.layers.iter().enumerate() {
            let [batch, bins, steps, features] = dims4(&x)?;
            let layouts = [[batch, bins, steps, features], [batch * bins, steps, 1, features]];
            for (path, layout) in paths.iter().cloned().zip(layouts) {
                x = checkpoint([&x], move |[x]| path.forward(x, &layout))?;
            }
            x = fourier(&x, &self.bases[index % 2], frames, index % 2 == 1)?;
        }
        Ok(x)
    }
}

/// `rfft(norm="ortho")` along time, with the real and imaginary parts concatenated as features, or its inverse. It is
/// computed as a matrix product, which is cheap next to the LSTMs.
fn fourier(input: &Traced, cache: &Constant, frames: usize, is_inverse: bool) -> Result<Traced> {
    let [batch, bins, _, features] = dims4(input)?;
    let (parts, unit) = (frames + 2, (frames as f64).sqrt().recip());
    let turns = Vec::from_iter((0..frames).map(|it| (TAU * it as f64 / frames as f64).sin_cos()));
    let wave = |part: usize, frame: usize| {
        let (sine, cosine) = turns[part / 2 * frame % frames];
        // In the inverse, each frequency between DC and Nyquist also counts for its negative.
        let count = if is_inverse && (2..frames).contains(&part) { 2.0 } else { 1.0 };
        (count * unit * if part.is_multiple_of(2) { cosine } else { -sine }) as f32
    };
    let (from, to, width) =
        if is_inverse { (parts, frames, features / 2) } else { (frames, parts, features) };
    let pairs = (0..to).flat_map(|row| (0..from).map(move |column| (row, column)));
    let basis =
        pairs.map(|(row, column)| if is_inverse { wave(column, row) } else { wave(row, column) });
    let basis = cache.get(input, &[to, from, 1, 1], || basis.collect())?;
    let rows = input.reshape(&[batch * bins, from, 1, width])?;
    let (steps, features) = if is_inverse { (frames, width) } else { (parts / 2, 2 * width) };
    conv2d(&rows, &basis, None, Conv2dOptions::default())?.reshape(&[batch, bins, steps, features])
}
