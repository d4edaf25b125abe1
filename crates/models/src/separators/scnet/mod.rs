//! SCNet (Tong and others, "SCNet: Sparse Compression Network for Music Source Separation"), and its
//! variants with masks and with transformers, laid out as in MSST.

mod blocks;
mod config;
mod dual_path;
mod family;
mod masking;

use candle_core::{Device, Result};
use consort_ops::{Initializer, Parameters, Stft, Traced, Window};

use self::{
    blocks::{Decoder, Encoder},
    dual_path::DualPaths,
    masking::Masking,
};
pub use self::{
    config::{ScnetConfig, ScnetMaskedConfig, ScnetTranConfig},
    family::{FAMILY, MASKED, WITH_TRANSFORMERS},
};
use crate::{Architecture, Separator, SeparatorShape, StemWeights, setting::refuse};

/// A U-Net that downsamples high frequencies more than low ones, around dual-path LSTMs.
pub struct Scnet {
    parameters: Parameters,
    stems: usize,
    hop_samples: usize,
    stft: Stft,
    /// The encoder and decoder blocks, outermost first.
    levels: Vec<(Encoder, Decoder)>,
    dual_paths: DualPaths,
    masking: Option<Masking>,
}

#[derive(Clone, Copy)]
enum Variant<'a> {
    Original,
    Masked,
    Transformers(&'a ScnetTranConfig),
}

impl Scnet {
    /// Builds the model, with initial weights drawn from `seed` as PyTorch would draw them.
    pub fn new(
        config: &ScnetConfig,
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> crate::Result<Self> {
        config.check(shape.chunk_samples)?;
        Self::of_variant(config, Variant::Original, shape, seed, device)
    }

    fn of_variant(
        config: &ScnetConfig,
        variant: Variant,
        shape: SeparatorShape,
        seed: u64,
        device: &Device,
    ) -> crate::Result<Self> {
        let (dims, planes) = (&config.dims, 2 * shape.channels);
        if dims[0] != planes {
            let problem =
                format!("must start with {planes} (twice the audio channels), not {}", dims[0]);
            return refuse("dims", problem);
        }
        let mut parameters = Parameters::new();
        let mut init = Initializer::new(&mut parameters, seed, device);
        let mut levels = Vec::new();
        for (index, bands) in config.bands()?.into_iter().enumerate() {
            let (fine, coarse) = (dims[index], dims[index + 1]);
            let down = Encoder::new(
                init.scope(format!("encoder.{index}")),
                config,
                [fine, coarse],
                bands,
            )?;
            let fine = if index == 0 { fine * shape.stems } else { fine };
            let place = format!("decoder.{}", dims.len() - 2 - index);
            levels.push((down, Decoder::new(init.scope(place), config, [fine, coarse], bands)?));
        }
        let dual_paths =
            DualPaths::new(init.scope("separation_net"), config, variant, dims[dims.len() - 1])?;
        let (mut masking, mut window) = (None, Window::Rectangular(config.win_size));
        match variant {
            Variant::Original => {}
            Variant::Masked => {
                masking =
                    Some(Masking::new(&mut init, [planes, config.nfft / 2 + 1], shape.stems)?);
                window = Window::Hann(config.win_size);
            }
            Variant::Transformers(_) => {
                drop(init.layer_weight("first_conv.weight", &[planes, planes, 1, 1])?)
            }
        }
        let stft = Stft::new(config.nfft, config.hop_size, config.nfft / 2 + 1)?;
        let stft = stft.window(window)?.normalized(config.normalized);
        Ok(Self {
            parameters,
            stems: shape.stems,
            hop_samples: config.hop_size,
            stft,
            levels,
            dual_paths,
            masking,
        })
    }
}

impl Separator for Scnet {
    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn forward(&self, mixture: &Traced) -> Result<Traced> {
        let (batch, channels, samples) = candle_core::Shape::from(mixture.dims()).dims3()?;
        // An odd number of hops gives the even number of frames that the dual paths need.
        let hops = (samples / self.hop_samples + 1) | 1;
        let (padded, frames) = (hops * self.hop_samples, hops + 1);
        let spectrogram = self.stft.forward(&mixture.pad(2, 0, padded - samples)?)?;
        let bins = spectrogram.dims()[4];
        let mut x =
            spectrogram.reshape(&[batch, channels * 2, frames, bins])?.permute(&[0, 1, 3, 2])?;
        if let Some(masking) = &self.masking {
            x = masking.add_positions(&x)?;
        }

        let mut skips = Vec::new();
        for (down, _) in &self.levels {
            let [mixed, skip] = down.forward(&x)?;
            x = mixed;
            skips.push(skip);
        }
        x = self.dual_paths.forward(x.permute(&[0, 2, 3, 1])?)?.permute(&[0, 3, 1, 2])?;
        for ((_, up), skip) in self.levels.iter().zip(skips).rev() {
            x = up.forward(&x, &skip)?;
        }
        let x = self.masking.as_ref().map_or(Ok(x.clone()), |masking| masking.masks(&x))?;
        let mut stems =
            x.permute(&[0, 1, 3, 2])?.reshape(&[batch, self.stems, channels, 2, frames, bins])?;
        if self.masking.is_some() {
            let mixture = spectrogram.reshape(&[batch, 1, channels, 2, frames, bins])?;
            stems = stems.complex_mul(&Traced::concat(&vec![&mixture; self.stems], 1)?)?;
        }
        self.stft.inverse(&stems, padded)?.narrow(3, 0, samples)
    }

    fn unused(&self) -> Vec<String> {
        Vec::from_iter(self.parameters.get("first_conv.weight").map(|_| "first_conv.*".into()))
    }

    fn stem_weights(&self) -> Vec<StemWeights> {
        let last = |band| format!("decoder.{}.1.convtrs.{band}", self.levels.len() - 1);
        let decoder = (0..3).flat_map(|band| StemWeights::of_transposed_conv(&last(band)));
        decoder.chain(self.masking.iter().flat_map(|_| Masking::stem_weights())).collect()
    }
}
