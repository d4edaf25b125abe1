//! The Newton-Schulz iteration that Muon turns a gradient into its update with.

use candle_core::{Result, Tensor};

use crate::{
    arithmetic::add,
    cpu::{self, matmul::Operand},
    kernels::fast_path,
    scaled, sum_of_squares,
};

/// Of the odd quintic that each iteration applies to the singular values, from Keller Jordan's
/// Muon. It is steep at zero, at the price of settling around 1 and not on it.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];
const SMALLEST_NORM: f64 = 1e-7;

/// `matrix` with its singular values brought near 1 by `steps` iterations, without a gradient.
pub fn orthogonalized(matrix: &Tensor, steps: usize) -> Result<Tensor> {
    use Operand::{AsIs, Transposed};
    let (rows, columns) = matrix.dims2()?;
    let isa = fast_path(&[matrix]);
    let multiply = |left: Operand, right: Operand| match isa {
        Some(isa) => cpu::matmul::product(isa, left, right),
        None => dense(left)?.matmul(&dense(right)?),
    };

    let [linear, cubic, quintic] = COEFFICIENTS;
    let norm = sum_of_squares(matrix)?.sqrt().max(SMALLEST_NORM);
    let mut x = scaled(matrix, norm.recip())?;
    for _ in 0..steps {
        // Either Gram matrix gives the same result, and the smaller costs less.
        let gram = match rows <= columns {
            true => multiply(AsIs(&x), Transposed(&x))?,
            false => multiply(Transposed(&x), AsIs(&x))?,
        };
        let squared = multiply(AsIs(&gram), AsIs(&gram))?;
        let polynomial = add(&scaled(&gram, cubic)?, &scaled(&squared, quintic)?)?;
        let [left, right] = if rows <= columns { [&polynomial, &x] } else { [&x, &polynomial] };
        x = add(&scaled(&x, linear)?, &multiply(AsIs(left), AsIs(right))?)?;
    }
    Ok(x)
}

fn dense(operand: Operand) -> Result<Tensor> {
    match operand {
        Operand::AsIs(matrix) => matrix.contiguous(),
        Operand::Transposed(matrix) => matrix.t()?.contiguous(),
    }
}
