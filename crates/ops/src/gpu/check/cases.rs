//! The cases on which GPU kernels are compared with the CPU. Sizes are irregular, and span several warps and blocks.

use candle_core::{Result, Tensor, Var};

use super::Family;
use crate::*;

pub(super) struct Case {
    pub(super) name: &'static str,
    pub(super) shapes: &'static [&'static [usize]],
    pub(super) op: fn(&[Traced]) -> Result<Traced>,
}

macro_rules! cases {
    ($($name:literal, [$($dims:expr),*], $op:expr;)*) => {
        vec![$(Case { name: $name, shapes: &[$(&$dims),*], op: $op }),*]
    };
}

pub(super) fn of(family: Family) -> Vec<Case> {
    use Activation::{Elu, Gelu, GeluTanh, LeakyRelu, Mish, Relu, Silu, Softplus, Tanh};
    match family {
        Family::Elementwise => cases! {
            "arithmetic", [[3, 777], [3, 777]], |x| x[0].mul(&x[1])?.add(&x[0])?.times(0.3);
            "the activations", [[2, 777]], |x| {
                let all = [Relu, LeakyRelu { slope: 0.1 }, Gelu, Elu { alpha: 0.7 }, Tanh, Silu, GeluTanh, Mish, Softplus];
                all.into_iter().try_fold(x[0].clone(), |sum, kind| sum.add(&activate(&x[0], kind)?))
            };
            "glu", [[3, 6, 191]], |x| glu(&x[0], 1);
            "dropout", [[4, 777]], |x| dropout(&x[0], Dropout::new(0.3, "check"));
            "complex_mul", [[3, 2, 7, 65], [3, 2, 7, 65]], |x| x[0].complex_mul(&x[1]);
            "magnitudes", [[3, 2, 7, 65]], |x| magnitudes(&x[0], 0.5);
        },
        Family::Copy => cases! {
            "a transposition", [[2, 37, 3, 70]], |x| x[0].permute(&[2, 3, 0, 1]);
            "a permutation", [[5, 3, 2, 77]], |x| x[0].permute(&[3, 0, 2, 1]);
            "concat", [[3, 5, 77], [3, 9, 77]], |x| Traced::concat(&[&x[0], &x[1]], 1);
            "concat of many", [[3, 777]], |x| Traced::concat(&[&x[0]; 170], 0);
            "narrow and pad", [[3, 9, 77]], |x| x[0].narrow(1, 2, 5)?.pad(2, 3, 1);
            "select", [[7, 5, 77]], |x| x[0].select(1, &[4, 0, 0, 2]);
        },
        Family::Broadcast => cases! {
            "scale_shift by channel", [[2, 3, 1100], [3], [3], [2, 3, 1100]], |x| scaling(x, 1);
            "scale_shift by feature", [[300, 37], [37], [37], [300, 37]], |x| scaling(x, 1);
            "scale_shift by example", [[3, 50, 37], [3, 37], [3, 37]], |x| {
                scale_shift(&x[0], 2, ScaleShift::default().scale(&x[1]).shift(&x[2]).by_example())
            };
        },
        Family::Norm => cases! {
            "group_norm", [[2, 6, 1100], [6], [6]], |x| {
                group_norm(&x[0], 2, &x[1], &x[2], NormOptions::default().activation(Gelu))
            };
            "an instance_norm that allows bfloat16", [[2, 3, 8, 256], [3], [3]], |x| {
                instance_norm(&x[0], &x[1], &x[2], NormOptions::default().activation(Gelu).allow_bf16())
            };
            "batch_norm", [[3, 5, 7, 11], [5], [5]], |x| {
                let ones = || Var::ones(5, x[0].dtype(), x[0].device());
                let running = RunningStatistics::new(ones()?, ones()?);
                batch_norm(&x[0], &running, &x[1], &x[2], NormOptions::default())
            };
        },
        Family::LayerNorm => cases! {
            "layer_norm", [[3, 7, 150], [150], [150]], |x| {
                layer_norm(&x[0], 2, &x[1], &x[2], NormOptions::default())
            };
            "layer_norm of whole examples", [[3, 9, 150], [150], [150]], |x| {
                layer_norm(&x[0], 1, &x[1], &x[2], NormOptions::default())
            };
            "rms_norm", [[21, 150], [9], [141]], |x| {
                rms_norm(&x[0], &[&x[1], &x[2]], NormOptions::default())
            };
            "grouped_layer_norm", [[21, 150], [9], [141], [9], [141]], |x| {
                grouped_layer_norm(&x[0], &[&x[1], &x[2]], &[&x[3], &x[4]], NormOptions::default())
            };
            "a layer_norm that allows bfloat16", [[21, 384], [384], [384]], |x| {
                layer_norm(&x[0], 1, &x[1], &x[2], NormOptions::default().allow_bf16())
            };
        },
        Family::Linear => cases! {
            "linear", [[2, 136, 128], [192, 128]], |x| linear(&x[0], &x[1]);
            "grouped_linear", [[37, 45], [19, 13], [40, 32], [59], [37, 59]], |x| {
                let options = LinearOptions::default().input_activation(Gelu);
                grouped_linear(&x[0], &[&x[1], &x[2]], options.bias(&x[3]).residual(&x[4]))
            };
            "a RoFormer's projection", [[2, 31, 384], [1544, 384], [1544]], |x| {
                grouped_linear(&x[0], &[&x[1]], LinearOptions::default().bias(&x[2]).allow_bf16())
            };
            "a feed-forward network", [[2, 37, 48], [96, 48], [96], [48, 96], [48]], |x| {
                let hidden = grouped_linear(&x[0], &[&x[1]], LinearOptions::default().bias(&x[2]).allow_bf16())?;
                let options = LinearOptions::default().input_activation(Gelu).input_dropout(Dropout::new(0.2, "a"));
                grouped_linear(&hidden, &[&x[3]], options.bias(&x[4]).dropout(Dropout::new(0.2, "b")).residual(&x[0]))
            };
            "equal layers side by side", [[37, 53], [24, 16], [24, 16], [24, 16], [7, 5]], |x| {
                grouped_linear(&x[0], &[&x[1], &x[2], &x[3], &x[4]], LinearOptions::default())
            };
        },
        Family::Convolution => cases! {
            "a 3 by 3 conv2d", [[2, 16, 12, 20], [24, 16, 3, 3], [24]], |x| {
                conv2d(&x[0], &x[1], Some(&x[2]), Conv2dOptions::default().padding([1, 1]))
            };
            "a strided conv2d", [[2, 3, 17, 9], [5, 3, 4, 2]], |x| {
                let options = Conv2dOptions::default().stride([2, 1]).dilation([1, 2]);
                conv2d(&x[0], &x[1], None, options.uneven_padding([0, 1], [3, 0]))
            };
            "a grouped conv1d", [[2, 12, 77], [15, 4, 5], [15]], |x| {
                conv1d(&x[0], &x[1], Some(&x[2]), Conv1dOptions::default().stride(2).padding(2).groups(3))
            };
            "conv_transpose2d", [[2, 5, 7, 9], [5, 3, 8, 1], [3]], |x| {
                let options = Conv2dOptions::default().stride([4, 1]).padding([2, 0]);
                conv_transpose2d(&x[0], &x[1], Some(&x[2]), options)
            };
        },
        Family::ChannelsLast => cases! {
            "MDX23C's conv2d", [[2, 128, 5, 16], [128, 128, 3, 3]], |x| {
                conv2d(&x[0], &x[1], None, Conv2dOptions::default().padding([1, 1]))
            };
            "a grouped conv1d", [[2, 48, 277], [144, 24, 8], [144]], |x| {
                conv1d(&x[0], &x[1], Some(&x[2]), Conv1dOptions::default().stride(4).padding(2).groups(2))
            };
            "conv_transpose2d", [[2, 72, 7, 9], [72, 8, 2, 2], [8]], |x| {
                conv_transpose2d(&x[0], &x[1], Some(&x[2]), Conv2dOptions::default().stride([2, 2]))
            };
        },
        Family::Attention => cases! {
            "self_attention", [[2, 37, 2, 98]], |x| {
                let frequencies = Tensor::from_iter((0..8).map(|pair| 0.6f32.powi(pair)), x[0].device())?;
                let options = AttentionOptions::heads(2).gated(true).rotary(&frequencies);
                self_attention(&x[0], options.dropout(Dropout::new(0.2, "check")))
            };
            "cross_attention", [[2, 70, 64], [2, 141, 128]], |x| {
                cross_attention(&x[0], &x[1], AttentionOptions::heads(1).key_counts(&[141, 35]))
            };
        },
        Family::FusedAttention => cases! {
            "a RoFormer's attention along time", [[2, 131, 2, 386]], |x| gated(&x[0], 2, 64);
            "a RoFormer's attention across bands", [[2, 62, 1544]], |x| gated(&x[0], 8, 64);
            "8 s of a RoFormer's frames", [[1, 801, 386]], |x| gated(&x[0], 2, 64);
            "heads of 32", [[2, 70, 194]], |x| gated(&x[0], 2, 32);
            "heads of 80", [[2, 37, 482]], |x| gated(&x[0], 2, 80);
            "cross_attention with heads of 128", [[2, 70, 128], [2, 141, 256]], |x| {
                cross_attention(&x[0], &x[1], AttentionOptions::heads(1).key_counts(&[141, 35]))
            };
        },
        Family::Polar => cases! {
            "polar_attention", [[2, 19, 3, 38], [2, 6]], |x| {
                let frequencies = Tensor::from_iter((0..6).map(|index| 0.6f32.powi(index)), x[0].device())?;
                let options = AttentionOptions::heads(2).gated(true);
                Precision::F32.scope(|| polar_attention(&x[0], &frequencies, &x[1], options))
            };
        },
        Family::Scan => cases! {
            "selective_scan", [[2, 9, 3, 150], [2, 9, 3, 2], [2], [2]], |x| scan(x, false);
            "a reversed selective_scan", [[3, 7, 112], [3, 7, 3], [3], [3]], |x| scan(x, true);
        },
        Family::Lstm => cases! {
            "lstm", [[2, 5, 9, 24], [2, 64, 24], [2, 64, 16], [2, 64]], bilstm;
            "gru", [[2, 5, 9, 24], [2, 48, 24], [2, 48, 16], [2, 48], [2, 48]], bigru;
        },
        Family::PersistentLstm => cases! {
            "a narrow lstm", [[2, 9, 9, 24], [2, 192, 24], [2, 192, 48], [2, 192]], bilstm;
            "dual-path lstm", [[19, 4, 1, 256], [2, 1024, 256], [2, 1024, 256], [2, 1024]], bilstm;
            "a narrow gru", [[2, 9, 9, 24], [2, 144, 24], [2, 144, 48], [2, 144], [2, 144]], bigru;
        },
        Family::Stft => cases! {
            "the STFT", [[3, 333]], |x| Stft::new(64, 13, 33)?.normalized(true).forward(&x[0]);
            "the inverse STFT", [[3, 2, 28, 19]], |x| Stft::new(48, 12, 19)?.inverse(&x[0], 333);
        },
        Family::Filter => cases! {
            "depthwise_conv1d", [[3, 5, 150], [5, 1, 3], [5]], |x| depthwise_conv1d(&x[0], &x[1], Some(&x[2]));
            "depthwise_along_steps", [[3, 19, 5, 37], [37, 1, 4], [37]], |x| depthwise_along_steps(&x[0], &x[1], Some(&x[2]), 2);
            "fir_filter", [[3, 400]], |x| fir_filter(&x[0], &[0.5, -1.0, 0.25, 2.0], 1, 402);
        },
        Family::Distance => cases! {
            "an absolute error", [[3, 2100]], |x| {
                error_means(&x[0], &x[0].detach().cos()?, Distance::Absolute)
            };
            "a trimmed square", [[3, 2100]], |x| {
                row_means(&x[0], Distance::SquaredBelow(Tensor::new(&[1f32, 2.0, 9.0], x[0].device())?))
            };
        },
        Family::Quantile => cases! {
            "quantile_limits", [[4, 300]], |x| {
                let limits = quantile_limits(&x[0].detach(), &[Some(1), Some(0), None, Some(1)], 0.9)?;
                x[0].tape().trace(&limits.minimum(9.0)?)
            };
        },
        Family::Adam => cases! { "adam_update", [[5, 4500]], adam; },
        Family::Tally => cases! { "a tally", [[70_000], [3]], tally; },
    }
}

fn scaling(x: &[Traced], dim: usize) -> Result<Traced> {
    scale_shift(&x[0], dim, ScaleShift::default().scale(&x[1]).shift(&x[2]).residual(&x[3]))
}

/// One direction's part of `x[index]`, at a typical size, so that rounding errors do not grow over the time steps.
fn recurrent_weight(x: &[Traced], index: usize, direction: usize) -> Result<Traced> {
    let scale = (x[2].dims()[2] as f64).sqrt().recip() / 2.0;
    x[index].narrow(0, direction, 1)?.reshape(&x[index].dims()[1..])?.times(scale)
}

fn bilstm(x: &[Traced]) -> Result<Traced> {
    let direction = |direction: usize| {
        let part = |index| recurrent_weight(x, index, direction);
        Result::Ok(LstmWeights::new(part(1)?, part(2)?, part(3)?))
    };
    lstm(&x[0], &[direction(0)?, direction(1)?])
}

fn bigru(x: &[Traced]) -> Result<Traced> {
    let direction = |direction: usize| {
        let part = |index| recurrent_weight(x, index, direction);
        Result::Ok(GruWeights::new([part(1)?, part(2)?], [part(3)?, part(4)?]))
    };
    gru(&x[0], &[direction(0)?, direction(1)?])
}

fn scan(x: &[Traced], is_reversed: bool) -> Result<Traced> {
    let (step_sizes, rates) = (x[1].mul(&x[1])?, x[2].mul(&x[2])?.times(-1.0)?);
    selective_scan(
        &x[0],
        &step_sizes,
        [&rates, &x[3]],
        ScanOptions::state_size(35).reversed(is_reversed),
    )
}

fn gated(input: &Traced, heads: usize, size: i32) -> Result<Traced> {
    let frequencies =
        Tensor::from_iter((0..size / 2).map(|pair| 0.75f32.powi(pair)), input.device())?;
    let options = AttentionOptions::heads(heads).gated(true).rotary(&frequencies);
    self_attention(input, options.dropout(Dropout::new(0.2, "check")))
}

fn adam(x: &[Traced]) -> Result<Traced> {
    let (mut queue, mut all) = (AdamQueue::default(), Vec::new());
    // More parameters than fit in one launch. The first parameter spans several blocks.
    for (number, len) in (1..50).zip([4500].into_iter().chain(1..)) {
        let row = |index| x[0].detach().get(index)?.narrow(0, 0, len);
        let variable = |index| Var::from_tensor(&row(index)?.abs()?);
        let (weight, average, moments) =
            (variable(0)?, variable(1)?, AdamMoments { first: variable(2)?, second: variable(3)? });
        let mut step = AdamStep::new(number, 0.5);
        (step.gradient_factor, step.weight_decay) = (0.7, WeightDecay::Decoupled(0.1));
        (step.betas, step.average) =
            ([0.8, 0.6], (number % 2 == 1).then_some(Average { value: &average, share: 0.3 }));
        queue.push(&weight, &moments, &row(4)?, &step)?;
        all.extend([weight, average, moments.first, moments.second]);
    }
    queue.finish()?;
    x[0].tape().trace(&Tensor::cat(&Vec::from_iter(all.iter().map(Var::as_detached_tensor)), 0)?)
}

fn tally(x: &[Traced]) -> Result<Traced> {
    let mut tallies = [Tally::default(), Tally::default()];
    x.iter().try_for_each(|input| tallies[0].add_squares(&input.detach()))?;
    // More terms than fit in one launch.
    (0..130).try_for_each(|index| tallies[1].add(&x[1].detach(), f64::from(index)))?;
    tallies[1].add(&x[0].detach(), 300.0)?;
    x[0].tape().trace(&Tensor::new(Tally::read(&tallies.each_ref())?, x[0].device())?)
}
