//! F5-TTS: batch padding, and the options that the reference cases lack.

use candle_core::{Device, Tensor};
use consort_models::{F5, F5Config, FlowBatch, FlowClip, QkNorm, Solver, Utterance};
use consort_ops::Tape;

use crate::{elements, random};

const BANDS: usize = 6;

/// A model with all weights random, since upstream's zero initialisation would make every block a no-op.
fn model(upstream_padding: bool) -> F5 {
    let mut config = F5Config::default();
    (config.dim, config.depth, config.heads, config.dim_head) = (32, 2, 2, 8);
    (config.text_dim, config.conv_layers, config.upstream_padding) = (8, 2, upstream_padding);
    let model = F5::new(&config, BANDS, 5, 0, &Device::Cpu).unwrap();
    let mut weights = model.parameters().weights();
    for (tensor, seed) in weights.values_mut().zip(0..) {
        *tensor = (random(tensor.dims(), seed) * 0.3).unwrap();
    }
    model.parameters().load(&weights).unwrap();
    model
}

fn distance(a: &Tensor, b: &Tensor) -> f64 {
    assert_eq!(a.dims(), b.dims());
    let squares = |it: &Tensor| elements(it).iter().map(|x| x * x).sum::<f64>();
    (squares(&(a - b).unwrap()) / squares(b)).sqrt()
}

/// The relative change in a clip's prediction when it is batched with a longer clip.
fn effect_of_padding(model: &F5) -> f64 {
    let clip = |frames| FlowClip::new(frames, vec![1, 4, 0, 2], 0.4, 2..9);
    let (mels, noise) = (random(&[2, 29, BANDS], 1), random(&[2, 29, BANDS], 2));
    let first = |batch: &Tensor| batch.narrow(0, 0, 1).unwrap().narrow(1, 0, 11).unwrap();
    let alone = FlowBatch::new(first(&mels), first(&noise), vec![clip(11)]);
    let padded = FlowBatch::new(mels, noise, vec![clip(11), clip(29)]);
    let predict = |batch| model.predict(&Tape::inference(), batch).unwrap().detach();
    distance(&first(&predict(&padded)), &predict(&alone))
}

#[test]
fn padding_affects_a_clip_only_with_upstream_padding() {
    let [masked, upstream] = [false, true].map(|it| effect_of_padding(&model(it)));
    assert!(masked < 1e-5 && upstream > 1e-3, "{masked} {upstream}");
}

#[test]
fn an_utterance_is_the_same_beside_a_longer_one() {
    let utterance = |frames, seed| {
        Utterance::new(random(&[4, BANDS], seed), vec![3, 1, 2], random(&[frames, BANDS], seed + 1))
    };
    let (model, solver) = (model(false), Solver::new(3, 2.0, -1.0));
    let alone = model.synthesize(&[utterance(12, 0)], &solver).unwrap();
    let beside = model.synthesize(&[utterance(30, 5), utterance(12, 0)], &solver).unwrap();
    assert_eq!(alone[0].dims(), [8, BANDS]);
    assert!(distance(&beside[1], &alone[0]) < 1e-5);
}

#[test]
fn qk_norm_and_the_long_skip_connection_are_upstreams() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/models/fixtures/f5-options.safetensors");
    let (mut config, mut weights) =
        (F5Config::default(), consort_models::read_weights(file).unwrap());
    (config.dim, config.depth, config.heads, config.dim_head) = (16, 2, 2, 8);
    (config.ff_mult, config.text_dim, config.conv_layers, config.pe_attn_head) = (1, 4, 1, Some(1));
    (config.qk_norm, config.long_skip_connection) = (Some(QkNorm::RmsNorm), true);
    let [mel, noise, expected] =
        ["mel", "noise", "velocity"].map(|name| weights.remove(name).unwrap());
    let model = F5::new(&config, 4, 5, 0, &Device::Cpu).unwrap();
    model.parameters().load(&weights).unwrap();
    let batch = FlowBatch::new(mel, noise, vec![FlowClip::new(9, vec![1, 4, 0], 0.25, 3..9)]);
    assert!(
        distance(&model.predict(&Tape::inference(), &batch).unwrap().detach(), &expected) < 1e-4
    );
}
