//! The profiler's predicted speed-up on more cores, and a check of its model on two.

use std::path::Path;

use anyhow::{Context, Result};

use super::{
    Options,
    run::Run,
    step::{json_of, number, one_micro_batch, separation},
};
use crate::consort::Binary;

/// The threads of a run, and the cores that it splits its work for. The last run is not profiled.
const RUNS: [[usize; 2]; 4] = [[1, 2], [2, 16], [2, 64], [2, 2]];

pub(super) fn predict(binary: &Binary, config: &Path, options: &Options) -> Result<()> {
    let batch = one_micro_batch(config)?;
    compare("step", options, |settings| {
        let settings = format!("{batch} train.steps=4 {settings}");
        let run = Run::start(binary, config, None, options, &settings)?.watch(|_| ())?;
        let messages = run.messages()?;
        let Some(row) = messages.lines().rfind(|line| line.starts_with("step  ")) else {
            return Ok([run.median("/seconds"); 4]);
        };
        let millis =
            Vec::from_iter(row.split_whitespace().filter_map(|cell| cell.parse::<f64>().ok()));
        let [one, _, _, two, some, many] =
            *millis.first_chunk().context("the profile has no prediction")?;
        Ok([one, two, some, many].map(|millis| millis / 1e3))
    })?;
    compare("separation", options, |settings| {
        let result =
            json_of(separation(config, &options.precision, options)?.args(settings.split(' ')))?;
        let secs = |index: usize| match settings.ends_with("true") {
            true => number(&result, &format!("/predicted/{index}")),
            false => number(&result, "/seconds"),
        };
        Ok([secs(0)?, secs(1)?, secs(2)?, secs(3)?])
    })
}

/// `run` takes settings, and returns the predicted seconds on 1, 2, 16 and 64 cores, or else the measured ones.
fn compare(work: &str, options: &Options, run: impl Fn(&str) -> Result<[f64; 4]>) -> Result<()> {
    let [two, measured, some, many] = options.alternate(|| {
        let [alone, for_some, for_many, both] = RUNS.map(|pair @ [threads, cores]| {
            let is_profiled = pair != RUNS[3];
            run(&format!("runtime.threads={threads} runtime.split_cores={cores} runtime.profile={is_profiled}"))
        });
        let (alone, for_some, for_many) = (alone?, for_some?, for_many?);
        Ok([alone[0] / alone[1], alone[0] / both?[1], alone[0] / for_some[2], alone[0] / for_many[3]])
    })?;
    println!(
        "  {work:<10}  speed-up on 2 cores {two:.2} (measured {measured:.2}), on 16 {some:.1}, on 64 {many:.1}"
    );
    Ok(())
}
