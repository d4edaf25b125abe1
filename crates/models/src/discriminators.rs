//! Apollo's discriminators, which judge complex spectrograms of several resolutions. They suit any separator.

use candle_core::{Device, Result, Var};
use consort_ops::{
    Activation, Conv2dOptions, Distance, Initializer, Parameters, ScaleShift, Stft, Traced,
    activate, conv2d, row_means, scale_shift,
};

use crate::{
    Judgement,
    layers::{Conv, SpectralNorm},
    loss::relative::WINDOWS,
};

/// The output channels and the stride of each hidden layer.
const LAYERS: [[usize; 2]; 6] = [[8, 1], [16, 2], [32, 1], [64, 2], [128, 1], [256, 2]];

/// One convolutional discriminator for each of seven STFT sizes, from 32 to 2048 samples.
pub struct SpectrogramDiscriminators {
    parameters: Parameters,
    members: Vec<Member>,
}

struct Member {
    stft: Stft,
    hidden: Vec<(SpectralNorm, Var)>,
    scores: Conv,
}

impl SpectrogramDiscriminators {
    /// The first part of every parameter's name.
    pub const SCOPE: &str = "discriminators";
    /// The shortest audio that they take, in samples.
    pub const MIN_SAMPLES: usize = WINDOWS[WINDOWS.len() - 1] / 2 + 1;

    /// Builds them for audio of this many channels, with initial weights drawn from `seed`.
    pub fn new(channels: usize, seed: u64, device: &Device) -> Result<Self> {
        let mut parameters = Parameters::new();
        let mut init = Initializer::new(&mut parameters, seed, device);
        let member = |(index, window): (usize, usize)| {
            let mut init = init.scope(format!("{}.{index}.discriminator", Self::SCOPE));
            let (mut hidden, mut inputs) = (Vec::new(), 2 * channels);
            for (layer, [outputs, _]) in LAYERS.into_iter().enumerate() {
                let (mut init, dims) = (init.scope(format!("{layer}.0")), [outputs, inputs, 3, 3]);
                hidden.push((
                    SpectralNorm::new(&mut init, &dims)?,
                    init.layer_bias("bias", outputs, &dims)?,
                ));
                inputs = outputs;
            }
            let scores = Conv::same(init.scope(LAYERS.len()), &[1, inputs, 3, 3])?;
            Ok(Member { stft: Stft::new(window, window / 2, window / 2 + 1)?, hidden, scores })
        };
        let members = WINDOWS.into_iter().enumerate().map(member).collect::<Result<_>>()?;
        Ok(Self { parameters, members })
    }

    /// Their parameters, under upstream's names.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Runs each discriminator on `real` and `fake`, both `[batch, channels, samples]`. They ignore its loudness.
    pub fn judge(&self, real: &Traced, fake: &Traced) -> Result<Vec<Judgement>> {
        let audio = [with_unit_energy(real)?, with_unit_energy(fake)?];
        let judge = |member: &Member| {
            let weights = member
                .hidden
                .iter()
                .map(|(weight, _)| weight.weight(fake.tape()))
                .collect::<Result<Vec<_>>>()?;
            Ok(Judgement::new([member.run(&audio[0], &weights)?, member.run(&audio[1], &weights)?]))
        };
        self.members.iter().map(judge).collect()
    }
}

fn with_unit_energy(audio: &Traced) -> Result<Traced> {
    let (batch, len) = (audio.dims()[0], audio.dims()[1..].iter().product());
    let means = row_means(&audio.reshape(&[batch, len])?, Distance::Squared)?;
    let gains =
        means.map(|means| means.affine(len as f64, f32::EPSILON.into())?.sqrt()?.recip())?;
    scale_shift(audio, 0, ScaleShift::default().scale(&gains))
}

impl Member {
    /// Each hidden layer's feature map, and then the scores.
    fn run(&self, audio: &Traced, weights: &[Traced]) -> Result<Vec<Traced>> {
        let spectrogram = self.stft.forward(audio)?;
        let (dims, mut maps) = (spectrogram.dims(), Vec::new());
        let mut x = spectrogram
            .reshape(&[dims[0], 2 * dims[1], dims[3], dims[4]])?
            .permute(&[0, 1, 3, 2])?;
        for (((_, bias), weight), [_, stride]) in self.hidden.iter().zip(weights).zip(LAYERS) {
            let options = Conv2dOptions::default().padding([1, 1]).stride([stride; 2]);
            x = activate(
                &conv2d(&x, weight, Some(&x.tape().trace(bias)?), options)?,
                Activation::LeakyRelu { slope: 0.2 },
            )?;
            maps.push(x.clone());
        }
        maps.push(self.scores.forward(&x)?);
        Ok(maps)
    }
}
