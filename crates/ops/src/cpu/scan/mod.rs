//! CPU kernels for the selective scan. Each task takes one sequence, a chunk of steps at a time.
//!
//! Within a chunk the scan is causal attention without a softmax: `C` is the query, `B` the key, and `Δ x` the value. So
//! the work is matmuls, and a state, `[state size, heads * size]`, is needed only between chunks.

mod backward;

use std::ops::Range;

use candle_core::{Result, Tensor};

pub(crate) use self::backward::backward;
use super::{
    Isa,
    buffer::{Output, read, tensor},
    even_blocks, for_each_task,
    isa::{MAX_LANES, vectorized},
    lanes::{Lanes, each_vector},
    matmul::{Rows, multiply},
    matrix::Matrix,
    sequences::Sequences,
    tile::{Store, TILE_ROWS},
};
use crate::Precision;

/// The longest chunk. The work within a chunk grows with its length, and equals the work on states at twice this.
const CHUNK_STEPS: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct Scan {
    /// The layout of the input.
    pub(crate) shape: Sequences,
    pub(crate) heads: usize,
    pub(crate) size: usize,
    pub(crate) state_size: usize,
    pub(crate) is_reversed: bool,
}

impl Scan {
    /// The features of all heads.
    pub(crate) fn width(self) -> usize {
        self.heads * self.size
    }

    #[inline(always)]
    fn columns(self, head: usize) -> Range<usize> {
        head * self.size..(head + 1) * self.size
    }
}

/// Consecutive steps of one sequence, in the order of the scan.
struct Chunk {
    isa: Isa,
    scan: Scan,
    /// Each step's row in the input and in the output.
    rows: Vec<usize>,
    values: Rows,
    keys: Rows,
    queries: Rows,
    /// `[heads, steps]`: the logarithm of the decay from before the chunk up to each step.
    logs: Vec<f32>,
}

fn chunks_of(
    isa: Isa,
    scan: Scan,
    [input, step_sizes, rates, _]: [&[f32]; 4],
    sequence: usize,
) -> impl Iterator<Item = Chunk> {
    // The rates' gradients are small differences of large sums, which `bfloat16` products would swamp.
    let isa = Isa { precision: Precision::F32, ..isa };
    let Scan { shape, heads, state_size, is_reversed, .. } = scan;
    even_blocks(shape.len, CHUNK_STEPS, TILE_ROWS).into_iter().map(move |turns| {
        let rows = Vec::from_iter(turns.map(|turn| {
            shape.row(sequence, if is_reversed { shape.len - 1 - turn } else { turn })
        }));
        let [values, keys, queries] = [
            (0, scan.width()),
            (scan.width(), state_size),
            (scan.width() + state_size, state_size),
        ]
        .map(|(first, len)| gather(&input[first..], shape.features, &rows, len));
        let logs = (0..heads).flat_map(|head| {
            rows.iter().scan(0f64, move |sum, row| {
                *sum += f64::from(step_sizes[row * heads + head] * rates[head]);
                Some(*sum as f32)
            })
        });
        let mut chunk = Chunk { isa, scan, logs: logs.collect(), rows, values, keys, queries };
        chunk.values =
            chunk.scaled(&chunk.values, |head, step| step_sizes[chunk.rows[step] * heads + head]);
        chunk
    })
}

fn gather(from: &[f32], pitch: usize, rows: &[usize], len: usize) -> Rows {
    let mut gathered = padded(rows.len(), len);
    rows.iter()
        .enumerate()
        .for_each(|(index, row)| gathered.row(index).copy_from_slice(&from[row * pitch..][..len]));
    gathered
}

/// A matrix whose rows fall into different cache sets, even if their length is a power of two.
fn padded(rows: usize, columns: usize) -> Rows {
    Rows::new(rows, columns, columns + MAX_LANES)
}

/// `exp(log)`, or zero where that would lead to slow subnormal numbers.
fn decay(log: f32) -> f32 {
    if log < -40.0 { 0.0 } else { log.exp() }
}

impl Chunk {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn since_start(&self, head: usize, step: usize) -> f32 {
        decay(self.logs[head * self.len() + step])
    }

    fn until_end(&self, head: usize, step: usize) -> f32 {
        decay(self.logs[(head + 1) * self.len() - 1] - self.logs[head * self.len() + step])
    }

    fn product(&self, left: Matrix, right: Matrix) -> Rows {
        let mut result = padded(left.size()[0], right.size()[1]);
        multiply(self.isa, left, right, result.matrix_mut(), Store::Overwrite);
        result
    }

    fn add_product(&self, sums: &mut Rows, left: Matrix, right: Matrix) {
        multiply(self.isa, left, right, sums.matrix_mut(), Store::Add);
    }

    fn of_head<'a>(&self, rows: &'a Rows, head: usize) -> Matrix<'a> {
        rows.matrix().block(0..rows.matrix().size()[0], self.scan.columns(head))
    }

    /// `from`, with each head's part of each row multiplied by `factor(head, row)`.
    fn scaled(&self, from: &Rows, factor: impl Fn(usize, usize) -> f32) -> Rows {
        let (from, scan) = (from.matrix(), self.scan);
        let mut result = padded(from.size()[0], scan.width());
        vectorized!(self.isa, |simd| for row in 0..from.size()[0] {
            for head in 0..scan.heads {
                let (from, to) =
                    (&from.row(row)[scan.columns(head)], &mut result.row(row)[scan.columns(head)]);
                let factor = factor(head, row);
                each_vector!(simd, scan.size, |at| at.store(to, at.load(from) * factor));
            }
        });
        result
    }

    /// Adds `scores[t, s]` times a head's decay from step `s` to step `t` to `sums`, for every `s <= t`.
    fn add_decayed(&self, sums: &mut Rows, scores: &Rows, head: usize) {
        let logs = &self.logs[head * self.len()..][..self.len()];
        vectorized!(self.isa, |simd| for (step, &log) in logs.iter().enumerate() {
            let (sums, scores) = (sums.row(step), scores.matrix().row(step));
            each_vector!(simd, step + 1, |at| {
                at.add_to(
                    sums,
                    (Lanes::of(simd, log) - at.load(logs)).exp_of_negative() * at.load(scores),
                );
            });
        });
    }

    /// A head's attention weights.
    fn weights(&self, scores: &Rows, head: usize) -> Rows {
        let mut weights = Rows::zeros(self.len(), self.len());
        self.add_decayed(&mut weights, scores, head);
        weights
    }

    /// Decays a state, or a state's gradient, over the whole chunk, and adds `transpose(left) · right` to it.
    fn carry(&self, state: Option<&Rows>, left: &Rows, right: &Rows) -> Rows {
        let (left, right) = (left.matrix().transposed(), right.matrix());
        let Some(state) = state else { return self.product(left, right) };
        let decays =
            Vec::from_iter((0..self.scan.heads).map(|head| self.since_start(head, self.len() - 1)));
        let mut state = self.scaled(state, |head, _| decays[head]);
        self.add_product(&mut state, left, right);
        state
    }

    /// What is left of each value at the chunk's end.
    fn last_values(&self) -> Rows {
        self.scaled(&self.values, |head, step| self.until_end(head, step))
    }
}

/// `operands` are the input, the step sizes, the rates and the skips.
pub(crate) fn forward(isa: Isa, scan: Scan, operands: &[Tensor; 4]) -> Result<Tensor> {
    let (Scan { shape, heads, size, .. }, width) = (scan, scan.width());
    let output = Output::new(shape.rows() * width);
    read(operands.each_ref(), |data @ [input, _, _, skips]| {
        for_each_task([1, 1, shape.count()], |[_, _, sequence]| {
            let (mut state, mut steps_left) = (None::<Rows>, shape.len);
            for chunk in chunks_of(isa, scan, data, sequence) {
                let queries = chunk.queries.matrix();
                let mut sums = match &state {
                    Some(state) => chunk
                        .scaled(&chunk.product(queries, state.matrix()), |head, step| {
                            chunk.since_start(head, step)
                        }),
                    None => padded(chunk.len(), width),
                };
                let scores = chunk.product(queries, chunk.keys.matrix().transposed());
                for head in 0..heads {
                    let (weights, values) =
                        (chunk.weights(&scores, head), chunk.of_head(&chunk.values, head));
                    let store = Store::for_term(state.is_some().into());
                    multiply(
                        chunk.isa,
                        weights.matrix(),
                        values,
                        sums.matrix_mut().columns(scan.columns(head)),
                        store,
                    );
                }
                vectorized!(isa, |simd| for (step, row) in chunk.rows.iter().enumerate() {
                    // SAFETY: each task writes only the rows of its own sequence.
                    let result = unsafe { output.slice(row * width..(row + 1) * width) };
                    for (head, &skip) in skips.iter().enumerate() {
                        let (result, sums) =
                            (&mut result[head * size..], &sums.row(step)[head * size..]);
                        let input = &input[row * shape.features + head * size..];
                        each_vector!(simd, size, |at| at
                            .store(result, at.load(input).mul_add(skip, at.load(sums))));
                    }
                });
                steps_left -= chunk.len();
                if steps_left > 0 {
                    state = Some(chunk.carry(state.as_ref(), &chunk.keys, &chunk.last_values()));
                }
            }
        });
    })?;
    // SAFETY: the sequences cover every row.
    tensor(unsafe { output.into_vec() }, (shape.rows(), width))
}
