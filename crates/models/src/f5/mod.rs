//! F5-TTS (Chen and others, "F5-TTS: A Fairytaler that Fakes Fluent and Faithful Speech with Flow
//! Matching"), laid out as upstream's so that its weights load.

mod block;
mod config;
mod flow;
mod frames;
mod solver;
mod text;

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use consort_ops::{
    Activation, Initializer, LinearOptions, Parameters, Tape, Traced, Weights, activate,
    checkpoint, gpu,
};

use self::{block::Block, frames::Frames, text::TextEmbedding};
pub use self::{
    config::{F5Config, QkNorm},
    flow::{Dropped, FlowBatch, FlowClip},
    solver::{Solver, Utterance},
};
use crate::{
    LoraConfig,
    layers::{Conv1d, Linear},
    lora::Adapters,
};

const TIME_FEATURES: usize = 256;
/// The prefix of every parameter name in upstream's EMA weights.
const AVERAGE_PREFIX: &str = "ema_model.";

/// A diffusion transformer that fills in a log-mel spectrogram from its text and its other frames.
pub struct F5 {
    parameters: Parameters,
    adapters: Adapters,
    time_layers: [Linear; 2],
    text: TextEmbedding,
    input: Linear,
    positions: [Conv1d; 2],
    blocks: Vec<Arc<Block>>,
    long_skip: Option<Linear>,
    /// Projects the time embedding to the scale and shift of the final norm.
    last_modulation: Linear,
    output: Linear,
}

impl F5 {
    /// The magnitude floor of the [`LogMel`](crate::LogMel) that the model takes and predicts.
    pub const MEL_FLOOR: f64 = 1e-5;
    /// The parameter name of the token embedding. Row 0 is the filler token, and row `id + 1` is token `id`.
    pub const TOKEN_TABLE: &str = "transformer.text_embed.text_embed.weight";

    /// Builds the model for `bands` mel bands and a vocabulary of `tokens`, initialised from `seed` as upstream does.
    pub fn new(
        config: &F5Config,
        bands: usize,
        tokens: usize,
        seed: u64,
        device: &Device,
    ) -> crate::Result<Self> {
        config.check()?;
        let F5Config { dim, dim_head, .. } = *config;
        let mut parameters = Parameters::new();
        let mut root = Initializer::new(&mut parameters, seed, device);
        let mut init = root.scope("transformer");
        let frequency = |pair| 10_000f32.powf((2 * pair) as f32 / dim_head as f32).recip();
        let frequencies = Tensor::from_iter((0..dim_head / 2).map(frequency), device)?;
        let frequencies = init.buffer("rotary_embed.inv_freq", &frequencies)?;
        let block = |index| {
            Block::new(init.scope(format!("transformer_blocks.{index}")), config, &frequencies)
                .map(Arc::new)
        };
        let blocks = (0..config.depth).map(block).collect::<Result<_>>()?;
        let [first, second] = [0, 2].map(|index| {
            let init = init.scope(format!("input_embed.conv_pos_embed.conv1d.{index}"));
            Conv1d::new(init, [dim; 2], 31, config::POSITION_GROUPS)
        });
        Ok(Self {
            time_layers: [
                Linear::new(init.scope("time_embed.time_mlp.0"), TIME_FEATURES, dim)?,
                Linear::new(init.scope("time_embed.time_mlp.2"), dim, dim)?,
            ],
            text: TextEmbedding::new(init.scope("text_embed"), config, tokens)?,
            input: Linear::new(init.scope("input_embed.proj"), 2 * bands + config.text_dim, dim)?,
            positions: [first?, second?],
            blocks,
            long_skip: (config.long_skip_connection)
                .then(|| Linear::without_bias(init.scope("long_skip_connection"), 2 * dim, dim))
                .transpose()?,
            last_modulation: Linear::zeroed(init.scope("norm_out.linear"), dim, 2 * dim)?,
            output: Linear::zeroed(init.scope("proj_out"), dim, bands)?,
            parameters,
            adapters: Adapters::default(),
        })
    }

    /// Adds LoRA adapters, as [`Lora`](crate::Lora) does to a separator.
    pub fn with_lora(self, config: &LoraConfig, seed: u64) -> crate::Result<Self> {
        let (adapters, parameters) = Adapters::new(&self.parameters, config, seed)?;
        Ok(Self { adapters, parameters, ..self })
    }

    /// The model's parameters, under upstream's names.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Extracts the model's weights from an upstream file (raw or EMA), dropping step counters and mel buffers.
    pub fn own_weights(weights: Weights) -> Weights {
        let bare =
            |name: String| name.strip_prefix(AVERAGE_PREFIX).map_or(name.clone(), str::to_owned);
        let is_weight =
            |name: &str| !matches!(name, "step" | "initted") && !name.starts_with("mel_spec.");
        weights
            .into_iter()
            .map(|(name, tensor)| (bare(name), tensor))
            .filter(|it| is_weight(&it.0))
            .collect()
    }

    /// The weights in upstream's EMA layout, which upstream expects in a safetensors file.
    pub fn upstream_weights(&self, step: u64) -> Result<Weights> {
        let named = self
            .parameters
            .weights()
            .into_iter()
            .map(|(name, tensor)| (format!("{AVERAGE_PREFIX}{name}"), tensor));
        let counters = [
            ("step", Tensor::new(step as i64, &Device::Cpu)?),
            ("initted", Tensor::ones((), DType::U8, &Device::Cpu)?),
        ];
        Ok(named.chain(counters.map(|(name, it)| (name.to_owned(), it))).collect())
    }

    /// The adaptive layer norm parameters at each flow time in `times`: one tensor per block, then the final norm's.
    fn modulations(&self, tape: &Tape, times: &[f32]) -> Result<Vec<Traced>> {
        let half = TIME_FEATURES / 2;
        let decay = (-(10_000f64.ln()) / (half - 1) as f64) as f32;
        let waves = times.iter().flat_map(|time| {
            let angles = (0..half).map(move |index| 1000.0 * time * (index as f32 * decay).exp());
            angles.clone().map(f32::sin).chain(angles.map(f32::cos))
        });
        let waves =
            gpu::upload(&Tensor::from_iter(waves, &Device::Cpu)?, self.parameters.device())?
                .reshape((times.len(), TIME_FEATURES))?;
        let after_silu = LinearOptions::default().input_activation(Activation::Silu);
        let hidden = self.time_layers[0].forward(&tape.trace(&waves)?)?;
        let embedding =
            activate(&self.time_layers[1].forward_with(&hidden, after_silu)?, Activation::Silu)?;
        let layers =
            self.blocks.iter().map(|block| &block.modulation).chain([&self.last_modulation]);
        layers.map(|layer| layer.forward(&embedding)).collect()
    }

    /// Predicts the velocity from `inputs`: the noisy frames, the conditioning frames and the text embedding.
    fn velocity(
        &self,
        inputs: [&Traced; 3],
        modulations: &[Traced],
        frames: &Frames,
    ) -> Result<Traced> {
        let mut x = self.input.forward(&Traced::concat(&inputs, 2)?)?;
        let mut pos = frames.valid.apply_across(&x.permute(&[0, 2, 1])?)?;
        for layer in &self.positions {
            pos = activate(&frames.valid.apply_across(&layer.forward(&pos)?)?, Activation::Mish)?;
        }
        x = x.add(&pos.permute(&[0, 2, 1])?)?;
        let skipped = self.long_skip.as_ref().map(|layer| (layer, x.clone()));
        for (block, modulation) in self.blocks.iter().cloned().zip(modulations) {
            let frames = frames.clone();
            x = checkpoint([&x, modulation], move |[x, modulation]| {
                block.forward(x, modulation, &frames)
            })?;
        }
        if let Some((layer, first)) = skipped {
            x = layer.forward(&Traced::concat(&[&x, &first], 2)?)?;
        }
        let (last, dim) = (&modulations[self.blocks.len()], x.dims()[2]);
        self.output.forward(&block::modulated(
            &x,
            &last.narrow(1, 0, dim)?,
            &last.narrow(1, dim, dim)?,
        )?)
    }
}
