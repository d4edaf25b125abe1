//! BS-RoFormer (Lu, Wang, Kong and Hung, "Music Source Separation with Band-Split RoPE
//! Transformer") and Mel-Band RoFormer (Wang, Lu and Won), laid out as in MSST.
//!
//! Features stay `[batch, frames, bands, dim]` throughout: attention reads either axis in place. The Conformers and
//! BS-Mamba2 are this network with other layers.

mod bands;
mod config;
mod family;

use std::{cell::OnceCell, sync::Arc};

use candle_core::{Device, Result, Tensor};
use consort_ops::{
    Initializer, Parameters, ScaleShift, Stft, Traced, Window, checkpoint, scale_shift,
};

pub(super) use self::family::{MSST, export_mel_bands};
pub use self::{
    bands::{FixedBands, MelBands},
    config::{
        BsRoformerConfig, MelBandRoformerConfig, RoformerConfig, RoformerOptions, TransformerLayers,
    },
    family::{BAND_SPLIT, MEL_BAND},
};
use crate::{
    Architecture, MultiResolutionLoss, Separator, SeparatorShape, StemWeights, WaveformLoss,
    layers::{BandLayers, Linear, Positions, RmsNorm, Transformer, band_shares},
};

/// Layers along time and across frequency bands, which estimate a complex mask for each stem.
pub struct Roformer {
    dim: usize,
    has_skips: bool,
    loss: MultiResolutionLoss,
    parameters: Parameters,
    stft: Stft,
    bands: usize,
    /// The concatenated bin indices of all bands, if bands overlap.
    shared_bins: Option<Vec<usize>>,
    /// For each bin, `1 / (number of bands that contain it)`, to average their masks. It is 0 at DC with `zero_dc`.
    bin_weights: Tensor,
    band_split: BandLayers<RmsNorm>,
    blocks: Vec<Block>,
    final_norm: Option<RmsNorm>,
    mask_estimators: Vec<Arc<BandLayers<()>>>,
}

/// A layer along the second dimension of `[batch, steps, .., dim]`.
pub(super) type Layer = Arc<dyn Fn(&Traced) -> Result<Traced> + Send + Sync>;

struct Block {
    linear: Option<Layer>,
    time: Layer,
    freq: Layer,
}

/// What a layer takes as its steps.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Axis {
    /// Every band of every frame, for linear attention.
    Both,
    Time,
    Bands,
}

/// Everything that sets a network apart but its layers.
pub(super) struct Design<'a> {
    pub(super) config: &'a RoformerConfig,
    pub(super) options: &'a RoformerOptions,
    /// The bin indices of each band.
    pub(super) bands: Vec<Vec<usize>>,
    /// Whether the bands are mel bands, which overlap. Such a network has no final norm.
    pub(super) is_mel: bool,
    pub(super) has_linear_attention: bool,
    /// The linear layers of each band's mask estimator.
    pub(super) mask_layers: usize,
    pub(super) loss: MultiResolutionLoss,
}

impl<'a> Design<'a> {
    pub(super) fn new(
        config: &'a RoformerConfig,
        options: &'a RoformerOptions,
        bands: Vec<Vec<usize>>,
    ) -> Self {
        let windows = config.multi_stft_resolutions_window_sizes.clone();
        let loss = MultiResolutionLoss {
            weight: config.multi_stft_resolution_loss_weight,
            is_normalized: config.multi_stft_normalized,
            ..MultiResolutionLoss::new(windows, config.stft_n_fft, config.multi_stft_hop_size)
        };
        Self {
            config,
            options,
            bands,
            is_mel: false,
            has_linear_attention: false,
            mask_layers: config.mask_estimator_depth,
            loss,
        }
    }
}

impl Roformer {
    /// Builds BS-RoFormer, with initial weights drawn from `seed` as PyTorch would draw them.
    pub fn band_split(
        config: &BsRoformerConfig,
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> crate::Result<Self> {
        config.check(shape.chunk_samples)?;
        let design = Design::new(&config.network, &config.options, config.bands.bins());
        Ok(Self::of_transformers(design, &config.layers, shape, seed, device)?)
    }

    /// Builds Mel-Band RoFormer, with initial weights drawn from `seed` as PyTorch would draw them.
    pub fn mel_band(
        config: &MelBandRoformerConfig,
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> crate::Result<Self> {
        config.check(shape.chunk_samples)?;
        let design =
            Design::new(&config.network, &config.options, config.bands.bins(&config.network));
        let design = Design { is_mel: true, mask_layers: design.mask_layers + 1, ..design };
        Ok(Self::of_transformers(design, &config.layers, shape, seed, device)?)
    }

    fn of_transformers(
        design: Design,
        layers: &TransformerLayers,
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> Result<Self> {
        let (sizes, has_norm) = (design.config.transformer(), design.is_mel);
        let design = Design { has_linear_attention: layers.linear_transformer_depth > 0, ..design };
        let [of_time, of_bands] = [OnceCell::new(), OnceCell::new()];
        let positions = |shared| {
            if layers.use_pope {
                Positions::Polar(shared)
            } else {
                Positions::Rotary(sizes.dim_head)
            }
        };
        Self::new(design, shape, seed, device, |init, axis| {
            let (depth, positions) = match axis {
                Axis::Both => (layers.linear_transformer_depth, Positions::AsFeatures),
                Axis::Time => (layers.time_transformer_depth, positions(&of_time)),
                Axis::Bands => (layers.freq_transformer_depth, positions(&of_bands)),
            };
            let transformer = Transformer::new(init, sizes, positions, depth, has_norm)?;
            Ok(Arc::new(move |x| transformer.forward(x)))
        })
    }

    pub(super) fn new(
        design: Design,
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
        mut layer: impl FnMut(Initializer, Axis) -> Result<Layer>,
    ) -> Result<Self> {
        let Design { config, options, bands, is_mel, has_linear_attention, mask_layers, loss } =
            design;
        let (dim, mut parameters) = (config.dim, Parameters::new());
        let mut init = Initializer::new(&mut parameters, seed, device);
        let widths = Vec::from_iter(bands.iter().map(|bins| 2 * shape.channels * bins.len()));
        let band_split = BandLayers::new(widths.iter().enumerate().map(|(band, &width)| {
            let mut init = init.scope(format!("band_split.to_features.{band}"));
            Ok((RmsNorm::new(init.scope(0), width)?, vec![Linear::new(init.scope(1), width, dim)?]))
        }))?;

        let mut blocks = Vec::new();
        for index in 0..config.depth {
            let (mut init, mut place) = (init.scope(format!("layers.{index}")), 0);
            let mut next = |axis| {
                place += 1;
                layer(init.scope(place - 1), axis)
            };
            let linear = has_linear_attention.then(|| next(Axis::Both)).transpose()?;
            blocks.push(Block { linear, time: next(Axis::Time)?, freq: next(Axis::Bands)? });
        }
        let final_norm =
            (!is_mel).then(|| RmsNorm::new(init.scope("final_norm"), dim)).transpose()?;
        let mut sizes = vec![dim];
        sizes.resize(mask_layers, dim * options.mlp_expansion_factor);
        let estimator = |stem| {
            mask_estimator(init.scope(format!("mask_estimators.{stem}")), &widths, &sizes)
                .map(Arc::new)
        };
        let mask_estimators = (0..shape.stems).map(estimator).collect::<Result<_>>()?;

        let mut bin_weights = band_shares(&bands, config.bins());
        if options.zero_dc {
            bin_weights[0] = 0.0;
        }
        let stft = Stft::new(config.stft_n_fft, config.stft_hop_length, config.bins())?;
        Ok(Self {
            dim,
            has_skips: options.skip_connection,
            loss,
            parameters,
            stft: stft
                .window(Window::Hann(config.stft_win_length))?
                .normalized(config.stft_normalized),
            bands: bands.len(),
            shared_bins: is_mel.then(|| bands.concat()),
            bin_weights: Tensor::new(bin_weights, device)?,
            band_split,
            blocks,
            final_norm,
            mask_estimators,
        })
    }

    /// Runs the blocks on `[batch, frames, bands * dim]`.
    fn transform(&self, mut x: Traced, [batch, frames]: [usize; 2]) -> Result<Traced> {
        let (bands, dim) = (self.bands, self.dim);
        let flat = [batch, frames, bands * dim];
        let run = |layer: &Layer, x: &Traced, dims: &[usize]| {
            let layer = layer.clone();
            checkpoint([&x.reshape(dims)?], move |[x]| layer(x))?.reshape(&flat)
        };
        let mut earlier: Option<Traced> = None;
        for block in &self.blocks {
            if let Some(layer) = &block.linear {
                x = run(layer, &x, &[batch, frames * bands, dim])?;
            }
            if let Some(earlier) = &earlier {
                x = x.add(earlier)?;
            }
            x = run(&block.time, &x, &[batch, frames, bands, dim])?;
            x = run(&block.freq, &x, &[batch * frames, bands, dim])?;
            if self.has_skips {
                earlier = Some(earlier.map_or(Ok(x.clone()), |earlier| earlier.add(&x))?);
            }
        }
        match &self.final_norm {
            Some(norm) => norm.forward(&x.reshape(&[batch, frames, bands, dim])?)?.reshape(&flat),
            None => Ok(x),
        }
    }
}

/// `sizes` holds the input size of each layer of a band's MLP.
fn mask_estimator(
    mut init: Initializer,
    widths: &[usize],
    sizes: &[usize],
) -> Result<BandLayers<()>> {
    let band = |(band, width): (usize, &usize)| {
        let layer = |(index, &inputs): (usize, &usize)| {
            let outputs = sizes.get(index + 1).copied().unwrap_or(2 * width);
            Linear::new(init.scope(format!("to_freqs.{band}.0.{}", 2 * index)), inputs, outputs)
        };
        Ok(((), sizes.iter().enumerate().map(layer).collect::<Result<_>>()?))
    };
    Ok(BandLayers::new(widths.iter().enumerate().map(band))?.with_glu())
}

impl Separator for Roformer {
    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn forward(&self, mixture: &Traced) -> Result<Traced> {
        let (batch, channels, samples) = candle_core::Shape::from(mixture.dims()).dims3()?;
        let spectrogram = self.stft.forward(mixture)?;
        let (frames, bins) = (spectrogram.dims()[3], spectrogram.dims()[4]);
        let taken = match &self.shared_bins {
            Some(shared) => spectrogram.select(4, shared)?,
            None => spectrogram.clone(),
        };
        let taken_bins = taken.dims()[4];
        let bands = taken.permute(&[0, 3, 4, 1, 2])?.reshape(&[
            batch,
            frames,
            taken_bins * channels * 2,
        ])?;
        let features = self.transform(self.band_split.forward(&bands)?, [batch, frames])?;

        let weights = mixture.tape().trace(&self.bin_weights.to_dtype(mixture.dtype())?)?;
        let weighted = scale_shift(&spectrogram, 4, ScaleShift::default().scale(&weights))?;
        let mut stems = Vec::new();
        for estimator in &self.mask_estimators {
            let estimator = Arc::clone(estimator);
            let mut mask = checkpoint([&features], move |[features]| estimator.forward(features))?
                .reshape(&[batch, frames, taken_bins, channels, 2])?
                .permute(&[0, 3, 4, 1, 2])?;
            if let Some(shared) = &self.shared_bins {
                mask = mask.add_at(4, shared, bins)?;
            }
            let stem = self.stft.inverse(&weighted.complex_mul(&mask)?, samples)?;
            stems.push(stem.reshape(&[batch, 1, channels, samples])?);
        }
        Traced::concat(&Vec::from_iter(&stems), 1)
    }

    fn own_loss(&self) -> Option<WaveformLoss> {
        Some(WaveformLoss::MultiResolution(self.loss.clone()))
    }

    fn stem_weights(&self) -> Vec<StemWeights> {
        vec![StemWeights::Layers("mask_estimators".into())]
    }
}
