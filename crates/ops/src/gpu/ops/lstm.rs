//! The LSTM and the GRU: one matrix product for the inputs of all time steps, then the recurrence in both directions at once. Turn
//! `t` is time step `t` going forward, or `len - 1 - t` in reverse. In bf16, one "persistent" kernel runs all turns; in
//! f32, each turn is a launch.

use candle_core::{DType, Result, Tensor};

use super::{broadcast::sum_columns, copy, product::Products};
use crate::{
    Traced,
    cpu::{recurrent::Cell, sequences::Sequences},
    gpu::{
        Gpu,
        descriptors::Matrix,
        launch::{Argument::Values, Fields, Grid, divisor, launch},
    },
};

/// Sequences per block. Must match `persistent_lstm.cu`.
const BLOCK_SEQUENCES: usize = 16;

/// Whether the persistent kernels apply. They read eight numbers at a time, and give each warp 16 hidden units.
pub(crate) fn can_persist(features: usize, hidden: usize) -> bool {
    features.is_multiple_of(8) && hidden.is_multiple_of(16)
}

/// `args` are the input, each direction's weights `[4 * hidden, features + hidden]`, and the biases. `dtype` is the
/// dtype of the matrix products' operands: `bfloat16` selects the persistent kernels.
pub(crate) fn run(
    gpu: Gpu,
    (cell, dtype): (Cell, DType),
    shape: Sequences,
    args: &[&Traced],
    dims: &[usize],
) -> Result<Traced> {
    let (input, bias) = (args[0], args[args.len() - 1]);
    let weights = Vec::from_iter(args[1..args.len() - 1].iter().map(|it| &it.value));
    let (directions, hidden) = (weights.len(), weights[0].dim(0)? / 4);
    let weights = copy::joined(gpu, &weights, dtype)?.reshape((directions, 4 * hidden, ()))?;
    let layer = Lstm { gpu, cell, shape, directions, hidden, weights };
    let (output, kept) = (gpu.output(dims)?, input.kept());
    let buffers = layer.forward(&input.value, &bias.value, &output)?;
    input.tape().record(args, output, move |gradient, wanted| {
        layer.backward(&kept.value()?, buffers, gradient, wanted[1..].contains(&true))
    })
}

struct Lstm {
    gpu: Gpu,
    cell: Cell,
    shape: Sequences,
    directions: usize,
    hidden: usize,
    weights: Tensor,
}

impl Lstm {
    /// Writes `output`, and returns the gates, the cell states and the hidden states for the backward pass.
    fn forward(&self, input: &Tensor, bias: &Tensor, output: &Tensor) -> Result<[Tensor; 3]> {
        let Self { gpu, shape, directions, hidden, ref weights, .. } = *self;
        let ([w_ih, w_hh], [x, g, h]) = (self.weight_parts(), self.matrices());
        let (products, count) = (Products::new(gpu, directions), shape.count());
        let gates = gpu.output_of((directions, shape.rows(), 4 * hidden), weights.dtype())?;
        products.run([(&self.turns(input)?, x), (weights, w_ih.t()), (&gates, g)])?;
        let per_step = |dtype| gpu.output_of((directions, shape.len + 1, count, hidden), dtype);
        let buffers = [gates, per_step(DType::F32)?, per_step(weights.dtype())?];
        let (lstm, [gates, _, states]) = (&self.arguments(&buffers)?, &buffers);
        if let Some(grid) = self.persistent_grid() {
            launch!(
                gpu,
                PERSISTENT_LSTM::lstm_turns(lstm, Values(weights), shape.features, bias, output),
                grid
            )?;
            return Ok(buffers);
        }
        for turn in 0..shape.len {
            if turn > 0 {
                let [h, g] = [h, g].map(|matrix| matrix.rows(turn * count, count));
                products.adding().run([(states, h), (weights, w_hh.t()), (gates, g)])?;
            }
            let grid = Grid::Threads(directions * count * hidden);
            launch!(gpu, LSTM::lstm_turn(lstm, bias, output, turn), grid)?;
        }
        Ok(buffers)
    }

    /// Backpropagates through time, overwriting the gates with their gradients.
    fn backprop_gates(&self, buffers: &[Tensor; 3], dy: &Tensor) -> Result<()> {
        let Self { gpu, shape, directions, hidden, ref weights, .. } = *self;
        let (lstm, count, dy) = (&self.arguments(buffers)?, shape.count(), &dy.contiguous()?);
        let d_cells = &gpu.output((directions, count, hidden))?;
        if let Some(grid) = self.persistent_grid() {
            let weights = Values(&copy::transposed(gpu, weights, None, DType::BF16)?);
            return launch!(
                gpu,
                PERSISTENT_LSTM::lstm_turns_backward(lstm, weights, shape.features, dy, d_cells),
                grid
            );
        }
        let ([_, w_hh], [_, g, _]) = (self.weight_parts(), self.matrices());
        let (d_states, grid) = (&gpu.output(d_cells.shape())?, Grid::Threads(d_cells.elem_count()));
        for turn in (0..shape.len).rev() {
            launch!(gpu, LSTM::lstm_turn_backward(lstm, dy, d_states, d_cells, turn), grid)?;
            if turn > 0 {
                let (g, carried) = (g.rows(turn * count, count), Matrix::dense(count, hidden));
                Products::new(gpu, directions).run([
                    (&buffers[0], g),
                    (weights, w_hh),
                    (d_states, carried),
                ])?;
            }
        }
        Ok(())
    }

    fn backward(
        &self,
        input: &Tensor,
        buffers: [Tensor; 3],
        dy: &Tensor,
        has_weights: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let Self { gpu, shape, directions, hidden, ref weights, .. } = *self;
        let ([w_ih, w_hh], [x, g, h]) = (self.weight_parts(), self.matrices());
        let (products, fields) = (Products::new(gpu, directions), &self.fields());
        self.backprop_gates(&buffers, dy)?;
        let [gates, cells, states] = buffers;
        drop(cells);

        let d_turns = gpu.output((directions, shape.rows(), shape.features))?;
        products.run([(&gates, g), (weights, w_ih), (&d_turns, x)])?;
        let (dx, features) = (gpu.output(input.shape())?, divisor(shape.features));
        let grid = Grid::Elements(input.elem_count());
        launch!(gpu, LSTM::scatter_turns(&d_turns, &dx, fields, &features), grid)?;
        drop(d_turns);
        let mut gradients = vec![Some(dx)];
        if has_weights {
            let dw = gpu.output(weights.shape())?;
            // One direction at a time, since cuBLAS splits a long reduction across blocks only for unbatched products.
            let (turns, alone, mut d_biases) =
                (self.turns(input)?, Products::new(gpu, 1), Vec::new());
            for dir in 0..directions {
                let [x, g, h, w_ih, w_hh] = [x, g, h, w_ih, w_hh].map(|it| it.skip(dir));
                alone.run([(&gates, g.t()), (&turns, x), (&dw, w_ih)])?;
                alone.run([(&gates, g.t()), (&states, h), (&dw, w_hh)])?;
                gradients.push(Some(dw.get(dir)?));
                d_biases.push(sum_columns(gpu, &gates.get(dir)?, None, 4 * hidden)?);
            }
            gradients.push(Some(copy::concat(gpu, &Vec::from_iter(&d_biases), 0)?));
        }
        Ok(gradients)
    }

    /// The input, reordered into each direction's time order.
    fn turns(&self, input: &Tensor) -> Result<Tensor> {
        let turns =
            self.gpu.output_of(self.directions * input.elem_count(), self.weights.dtype())?;
        let (features, grid) = (divisor(self.shape.features), Grid::Elements(turns.elem_count()));
        launch!(
            self.gpu,
            LSTM::gather_turns(input, Values(&turns), &self.fields(), &features),
            grid
        )?;
        Ok(turns)
    }

    /// The input-to-hidden and hidden-to-hidden weights.
    fn weight_parts(&self) -> [Matrix; 2] {
        let features = self.shape.features;
        let both = Matrix::dense(4 * self.hidden, features + self.hidden);
        [both.columns(0, features), both.columns(features, self.hidden)]
    }

    /// The matrices of the inputs, the gates and the previous hidden states, over all turns.
    fn matrices(&self) -> [Matrix; 3] {
        let rows = self.shape.rows();
        let states = Matrix::dense(rows + self.shape.count(), self.hidden).rows(0, rows);
        [Matrix::dense(rows, self.shape.features), Matrix::dense(rows, 4 * self.hidden), states]
    }

    fn persistent_grid(&self) -> Option<Grid> {
        let blocks = self.directions * self.shape.count().div_ceil(BLOCK_SEQUENCES);
        (self.weights.dtype() == DType::BF16).then_some(Grid::Blocks(blocks))
    }

    /// The `Lstm` of `lstm.cuh`.
    fn arguments(&self, [gates, cells, states]: &[Tensor; 3]) -> Result<Fields> {
        let buffers =
            self.gpu.values(gates)?.then(&self.gpu.values(states)?).wide(self.gpu.address(cells)?);
        Ok(buffers.then(&self.fields()).divisor(self.hidden).index((self.cell == Cell::Gru).into()))
    }

    fn fields(&self) -> Fields {
        sequences(self.shape, self.directions)
    }
}

/// The `Sequences` of `sequences.cuh`.
pub(super) fn sequences(shape: Sequences, directions: usize) -> Fields {
    divisor(shape.count()).divisor(shape.inner).divisor(shape.len).index(directions)
}
