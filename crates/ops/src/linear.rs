//! The linear layer, optionally fused with an input activation, dropout, a bias and a residual.

use candle_core::{D, Result, Tensor};

use crate::{
    Activation, Dropout, Traced, activate,
    cpu::{self, linear::Linear},
    dropout,
    gpu::{self, Family},
    kept::Kept,
    kernels::Engine,
    packed, profile, refuse,
};

/// The operations that [`grouped_linear`] fuses with its matrix product.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinearOptions<'a> {
    input_activation: Activation,
    input_dropout: Dropout,
    bias: Option<&'a Traced>,
    dropout: Dropout,
    residual: Option<&'a Traced>,
    shares_input: bool,
    allows_bf16: bool,
}

impl<'a> LinearOptions<'a> {
    /// An activation applied to the input as it is read, so that only the pre-activation values are saved.
    pub fn input_activation(self, input_activation: Activation) -> Self {
        Self { input_activation, ..self }
    }

    /// [`dropout`] of the input, after its activation.
    pub fn input_dropout(self, input_dropout: Dropout) -> Self {
        Self { input_dropout, ..self }
    }

    /// [`dropout`] of the result, after the bias and before the residual.
    pub fn dropout(self, dropout: Dropout) -> Self {
        Self { dropout, ..self }
    }

    /// Lets the result and its gradient be stored as `bfloat16` under
    /// [`Precision::Bf16`](crate::Precision::Bf16). Pass such a result to a single linear layer, convolution
    /// or attention op, or to [`Traced::to_f32`]. On a GPU, any other op returns an error for it.
    pub fn allow_bf16(self) -> Self {
        Self { allows_bf16: true, ..self }
    }

    /// Applies every weight to all the input features, as query, key and value projections do.
    pub fn shared_input(self) -> Self {
        Self { shares_input: true, ..self }
    }

    /// A bias `[out]`, added to each row of the result.
    pub fn bias(self, bias: impl Into<Option<&'a Traced>>) -> Self {
        Self { bias: bias.into(), ..self }
    }

    /// A value of the result's shape that is added to it.
    pub fn residual(self, residual: impl Into<Option<&'a Traced>>) -> Self {
        Self { residual: residual.into(), ..self }
    }
}

/// Multiplies `input` `[.., in]` by the transpose of `weight` `[out, in]`, giving `[.., out]`.
pub fn linear(input: &Traced, weight: &Traced) -> Result<Traced> {
    grouped_linear(input, &[weight], LinearOptions::default())
}

/// Several [`linear`] layers side by side: each weight takes the next slice of the input features,
/// and the outputs are concatenated.
pub fn grouped_linear(
    input: &Traced,
    weights: &[&Traced],
    options: LinearOptions,
) -> Result<Traced> {
    let LinearOptions { input_activation: activation, bias, residual, shares_input, .. } = options;
    let args = [input].into_iter().chain(weights.iter().copied()).chain(bias).chain(residual);
    let args = Vec::from_iter(args);
    let engine = Engine::of(Family::Linear, &Vec::from_iter(args.iter().map(|it| &it.value)))?;
    let (tape, dropouts) = (input.tape(), [options.input_dropout, options.dropout]);
    if !matches!(engine, Some(Engine::Gpu(_))) {
        if input.is_bf16_on_gpu() {
            return grouped_linear(&input.to_f32()?, weights, options);
        } else if dropouts.iter().any(|dropout| dropout.is_active(tape)) {
            return with_separate_dropout(input, weights, options);
        }
    }
    // Only CPU inference has a kernel for a shared input. Otherwise, concatenate the weights into one.
    if shares_input
        && (!matches!(engine, Some(Engine::Cpu(_))) || args.iter().any(|it| it.needs_gradient()))
    {
        let options = LinearOptions { shares_input: false, ..options };
        return grouped_linear(input, &[&Traced::concat(weights, 0)?], options);
    }
    let sizes = weights.iter().map(|weight| weight.value.dims2()).collect::<Result<Vec<_>>>()?;
    let (outputs, inputs) = sizes.iter().fold((0, 0), |sum, size| (sum.0 + size.0, sum.1 + size.1));
    let features = input.value.dim(D::Minus1)?;
    let inputs = match shares_input {
        true => sizes.iter().map(|size| size.1).find(|&it| it != features).unwrap_or(features),
        false => inputs,
    };
    if features != inputs || weights.is_empty() {
        refuse!("linear: the weight takes {inputs} features, but the input has {features}");
    }
    let leading = &input.dims()[..input.dims().len() - 1];
    let (rows, dims) = (leading.iter().product::<usize>(), [leading, &[outputs]].concat());
    if bias.is_some_and(|it| it.dims() != [outputs]) || residual.is_some_and(|it| it.dims() != dims)
    {
        refuse!("linear: {options:?} does not fit a result of shape {dims:?}");
    }
    let name = if weights.len() == 1 { "linear" } else { "grouped_linear" };
    let multiply_adds = rows * sizes.iter().map(|size| size.0 * size.1).sum::<usize>();
    let _timer = profile::time_products(name, &[rows, inputs, outputs], multiply_adds);

    let Some(engine) = engine else {
        return plain(&input.reshape(&[rows, inputs])?, weights, options)?.reshape(&dims);
    };
    let weights = Vec::from_iter(weights.iter().map(|weight| weight.detach()));
    let ([bias, residual], kept) =
        ([bias, residual].map(|it| it.map(|it| &it.value)), input.kept());
    let (output, backward): (_, Backward) = match engine {
        Engine::Cpu(isa) => {
            let layer = Linear { isa, input: input.detach(), weights, activation };
            let store = packed::current().filter(|_| !tape.is_recording());
            let copies = store.map_or(Ok(None), |store| store.of(isa, &layer.weights, rows))?;
            let output = layer.forward(copies.as_deref(), [bias, residual])?;
            let (output, weights) = (cpu::tensor(output, dims)?, layer.weights);
            let backward = move |kept: Kept, gradient: &Tensor, wanted: &[bool]| {
                cpu_gradients(
                    &Linear { isa, input: kept.value()?, weights, activation },
                    gradient,
                    wanted,
                )
            };
            (output, Box::new(backward))
        }
        Engine::Gpu(gpu) => {
            let masks =
                [dropouts[0].masks(tape, input.dims()[0])?, dropouts[1].masks(tape, dims[0])?];
            let layer =
                gpu::ops::linear::Linear::new(gpu, &input.value, weights, activation, masks)?;
            let output =
                layer.forward(&input.value, [bias, residual], (&dims, options.allows_bf16))?;
            (output, Box::new(move |kept, gradient, wanted| layer.backward(kept, gradient, wanted)))
        }
    };
    let has_residual = residual.is_some();
    let output = input.tape().record(&args, output, move |gradient, wanted| {
        let mut gradients =
            backward(kept, gradient, &wanted[..wanted.len() - usize::from(has_residual)])?;
        gradients.extend(has_residual.then(|| Some(gradient.clone())));
        Ok(gradients)
    })?;
    if options.allows_bf16 && !has_residual { output.rounded() } else { Ok(output) }
}

/// Runs dropout as separate ops, since only the GPU kernels fuse it into the layer.
fn with_separate_dropout(
    input: &Traced,
    weights: &[&Traced],
    mut options: LinearOptions,
) -> Result<Traced> {
    let [before, after] = [&mut options.input_dropout, &mut options.dropout].map(std::mem::take);
    let input = match before.is_active(input.tape()) {
        true => dropout(&activate(input, std::mem::take(&mut options.input_activation))?, before)?,
        false => input.clone(),
    };
    let residual = options.residual.take_if(|_| after.is_active(input.tape()));
    let output = dropout(&grouped_linear(&input, weights, options)?, after)?;
    residual.map_or(Ok(output.clone()), |residual| output.add(residual))
}

/// Maps the saved input and the output's gradient to the gradients of the input, the weights and the bias.
type Backward = Box<dyn FnOnce(Kept, &Tensor, &[bool]) -> Result<Vec<Option<Tensor>>>>;

fn cpu_gradients(
    layer: &Linear,
    gradient: &Tensor,
    wanted: &[bool],
) -> Result<Vec<Option<Tensor>>> {
    let mut gradients = vec![wanted[0].then(|| layer.input_gradient(gradient)).transpose()?];
    if wanted[1..].contains(&true) {
        let has_bias = wanted.len() > 1 + layer.weights.len();
        let (d_weights, d_bias) = layer.weight_gradients(gradient, has_bias)?;
        gradients.extend(d_weights.into_iter().chain(d_bias).map(Some));
    }
    gradients.resize(wanted.len(), None);
    Ok(gradients)
}

fn plain(rows: &Traced, weights: &[&Traced], options: LinearOptions) -> Result<Traced> {
    let (rows, tape) = (activate(rows, options.input_activation)?, rows.tape());
    let (mut parts, mut start) = (Vec::new(), 0);
    for weight in weights {
        let slice = rows.narrow(1, start, weight.dims()[1])?;
        parts.push(tape.candle([&slice, weight], |[rows, weight]| product(rows, weight))?);
        start += weight.dims()[1];
    }
    let mut output = Traced::concat(&Vec::from_iter(&parts), 1)?;
    if let Some(bias) = options.bias {
        output = tape.candle([&output, bias], |[output, bias]| output.broadcast_add(bias))?;
    }
    options.residual.map_or(Ok(output.clone()), |it| output.add(&it.reshape(output.dims())?))
}

pub(crate) fn product(rows: &Tensor, weight: &Tensor) -> Result<Tensor> {
    rows.contiguous()?.matmul(&weight.t()?.contiguous()?)
}
