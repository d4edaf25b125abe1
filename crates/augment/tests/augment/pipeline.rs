//! How a pipeline seeds, orders and reports its stages.

use consort_augment::{Loudness, Pipeline, Polarity, Result, Reverse, Transform};
use ndarray::{Array2, array};

use crate::{applied, assert_frequency};

/// A user's transform, which does not commute with the others.
struct AddOne;

impl Transform for AddOne {
    type Draw = ();

    fn name(&self) -> &'static str {
        "add_one"
    }

    fn draw(&self, _seed: u64) {}

    fn apply(&self, (): &(), audio: &mut Array2<f32>) -> Result<()> {
        *audio += 1.0;
        Ok(())
    }
}

fn gain_of(pipeline: &Pipeline, seed: u64) -> f32 {
    applied(pipeline, seed, array![[1.0]])[[0, 0]]
}

#[test]
fn stages_run_in_order_and_pipelines_nest() -> Result<()> {
    let inner = Pipeline::new().then(1.0, AddOne)?.then(1.0, Polarity)?;
    assert_eq!(gain_of(&Pipeline::new().then(1.0, inner)?.then(1.0, AddOne)?, 0), -1.0);
    Ok(())
}

#[test]
fn stages_of_one_name_are_independent() -> Result<()> {
    let pipeline = Pipeline::new().then(0.3, AddOne)?.then(0.3, AddOne)?.then(0.0, Polarity)?;
    for (value, probability) in [(1.0, 0.49), (2.0, 0.42), (3.0, 0.09)] {
        assert_frequency(probability, |seed| gain_of(&pipeline, seed) == value);
    }
    Ok(())
}

#[test]
fn parameters_do_not_depend_on_the_chance_of_applying() -> Result<()> {
    let pipeline = Pipeline::new().then(0.5, Loudness::new(2.0, 4.0)?)?;
    assert_frequency(0.25, |seed| gain_of(&pipeline, seed) > 3.0);
    Ok(())
}

#[test]
fn adding_a_stage_changes_no_other_draw() -> Result<()> {
    let short = Pipeline::new().then(0.5, Loudness::new(0.5, 1.5)?)?;
    let long = Pipeline::new().then(0.5, Polarity)?.then(0.5, Loudness::new(0.5, 1.5)?)?;
    for seed in 0..100 {
        assert_eq!(gain_of(&short, seed), gain_of(&long, seed).abs());
    }
    Ok(())
}

#[test]
fn a_draw_prints_the_stages_that_apply() -> Result<()> {
    let pipeline = Pipeline::new().then(0.0, Reverse)?.then(1.0, Loudness::new(2.0, 2.0)?)?;
    assert_eq!(format!("{:?}", pipeline.draw(0)), r#"{"loudness": LoudnessDraw { gain: 2.0 }}"#);
    Ok(())
}

#[test]
fn bad_input_is_named() -> Result<()> {
    let message = Pipeline::new().then(f64::NAN, Reverse).unwrap_err().to_string();
    assert_eq!(message, "reverse: probability is NaN, but must be from 0 to 1");

    let draw = Pipeline::new().then(1.0, Reverse)?.draw(0);
    let error = Pipeline::new().then(1.0, Polarity)?.apply(&draw, &mut array![[1.0]]).unwrap_err();
    assert!(error.to_string().contains("a pipeline with other stages"));
    Ok(())
}
