//! Seeded initial values, and loading weights by name.

use candle_core::{DType, Device, Tensor};
use consort_ops::{Initializer, Parameters};

use crate::check::elements;

fn layers(seed: u64, names: &[&str]) -> Parameters {
    let mut parameters = Parameters::new();
    let mut initializer = Initializer::new(&mut parameters, seed, &Device::Cpu);
    for name in names {
        initializer.scope(name).layer_weight("weight", &[100, 16, 2, 2]).unwrap();
    }
    parameters
}

fn weight(parameters: &Parameters, layer: &str) -> Vec<f64> {
    elements(&parameters.weights()[&format!("{layer}.weight")])
}

#[test]
fn initial_values_depend_on_seed_and_name_alone() {
    let both = layers(1, &["a", "b"]);
    assert_eq!(weight(&both, "b"), weight(&layers(1, &["b"]), "b"));
    assert_ne!(weight(&both, "b"), weight(&layers(2, &["b"]), "b"));
    assert_ne!(weight(&both, "b"), weight(&both, "a"));
}

#[test]
fn layer_weights_are_uniform_within_one_over_the_root_of_the_fan_in() {
    let values: Vec<f64> =
        weight(&layers(1, &["a"]), "a").iter().map(|value| value * 8.0).collect();
    let moment = |power| values.iter().map(|v| v.powi(power)).sum::<f64>() / values.len() as f64;
    assert!(values.iter().all(|value| value.abs() <= 1.0));
    assert!(moment(1).abs() < 0.03 && (moment(2) - 1.0 / 3.0).abs() < 0.02);
}

#[test]
fn weights_that_do_not_fit_are_all_named_and_change_nothing() {
    let (model, other) = (layers(1, &["a", "b", "c"]), layers(2, &["a", "b", "c"]));
    let mut weights = layers(2, &["a", "b", "d"]).weights();
    weights.insert("b.weight".into(), Tensor::zeros(3, DType::F32, &Device::Cpu).unwrap());

    let message = model.load(&weights).unwrap_err().to_string();
    for fault in ["b.weight has shape [3]", "c.weight is missing", "d.weight is not in the model"] {
        assert!(message.contains(fault), "{message}");
    }
    assert_ne!(weight(&model, "a"), weight(&other, "a"));
    model.load(&other.weights()).unwrap();
    assert_eq!(weight(&model, "a"), weight(&other, "a"));
}
