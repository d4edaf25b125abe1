//! When the plateau schedule lowers the rate.

use consort_train::{Plateau, Schedule};
use tempfile::tempdir;

use crate::regression::{Regression, numbers, settings};

fn factors(patience: u64, merits: &[f64]) -> Vec<f64> {
    let mut plateau = Plateau::new(patience, 0.5);
    let observe = |&merit: &f64| {
        plateau.observe(merit);
        plateau.factor(1)
    };
    merits.iter().map(observe).collect()
}

#[test]
fn the_rate_falls_after_more_than_patience_validations_without_progress() {
    assert_eq!(factors(2, &[1.0; 7]), [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25]);
    assert_eq!(factors(1, &[1.0, 0.0, 2.0, 0.0, 0.0]), [1.0, 1.0, 1.0, 1.0, 0.5]);
}

#[test]
fn noise_and_scores_that_are_not_finite_are_no_progress() {
    assert_eq!(factors(0, &[1.0, 1.00005, 1.001]), [1.0, 0.5, 0.5]);
    assert_eq!(factors(0, &[-1.0, -1.00005, -0.99]), [1.0, 0.5, 0.5]);
    assert_eq!(factors(0, &[f64::NAN, f64::INFINITY, 1.0]), [0.5, 0.25, 0.25]);
}

#[test]
fn the_loop_tells_the_schedule_of_each_regular_validation_once() {
    let (task, run) =
        (Regression::new().with(|task| task.scripted_scores = vec![1.0; 7]), tempdir().unwrap());
    let mut settings = settings(3, 2);
    (settings.schedule.patience, settings.schedule.factor) = (0, 0.5);
    task.train(&settings, run.path()).unwrap();
    settings.train.steps = 7;
    task.train(&settings, run.path()).unwrap();

    assert_eq!(numbers(run.path(), "validation", "/step"), [2.0, 3.0, 4.0, 6.0, 7.0]);
    assert_eq!(numbers(run.path(), "step", "/lr"), [0.05, 0.05, 0.05, 0.05, 0.025, 0.025, 0.0125]);
}
