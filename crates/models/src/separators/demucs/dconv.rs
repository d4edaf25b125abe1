//! Demucs's DConv residual branches, on `[examples, channels, 1, steps]`.

use candle_core::{Result, Var};
use consort_ops::{Activation, Conv2dOptions, Initializer, Traced, gated_norm, gpu};

use super::DemucsConfig;
use crate::layers::{
    Conv, Linear, NormActivation, NormKind, Recurrent, RecurrentKind, affine, dims4,
};
use consort_ops::plain_softmax;

/// The number of heads in local attention.
pub(super) const HEADS: usize = 4;

/// The optional layers between a DConv branch's two convolutions.
#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    pub(super) has_lstm: bool,
    pub(super) has_attention: bool,
}

pub(super) struct DConv {
    narrowing: (Conv, NormActivation),
    lstm: Option<FramedLstm>,
    attention: Option<LocalAttention>,
    widening: (Conv, [Var; 2]),
    scale: Var,
}

impl DConv {
    pub(super) fn new(
        mut init: Initializer,
        config: &DemucsConfig,
        channels: usize,
        dilation: usize,
        extras: Extras,
    ) -> Result<Self> {
        let (hidden, whole) = (config.hidden(channels), NormKind::Groups(1));
        let options = Conv2dOptions::default().dilation([1, dilation]).padding([0, dilation]);
        let narrowing = (
            Conv::new(init.scope(0), &[hidden, channels, 3], options)?,
            NormActivation::new(init.scope(1), hidden, whole, Activation::Gelu)?,
        );
        // Upstream's `Sequential` numbers only the layers that are present, including those without weights.
        let lstm = extras.has_lstm.then(|| FramedLstm::new(init.scope(3), hidden)).transpose()?;
        let index = 3 + usize::from(extras.has_lstm);
        let attention =
            extras.has_attention.then(|| LocalAttention::new(init.scope(index), hidden));
        let index = index + usize::from(extras.has_attention);
        let widening = (
            Conv::same(init.scope(index), &[2 * channels, hidden, 1])?,
            affine(&mut init.scope(index + 1), 2 * channels)?,
        );
        let scale =
            init.scope(index + 3).constant("scale", &[channels], config.dconv_init as f32)?;
        Ok(Self { narrowing, lstm, attention: attention.transpose()?, widening, scale })
    }

    pub(super) fn forward(&self, input: &Traced) -> Result<Traced> {
        let mut x = self.narrowing.1.forward(&self.narrowing.0.forward(input)?)?;
        if let Some(lstm) = &self.lstm {
            x = lstm.forward(&x)?;
        }
        if let Some(attention) = &self.attention {
            x = attention.forward(&x)?;
        }
        let (conv, [weight, bias]) = &self.widening;
        let [weight, bias, scale] = [weight, bias, &self.scale].map(|it| input.tape().trace(it));
        gated_norm(&conv.forward(&x)?, [&weight?, &bias?], &scale?, input)
    }
}

/// A two-layer BiLSTM that splits a long input into frames of `FRAME` steps, with 50% overlap.
struct FramedLstm {
    layers: [Recurrent; 2],
    linear: Linear,
}

impl FramedLstm {
    const FRAME: usize = 200;

    fn new(mut init: Initializer, size: usize) -> Result<Self> {
        let mut layer = |index: usize| {
            Recurrent::new(
                init.scope("lstm"),
                RecurrentKind::Lstm,
                index,
                [(1 + index) * size, size],
                true,
            )
        };
        let layers = [layer(0)?, layer(1)?];
        Ok(Self { layers, linear: Linear::new(init.scope("linear"), 2 * size, size)? })
    }

    fn forward(&self, input: &Traced) -> Result<Traced> {
        let [batch, channels, _, steps] = dims4(input)?;
        let run =
            |x: &Traced| self.linear.forward(&self.layers[1].forward(&self.layers[0].forward(x)?)?);
        let x = input.permute(&[0, 3, 2, 1])?;
        if steps <= Self::FRAME {
            return run(&x)?.permute(&[0, 3, 2, 1])?.add(input);
        }
        let (hop, frames) = (Self::FRAME / 2, steps.div_ceil(Self::FRAME / 2));
        let taken =
            Vec::from_iter((0..frames).flat_map(|frame| frame * hop..frame * hop + Self::FRAME));
        let framed = x.pad(1, 0, (frames + 1) * hop - steps)?.select(1, &taken)?;
        let states = run(&framed.reshape(&[batch * frames, Self::FRAME, channels])?)?;
        // Frames overlap, so take each step's output from the frame that has the step in its middle half.
        let kept =
            Vec::from_iter((0..steps).map(|step| step + step.saturating_sub(hop / 2) / hop * hop));
        let states =
            states.reshape(&[batch, frames * Self::FRAME, 1, channels])?.select(1, &kept)?;
        states.permute(&[0, 3, 2, 1])?.add(input)
    }
}

/// Attention in which each query predicts how fast its scores decay with distance.
struct LocalAttention {
    /// The projections to the queries, keys, values and decay rates.
    inputs: [Conv; 4],
    output: Conv,
}

impl LocalAttention {
    const DECAYS: usize = 4;
    const SELF_SCORE: f64 = -100.0;

    fn new(mut init: Initializer, channels: usize) -> Result<Self> {
        let mut conv = |name, outputs| Conv::same(init.scope(name), &[outputs, channels, 1]);
        let decay = conv("query_decay", HEADS * Self::DECAYS)?;
        // The decay starts slow, and nearly the same for all queries.
        decay.weight.set(&(decay.weight.as_detached_tensor() * 0.01)?)?;
        decay
            .bias
            .iter()
            .try_for_each(|bias| bias.set(&bias.as_detached_tensor().affine(0.0, -2.0)?))?;
        let inputs =
            [conv("query", channels)?, conv("key", channels)?, conv("content", channels)?, decay];
        Ok(Self { inputs, output: conv("proj", channels)? })
    }

    fn forward(&self, input: &Traced) -> Result<Traced> {
        let [batch, channels, _, steps] = dims4(input)?;
        let [queries, keys, values, decays] =
            self.inputs.each_ref().map(|conv| conv.forward(input));
        let mixed = input.tape().candle([&queries?, &keys?, &values?, &decays?], |parts| {
            let [queries, keys, values, decays] =
                parts.map(|it| it.reshape((batch * HEADS, (), steps)));
            let count = |end: usize| {
                let numbers = Vec::from_iter((0..end).map(|number| number as f32));
                gpu::constant(&numbers, input.device())?.to_dtype(input.dtype())
            };
            let places = count(steps)?;
            let distances = places.unsqueeze(1)?.broadcast_sub(&places)?.abs()?;
            let others = distances.minimum(1.0)?;

            let speeds = ((count(Self::DECAYS)? + 1.0)? / (2.0 * (Self::DECAYS as f64).sqrt()))?;
            let shares = (decays? * 0.5)?.tanh()?.affine(0.5, 0.5)?.t()?;
            let rates = shares.broadcast_mul(&speeds)?.sum_keepdim(2)?;
            let scores = (queries?.t()?.matmul(&keys?)? / ((channels / HEADS) as f64).sqrt())?;
            let scores = (scores - rates.broadcast_mul(&distances)?)?.broadcast_mul(&others)?;
            let weights = plain_softmax(
                &scores.broadcast_add(&others.affine(-Self::SELF_SCORE, Self::SELF_SCORE)?)?,
            )?;
            values?.matmul(&weights.t()?)?.reshape(input.dims())
        })?;
        self.output.forward(&mixed)?.add(input)
    }
}
