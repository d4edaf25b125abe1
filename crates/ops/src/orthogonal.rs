//! The linear algebra of the Muon and SOAP optimizers. None of it has a gradient.

use candle_core::{DType, Device, Result, Tensor};

use crate::{arithmetic::add, cpu, kernels::fast_path, scaled, sum_of_squares};

/// `[a, b, c]` from Keller Jordan's Muon: each iteration maps a singular value `s` to `a*s + b*s^3 + c*s^5`.
/// Small singular values grow quickly, but end up only near 1 instead of converging to it.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];
const SMALLEST_NORM: f64 = 1e-7;

/// `matrix` with its singular values brought near 1 by `steps` iterations, without a gradient.
pub fn orthogonalized(matrix: &Tensor, steps: usize) -> Result<Tensor> {
    let (rows, columns) = matrix.dims2()?;
    // Transpose a tall matrix: the result is the same, and the Gram matrix `x @ x.T` is smaller.
    if rows > columns {
        return orthogonalized(&matrix.t()?.contiguous()?, steps)?.t()?.contiguous();
    }
    let [linear, cubic, quintic] = COEFFICIENTS;
    let mut x = if matrix.device().is_cpu() {
        scaled(matrix, sum_of_squares(matrix)?.sqrt().max(SMALLEST_NORM).recip())?
    } else {
        // Keep the norm on the device: reading it would synchronise with the GPU.
        let squares = matrix.detach().to_dtype(DType::F64)?.sqr()?.sum(1)?.sum(0)?;
        matrix
            .detach()
            .broadcast_div(&squares.sqrt()?.maximum(SMALLEST_NORM)?.to_dtype(matrix.dtype())?)?
    };
    for _ in 0..steps {
        let gram = matrix_product(&x, &x.t()?)?;
        let square = matrix_product(&gram, &gram.t()?)?;
        let polynomial = add(&scaled(&gram, cubic)?, &scaled(&square, quintic)?)?;
        x = add(&scaled(&x, linear)?, &matrix_product(&polynomial, &x)?)?;
    }
    Ok(x)
}

/// `left · right`, for two matrices that may be transposed views. On a CPU, the thread count changes no bit of it.
pub fn matrix_product(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    match fast_path(&[left, right]).filter(|_| left.dim(1).ok() == right.dim(0).ok()) {
        Some(isa) => cpu::linear::product(isa, left, right),
        None => left.detach().matmul(&right.detach()),
    }
}

/// Gram-Schmidt: makes each row of `matrix` a unit vector that is orthogonal to the rows above it.
///
/// The rows must be linearly independent. The work is done on the CPU, whatever the device.
pub fn orthonormal_rows(matrix: &Tensor) -> Result<Tensor> {
    const BLOCK: usize = 32;
    let ((rows, width), on_host) = (matrix.dims2()?, matrix.detach().to_device(&Device::Cpu)?);
    let mut done: Option<Tensor> = None;
    for start in (0..rows).step_by(BLOCK) {
        let mut block = on_host.narrow(0, start, BLOCK.min(rows - start))?;
        // The second round removes what rounding left of the earlier rows.
        for _ in 0..2 {
            if let Some(done) = &done {
                block = (&block - matrix_product(&matrix_product(&block, &done.t()?)?, done)?)?;
            }
            let mut values = block.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?;
            orthonormalize(&mut values, width);
            block =
                Tensor::from_vec(values, block.shape(), &Device::Cpu)?.to_dtype(matrix.dtype())?;
        }
        done = Some(Tensor::cat(&Vec::from_iter(done.into_iter().chain([block])), 0)?);
    }
    done.unwrap_or(on_host).to_device(matrix.device())
}

fn orthonormalize(mut rows: &mut [f64], width: usize) {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    while let Some(row) = rows.split_off_mut(..width) {
        let norm = dot(row, row).sqrt().max(f64::MIN_POSITIVE);
        row.iter_mut().for_each(|value| *value /= norm);
        for later in rows.chunks_mut(width) {
            let overlap = dot(row, later);
            later.iter_mut().zip(&*row).for_each(|(value, unit)| *value -= overlap * unit);
        }
    }
}
