//! Recurrent layers: the long short-term memory (LSTM), and the gated recurrent unit (GRU).

use candle_core::{DType, Result, Tensor};

use crate::{
    Traced,
    activation::plain_sigmoid,
    cpu::{
        recurrent::{Cell, Recurrent},
        sequences::Sequences,
    },
    gpu::{self, Family, Gpu},
    kernels::fast_path,
    linear::product,
    profile, refuse,
};

/// One direction of an [`lstm`]. Its gates are in PyTorch's order: input, forget, cell, output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LstmWeights {
    /// `[4 * hidden, features]`.
    pub input: Traced,
    /// `[4 * hidden, hidden]`.
    pub hidden: Traced,
    /// `[4 * hidden]`: the sum of PyTorch's two biases.
    pub bias: Traced,
}

impl LstmWeights {
    /// One direction from its input-to-hidden weight, hidden-to-hidden weight and summed bias.
    pub fn new(input: Traced, hidden: Traced, bias: Traced) -> Self {
        Self { input, hidden, bias }
    }
}

/// One direction of a [`gru`]. Its gates are in PyTorch's order: reset, update, new.
#[derive(Clone, Debug)]
pub struct GruWeights {
    weights: [Traced; 2],
    biases: [Traced; 2],
}

impl GruWeights {
    /// One direction from its weights `[3 * hidden, features]` and `[3 * hidden, hidden]`, and their biases.
    pub fn new(weights: [Traced; 2], biases: [Traced; 2]) -> Self {
        Self { weights, biases }
    }

    /// The four gates of [`Cell::Gru`], with zeros where a gate ignores the input or the hidden state.
    fn as_four_gates(&self) -> Result<LstmWeights> {
        let hidden = self.weights[1].value.dim(1)?;
        if self
            .weights
            .iter()
            .chain(&self.biases)
            .any(|part| part.dims().first() != Some(&(3 * hidden)))
        {
            refuse!("gru: {self:?} do not have three gates of {hidden} units");
        }
        let of_input = |part: &Traced| {
            Traced::concat(
                &[&part.narrow(0, 2 * hidden, hidden)?, &part.narrow(0, 0, 2 * hidden)?],
                0,
            )?
            .pad(0, 0, hidden)
        };
        let bias = of_input(&self.biases[0])?.add(&self.biases[1].pad(0, hidden, 0)?)?;
        Ok(LstmWeights::new(of_input(&self.weights[0])?, self.weights[1].pad(0, hidden, 0)?, bias))
    }
}

/// Runs an LSTM along the second dimension of `input` `[batch, steps, .., features]`, from a zero
/// state. A second direction runs in reverse, and its output features follow the first direction's.
pub fn lstm(input: &Traced, directions: &[LstmWeights]) -> Result<Traced> {
    run(Cell::Lstm, input, directions)
}

/// Like [`lstm`], for a GRU.
pub fn gru(input: &Traced, directions: &[GruWeights]) -> Result<Traced> {
    run(
        Cell::Gru,
        input,
        &directions.iter().map(GruWeights::as_four_gates).collect::<Result<Vec<_>>>()?,
    )
}

fn run(cell: Cell, input: &Traced, directions: &[LstmWeights]) -> Result<Traced> {
    let (name, gates) = if cell == Cell::Gru { ("gru", 3) } else { ("lstm", 4) };
    let hidden = directions.first().and_then(|it| it.hidden.dims().last().copied()).unwrap_or(0);
    let fits = |shape: &Sequences| {
        (1..=2).contains(&directions.len())
            && shape.len > 0
            && directions.iter().all(|it| {
                it.input.dims() == [4 * hidden, shape.features]
                    && it.hidden.dims() == [4 * hidden, hidden]
                    && it.bias.dims() == [4 * hidden]
            })
    };
    let Some(shape) = Sequences::of(input.dims()).filter(fits) else {
        refuse!("{name}: input {:?} does not fit the directions {directions:?}", input.dims());
    };
    let width = directions.len() * hidden;
    let multiply_adds = shape.rows() * gates * width * (shape.features + hidden);
    let _timer = profile::time_products(name, input.dims(), multiply_adds);
    let dims = [&input.dims()[..input.dims().len() - 1], &[width]].concat();
    // With the weights concatenated, each step is one matmul of `[input, previous hidden state]`.
    let weights = directions.iter().map(|it| Traced::concat(&[&it.input, &it.hidden], 1));
    let weights = weights.collect::<Result<Vec<_>>>()?;
    let bias = Traced::concat(&Vec::from_iter(directions.iter().map(|it| &it.bias)), 0)?;
    let args = Vec::from_iter([input].into_iter().chain(&weights).chain([&bias]));

    let (tape, values) = (input.tape(), Vec::from_iter(args.iter().map(|it| &it.value)));
    if gpu::ops::lstm::can_persist(shape.features, hidden)
        && let Some(gpu) = Gpu::of(Family::PersistentLstm, &values)?
    {
        return gpu::ops::lstm::run(gpu, (cell, DType::BF16), shape, &args, &dims);
    } else if let Some(gpu) = Gpu::of(Family::Lstm, &values)? {
        return gpu::ops::lstm::run(gpu, (cell, DType::F32), shape, &args, &dims);
    }
    let Some(isa) = fast_path(&values) else {
        let parts = weights.iter().zip(directions).enumerate().map(|(index, (weight, dir))| {
            tape.candle([input, weight, &dir.bias], |tensors| {
                plain(cell, shape, tensors, index == 1)
            })
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        return Traced::concat(&Vec::from_iter(&parts), 3)?.reshape(&dims);
    };
    let weights = Vec::from_iter(weights.iter().map(Traced::detach));
    let layer = Recurrent { isa, cell, shape, hidden, input: input.detach(), weights };
    let (output, states) = layer.forward(&bias.value, args.iter().any(|it| it.needs_gradient()))?;
    let output = output.reshape(dims)?;
    let (kept, weights) = (input.kept(), layer.weights);
    tape.record(&args, output.clone(), move |gradient, wanted| {
        let layer = Recurrent { isa, cell, shape, hidden, input: kept.value()?, weights };
        layer.backward(states, &output, gradient, wanted[1..].contains(&true))
    })
}

fn plain(
    kind: Cell,
    shape: Sequences,
    [input, weight, bias]: [&Tensor; 3],
    reversed: bool,
) -> Result<Tensor> {
    let Sequences { outer, len, inner, features } = shape;
    let (input, size) = (input.reshape((outer, len, inner, features))?, bias.dim(0)? / 4);
    let mut hidden = Tensor::zeros((shape.count(), size), input.dtype(), input.device())?;
    let (mut cell, mut outputs) = (hidden.clone(), Vec::new());
    for index in 0..len {
        let step = input.narrow(1, if reversed { len - 1 - index } else { index }, 1)?;
        let joined = Tensor::cat(&[step.reshape(((), features))?, hidden.clone()], 1)?;
        let gates = product(&joined, weight)?.broadcast_add(bias)?.chunk(4, 1)?;
        let gated = |gate: usize, value: Tensor| plain_sigmoid(&gates[gate])? * value;
        if kind == Cell::Gru {
            let new = (&gates[0] + gated(1, gates[3].clone())?)?.tanh()?;
            hidden = (gated(2, (hidden - &new)?)? + new)?;
        } else {
            cell = (gated(1, cell)? + gated(0, gates[2].tanh()?)?)?;
            hidden = gated(3, cell.tanh()?)?;
        }
        outputs.push(hidden.reshape((outer, inner, size))?);
    }
    if reversed {
        outputs.reverse();
    }
    Tensor::stack(&outputs, 1)
}
