//! CPU kernels for grouped linear layers, run as one set of tasks. The input activation, bias and
//! residual are applied to each block while it is in cache.

use std::{ops::Range, sync::Arc};

use candle_core::{D, Result, Tensor};

use super::{
    Isa,
    activation::{Function, with_function},
    blocks,
    buffer::{Output, Scratch, read, read_all, tensor},
    elementwise::sum_parts,
    even_blocks, for_each_task,
    grid::{Side, grid},
    isa::{MAX_LANES, vectorized},
    lanes::each_vector,
    matmul::{BAND_ROWS, DEPTH, PACKING_COST, Packed, TASK_COLUMNS},
    matrix::{Matrix, MatrixMut, copy},
    packed::PackedWeight,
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

    /// Any `packed` copies take the place of the weights. `addends` are the bias and the residual.
    pub(crate) fn forward(
        &self,
        packed: Option<&[Arc<PackedWeight>]>,
        addends: [Option<&Tensor>; 2],
    ) -> Result<Vec<f32>> {
        let (isa, (groups, [rows, inputs, outputs])) = (self.isa, self.layout()?);
        self.read(addends, |[input, bias, residual], weights| {
            let input = Matrix::new(input, [rows, inputs], inputs);
            let finish = |[row, column]: [usize; 2], mut block: MatrixMut| {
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
            };
            if let Some(packed) = packed {
                return self.multiply_packed(input, (&groups, packed), finish);
            }
            if let ([group], [weight], ..=MAX_LANES) = (&groups[..], weights, rows)
                && self.activation == Activation::Identity
            {
                // Packing the weight would cost far more than its products with so few rows, so the factors trade places.
                let factors = vec![[group.weight(weight), input.transposed()]];
                let (columns, mut output) = (
                    side_by_side(isa, factors, (Activation::Identity, None), |_, _| {}),
                    vec![0.0; rows * outputs],
                );
                let mut result = MatrixMut::new(&mut output, [rows, outputs], outputs);
                copy(
                    isa,
                    Matrix::new(&columns, [outputs, rows], rows).transposed(),
                    result.reborrow(),
                );
                finish([0, 0], result);
                return output;
            }
            let factors = groups.iter().zip(weights).map(|(group, weight)| {
                [input.block(0..rows, group.inputs.clone()), group.weight(weight).transposed()]
            });
            let read =
                (!residual.is_empty()).then(|| Matrix::new(residual, [rows, outputs], outputs));
            side_by_side(isa, factors.collect(), (self.activation, read), finish)
        })
    }

    /// Like [`side_by_side`], for packed weights. Each task converts its rows of the input once, for several panels.
    fn multiply_packed(
        &self,
        input: Matrix,
        (groups, packed): (&[Group], &[Arc<PackedWeight>]),
        finish: impl Fn([usize; 2], MatrixMut) + Sync,
    ) -> Vec<f32> {
        const TASK_PANELS: usize = 8;
        let (rows, width) = (input.size()[0], groups.iter().map(|group| group.outputs.len()).sum());
        let parts = Vec::from_iter(groups.iter().zip(packed).flat_map(|(group, weight)| {
            even_blocks(weight.columns.len(), TASK_PANELS, 1)
                .into_iter()
                .map(move |panels| (group, weight, panels))
        }));
        let bands = Vec::from_iter(blocks(rows, BAND_ROWS));
        let output = Output::new(rows * width);
        for_each_task([1, parts.len(), bands.len()], |[_, part, band]| {
            let ((group, weight, panels), band) = (&parts[part], &bands[band]);
            let (first, end) =
                (weight.columns[panels.start].start, weight.columns[panels.end - 1].end);
            let offset = band.start * width + group.outputs.start + first;
            // SAFETY: each task has its own block.
            let result = unsafe { output.matrix(offset, [band.len(), end - first], width) };
            activated(
                self.isa,
                self.activation,
                input.block(band.clone(), group.inputs.clone()),
                |left| {
                    weight.multiply(left, panels.clone(), result, |column, block| {
                        finish([band.start, group.outputs.start + column], block)
                    });
                },
            );
        });
        // SAFETY: the tasks cover the output.
        unsafe { output.into_vec() }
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
        let longest = 2 * TASK_COLUMNS;
        let large_blocks = groups.iter().map(|group| {
            group.outputs.len().div_ceil(longest) * group.inputs.len().div_ceil(TASK_COLUMNS)
        });
        let terms = even_blocks(rows, DEPTH + DEPTH / 8, 1);
        let runs = summation_groups(terms.len(), large_blocks.sum());
        for (index, group) in groups.iter().enumerate() {
            // Here the input is the right operand, so each block of outputs applies its activation.
            let ins = columns_side(isa, group.inputs.len(), self.activation);
            let outs = Side { len: group.outputs.len(), longest, unit: 2 * TILE_ROWS, ..ins };
            let [out_blocks, in_blocks] =
                grid([outs, Side { overhead: PACKING_COST, ..ins }], runs.len() * groups.len());
            for out_block in out_blocks {
                tasks.extend(in_blocks.iter().map(|ins| (index, out_block.clone(), ins.clone())));
            }
        }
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

/// `left · right`. A transposed view is read in place.
pub(crate) fn product(isa: Isa, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let [stored_left, stored_right] = [left, right]
        .map(|factor| if factor.is_contiguous() { Ok(factor.clone()) } else { factor.t() });
    let (stored, size) = ([stored_left?, stored_right?], (left.dims2()?.0, right.dims2()?.1));
    let elements = read(stored.each_ref(), |data| {
        let factors = [0, 1].map(|side| {
            let size = [0, 1].map(|axis| stored[side].dims()[axis]);
            let matrix = Matrix::new(data[side], size, size[1]);
            if [left, right][side].is_contiguous() { matrix } else { matrix.transposed() }
        });
        side_by_side(isa, vec![factors], (Activation::Identity, None), |_, _| {})
    })?;
    tensor(elements, size)
}

/// The columns of a result. Each block of them reads the whole left operand, and applies its activation.
fn columns_side(isa: Isa, len: usize, activation: Activation) -> Side {
    let overhead = PACKING_COST * if activation == Activation::Identity { 1 } else { 3 };
    Side { len, longest: TASK_COLUMNS, unit: isa.tile_columns(), overhead }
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
    let (rows, mut width, mut column_blocks) = (factors[0][0].size()[0], 0, Vec::new());
    let widest = factors.iter().map(|[_, right]| right.size()[1]).max().unwrap_or(1);
    let [row_blocks, widest_blocks] = grid(
        [
            Side { len: rows, longest: 16 * BAND_ROWS, unit: TILE_ROWS, overhead: PACKING_COST },
            columns_side(isa, widest, left_activation),
        ],
        factors.iter().map(|[_, right]| right.size()[1]).sum::<usize>() / widest,
    );
    for [left, right] in &factors {
        let [depth, columns] = right.size();
        for block in even_blocks(columns, widest_blocks[0].len(), isa.tile_columns()) {
            column_blocks.push((*left, right.block(0..depth, block.clone()), width + block.start));
        }
        width += columns;
    }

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
