//! The arithmetic of one step: weighting, clipping and the optimizers.

use candle_core::{Device, Tensor, Var};
use consort_dist::Solo;
use consort_ops::{Parameters, Tape};
use consort_train::{Accumulator, Loss, OptimizerName, OptimizerSettings, Reduced};
use tempfile::tempdir;

use crate::regression::{Regression, assert_close, numbers, settings};

#[test]
fn any_split_of_a_batch_gives_the_same_steps() {
    let runs = [vec![8], vec![2; 4], vec![5, 2, 1]].map(|split| {
        let (task, run) = (Regression::new().with(|task| task.split = split), tempdir().unwrap());
        task.train(&settings(30, 30), run.path()).unwrap();
        (task.weight(), ["/loss", "/grad_norm"].map(|field| numbers(run.path(), "step", field)))
    });
    let (weight, [losses, norms]) = &runs[0];
    assert!(losses[29] < losses[0] / 2.0, "{losses:?}");
    for (other_weight, [other_losses, other_norms]) in &runs[1..] {
        assert_close(other_weight, weight);
        assert_close(other_losses, losses);
        assert_close(other_norms, norms);
    }
}

/// Accumulates and reduces one step, for the weights `[1, 1]`. Each term is a micro-batch's `(gradient, loss weight)`.
fn reduce(terms: &[([f32; 2], f64)], max_norm: Option<f64>) -> (Var, Reduced<'static>) {
    let (mut parameters, var) = (Parameters::new(), Var::new(&[1f32, 1.0], &Device::Cpu).unwrap());
    parameters.add_trainable("weight", &var).unwrap();
    let mut accumulator = Accumulator::new();
    for (gradient, weight) in terms {
        let sum =
            var.mul(&Tensor::new(gradient, &Device::Cpu).unwrap()).unwrap().sum_all().unwrap();
        accumulator.add(Loss::sum_of(Tape::recording().trace(&sum).unwrap(), *weight, 1)).unwrap();
    }
    (var, accumulator.reduce(None, &parameters, &Solo, max_norm).unwrap())
}

fn gradient_of(reduced: Reduced) -> Vec<f32> {
    let mut values = Vec::new();
    let gradients = reduced.gradients.unwrap();
    let read = |_: &_, gradient: Tensor| {
        values = gradient.to_vec1()?;
        Ok(())
    };
    gradients.consume(read).unwrap();
    values
}

#[test]
fn sums_are_divided_by_the_total_weight_and_then_clipped() {
    let terms = [([10.0, 40.0], 1.0), ([20.0, 0.0], 9.0)];
    for (max_norm, expected) in
        [(None, [3.0, 4.0]), (Some(6.0), [3.0, 4.0]), (Some(1.0), [0.6, 0.8])]
    {
        let (_, reduced) = reduce(&terms, max_norm);
        assert_close(&[reduced.loss, reduced.grad_norm], &[7.0, 5.0]);
        assert_close(&gradient_of(reduced), &expected);
    }
}

#[test]
fn gradients_that_would_poison_the_optimizer_are_withheld() {
    for term in
        [([f32::NAN, 0.0], 1.0), ([f32::INFINITY, 0.0], 1.0), ([1e25, 0.0], 1.0), ([1.0, 0.0], 0.0)]
    {
        assert!(reduce(&[term], None).1.gradients.is_none(), "{term:?}");
    }
    assert_close(&gradient_of(reduce(&[([1e25, 0.0], 1.0)], Some(2.0)).1), &[2.0, 0.0]);
}

#[test]
fn adam_decays_through_the_gradient_and_adamw_beside_it() {
    // Adam's first update moves each weight by the learning rate, against its gradient's sign.
    let cases = [
        (OptimizerName::Adam, None, [0.9, 1.1]),
        (OptimizerName::Adam, Some(0.5), [0.9, 0.9]),
        (OptimizerName::AdamW, None, [0.899, 1.099]),
        (OptimizerName::AdamW, Some(0.5), [0.85, 1.05]),
    ];
    for (name, weight_decay, expected) in cases {
        let mut settings = OptimizerSettings::default();
        (settings.name, settings.weight_decay) = (name, weight_decay);
        let (var, reduced) = reduce(&[([0.2, -0.2], 1.0)], None);
        let mut parameters = Parameters::new();
        parameters.add_trainable("weight", &var).unwrap();
        settings.build(&parameters).unwrap().step(reduced.gradients.unwrap(), 0.1).unwrap();
        assert_close(&var.to_vec1::<f32>().unwrap(), &expected);
    }
}
