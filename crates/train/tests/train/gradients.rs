//! Which parameters get gradients: dropped gradients, frozen parameters, and several objectives.

use candle_core::{DType, Device, Tensor, Var};
use consort_ops::Parameters;
use consort_train::{
    Batches, Error, Loss, Objective, OptimizerName, Pass, Settings, Share, StepBatches, Task,
    TaskResult, Trainer,
};
use serde_json::json;
use tempfile::tempdir;

use crate::regression::{logged, numbers, settings};

type Formula = fn(&Pass, &Tensor, &Tensor) -> candle_core::Result<Tensor>;

/// Two vectors, `a` and `b`, and any loss of them.
struct Pair {
    parameters: Parameters,
    vars: [Var; 2],
    formula: Formula,
    optional: Vec<String>,
}

impl Pair {
    fn new(formula: Formula) -> Self {
        let vars = [1f32, 2.0].map(|value| Var::new(&[value, 0.0], &Device::Cpu).unwrap());
        let mut parameters = Parameters::new();
        parameters.add_trainable("a", &vars[0]).unwrap();
        parameters.add_trainable("b", &vars[1]).unwrap();
        Self { parameters, vars, formula, optional: Vec::new() }
    }

    fn firsts(&self) -> [f32; 2] {
        self.vars.each_ref().map(|var| var.to_vec1().unwrap()[0])
    }

    fn train(&self, settings: &Settings) -> consort_train::Result<()> {
        Trainer::new(self, settings, tempdir().unwrap().path()).run().map(drop)
    }
}

impl Task for Pair {
    type Batch = ();

    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn batches(&self, share: Share) -> TaskResult<Batches<'_, ()>> {
        Ok(Box::new(share.steps.map(|step| Ok(StepBatches::new(vec![()], step)))))
    }

    fn loss(&self, pass: &Pass, (): &()) -> TaskResult<Loss> {
        let parts = (self.formula)(pass, &self.vars[0], &self.vars[1])?;
        let loss = Loss::mean_of(pass.trace(&parts.sum_all()?)?, 1);
        Ok(loss.with_term("first", &parts.get(0)?).with_term("second", &parts.get(1)?))
    }

    fn optional(&self) -> Vec<String> {
        self.optional.clone()
    }
}

#[allow(clippy::disallowed_methods)]
fn through_a_dropping_op(_: &Pass, a: &Tensor, b: &Tensor) -> candle_core::Result<Tensor> {
    candle_nn::ops::softmax_last_dim(a)? * b
}

#[test]
fn a_parameter_behind_an_op_that_drops_gradients_is_named() {
    for steps in [2, 100] {
        let error = Pair::new(through_a_dropping_op).train(&settings(steps, 1000)).unwrap_err();
        assert!(matches!(&error, Error::CutGradient { names, .. } if names == &["a"]), "{error}");
        assert!(error.to_string().contains(&format!("`a` in {} steps", steps.min(5))), "{error}");
    }
    let error = Pair::new(|_, a, b| a.detach() * b.detach()).train(&settings(9, 1000)).unwrap_err();
    assert!(error.to_string().contains("reached `a`, `b` in"), "{error}");
}

#[test]
fn a_parameter_may_be_optional_or_reached_only_now_and_then() {
    let optional = Pair { optional: vec!["a".into()], ..Pair::new(through_a_dropping_op) };
    optional.train(&settings(9, 1000)).unwrap();
    let seldom = Pair::new(|pass, a, b| if pass.step == 4 { a * b } else { b.sqr() });
    let run = tempdir().unwrap();
    for steps in [4, 20] {
        Trainer::new(&seldom, &settings(steps, 1000), run.path()).run().unwrap();
    }
}

#[test]
fn a_frozen_parameter_keeps_its_value_also_under_weight_decay() {
    let (task, mut settings) = (Pair::new(|_, a, b| a * b), settings(6, 1000));
    (settings.train.freeze, settings.optimizer.name) = (vec!["a*".into()], OptimizerName::AdamW);
    task.train(&settings).unwrap();
    assert!(task.firsts()[0] == 1.0 && task.firsts()[1] < 2.0);
    for (pattern, problem) in [("c", "matches no parameter"), ("*", "leaves no parameter")] {
        settings.train.freeze = vec![pattern.into()];
        let error = task.train(&settings).unwrap_err();
        assert!(error.is_bad_input() && error.to_string().contains(problem), "{error}");
    }
}

#[test]
fn the_first_non_finite_tensor_is_named() {
    let cases: [(Formula, _); 3] = [
        (|_, a, b| a + b.log()?, "the loss term `second`"),
        (|_, a, b| a + b.sqrt()?, "the gradient of `b`"),
        (|_, a, b| (a + b)? * 1e30, "the mean over the batch, or its gradient's squared norm,"),
    ];
    for (formula, expected) in cases {
        let run = tempdir().unwrap();
        Trainer::new(&Pair::new(formula), &settings(1, 1), run.path()).run().unwrap_err();
        assert_eq!(logged(run.path(), "step", "/faults/0/tensor"), [json!(expected)]);
    }
}

#[test]
fn each_objective_has_its_own_parameters_optimizer_and_schedule_also_across_a_resume() {
    let train = |stops: &[u64]| {
        let (run, mut firsts) = (tempdir().unwrap(), [0.0; 2]);
        for &steps in stops {
            let task =
                Pair::new(|pass, a, b| (a * b)? * if pass.objective == "up" { -1.0 } else { 1.0 });
            let (shared, mut sgd) = (settings(steps, 1000), Settings::default());
            (sgd.optimizer.name, sgd.optimizer.lr) = (OptimizerName::Sgd, 0.5);
            Trainer::new(&task, &shared, run.path())
                .objective(Objective::new("up", &["a"]).settings(&sgd.optimizer, &sgd.schedule))
                .objective(Objective::new("down", &["b"]))
                .run()
                .unwrap();
            firsts = task.firsts();
        }
        (firsts, numbers(run.path(), "step", "/objectives/down/loss"))
    };
    // `a` rises by 0.5 * b, and then Adam's first step lowers `b` by the learning rate.
    assert_eq!(train(&[1]), ([2.0, 1.95], vec![4.0]));
    assert_eq!(train(&[3, 7]), train(&[7]));
}

/// Three vectors that each fill a bucket. Rank 1 uses the first two in reverse order, and not the third.
struct Wide(Parameters, usize);

impl Task for Wide {
    type Batch = usize;

    fn parameters(&self) -> &Parameters {
        &self.0
    }

    fn batches(&self, share: Share) -> TaskResult<Batches<'_, usize>> {
        let local = Vec::from_iter((share.rank..3).step_by(share.world_size));
        Ok(Box::new(share.steps.map(move |step| Ok(StepBatches::new(local.clone(), step)))))
    }

    fn loss(&self, pass: &Pass, &batch: &usize) -> TaskResult<Loss> {
        let names: &[_] = if batch == 1 { &["1", "0"] } else { &["0", "1", "2"] };
        let mut total = pass.trace(&Tensor::zeros((), DType::F32, &Device::Cpu)?)?;
        for name in names {
            let var = pass.trace(&self.0.get(name).unwrap().var)?;
            total = total.add(&var.map(|var| var.get(self.1)? * (1 + batch) as f64)?)?;
        }
        Ok(Loss::sum_of(total, [1.0, 2.0, 5.0][batch], 1))
    }
}

#[test]
fn buckets_give_the_exact_mean_whatever_each_rank_reaches_and_in_whichever_order() {
    let run = tempdir().unwrap();
    let weights = crate::ranks::on_each_rank(2, |collective| {
        let (mut task, mut settings) = (Wide(Parameters::new(), 77), settings(1, 1));
        for name in ["0", "1", "2"] {
            let var = Var::zeros((1 << 22) + 1, DType::F32, &Device::Cpu).unwrap();
            task.0.add_trainable(name, &var).unwrap();
        }
        (settings.optimizer.name, settings.optimizer.lr) = (OptimizerName::Sgd, 1.0);
        Trainer::new(&task, &settings, run.path()).collective(&collective).run().unwrap();
        Vec::from_iter(
            task.0.iter().map(|param| param.var.get(77).unwrap().to_scalar::<f32>().unwrap()),
        )
    });
    assert_eq!(weights, [[-0.75, -0.75, -0.5]; 2]);
}
