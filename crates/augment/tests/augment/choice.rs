//! `OneOf` and `SomeOf`, and how pipelines show and time what they apply.

use consort_augment::*;
use ndarray::array;
use serde_json::json;

use crate::{applied, assert_frequency};

fn options(weights: [f64; 3]) -> Result<Pipeline> {
    let stages = ["two", "three", "five"].into_iter().zip([2.0, 3.0, 5.0]).zip(weights);
    stages.into_iter().try_fold(Pipeline::new(), |pipeline, ((name, gain), weight)| {
        pipeline.then_named(name, weight, Loudness::new(gain, gain)?)
    })
}

fn gain(transform: &impl Transform, seed: u64) -> f32 {
    applied(transform, seed, array![[1.0]])[[0, 0]]
}

#[test]
fn one_of_applies_one_by_weight() -> Result<()> {
    let one = OneOf::new(options([0.1, 0.3, 0.0])?)?;
    assert_frequency(0.25, |seed| gain(&one, seed) == 2.0);
    assert_frequency(1.0, |seed| [2.0, 3.0].contains(&gain(&one, seed)));
    Ok(())
}

#[test]
fn some_of_applies_a_uniform_number_and_none_twice() -> Result<()> {
    let some = SomeOf::new(0..=2, options([1.0; 3])?)?;
    assert_frequency(1.0 / 3.0, |seed| gain(&some, seed) == 1.0);
    for product in [2.0, 3.0, 5.0, 6.0, 10.0, 15.0] {
        assert_frequency(1.0 / 9.0, |seed| gain(&some, seed) == product);
    }
    Ok(())
}

#[test]
fn too_few_options_are_refused() -> Result<()> {
    let message = SomeOf::new(1..=3, options([1.0, 1.0, 0.0])?).unwrap_err().to_string();
    assert!(message.starts_with("some_of: count is 1 to 3, but must be in order and at most 2"));
    assert!(OneOf::new(Pipeline::new()).is_err());
    Ok(())
}

fn nested() -> Result<Pipeline> {
    let group = OneOf::new(options([0.0, 1.0, 0.0])?)?;
    Pipeline::new().then(1.0, Polarity)?.then(0.0, Reverse)?.then(1.0, group)
}

#[test]
fn a_draw_shows_as_text_and_as_json() -> Result<()> {
    let draw = nested()?.draw(0);
    assert_eq!(draw.to_string(), r#"polarity, one_of (three {"gain":3.0})"#);
    let inner = json!([{"name": "three", "draw": {"gain": 3.0}}]);
    let expected = json!([{"name": "polarity", "draw": null}, {"name": "one_of", "draw": inner}]);
    assert_eq!(serde_json::to_value(&draw).unwrap(), expected);
    assert_eq!(Pipeline::new().draw(0).to_string(), "nothing");
    Ok(())
}

#[test]
fn each_stage_that_runs_is_timed_under_its_name() -> Result<()> {
    let (pipeline, mut audio, mut names) = (nested()?, array![[1.0]], Vec::new());
    pipeline.apply_timed(&pipeline.draw(0), &mut audio, &mut |name, _| names.push(name))?;
    assert_eq!((audio, names), (array![[-3.0]], vec!["polarity", "three"]));
    Ok(())
}
