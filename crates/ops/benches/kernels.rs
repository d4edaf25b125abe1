//! Benchmarks each op, forward and backward, at the sizes of a small separator, on each set of kernels.
//!
//! `cargo bench -p consort-ops -- avx2/conv2d` runs the benchmarks whose names contain that text.
#![allow(missing_docs)]

use std::time::Duration;

use candle_core::{Device, Result, Var};
use consort_ops::{
    Activation, AdamMoments, AdamStep, AttentionOptions, Conv2dOptions, Kernels, LstmWeights,
    NormOptions, Stft, Tape, Traced, activate, adam_update, conv_transpose2d, conv2d,
    depthwise_conv1d, gated_norm, group_norm, instance_norm, layer_norm, linear, lstm,
    self_attention,
};
use criterion::{
    BenchmarkGroup, Criterion, criterion_group, criterion_main, measurement::WallTime,
};

// The `consort` binary's allocator. With the system allocator, page faults would take most of the measured time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const IMAGE: &[usize] = &[2, 64, 32, 256];

fn random(shape: &[usize]) -> Var {
    Var::rand(-1f32, 1f32, shape, &Device::Cpu).unwrap()
}

fn bench(
    group: &mut BenchmarkGroup<WallTime>,
    name: &str,
    shapes: &[&[usize]],
    op: impl Fn(&[Traced]) -> Result<Traced>,
) {
    let vars: Vec<Var> = shapes.iter().map(|shape| random(shape)).collect();
    let step = || {
        let tape = Tape::recording();
        let output = op(&vars.iter().map(|var| tape.trace(var)).collect::<Result<Vec<_>>>()?)?;
        output.backward_from(&output.detach())
    };
    group.bench_function(name, |bencher| bencher.iter(|| step().unwrap()));
}

fn ops(group: &mut BenchmarkGroup<WallTime>) {
    let plain = Conv2dOptions::default();
    let (same, halving) = (plain.padding([1, 1]), plain.stride([2, 2]));
    let gelu = NormOptions::default().activation(Activation::Gelu);
    let stft = Stft::new(2048, 512, 1024).unwrap();

    bench(group, "conv2d_3x3", &[IMAGE, &[64, 64, 3, 3]], |x| conv2d(&x[0], &x[1], None, same));
    bench(group, "conv2d_1x1", &[IMAGE, &[64, 64, 1, 1]], |x| conv2d(&x[0], &x[1], None, plain));
    bench(group, "conv2d_2x2", &[IMAGE, &[128, 64, 2, 2]], |x| conv2d(&x[0], &x[1], None, halving));
    bench(group, "conv_transpose2d", &[IMAGE, &[64, 32, 2, 2]], |x| {
        conv_transpose2d(&x[0], &x[1], None, halving)
    });
    let conv1d = consort_ops::Conv1dOptions::default();
    bench(group, "grouped_conv1d", &[&[4, 256, 1760], &[512, 16, 41]], |x| {
        consort_ops::conv1d(&x[0], &x[1], None, conv1d.stride(4).padding(20).groups(16))
    });
    bench(group, "conv_transpose1d", &[&[4, 256, 220], &[256, 128, 16]], |x| {
        consort_ops::conv_transpose1d(&x[0], &x[1], None, conv1d.stride(8).padding(4))
    });
    bench(group, "prelu", &[IMAGE, &[64]], |x| consort_ops::prelu(&x[0], 1, &x[1]));
    bench(group, "linear", &[IMAGE, &[128, 256]], |x| linear(&x[0], &x[1]));
    bench(group, "gelu", &[IMAGE], |x| activate(&x[0], Activation::Gelu));
    bench(group, "instance_norm_gelu", &[IMAGE, &[64], &[64]], |x| {
        instance_norm(&x[0], &x[1], &x[2], gelu)
    });
    bench(group, "group_norm_gelu", &[IMAGE, &[64], &[64]], |x| {
        group_norm(&x[0], 8, &x[1], &x[2], gelu)
    });
    bench(group, "attention", &[&[1, 258, 8, 1544]], |x| {
        self_attention(&x[0], AttentionOptions::heads(8).gated(true))
    });
    bench(group, "lstm", &[&[2, 57, 32, 128], &[512, 128], &[512, 128], &[512]], |x| {
        let hidden = x[2].times(0.05)?;
        let weights = LstmWeights::new(x[1].clone(), hidden, x[3].clone());
        lstm(&x[0], &[weights.clone(), weights])
    });
    bench(group, "gru", &[&[2, 57, 32, 128], &[384, 128], &[384, 128], &[384]], |x| {
        let weights = consort_ops::GruWeights::new(
            [x[1].clone(), x[2].times(0.05)?],
            [x[3].clone(), x[3].clone()],
        );
        consort_ops::gru(&x[0], &[weights.clone(), weights])
    });
    bench(group, "polar_attention", &[&[1, 258, 8, 1544], &[8, 64], &[64]], |x| {
        consort_ops::polar_attention(
            &x[0],
            &x[2].detach(),
            &x[1],
            AttentionOptions::heads(8).gated(true),
        )
    });
    bench(group, "selective_scan", &[&[1, 258, 8, 1280], &[1, 258, 8, 16], &[16]], |x| {
        let (step_sizes, rates) = (x[1].mul(&x[1])?, x[2].mul(&x[2])?.times(-1.0)?);
        consort_ops::selective_scan(
            &x[0],
            &step_sizes,
            [&rates, &x[2]],
            consort_ops::ScanOptions::state_size(128),
        )
    });
    bench(group, "depthwise_along_steps", &[IMAGE, &[256, 1, 7]], |x| {
        consort_ops::depthwise_along_steps(&x[0], &x[1], None, 3)
    });
    bench(group, "layer_norm", &[IMAGE, &[256], &[256]], |x| {
        layer_norm(&x[0], 3, &x[1], &x[2], NormOptions::default())
    });
    bench(group, "gated_norm", &[IMAGE, &[64], &[32], &[2, 32, 32, 256]], |x| {
        gated_norm(&x[0], [&x[1], &x[1]], &x[2], &x[3])
    });
    bench(group, "depthwise_conv1d", &[&[512, 16, 132], &[16, 1, 3]], |x| {
        depthwise_conv1d(&x[0], &x[1], None)
    });
    bench(group, "stft", &[&[4, 32_256]], |x| stft.forward(&x[0]));
    bench(group, "inverse_stft", &[&[4, 2, 64, 1024]], |x| stft.inverse(&x[0], 32_256));

    let (weight, gradient) = (random(IMAGE), random(IMAGE));
    let moments = AdamMoments::zeros_like(&weight).unwrap();
    group.bench_function("adam", |bencher| {
        bencher.iter(|| adam_update(&weight, &moments, &gradient, &AdamStep::new(1, 1e-3)).unwrap())
    });
}

fn all_kernels(criterion: &mut Criterion) {
    for kernels in Kernels::available() {
        let mut group = criterion.benchmark_group(kernels.to_string());
        group.sample_size(10).warm_up_time(Duration::from_millis(300));
        group.measurement_time(Duration::from_secs(1));
        kernels.scope(|| ops(&mut group)).unwrap();
    }
}

criterion_group!(benches, all_kernels);
criterion_main!(benches);
