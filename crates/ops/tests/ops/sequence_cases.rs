//! Random cases of the GRU, the selective scan, and the other ops of the band-split separators.

use candle_core::{Device, Tensor};
use consort_ops::{
    AttentionOptions, GruWeights, NormOptions, ScanOptions, Traced, depthwise_along_steps,
    grouped_layer_norm, gru, polar_attention, selective_scan,
};
use fastrand::Rng;

use crate::{
    cases::{checked_ops, pair},
    check::Case,
    layer_cases::case,
};

checked_ops!(gru_layer, scan_layer, polar_layer, depthwise_steps, layer_norm_segments);

#[test]
fn kernels_match_on_shapes_of_several_blocks() {
    let cases = [
        gru_case(&[3, 4, 37, 270], 70, 2),
        scan_case([2, 300, 2], [2, 5, 7], false),
        scan_case([1, 140, 1], [3, 64, 20], true),
        polar_case([2, 201, 2], [2, 16], true),
        depthwise_case([2, 300, 7, 40], 7, 3),
    ];
    cases.iter().for_each(|case| case.matches_plain_definition(1));
}

fn gru_case(input: &[usize], hidden: usize, directions: usize) -> Case {
    let features = input[input.len() - 1];
    let dims =
        [vec![3 * hidden, features], vec![3 * hidden, hidden], vec![3 * hidden], vec![3 * hidden]];
    let shapes =
        [vec![input.to_vec()], dims.iter().cycle().take(4 * directions).cloned().collect()];
    let scale = ((features + hidden) as f64).sqrt().recip();
    case("gru", &shapes.concat(), move |x| {
        let direction = |x: &[Traced]| {
            Ok(GruWeights::new(
                [x[0].times(scale)?, x[1].times(scale)?],
                [x[2].clone(), x[3].clone()],
            ))
        };
        gru(&x[0], &x[1..].chunks(4).map(direction).collect::<candle_core::Result<Vec<_>>>()?)
    })
}

fn gru_layer(rng: &mut Rng, size: usize) -> Case {
    let ([outer, inner], [features, hidden]) = (pair(rng, 1, 4), pair(rng, 1, size));
    gru_case(&[outer, rng.usize(1..=6), inner, features], hidden, rng.usize(1..=2))
}

fn scan_case(
    [outer, len, inner]: [usize; 3],
    [heads, size, state]: [usize; 3],
    is_reversed: bool,
) -> Case {
    let shapes = [
        vec![outer, len, inner, heads * size + 2 * state],
        vec![outer, len, inner, heads],
        vec![heads],
        vec![heads],
    ];
    case((state, is_reversed), &shapes, move |x| {
        // The decay is slow enough for the first chunk to reach the last.
        let (step_sizes, rates) =
            (x[1].mul(&x[1])?, x[2].map(|rates| rates.exp()? * (-3.0 / len as f64))?);
        selective_scan(
            &x[0],
            &step_sizes,
            [&rates, &x[3]],
            ScanOptions::state_size(state).reversed(is_reversed),
        )
    })
}

fn scan_layer(rng: &mut Rng, size: usize) -> Case {
    let ([inner, heads], [size, state]) = (pair(rng, 1, 3), pair(rng, 1, size));
    scan_case([2, rng.usize(2..=9), inner], [heads, size, state], rng.bool())
}

fn polar_case([outer, len, inner]: [usize; 3], [heads, size]: [usize; 2], is_gated: bool) -> Case {
    let features = heads * (3 * size + usize::from(is_gated));
    case(is_gated, &[vec![outer, len, inner, features], vec![heads, size]], move |x| {
        let frequencies =
            Tensor::from_iter((0..size).map(|index| 0.6f32.powi(index as i32)), &Device::Cpu)?;
        polar_attention(&x[0], &frequencies, &x[1], AttentionOptions::heads(heads).gated(is_gated))
    })
}

fn polar_layer(rng: &mut Rng, size: usize) -> Case {
    let ([inner, heads], [len, size]) = (pair(rng, 1, 3), pair(rng, 2, size));
    polar_case([2, len, inner], [heads, size], rng.bool())
}

fn depthwise_case(input: [usize; 4], taps: usize, before: usize) -> Case {
    case(before, &[input.into(), vec![input[3], 1, taps], vec![input[3]]], move |x| {
        depthwise_along_steps(&x[0], &x[1], Some(&x[2]), before)
    })
}

fn depthwise_steps(rng: &mut Rng, size: usize) -> Case {
    let ([len, channels], taps) = (pair(rng, 1, 2 * size), rng.usize(1..=7));
    depthwise_case([2, len, rng.usize(1..=3), channels], taps, rng.usize(..taps))
}

fn layer_norm_segments(rng: &mut Rng, size: usize) -> Case {
    let widths = Vec::from_iter((0..rng.usize(1..=4)).map(|_| rng.usize(3..=3 * size)));
    let mut shapes = vec![vec![2, rng.usize(1..=4 * size), widths.iter().sum()]];
    shapes.extend(widths.repeat(2).into_iter().map(|width| vec![width]));
    case("segments", &shapes, |x| {
        let (weights, biases) = x[1..].split_at(x.len() / 2);
        grouped_layer_norm(
            &x[0],
            &Vec::from_iter(weights),
            &Vec::from_iter(biases),
            NormOptions::default(),
        )
    })
}
