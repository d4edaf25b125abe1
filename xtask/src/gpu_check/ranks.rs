//! Runs the collective tests and a training run with one rank per GPU.

#[path = "../../../crates/dist/tests/dist/suite.rs"]
mod suite;

use std::fs;

use anyhow::{Result, ensure};
use consort_dist::Failure;
use consort_ops::gpu;

use super::{
    Findings, Part,
    runs::{On, Runs, compare, train},
};

const FAMILY: &str = "bs_roformer";
const SHARES_GPU: &str = "GPU_CHECK_SHARES_GPU";
const LOSSES: &str = "losses-of-ranks.json";

/// How many ranks there are, and whether they must share one GPU.
fn world() -> Result<(usize, bool)> {
    let gpus = gpu::count()?;
    Ok((gpus.max(2), gpus == 1))
}

fn settings(ranks: usize) -> String {
    format!("train.steps=5 batch.global={}", 2 * ranks)
}

pub(super) fn check(runs: &Runs) -> Result<()> {
    let ((ranks, is_shared), mut findings) = (world()?, Findings::default());
    let mut job = runs.setup.command(Part::OneOfRanks, runs.scratch)?;
    if is_shared {
        println!("there is one GPU, which two ranks share as if each were on a host of its own");
        job.envs([(SHARES_GPU, "1"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
    }
    ensure!(job.status()?.success(), "the job of {ranks} ranks failed");
    let found: Vec<f64> = serde_json::from_slice(&fs::read(runs.scratch.join(LOSSES))?)?;
    let expected = runs.train(FAMILY, On::Gpu, &settings(ranks))?.losses;
    findings.add(&format!("{ranks} ranks against 1"), compare(&found, &expected, 0.0));
    findings.finish()
}

/// Runs once in the parent process, which starts the ranks, and again in each rank.
#[allow(unsafe_code)]
pub(super) fn launch(runs: &Runs) -> Result<()> {
    // NCCL refuses two ranks of one host on one GPU, so make each process look like a separate host.
    if std::env::var_os(SHARES_GPU).is_some() {
        // SAFETY: this process has started no other thread.
        unsafe { std::env::set_var("NCCL_HOSTID", std::process::id().to_string()) };
    }
    let (ranks, _) = world()?;
    let config =
        runs.config(FAMILY, On::Gpu, &format!("{} dist.devices={ranks}", settings(ranks)))?;
    Ok(consort_dist::launch(config.dist(), |world| {
        suite::suite_on(world, &config.runtime().device(world)?)?;
        if world.rank() == 0 {
            Findings::default().add("the collectives' suite", Ok(format!("on {ranks} ranks")));
        }
        let outcome = train(&*config, &runs.scratch.join("run-of-ranks"), world, |_| {});
        let losses = outcome.map_err(|error| Failure::new(format!("{error:#}")))?.losses;
        if world.rank() == 0 {
            fs::write(runs.scratch.join(LOSSES), serde_json::to_vec(&losses)?)?;
        }
        Ok(())
    })?)
}
