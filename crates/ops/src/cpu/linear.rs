//! CPU kernels for grouped linear layers, run as one set of tasks. The input activation, bias and
//! residual are applied to each block while it is in cache.

use std::ops::Range;

use candle_core::{D, Result, Tensor};

use super::{
    Isa,
    activation::{Function, with_function},
    blocks,
    buffer::{Output, Scratch, read_all, tensor},
    elementwise::sum_parts,
    even_blocks, for_each_task,
    isa::vectorized,
    lanes::each_vector,
    matmul::{BAND_ROWS, DEPTH, Packed, TASK_COLUMNS},
    matrix::{Matrix, MatrixMut},
    prefetch::Upcoming,
    summation_groups,
    tile::{Store, TILE_ROWS},
};
use crate::Activation;

/// The arguments of one `grouped_linear` call.
pub(crate) struct Linear {
    pub(crate) isa: Isa,
    pub(crate) input: Tensor,
    pub(crate) weights: Vec<Tensor>,
    pub(crate) activation: Activation,
}

/// The ranges of input and output features of one weight.
pub(super) struct Group {
    pub(super) inputs: Range<usize>,
    pub(super) outputs: Range<usize>,
}

impl Group {
    fn weight<'a>(&self, elements: &'a [f32]) -> Matrix<'a> {
        Matrix::new(elements, [self.outputs.len(), self.inputs.len()], self.inputs.len())
    }
}

pub(super) fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

impl Linear {
    /// Returns the groups, and the total `[rows, input features, output features]`.
    fn layout(&self) -> Result<(Vec<Group>, [usize; 3])> {
        let (mut groups, mut inputs, mut outputs) = (Vec::new(), 0..0, 0..0);
        for weight in &self.weights {
            // A weight as wide as the whole input reads all of it. Any other reads the next slice of features.
            let first = if weight.dim(1)? == self.input.dim(D::Minus1)? { 0 } else { inputs.end };
            inputs = first..first + weight.dim(1)?;
            outputs = outputs.end..outputs.end + weight.dim(0)?;
            groups.push(Group { inputs: inputs.clone(), outputs: outputs.clone() });
        }
        let rows = self.input.elem_count() / self.input.dim(D::Minus1)?;
        Ok((groups, [rows, inputs.end, outputs.end]))
    }

    /// Calls `work` with the elements of the input, of `others`, and of the weights.
    fn read<T>(
        &self,
        others: [Option<&Tensor>; 2],
        work: impl FnOnce([&[f32]; 3], &[&[f32]]) -> T,
    ) -> Result<T> {
        let tensors = [Some(&self.input)].into_iter().chain(others);
        read_all(tensors.chain(self.weights.iter().map(Some)), |data| {
            work([data[0], data[1], data[2]], &data[3..])
        })
    }

    pub(crate) fn forward(
        &self,
        bias: Option<&Tensor>,
        residual: Option<&Tensor>,
    ) -> Result<Vec<f32>> {
        let (isa, (groups, [rows, inputs, outputs])) = (self.isa, self.layout()?);
        self.read([bias, residual], |[input, bias, residual], weights| {
            let input = Matrix::new(input, [rows, inputs], inputs);
            let factors = groups.iter().zip(weights).map(|(group, weight)| {
                [input.block(0..rows, group.inputs.clone()), group.weight(weight).transposed()]
            });
            let read =
                (!residual.is_empty()).then(|| Matrix::new(residual, [rows, outputs], outputs));
            side_by_side(
                isa,
                factors.collect(),
                (self.activation, read),
                |[row, column], mut block| {
                    let width = block.size()[1];
                    for (terms, pitch) in [(bias, 0), (residual, outputs)] {
                        vectorized!(isa, |simd| {
                            for index in 0..if terms.is_empty() { 0 } else { block.size()[0] } {
                                let terms = &terms[(row + index) * pitch + column..][..width];
                                let sums = block.row(index);
                                each_vector!(simd, width, |at| at.add_to(sums, at.load(terms)));
                            }
                        });
                    }
                },
            )
        })
    }

    pub(crate) fn input_gradient(&self, gradient: &Tensor) -> Result<Tensor> {
        let (isa, (groups, [rows, inputs, outputs])) = (self.isa, self.layout()?);
        let elements = self.read([Some(gradient), None], |[input, gradient, _], weights| {
            let gradient = Matrix::new(gradient, [rows, outputs], outputs);
            let factors = groups.iter().zip(weights).map(|(group, weight)| {
                [gradient.block(0..rows, group.outputs.clone()), group.weight(weight)]
            });
            let read = (self.activation != Activation::Identity)
                .then(|| Matrix::new(input, [rows, inputs], inputs));
            side_by_side(
                isa,
                factors.collect(),
                (Activation::Identity, read),
                |[row, column], mut block| {
                    if self.activation == Activation::Identity {
                        return;
                    }
                    let [height, width] = block.size();
                    vectorized!(isa, |simd| with_function!(self.activation, |function| {
                        for index in 0..height {
                            let input = &input[(row + index) * inputs + column..][..width];
                            let result = block.row(index);
                            each_vector!(simd, width, |at| {
                                at.store(result, at.load(result) * function.at(at.load(input)).1);
                            });
                        }
                    }));
                },
            )
        })?;
        tensor(elements, self.input.shape())
    }

    /// Returns the gradients of the weights and, if `has_bias`, of the bias.
    pub(crate) fn weight_gradients(
        &self,
        gradient: &Tensor,
        has_bias: bool,
    ) -> Result<(Vec<Tensor>, Option<Tensor>)> {
        self.group_gradients(&self.layout()?.0, gradient, has_bias)
    }

    /// Like [`Linear::weight_gradients`], for any `groups` that have each output once.
    pub(super) fn group_gradients(
        &self,
        groups: &[Group],
        gradient: &Tensor,
        has_bias: bool,
    ) -> Result<(Vec<Tensor>, Option<Tensor>)> {
        let (isa, inputs, outputs) =
            (self.isa, self.input.dim(D::Minus1)?, gradient.dim(D::Minus1)?);
        let (rows, mut tasks) = (self.input.elem_count() / inputs, Vec::new());
        for (index, group) in groups.iter().enumerate() {
            for out_block in even_blocks(group.outputs.len(), 2 * TASK_COLUMNS, BAND_ROWS) {
                let in_blocks = even_blocks(group.inputs.len(), TASK_COLUMNS, isa.tile_columns());
                tasks.extend(in_blocks.into_iter().map(|ins| (index, out_block.clone(), ins)));
            }
        }
        let terms = even_blocks(rows, DEPTH + DEPTH / 8, 1);
        let runs = summation_groups(terms.len(), tasks.len());
        let parts = groups
            .iter()
            .map(|group| Output::new(runs.len() * group.outputs.len() * group.inputs.len()));
        let (parts, bias_parts) = (Vec::from_iter(parts), Output::new(runs.len() * outputs));

        self.read([Some(gradient), None], |[input, gradient, _], _| {
            let input = Matrix::new(input, [rows, inputs], inputs);
            let gradient = Matrix::new(gradient, [rows, outputs], outputs);
            for_each_task([1, runs.len(), tasks.len()], |[_, run, task]| {
                let (index, out_block, in_block) = &tasks[task];
                let (group, size) = (&groups[*index], [out_block.len(), in_block.len()]);
                let pitch = group.inputs.len();
                let offset = (run * group.outputs.len() + out_block.start) * pitch;
                // SAFETY: `parts` holds a partial gradient per `run` of rows; only this task writes this block.
                let mut result =
                    unsafe { parts[*index].matrix(offset + in_block.start, size, pitch) };
                let out_block = shifted(out_block, group.outputs.start);
                let mut d_bias = (in_block.start == 0).then(|| {
                    // SAFETY: for this `run` and `out_block`, only one task has `in_block.start == 0`.
                    unsafe { bias_parts.slice(shifted(&out_block, run * outputs)) }
                });
                d_bias.iter_mut().for_each(|sums| sums.fill(0.0));
                for (pass, rows) in terms[runs[run].clone()].iter().enumerate() {
                    let (in_block, mut upcoming) =
                        (shifted(in_block, group.inputs.start), Upcoming::default());
                    if let Some(next) = terms[runs[run].clone()].get(pass + 1) {
                        let first_band =
                            out_block.start..out_block.end.min(out_block.start + BAND_ROWS);
                        upcoming.add(input.block(next.clone(), in_block.clone()));
                        upcoming.add(gradient.block(next.clone(), first_band));
                    }
                    let input = input.block(rows.clone(), in_block);
                    let gradient = gradient.block(rows.clone(), out_block.clone());
                    let packed = activated(isa, self.activation, input, |it| Packed::new(isa, it));
                    packed.multiply_fetching(
                        gradient.transposed(),
                        result.reborrow(),
                        Store::for_term(pass),
                        &upcoming.0,
                    );
                    let Some(sums) = d_bias.as_mut().filter(|_| has_bias) else { continue };
                    vectorized!(isa, |simd| for row in 0..rows.len() {
                        let terms = gradient.row(row);
                        each_vector!(simd, terms.len(), |at| at.add_to(sums, at.load(terms)));
                    });
                }
            });
        })?;
        // SAFETY: the tasks wrote every element of `parts` and `bias_parts`.
        let total = |parts: Output| sum_parts(isa, unsafe { parts.into_vec() }, runs.len());
        let d_weights = parts.into_iter().zip(groups);
        let d_weights = d_weights
            .map(|(parts, group)| tensor(total(parts), (group.outputs.len(), group.inputs.len())));
        let d_bias = has_bias.then(|| tensor(total(bias_parts), outputs)).transpose()?;
        Ok((d_weights.collect::<Result<_>>()?, d_bias))
    }
}

/// Calls `work` with `activation(input)`.
fn activated<T>(
    isa: Isa,
    activation: Activation,
    input: Matrix,
    work: impl FnOnce(Matrix) -> T,
) -> T {
    if activation == Activation::Identity {
        return work(input);
    }
    let [rows, width] = input.size();
    let mut values = Scratch::new(rows * width);
    let target = &mut *values;
    vectorized!(isa, |simd| with_function!(activation, |function| {
        for (row, result) in target.chunks_exact_mut(width).enumerate() {
            let input = input.row(row);
            each_vector!(simd, width, |at| at.store(result, function.at(at.load(input)).0));
        }
    }));
    work(Matrix::new(&values, [rows, width], width))
}

/// Computes `left_activation(left) · right` for each `[left, right]` of `factors`, concatenated along the columns.
/// `finish` gets each result block's `[first row, first column]` and the block; the same block of `read` is prefetched
/// for it. No dot product is split between tasks, so the block sizes do not affect the result.
fn side_by_side(
    isa: Isa,
    factors: Vec<[Matrix; 2]>,
    (left_activation, read): (Activation, Option<Matrix>),
    finish: impl Fn([usize; 2], MatrixMut) + Sync,
) -> Vec<f32> {
    const TASKS_PER_THREAD: usize = 8;
    let (rows, mut width, mut column_blocks) = (factors[0][0].size()[0], 0, Vec::new());
    for [left, right] in &factors {
        let [depth, columns] = right.size();
        for block in even_blocks(columns, TASK_COLUMNS, isa.tile_columns()) {
            column_blocks.push((*left, right.block(0..depth, block.clone()), width + block.start));
        }
        width += columns;
    }
    // Each task repacks its right operand, which costs as much as multiplying a few rows, so `height` has a minimum.
    let wanted = (TASKS_PER_THREAD * rayon::current_num_threads()).div_ceil(column_blocks.len());
    let height = rows.div_ceil(wanted).clamp(4 * BAND_ROWS, 16 * BAND_ROWS);
    let row_blocks = even_blocks(rows, height, TILE_ROWS);

    let output = Output::new(rows * width);
    for_each_task([1, row_blocks.len(), column_blocks.len()], |[_, i, j]| {
        let (rows, (left, right, column)) = (&row_blocks[i], column_blocks[j]);
        let [depth, columns] = right.size();
        // SAFETY: each task has its own block.
        let mut result =
            unsafe { output.matrix(rows.start * width + column, [rows.len(), columns], width) };
        let (passes, bands) =
            (even_blocks(depth, DEPTH, 2), Vec::from_iter(blocks(rows.len(), BAND_ROWS)));
        for (pass, terms) in passes.iter().enumerate() {
            let (packed, mut next_right) =
                (Packed::new(isa, right.block(terms.clone(), 0..columns)), Upcoming::default());
            if let Some(next) = passes.get(pass + 1) {
                next_right.add(right.block(next.clone(), 0..columns));
            }
            for (index, band) in bands.iter().cloned().enumerate() {
                let mut upcoming = Upcoming(next_right.share(index, bands.len()).to_vec());
                if let Some(next) =
                    bands.get(index + 1).filter(|_| left_activation != Activation::Identity)
                {
                    upcoming.add(left.block(shifted(next, rows.start), terms.clone()));
                }
                if let Some(read) = read.filter(|_| terms.end == depth) {
                    upcoming.add(read.block(shifted(&band, rows.start), column..column + columns));
                }
                let left = left.block(shifted(&band, rows.start), terms.clone());
                activated(isa, left_activation, left, |left| {
                    packed.multiply_fetching(
                        left,
                        result.rows(band.clone()),
                        Store::for_term(pass),
                        &upcoming.0,
                    );
                });
                if terms.end == depth {
                    finish([rows.start + band.start, column], result.rows(band));
                }
            }
        }
    });
    // SAFETY: the tasks cover the output.
    unsafe { output.into_vec() }
}
