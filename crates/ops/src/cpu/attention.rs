//! Attention. One task takes one head of one sequence, a few queries at a time, so scores never
//! leave the cache. The backward pass computes them again from the logarithms of their sums.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{
    Isa,
    buffer::{Output, read_all, tensor},
    dropout::Masks,
    even_blocks, for_each_task,
    isa::{MAX_LANES, vectorized},
    lanes::{Lanes, each_vector, sum_vectors},
    matmul::{BAND_ROWS, Packed, Rows},
    prefetch::{Line, Upcoming},
    sequences::Sequences,
    tile::{Store, TILE_ROWS},
};

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) queries: Sequences,
    pub(crate) context: Sequences,
    pub(crate) heads: usize,
    /// The features of one head.
    pub(crate) size: usize,
    /// Where the keys start among the context's features. The values follow them.
    pub(crate) first_key: usize,
    pub(crate) is_gated: bool,
}

impl Shape {
    pub(crate) fn width(&self) -> usize {
        self.heads * self.size
    }
}

/// For each step and feature, the factor of the feature and that of its neighbour.
pub(crate) struct Rotary {
    pub(crate) cosines: Vec<f32>,
    pub(crate) sines: Vec<f32>,
}

impl Rotary {
    pub(crate) fn new(frequencies: &[f32], steps: usize) -> Self {
        // Angles are rounded to single precision, as those that released weights learnt from were.
        let angles = (0..steps).flat_map(|step| frequencies.iter().map(move |it| step as f32 * it));
        let (mut cosines, mut sines) = (Vec::new(), Vec::new());
        for (sine, cosine) in angles.map(f32::sin_cos) {
            cosines.extend([cosine, cosine]);
            sines.extend([-sine, sine]);
        }
        Self { cosines, sines }
    }
}

/// What [`relative_attention`](crate::relative_attention) adds to the scores. It has no backward pass.
pub(crate) struct Bias {
    pub(crate) by_offset: Tensor,
    pub(crate) factors: Tensor,
}

/// One use of attention. Without a context, the input is its own.
pub(crate) struct Attention {
    pub(crate) isa: Isa,
    pub(crate) shape: Shape,
    pub(crate) rotary: Option<Rotary>,
    pub(crate) masks: Option<Masks>,
    /// For each example.
    pub(crate) key_counts: Option<Vec<usize>>,
    pub(crate) input: Tensor,
    pub(crate) context: Option<Tensor>,
}

/// Where some features of each step of one sequence lie.
#[derive(Clone, Copy)]
struct Steps {
    start: usize,
    pitch: usize,
}

impl Steps {
    #[inline(always)]
    fn at(self, step: usize) -> usize {
        self.start + step * self.pitch
    }
}

/// Where the parts of one task lie.
struct Head {
    queries: Steps,
    keys: Steps,
    values: Steps,
    gates: Steps,
    output: Steps,
}

/// What is done to rows on their way into or out of a task.
#[derive(Clone, Copy)]
struct Turn {
    /// 1 for the rotary embedding, and -1 for its adjoint.
    direction: Option<f32>,
    factor: f32,
}

impl Turn {
    const NONE: Self = Self { direction: None, factor: 1.0 };
}

impl Attention {
    fn head(&self, sequence: usize, head: usize) -> Head {
        let Shape { queries, context, heads, size, first_key, .. } = self.shape;
        let steps = |of: Sequences, first: usize| Steps {
            start: of.row(sequence, 0) * of.features + first,
            pitch: of.inner * of.features,
        };
        Head {
            queries: steps(queries, head * size),
            keys: steps(context, first_key + head * size),
            values: steps(context, first_key + (heads + head) * size),
            gates: steps(queries, queries.features - heads + head),
            output: steps(Sequences { features: heads * size, ..queries }, head * size),
        }
    }

    /// What the head after `plane` takes of each of these inputs, contexts and outputs. It is
    /// likely to be this thread's next, and its pieces lie too far apart to be fetched unasked.
    fn upcoming(&self, plane: usize, [inputs, contexts, outputs]: [&[Line]; 3]) -> Upcoming {
        let Shape { queries: from, context: to, heads, size, .. } = self.shape;
        let (head, mut upcoming) =
            (self.head((plane + 1) / heads, (plane + 1) % heads), Upcoming::default());
        let parts = [
            (contexts, head.keys, to.len),
            (contexts, head.values, to.len),
            (inputs, head.queries, from.len),
            (outputs, head.output, from.len),
        ];
        for (starts, place, steps) in parts {
            for start in starts {
                upcoming.add_runs(start.wrapping_add(place.start), [steps, size], place.pitch);
            }
        }
        if self.shape.is_gated {
            upcoming.add_runs(
                inputs[0].wrapping_add(head.gates.start),
                [from.len, 1],
                head.gates.pitch,
            );
        }
        upcoming
    }

    /// The turns of the queries, which also take the scale of the scores, and of the keys.
    fn turns(&self, direction: f32) -> [Turn; 2] {
        let scale = (self.shape.size as f32).sqrt().recip();
        [scale, 1.0].map(|factor| Turn { direction: Some(direction), factor })
    }

    /// Runs of queries whose scores fit the second cache, and the pitch of their rows.
    fn query_blocks(&self) -> (Vec<Range<usize>>, usize) {
        const SCORES: usize = 1 << 15;
        // An odd number of cache lines, so that a column does not fall into a few cache sets.
        let pitch = (self.shape.context.len.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let rows = (SCORES / pitch).clamp(BAND_ROWS, 2 * BAND_ROWS);
        (even_blocks(self.shape.queries.len, rows, TILE_ROWS), pitch)
    }

    #[inline(always)]
    fn turn(&self, simd: impl pulp::Simd, turn: Turn, step: usize, from: &[f32], to: &mut [f32]) {
        let size = to.len();
        let (Some(rotary), Some(direction)) = (&self.rotary, turn.direction) else {
            return each_vector!(simd, size, |at| at.store(to, at.load(from) * turn.factor));
        };
        let (cosines, sines) = (&rotary.cosines[step * size..], &rotary.sines[step * size..]);
        each_vector!(simd, size, |at| {
            let value = at.load(from) * turn.factor;
            let crossed = value.swap_pairs() * at.load(sines) * direction;
            at.store(to, value.mul_add(at.load(cosines), crossed));
        });
    }

    fn gather(&self, from: &[f32], place: Steps, steps: Range<usize>, turn: Turn) -> Rows {
        let size = self.shape.size;
        let mut rows = Rows::new(steps.len(), size, size);
        let to = &mut *rows.values;
        vectorized!(self.isa, |simd| for (step, to) in steps.zip(to.chunks_exact_mut(size)) {
            self.turn(simd, turn, step, &from[place.at(step)..], to);
        });
        rows
    }

    /// # Safety
    /// Nothing else uses those steps of `place`.
    unsafe fn scatter(&self, rows: &Rows, to: &Output, place: Steps, first: usize, turn: Turn) {
        let size = self.shape.size;
        vectorized!(self.isa, |simd| for (step, from) in (first..).zip(rows.values.chunks(size)) {
            // SAFETY: the caller's promise.
            let to = unsafe { to.slice(place.at(step)..place.at(step) + size) };
            self.turn(simd, turn, step, from, to);
        });
    }

    #[inline(always)]
    fn gate(&self, input: &[f32], head: &Head, step: usize) -> f32 {
        match self.shape.is_gated {
            true => (1.0 + (-input[head.gates.at(step)]).exp()).recip(),
            false => 1.0,
        }
    }

    fn key_count(&self, sequence: usize) -> usize {
        let Sequences { len, inner, .. } = self.shape.context;
        self.key_counts.as_ref().map_or(len, |counts| counts[sequence / inner])
    }

    /// The result as rows, and the logarithm of each query's sum of powers.
    pub(crate) fn forward(&self, bias: Option<&Bias>) -> Result<(Tensor, Vec<f32>)> {
        let (isa, Shape { queries: from, context: to, heads, size, .. }) = (self.isa, self.shape);
        let ((blocks, pitch), [of_queries, of_keys]) = (self.query_blocks(), self.turns(1.0));
        let output = Output::new(from.rows() * heads * size);
        let log_sums = Output::new(from.rows() * heads);
        let (by_offset, of_rows) = bias.map(|it| (&it.by_offset, &it.factors)).unzip();
        read_all([Some(&self.input), self.context.as_ref(), by_offset, of_rows], |all| {
            let (input, context) = (all[0], all[usize::from(self.context.is_some())]);
            for_each_task([1, from.count(), heads], |[_, sequence, head]| {
                let (plane, head) = (sequence * heads + head, self.head(sequence, head));
                let count = self.key_count(sequence);
                let keys = self.gather(context, head.keys, 0..count, of_keys);
                let keys = Packed::new(isa, keys.matrix().transposed());
                let values = self.gather(context, head.values, 0..count, Turn::NONE);
                let values = Packed::new(isa, values.matrix());
                // SAFETY: each task has its own plane.
                let log_sums = unsafe { log_sums.slice(plane * from.len..(plane + 1) * from.len) };
                let upcoming = self.upcoming(
                    plane,
                    [&[input.as_ptr()], &[context.as_ptr()], &[output.address(0)]],
                );
                for (pass, steps) in blocks.iter().enumerate() {
                    let share =
                        |product: usize| upcoming.share(2 * pass + product, 2 * blocks.len());
                    let queries = self.gather(input, head.queries, steps.clone(), of_queries);
                    let mut scores = Rows::product(queries.matrix(), &keys, pitch, share(0));
                    let mut factors = [0.0; 2 * BAND_ROWS];
                    vectorized!(isa, |simd| for (row, step) in steps.clone().enumerate() {
                        let scores = scores.row(row);
                        if bias.is_some() {
                            let (own, offsets) = (plane % heads, 2 * to.len - 1);
                            let terms = &all[2][own * offsets + to.len - 1 - step..][..count];
                            let factor = all[3][from.row(sequence, step) * heads + own];
                            each_vector!(simd, count, |at| at
                                .add_to(scores, at.load(terms) * factor));
                        }
                        let mut top = Lanes::of(simd, f32::MIN);
                        each_vector!(simd, count, |at| {
                            top = top.max(at.within(at.load(scores), f32::MIN));
                        });
                        let top = top.largest();
                        let sum = sum_vectors!(simd, count, |at| {
                            let power = (at.load(scores) - top).exp_of_negative();
                            at.store(scores, power);
                            power
                        });
                        (log_sums[step], factors[row]) = (top + sum.ln(), sum.recip());
                        if let Some(masks) = &self.masks {
                            masks.apply(plane, step * to.len, scores);
                        }
                    });
                    let mut sums = Rows::product(scores.matrix(), &values, size, share(1));
                    vectorized!(isa, |simd| for (row, step) in steps.clone().enumerate() {
                        let (factor, start) =
                            (factors[row] * self.gate(input, &head, step), head.output.at(step));
                        // SAFETY: each task has its own features of its sequence.
                        let to = unsafe { output.slice(start..start + size) };
                        self.turn(simd, Turn { factor, ..Turn::NONE }, step, sums.row(row), to);
                    });
                }
            });
        })?;
        // SAFETY: the tasks cover both.
        let (output, log_sums) = unsafe { (output.into_vec(), log_sums.into_vec()) };
        Ok((tensor(output, (from.rows(), heads * size))?, log_sums))
    }

    /// The gradient of the input, and that of the context if there is one.
    pub(crate) fn backward(
        &self,
        output: &Tensor,
        log_sums: &[f32],
        gradient: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let inputs = Vec::from_iter([&self.input].into_iter().chain(&self.context));
        let results = Vec::from_iter(inputs.iter().map(|it| Output::new(it.elem_count())));
        let last = inputs.len() - 1;
        read_all([inputs[0], inputs[last], output, gradient].map(Some), |all| {
            let (elements, results) =
                ([all[0], all[1], all[2], all[3]], [0, last].map(|it| &results[it]));
            let Shape { queries, heads, .. } = self.shape;
            for_each_task([1, queries.count(), heads], |[_, sequence, head]| {
                // SAFETY: each task has its own head.
                unsafe { self.differentiate([sequence, head], elements, log_sums, results) };
            });
        })?;
        // SAFETY: the heads cover every feature.
        let finish = |(it, like): (Output, &Tensor)| tensor(unsafe { it.into_vec() }, like.shape());
        results.into_iter().zip(inputs).map(finish).collect()
    }

    /// # Safety
    /// Nothing else uses this head's part of the results.
    unsafe fn differentiate(
        &self,
        [sequence, head]: [usize; 2],
        [input, context, output, gradient]: [&[f32]; 4],
        log_sums: &[f32],
        [of_input, of_context]: [&Output; 2],
    ) {
        let (isa, Shape { queries: from, context: to, heads, size, .. }) = (self.isa, self.shape);
        let (plane, head) = (sequence * heads + head, self.head(sequence, head));
        let ((blocks, pitch), turns, back) =
            (self.query_blocks(), self.turns(1.0), self.turns(-1.0));
        let count = self.key_count(sequence);
        let keys = self.gather(context, head.keys, 0..count, turns[1]);
        let [keys, keys_across] =
            [keys.matrix(), keys.matrix().transposed()].map(|it| Packed::new(isa, it));
        let values = self.gather(context, head.values, 0..count, Turn::NONE);
        let values_across = Packed::new(isa, values.matrix().transposed());
        let (mut of_keys, mut of_values) = (Rows::new(count, size, size), values);

        let (inputs, contexts) =
            ([input.as_ptr(), of_input.address(0)], [context.as_ptr(), of_context.address(0)]);
        let upcoming =
            self.upcoming(plane, [&inputs, &contexts, &[output.as_ptr(), gradient.as_ptr()]]);
        for (pass, steps) in blocks.iter().enumerate() {
            let share = |product: usize| upcoming.share(5 * pass + product, 5 * blocks.len());
            let queries = self.gather(input, head.queries, steps.clone(), turns[0]);
            let results = self.gather(output, head.output, steps.clone(), Turn::NONE);
            let mut of_sums = self.gather(gradient, head.output, steps.clone(), Turn::NONE);
            let mut weights = Rows::product(queries.matrix(), &keys_across, pitch, share(0));
            // For each query, the weighted mean of the gradients of its weights.
            let mut means = [0.0; 2 * BAND_ROWS];
            vectorized!(isa, |simd| for (row, step) in steps.clone().enumerate() {
                let (of_sum, result) = (of_sums.row(row), results.matrix().row(row));
                means[row] = sum_vectors!(simd, size, |at| at.load(of_sum) * at.load(result));
                if self.shape.is_gated {
                    let (gate, place) = (self.gate(input, &head, step), head.gates.at(step));
                    each_vector!(simd, size, |at| at.store(of_sum, at.load(of_sum) * gate));
                    // SAFETY: the caller's promise.
                    unsafe { of_input.slice(place..place + 1)[0] = means[row] * (1.0 - gate) };
                }
            });
            let mut of_scores = Rows::product(of_sums.matrix(), &values_across, pitch, share(1));
            vectorized!(isa, |simd| for (row, step) in steps.clone().enumerate() {
                let (weights, of_scores) = (weights.row(row), of_scores.row(row));
                let (log_sum, mean) = (log_sums[plane * from.len + step], means[row]);
                if let Some(masks) = &self.masks {
                    masks.apply(plane, step * to.len, of_scores);
                }
                each_vector!(simd, count, |at| {
                    let weight = (at.load(weights) - log_sum).exp_of_negative();
                    at.store(weights, weight);
                    at.store(of_scores, weight * (at.load(of_scores) - mean));
                });
                if let Some(masks) = &self.masks {
                    masks.apply(plane, step * to.len, weights);
                }
            });
            for (left, right, sums, product) in
                [(&weights, &of_sums, &mut of_values, 2), (&of_scores, &queries, &mut of_keys, 3)]
            {
                let (left, right) = (left.matrix().transposed(), Packed::new(isa, right.matrix()));
                right.multiply_fetching(
                    left,
                    sums.matrix_mut(),
                    Store::for_term(pass),
                    share(product),
                );
            }
            let of_queries = Rows::product(of_scores.matrix(), &keys, size, share(4));
            // SAFETY: the caller's promise.
            unsafe { self.scatter(&of_queries, of_input, head.queries, steps.start, back[0]) };
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.scatter(&of_keys, of_context, head.keys, 0, back[1]);
            self.scatter(&of_values, of_context, head.values, 0, Turn::NONE);
            for start in (count..to.len).flat_map(|step| [head.keys.at(step), head.values.at(step)])
            {
                of_context.slice(start..start + size).fill(0.0);
            }
        }
    }
}
