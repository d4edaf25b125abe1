//! CPU kernel for attention. Each task takes one head of one sequence, a block of queries at a time, so the
//! scores never leave the cache. The backward pass recomputes the softmax from each query's saved log-sum-exp.

use std::ops::Range;

use candle_core::{Result, Tensor};
use pulp::Simd;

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
    /// The size of a head's queries and keys, in features.
    pub(crate) size: usize,
    pub(crate) value_size: usize,
    /// Where the keys start among the context's features. The values follow them.
    pub(crate) first_key: usize,
    pub(crate) is_gated: bool,
}

impl Shape {
    pub(crate) fn width(&self) -> usize {
        self.heads * self.size
    }
}

/// Rotary embedding tables `[steps, head size]`: `rotated[i] = x[i] * cosines[i] + x[i ^ 1] * sines[i]` at each step.
pub(crate) struct Rotary {
    pub(crate) cosines: Vec<f32>,
    pub(crate) sines: Vec<f32>,
}

impl Rotary {
    pub(crate) fn new(frequencies: &[f32], steps: usize) -> Self {
        // Angles are rounded to `f32`, as they were when the published checkpoints were trained.
        let angles = (0..steps).flat_map(|step| frequencies.iter().map(move |it| step as f32 * it));
        let (mut cosines, mut sines) = (Vec::new(), Vec::new());
        for (sine, cosine) in angles.map(f32::sin_cos) {
            cosines.extend([cosine, cosine]);
            sines.extend([-sine, sine]);
        }
        Self { cosines, sines }
    }
}

/// The position bias of [`relative_attention`](crate::relative_attention). It has no backward pass.
pub(crate) struct Bias {
    pub(crate) by_offset: Tensor,
    pub(crate) factors: Tensor,
}

/// The arguments of one attention call. Without a `context`, keys and values come from `input`.
pub(crate) struct Attention {
    pub(crate) isa: Isa,
    pub(crate) shape: Shape,
    pub(crate) rotary: Option<Rotary>,
    pub(crate) masks: Option<Masks>,
    /// The number of valid keys in each example.
    pub(crate) key_counts: Option<Vec<usize>>,
    pub(crate) input: Tensor,
    pub(crate) context: Option<Tensor>,
}

/// A strided slice of one sequence: the offset of its first step, the stride between steps, and each step's features.
#[derive(Clone, Copy)]
struct Steps {
    start: usize,
    pitch: usize,
    size: usize,
}

impl Steps {
    #[inline(always)]
    fn at(self, step: usize) -> usize {
        self.start + step * self.pitch
    }
}

/// The locations of one head's queries, keys, values, gates and output.
struct Head {
    queries: Steps,
    keys: Steps,
    values: Steps,
    gates: Steps,
    output: Steps,
}

/// The rotation and scaling applied to rows as a task gathers or scatters them.
#[derive(Clone, Copy)]
struct Rotation {
    /// 1 for the rotary embedding, -1 for its adjoint, and `None` for no rotation.
    direction: Option<f32>,
    factor: f32,
}

impl Rotation {
    const NONE: Self = Self { direction: None, factor: 1.0 };
}

impl Attention {
    fn head(&self, sequence: usize, head: usize) -> Head {
        let Shape { queries, context, heads, size, value_size, first_key, .. } = self.shape;
        let steps = |layout: Sequences, first: usize, size: usize| Steps {
            start: layout.row(sequence, 0) * layout.features + first,
            pitch: layout.inner * layout.features,
            size,
        };
        Head {
            queries: steps(queries, head * size, size),
            keys: steps(context, first_key + head * size, size),
            values: steps(context, first_key + heads * size + head * value_size, value_size),
            gates: steps(queries, queries.features - heads + head, 1),
            output: steps(
                Sequences { features: heads * value_size, ..queries },
                head * value_size,
                value_size,
            ),
        }
    }

    /// The cache lines that head `plane + 1` uses in these buffers, where `plane = sequence * heads + head`. This
    /// thread will probably run that head next, and its rows are too far apart for the hardware prefetcher.
    fn upcoming(&self, plane: usize, [inputs, contexts, outputs]: [&[Line]; 3]) -> Upcoming {
        let Shape { queries: from, context: to, heads, .. } = self.shape;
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
                upcoming.add_runs(
                    start.wrapping_add(place.start),
                    [steps, place.size],
                    place.pitch,
                );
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

    /// `[query rotation, key rotation]`. The query rotation also scales by `1 / sqrt(head size)`.
    fn rotations(&self, direction: f32) -> [Rotation; 2] {
        let scale = (self.shape.size as f32).sqrt().recip();
        [scale, 1.0].map(|factor| Rotation { direction: Some(direction), factor })
    }

    /// Blocks of queries whose scores fit the L2 cache, and the row stride of those scores.
    fn query_blocks(&self) -> (Vec<Range<usize>>, usize) {
        const SCORES: usize = 1 << 15;
        // The stride is an odd number of cache lines, so that a column of scores spreads over all cache sets.
        let pitch = (self.shape.context.len.div_ceil(MAX_LANES) | 1) * MAX_LANES;
        let rows = (SCORES / pitch).clamp(BAND_ROWS, 2 * BAND_ROWS);
        (even_blocks(self.shape.queries.len, rows, TILE_ROWS), pitch)
    }

    #[inline(always)]
    fn rotate(&self, simd: impl Simd, by: Rotation, step: usize, from: &[f32], to: &mut [f32]) {
        let size = to.len();
        let (Some(rotary), Some(direction)) = (&self.rotary, by.direction) else {
            return each_vector!(simd, size, |at| at.store(to, at.load(from) * by.factor));
        };
        let (cosines, sines) = (&rotary.cosines[step * size..], &rotary.sines[step * size..]);
        each_vector!(simd, size, |at| {
            let value = at.load(from) * by.factor;
            let crossed = value.swap_pairs() * at.load(sines) * direction;
            at.store(to, value.mul_add(at.load(cosines), crossed));
        });
    }

    fn gather(&self, from: &[f32], place: Steps, steps: Range<usize>, by: Rotation) -> Rows {
        let size = place.size;
        let mut rows = Rows::new(steps.len(), size, size);
        let to = &mut *rows.values;
        vectorized!(self.isa, |simd| for (step, to) in steps.zip(to.chunks_exact_mut(size)) {
            self.rotate(simd, by, step, &from[place.at(step)..], to);
        });
        rows
    }

    /// # Safety
    /// The caller has exclusive access to the destination rows, which start at step `first` of `place`.
    unsafe fn scatter(&self, rows: &Rows, to: &Output, place: Steps, first: usize, by: Rotation) {
        let size = place.size;
        vectorized!(self.isa, |simd| for (step, from) in (first..).zip(rows.values.chunks(size)) {
            // SAFETY: the caller's promise.
            let to = unsafe { to.slice(place.at(step)..place.at(step) + size) };
            self.rotate(simd, by, step, from, to);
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

    /// Returns the output `[rows, heads * value_size]`, and each query's log-sum-exp of its scores.
    pub(crate) fn forward(&self, bias: Option<&Bias>) -> Result<(Tensor, Vec<f32>)> {
        let (isa, Shape { queries: from, context: to, heads, value_size: size, .. }) =
            (self.isa, self.shape);
        let ((blocks, pitch), [for_queries, for_keys]) = (self.query_blocks(), self.rotations(1.0));
        let output = Output::new(from.rows() * heads * size);
        let log_sums = Output::new(from.rows() * heads);
        let (by_offset, scales) = bias.map(|it| (&it.by_offset, &it.factors)).unzip();
        read_all([Some(&self.input), self.context.as_ref(), by_offset, scales], |data| {
            let (input, context) = (data[0], data[usize::from(self.context.is_some())]);
            for_each_task([1, from.count(), heads], |[_, sequence, head]| {
                let (plane, head) = (sequence * heads + head, self.head(sequence, head));
                let count = self.key_count(sequence);
                let keys = self.gather(context, head.keys, 0..count, for_keys);
                let keys = Packed::new(isa, keys.matrix().transposed());
                let values = self.gather(context, head.values, 0..count, Rotation::NONE);
                let values = Packed::new(isa, values.matrix());
                // SAFETY: each task writes only the queries of its own sequence and head.
                let log_sums = unsafe { log_sums.slice(plane * from.len..(plane + 1) * from.len) };
                let upcoming = self.upcoming(
                    plane,
                    [&[input.as_ptr()], &[context.as_ptr()], &[output.address(0)]],
                );
                for (block, steps) in blocks.iter().enumerate() {
                    let share =
                        |product: usize| upcoming.share(2 * block + product, 2 * blocks.len());
                    let queries = self.gather(input, head.queries, steps.clone(), for_queries);
                    let mut scores = Rows::product(queries.matrix(), &keys, pitch, share(0));
                    let mut factors = [0.0; 2 * BAND_ROWS];
                    vectorized!(isa, |simd| for (row, step) in steps.clone().enumerate() {
                        let scores = scores.row(row);
                        if bias.is_some() {
                            let (index, offsets) = (plane % heads, 2 * to.len - 1);
                            let terms = &data[2][index * offsets + to.len - 1 - step..][..count];
                            let factor = data[3][from.row(sequence, step) * heads + index];
                            each_vector!(simd, count, |at| at
                                .add_to(scores, at.load(terms) * factor));
                        }
                        let mut max = Lanes::of(simd, f32::MIN);
                        each_vector!(simd, count, |at| {
                            max = max.max(at.within(at.load(scores), f32::MIN));
                        });
                        let max = max.largest();
                        let sum = sum_vectors!(simd, count, |at| {
                            let exp = (at.load(scores) - max).exp_of_negative();
                            at.store(scores, exp);
                            exp
                        });
                        (log_sums[step], factors[row]) = (max + sum.ln(), sum.recip());
                        if let Some(masks) = &self.masks {
                            masks.apply(plane, step * to.len, scores);
                        }
                    });
                    let mut sums = Rows::product(scores.matrix(), &values, size, share(1));
                    vectorized!(isa, |simd| for (row, step) in steps.clone().enumerate() {
                        let (factor, start) =
                            (factors[row] * self.gate(input, &head, step), head.output.at(step));
                        // SAFETY: each task writes only its own head's features of its own sequence.
                        let to = unsafe { output.slice(start..start + size) };
                        let scaling = Rotation { factor, ..Rotation::NONE };
                        self.rotate(simd, scaling, step, sums.row(row), to);
                    });
                }
            });
        })?;
        // SAFETY: the tasks wrote every element of `output` and `log_sums`.
        let (output, log_sums) = unsafe { (output.into_vec(), log_sums.into_vec()) };
        Ok((tensor(output, (from.rows(), heads * size))?, log_sums))
    }

    /// Returns the gradients of the input and, if there is one, of the context.
    pub(crate) fn backward(
        &self,
        output: &Tensor,
        log_sums: &[f32],
        gradient: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let inputs = Vec::from_iter([&self.input].into_iter().chain(&self.context));
        let results = Vec::from_iter(inputs.iter().map(|it| Output::new(it.elem_count())));
        let last = inputs.len() - 1;
        read_all([inputs[0], inputs[last], output, gradient].map(Some), |data| {
            let (elements, results) =
                ([data[0], data[1], data[2], data[3]], [0, last].map(|i| &results[i]));
            let Shape { queries, heads, .. } = self.shape;
            for_each_task([1, queries.count(), heads], |[_, sequence, head]| {
                // SAFETY: each task has its own head.
                unsafe { self.differentiate([sequence, head], elements, log_sums, results) };
            });
        })?;
        // SAFETY: the heads cover every feature.
        let finish = |(d, like): (Output, &Tensor)| tensor(unsafe { d.into_vec() }, like.shape());
        results.into_iter().zip(inputs).map(finish).collect()
    }

    /// # Safety
    /// Nothing else uses this head's features of this sequence in `d_input` and `d_context`.
    unsafe fn differentiate(
        &self,
        [sequence, head]: [usize; 2],
        [input, context, output, gradient]: [&[f32]; 4],
        log_sums: &[f32],
        [d_input, d_context]: [&Output; 2],
    ) {
        let (isa, Shape { queries: from, context: to, heads, size, value_size, .. }) =
            (self.isa, self.shape);
        let (plane, head) = (sequence * heads + head, self.head(sequence, head));
        let ((blocks, pitch), rotations, back) =
            (self.query_blocks(), self.rotations(1.0), self.rotations(-1.0));
        let count = self.key_count(sequence);
        let keys = self.gather(context, head.keys, 0..count, rotations[1]);
        let [keys, keys_across] =
            [keys.matrix(), keys.matrix().transposed()].map(|it| Packed::new(isa, it));
        let values = self.gather(context, head.values, 0..count, Rotation::NONE);
        let values_across = Packed::new(isa, values.matrix().transposed());
        let (mut d_keys, mut d_values) = (Rows::new(count, size, size), values);

        let (inputs, contexts) =
            ([input.as_ptr(), d_input.address(0)], [context.as_ptr(), d_context.address(0)]);
        let upcoming =
            self.upcoming(plane, [&inputs, &contexts, &[output.as_ptr(), gradient.as_ptr()]]);
        for (block, steps) in blocks.iter().enumerate() {
            let share = |product: usize| upcoming.share(5 * block + product, 5 * blocks.len());
            let queries = self.gather(input, head.queries, steps.clone(), rotations[0]);
            let results = self.gather(output, head.output, steps.clone(), Rotation::NONE);
            let mut d_sums = self.gather(gradient, head.output, steps.clone(), Rotation::NONE);
            let mut weights = Rows::product(queries.matrix(), &keys_across, pitch, share(0));
            // For each query, `sum(weights * d_weights)` over the keys, which the softmax's backward pass needs.
            let mut means = [0.0; 2 * BAND_ROWS];
            vectorized!(isa, |simd| for (row, step) in steps.clone().enumerate() {
                let (d_sum, result) = (d_sums.row(row), results.matrix().row(row));
                means[row] = sum_vectors!(simd, value_size, |at| at.load(d_sum) * at.load(result));
                if self.shape.is_gated {
                    let (gate, place) = (self.gate(input, &head, step), head.gates.at(step));
                    each_vector!(simd, value_size, |at| at.store(d_sum, at.load(d_sum) * gate));
                    // SAFETY: the caller's promise.
                    unsafe { d_input.slice(place..place + 1)[0] = means[row] * (1.0 - gate) };
                }
            });
            let mut d_scores = Rows::product(d_sums.matrix(), &values_across, pitch, share(1));
            vectorized!(isa, |simd| for (row, step) in steps.clone().enumerate() {
                let (weights, d_scores) = (weights.row(row), d_scores.row(row));
                let (log_sum, mean) = (log_sums[plane * from.len + step], means[row]);
                if let Some(masks) = &self.masks {
                    masks.apply(plane, step * to.len, d_scores);
                }
                each_vector!(simd, count, |at| {
                    let weight = (at.load(weights) - log_sum).exp_of_negative();
                    at.store(weights, weight);
                    at.store(d_scores, weight * (at.load(d_scores) - mean));
                });
                if let Some(masks) = &self.masks {
                    masks.apply(plane, step * to.len, weights);
                }
            });
            for (left, right, sums, product) in
                [(&weights, &d_sums, &mut d_values, 2), (&d_scores, &queries, &mut d_keys, 3)]
            {
                let (left, right) = (left.matrix().transposed(), Packed::new(isa, right.matrix()));
                right.multiply_fetching(
                    left,
                    sums.matrix_mut(),
                    Store::for_term(block),
                    share(product),
                );
            }
            let d_queries = Rows::product(d_scores.matrix(), &keys, size, share(4));
            // SAFETY: the caller's promise.
            unsafe { self.scatter(&d_queries, d_input, head.queries, steps.start, back[0]) };
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.scatter(&d_keys, d_context, head.keys, 0, back[1]);
            self.scatter(&d_values, d_context, head.values, 0, Rotation::NONE);
            for (step, place) in
                (count..to.len).flat_map(|step| [(step, head.keys), (step, head.values)])
            {
                d_context.slice(place.at(step)..place.at(step) + place.size).fill(0.0);
            }
        }
    }
}
