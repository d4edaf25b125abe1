//! BS-Conformer and Mel-Band Conformer, laid out as in MSST: the RoFormers, with the layers of Gulati and others,
//! "Conformer: Convolution-augmented Transformer for Speech Recognition".

mod config;
mod family;

use std::sync::Arc;

use candle_core::{Device, Result};
use consort_ops::{Activation, Dropout, Initializer, LinearOptions, Traced, depthwise_conv1d, glu};

pub use self::{
    config::{BsConformerConfig, ConformerLayers, MelBandConformerConfig},
    family::{BAND_SPLIT, MEL_BAND},
};
use super::roformer::{Axis, Design, Roformer};
use crate::{
    SeparatorShape,
    layers::{
        Attention, Conv, FeedForward, Linear, NormActivation, NormKind, Positions, RmsNorm,
        Transformer, TransformerSizes,
    },
};

fn build(
    design: Design,
    layers: &ConformerLayers,
    shape: SeparatorShape,
    seed: u64,
    device: &Device,
) -> Result<Roformer> {
    let sizes = design.config.transformer();
    let design = Design { has_linear_attention: layers.linear_conformer_depth > 0, ..design };
    Roformer::new(design, shape, seed, device, |mut init, axis| {
        let depth = match axis {
            Axis::Time => layers.time_conformer_depth,
            Axis::Bands => layers.freq_conformer_depth,
            Axis::Both => {
                let linear = Transformer::new(
                    init,
                    sizes,
                    Positions::AsFeatures,
                    layers.linear_conformer_depth,
                    false,
                )?;
                return Ok(Arc::new(move |x| linear.forward(x)));
            }
        };
        let layer = |index| Conformer::new(init.scope(format!("layers.{index}")), sizes, layers);
        let stack = (0..depth).map(layer).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(move |x| stack.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))))
    })
}

/// Attention and a convolution module, between two feed-forward networks of half weight.
struct Conformer {
    feed_forwards: [FeedForward; 2],
    attention: Attention,
    convolution: Convolution,
    norm: RmsNorm,
}

impl Conformer {
    fn new(
        mut init: Initializer,
        sizes: TransformerSizes,
        layers: &ConformerLayers,
    ) -> Result<Self> {
        let sizes = TransformerSizes { ff_mult: layers.ff_mult, ..sizes };
        let [first, second] =
            ["ff1.ff.net", "ff2.ff.net"].map(|name| FeedForward::new(init.scope(name), sizes));
        Ok(Self {
            feed_forwards: [first?, second?],
            attention: Attention::new(
                init.scope("attn"),
                sizes,
                Positions::Rotary(sizes.dim_head),
            )?,
            convolution: Convolution::new(init.scope("conv.net"), sizes, layers)?,
            norm: RmsNorm::new(init.scope("out_norm"), sizes.dim)?,
        })
    }

    fn forward(&self, input: &Traced) -> Result<Traced> {
        let x = self.attention.forward(&self.feed_forwards[0].forward_halved(input)?)?;
        self.norm.forward(&self.feed_forwards[1].forward_halved(&self.convolution.forward(&x)?)?)
    }
}

struct Convolution {
    norm: RmsNorm,
    widening: Linear,
    depthwise: Conv,
    batch_norm: NormActivation,
    narrowing: Linear,
    dropout: Dropout,
}

impl Convolution {
    fn new(
        mut init: Initializer,
        sizes: TransformerSizes,
        layers: &ConformerLayers,
    ) -> Result<Self> {
        let (dim, inner) = (sizes.dim, sizes.dim * layers.conv_expansion_factor);
        Ok(Self {
            norm: RmsNorm::new(init.scope(0), dim)?,
            widening: Linear::of_dims(init.scope(2), &[2 * inner, dim, 1])?,
            depthwise: Conv::same(init.scope(4), &[inner, 1, layers.conv_kernel_size])?,
            batch_norm: NormActivation::new(
                init.scope(5),
                inner,
                NormKind::Batch,
                Activation::Silu,
            )?,
            narrowing: Linear::of_dims(init.scope(7), &[dim, inner, 1])?,
            dropout: init.dropout("9", layers.conv_dropout.unwrap_or(sizes.ff_dropout)),
        })
    }

    fn forward(&self, input: &Traced) -> Result<Traced> {
        let (dims, last) = (input.dims(), input.dims().len() - 1);
        let gated = glu(&self.widening.forward(&self.norm.before_layer(input)?)?, last)?;
        let ([batch, steps], inner) = ([dims[0], dims[1]], gated.dims()[last]);
        let rows: usize = dims[2..last].iter().product();
        // Batch norm takes its channels first.
        let channels = gated
            .reshape(&[batch, steps, rows * inner])?
            .permute(&[0, 2, 1])?
            .reshape(&[batch * rows, inner, steps])?;
        let (weight, bias) =
            (input.tape().trace(&self.depthwise.weight)?, self.depthwise.traced_bias(input)?);
        let smooth =
            self.batch_norm.forward(&depthwise_conv1d(&channels, &weight, bias.as_ref())?)?;
        let smooth = smooth
            .reshape(&[batch, rows * inner, steps])?
            .permute(&[0, 2, 1])?
            .reshape(gated.dims())?;
        self.narrowing
            .forward_with(&smooth, LinearOptions::default().dropout(self.dropout).residual(input))
    }
}
