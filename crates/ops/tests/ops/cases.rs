//! Random cases of each op. `size` bounds the dimensions. It is small in the finite-difference tests, and in the
//! kernel tests it gets large enough for a tensor to span several of a kernel's blocks.

use candle_core::Var;
use consort_ops::{
    Activation, Conv1dOptions, Conv2dOptions, NormOptions, RunningStatistics, Stft, Traced, Window,
    activate, batch_norm, conv_transpose1d, conv_transpose2d, conv1d, conv2d, group_norm,
    instance_norm, linear,
};
use fastrand::Rng;

use crate::check::Case;

macro_rules! checked_ops {
    ($($case:ident),*) => {$(
        mod $case {
            #[test]
            fn plain_definition_matches_finite_differences() {
                for seed in 0..8 {
                    let mut rng = fastrand::Rng::with_seed(seed);
                    super::$case(&mut rng, 4).matches_finite_differences(seed);
                }
            }

            #[test]
            fn kernels_match_the_plain_definition() {
                for seed in 0..24 {
                    let mut rng = fastrand::Rng::with_seed(seed);
                    let size = [3, 12, 40][seed as usize % 3];
                    super::$case(&mut rng, size).matches_plain_definition(seed);
                }
            }

            #[cfg(feature = "cuda")]
            #[test]
            fn gpu_kernels_match_the_plain_definition() {
                for seed in 0..16 {
                    let mut rng = fastrand::Rng::with_seed(seed);
                    let size = [3, 12, 12, 40][seed as usize % 4];
                    super::$case(&mut rng, size).matches_on_the_gpu(seed);
                }
            }
        }
    )*};
}
pub(crate) use checked_ops;

checked_ops!(
    convolution,
    convolution_1_by_1,
    convolution_3_by_3,
    transposed_convolution,
    convolution_1d,
    linear_layer,
    activation,
    norm,
    stft,
    inverse_stft,
    input_used_twice,
    joining_and_permuting
);

#[test]
fn kernels_match_on_shapes_of_several_blocks() {
    let same = Conv2dOptions::default().padding([1, 1]);
    let halving = Conv2dOptions::default().stride([2, 2]);
    let cases = [
        conv_case(&[2, 150, 9, 31], &[139, 150, 3, 3], same),
        conv_case(&[3, 9, 21, 261], &[17, 9, 3, 3], same),
        conv_case(&[2, 70, 3, 9], &[201, 70, 3, 3], same),
        conv_case(&[2, 300, 17, 41], &[199, 300, 1, 1], Conv2dOptions::default()),
        conv_case(&[3, 70, 35, 67], &[21, 70, 2, 2], halving),
        transposed_case(&[2, 9, 8, 33], &[9, 11, 3, 3], same),
        transposed_case(&[2, 3, 41, 131], &[3, 29, 8, 1], halving.stride([4, 1]).padding([2, 0])),
        transposed_case(&[1, 3, 1, 4500], &[3, 2, 1, 8], halving.stride([1, 4]).padding([0, 2])),
        conv_case(&[1, 3, 1, 4500], &[2, 3, 1, 3], same.dilation([1, 2]).padding([0, 2])),
        conv1d_case([3, 32, 901], [32, 11], [1, 5, 1], [25, 25], false),
        conv1d_case([7, 300, 26], [530, 5], [3, 1, 1], [2, 2], false),
        conv1d_case([2, 8, 1500], [16, 41], [2, 1, 4], [20, 20], false),
        conv1d_case([3, 70, 301], [35, 20], [10, 1, 1], [5, 5], true),
        Case::new("linear", &[&[2301, 290], &[263, 290]], |x| linear(&x[0], &x[1])),
        Case::new("linear", &[&[3, 2500], &[5, 2500]], |x| linear(&x[0], &x[1])),
    ];
    cases.iter().for_each(|case| case.matches_plain_definition(1));
}

pub(crate) fn conv_case(input: &[usize], weight: &[usize], options: Conv2dOptions) -> Case {
    let shapes = [input, weight, &weight[..1]];
    Case::new(options, &shapes, move |x| conv2d(&x[0], &x[1], Some(&x[2]), options))
}

pub(crate) fn transposed_case(input: &[usize], weight: &[usize], options: Conv2dOptions) -> Case {
    let shapes = [input, weight, &weight[1..2]];
    Case::new(options, &shapes, move |x| conv_transpose2d(&x[0], &x[1], Some(&x[2]), options))
}

pub(crate) fn pair(rng: &mut Rng, low: usize, high: usize) -> [usize; 2] {
    [rng.usize(low..=high), rng.usize(low..=high)]
}

fn convolution(rng: &mut Rng, size: usize) -> Case {
    let ([ins, outs], [rows, columns]) = (pair(rng, 1, size), pair(rng, 1, 4));
    let [height, width] = pair(rng, 7, 7 + size);
    let options = Conv2dOptions::default().stride(pair(rng, 1, 4)).dilation(pair(rng, 1, 2));
    let options = options.uneven_padding(pair(rng, 0, 2), pair(rng, 0, 2));
    conv_case(&[rng.usize(2..=3), ins, height, width], &[outs, ins, rows, columns], options)
}

fn convolution_1_by_1(rng: &mut Rng, size: usize) -> Case {
    let ([ins, outs], [height, width]) = (pair(rng, 1, size), pair(rng, 1, size));
    conv_case(&[rng.usize(1..=3), ins, height, width], &[outs, ins, 1, 1], Conv2dOptions::default())
}

fn convolution_3_by_3(rng: &mut Rng, size: usize) -> Case {
    let ([ins, outs], [height, width]) =
        (pair(rng, size / 3, size), pair(rng, size / 3, size + 12));
    let options = Conv2dOptions::default().padding([1, 1]);
    conv_case(&[rng.usize(1..=3), ins, height, width], &[outs, ins, 3, 3], options)
}

fn transposed_convolution(rng: &mut Rng, size: usize) -> Case {
    let ([ins, outs], [rows, columns]) = (pair(rng, 1, size), pair(rng, 1, 3));
    let [height, width] = pair(rng, 3, size);
    let options = Conv2dOptions::default().stride(pair(rng, 1, 4)).dilation(pair(rng, 1, 2));
    let options = options.uneven_padding(pair(rng, 0, 1), pair(rng, 0, 1));
    transposed_case(&[2, ins, height, width], &[ins, outs, rows, columns], options)
}

/// A 1-D convolution case. `ins` and `outs` are channels per group.
pub(crate) fn conv1d_case(
    [batch, ins, steps]: [usize; 3],
    [outs, taps]: [usize; 2],
    [stride, dilation, groups]: [usize; 3],
    [before, after]: [usize; 2],
    is_transposed: bool,
) -> Case {
    let options = Conv1dOptions::default().stride(stride).dilation(dilation).groups(groups);
    let options = options.uneven_padding(before, after);
    let weight =
        if is_transposed { [groups * ins, outs, taps] } else { [groups * outs, ins, taps] };
    let shapes: [&[usize]; 3] = [&[batch, groups * ins, steps], &weight, &[groups * outs]];
    let op = if is_transposed { conv_transpose1d } else { conv1d };
    Case::new((options, is_transposed), &shapes, move |x| op(&x[0], &x[1], Some(&x[2]), options))
}

fn convolution_1d(rng: &mut Rng, size: usize) -> Case {
    let ([ins, outs], [dilation, groups]) = (pair(rng, 1, size), pair(rng, 1, 3));
    let input = [rng.usize(1..=3), ins, rng.usize(13..=13 + 2 * size)];
    let steps = [rng.usize(1..=4), dilation, groups];
    conv1d_case(input, [outs, rng.usize(1..=5)], steps, pair(rng, 0, 6), rng.bool())
}

fn linear_layer(rng: &mut Rng, size: usize) -> Case {
    let ([ins, outs], [batch, rows]) = (pair(rng, 1, 4 * size), pair(rng, 1, size));
    Case::new("linear", &[&[batch, rows, ins], &[outs, ins]], |x| linear(&x[0], &x[1]))
}

pub(crate) fn any_activation(rng: &mut Rng) -> Activation {
    use Activation::{Elu, Gelu, GeluTanh, Identity, LeakyRelu, Mish, Relu, Silu, Softplus, Tanh};
    let (elu, leaky) = (Elu { alpha: 0.7 }, LeakyRelu { slope: 0.1 });
    [Identity, Relu, Gelu, elu, Tanh, Silu, GeluTanh, Mish, Softplus, leaky][rng.usize(..10)]
}

fn activation(rng: &mut Rng, size: usize) -> Case {
    let activation = any_activation(rng);
    // Two inputs, whose product has a wider range than one input and so tests the activation's tails.
    let shape = [3, rng.usize(1..=size), rng.usize(1..=size * size)];
    Case::new(activation, &[&shape, &shape], move |x| activate(&x[0].mul(&x[1])?, activation))
}

fn norm(rng: &mut Rng, size: usize) -> Case {
    let options = NormOptions::default().activation(any_activation(rng));
    let ([groups, per_group], [height, width]) = (pair(rng, 1, 3), pair(rng, 2, 2 * size));
    let (channels, kind) = (groups * per_group, ["instance", "group", "batch"][rng.usize(..3)]);
    let shapes: [&[usize]; 3] = [&[3, channels, height, width], &[channels], &[channels]];
    Case::new((kind, groups, options), &shapes, move |x| match kind {
        "instance" => instance_norm(&x[0], &x[1], &x[2], options),
        "group" => group_norm(&x[0], groups, &x[1], &x[2], options),
        _ => {
            let ones = || Var::ones(channels, x[0].dtype(), x[0].device());
            batch_norm(&x[0], &RunningStatistics::new(ones()?, ones()?), &x[1], &x[2], options)
        }
    })
}

/// A random STFT, a signal length for it, and the resulting `[frames, bins]`.
fn any_stft(rng: &mut Rng, size: usize) -> (Stft, usize, [usize; 2]) {
    let n_fft = 2 * rng.usize(2..=2 * size);
    let hop = rng.usize(1..=n_fft / 3);
    let bins = if rng.bool() { n_fft / 2 + 1 } else { rng.usize(1..=n_fft / 2) };
    let samples = rng.usize(n_fft / 2 + 1..4 * n_fft);
    let len = rng.usize(n_fft - n_fft / 8..=n_fft);
    let window = [Window::Hann(n_fft), Window::Hann(len), Window::Rectangular(len)][rng.usize(..3)];
    let stft = Stft::new(n_fft, hop, bins).unwrap().window(window).unwrap();
    (stft.normalized(rng.bool()), samples, [1 + samples / hop, bins])
}

fn stft(rng: &mut Rng, size: usize) -> Case {
    let (stft, samples, _) = any_stft(rng, size);
    Case::new(stft.clone(), &[&[2, 3, samples]], move |x| stft.forward(&x[0]))
}

fn inverse_stft(rng: &mut Rng, size: usize) -> Case {
    let (stft, samples, [frames, bins]) = any_stft(rng, size);
    Case::new(stft.clone(), &[&[3, 2, frames, bins]], move |x| stft.inverse(&x[0], samples))
}

fn input_used_twice(rng: &mut Rng, size: usize) -> Case {
    let shape = [3, rng.usize(1..=size), rng.usize(1..=size * size)];
    Case::new("a * a + a * b", &[&shape, &shape], |x| x[0].mul(&x[0])?.add(&x[0].mul(&x[1])?))
}

fn joining_and_permuting(rng: &mut Rng, size: usize) -> Case {
    let first = [3, rng.usize(1..=size), rng.usize(1..=size * size)];
    let (mut second, mut order, dim) = (first, [0, 1, 2], rng.usize(..3));
    second[dim] = rng.usize(1..=size);
    rng.shuffle(&mut order);
    Case::new((dim, order), &[&first, &second], move |x| {
        Traced::concat(&[&x[0], &x[1], &x[0]], dim)?.permute(&order)
    })
}
