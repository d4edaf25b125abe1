//! Benchmarks the data loader's examples per CPU second against MSST's loader.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};

use super::{
    Options,
    step::{json_of, number},
};
use crate::consort::Binary;

pub(super) fn compare(binary: &Binary, config: &Path, options: &Options) -> Result<()> {
    let data =
        options.data.as_ref().context("give --data DIR, songs of the config's stems as WAV")?;
    let scratch = tempfile::tempdir()?;
    let [ours, theirs] = options.alternate(|| {
        let mut doctor = binary.command("doctor");
        doctor.arg(config).arg("--data").arg(data).arg("--json");
        doctor.arg(format!("--set=runtime.threads={}", options.threads));
        let mut python = options.msst()?;
        python.arg("loader").arg(config).arg(data);
        Ok([
            figure(
                doctor.env("XDG_CACHE_HOME", scratch.path()),
                "/loader/examples_per_cpu_second",
            )?,
            figure(&mut python, "/examples_per_cpu_second")?,
        ])
    })?;
    println!("  examples per CPU second, median of {} rounds", options.rounds);
    println!("  Consort {ours:.1}, MSST {theirs:.1}: {:.1} times as many", ours / theirs);
    Ok(())
}

fn figure(command: &mut Command, pointer: &str) -> Result<f64> {
    number(&json_of(command)?, pointer)
}
