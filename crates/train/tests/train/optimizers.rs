//! Optimizers and the EMA: saving and restoring, thread counts, and invalid settings.

use std::collections::BTreeMap;

use candle_core::{Device, Tensor, Var};
use consort_dist::Solo;
use consort_ops::{Parameters, Tape, Weights};
use consort_train::{Accumulator, Loss, MovingAverage, Optimizer, OptimizerSettings, Result};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::{
    counterparts::record,
    regression::{Regression, settings},
};

pub(crate) fn model(
    shapes: &BTreeMap<String, Vec<usize>>,
    mut values: impl Iterator<Item = f32>,
) -> Parameters {
    let mut parameters = Parameters::new();
    for (name, shape) in shapes {
        let part = values.by_ref().take(shape.iter().product()).collect();
        let var = Var::from_vec(part, shape.as_slice(), &Device::Cpu).unwrap();
        parameters.add_trainable(name, &var).unwrap();
    }
    parameters
}

pub(crate) fn values(weights: &Weights) -> Vec<f32> {
    weights.values().flat_map(|weight| weight.flatten_all().unwrap().to_vec1().unwrap()).collect()
}

/// One step on the loss `0.5 * sum((weights - target)^2)`. The parameter named `missed` gets no gradient.
pub(crate) fn step_towards(
    mut target: &[f32],
    parameters: &Parameters,
    optimizer: &mut dyn Optimizer,
    lr: f64,
    missed: &str,
) {
    let mut loss = Tensor::new(0f32, &Device::Cpu).unwrap();
    for parameter in parameters.iter() {
        let (var, aim) = (&parameter.var, target.split_off(..parameter.var.elem_count()).unwrap());
        let aim = Tensor::from_slice(aim, var.shape(), &Device::Cpu).unwrap();
        if parameter.name != missed {
            loss = (var.sub(&aim).unwrap().sqr().unwrap().sum_all().unwrap() * 0.5 + loss).unwrap();
        }
    }
    let mut accumulator = Accumulator::new();
    accumulator.add(Loss::mean_of(Tape::recording().trace(&loss).unwrap(), 1)).unwrap();
    let reduced = accumulator.reduce(None, parameters, &Solo, None).unwrap();
    optimizer.step(reduced.gradients.unwrap(), lr).unwrap();
}

fn noise(seed: u64) -> impl Iterator<Item = f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(move || random.f32() - 0.5)
}

/// The weight `tall` has `rows` rows.
fn layers(rows: usize) -> Parameters {
    let shapes = [("bias", vec![5]), ("tall", vec![rows, 7]), ("wide", vec![3, 2, 4])];
    model(&shapes.map(|(name, shape)| (name.to_owned(), shape)).into(), noise(0))
}

fn step(number: u64, parameters: &Parameters, optimizer: &mut dyn Optimizer, lr: f64) {
    let target = noise(100).zip(noise(number)).map(|(a, b)| a + 0.1 * b);
    let target = Vec::from_iter(target.take(parameters.trainable_elements()));
    step_towards(&target, parameters, optimizer, lr, if number <= 2 { "wide" } else { "" });
}

fn build(keys: Value, parameters: &Parameters) -> Result<Box<dyn Optimizer>> {
    serde_json::from_value::<OptimizerSettings>(keys).unwrap().build(parameters)
}

fn all_optimizers() -> impl Iterator<Item = OptimizerSettings> {
    let soap = json!({"name": "soap", "lr": 0.01, "precondition_frequency": 2});
    record().optimizers.into_iter().chain([serde_json::from_value(soap).unwrap()])
}

#[test]
fn neither_restoring_nor_the_thread_count_changes_a_bit() {
    for settings in all_optimizers() {
        let run = |threads, is_restored: bool| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| {
                let parameters = layers(5000);
                let mut optimizer = settings.build(&parameters).unwrap();
                for number in 1..=7 {
                    if is_restored {
                        let state = optimizer.state().unwrap();
                        optimizer = settings.build(&parameters).unwrap();
                        optimizer.restore(&parameters, &state).unwrap();
                    }
                    step(number, &parameters, &mut optimizer, settings.lr);
                }
                values(&parameters.weights())
            })
        };
        assert!(run(1, false) == run(3, true), "{settings:?}");
    }
}

#[test]
fn every_optimizer_resumes_from_a_checkpoint_exactly() {
    for optimizer in all_optimizers().filter(|case| case.groups.is_empty()) {
        let [whole, broken] = [&[6][..], &[3, 6]].map(|stops| {
            let (run, mut task) = (tempdir().unwrap(), Regression::new());
            for &steps in stops {
                let mut settings = settings(steps, 3);
                (settings.optimizer, task) = (optimizer.clone(), Regression::new());
                task.train(&settings, run.path()).unwrap();
            }
            task.weight()
        });
        assert_eq!(whole, broken, "{optimizer:?}");
    }
}

#[test]
fn the_state_of_another_optimizer_or_model_is_refused() {
    let (parameters, wider) = (layers(9), layers(10));
    let mut radam = build(json!({"name": "radam"}), &parameters).unwrap();
    step(1, &parameters, &mut radam, 0.1);
    let mut state = radam.state().unwrap();
    let restore = |name, parameters, state: &Weights| {
        let outcome = build(json!({"name": name}), parameters).unwrap().restore(parameters, state);
        outcome.map_err(|error| error.to_string())
    };
    let refusal = restore("adam", &parameters, &state).unwrap_err();
    assert!(refusal.contains("is from radam, but optimizer.name is adam"), "{refusal}");
    assert!(
        restore("radam", &wider, &state).unwrap_err().contains("tall.exp_avg has shape [9, 7]")
    );

    // A state without an optimizer's name is taken as Adam's or AdamW's.
    state.remove("optimizer").unwrap();
    assert!(
        restore("adam", &parameters, &state).and(restore("adamw", &parameters, &state)).is_ok()
    );
    assert!(restore("sgd", &parameters, &state).unwrap_err().contains("is from adam"));
}

#[test]
fn unused_and_invalid_settings_are_refused() {
    let cases = [
        (json!({"momentum": 0.9}), "optimizer.momentum is not read by adam, only by sgd, rmsprop"),
        (json!({"name": "sgd", "betas": [0.9, 0.999]}), "optimizer.betas is not read by sgd"),
        (json!({"name": "sgd", "nesterov": true}), "needs optimizer.momentum"),
        (json!({"name": "muon", "momentum": 1}), "is 1, but must be at least 0 and below 1"),
        (json!({"name": "muon", "lr": 0, "adamw_lr": 1}), "needs optimizer.lr above 0"),
        (json!({"groups": [{"pattern": "*bais"}]}), "the nearest is `bias`"),
        (json!({"groups": [{"pattern": "*"}, {"pattern": "bias"}]}), "`bias` after groups"),
        (json!({"groups": [{"pattern": "*", "lr_factor": -1}]}), "must be 0 or more"),
        (json!({"name": "prodigy", "groups": [{"pattern": "*", "lr_factor": 2}]}), "0 or 1"),
    ];
    for (keys, expected) in cases {
        let error = build(keys, &layers(9)).err().unwrap();
        assert!(error.is_bad_input() && error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn the_first_group_wins_and_a_factor_of_zero_freezes_it() {
    for name in ["adam", "adamw", "sgd", "radam", "rmsprop", "prodigy", "muon", "soap"] {
        let groups = json!([{"pattern": "tall", "lr_factor": 0}, {"pattern": "*a*"}]);
        let (parameters, before) = (layers(9), layers(9).weights());
        let keys = json!({"name": name, "weight_decay": 0.1, "groups": groups});
        step(3, &parameters, &mut build(keys, &parameters).unwrap(), 1.0);
        for (key, after) in parameters.weights() {
            let distance = consort_ops::sum_of_squares(&(after - &before[&key]).unwrap()).unwrap();
            assert_eq!(distance == 0.0, key == "tall", "{name}: {key}");
        }
    }
}

#[test]
fn soap_without_a_preconditioner_is_adamw() {
    let [soap, adamw] = [
        json!({"name": "soap", "max_precond_dim": 1}),
        json!({"name": "adamw", "betas": [0.95, 0.95]}),
    ]
    .map(|keys| {
        let parameters = layers(9);
        let mut optimizer = build(keys, &parameters).unwrap();
        (1..=12).for_each(|number| step(number, &parameters, &mut optimizer, 0.01));
        values(&parameters.weights())
    });
    assert!(soap.iter().zip(&adamw).all(|(soap, adamw)| (soap - adamw).abs() < 1e-5));
}

#[test]
fn soap_is_adam_in_the_basis_of_the_gradients_singular_vectors() {
    // The target has singular values 0.9 and 0.3, and singular vectors that are turned by two angles.
    let rotated = |[a, b]: [f32; 2]| {
        let ((s, c), (t, d)) = (0.4f32.sin_cos(), 1.1f32.sin_cos());
        [c * a * d + s * b * t, c * a * t - s * b * d, s * a * d - c * b * t, s * a * t + c * b * d]
    };
    let train = |keys: Value, shape: Vec<usize>, target: &[f32]| {
        let parameters = model(&[("weight".to_owned(), shape)].into(), std::iter::repeat(0.0));
        let mut optimizer = build(keys, &parameters).unwrap();
        (0..25).for_each(|_| step_towards(target, &parameters, &mut optimizer, 0.005, ""));
        values(&parameters.weights())
    };
    // A large `eps` keeps Adam from magnifying the rounding off the diagonal.
    let keys = json!({"name": "soap", "eps": 0.05});
    let diagonal = train(keys.clone(), vec![2], &[0.9, 0.3]);
    let found = train(keys, vec![2, 2], &rotated([0.9, 0.3]));
    let expected = rotated([diagonal[0], diagonal[1]]);
    assert!(
        diagonal[1] > 0.05
            && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.02 * diagonal[1]),
        "{found:?} {expected:?}"
    );
}

#[test]
fn the_average_is_swapped_in_and_out_bit_for_bit() {
    let parameters = layers(9);
    let mut optimizer = build(json!({}), &parameters).unwrap();
    let mut average = MovingAverage::new(&parameters, 0.5).unwrap();
    let current = || values(&parameters.weights());
    assert_eq!(average.swapped_in(&parameters, current).unwrap(), current());

    for number in 1..=3 {
        step(number, &parameters, &mut optimizer, 0.1);
        average.update(&parameters).unwrap();
    }
    let (raw, averaged) = (current(), values(&average.weights()));
    let look_and_spoil = || (current(), parameters.load(&layers(9).weights()).unwrap()).0;
    assert_ne!(raw, averaged);
    assert_eq!(average.swapped_in(&parameters, look_and_spoil).unwrap(), averaged);
    assert_eq!((current(), values(&average.weights())), (raw, averaged));

    assert!(average.restore(&layers(10).weights()).unwrap_err().is_bad_input());
    assert!(MovingAverage::new(&parameters, 1.0).unwrap_err().to_string().contains("ema.decay"));
}
