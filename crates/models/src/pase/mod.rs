//! PASE and PASE+ (Ravanelli and others, "Multi-task Self-supervised Learning for Robust Speech
//! Recognition"), laid out as upstream's so that its weights load.

mod config;
mod qrnn;
mod sinc;
mod worker;

use candle_core::{Device, Result, Tensor, Var};
use consort_ops::{
    Activation, Conv1dOptions, Initializer, NormOptions, Parameters, Traced, conv1d, linear, prelu,
};

pub use self::{
    config::{PaseConfig, WorkerConfig, WorkerKind, WorkerLoss},
    worker::Worker,
};
use self::{qrnn::Qrnn, sinc::Sinc};
use crate::layers::{BatchNorm, Linear, NormActivation, NormKind, reflected};

/// An encoder of speech.
pub struct Pase {
    parameters: Parameters,
    blocks: Vec<Block>,
    rnn: Option<Qrnn>,
    /// From the last block or the QRNN.
    projection: Linear,
    /// From each of the other blocks.
    skips: Vec<Linear>,
    norm: Option<BatchNorm>,
}

struct Block {
    filters: Filters,
    stride: usize,
    norm: NormActivation,
    slopes: Var,
}

enum Filters {
    Sinc(Sinc),
    /// With their bias.
    Free([Var; 2]),
}

impl Pase {
    /// The rate of the audio that it takes.
    pub const SAMPLE_RATE: u32 = 16_000;
    /// What its names have before upstream's.
    pub const PREFIX: &str = "frontend.";

    /// Builds it, with initial weights drawn from `seed`.
    pub fn new(config: &PaseConfig, seed: u64, device: &Device) -> crate::Result<Self> {
        config.check()?;
        let mut parameters = Parameters::new();
        let mut root = Initializer::new(&mut parameters, seed, device);
        let mut init = root.scope(Self::PREFIX.trim_end_matches('.'));
        let (mut blocks, mut skips, mut inputs) = (Vec::new(), Vec::new(), 1);
        for (index, &outputs) in config.fmaps.iter().enumerate() {
            if config.denseskips && index > 0 {
                let weight = init.layer_weight(
                    &format!("denseskips.{}.weight", index - 1),
                    &[config.emb_dim, inputs, 1],
                )?;
                skips.push(Linear { weight, bias: None });
            }
            let (mut own, dims) =
                (init.scope(format!("blocks.{index}")), [outputs, inputs, config.kwidths[index]]);
            let filters = match config.sincnet && index == 0 {
                true => Filters::Sinc(Sinc::new(&mut own.scope("conv"), outputs, dims[2])?),
                false => Filters::Free([
                    own.layer_weight("conv.weight", &dims)?,
                    own.layer_bias("conv.bias", outputs, &dims)?,
                ]),
            };
            let norm = NormActivation::new(
                own.scope("norm"),
                outputs,
                NormKind::Batch,
                Activation::Identity,
            )?;
            blocks.push(Block {
                filters,
                stride: config.strides[index],
                norm,
                slopes: own.constant("act.weight", &[outputs], 0.0)?,
            });
            inputs = outputs;
        }
        let hidden = if config.rnn_dim == 0 { config.emb_dim } else { config.rnn_dim };
        let rnn = config
            .rnn_pool
            .then(|| Qrnn::new(init.scope("rnn.layers.0.linear"), inputs, hidden))
            .transpose()?;
        let projection = Linear::of_dims(
            init.scope("W"),
            &[config.emb_dim, if config.rnn_pool { hidden } else { inputs }, 1],
        )?;
        let norm = config
            .norm_out
            .then(|| BatchNorm::new(&mut init.scope("norm_out"), config.emb_dim))
            .transpose()?;
        Ok(Self { parameters, blocks, rnn, projection, skips, norm })
    }

    /// Its variables.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Takes `[batch, samples]` to `[batch, frames, features]`.
    pub fn forward(&self, audio: &Traced) -> Result<Traced> {
        let ((batch, samples), mut passed) = (audio.detach().dims2()?, Vec::new());
        let mut x = audio.reshape(&[batch, 1, samples])?;
        for (index, block) in self.blocks.iter().enumerate() {
            x = block.forward(&x)?;
            passed.extend((index < self.skips.len()).then(|| x.clone()));
        }
        x = x.permute(&[0, 2, 1])?;
        x = self
            .projection
            .forward(&self.rnn.as_ref().map_or(Ok(x.clone()), |rnn| rnn.forward(&x))?)?;
        for (skip, values) in self.skips.iter().zip(passed) {
            // Upstream projects first, which gives the same for many times the work.
            x = x.add(&skip.forward(&pooled(&values, x.dims()[1])?.permute(&[0, 2, 1])?)?)?;
        }
        let Some(norm) = &self.norm else { return Ok(x) };
        let ones = Tensor::ones(x.dims()[2], x.dtype(), x.device())?;
        norm.forward(&x.permute(&[0, 2, 1])?, [&ones, &ones.zeros_like()?], NormOptions::default())?
            .permute(&[0, 2, 1])
    }
}

impl Block {
    fn forward(&self, input: &Traced) -> Result<Traced> {
        let tape = input.tape();
        let (weight, bias) = match &self.filters {
            Filters::Sinc(sinc) => (sinc.weight(tape)?, None),
            Filters::Free([weight, bias]) => (tape.trace(weight)?, Some(tape.trace(bias)?)),
        };
        let taps = weight.dims()[2];
        let before = (taps / 2).saturating_sub(usize::from(self.stride > 1 || taps % 2 == 0));
        let options = Conv1dOptions::default().stride(self.stride);
        let x = conv1d(&reflected(input, [before, taps / 2])?, &weight, bias.as_ref(), options)?;
        prelu(&self.norm.forward(&x)?, 1, &tape.trace(&self.slopes)?)
    }
}

/// The means of so many equal runs of `[batch, channels, steps]`. Steps that are left over do not count.
fn pooled(values: &Traced, runs: usize) -> Result<Traced> {
    let [batch, channels, steps] = [0, 1, 2].map(|dim| values.dims()[dim]);
    let (len, tape) = (steps / runs, values.tape());
    let mean =
        tape.trace(&(Tensor::ones((1, len), values.dtype(), values.device())? / len as f64)?)?;
    linear(&values.narrow(2, 0, runs * len)?.reshape(&[batch * channels * runs, len])?, &mean)?
        .reshape(&[batch, channels, runs])
}
