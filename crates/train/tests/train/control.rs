//! Early stopping, checkpoint retention, the EMA, replay and the memory trial.

use consort_train::{CheckpointStore, Trainer};
use serde_json::json;
use tempfile::tempdir;

use crate::regression::{Regression, assert_close, checkpoint_names, logged, numbers, settings};

fn scoring(scores: &[f64]) -> Regression {
    Regression::new().with(|task| task.scripted_scores = scores.to_vec())
}

#[test]
fn the_best_few_are_kept_beside_the_latest() {
    let (mut settings, run) = (settings(8, 1), tempdir().unwrap());
    (settings.checkpoint.every, settings.checkpoint.keep, settings.checkpoint.keep_best) =
        (100, 1, 3);
    scoring(&[1.0, 7.0, f64::NAN, 3.0, 9.0, 2.0, 5.0, 0.0]).train(&settings, run.path()).unwrap();
    assert_eq!(checkpoint_names(run.path()), ["step-2", "step-5", "step-7", "step-8"]);
    assert_eq!(CheckpointStore::of_run(run.path()).best().unwrap().unwrap().progress().step, 5);
}

#[test]
fn checkpoint_minutes_triggers_saves() {
    let (mut settings, run) = (settings(3, 100), tempdir().unwrap());
    (settings.checkpoint.minutes, settings.checkpoint.keep) = (1e-12, 10);
    Regression::new().train(&settings, run.path()).unwrap();
    assert_eq!(checkpoint_names(run.path()), ["step-1", "step-2", "step-3"]);
}

#[test]
fn a_run_stops_early_until_it_is_given_more_patience() {
    let (mut settings, run) = (settings(8, 1), tempdir().unwrap());
    let mut train = |patience| {
        settings.train.early_stop = patience;
        let task = scoring(&[1.0, 0.0, 2.0, 0.0, f64::NAN, 0.0, 0.0, 0.0]);
        let summary = task.train(&settings, run.path()).unwrap();
        (summary.steps, summary.new_steps, summary.has_stopped_early)
    };
    assert_eq!(
        [2, 2, 3, 0].map(&mut train),
        [(5, 5, true), (5, 0, true), (6, 1, true), (8, 2, false)]
    );
}

#[test]
fn the_validation_at_the_end_of_a_shorter_run_does_not_count_towards_stopping() {
    let (mut settings, run) = (settings(3, 2), tempdir().unwrap());
    settings.train.early_stop = 1;
    let scores = [0.0, 1.0, 9.0, 2.0, 0.0, 3.0];
    scoring(&scores).train(&settings, run.path()).unwrap();
    settings.train.steps = 6;
    assert_eq!(scoring(&scores).train(&settings, run.path()).unwrap().steps, 6);
}

#[test]
fn the_moving_average_is_saved_and_scored_beside_the_weights() {
    let (mut settings, run, plain) = (settings(1, 2), tempdir().unwrap(), tempdir().unwrap());
    (settings.ema.decay, settings.validation.metric) = (0.75, Some("ema/score".into()));
    let (first, second) = (Regression::new(), Regression::new());
    first.train(&settings, run.path()).unwrap();
    settings.train.steps = 2;
    let best = second.train(&settings, run.path()).unwrap().best.unwrap();

    let checkpoint = CheckpointStore::of_run(run.path()).last().unwrap().unwrap();
    let average = checkpoint.average().unwrap().unwrap()["weight"].get(0).unwrap();
    let blend = first.weight().into_iter().zip(second.weight()).map(|(a, b)| 0.75 * a + 0.25 * b);
    assert_close(&average.to_vec1::<f32>().unwrap(), &Vec::from_iter(blend));
    let [raw, averaged] =
        ["/metrics/score", "/metrics/ema~1score"].map(|at| numbers(run.path(), "validation", at));
    assert!(raw[0] == averaged[0] && raw[1] != averaged[1], "{raw:?} {averaged:?}");
    assert_eq!((best.metric.as_str(), best.score), ("ema/score", averaged[0].max(averaged[1])));

    let without = Regression::new();
    without.train(&crate::regression::settings(2, 2), plain.path()).unwrap();
    assert_eq!(second.weight(), without.weight());
}

#[test]
fn the_worst_items_are_logged_by_name() {
    let (mut settings, run) = (settings(1, 1), tempdir().unwrap());
    settings.validation.metric = Some("item".into());
    Regression::new().train(&settings, run.path()).unwrap();
    assert_eq!(
        logged(run.path(), "validation", "/worst/0"),
        [json!({"name": "item 0", "score": 0.0})]
    );
}

#[test]
fn any_step_is_replayed_from_the_checkpoint_before_it() {
    let plan = || scoring(&[0.0; 12]).with(|task| task.steps_with_nan = vec![6]);
    let (mut settings, run) = (settings(12, 1), tempdir().unwrap());
    (settings.checkpoint.every, settings.checkpoint.keep, settings.schedule.patience) = (4, 9, 0);
    plan().train(&settings, run.path()).unwrap();
    let names = checkpoint_names(run.path());
    for (step, line) in (1..).zip(logged(run.path(), "step", "")) {
        let replayed = Trainer::new(&plan(), &settings, run.path()).replay(step, 4).unwrap();
        let replayed = json!(replayed.unwrap());
        for field in ["step", "loss", "lr", "grad_norm", "faults"] {
            assert_eq!(replayed[field], line[field], "{field} of step {step}");
        }
    }
    assert_eq!(Trainer::new(&plan(), &settings, run.path()).replay(12, 3).unwrap(), None);
    assert_eq!((checkpoint_names(run.path()), logged(run.path(), "step", "").len()), (names, 12));
}

#[test]
fn a_memory_trial_leaves_no_trace_and_counts_what_a_run_holds() {
    let (task, mut settings) = (Regression::new(), settings(1, 1));
    settings.ema.decay = 0.5;
    let batch =
        candle_core::Tensor::ones((3, 5), candle_core::DType::F32, &candle_core::Device::Cpu);
    let footprint = consort_train::memory_trial(&task, &settings, 1, &batch.unwrap()).unwrap();
    assert_eq!((task.weight(), task.total_input()), (Regression::new().weight(), 0.0));
    // 4 bytes each: 5 gradients, 2 Adam moments for each of the 5 weights, and an EMA of 5 weights and 2 buffers.
    assert_eq!((footprint.gradient_bytes, footprint.state_bytes), (20, 2 * 20 + 28));
}
