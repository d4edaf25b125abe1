//! Unfused attention through batched cuBLAS products, on a bounded number of scores at a time. The backward pass
//! recomputes the scores, and reuses their log-sum-exp. A plane is one head of one sequence.

use candle_core::{Result, Tensor};

use super::{dropout, product::Products};
use crate::{
    Traced,
    cpu::{attention::Shape, dropout::Masks, sequences::Sequences},
    gpu::{
        Gpu,
        descriptors::Matrix,
        launch::{Fields, Grid, divisor, launch},
    },
};

/// Tensor cores need a row stride that is a multiple of this many elements.
const PITCH_UNIT: usize = 8;

/// Attention's optional inputs: the rotary frequencies, the dropout masks, and each example's number of unpadded keys.
pub(crate) type Extras<'a> = (Option<&'a Tensor>, Option<Masks>, Option<Vec<usize>>);

/// The [`Extras`] on the GPU: rotary cosines and sines (`turns`), dropout's hash `keys` and settings, and key `counts`.
pub(super) struct Tables {
    pub(super) turns: Option<Tensor>,
    pub(super) keys: Option<Tensor>,
    pub(super) dropout: Fields,
    pub(super) counts: Option<Tensor>,
}

impl Tables {
    pub(super) fn new(
        gpu: Gpu,
        shape: Shape,
        (frequencies, masks, key_counts): Extras,
    ) -> Result<Self> {
        let steps = shape.queries.len.max(shape.context.len);
        let turns = frequencies.map(|frequencies| turns_of(gpu, frequencies, steps));
        let (keys, dropout) = dropout::arguments(gpu, masks.as_ref())?;
        let counts = key_counts.map(|lens| gpu.passed_indices(lens.into_iter().map(|n| n as u32)));
        Ok(Self { turns: turns.transpose()?, keys, dropout, counts: counts.transpose()? })
    }
}

/// `[steps, 2 * frequencies]`: the cosine and sine of each step times each frequency.
pub(super) fn turns_of(gpu: Gpu, frequencies: &Tensor, steps: usize) -> Result<Tensor> {
    let count = frequencies.elem_count();
    let (turns, grid) = (gpu.output((steps, 2 * count))?, Grid::Elements(steps * count));
    let frequencies = frequencies.detach().to_dtype(turns.dtype())?.to_device(turns.device())?;
    launch!(gpu, ATTENTION::rotary_turns(&frequencies, &turns, &divisor(count)), grid)?;
    Ok(turns)
}

/// `inputs` are the queries' input and, for cross-attention, the context.
pub(crate) fn attend(
    gpu: Gpu,
    inputs: &[&Traced],
    shape: Shape,
    extras: Extras,
    dims: &[usize],
) -> Result<Traced> {
    let values = inputs.iter().map(|it| it.value.contiguous()).collect::<Result<_>>()?;
    let attention =
        Attention { gpu, shape, inputs: values, tables: Tables::new(gpu, shape, extras)? };
    let output = gpu.output(dims)?;
    let log_sums = attention.forward(&output)?;
    inputs[0].tape().record(inputs, output.clone(), move |gradient, _| {
        Ok(attention.backward(&output, &log_sums, gradient)?.into_iter().map(Some).collect())
    })
}

struct Attention {
    gpu: Gpu,
    shape: Shape,
    inputs: Vec<Tensor>,
    tables: Tables,
}

/// Where the queries, keys, values or outputs lie in their tensor, and the rotation, gate and scale that are applied
/// when copying them to or from `[planes, steps, size]`.
struct Part<'a> {
    /// The `Heads` of `attention.cu`.
    layout: Fields,
    steps: usize,
    turns: Option<&'a Tensor>,
    gates: Option<&'a Tensor>,
    factor: f32,
}

impl Attention {
    fn forward(&self, output: &Tensor) -> Result<Tensor> {
        let (
            Self { gpu, tables: Tables { keys, dropout, counts, .. }, .. },
            [q_matrix, kv_matrix, s],
        ) = (self, self.matrices());
        let ([q, k, v], steps) = (self.planes_of_inputs()?, self.shape.queries.len);
        let (results, log_sums) = (gpu.output(q.shape())?, gpu.output(self.planes() * steps)?);
        let scores = self.scores()?;
        for (first, count, fields) in self.batches() {
            let (products, q_rows, kv_rows) =
                (Products::new(*gpu, count), q_matrix.skip(first), kv_matrix.skip(first));
            products.run([(&q, q_rows), (&k, kv_rows.t()), (&scores, s)])?;
            let grid = Grid::Warps(count * steps);
            launch!(
                gpu,
                ATTENTION::softmax(&scores, keys, counts, &log_sums, &fields, dropout),
                grid
            )?;
            products.run([(&scores, s), (&v, kv_rows), (&results, q_rows)])?;
        }
        self.merge(&self.parts()[3], &results, output)?;
        Ok(log_sums)
    }

    fn backward(
        &self,
        output: &Tensor,
        log_sums: &Tensor,
        gradient: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let (
            Self { gpu, tables: Tables { keys, dropout, counts, .. }, .. },
            [q_matrix, kv_matrix, s],
        ) = (self, self.matrices());
        let (parts, gradient) = (self.parts(), &gradient.contiguous()?);
        let gradients =
            self.inputs.iter().map(|it| gpu.output(it.shape())).collect::<Result<Vec<_>>>()?;
        let (slopes, Part { layout, gates, .. }) = (&gpu.output(log_sums.shape())?, &parts[3]);
        let (d_gates, width) = (&gradients[0], self.shape.queries.features);
        launch!(
            gpu,
            ATTENTION::result_slopes(output, gradient, *gates, slopes, d_gates, layout, width),
            Grid::Warps(slopes.elem_count())
        )?;

        let ([q, k, v], d_results) = (self.planes_of_inputs()?, self.split(&parts[3], gradient)?);
        let (scores, d_scores, dq) = (&self.scores()?, &self.scores()?, gpu.output(q.shape())?);
        for (first, count, fields) in self.batches() {
            let (products, q_rows, kv_rows) =
                (Products::new(*gpu, count), q_matrix.skip(first), kv_matrix.skip(first));
            products.run([(&q, q_rows), (&k, kv_rows.t()), (scores, s)])?;
            products.run([(&d_results, q_rows), (&v, kv_rows.t()), (d_scores, s)])?;
            let (shape, pitch) = (&fields, &divisor(self.pitch()));
            launch!(
                gpu,
                ATTENTION::softmax_backward(
                    scores, d_scores, keys, counts, log_sums, slopes, shape, dropout, pitch
                ),
                Grid::Elements(count * self.shape.queries.len * self.pitch())
            )?;
            products.run([(d_scores, s), (&k, kv_rows), (&dq, q_rows)])?;
            // These planes' keys and values are no longer needed, so their gradients overwrite them.
            products.run([(d_scores, s.t()), (&q, q_rows), (&k, kv_rows)])?;
            products.run([(scores, s.t()), (&d_results, q_rows), (&v, kv_rows)])?;
        }
        let d_context = &gradients[gradients.len() - 1];
        self.merge(&parts[0], &dq, &gradients[0])?;
        self.merge(&parts[1], &k, d_context)?;
        self.merge(&parts[2], &v, d_context)?;
        Ok(gradients)
    }

    /// The parts for the queries, the keys, the values and the outputs.
    fn parts(&self) -> [Part<'_>; 4] {
        let Shape { queries, context, heads, size, first_key, is_gated, .. } = self.shape;
        let part = |rows: Sequences, first: usize| Part {
            layout: divisor(size)
                .divisor(rows.len)
                .divisor(heads)
                .divisor(rows.inner)
                .index(rows.features)
                .index(first),
            steps: rows.len,
            turns: None,
            gates: None,
            factor: 1.0,
        };
        let (turns, gates) = (self.tables.turns.as_ref(), is_gated.then(|| &self.inputs[0]));
        [
            Part { turns, factor: (size as f32).sqrt().recip(), ..part(queries, 0) },
            Part { turns, ..part(context, first_key) },
            part(context, first_key + heads * size),
            Part { gates, ..part(Sequences { features: heads * size, ..queries }, 0) },
        ]
    }

    fn planes_of_inputs(&self) -> Result<[Tensor; 3]> {
        let ([queries, keys, values, _], context) =
            (self.parts(), &self.inputs[self.inputs.len() - 1]);
        Ok([
            self.split(&queries, &self.inputs[0])?,
            self.split(&keys, context)?,
            self.split(&values, context)?,
        ])
    }

    fn split(&self, part: &Part, rows: &Tensor) -> Result<Tensor> {
        let (&Part { ref layout, steps, turns, gates, factor }, width) =
            (part, self.shape.queries.features);
        let planes = self.gpu.output((self.planes(), steps, self.shape.size))?;
        launch!(
            self.gpu,
            ATTENTION::split_heads(rows, turns, gates, &planes, layout, width, factor),
            Grid::Elements(planes.elem_count())
        )?;
        Ok(planes)
    }

    fn merge(&self, part: &Part, planes: &Tensor, rows: &Tensor) -> Result<()> {
        let (&Part { ref layout, turns, gates, factor, .. }, width) =
            (part, self.shape.queries.features);
        launch!(
            self.gpu,
            ATTENTION::merge_heads(planes, turns, gates, rows, layout, width, factor),
            Grid::Elements(planes.elem_count())
        )
    }

    fn planes(&self) -> usize {
        self.shape.queries.count() * self.shape.heads
    }

    fn pitch(&self) -> usize {
        self.shape.context.len.next_multiple_of(PITCH_UNIT)
    }

    /// One plane's matrices: its queries or outputs, its keys or values, and its scores.
    fn matrices(&self) -> [Matrix; 3] {
        let Shape { queries, context, size, .. } = self.shape;
        let scores = Matrix::dense(queries.len, self.pitch()).columns(0, context.len);
        [Matrix::dense(queries.len, size), Matrix::dense(context.len, size), scores]
    }

    fn batch_planes(&self) -> usize {
        let most = (self.gpu.scratch_len / (self.shape.queries.len * self.pitch())).max(1);
        self.planes().div_ceil(self.planes().div_ceil(most))
    }

    fn scores(&self) -> Result<Tensor> {
        self.gpu.output((self.batch_planes(), self.shape.queries.len, self.pitch()))
    }

    /// Each batch's first plane, its number of planes, and the `Scores` of `attention.cu`.
    fn batches(&self) -> impl Iterator<Item = (usize, usize, Fields)> {
        let (Shape { queries, context, .. }, per_batch) = (self.shape, self.batch_planes());
        (0..self.planes()).step_by(per_batch).map(move |first| {
            let fields = divisor(queries.len)
                .divisor(self.planes() / queries.outer)
                .index(context.len)
                .index(self.pitch());
            (first, per_batch.min(self.planes() - first), fields.index(first * queries.len))
        })
    }
}
