//! Apollo (Li and Luo, "Apollo: Band-sequence Modeling for High-Quality Audio Restoration"), laid out as in MSST.
//!
//! Upstream's pointwise convolutions are linear layers here, on `[signals, frames, bands, features]`.

mod block;
mod config;
mod family;

use std::sync::Arc;

use candle_core::{D, Device, Result, Tensor};
use consort_ops::{Initializer, Parameters, Stft, Traced, checkpoint};

use self::block::{BandAttention, TimeLayer};
pub use self::{config::ApolloConfig, family::FAMILY};
use crate::{
    Separator,
    layers::{BandLayers, Linear, RmsNorm},
};

const BANDS: usize = 80;
const HEADS: usize = 8;

/// Estimates the clean spectrogram itself, and no mask, so it can restore bands that its input lacks. Each audio channel
/// is restored on its own.
struct Apollo {
    parameters: Parameters,
    dim: usize,
    stft: Stft,
    widths: Vec<usize>,
    /// The places in `[2, bins]` of each band's real parts and then its imaginary parts.
    places: Vec<usize>,
    band_split: BandLayers<RmsNorm>,
    blocks: Vec<Arc<(BandAttention, Vec<TimeLayer>)>>,
    output: BandLayers<RmsNorm>,
}

impl Apollo {
    fn new(config: &ApolloConfig, seed: u64, device: &Device) -> Result<Self> {
        let (dim, widths, n_fft) = (config.feature_dim, config.widths(), config.n_fft());
        let mut parameters = Parameters::new();
        let mut init = Initializer::new(&mut parameters, seed, device);
        let mut by_band = |name: &str, sizes: &dyn Fn(usize) -> [usize; 2]| {
            BandLayers::new(widths.iter().enumerate().map(|(band, &width)| {
                let (mut init, [inputs, outputs]) =
                    (init.scope(format!("{name}.{band}")), sizes(width));
                Ok((
                    RmsNorm::with_epsilon(init.scope(0), inputs)?,
                    vec![Linear::of_dims(init.scope(1), &[outputs, inputs, 1])?],
                ))
            }))
        };
        let band_split = by_band("BN", &|width| [2 * width + 1, dim])?;
        let output = by_band("output", &|width| [dim, 4 * width])?.with_glu();
        let block = |index| {
            let mut init = init.scope(format!("net.{index}"));
            let attention = BandAttention::new(init.scope("band_net"), dim)?;
            let layer =
                |layer| TimeLayer::new(init.scope(format!("seq_net.blocks.{layer}.conv")), dim);
            Ok(Arc::new((attention, (0..3).map(layer).collect::<Result<_>>()?)))
        };
        let blocks = (0..config.layer).map(block).collect::<Result<_>>()?;
        let (bins, mut places) = (n_fft / 2 + 1, Vec::new());
        for width in &widths {
            let start = places.len() / 2;
            places.extend((start..start + width).chain(bins + start..bins + start + width));
        }
        Ok(Self {
            parameters,
            dim,
            stft: Stft::new(n_fft, n_fft / 2, bins)?,
            widths,
            places,
            band_split,
            blocks,
            output,
        })
    }

    /// Scales each band of `[signals, frames, 2 * bins]` to a norm of 1, and appends the logarithm of its norm.
    fn normalise(&self, bands: &Tensor) -> Result<Tensor> {
        let (signals, frames, features) = bands.dims3()?;
        let equal = 2 * (BANDS - 1) * self.widths[0];
        let of_equal_bands = |start: usize, len: usize, count: usize| {
            let bands = bands.narrow(2, start, len)?.reshape((signals, frames, count, ()))?;
            let norms = (bands.sqr()?.sum_keepdim(D::Minus1)? + f64::from(f32::EPSILON))?.sqrt()?;
            Tensor::cat(&[bands.broadcast_div(&norms)?, norms.log()?], 3)?.flatten_from(2)
        };
        Tensor::cat(
            &[of_equal_bands(0, equal, BANDS - 1)?, of_equal_bands(equal, features - equal, 1)?],
            2,
        )
    }
}

impl Separator for Apollo {
    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn forward(&self, mixture: &Traced) -> Result<Traced> {
        let (batch, channels, samples) = candle_core::Shape::from(mixture.dims()).dims3()?;
        let (signals, dim) = (batch * channels, self.dim);
        let spectrogram = self.stft.forward(&mixture.reshape(&[signals, samples])?)?;
        let (frames, bins) = (spectrogram.dims()[2], spectrogram.dims()[3]);
        let bands = spectrogram
            .permute(&[0, 2, 1, 3])?
            .reshape(&[signals, frames, 2 * bins])?
            .select(2, &self.places)?;
        let mut x = self.band_split.forward(&bands.map(|bands| self.normalise(bands))?)?;
        for block in &self.blocks {
            let (first, second) = (block.clone(), block.clone());
            x = checkpoint([&x.reshape(&[signals * frames, BANDS, dim])?], move |[x]| {
                first.0.forward(x)
            })?;
            x = checkpoint([&x.reshape(&[signals, frames, BANDS, dim])?], move |[x]| {
                second.1.iter().try_fold(x.clone(), |x, layer| layer.forward(&x))
            })?;
        }
        let restored = self.output.forward(&x.reshape(&[signals, frames, BANDS * dim])?)?;
        let restored =
            restored.add_at(2, &self.places, 2 * bins)?.reshape(&[signals, frames, 2, bins])?;
        self.stft
            .inverse(&restored.permute(&[0, 2, 1, 3])?, samples)?
            .reshape(&[batch, 1, channels, samples])
    }
}
