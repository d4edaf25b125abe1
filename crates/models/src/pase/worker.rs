//! The small networks that each solve one task from the encoder's frames.

use candle_core::{Device, Error::Msg, Result, Tensor, Var};
use consort_ops::{
    Conv1dOptions, Distance, Initializer, LinearOptions, Parameters, Traced, conv_transpose1d,
    conv1d, error_means, grouped_linear, prelu,
};

use super::{WorkerConfig, WorkerKind, WorkerLoss, pooled};

/// The frames that `spc` is shown, and the least that lie between those and its anchor.
const SHOWN: usize = 5;
const GAP: usize = 16;
pub(super) const ORDER_FRAMES: usize = 2 * (SHOWN + GAP + 1);

/// One of the encoder's tasks.
pub struct Worker {
    config: WorkerConfig,
    parameters: Parameters,
    /// Those of a decoder.
    upsamplings: Vec<(Layer, Var)>,
    /// Each with its slopes.
    hidden: Vec<(Layer, Var)>,
    last: Layer,
}

struct Layer {
    weight: Var,
    bias: Var,
}

impl Worker {
    /// Builds it for frames of `inputs` features and a target of `outputs`, with initial weights
    /// drawn from `seed`. The config must have passed its check.
    pub fn new(
        config: &WorkerConfig,
        [inputs, outputs]: [usize; 2],
        seed: u64,
        device: &Device,
    ) -> Result<Self> {
        let (mut inputs, within) = match config.kind() {
            WorkerKind::Decoder | WorkerKind::Frames => (inputs, ""),
            WorkerKind::Local | WorkerKind::Global => (2 * inputs, ".minion"),
            WorkerKind::Order => ((1 + SHOWN) * inputs, ".minion"),
        };
        let mut parameters = Parameters::new();
        let mut root = Initializer::new(&mut parameters, seed, device);
        let mut init = root.scope(format!("workers.{}{within}", config.name));
        let (mut upsamplings, mut hidden, mut taps) = (Vec::new(), Vec::new(), config.context);
        for (index, (&channels, &taps)) in config.fmaps.iter().zip(&config.kwidths).enumerate() {
            let mut own = init.scope(format!("blocks.{index}"));
            let layer = Layer::new(own.scope("deconv"), [inputs, channels, taps], channels)?;
            upsamplings.push((layer, own.constant("act.weight", &[channels], 0.0)?));
            inputs = channels;
        }
        for index in upsamplings.len()..upsamplings.len() + config.hidden_layers {
            let (mut own, size) = (init.scope(format!("blocks.{index}")), config.hidden_size);
            let layer = Layer::new(own.scope("W"), [size, inputs, taps], size)?;
            hidden.push((layer, own.constant("act.weight", &[size], 0.25)?));
            (inputs, taps) = (size, 1);
        }
        let last =
            Layer::new(init.scope("W"), [outputs * config.r, inputs, taps], outputs * config.r)?;
        Ok(Self { config: config.clone(), parameters, upsamplings, hidden, last })
    }

    /// Its settings.
    pub fn config(&self) -> &WorkerConfig {
        &self.config
    }

    /// Its variables, under upstream's names after `workers.` and its own.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Its answers `[rows, steps, r * outputs]`, with those for one neighbouring frame side by side.
    ///
    /// `chunks` are the encoder's frames of the anchors, and then for `mi` and `cmi` those of their
    /// contexts and of other recordings. Of the rows of a worker that tells two cases apart, the
    /// first half are true. `spc` draws from the tape's example keys.
    pub fn forward(&self, chunks: &[Traced]) -> Result<Traced> {
        let (tape, mut x) = (chunks[0].tape(), self.input(chunks)?);
        if !self.upsamplings.is_empty() {
            x = x.permute(&[0, 2, 1])?;
            for ((layer, slopes), &stride) in self.upsamplings.iter().zip(&self.config.strides) {
                let (weight, bias) = (tape.trace(&layer.weight)?, tape.trace(&layer.bias)?);
                let spare = weight.dims()[2] - stride;
                let options = Conv1dOptions::default()
                    .stride(stride)
                    .uneven_padding(spare / 2, spare.div_ceil(2));
                x = prelu(
                    &conv_transpose1d(&x, &weight, Some(&bias), options)?,
                    1,
                    &tape.trace(slopes)?,
                )?;
            }
            x = x.permute(&[0, 2, 1])?;
        }
        for (layer, slopes) in &self.hidden {
            x = prelu(&layer.forward(&x, 1)?, 2, &tape.trace(slopes)?)?;
        }
        self.last.forward(&x, self.config.r)
    }

    /// The mean loss of its `answers`. `target` is `[batch, steps, outputs]`, for those that have one.
    pub fn loss(&self, answers: &Traced, target: Option<&Tensor>) -> Result<Traced> {
        let distance = match (self.config.kind(), self.config.loss) {
            (_, Some(WorkerLoss::Absolute)) | (WorkerKind::Decoder, None) => Distance::Absolute,
            (WorkerKind::Decoder | WorkerKind::Frames, _) => Distance::Squared,
            _ => return answers.map(logistic_loss),
        };
        let target =
            target.ok_or_else(|| Msg(format!("the worker {} needs a target", self.config.name)))?;
        let (r, (batch, steps, _)) = (self.config.r, target.dims3()?);
        let mut wide = answers.tape().trace(target)?;
        if r > 1 {
            wide = wide
                .pad(1, r / 2, r / 2)?
                .select(1, &Vec::from_iter((0..steps * r).map(|at| at / r + at % r)))?;
        }
        let rows = [batch, r * target.elem_count() / batch];
        error_means(&answers.reshape(&rows)?, &wide.detach().reshape(&rows)?, distance)?
            .map(Tensor::mean_all)
    }

    fn input(&self, chunks: &[Traced]) -> Result<Traced> {
        let pairs = |all: &[Traced]| {
            let chosen: &[_] = if self.config.augment {
                &[(0, 1), (1, 0), (0, 2), (1, 2)]
            } else {
                &[(0, 1), (0, 2)]
            };
            let joined = chosen
                .iter()
                .map(|&(first, second)| Traced::concat(&[&all[first], &all[second]], 2));
            Traced::concat(&Vec::from_iter(&joined.collect::<Result<Vec<_>>>()?), 0)
        };
        let mean = |chunk: &Traced| pooled(&chunk.permute(&[0, 2, 1])?, 1)?.permute(&[0, 2, 1]);
        match (self.config.kind(), chunks.len()) {
            (WorkerKind::Local, 3) => pairs(chunks),
            (WorkerKind::Global, 3) => pairs(&chunks.iter().map(mean).collect::<Result<Vec<_>>>()?),
            (WorkerKind::Local | WorkerKind::Global, _) => {
                Err(Msg(format!("{} needs three chunks", self.config.name)))
            }
            (WorkerKind::Order, _) => later_and_earlier(&chunks[0]),
            _ => Ok(chunks[0].clone()),
        }
    }
}

impl Layer {
    fn new(mut init: Initializer, dims: [usize; 3], outputs: usize) -> Result<Self> {
        Ok(Self {
            weight: init.layer_weight("weight", &dims)?,
            bias: init.layer_bias("bias", outputs, &dims)?,
        })
    }

    /// Of `[batch, steps, features]`. Its outputs are runs of `r`, and come out as `r` runs.
    fn forward(&self, input: &Traced, r: usize) -> Result<Traced> {
        let (outputs, inputs, taps) = self.weight.dims3()?;
        let [weight, bias] = [&self.weight, &self.bias].map(|it| {
            input
                .tape()
                .trace(it)?
                .reshape(&[outputs / r, r, it.elem_count() / outputs])?
                .permute(&[1, 0, 2])?
                .reshape(it.dims())
        });
        let (weight, bias) = (weight?, bias?);
        if taps == 1 {
            return grouped_linear(
                input,
                &[&weight.reshape(&[outputs, inputs])?],
                LinearOptions::default().bias(&bias),
            );
        }
        conv1d(
            &input.permute(&[0, 2, 1])?,
            &weight,
            Some(&bias),
            Conv1dOptions::default().padding(taps / 2),
        )?
        .permute(&[0, 2, 1])
    }
}

/// A frame of each example with some later ones, and then with some earlier ones.
fn later_and_earlier(frames: &Traced) -> Result<Traced> {
    let [batch, steps, features] = [0, 1, 2].map(|dim| frames.dims()[dim]);
    let keys =
        frames.tape().example_keys().filter(|keys| keys.len() == batch && steps >= ORDER_FRAMES);
    let keys = keys.ok_or_else(|| {
        Msg(format!("spc needs {ORDER_FRAMES} frames and a key for each example"))
    })?;
    let rows = [true, false].into_iter().flat_map(|is_later| {
        keys.iter().enumerate().flat_map(move |(example, &key)| {
            let draw = |bits: u32, from: usize, to: usize| {
                from + (key >> bits & 0xfffff) as usize % (to + 1 - from)
            };
            let anchor = draw(0, SHOWN + GAP, steps - SHOWN - GAP);
            let first = if is_later {
                draw(20, anchor + GAP, steps - SHOWN)
            } else {
                draw(40, 0, anchor - GAP - SHOWN)
            };
            [anchor]
                .into_iter()
                .chain(first..first + SHOWN)
                .map(move |frame| example * steps + frame)
        })
    });
    frames.reshape(&[batch * steps, features])?.select(0, &Vec::from_iter(rows))?.reshape(&[
        2 * batch,
        1,
        (1 + SHOWN) * features,
    ])
}

/// The first half should be high, and the second low.
fn logistic_loss(logits: &Tensor) -> Result<Tensor> {
    let halves = logits.chunk(2, 0)?;
    let wrong = Tensor::cat(&[&halves[0].neg()?, &halves[1]], 0)?;
    let size = wrong.abs()?;
    (((wrong + &size)? * 0.5)? + (size.neg()?.exp()? + 1.0)?.log()?)?.mean_all()
}
