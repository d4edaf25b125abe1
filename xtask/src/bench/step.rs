//! A training step beside MSST's on PyTorch.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{
    Options,
    run::{Run, TIMED_STEPS},
};
use crate::consort::{Binary, output_of};

const AVX2_ONLY: [(&str, &str); 3] = [
    ("ATEN_CPU_CAPABILITY", "avx2"),
    ("ONEDNN_MAX_CPU_ISA", "AVX2"),
    ("MKL_ENABLE_INSTRUCTIONS", "AVX2"),
];

pub(super) fn compare(binary: &Binary, config: &Path, options: &Options) -> Result<()> {
    let [our_step, our_peak, their_step, their_peak] = options.in_turns(|| {
        let (mut run, mut peak_mib) = (Run::start(binary, config, options, "")?, f64::NAN);
        run.watch(|run| peak_mib = peak_mib.max(run.resident_mib("VmHWM")))?;
        let [their_step, their_peak] = measure_peer(config, options)?;
        Ok([run.typical("/seconds"), peak_mib, their_step, their_peak])
    })?;
    let (time, memory) = (our_step / their_step, our_peak / their_peak);
    println!("  {} threads each, median of {} rounds", options.threads, options.rounds);
    println!(
        "  step:   Consort {our_step:.3} s, PyTorch {their_step:.3} s, ratio {time:.2} ({:.2} times as fast)",
        1.0 / time
    );
    println!("  memory: Consort {our_peak:.0} MiB, PyTorch {their_peak:.0} MiB, ratio {memory:.2}");
    Ok(())
}

fn measure_peer(config: &Path, options: &Options) -> Result<[f64; 2]> {
    let mut python = options.python()?;
    python.arg(options.shared().join("peer/peer.py")).args(["step", "mdx23c"]).arg(config);
    python.args([format!("--threads={}", options.threads), format!("--steps={TIMED_STEPS}")]);
    let output = output_of(python.envs(AVX2_ONLY.into_iter().filter(|_| options.avx2)))?;
    let result: Value = serde_json::from_str(&output).context("the peer printed no JSON")?;
    let number =
        |key: &str| result[key].as_f64().with_context(|| format!("the peer gave no `{key}`"));
    Ok([number("seconds")?, number("peak_mib")?])
}
