//! Linear layers with weights that are packed once, and the linear algebra of the optimizers.

use candle_core::{DType, Device, Result, Tensor, Var};
use consort_ops::{
    Activation, Kernels, LinearOptions, PackedWeights, Packing, Parameters, Tape, grouped_linear,
    matrix_product, orthonormal_rows, side_by_side, split_for,
};

use crate::check::{elements, random};

fn values(dims: &[usize], seed: u64) -> Tensor {
    random(dims, seed).to_dtype(DType::F32).unwrap()
}

fn relative_error(found: &[f64], expected: &[f64]) -> f64 {
    let squares = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2));
    (squares.sum::<f64>() / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

#[test]
fn packed_layers_are_near_f32_and_depend_on_no_split() -> Result<()> {
    let (mut parameters, rows) = (Parameters::new(), 101);
    for (name, dims) in [("wide", [2200, 70]), ("deep", [9, 531])] {
        parameters.add_trainable(name, &Var::from_tensor(&values(&dims, 1))?)?;
    }
    let layer = |tape: Tape| -> Result<Vec<f64>> {
        let trace = |dims: &[usize], seed| tape.trace(&values(dims, seed));
        let (input, bias, residual) =
            (trace(&[rows, 601], 2)?, trace(&[2202], 3)?, trace(&[rows, 2202], 4)?);
        let weight = |name: &str| parameters.get(name).unwrap().var.as_tensor();
        let options = LinearOptions::default()
            .input_activation(Activation::Gelu)
            .bias(&bias)
            .residual(&residual);
        let weights =
            [&tape.trace(&weight("wide").narrow(0, 7, 2193)?)?, &tape.trace(weight("deep"))?];
        Ok(elements(&grouped_linear(&input, &weights, options)?.detach()))
    };
    for kernels in Kernels::available().filter(|&kernels| kernels != Kernels::Plain) {
        let exact = kernels.scope(|| layer(Tape::inference()))??;
        for (packing, bounds) in [(Packing::Bf16, 5e-4..4e-3), (Packing::Int8, 2e-3..2e-2)] {
            let packed = PackedWeights::new(&parameters, packing);
            let (found, again, in_training) = kernels.scope(|| {
                packed.scope(|| {
                    let again =
                        split_for(64, || side_by_side(vec![(); 3], |()| layer(Tape::inference())));
                    (layer(Tape::inference()), again, layer(Tape::recording()))
                })
            })?;
            let found = found?;
            let error = relative_error(&found, &exact);
            assert!(bounds.contains(&error), "{packing:?} on {kernels}: {error}");
            assert!(again.into_iter().all(|again| again.unwrap() == found));
            assert!(in_training? == exact);
        }
    }
    Ok(())
}

#[test]
fn gram_schmidt_keeps_nearly_dependent_rows_orthogonal_and_in_order() -> Result<()> {
    let identity = Tensor::eye(70, DType::F32, &Device::Cpu)?;
    let matrix =
        (matrix_product(&values(&[70, 3], 1), &values(&[70, 3], 2).t()?)? + (&identity * 1e-3)?)?;
    let basis = orthonormal_rows(&matrix)?;
    let gram = matrix_product(&basis, &basis.t()?)?;
    assert!(relative_error(&elements(&gram), &elements(&identity)) < 1e-5);
    // Each row lies in the span of the basis up to its own index.
    let weights = matrix_product(&basis, &matrix.t()?)?.t()?;
    let lower = (&weights * Tensor::tril2(70, DType::F32, &Device::Cpu)?)?;
    assert!(relative_error(&elements(&matrix_product(&lower, &basis)?), &elements(&matrix)) < 1e-5);
    Ok(())
}
