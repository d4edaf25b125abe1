//! Attention in `bfloat16` on tensor cores, with one kernel forward and two backward.

use candle_core::{DType, Result, Tensor};

use super::attention::{Extras, Tables};
use crate::{
    Traced,
    cpu::attention::Shape,
    gpu::{
        Gpu, converted,
        launch::{Fields, Grid, divisor},
        sources::FUSED_ATTENTION,
    },
    refuse,
};

/// Queries or keys per block. Must match `fused_attention.cu`.
const OWN_ROWS: usize = 64;
/// Kernel names for head sizes of up to 32, 64, 96 and 128.
type Kernels = [&'static str; 4];
const FORWARD: Kernels = ["attend_32", "attend_64", "attend_96", "attend_128"];
const QUERY_GRADS: Kernels =
    ["query_slopes_32", "query_slopes_64", "query_slopes_96", "query_slopes_128"];
const KEY_GRADS: Kernels = ["key_slopes_32", "key_slopes_64", "key_slopes_96", "key_slopes_128"];

/// Whether the kernels support a shape. They copy eight features at a time, and need rows aligned to 4 bytes.
pub(crate) fn takes(shape: Shape) -> bool {
    shape.size <= 128 && shape.size.is_multiple_of(8) && shape.queries.features.is_multiple_of(2)
}

/// Takes the same arguments as the unfused `attend`. The output is `bfloat16` only if the queries' input is.
pub(crate) fn attend(
    gpu: Gpu,
    given: &[&Traced],
    shape: Shape,
    extras: Extras,
    dims: &[usize],
) -> Result<Traced> {
    let inputs =
        given.iter().map(|input| input.converted(DType::BF16)).collect::<Result<Vec<_>>>()?;
    let attention = Attention {
        gpu,
        shape,
        inputs: inputs.iter().map(Traced::detach).collect(),
        tables: Tables::new(gpu, shape, extras)?,
        output: gpu.output_of(dims, DType::BF16)?,
        log_sums: gpu.output(shape.queries.rows() * shape.heads)?,
    };
    attention.launch(FORWARD, shape.queries.len, None)?;
    let output = attention.output.clone();
    let output = given[0].tape().record(&Vec::from_iter(&inputs), output, move |gradient, _| {
        let gradients =
            attention.inputs.iter().map(|input| gpu.output_of(input.shape(), DType::BF16));
        let backward = Backward {
            d_output: converted(gradient, DType::BF16)?,
            d_inputs: gradients.collect::<Result<_>>()?,
            terms: gpu.output((attention.log_sums.elem_count(), 4))?,
        };
        attention.launch(QUERY_GRADS, shape.queries.len, Some(&backward))?;
        attention.launch(KEY_GRADS, shape.context.len, Some(&backward))?;
        Ok(backward.d_inputs.into_iter().map(Some).collect())
    })?;
    if given[0].dtype() == DType::BF16 { Ok(output) } else { output.to_f32() }
}

struct Attention {
    gpu: Gpu,
    shape: Shape,
    inputs: Vec<Tensor>,
    tables: Tables,
    output: Tensor,
    log_sums: Tensor,
}

struct Backward {
    d_output: Tensor,
    d_inputs: Vec<Tensor>,
    terms: Tensor,
}

impl Attention {
    /// `len` is the number of queries, or of keys for `KEY_GRADS`. Each block handles `OWN_ROWS` of them for one head.
    fn launch(&self, kernels: Kernels, len: usize, backward: Option<&Backward>) -> Result<()> {
        let Self { gpu, shape, inputs, tables, output, log_sums } = self;
        let d_inputs = backward.map_or(&[][..], |backward| &backward.d_inputs);
        let tensors = [
            inputs.first(),
            inputs.last(),
            Some(output),
            backward.map(|backward| &backward.d_output),
            d_inputs.first(),
            d_inputs.last(),
            tables.turns.as_ref(),
            tables.keys.as_ref(),
            tables.counts.as_ref(),
            Some(log_sums),
            backward.map(|backward| &backward.terms),
        ];
        let mut buffers = Fields::default();
        for tensor in tensors {
            match tensor.map_or(Ok(0), |tensor| gpu.address(tensor))? {
                address if address.is_multiple_of(4) => buffers = buffers.wide(address),
                _ => {
                    refuse!("attention needs bfloat16 tensors that are aligned to 4 bytes")
                }
            }
        }
        let Shape { queries, context, heads, size, first_key, is_gated, .. } = *shape;
        let tiles = len.div_ceil(OWN_ROWS);
        let sizes = [
            queries.len,
            context.len,
            size,
            queries.features,
            context.features,
            first_key,
            is_gated.into(),
        ];
        let sizes = sizes
            .into_iter()
            .fold(divisor(tiles).divisor(heads).divisor(queries.inner), Fields::index);
        let shape = sizes.float((size as f32).sqrt().recip()).then(&tables.dropout);
        let grid = Grid::HalfBlocks(queries.count() * heads * tiles);
        gpu.launch(
            FUSED_ATTENTION,
            kernels[(size - 1) / 32],
            grid,
            &[(&buffers).into(), (&shape).into()],
        )
    }
}
