//! Whisper (Radford and others, "Robust Speech Recognition via Large-Scale Weak Supervision"), for inference, on the
//! weights that `transformers` saves.

use candle_core::{DType, Device, Result, Tensor};
use consort_ops::{
    Activation, AttentionOptions, Conv1dOptions, LinearOptions, NormOptions, Stft, Tape, Traced,
    Weights, Window, activate, conv1d, cross_attention, grouped_linear, layer_norm, linear,
    magnitudes, self_attention,
};
use serde::Deserialize;

pub(super) const SAMPLE_RATE: u32 = 16_000;
/// The encoder always hears 30 s.
pub(super) const WINDOW_SAMPLES: usize = 30 * SAMPLE_RATE as usize;
const N_FFT: usize = 400;
const HOP: usize = 160;

/// The keys of `config.json` that the weights' shapes do not tell.
#[derive(Deserialize)]
pub(super) struct Sizes {
    encoder_layers: usize,
    decoder_layers: usize,
    encoder_attention_heads: usize,
    decoder_attention_heads: usize,
}

pub(super) struct Whisper {
    stft: Stft,
    mel_bank: Tensor,
    convolutions: [Affine; 2],
    encoder: Stack,
    decoder: Stack,
    /// The token embedding, which is also the output layer.
    tokens: Tensor,
}

struct Stack {
    positions: Tensor,
    layers: Vec<Layer>,
    norm: Affine,
    heads: usize,
}

struct Layer {
    own: Attention,
    /// A decoder layer's attention to the encoder's output.
    cross: Option<Attention>,
    norm: Affine,
    feed_forward: [Affine; 2],
}

struct Attention {
    norm: Affine,
    /// The query, key and value projections, stacked.
    inputs: Affine,
    output: Affine,
}

/// The weight and bias of a linear layer, a convolution or a norm.
struct Affine(Tensor, Tensor);

/// A decoder's state: each layer's keys and values, of the audio and of the tokens so far.
#[derive(Clone)]
pub(super) struct Decoding {
    audio: Vec<Tensor>,
    text: Vec<Option<Tensor>>,
    len: usize,
}

/// Takes tensors out of a file's weights, so that each is in memory once.
struct Source<'a>(Weights, &'a Device);

impl Source<'_> {
    fn take(&mut self, name: &str) -> Result<Tensor> {
        let name = format!("model.{name}");
        let missing = || candle_core::Error::Msg(format!("it has no tensor {name}"));
        self.0.remove(&name).ok_or_else(missing)?.to_dtype(DType::F32)?.to_device(self.1)
    }

    fn affine(&mut self, name: &str) -> Result<Affine> {
        Ok(Affine(self.take(&format!("{name}.weight"))?, self.take(&format!("{name}.bias"))?))
    }

    fn attention(&mut self, name: &str) -> Result<Attention> {
        let [queries, values] = ["q", "v"].map(|part| self.affine(&format!("{name}.{part}_proj")));
        let (queries, keys, values) =
            (queries?, self.take(&format!("{name}.k_proj.weight"))?, values?);
        let bias = Tensor::cat(&[&queries.1, &queries.1.zeros_like()?, &values.1], 0)?;
        Ok(Attention {
            norm: self.affine(&format!("{name}_layer_norm"))?,
            inputs: Affine(Tensor::cat(&[queries.0, keys, values.0], 0)?, bias),
            output: self.affine(&format!("{name}.out_proj"))?,
        })
    }

    fn stack(&mut self, name: &str, depth: usize, heads: usize) -> Result<Stack> {
        let layer = |index: usize| {
            let layer = format!("{name}.layers.{index}");
            Ok(Layer {
                own: self.attention(&format!("{layer}.self_attn"))?,
                cross: (name == "decoder")
                    .then(|| self.attention(&format!("{layer}.encoder_attn")))
                    .transpose()?,
                norm: self.affine(&format!("{layer}.final_layer_norm"))?,
                feed_forward: [
                    self.affine(&format!("{layer}.fc1"))?,
                    self.affine(&format!("{layer}.fc2"))?,
                ],
            })
        };
        let layers = (0..depth).map(layer).collect::<Result<_>>()?;
        let positions = self.take(&format!("{name}.embed_positions.weight"))?;
        Ok(Stack { positions, layers, norm: self.affine(&format!("{name}.layer_norm"))?, heads })
    }
}

fn traced(tensor: &Tensor) -> Result<Traced> {
    Tape::inference().trace(tensor)
}

impl Affine {
    fn linear(&self, input: &Traced, options: LinearOptions) -> Result<Traced> {
        grouped_linear(input, &[&traced(&self.0)?], options.bias(&traced(&self.1)?))
    }

    fn norm(&self, input: &Traced) -> Result<Traced> {
        layer_norm(input, 2, &traced(&self.0)?, &traced(&self.1)?, NormOptions::default())
    }

    fn rows(&self, start: usize, len: usize) -> Result<Self> {
        Ok(Self(self.0.narrow(0, start, len)?, self.1.narrow(0, start, len)?))
    }
}

impl Attention {
    fn width(&self) -> usize {
        self.inputs.1.elem_count() / 3
    }

    fn project(&self, input: &Traced) -> Result<Traced> {
        self.inputs.linear(&self.norm.norm(input)?, LinearOptions::default())
    }

    fn add(&self, attended: &Traced, input: &Traced) -> Result<Traced> {
        self.output.linear(attended, LinearOptions::default().residual(input))
    }
}

impl Layer {
    fn feed_forward(&self, input: &Traced) -> Result<Traced> {
        let hidden =
            self.feed_forward[0].linear(&self.norm.norm(input)?, LinearOptions::default())?;
        let options = LinearOptions::default().input_activation(Activation::Gelu).residual(input);
        self.feed_forward[1].linear(&hidden, options)
    }
}

impl Whisper {
    pub(super) fn new(sizes: &Sizes, weights: Weights, device: &Device) -> Result<Self> {
        let mut source = Source(weights, device);
        let convolutions = [source.affine("encoder.conv1")?, source.affine("encoder.conv2")?];
        let bank =
            consort_models::slaney_filter_bank(SAMPLE_RATE, N_FFT, convolutions[0].0.dim(1)?);
        Ok(Self {
            stft: Stft::new(N_FFT, HOP, N_FFT / 2 + 1)?.window(Window::Hann(N_FFT))?,
            mel_bank: Tensor::new(bank, &Device::Cpu)?,
            convolutions,
            encoder: source.stack(
                "encoder",
                sizes.encoder_layers,
                sizes.encoder_attention_heads,
            )?,
            decoder: source.stack(
                "decoder",
                sizes.decoder_layers,
                sizes.decoder_attention_heads,
            )?,
            tokens: source.take("decoder.embed_tokens.weight")?,
        })
    }

    /// The most tokens that a transcript can have, with its prompt.
    pub(super) fn max_tokens(&self) -> usize {
        self.decoder.positions.dims()[0]
    }

    /// The log-mel spectrogram `[1, bands, frames]` of `samples`, which are cut or padded to one window.
    fn features(&self, samples: &[f32]) -> Result<Tensor> {
        let mut window = samples.to_vec();
        window.resize(WINDOW_SAMPLES, 0.0);
        let spectrogram = self.stft.forward(&traced(&Tensor::new(window, &Device::Cpu)?)?)?;
        let powers =
            magnitudes(&spectrogram, 0.0)?.detach().narrow(0, 0, WINDOW_SAMPLES / HOP)?.sqr()?;
        let bands = linear(&traced(&self.mel_bank)?, &traced(&powers)?)?.detach();
        let levels = (bands.maximum(1e-10)?.log()? / std::f64::consts::LN_10)?;
        let floor = levels.max_all()?.to_scalar::<f32>()? - 8.0;
        levels.maximum(floor)?.affine(0.25, 1.0)?.unsqueeze(0)?.to_device(self.tokens.device())
    }

    /// Encodes up to 30 s of mono audio at 16 kHz, and starts a transcript of it.
    pub(super) fn listen(&self, samples: &[f32]) -> Result<Decoding> {
        let mut x = traced(&self.features(samples)?)?;
        for (Affine(weight, bias), stride) in self.convolutions.iter().zip([1, 2]) {
            let options = Conv1dOptions::default().padding(1).stride(stride);
            x = activate(
                &conv1d(&x, &traced(weight)?, Some(&traced(bias)?), options)?,
                Activation::Gelu,
            )?;
        }
        x = x.permute(&[0, 2, 1])?.add(&traced(&self.encoder.positions.unsqueeze(0)?)?)?;
        for layer in &self.encoder.layers {
            let attended = self_attention(
                &layer.own.project(&x)?,
                AttentionOptions::heads(self.encoder.heads),
            )?;
            x = layer.feed_forward(&layer.own.add(&attended, &x)?)?;
        }
        let encoded = self.encoder.norm.norm(&x)?;
        let keys_and_values = |cross: &Attention| {
            let projections = cross.inputs.rows(cross.width(), 2 * cross.width())?;
            Ok(projections.linear(&encoded, LinearOptions::default())?.detach())
        };
        let audio = self.decoder.layers.iter().flat_map(|layer| &layer.cross).map(keys_and_values);
        Ok(Decoding {
            audio: audio.collect::<Result<_>>()?,
            text: vec![None; self.decoder.layers.len()],
            len: 0,
        })
    }

    /// Appends `tokens` to the transcript, and returns the logits of the next one.
    pub(super) fn advance(&self, decoding: &mut Decoding, tokens: &[usize]) -> Result<Vec<f32>> {
        let mut last = None;
        for &token in tokens {
            last = Some(self.append(decoding, token)?);
        }
        let Some(last) = last else { return Ok(Vec::new()) };
        linear(&self.decoder.norm.norm(&last)?, &traced(&self.tokens)?)?
            .detach()
            .flatten_all()?
            .to_vec1()
    }

    fn append(&self, decoding: &mut Decoding, token: usize) -> Result<Traced> {
        let embedded = (self.tokens.narrow(0, token, 1)?
            + self.decoder.positions.narrow(0, decoding.len, 1)?)?;
        let (mut x, heads) =
            (traced(&embedded.unsqueeze(0)?)?, AttentionOptions::heads(self.decoder.heads));
        for ((layer, text), audio) in
            self.decoder.layers.iter().zip(&mut decoding.text).zip(&decoding.audio)
        {
            let (projected, width) = (layer.own.project(&x)?, layer.own.width());
            let newest = projected.narrow(2, width, 2 * width)?.detach();
            let all = Tensor::cat(&Vec::from_iter(text.iter().chain([&newest])), 1)?;
            let attended = cross_attention(
                &projected.narrow(2, 0, width)?,
                &traced(text.insert(all))?,
                heads,
            )?;
            x = layer.own.add(&attended, &x)?;
            if let Some(cross) = &layer.cross {
                let queries = cross
                    .inputs
                    .rows(0, width)?
                    .linear(&cross.norm.norm(&x)?, LinearOptions::default())?;
                x = cross.add(&cross_attention(&queries, &traced(audio)?, heads)?, &x)?;
            }
            x = layer.feed_forward(&x)?;
        }
        decoding.len += 1;
        Ok(x)
    }
}
