//! HiFi-GAN's multi-period and multi-scale discriminators, and their adversarial and feature-matching losses.

use candle_core::{Device, Result, Tensor, Var};
use consort_ops::{
    Conv1dOptions, Distance, Initializer, Parameters, Tape, Traced, activate, conv1d, error_means,
};

use super::{HifiGanConfig, LEAKY};
use crate::{
    layers::{SpectralNorm, WeightNorm, reflected},
    loss::relative::relative_error,
};

const PERIODS: [usize; 5] = [2, 3, 5, 7, 11];
const SCALES: usize = 3;
/// Each layer's output channels, kernel size, stride and groups, when `discriminator_channels` is `FULL_WIDTH`.
const PERIOD_LAYERS: [[usize; 4]; 5] =
    [[32, 5, 3, 1], [128, 5, 3, 1], [512, 5, 3, 1], [1024, 5, 3, 1], [1024, 5, 1, 1]];
const SCALE_LAYERS: [[usize; 4]; 7] = [
    [128, 15, 1, 1],
    [128, 41, 2, 4],
    [256, 41, 2, 16],
    [512, 41, 4, 16],
    [1024, 41, 4, 16],
    [1024, 41, 1, 16],
    [1024, 5, 1, 1],
];
const FULL_WIDTH: usize = 1024;

/// HiFi-GAN's five period discriminators (MPD), followed by its three scale discriminators (MSD).
pub struct Discriminators {
    parameters: Parameters,
    members: Vec<Discriminator>,
}

struct Discriminator {
    view: View,
    layers: Vec<Layer>,
}

#[derive(Clone, Copy)]
enum View {
    /// The audio split into `period` signals: `audio[i::period]` for each `i`.
    Period(usize),
    /// The audio after this many average poolings of stride 2.
    Scale(usize),
}

struct Layer {
    weight: Weight,
    bias: Var,
    /// Output channels, input channels per group, and kernel size.
    dims: [usize; 3],
    options: Conv1dOptions,
}

enum Weight {
    Normed(WeightNorm),
    Spectral(SpectralNorm),
}

/// One discriminator's outputs for real and for generated audio.
#[derive(Debug)]
pub struct Judgement {
    /// Each layer's feature map `[batch * period, channels, steps]`, real then generated. The last holds the scores.
    maps: [Vec<Traced>; 2],
    period: usize,
}

impl Discriminators {
    /// Builds all eight discriminators, with initial weights drawn from `seed`.
    pub fn new(config: &HifiGanConfig, seed: u64, device: &Device) -> crate::Result<Self> {
        config.check()?;
        let mut parameters = Parameters::new();
        let mut init = Initializer::new(&mut parameters, seed, device);
        let periods =
            PERIODS.into_iter().enumerate().map(|(index, it)| ("mpd", index, View::Period(it)));
        let members = periods.chain((0..SCALES).map(|it| ("msd", it, View::Scale(it)))).map(
            |(kind, index, view)| {
                Discriminator::new(
                    init.scope(format!("{kind}.discriminators.{index}")),
                    view,
                    config.discriminator_channels,
                )
            },
        );
        let members = members.collect::<Result<_>>()?;
        Ok(Self { parameters, members })
    }

    /// The discriminators' parameters, under upstream's names prefixed with `mpd.` or `msd.`.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Runs each discriminator on `real` and `fake`, both `[batch, samples]`.
    pub fn judge(&self, real: &Traced, fake: &Traced) -> Result<Vec<Judgement>> {
        self.members.iter().map(|member| member.judge([real, fake])).collect()
    }
}

impl Discriminator {
    fn new(mut init: Initializer, view: View, width: usize) -> Result<Self> {
        let table =
            if matches!(view, View::Period(_)) { &PERIOD_LAYERS[..] } else { &SCALE_LAYERS };
        let narrowed = table.iter().enumerate().map(|(index, &[outputs, size, stride, groups])| {
            let [outputs, groups] = [outputs, groups].map(|it| (it * width).div_ceil(FULL_WIDTH));
            (format!("convs.{index}"), [outputs, size, stride, groups])
        });
        let (mut layers, mut inputs) = (Vec::new(), 1);
        for (name, [outputs, size, stride, groups]) in
            narrowed.chain([("conv_post".into(), [1, 3, 1, 1])])
        {
            let (mut init, dims) = (init.scope(name), [outputs, inputs / groups, size]);
            let weight = match view {
                // Upstream uses `Conv2d` here, with kernels of width 1.
                View::Period(_) => {
                    Weight::Normed(WeightNorm::new(&mut init, &[&dims[..], &[1]].concat(), 0)?)
                }
                View::Scale(0) => Weight::Spectral(SpectralNorm::new(&mut init, &dims)?),
                View::Scale(_) => Weight::Normed(WeightNorm::new(&mut init, &dims, 0)?),
            };
            let options = Conv1dOptions::default().stride(stride).groups(groups).padding(size / 2);
            let bias = init.layer_bias("bias", outputs, &dims)?;
            layers.push(Layer { weight, bias, dims, options });
            inputs = outputs;
        }
        Ok(Self { view, layers })
    }

    fn judge(&self, audio: [&Traced; 2]) -> Result<Judgement> {
        let (tape, [real, fake]) = (audio[0].tape(), audio.map(|it| self.view.of(it)));
        let (real, fake, weights) = (real?, fake?, self.weights(tape)?);
        let maps = match self.view {
            // As in upstream, spectral norm runs another power iteration between the two forward passes.
            View::Scale(0) => [self.run(real, &weights)?, self.run(fake, &self.weights(tape)?)?],
            // In the generator's update, keeping real and fake apart avoids a backward pass through the real audio.
            _ if fake.needs_gradient() => [self.run(real, &weights)?, self.run(fake, &weights)?],
            _ => {
                let (both, batch) =
                    (self.run(Traced::concat(&[&real, &fake], 0)?, &weights)?, real.dims()[0]);
                let [real, fake] = [0, batch].map(|start| {
                    both.iter().map(|it| it.narrow(0, start, batch)).collect::<Result<_>>()
                });
                [real?, fake?]
            }
        };
        let period = if let View::Period(period) = self.view { period } else { 1 };
        Ok(Judgement { maps, period })
    }

    fn weights(&self, tape: &Tape) -> Result<Vec<Traced>> {
        let weight = |layer: &Layer| match &layer.weight {
            Weight::Normed(norm) => norm.weight(tape)?.reshape(&layer.dims),
            Weight::Spectral(norm) => norm.weight(tape),
        };
        self.layers.iter().map(weight).collect()
    }

    fn run(&self, mut x: Traced, weights: &[Traced]) -> Result<Vec<Traced>> {
        let mut maps = Vec::new();
        for (layer, weight) in self.layers.iter().zip(weights) {
            x = conv1d(&x, weight, Some(&x.tape().trace(&layer.bias)?), layer.options)?;
            if maps.len() + 1 < self.layers.len() {
                x = activate(&x, LEAKY)?;
            }
            maps.push(x.clone());
        }
        Ok(maps)
    }
}

impl View {
    fn of(self, audio: &Traced) -> Result<Traced> {
        let (batch, samples) = audio.detach().dims2()?;
        match self {
            Self::Period(period) => {
                let rows = samples.div_ceil(period);
                let whole = reflected(audio, [0, rows * period - samples])?;
                whole.reshape(&[batch, rows, period])?.permute(&[0, 2, 1])?.reshape(&[
                    batch * period,
                    1,
                    rows,
                ])
            }
            Self::Scale(halvings) => {
                let mean = audio
                    .tape()
                    .trace(&(Tensor::ones((1, 1, 4), audio.dtype(), audio.device())? * 0.25)?)?;
                let halve = |x: Traced, _| {
                    conv1d(&x, &mean, None, Conv1dOptions::default().stride(2).padding(2))
                };
                (0..halvings).try_fold(audio.reshape(&[batch, 1, samples])?, halve)
            }
        }
    }
}

impl Judgement {
    pub(crate) fn new(maps: [Vec<Traced>; 2]) -> Self {
        Self { maps, period: 1 }
    }

    /// Sums `loss`, one of the loss methods of [`Judgement`], over all discriminators.
    pub fn total(judgements: &[Self], loss: fn(&Self) -> Result<Traced>) -> Result<Traced> {
        let losses = judgements.iter().map(loss).collect::<Result<Vec<_>>>()?;
        Traced::concat(&Vec::from_iter(&losses), 0)?.map(Tensor::sum_all)
    }

    /// The scores `[batch, scores]` of the real audio and of the generated audio.
    pub fn scores(&self) -> Result<[Tensor; 2]> {
        let [real, fake] = self.maps.each_ref().map(|maps| {
            let scores = maps[maps.len() - 1].detach();
            scores
                .reshape(((), self.period, scores.elem_count() / scores.dim(0)?))?
                .t()?
                .flatten_from(1)
        });
        Ok([real?, fake?])
    }

    /// The least-squares discriminator loss, `[1]`, with targets of 1 for real audio and 0 for generated audio.
    pub fn discriminator_loss(&self) -> Result<Traced> {
        self.score_mse(0, 1.0)?.add(&self.score_mse(1, 0.0)?)
    }

    /// The least-squares generator loss, `[1]`, with a target of 1 for generated audio.
    pub fn adversarial_loss(&self) -> Result<Traced> {
        self.score_mse(1, 1.0)
    }

    /// Feature matching: each layer's mean absolute difference between the real and the generated feature maps.
    pub fn feature_distances(&self) -> Result<Traced> {
        let [real, fake] = &self.maps;
        let distances = fake
            .iter()
            .zip(real)
            .map(|(fake, real)| mean(fake, &real.detach(), Distance::Absolute));
        Traced::concat(&Vec::from_iter(&distances.collect::<Result<Vec<_>>>()?), 0)
    }

    /// Apollo's feature matching, `[1]`: the mean over the hidden layers of each example's distance, relative to the size
    /// of its real feature map.
    pub fn relative_feature_distance(&self) -> Result<Traced> {
        let [real, fake] = &self.maps;
        let distances = fake
            .iter()
            .zip(&real[..real.len() - 1])
            .map(|(fake, real)| relative_error(fake, &real.detach(), 1, 1e-8));
        Traced::concat(&Vec::from_iter(&distances.collect::<Result<Vec<_>>>()?), 0)?
            .map(|all| all.mean_keepdim(0))
    }

    fn score_mse(&self, side: usize, target: f64) -> Result<Traced> {
        let scores = &self.maps[side][self.maps[side].len() - 1];
        mean(scores, &(scores.detach().ones_like()? * target)?, Distance::Squared)
    }
}

fn mean(values: &Traced, targets: &Tensor, distance: Distance) -> Result<Traced> {
    let row = [1, targets.elem_count()];
    error_means(&values.reshape(&row)?, &targets.reshape(&row)?, distance)
}
