//! The LSTM: one product for the inputs of all steps, and then a product and a kernel for each step,
//! which take both directions at once.

use candle_core::{Result, Tensor};

use super::{broadcast::sum_columns, copy, product::Products};
use crate::{
    Traced,
    cpu::sequences::Sequences,
    gpu::{
        Gpu,
        descriptors::Matrix,
        launch::{Fields, Grid, divisor, launch},
    },
};

/// `all` are the input, each direction's weights `[4 * hidden, features + hidden]`, and the biases.
pub(crate) fn run(gpu: Gpu, shape: Sequences, all: &[&Traced], dims: &[usize]) -> Result<Traced> {
    let (input, bias) = (all[0], all[all.len() - 1]);
    let weights = Vec::from_iter(all[1..all.len() - 1].iter().map(|it| &it.value));
    let (directions, hidden) = (weights.len(), weights[0].dim(0)? / 4);
    let layer = Lstm { gpu, shape, directions, hidden, weights: copy::concat(gpu, &weights, 0)? };
    let (output, kept) = (gpu.output(dims)?, input.kept());
    let buffers = layer.forward(&input.value, &bias.value, &output)?;
    input.tape().record(all, output, move |gradient, wanted| {
        layer.backward(&kept.value()?, buffers, gradient, wanted[1..].contains(&true))
    })
}

struct Lstm {
    gpu: Gpu,
    shape: Sequences,
    directions: usize,
    hidden: usize,
    weights: Tensor,
}

impl Lstm {
    /// Returns the gates, the cells and the states.
    fn forward(&self, input: &Tensor, bias: &Tensor, output: &Tensor) -> Result<[Tensor; 3]> {
        let Self { gpu, shape, directions, hidden, ref weights } = *self;
        let ([of_input, of_state], [x, g, h]) = (self.weight_parts(), self.matrices());
        let products = Products::new(gpu, directions);
        let gates = gpu.output((directions, shape.rows(), 4 * hidden))?;
        products.run([(&self.turns(input)?, x), (weights, of_input.t()), (&gates, g)])?;
        let of_states = || gpu.output((directions, shape.len + 1, shape.count(), hidden));
        let (cells, states, count) = (of_states()?, of_states()?, shape.count());
        let (fields, size) = (&self.fields(), &divisor(hidden));
        for turn in 0..shape.len {
            if turn > 0 {
                let [h, g] = [h, g].map(|matrix| matrix.rows(turn * count, count));
                products.adding().run([(&states, h), (weights, of_state.t()), (&gates, g)])?;
            }
            launch!(
                gpu,
                LSTM::lstm_turn(&gates, bias, &cells, &states, output, fields, size, turn),
                Grid::Threads(directions * count * hidden)
            )?;
        }
        Ok([gates, cells, states])
    }

    fn backward(
        &self,
        input: &Tensor,
        [gates, cells, states]: [Tensor; 3],
        slope: &Tensor,
        has_weights: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let Self { gpu, shape, directions, hidden, ref weights } = *self;
        let ([of_input, of_state], [x, g, h]) = (self.weight_parts(), self.matrices());
        let (products, count, slope) =
            (Products::new(gpu, directions), shape.count(), &slope.contiguous()?);
        let carried = || gpu.output((directions, count, hidden));
        let (state, cell, fields, size) =
            (&carried()?, &carried()?, &self.fields(), &divisor(hidden));
        for turn in (0..shape.len).rev() {
            launch!(
                gpu,
                LSTM::lstm_turn_backward(&gates, &cells, slope, state, cell, fields, size, turn),
                Grid::Threads(state.elem_count())
            )?;
            if turn > 0 {
                let (g, carried) = (g.rows(turn * count, count), Matrix::dense(count, hidden));
                products.run([(&gates, g), (weights, of_state), (state, carried)])?;
            }
        }
        drop(cells);

        let of_turns = gpu.output((directions, shape.rows(), shape.features))?;
        products.run([(&gates, g), (weights, of_input), (&of_turns, x)])?;
        let (of_x, features) = (gpu.output(input.shape())?, divisor(shape.features));
        let grid = Grid::Elements(input.elem_count());
        launch!(gpu, LSTM::scatter_turns(&of_turns, &of_x, fields, &features), grid)?;
        drop(of_turns);
        let mut gradients = vec![Some(of_x)];
        if has_weights {
            let of_weights = gpu.output(weights.shape())?;
            // One at a time, since cuBLAS splits a long sum among its blocks only for a lone product.
            let (turns, alone, mut of_biases) =
                (self.turns(input)?, Products::new(gpu, 1), Vec::new());
            for own in 0..directions {
                let [x, g, h, of_input, of_state] =
                    [x, g, h, of_input, of_state].map(|it| it.skip(own));
                alone.run([(&gates, g.t()), (&turns, x), (&of_weights, of_input)])?;
                alone.run([(&gates, g.t()), (&states, h), (&of_weights, of_state)])?;
                gradients.push(Some(of_weights.narrow(0, own * 4 * hidden, 4 * hidden)?));
                of_biases.push(sum_columns(gpu, &gates.get(own)?, None, 4 * hidden)?);
            }
            gradients.push(Some(copy::concat(gpu, &Vec::from_iter(&of_biases), 0)?));
        }
        Ok(gradients)
    }

    /// The input in the order in which each direction takes it.
    fn turns(&self, input: &Tensor) -> Result<Tensor> {
        let turns = self.gpu.output(self.directions * input.elem_count())?;
        let (features, grid) = (divisor(self.shape.features), Grid::Elements(turns.elem_count()));
        launch!(self.gpu, LSTM::gather_turns(input, &turns, &self.fields(), &features), grid)?;
        Ok(turns)
    }

    /// The weights of the input and those of the state.
    fn weight_parts(&self) -> [Matrix; 2] {
        let features = self.shape.features;
        let both = Matrix::dense(4 * self.hidden, features + self.hidden);
        [both.columns(0, features), both.columns(features, self.hidden)]
    }

    /// For all turns, the inputs, the gates, and the states that they start from.
    fn matrices(&self) -> [Matrix; 3] {
        let rows = self.shape.rows();
        let states = Matrix::dense(rows + self.shape.count(), self.hidden).rows(0, rows);
        [Matrix::dense(rows, self.shape.features), Matrix::dense(rows, 4 * self.hidden), states]
    }

    /// The `Sequences` of `lstm.cu`.
    fn fields(&self) -> Fields {
        divisor(self.shape.count())
            .divisor(self.shape.inner)
            .divisor(self.shape.len)
            .index(self.directions)
    }
}
