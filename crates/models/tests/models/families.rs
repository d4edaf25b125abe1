//! Properties that hold for every test case of every separator family.

use candle_core::{Device, Tensor};
use consort_models::{
    Error, FAMILIES, Family, Lora, LoraConfig, Result, Separator, SeparatorShape, StemWeights,
    merge_own_adapters,
};
use consort_ops::{Gradients, Kernels, Tape, matching_names};
use serde_json::Value;

use crate::{elements, random};

const STEMS: [&str; 3] = ["a", "b", "c"];
const CHANNELS: usize = 2;
const SAMPLES: usize = 1408;

fn cases() -> impl Iterator<Item = (&'static Family, Value)> {
    FAMILIES.iter().flat_map(|family| {
        assert!(!family.test_cases.is_empty(), "{} has no test case", family.name);
        family.test_cases.iter().map(move |case| (family, case.parse().unwrap()))
    })
}

fn names(stems: &[&str]) -> Vec<String> {
    stems.iter().map(|stem| stem.to_string()).collect()
}

fn build(family: &Family, case: &Value, stems: &[&str], seed: u64) -> Box<dyn Separator> {
    let shape = SeparatorShape::new(CHANNELS, stems.len(), SAMPLES);
    (family.parse)(case.clone())
        .unwrap()
        .build_for(&names(stems), shape, seed, &Device::Cpu)
        .unwrap()
}

fn models(seed: u64) -> impl Iterator<Item = (String, Box<dyn Separator>)> {
    cases().map(move |(family, case)| {
        let stems = if family.has_one_stem { &STEMS[..1] } else { &STEMS };
        (format!("{} {case}", family.name), build(family, &case, stems, seed))
    })
}

fn mixture() -> Tensor {
    random(&[2, CHANNELS, SAMPLES], 1)
}

/// Each parameter's gradient, in the order of their names.
fn gradients(model: &dyn Separator, tape: Tape) -> Vec<Vec<f64>> {
    let output = model.forward(&tape.with_examples(&[5, 6]).trace(&mixture()).unwrap()).unwrap();
    let mut grads: Gradients = output.backward_from(&random(output.dims(), 2)).unwrap();
    let take = |parameter: &consort_ops::Parameter| match grads.take(&parameter.var) {
        None if model
            .unused()
            .iter()
            .any(|pattern| matching_names(pattern, [parameter.name.as_str()]).is_ok()) =>
        {
            Vec::new()
        }
        gradient => elements(&gradient.expect(&parameter.name)),
    };
    model.parameters().trainable().map(take).collect()
}

fn distance(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

fn norm(values: &[f64]) -> f64 {
    distance(values, &vec![0.0; values.len()])
}

#[test]
fn every_parameter_gets_the_gradient_of_the_plain_definitions() -> Result<()> {
    for (name, model) in models(3) {
        let fast = gradients(&*model, Tape::recording());
        let plain = Kernels::Plain.scope(|| gradients(&*model, Tape::recording()))?;
        // Some gradients are zero in exact arithmetic.
        let floor = 1e-6 * plain.iter().map(|it| norm(it)).fold(0.0, f64::max);
        for ((fast, plain), parameter) in
            fast.iter().zip(&plain).zip(model.parameters().trainable())
        {
            assert!(
                distance(fast, plain) <= 1e-3 * norm(plain) + floor,
                "{name}: {}",
                parameter.name
            );
        }
    }
    Ok(())
}

#[test]
fn recomputing_changes_no_gradient_even_with_dropout() -> Result<()> {
    for (name, model) in models(4) {
        let [kept, again] =
            [false, true].map(|it| gradients(&*model, Tape::recording().recomputing(it)).concat());
        // With recomputation, the gradients of a value that several blocks use are summed in another order.
        assert!(distance(&kept, &again) <= 1e-6 * norm(&kept), "{name}");
    }
    Ok(())
}

#[test]
fn an_example_does_not_depend_on_its_batch_and_silence_stays_finite() -> Result<()> {
    for (name, model) in models(5) {
        let last = mixture().narrow(0, 1, 1)?;
        let both = model.separate(&Tensor::cat(&[last.zeros_like()?, last.clone()], 0)?)?;
        let stems = if name.starts_with("apollo") { 1 } else { STEMS.len() };
        assert_eq!(both.dims(), [2, stems, CHANNELS, SAMPLES], "{name}");
        assert!(elements(&both).iter().all(|it| it.is_finite()), "{name}");
        assert!(elements(&both.narrow(0, 1, 1)?) == elements(&model.separate(&last)?), "{name}");

        let train = |mixture: &Tensor, keys: &[u64]| {
            model
                .forward(&Tape::recording().with_examples(keys).trace(mixture)?)
                .map(|it| it.detach())
        };
        let alone = elements(&train(&last, &[6])?);
        let together = elements(&train(&mixture(), &[5, 6])?.narrow(0, 1, 1)?);
        assert_eq!(
            together != alone,
            name.contains("BatchNorm") || name.contains("conformer"),
            "{name}"
        );
        assert_eq!(elements(&train(&last, &[7])?) != alone, name.contains("dropout"), "{name}");
    }
    Ok(())
}

#[test]
fn a_stem_keeps_its_output_when_weights_are_remapped_to_other_stems() -> Result<()> {
    for (family, case) in cases().filter(|(family, _)| !family.has_one_stem) {
        let old = build(family, &case, &STEMS, 6);
        let are_mixed =
            old.stem_weights().iter().any(|part| matches!(part, StemWeights::Mixed { .. }));
        let to = if are_mixed { &["c", "a", "b"][..] } else { &["c", "new"] };
        let (new, mut weights) = (build(family, &case, to, 7), old.parameters().upstream_weights());
        for part in new.stem_weights() {
            part.rearrange(&mut weights, &names(&STEMS), &names(to), new.parameters())?;
        }
        new.parameters().load(&weights).unwrap();
        let before = elements(&old.separate(&mixture())?.narrow(1, 2, 1)?);
        let after = elements(&new.separate(&mixture())?.narrow(1, 0, 1)?);
        assert!(distance(&before, &after) <= 1e-5 * norm(&before), "{} {case}", family.name);
    }
    Ok(())
}

#[test]
fn every_matrix_takes_an_adapter_and_the_model_keeps_its_loss_and_blend() -> Result<()> {
    let mut config = LoraConfig::default();
    (config.targets, config.rank, config.dropout) = (vec!["*".into()], 2, 0.2);
    for ((name, network), (_, plain)) in models(8).zip(models(8)) {
        let lora = Lora::new(network, &config, 0)?;
        assert!(lora.own_loss() == plain.own_loss() && lora.blend() == plain.blend(), "{name}");
        for up in lora.parameters().iter().filter(|it| it.name.ends_with("lora_B")) {
            up.var.set(&(random(up.var.dims(), 2) * 0.1)?)?;
        }
        let [kept, again] =
            [false, true].map(|it| gradients(&lora, Tape::recording().recomputing(it)).concat());
        assert!(distance(&kept, &again) <= 1e-6 * norm(&kept), "{name}");
        let merged = merge_own_adapters(lora.parameters().weights(), name.as_ref())?;
        plain.parameters().load(&merged).unwrap();
        let [adapted, merged] = [lora.separate(&mixture())?, plain.separate(&mixture())?];
        assert!(elements(&adapted) == elements(&merged), "{name}");
    }
    Ok(())
}

#[test]
fn any_settings_are_either_refused_by_name_or_run() {
    let (mut rng, mut built) = (fastrand::Rng::with_seed(1), 0);
    for (family, mut case) in cases().flat_map(|case| vec![case; 25]) {
        let values = case.as_object_mut().unwrap().values_mut();
        let counts = values.flat_map(|value| match value {
            Value::Array(items) => items.iter_mut().collect(),
            single => vec![single],
        });
        for count in counts.filter(|value| value.is_u64()) {
            let old = count.as_u64().unwrap();
            *count = rng
                .choice([0, 1, 3, old / 2, old + 1])
                .filter(|_| rng.f32() < 0.2)
                .unwrap_or(old)
                .into();
        }
        let shape = SeparatorShape::new(2, 1, rng.choice([60, 257, 896]).unwrap());
        let model = (family.parse)(case.clone()).unwrap().build(shape, 0, &Device::Cpu);
        match model.map(|it| it.separate(&random(&[1, 2, shape.chunk_samples], 0))) {
            Ok(Ok(stems)) if stems.dims() == [1, 1, 2, shape.chunk_samples] => built += 1,
            Err(error)
                if matches!(
                    error.downcast_ref(),
                    Some(Error::Setting { .. } | Error::ChunkSize { .. })
                ) => {}
            other => panic!("{other:?} for {shape:?}, {case}"),
        }
    }
    assert!(built >= 20, "{built}");
}
