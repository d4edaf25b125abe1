//! One training step of each full-size model, to time on a GPU or to count kernel launches on fake NVIDIA libraries.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use consort_dist::Solo;
use consort_models::{F5, FAMILIES, FlowBatch, FlowClip, Targets};
use consort_ops::{Parameters, Precision, Tape};
use consort_recipes::{
    config::{Layer, Schema, preset},
    separation, speech,
};
use consort_train::{Accumulator, Loss, Optimizer, Settings};

/// A BS-RoFormer as large as the most popular released checkpoints.
pub(crate) const LARGE_ROFORMER: &str = "bs_roformer_384";
pub(crate) const SPEECH: &str = "f5_v1_base";

const FOUR_STEMS: &str = "stems.names=vocals,bass,drums,other batch.global=2 batch.micro=2";
const ONE_STEM: &str = "stems.names=vocals,other stems.target=vocals batch.global=1 batch.micro=1 \
    model.dim=384 model.depth=12 model.stft_hop_length=441 audio.chunk_size=352800";
/// A speech batch's number of clips, frames per clip, tokens per clip, and vocabulary size.
pub(super) const SPEECH_SIZES: [usize; 4] = [4, 800, 130, 2545];

pub(crate) struct Workload {
    pub(crate) parameters: Parameters,
    loss: Box<Forward>,
    examples: usize,
    optimizer: Box<dyn Optimizer>,
    lr: f64,
    /// The preset's `train.precision`, resolved for the device.
    pub(super) precision: Precision,
}

type Forward = dyn Fn(&Tape, Precision) -> Result<Loss>;

/// The model families that have a preset of the same name. That preset is the family's published configuration.
pub(crate) fn with_presets() -> impl Iterator<Item = &'static str> {
    FAMILIES
        .iter()
        .filter(|family| family.presets.iter().any(|preset| preset.0 == family.name))
        .map(|family| family.name)
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    [LARGE_ROFORMER].into_iter().chain(with_presets()).chain([SPEECH])
}

/// `name` is one of [`names`], or any separator's preset.
pub(super) fn separator_config(name: &str) -> Result<separation::Config> {
    let (base, settings) =
        if name == LARGE_ROFORMER { ("bs_roformer", ONE_STEM) } else { (name, FOUR_STEMS) };
    let has_one_stem = FAMILIES.iter().any(|family| family.name == name && family.has_one_stem);
    let target = has_one_stem.then_some("stems.target=vocals");
    let settings = Layer::assignments(&Vec::from_iter(settings.split_whitespace().chain(target)))?;
    Ok(separation::Config::for_training(&[preset(base)?, settings])?.into_config())
}

impl Workload {
    pub(crate) fn new(name: &str, device: &Device) -> Result<Self> {
        if name == SPEECH { Self::of_speech(device) } else { Self::of_separator(name, device) }
    }

    fn of_separator(name: &str, device: &Device) -> Result<Self> {
        let config = separator_config(name)?;
        let (model, examples) = (separation::Model::new(&config, device)?, config.batch.global);
        let stems = noise(
            &[examples, config.targets().len(), config.audio.channels, config.audio.chunk_size],
            device,
        )?;
        let (mixture, parameters) = (stems.sum(1)?, model.network().parameters().clone());
        let loss = move |tape: &Tape, precision: Precision| {
            let estimate = precision.scope(|| model.network().forward(&tape.trace(&mixture)?))?;
            Ok(model.loss(&estimate, Targets::from(&stems).with_mixture(&mixture))?.into())
        };
        Self::of(parameters, Box::new(loss), examples, &config.trainer)
    }

    fn of_speech(device: &Device) -> Result<Self> {
        let config = speech::Speech.for_training(&[preset(SPEECH)?])?.into_config();
        let ([clips, frames, tokens, vocabulary], bands) = (SPEECH_SIZES, config.audio.n_mels);
        let model = F5::new(config.network(), bands, vocabulary, 0, device)?;
        let clip = FlowClip::new(frames, vec![1; tokens], 0.5, frames / 6..frames);
        let (mels, parameters) =
            (noise(&[clips, frames, bands], device)?, model.parameters().clone());
        let batch = FlowBatch::new(mels.clone(), mels.neg()?, vec![clip; clips]);
        let loss = move |tape: &Tape, precision: Precision| {
            let sum = F5::loss_sum(&precision.scope(|| model.predict(tape, &batch))?, &batch)?;
            Ok(Loss::sum_of(sum, batch.span_frames() as f64, clips))
        };
        Self::of(parameters, Box::new(loss), clips, &config.trainer)
    }

    fn of(
        parameters: Parameters,
        loss: Box<Forward>,
        examples: usize,
        settings: &Settings,
    ) -> Result<Self> {
        let (optimizer, lr) = (settings.optimizer.build(&parameters)?, settings.optimizer.lr);
        let precision = settings.train.precision.on(parameters.device());
        Ok(Self { parameters, loss, examples, optimizer, lr, precision })
    }

    /// The forward pass, the loss, the backward pass, the check for NaN and the update.
    pub(super) fn step(&mut self) -> Result<()> {
        let keys = Vec::from_iter((0..self.examples).map(|_| fastrand::u64(..)));
        let loss = (self.loss)(&Tape::recording().with_examples(&keys), self.precision)?;
        let reduced = Accumulator::new().reduce(Some(loss), &self.parameters, &Solo, None)?;
        Ok(self.optimizer.step(reduced.gradients.context("NaN or infinite step")?, self.lr)?)
    }
}

fn noise(dims: &[usize], device: &Device) -> Result<Tensor> {
    let mut rng = fastrand::Rng::with_seed(0);
    let values = (0..dims.iter().product()).map(|_| 0.35 * (rng.f32() - 0.5));
    Ok(Tensor::from_vec(values.collect(), dims, device)?)
}
