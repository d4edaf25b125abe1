//! BandIt (Watcharasupat and others, "A Generalized Bandsplit Neural Network for Cinematic Audio Source Separation")
//! and its second version, laid out as in MSST.

mod config;
mod family;

use std::{f64::consts::TAU, sync::Arc};

use candle_core::{Device, Result, Tensor};
use consort_ops::{
    Initializer, LinearOptions, Parameters, ScaleShift, Stft, Traced, Window, checkpoint,
    scale_shift,
};

pub use self::{
    config::{BanditConfig, BanditV2Config, StftPadding},
    family::{FIRST, SECOND},
};
use crate::{
    Architecture, Separator, SeparatorShape, StemWeights,
    layers::{BandLayers, LayerNorm, Linear, Recurrent, band_shares},
};

#[derive(Clone, Copy, PartialEq)]
enum Version {
    First,
    Second,
}

/// Recurrent layers along time and across frequency bands, which estimate a complex mask for each stem. Each audio
/// channel is separated on its own.
struct Bandit {
    config: BanditV2Config,
    parameters: Parameters,
    /// The start of the mask estimators' names, which continue with their stem's name.
    heads: String,
    stft: Stft,
    /// For each input of the bands, and for each output of their masks, its place in `[2, bins]`.
    places: [Vec<usize>; 2],
    bin_weights: Tensor,
    band_split: BandLayers<LayerNorm>,
    /// Layers along time and across the bands, in turn.
    layers: Vec<Arc<Residual>>,
    mask_estimators: Vec<Arc<BandLayers<LayerNorm>>>,
}

struct Residual {
    norm: LayerNorm,
    recurrent: Recurrent,
    linear: Linear,
}

impl Bandit {
    fn new(
        config: &BanditV2Config,
        version: Version,
        stems: &[String],
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> crate::Result<Self> {
        config.check(shape.chunk_samples)?;
        let (root, [norm, linear], stride) = match version {
            Version::First => ("bsrnn.", ["norm", "fc"], 1),
            Version::Second => ("", ["combined.0", "combined.1"], 2),
        };
        let BanditConfig { emb_dim: dim, rnn_dim, rnn_type, bidirectional, .. } = config.network;
        let (bands, bins) = (config.bands(), config.bins());
        let mut parameters = Parameters::new();
        let mut init = Initializer::new(&mut parameters, seed, device);
        let band_split = BandLayers::new(bands.iter().enumerate().map(|(index, band)| {
            let (mut init, width) =
                (init.scope(format!("{root}band_split.norm_fc_modules.{index}")), 2 * band.len());
            Ok((
                LayerNorm::of_step(init.scope(norm), width)?,
                vec![Linear::new(init.scope(linear), width, dim)?],
            ))
        }))?;
        let layer = |index: usize| {
            let mut init = init.scope(format!("{root}tf_model.seqband.{}", stride * index));
            Ok(Arc::new(Residual {
                norm: LayerNorm::of_step(init.scope("norm"), dim)?,
                recurrent: Recurrent::new(
                    init.scope("rnn"),
                    rnn_type,
                    0,
                    [dim, rnn_dim],
                    bidirectional,
                )?,
                linear: Linear::new(
                    init.scope("fc"),
                    rnn_dim * (1 + usize::from(bidirectional)),
                    dim,
                )?,
            }))
        };
        let layers = (0..2 * config.network.n_sqm_modules).map(layer).collect::<Result<_>>()?;
        let (heads, shares) = (format!("{root}mask_estim"), band_shares(&bands, bins));
        let estimator = |stem| {
            mask_estimator(init.scope(format!("{heads}.{stem}")), &config.network, &bands, &shares)
                .map(Arc::new)
        };
        let mask_estimators = stems.iter().map(estimator).collect::<Result<_>>()?;
        let hann = (0..config.win_length)
            .map(|at| (0.5 - 0.5 * (TAU * at as f64 / config.win_length as f64).cos()) as f32);
        let hann = Tensor::from_iter(hann, &Device::Cpu)?;
        ["stft.window", "istft.window"].into_iter().for_each(|name| init.redundant(name, &hann));
        if version == Version::Second {
            add_second_names(&mut parameters);
        }

        let by_bin = Vec::from_iter(bands.iter().flatten().flat_map(|&bin| [bin, bins + bin]));
        let by_part = bands.iter().flat_map(|band| {
            [0, bins].into_iter().flat_map(move |part| band.iter().map(move |bin| part + bin))
        });
        Ok(Self {
            config: config.clone(),
            parameters,
            heads,
            stft: Stft::new(config.n_fft, config.hop_length, bins)?
                .window(Window::Hann(config.win_length))?,
            places: [
                if version == Version::First { by_part.collect() } else { by_bin.clone() },
                by_bin,
            ],
            bin_weights: Tensor::new(shares, device)?,
            band_split,
            layers,
            mask_estimators,
        })
    }

    /// The STFT of `[signals, samples]`.
    fn analyse(&self, signals: &Traced) -> Result<Traced> {
        let BanditV2Config { n_fft, hop_length: hop, pad_mode, .. } = self.config;
        if pad_mode == StftPadding::Reflect {
            return self.stft.forward(signals);
        }
        let margin = (n_fft / 2).div_ceil(hop);
        self.stft.forward(&signals.pad(1, margin * hop, margin * hop)?)?.narrow(
            2,
            margin,
            1 + signals.dims()[1] / hop,
        )
    }
}

fn mask_estimator(
    mut init: Initializer,
    config: &BanditConfig,
    bands: &[Vec<usize>],
    shares: &[f32],
) -> Result<BandLayers<LayerNorm>> {
    let band = |(index, band): (usize, &Vec<usize>)| {
        let shares = Tensor::from_iter(band.iter().map(|&bin| shares[bin]), &Device::Cpu)?;
        init.redundant(&format!("freq_weights/{index}"), &shares);
        let mut init = init.scope(format!("norm_mlp.{index}"));
        let hidden = Linear::new(init.scope("hidden.0"), config.emb_dim, config.mlp_dim)?;
        let output = Linear::new(init.scope("output.0"), config.mlp_dim, 4 * band.len())?;
        Ok((LayerNorm::of_step(init.scope("norm"), config.emb_dim)?, vec![hidden, output]))
    };
    Ok(BandLayers::new(bands.iter().enumerate().map(band))?.with_glu())
}

/// The second version's files have each weight of a mask estimator twice.
fn add_second_names(parameters: &mut Parameters) {
    for (name, weight) in parameters.weights() {
        let Some((stem, rest)) = name.rsplit_once(".norm_mlp.") else { continue };
        let rest = rest
            .replace(".norm.", ".combined.0.")
            .replace(".hidden.", ".combined.1.")
            .replace(".output.", ".combined.2.");
        parameters.add_redundant(&format!("{stem}.norm_mlp.{rest}"), &weight);
    }
}

impl Separator for Bandit {
    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn forward(&self, mixture: &Traced) -> Result<Traced> {
        let (batch, channels, samples) = candle_core::Shape::from(mixture.dims()).dims3()?;
        let BanditConfig { n_bands: bands, emb_dim: dim, .. } = self.config.network;
        let (bins, signals) = (self.config.bins(), batch * channels);
        let spectrogram = self.analyse(&mixture.reshape(&[signals, samples])?)?;
        let frames = spectrogram.dims()[2];
        let inputs = spectrogram
            .permute(&[0, 2, 1, 3])?
            .reshape(&[signals, frames, 2 * bins])?
            .select(2, &self.places[0])?;
        // The squares of a Hann window add up to 3/8 of its length.
        let norm = if self.config.normalized {
            (0.375 * self.config.win_length as f64).sqrt()
        } else {
            1.0
        };
        let mut x = self.band_split.forward(&inputs.times(norm.recip())?)?;

        let layouts = [[signals, frames, bands, dim], [signals * frames, bands, 1, dim]];
        for (layer, layout) in self.layers.iter().cloned().zip(layouts.iter().cycle()) {
            x = checkpoint([&x.reshape(layout)?], move |[x]| {
                let states = layer.recurrent.forward(&layer.norm.forward(x)?)?;
                layer.linear.forward_with(&states, LinearOptions::default().residual(x))
            })?;
        }
        let features = x.reshape(&[signals, frames, bands * dim])?;

        let weights = mixture.tape().trace(&self.bin_weights.to_dtype(mixture.dtype())?)?;
        let weighted = scale_shift(&spectrogram, 3, ScaleShift::default().scale(&weights))?;
        let mut stems = Vec::new();
        for estimator in &self.mask_estimators {
            let estimator = Arc::clone(estimator);
            let mask = checkpoint([&features], move |[features]| estimator.forward(features))?
                .add_at(2, &self.places[1], 2 * bins)?
                .reshape(&[signals, frames, 2, bins])?
                .permute(&[0, 2, 1, 3])?;
            stems.push(
                self.stft
                    .inverse(&weighted.complex_mul(&mask)?, samples)?
                    .reshape(&[batch, 1, channels, samples])?,
            );
        }
        Traced::concat(&Vec::from_iter(&stems), 1)
    }

    fn stem_weights(&self) -> Vec<StemWeights> {
        vec![StemWeights::Named(self.heads.clone())]
    }
}
