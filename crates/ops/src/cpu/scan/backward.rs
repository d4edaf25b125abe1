//! The backward pass of the selective scan, which recomputes the states between chunks.

use candle_core::{Result, Tensor};

use super::{Chunk, Scan, chunks_of, gather, padded};
use crate::cpu::{
    Isa,
    buffer::{Output, read, tensor},
    elementwise::sum_parts,
    for_each_task,
    isa::vectorized,
    lanes::{each_vector, sum_vectors},
    matmul::{Rows, multiply},
    matrix::Matrix,
    tile::Store,
};

/// The gradients of a chunk's fields.
struct Slopes {
    values: Rows,
    keys: Rows,
    queries: Rows,
    logs: Vec<f32>,
}

/// Adds `sign` times the dot product of each pair of rows to `sums`.
fn add_row_dots(isa: Isa, sums: &mut [f32], sign: f32, [left, right]: [Matrix; 2]) {
    vectorized!(isa, |simd| for (row, sum) in sums.iter_mut().enumerate() {
        let (left, right) = (left.row(row), right.row(row));
        *sum += sign * sum_vectors!(simd, left.len(), |at| at.load(left) * at.load(right));
    });
}

impl Chunk {
    /// `state` is the state before the chunk. `d_state` is the gradient of the state after it, and becomes that of `state`.
    fn differentiate(
        &self,
        d_sums: &Rows,
        state: Option<&Rows>,
        d_state: &mut Option<Rows>,
    ) -> Slopes {
        let (len, keys, queries) = (self.len(), self.keys.matrix(), self.queries.matrix());
        let (scores, mut d_scores) =
            (self.product(queries, keys.transposed()), Rows::zeros(len, len));
        let mut d_values = match &d_state {
            Some(d_state) => self.scaled(&self.product(keys, d_state.matrix()), |head, step| {
                self.until_end(head, step)
            }),
            None => padded(len, self.scan.width()),
        };
        let mut d_logs = vec![0.0; self.logs.len()];
        for (head, d_logs) in d_logs.chunks_mut(len).enumerate() {
            let (weights, values, d_sums) = (
                self.weights(&scores, head),
                self.of_head(&self.values, head),
                self.of_head(d_sums, head),
            );
            if d_state.is_some() {
                add_row_dots(self.isa, d_logs, -1.0, [values, self.of_head(&d_values, head)]);
            }
            let (mut all, store) =
                (d_values.matrix_mut(), Store::for_term(d_state.is_some().into()));
            multiply(
                self.isa,
                weights.matrix().transposed(),
                d_sums,
                all.columns(self.scan.columns(head)),
                store,
            );
            let d_weights = self.product(d_sums, values.transposed());
            self.add_decayed(&mut d_scores, &d_weights, head);
            // A step's weight for itself has no decay. Leaving it out keeps its rounding errors out too.
            vectorized!(self.isa, |simd| for step in 1..len {
                let (weights, d_weights) =
                    (weights.matrix().row(step), d_weights.matrix().row(step));
                d_logs[step] += sum_vectors!(simd, step, |at| {
                    let slope = at.load(weights) * at.load(d_weights);
                    at.store(d_logs, at.load(d_logs) - slope);
                    slope
                });
            });
        }
        let mut d_keys = self.product(d_scores.matrix().transposed(), queries);
        let mut d_queries = self.product(d_scores.matrix(), keys);
        if let Some(d_state) = &d_state {
            self.add_product(
                &mut d_keys,
                self.last_values().matrix(),
                d_state.matrix().transposed(),
            );
        }
        if let Some(state) = state {
            let d_reads = self.scaled(d_sums, |head, step| self.since_start(head, step));
            for (head, d_logs) in d_logs.chunks_mut(len).enumerate() {
                let part = self
                    .product(self.of_head(&d_reads, head), self.of_head(state, head).transposed());
                add_row_dots(self.isa, d_logs, 1.0, [part.matrix(), queries]);
                vectorized!(self.isa, |simd| for step in 0..len {
                    let (sums, terms) = (d_queries.row(step), part.matrix().row(step));
                    each_vector!(simd, terms.len(), |at| at.add_to(sums, at.load(terms)));
                });
            }
            *d_state = Some(self.carry(d_state.as_ref(), &self.queries, &d_reads));
        }
        Slopes { values: d_values, keys: d_keys, queries: d_queries, logs: d_logs }
    }

    /// The dot product of a head's part of two states.
    fn dot(&self, states: [&Rows; 2], head: usize) -> f64 {
        let mut dots = vec![0.0; self.scan.state_size];
        add_row_dots(self.isa, &mut dots, 1.0, states.map(|state| self.of_head(state, head)));
        dots.into_iter().map(f64::from).sum()
    }
}

/// Returns the gradient of each of the `operands`.
pub(crate) fn backward(
    isa: Isa,
    scan: Scan,
    operands: &[Tensor; 4],
    gradient: &Tensor,
) -> Result<[Tensor; 4]> {
    let (Scan { shape, heads, .. }, [input, step_sizes, rates, skips]) = (scan, operands);
    let results =
        [input.elem_count(), step_sizes.elem_count(), shape.count() * heads, shape.count() * heads]
            .map(Output::new);
    read([input, step_sizes, rates, skips, gradient], |[operands @ .., gradient]| {
        for_each_task([1, 1, shape.count()], |[_, _, sequence]| {
            // SAFETY: each task has its own sequence.
            unsafe { differentiate_sequence(isa, scan, sequence, (operands, gradient), &results) }
        });
    })?;
    // SAFETY: the sequences cover every row.
    let [d_input, d_steps, d_rates, d_skips] = results.map(|result| unsafe { result.into_vec() });
    let total = |parts| tensor(sum_parts(isa, parts, shape.count()), heads);
    Ok([
        tensor(d_input, input.shape())?,
        tensor(d_steps, step_sizes.shape())?,
        total(d_rates)?,
        total(d_skips)?,
    ])
}

/// # Safety
/// Nothing else uses this sequence's rows of `results`. The gradients of the rates and skips have one row for it.
unsafe fn differentiate_sequence(
    isa: Isa,
    scan: Scan,
    sequence: usize,
    (operands, gradient): ([&[f32]; 4], &[f32]),
    results: &[Output; 4],
) {
    let (Scan { shape, heads, size, state_size, .. }, width) = (scan, scan.width());
    let [input, step_sizes, rates, skips] = operands;
    // SAFETY: the caller's promise.
    let row_of = |result: usize, row: usize, len: usize| unsafe {
        results[result].slice(row * len..(row + 1) * len)
    };
    let (chunks, mut states) =
        (Vec::from_iter(chunks_of(isa, scan, operands, sequence)), vec![None]);
    for (index, chunk) in chunks[..chunks.len() - 1].iter().enumerate() {
        states.push(Some(chunk.carry(states[index].as_ref(), &chunk.keys, &chunk.last_values())));
    }
    let [d_rates, d_skips] = [2, 3].map(|result| row_of(result, sequence, heads));
    d_rates.fill(0.0);
    d_skips.fill(0.0);
    // Each head's gradient of `Δ A`, which is in the logs of all later steps.
    let (mut d_decays, mut d_state) = (vec![0f64; heads], None);
    for (chunk, state) in chunks.iter().zip(&states).rev() {
        let d_sums = gather(gradient, width, &chunk.rows, width);
        let mut slopes = chunk.differentiate(&d_sums, state.as_ref(), &mut d_state);
        for (step, &row) in chunk.rows.iter().enumerate().rev() {
            let (d_input, d_steps) = (row_of(0, row, shape.features), row_of(1, row, heads));
            vectorized!(isa, |simd| for head in 0..heads {
                let (x, d_x) =
                    (&input[row * shape.features + head * size..], &mut d_input[head * size..]);
                let (d_y, d_value) = (
                    &d_sums.matrix().row(step)[head * size..],
                    &slopes.values.row(step)[head * size..],
                );
                let (delta, skip) = (step_sizes[row * heads + head], skips[head]);
                each_vector!(simd, size, |at| at
                    .store(d_x, at.load(d_value).mul_add(delta, at.load(d_y) * skip)));
                d_decays[head] += f64::from(slopes.logs[head * chunk.len() + step]);
                let d_decay = d_decays[head] as f32;
                d_steps[head] = d_decay * rates[head]
                    + sum_vectors!(simd, size, |at| at.load(d_value) * at.load(x));
                d_rates[head] += d_decay * delta;
                d_skips[head] += sum_vectors!(simd, size, |at| at.load(d_y) * at.load(x));
            });
            d_input[width..][..state_size].copy_from_slice(slopes.keys.row(step));
            d_input[width + state_size..].copy_from_slice(slopes.queries.row(step));
        }
        // A state gives the same sums anew, without the rounding errors that they have gathered.
        if let Some(states) = state.as_ref().zip(d_state.as_ref()) {
            d_decays = (0..heads).map(|head| chunk.dot(states.into(), head)).collect();
        }
    }
}
