//! `validate --precisions`: what each inference precision costs in score, and gains in time.

use std::{collections::BTreeMap, time::Instant};

use consort_job::{
    Error, Result,
    config::{Layer, Purpose},
    table,
};
use serde::Serialize;

use crate::{
    arguments::{Located, WeightsArguments},
    session::Session,
};

const PRECISIONS: [&str; 3] = ["f32", "bf16", "int8"];

#[derive(Serialize)]
struct Trial {
    precision: &'static str,
    seconds: f64,
    metrics: BTreeMap<String, f64>,
}

pub(crate) fn compare(
    model: &WeightsArguments,
    located: &Located,
    session: &Session,
) -> Result<()> {
    let resolved = session.recipes.job(&located.layers, Purpose::Inference)?;
    let is_choice = |key: &&String| key.ends_with(".precision") && *key != "train.precision";
    let key = resolved.settings().keys().find(is_choice).cloned();
    let about = resolved.into_config().about();
    let key = key.ok_or_else(|| {
        Error::Input(format!("{} runs in one precision only; leave out --precisions", about.model))
    })?;
    let (weights, mut trials) = (model.read(&located.path, about.prefers_average)?, Vec::new());
    for precision in PRECISIONS {
        let layers =
            [&located.layers[..], &[Layer::flag("--precisions", &key, precision)?]].concat();
        let (job, start) =
            (session.recipes.job(&layers, Purpose::Inference)?.into_config(), Instant::now());
        let record = job.validate(weights.clone(), None)?.record;
        let scores = record["metrics"].as_object().into_iter().flatten();
        let metrics =
            scores.filter_map(|(name, score)| Some((name.clone(), score.as_f64()?))).collect();
        trials.push(Trial { precision, seconds: start.elapsed().as_secs_f64(), metrics });
    }
    session.show_as(describe(&key, &trials), &trials)
}

fn describe(key: &str, trials: &[Trial]) -> String {
    let row = |title: &str, cell: &dyn Fn(&Trial) -> String| {
        Vec::from_iter([title.to_owned()].into_iter().chain(trials.iter().map(cell)))
    };
    let mut rows = vec![row(key, &|trial| trial.precision.into())];
    for (name, exact) in &trials[0].metrics {
        rows.push(row(name, &|trial| match trial.metrics.get(name) {
            Some(score) if trial.precision == PRECISIONS[0] => format!("{score:.4}"),
            Some(score) => format!("{:+.4}", score - exact),
            None => "-".into(),
        }));
    }
    rows.push(row("seconds", &|trial| format!("{:.1}", trial.seconds)));
    format!("{}\n\nThe scores of bf16 and int8 are differences from f32.", table(&[rows], 1))
}
