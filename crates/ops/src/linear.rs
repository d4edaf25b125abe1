//! The linear layer's product.

use candle_core::{Result, Tensor};

use crate::{
    Traced,
    cpu::{self, matmul::Operand},
    kernels::fast_path,
    refuse,
};

/// Multiplies `input` `[.., in]` by the transpose of `weight` `[out, in]`, giving `[.., out]`.
pub fn linear(input: &Traced, weight: &Traced) -> Result<Traced> {
    let (Some((features, leading)), &[outputs, inputs]) =
        (input.dims().split_last(), weight.dims())
    else {
        refuse!(
            "linear needs [.., in] and [out, in], not {:?} and {:?}",
            input.dims(),
            weight.dims()
        );
    };
    if *features != inputs {
        refuse!("linear: the weight takes {inputs} features, but the input has {features}");
    }
    let rows = input.reshape(&[leading.iter().product(), inputs])?;
    product(&rows, weight)?.reshape(&[leading, &[outputs]].concat())
}

fn product(rows: &Traced, weight: &Traced) -> Result<Traced> {
    let Some(isa) = fast_path(&[&rows.value, &weight.value]) else {
        return rows.tape().candle([rows, weight], |[rows, weight]| plain(rows, weight));
    };
    let (x, w) = (rows.detach(), weight.detach());
    let multiply = move |left: Operand, right: Operand| cpu::matmul::product(isa, left, right);
    let output = multiply(Operand::AsIs(&x), Operand::Transposed(&w))?;
    rows.tape().record(&[rows, weight], output, move |gradient, wanted| {
        let of_rows = || multiply(Operand::AsIs(gradient), Operand::AsIs(&w));
        let of_weight = || multiply(Operand::Transposed(gradient), Operand::AsIs(&x));
        Ok(vec![wanted[0].then(of_rows).transpose()?, wanted[1].then(of_weight).transpose()?])
    })
}

fn plain(rows: &Tensor, weight: &Tensor) -> Result<Tensor> {
    rows.contiguous()?.matmul(&weight.t()?.contiguous()?)
}
