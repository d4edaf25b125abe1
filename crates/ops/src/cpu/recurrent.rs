//! CPU kernels for the LSTM and the GRU. Each task runs a block of sequences through all time steps in one direction,
//! with the cell update fused into each step's matmul. The weight gradients are one matmul over all steps.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa,
    buffer::{Output, read_all, tensor},
    cells::{advance_gru, advance_lstm, gru_slopes, lstm_slopes},
    elementwise::sum_parts,
    even_blocks, for_each_task,
    isa::vectorized,
    linear::{Group, Linear, shifted},
    matmul::{BAND_ROWS, Packed, Rows},
    matrix::Matrix,
    prefetch::Upcoming,
    sequences::Sequences,
    tile::Store,
};
use crate::Activation;
use crate::tasks;

/// How a step's four gates change the state.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cell {
    /// The gates are input, forget, cell and output.
    Lstm,
    /// The gates are the input's part of the new gate, reset, update, and the hidden state's part of the new gate.
    Gru,
}

/// The arguments of one `lstm` or `gru` call.
pub(crate) struct Recurrent {
    pub(crate) isa: Isa,
    pub(crate) cell: Cell,
    pub(crate) shape: Sequences,
    pub(crate) hidden: usize,
    pub(crate) input: Tensor,
    /// For each direction, `[4 * hidden, features + hidden]`.
    pub(crate) weights: Vec<Tensor>,
}

/// The gates and cell states of every step and direction, saved for the backward pass.
pub(crate) struct States {
    /// Gate values after the sigmoid or tanh, without the first [`Recurrent::unsaved`] of each step.
    gates: Vec<f32>,
    /// Empty for a GRU.
    cells: Vec<f32>,
}

/// The range of the `index`th chunk of `len` elements.
#[inline(always)]
fn run(index: usize, len: usize) -> Range<usize> {
    index * len..(index + 1) * len
}

impl Recurrent {
    fn joined(&self) -> usize {
        self.shape.features + self.hidden
    }

    /// How many of a step's gate values are not saved. A GRU's new gate follows from its hidden states.
    fn unsaved(&self) -> usize {
        if self.cell == Cell::Gru { self.hidden } else { 0 }
    }

    /// The blocks of a direction's weight that are not zero. The first block has all inputs.
    fn groups(&self) -> Vec<Group> {
        let (hidden, features, joined) = (self.hidden, self.shape.features, self.joined());
        let group = |gates: Range<usize>, inputs| Group {
            inputs,
            outputs: gates.start * hidden..gates.end * hidden,
        };
        match self.cell {
            Cell::Lstm => vec![group(0..4, 0..joined)],
            Cell::Gru => vec![
                group(1..3, 0..joined),
                group(0..1, 0..features),
                group(3..4, features..joined),
            ],
        }
    }

    /// The flat index in `[rows, directions]` of one hidden state. `turn` counts steps in `direction`'s own order.
    #[inline(always)]
    fn slot(&self, sequence: usize, turn: usize, direction: usize) -> usize {
        let step = if direction == 0 { turn } else { self.shape.len - 1 - turn };
        self.shape.row(sequence, step) * self.weights.len() + direction
    }

    /// Calls `task` for each direction and block of sequences, with that direction's packed
    /// groups. Sequences are independent, so the block sizes do not affect the result.
    fn for_each_block(
        &self,
        weights: &[&[f32]],
        is_forward: bool,
        task: impl Fn(usize, Range<usize>, &[(Group, Packed)]) + Sync,
    ) {
        let pack = |weight: &&[f32]| {
            let weight = Matrix::new(weight, [4 * self.hidden, self.joined()], self.joined());
            Vec::from_iter(self.groups().into_iter().map(|group| {
                let block = weight.block(group.outputs.clone(), group.inputs.clone());
                (group, Packed::new(self.isa, if is_forward { block.transposed() } else { block }))
            }))
        };
        let (packed, count) = (tasks::map(weights, pack), self.shape.count());
        let at_once = tasks::split_cores().div_ceil(weights.len());
        let parts = count.div_ceil(BAND_ROWS).next_multiple_of(at_once);
        let blocks = even_blocks(count, count.div_ceil(parts), 2);
        for_each_task([1, weights.len(), blocks.len()], |[_, direction, block]| {
            task(direction, blocks[block].clone(), &packed[direction]);
        });
    }

    /// Returns the hidden states `[rows, directions * hidden]`, and `States`, which is empty unless `keeps` is true.
    pub(crate) fn forward(&self, bias: &Tensor, keeps: bool) -> Result<(Tensor, States)> {
        let (hidden, Sequences { len, features, .. }) = (self.hidden, self.shape);
        let directions = self.weights.len();
        let size = self.shape.rows() * directions * hidden;
        let saved = 4 * hidden - self.unsaved();
        let kept = if keeps { size / hidden * saved } else { 0 };
        let keeps_cells = keeps && self.cell == Cell::Lstm;
        let [output, all_gates, all_cells] =
            [size, kept, if keeps_cells { size } else { 0 }].map(Output::new);
        read_all([&self.input, bias].into_iter().chain(&self.weights).map(Some), |data| {
            self.for_each_block(&data[2..], true, |direction, sequences, groups| {
                let (input, bias) = (data[0], &data[1][run(direction, 4 * hidden)]);
                let mut joined = Rows::zeros(sequences.len(), self.joined());
                let mut cells = Rows::zeros(sequences.len(), hidden);
                for turn in 0..len {
                    let slots = sequences.clone().map(|seq| self.slot(seq, turn, direction));
                    for (row, slot) in slots.clone().enumerate() {
                        let step = &input[run(slot / directions, features)];
                        joined.row(row)[..features].copy_from_slice(step);
                    }
                    let mut upcoming = Upcoming::default();
                    for (sequence, slot) in sequences.clone().zip(slots.clone()) {
                        let next = self.slot(sequence, (turn + 1) % len, direction) / directions;
                        upcoming.add_runs(&input[next * features], [1, features], 0);
                        let results =
                            [(&output, hidden), (&all_gates, saved), (&all_cells, hidden)];
                        for (buffer, width) in
                            &results[..1 + usize::from(keeps) + usize::from(keeps_cells)]
                        {
                            upcoming.add_runs(buffer.address(slot * width), [1, *width], 0);
                        }
                    }
                    let mut sums = Rows::new(sequences.len(), 4 * hidden, 4 * hidden + 16);
                    for (index, (group, weight)) in groups.iter().enumerate() {
                        let inputs =
                            joined.matrix().block(0..sequences.len(), group.inputs.clone());
                        let (mut all, lines) =
                            (sums.matrix_mut(), upcoming.share(index, groups.len()));
                        weight.multiply_fetching(
                            inputs,
                            all.columns(group.outputs.clone()),
                            Store::Overwrite,
                            lines,
                        );
                    }
                    vectorized!(self.isa, |simd| for (row, slot) in slots.enumerate() {
                        let (gates, cell) = (sums.row(row), cells.row(row));
                        let state = &mut joined.row(row)[features..];
                        match self.cell {
                            Cell::Lstm => advance_lstm(simd, gates, bias, cell, state),
                            Cell::Gru => advance_gru(simd, gates, bias, state),
                        }
                        // SAFETY: a `slot` belongs to one sequence and direction, and so to one task.
                        unsafe {
                            output.slice(run(slot, hidden)).copy_from_slice(state);
                            if keeps {
                                all_gates
                                    .slice(run(slot, saved))
                                    .copy_from_slice(&gates[self.unsaved()..]);
                            }
                            if keeps_cells {
                                all_cells.slice(run(slot, hidden)).copy_from_slice(cell);
                            }
                        }
                    });
                }
            });
        })?;
        // SAFETY: the tasks cover every slot.
        let [output, gates, cells] =
            [output, all_gates, all_cells].map(|it| unsafe { it.into_vec() });
        Ok((tensor(output, (self.shape.rows(), directions * hidden))?, States { gates, cells }))
    }

    /// Returns the gradient of the input, then, if `wants_weights`, the gradients of the weights and the bias.
    pub(crate) fn backward(
        &self,
        States { gates, cells }: States,
        output: &Tensor,
        gradient: &Tensor,
        wants_weights: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let (isa, hidden, Sequences { len, features, .. }) = (self.isa, self.hidden, self.shape);
        let (rows, directions) = (self.shape.rows(), self.weights.len());
        // Each step's gates are overwritten with the gradients of their pre-activations.
        let (all_gates, unsaved, saved) =
            (Output::of(gates), self.unsaved(), 4 * hidden - self.unsaved());
        let [d_input, all_joined, d_unsaved] =
            [features, self.joined(), unsaved].map(|width| Output::new(directions * rows * width));
        let zeros = vec![0.0; hidden];
        let tensors = [&self.input, output, gradient].into_iter().chain(&self.weights);
        read_all(tensors.map(Some), |data| {
            let (input, output, gradient) = (data[0], data[1], data[2]);
            let cells = if self.cell == Cell::Gru { output } else { &cells };
            self.for_each_block(&data[3..], false, |direction, sequences, groups| {
                let mut d_joined = Rows::zeros(sequences.len(), self.joined());
                let mut d_cells = Rows::zeros(sequences.len(), hidden);
                let mut d_sums = Rows::new(sequences.len(), 4 * hidden, 4 * hidden + 16);
                for turn in (0..len).rev() {
                    let slots = sequences.clone().map(|seq| self.slot(seq, turn, direction));
                    vectorized!(isa, |simd| for (row, slot) in slots.clone().enumerate() {
                        let earlier = turn.checked_sub(1);
                        let earlier =
                            earlier.map(|t| self.slot(sequences.start + row, t, direction));
                        let [old_cell, old_state] = [cells, output]
                            .map(|x| earlier.map_or(&zeros[..], |slot| &x[run(slot, hidden)]));
                        // SAFETY: a `slot` belongs to one sequence and direction, and so to one task.
                        let [first, rest, joined] = [
                            (&d_unsaved, unsaved),
                            (&all_gates, saved),
                            (&all_joined, self.joined()),
                        ]
                        .map(|(buffer, len)| unsafe { buffer.slice(run(slot, len)) });
                        let gates = d_sums.row(row);
                        gates[unsaved..].copy_from_slice(rest);
                        joined[..features]
                            .copy_from_slice(&input[run(slot / directions, features)]);
                        joined[features..].copy_from_slice(old_state);

                        let (cell, grad) =
                            (&cells[run(slot, hidden)], &gradient[run(slot, hidden)]);
                        let (later, d_cell) = (&d_joined.row(row)[features..], d_cells.row(row));
                        match self.cell {
                            Cell::Lstm => {
                                lstm_slopes(simd, gates, [old_cell, cell], [grad, later], d_cell)
                            }
                            Cell::Gru => {
                                gru_slopes(simd, gates, [old_cell, cell], [grad, later], d_cell)
                            }
                        }
                        first.copy_from_slice(&gates[..unsaved]);
                        rest.copy_from_slice(&gates[unsaved..]);
                    });
                    let mut upcoming = Upcoming::default();
                    for sequence in sequences.clone() {
                        let [next, after] = [1, 2]
                            .map(|lag| self.slot(sequence, turn.saturating_sub(lag), direction));
                        for (start, len) in [
                            (all_gates.address(next * saved), saved),
                            (d_unsaved.address(next * unsaved), unsaved),
                            (all_joined.address(next * self.joined()), self.joined()),
                            (&input[next / directions * features], features),
                            (&gradient[next * hidden], hidden),
                            (&cells[after * hidden], hidden),
                            (&output[after * hidden], hidden),
                        ] {
                            upcoming.add_runs(start, [1, len], 0);
                        }
                    }
                    for (index, (group, weight)) in groups.iter().enumerate() {
                        let d_gates =
                            d_sums.matrix().block(0..sequences.len(), group.outputs.clone());
                        let (mut all, lines) =
                            (d_joined.matrix_mut(), upcoming.share(index, groups.len()));
                        weight.multiply_fetching(
                            d_gates,
                            all.columns(group.inputs.clone()),
                            Store::for_term(index),
                            lines,
                        );
                    }
                    for (row, slot) in slots.enumerate() {
                        let place = run(direction * rows + slot / directions, features);
                        // SAFETY: `d_input` is `[directions, rows, features]`, and tasks write disjoint rows.
                        let part = unsafe { d_input.slice(place) };
                        part.copy_from_slice(&d_joined.row(row)[..features]);
                    }
                }
            });
        })?;
        drop(cells);
        // SAFETY: the tasks cover every slot.
        let [d_input, joined, d_unsaved, d_saved] =
            [d_input, all_joined, d_unsaved, all_gates].map(|it| unsafe { it.into_vec() });
        let mut gradients = vec![tensor(sum_parts(isa, d_input, directions), self.input.shape())?];
        if wants_weights {
            let input = tensor(joined, (rows, directions * self.joined()))?;
            gradients.extend(self.weight_gradients(
                input,
                [(0..unsaved, d_unsaved), (unsaved..4 * hidden, d_saved)],
            )?);
        }
        Ok(gradients.into_iter().map(Some).collect())
    }

    /// The gradients of each direction's weight and of the bias. `parts` are ranges of the gates, with their gradients in
    /// all steps and directions.
    fn weight_gradients(
        &self,
        input: Tensor,
        parts: [(Range<usize>, Vec<f32>); 2],
    ) -> Result<Vec<Tensor>> {
        let (directions, gates, joined) = (self.weights.len(), 4 * self.hidden, self.joined());
        let layer =
            Linear { isa: self.isa, input, weights: Vec::new(), activation: Activation::Identity };
        let (mut d_weights, mut d_bias) =
            (vec![vec![0.0; gates * joined]; directions], vec![0.0; directions * gates]);
        for (range, d_gates) in parts.into_iter().filter(|(range, _)| !range.is_empty()) {
            let groups = Vec::from_iter(
                self.groups().into_iter().filter(|group| range.contains(&group.outputs.start)),
            );
            let placed = Vec::from_iter(
                (0..directions)
                    .flat_map(|direction| groups.iter().map(move |group| (direction, group))),
            );
            let in_all = placed.iter().map(|(direction, group)| Group {
                inputs: shifted(&group.inputs, direction * joined),
                outputs: shifted(
                    &(0..group.outputs.len()),
                    direction * range.len() + group.outputs.start - range.start,
                ),
            });
            let d_gates = tensor(d_gates, (self.shape.rows(), directions * range.len()))?;
            let (blocks, sums) = layer.group_gradients(&Vec::from_iter(in_all), &d_gates, true)?;
            read_all([sums.as_ref()].into_iter().chain(blocks.iter().map(Some)), |data| {
                for (direction, sums) in data[0].chunks(range.len()).enumerate() {
                    d_bias[shifted(&range, direction * gates)].copy_from_slice(sums);
                }
                for (&(direction, group), block) in placed.iter().zip(&data[1..]) {
                    for (row, values) in group.outputs.clone().zip(block.chunks(group.inputs.len()))
                    {
                        d_weights[direction][shifted(&group.inputs, row * joined)]
                            .copy_from_slice(values);
                    }
                }
            })?;
        }
        d_weights
            .into_iter()
            .map(|weight| tensor(weight, (gates, joined)))
            .chain([tensor(d_bias, directions * gates)])
            .collect()
    }
}
