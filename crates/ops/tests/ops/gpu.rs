//! What the random cases leave out of the GPU's kernels, on the simulator, and their compilation.

use candle_core::{DType, Device, Tensor};
use consort_ops::{
    Activation, AttentionOptions, Kernels, NormOptions, Precision, Tally, Tape, activate, gpu,
    group_norm, linear, quantile_limits, self_attention,
};

use crate::check::{assert_close, elements, random};

const BOTH: [Kernels; 2] = [Kernels::Portable, Kernels::SimulatedGpu];

fn floats(dims: &[usize], seed: u64) -> Tensor {
    random(dims, seed).to_dtype(DType::F32).unwrap()
}

#[cfg(feature = "cuda")]
#[test]
fn nvrtc_compiles_every_kernel_for_each_architecture() {
    for capability in [(7, 5), (8, 0), (8, 9), (9, 0)] {
        let kernels = gpu::compile_kernels(capability).unwrap_or_else(|error| panic!("{error}"));
        assert!(kernels.contains(&"adam") && kernels.contains(&"sum_tallies"), "{kernels:?}");
    }
    assert!(gpu::compile_kernels((1, 0)).unwrap_err().to_string().contains("sm_10"));
}

#[test]
fn tallies_are_sums_in_double_precision() {
    let (long, huge) =
        (floats(&[3, 50_000], 1), Tensor::new(&[3e38f32, -3e38], &Device::Cpu).unwrap());
    let values = elements(&long);
    let (sum, squares): (f64, f64) = (values.iter().sum(), values.iter().map(|x| x * x).sum());
    for kernels in BOTH {
        let read = || {
            let mut all = [(); 4].map(|()| Tally::from(1.0));
            all[0].add(&long.t()?, 0.5)?;
            all[1].add_squares(&long).and_then(|()| all[1].add(&long.narrow(0, 0, 0)?, 9.0))?;
            all[3].add_squares(&huge)?;
            Tally::read(&all.each_ref())
        };
        let expected = [1.0 + 0.5 * sum, 1.0 + squares, 1.0, 2.0 * f64::from(3e38f32).powi(2)];
        for (found, expected) in kernels.scope(read).unwrap().unwrap().into_iter().zip(expected) {
            assert_close(&[found], &[expected], 1e-12, &kernels.to_string());
        }
    }
}

#[test]
fn limits_are_each_groups_quantile() {
    let rows =
        Tensor::new(&[[4f32, -1.0], [7.0, 7.0], [0.0, 2.0], [9.0, 8.0]], &Device::Cpu).unwrap();
    let limits = |kernels: Kernels, values: &Tensor, groups: &[Option<usize>], quantile| {
        elements(&kernels.scope(|| quantile_limits(values, groups, quantile)).unwrap().unwrap())
    };
    let (groups, none) = ([Some(2), Some(0), Some(2), None], f64::INFINITY);
    for kernels in BOTH {
        assert_eq!(limits(kernels, &rows, &groups, 0.5), [1.0, none, 1.0, none], "{kernels}");
        assert_eq!(limits(kernels, &rows, &groups, 1.0), [4.0, none, 4.0, none], "{kernels}");
        assert_eq!(limits(kernels, &rows, &groups, 0.0), [none; 4], "{kernels}");
    }
    for seed in 0..8 {
        let (values, quantile) = (floats(&[4, 1 + 300 * seed as usize], seed), 0.13 * seed as f64);
        let [cpu, gpu] = BOTH.map(|kernels| limits(kernels, &values, &groups, quantile));
        assert_eq!(cpu, gpu);
    }
}

#[test]
fn bf16_rounds_a_linear_layer_as_the_cpu_does() {
    let [cpu, gpu] = BOTH.map(|kernels| {
        let [input, weight] = [(7, 1), (5, 2)]
            .map(|(rows, seed)| Tape::inference().trace(&floats(&[rows, 33], seed)).unwrap());
        let product = kernels.scope(|| Precision::Bf16.scope(|| linear(&input, &weight)));
        elements(&product.unwrap().unwrap().detach())
    });
    assert_close(&gpu, &cpu, 1e-6, "bf16");
}

#[test]
fn no_kernel_hides_a_nan() {
    let mut values = vec![0.5f32; 48];
    values[5] = f32::NAN;
    let trace = |values: &[f32], dims: &[usize]| {
        Tape::inference().trace(&Tensor::from_slice(values, dims, &Device::Cpu).unwrap()).unwrap()
    };
    let (input, two, weight) =
        (trace(&values, &[1, 2, 24]), trace(&[1.0; 2], &[2]), trace(&[1.0; 24], &[1, 24]));
    let all = || {
        let options = NormOptions::default().activation(Activation::Relu);
        [
            activate(&input, Activation::Relu),
            activate(&input, Activation::Elu { alpha: 1.0 }),
            group_norm(&input, 1, &two, &two, options),
            self_attention(&input, AttentionOptions::heads(1)),
            Precision::Bf16.scope(|| linear(&input, &weight)),
        ]
    };
    for (index, output) in Kernels::SimulatedGpu.scope(all).unwrap().into_iter().enumerate() {
        assert!(elements(&output.unwrap().detach()).iter().any(|it| it.is_nan()), "#{index}");
    }
}

#[test]
fn running_out_of_memory_is_known_through_any_wrapping() {
    let error = |text: &str| candle_core::Error::Msg(text.into()).context("in a step");
    for code in ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED", "CUFFT_ALLOC_FAILED"] {
        assert!(gpu::is_out_of_memory(&error(code)), "{code}");
    }
    assert!(!gpu::is_out_of_memory(&error("CUDA_ERROR_ILLEGAL_ADDRESS")));
}
