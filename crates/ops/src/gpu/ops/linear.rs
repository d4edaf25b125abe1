//! Linear layers side by side, each a product over its own columns of the input and the result.

use candle_core::{D, Result, Tensor};

use super::{activation, broadcast::sum_columns, product::Products};
use crate::{
    Activation, Precision,
    gpu::{
        Gpu,
        descriptors::Matrix,
        launch::{Grid, divisor, launch},
    },
    kept::Kept,
};

pub(crate) struct Linear {
    gpu: Gpu,
    /// As factors.
    weights: Vec<Tensor>,
    /// For each layer, its part of the input, its weight, and its part of the result.
    matrices: Vec<[Matrix; 3]>,
    weight_dims: Vec<(usize, usize)>,
    input_dims: Vec<usize>,
    activation: Activation,
}

impl Linear {
    pub(crate) fn new(
        gpu: Gpu,
        input_dims: &[usize],
        weights: &[Tensor],
        activation: Activation,
    ) -> Result<Self> {
        let weight_dims = weights.iter().map(Tensor::dims2).collect::<Result<Vec<_>>>()?;
        let (outputs, inputs) =
            weight_dims.iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let rows = input_dims.iter().product::<usize>() / inputs;
        let (mut matrices, mut first) = (Vec::new(), (0, 0));
        for &(outs, ins) in &weight_dims {
            matrices.push([
                Matrix::dense(rows, inputs).columns(first.1, ins),
                Matrix::dense(outs, ins),
                Matrix::dense(rows, outputs).columns(first.0, outs),
            ]);
            first = (first.0 + outs, first.1 + ins);
        }
        let weights = weights
            .iter()
            .map(|it| factors(gpu, it, Activation::Identity))
            .collect::<Result<_>>()?;
        Ok(Self {
            gpu,
            weights,
            matrices,
            weight_dims,
            input_dims: input_dims.to_vec(),
            activation,
        })
    }

    fn products(&self) -> Products {
        match self.gpu.precision {
            Precision::Bf16 => Products::of_rounded(self.gpu),
            _ => Products::new(self.gpu, 1),
        }
    }

    pub(crate) fn forward(
        &self,
        input: &Tensor,
        [bias, residual]: [Option<&Tensor>; 2],
        dims: &[usize],
    ) -> Result<Tensor> {
        let (input, output) = (factors(self.gpu, input, self.activation)?, self.gpu.output(dims)?);
        for (weight, &[x, w, y]) in self.weights.iter().zip(&self.matrices) {
            self.products().run([(&input, x), (weight, w.t()), (&output, y)])?;
        }
        if bias.or(residual).is_some() {
            let (width, grid) =
                (divisor(output.dim(D::Minus1)?), Grid::Elements(output.elem_count()));
            launch!(self.gpu, LINEAR::finish_rows(&output, bias, residual, &width), grid)?;
        }
        Ok(output)
    }

    /// Those of the gradients of the input, the weights and the bias that are `wanted`.
    pub(crate) fn backward(
        &self,
        input: Kept,
        gradient: &Tensor,
        wanted: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let (gpu, activation, products) = (self.gpu, self.activation, self.products());
        let (of_weights, of_bias) = wanted[1..].split_at(self.weights.len());
        let (has_activation, has_weights) =
            (activation != Activation::Identity, of_weights.contains(&true));
        let input = (has_weights || has_activation).then(|| input.value()).transpose()?;
        let (slopes, mut gradients) =
            (factors(gpu, gradient, Activation::Identity)?, vec![None; wanted.len()]);
        if let Some(input) = input.as_ref().filter(|_| has_weights) {
            let input = factors(gpu, input, activation)?;
            for (index, &[x, w, y]) in
                self.matrices.iter().enumerate().filter(|it| of_weights[it.0])
            {
                let of_weight = gradients[1 + index].insert(gpu.output(self.weight_dims[index])?);
                products.run([(&slopes, y.t()), (&input, x), (of_weight, w)])?;
            }
        }
        if wanted[0] {
            let of_input = gpu.output(&self.input_dims[..])?;
            for (weight, &[x, w, y]) in self.weights.iter().zip(&self.matrices) {
                products.run([(&slopes, y), (weight, w), (&of_input, x)])?;
            }
            gradients[0] = Some(match input.filter(|_| has_activation) {
                Some(input) => activation::backward(gpu, activation, &input, &of_input)?,
                None => of_input,
            });
        }
        if of_bias == [true] {
            gradients[wanted.len() - 1] =
                Some(sum_columns(gpu, gradient, None, gradient.dim(D::Minus1)?)?);
        }
        Ok(gradients)
    }
}

/// The activation of `values`, as the products read it.
fn factors(gpu: Gpu, values: &Tensor, activation: Activation) -> Result<Tensor> {
    match (gpu.precision, activation) {
        (Precision::Bf16, _) => {
            let (count, activation) = (values.elem_count(), activation::fields(activation));
            let pairs = gpu.output(count.div_ceil(2))?;
            let grid = Grid::Elements(pairs.elem_count());
            launch!(gpu, LINEAR::round_factors(values, &pairs, &activation, count), grid)?;
            Ok(pairs)
        }
        (_, Activation::Identity) => values.contiguous(),
        _ => activation::forward(gpu, activation, values),
    }
}
