//! Counts a step's launches, memory traffic and peak memory for each full-size model, on fake NVIDIA libraries.

use std::{
    env,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use consort_ops::gpu;
use serde_json::json;

use super::{
    bundle,
    counts::Counts,
    speed::show_slowest,
    workload::{Workload, names},
};

/// Limits on a step's launches, GB moved and peak GiB. Counts are deterministic, so the limits hold on any machine.
const LIMITS: &str = include_str!("limits.json");
/// A count takes one core, and the memory of its model's weights.
const AT_ONCE: usize = 2;

/// Installs the fake libraries (the stand-ins), and counts each model's step in a process that loads them.
pub(crate) fn count_all(json: bool) -> Result<()> {
    let folder = xtask_launcher::build_folder()?.join("gpu-check/stand-in");
    bundle::install_stand_ins(&folder)?;
    let cache = tempfile::tempdir()?;
    let start = |name: &&str| {
        let mut command = Command::new(env::current_exe()?);
        command.args(["gpu-count", name]).args(json.then_some("--json"));
        command.env("LD_LIBRARY_PATH", &folder).env("XDG_CACHE_HOME", cache.path());
        command.envs([("STAND_IN_DRY", "1"), ("STAND_IN_MEMORY_MIB", "1000000")]);
        command.stdout(Stdio::piped()).spawn()
    };
    let mut failed = Vec::new();
    for group in Vec::from_iter(names()).chunks(AT_ONCE) {
        for (&name, child) in group.iter().zip(Vec::from_iter(group.iter().map(start))) {
            let output = child?.wait_with_output()?;
            print!("{}", String::from_utf8_lossy(&output.stdout));
            failed.extend((!output.status.success()).then_some(name));
        }
    }
    ensure!(failed.is_empty(), "counting failed for {}", failed.join(", "));
    Ok(())
}

/// Counts the second step, since the first also builds lookup tables and the optimizer's state.
pub(crate) fn count_one(name: &str, json: bool) -> Result<()> {
    let (device, now) = (gpu::open(0)?, || Counts::now().context("launches are not counted"));
    let mut workload = Workload::new(name, &device)?;
    // A dry run computes nothing, so `unchecked` skips the kernels' self-check against the CPU, which would fail.
    gpu::unchecked(|| workload.step())?;
    gpu::memory(&device);
    let before = now()?;
    gpu::unchecked(|| workload.step())?;
    let queued = now()?.since(before);
    // Bytes are counted when the queued work runs, and `gpu::memory` waits for that work.
    let peak_gib = gpu::memory(&device).context("cannot read the GPU's memory use")?.peak as f64
        / f64::from(1 << 30);
    let bytes =
        now()?.since(before).bytes_moved.context("only the stand-in libraries count bytes")?;
    let [gigabytes, peak_gib] =
        [bytes as f64 / 1e9, peak_gib].map(|value| (100.0 * value).round() / 100.0);
    let (launches, waits) = (queued.launches, queued.host_waits);
    let record = json!({
        "name": name, "launches": launches, "gigabytes_moved": gigabytes, "peak_gib": peak_gib, "host_waits": waits,
    });
    if json {
        println!("{record}");
    } else {
        println!(
            "{name:<18} {launches:5} launches, {gigabytes:6.1} GB moved, {peak_gib:5.1} GiB at the peak, host waits: {waits}"
        );
        gpu::unchecked(|| show_slowest(&mut workload))?;
    }
    ensure!(waits == 1, "a step must wait for the GPU exactly once");
    for (count, limit) in
        LIMITS.parse::<serde_json::Value>()?[name].as_object().into_iter().flatten()
    {
        ensure!(
            record[count].as_f64().zip(limit.as_f64()).is_some_and(|(found, most)| found <= most),
            "{count} exceeds its limit of {limit}"
        );
    }
    Ok(())
}
