//! A real `consort train` in a scratch folder, watched from outside.

use std::{
    fs,
    path::Path,
    process::{Child, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use consort_recipes::{
    config::Layer,
    separation::{Config, synthesize_songs},
};
use serde_json::Value;
use tempfile::TempDir;

use super::{Options, median};
use crate::consort::Binary;

pub(super) const WARM_UP_STEPS: usize = 2;
pub(super) const TIMED_STEPS: usize = 5;

pub(super) struct Run {
    scratch: TempDir,
    process: Child,
    pub(super) peak_mib: f64,
}

impl Run {
    /// Starts a run of the warm-up steps and the timed steps, unless `settings` override `train.steps`.
    pub(super) fn start(
        binary: &Binary,
        config: &Path,
        data: Option<&Path>,
        options: &Options,
        settings: &str,
    ) -> Result<Self> {
        let (scratch, data) = (tempfile::tempdir()?, data.or(options.data.as_deref()));
        let synthesised = scratch.path().join("songs");
        if data.is_none() {
            let Config { audio, stems, .. } =
                Config::for_training(&[Layer::file(config)?])?.into_config();
            synthesize_songs(&synthesised, 0..4, &stems.names, audio.sample_rate, 8)?;
        }
        let mut command = binary.command("train");
        command.arg(config).arg("--out").arg(scratch.path().join("run"));
        command.arg("--data").arg(data.unwrap_or(&synthesised));
        command.arg(format!("--set=train.steps={}", WARM_UP_STEPS + TIMED_STEPS));
        let precision = if options.bf16 { "bf16" } else { "f32" };
        command.arg(format!("--set=train.precision={precision}"));
        command.args(options.runtime().map(|setting| format!("--set={setting}")));
        command.args(settings.split_whitespace().map(|setting| format!("--set={setting}")));
        command.stdout(Stdio::null()).stderr(fs::File::create(scratch.path().join("messages"))?);
        Ok(Self { process: command.spawn()?, scratch, peak_mib: f64::NAN })
    }

    /// Calls `poll` several times a second until the run has ended.
    pub(super) fn watch(mut self, mut poll: impl FnMut(&Self)) -> Result<Self> {
        let status = loop {
            self.peak_mib = self.peak_mib.max(resident_mib(self.id(), "VmHWM"));
            poll(&self);
            match self.process.try_wait()? {
                Some(status) => break status,
                None => thread::sleep(Duration::from_millis(100)),
            }
        };
        ensure!(status.success(), "consort failed:\n{}", self.messages()?);
        Ok(self)
    }

    pub(super) fn messages(&self) -> Result<String> {
        Ok(fs::read_to_string(self.scratch.path().join("messages"))?)
    }

    pub(super) fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("run/metrics.jsonl")).unwrap_or_default()
    }

    pub(super) fn steps(&self) -> Vec<Value> {
        let log = self.log();
        let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.filter(|line| line["event"] == "step").collect()
    }

    /// The median of one logged field, given as a JSON pointer, over the steps after the warm-up.
    pub(super) fn median(&self, pointer: &str) -> f64 {
        let timed = self.steps().into_iter().skip(WARM_UP_STEPS);
        median(timed.filter_map(|line| line.pointer(pointer)?.as_f64()))
    }

    pub(super) fn id(&self) -> u32 {
        self.process.id()
    }
}

/// Prints `figures` and this process's peak memory as JSON, as the scripts in xtask/peers do.
pub(super) fn print_figures(mut figures: Value) {
    figures["peak_mib"] = resident_mib(std::process::id(), "VmHWM").into();
    println!("{figures}");
}

/// A process's resident memory in MiB. `field` is `VmHWM` for the peak, or `VmRSS` for the current size.
pub(super) fn resident_mib(process: u32, field: &str) -> f64 {
    let text = proc_field(&format!("{process}/status"), field);
    let kib = text.and_then(|text| text.strip_suffix(" kB")?.parse::<f64>().ok());
    kib.unwrap_or(f64::NAN) / 1024.0
}

/// A field of a file of `name: value` lines under `/proc`.
pub(super) fn proc_field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{file}")).ok()?;
    let value =
        text.lines().find_map(|line| line.strip_prefix(name)?.trim_start().strip_prefix(':'))?;
    Some(value.trim().to_owned())
}
