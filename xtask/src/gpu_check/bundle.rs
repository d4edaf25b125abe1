//! Building the folder that goes to a machine with a card.

use std::{env, fs, path::Path};

use anyhow::{Context, Result};

use crate::{
    conformance::has_model,
    consort::{build_release, cargo},
};

/// The oldest that is supported. The driver compiles Candle's kernels for any later one.
const CAPABILITY: &str = "75";

pub(super) fn build(out: &Path, cases: &Path) -> Result<()> {
    let mut build = cargo();
    build.args(["build", "--package=xtask", "--features=cuda"]);
    build.env("CUDA_COMPUTE_CAP", env::var("CUDA_COMPUTE_CAP").as_deref().unwrap_or(CAPABILITY));
    let binary =
        build_release(&mut build).context("the build needs the CUDA toolkit's nvcc on the PATH")?;

    fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    fs::copy(binary, out.join("consort-gpu-check"))?;
    fs::write(out.join("run.sh"), include_str!("run.sh"))?;
    match fs::read_dir(cases) {
        Ok(entries) => {
            for entry in entries {
                let entry = entry?;
                if entry.path().is_dir() && entry.file_name().to_str().is_some_and(has_model) {
                    copy(&entry.path(), &out.join("cases").join(entry.file_name()))?;
                }
            }
        }
        Err(error) => eprintln!("the conformance cases are left out: {}: {error}", cases.display()),
    }
    println!("Copy {} to the machine with the card, and run `sh run.sh` in it.", out.display());
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        // Not `fs::copy`, which would keep a file read-only and so fail the next time.
        return Ok(fs::write(to, fs::read(from)?)?);
    }
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(&name))
    })
}
