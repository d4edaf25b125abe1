//! The "peer" that Consort is compared with: PyTorch and MSST, in their own Python environment.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use consort_recipes::{config::Layer, separation::Config};

use crate::consort::{output_of, workspace};

#[derive(clap::Args)]
pub(crate) struct Peer {
    /// The folder that holds bench/ and peer/ [default: `shared` beside the checkout]
    #[arg(long)]
    shared: Option<PathBuf>,
    /// The Python environment with PyTorch and MSST; installed if missing, about 6 GB [default: target/peer]
    #[arg(long)]
    peer: Option<PathBuf>,
}

impl Peer {
    pub(crate) fn shared(&self) -> PathBuf {
        self.shared.clone().unwrap_or_else(|| workspace().join("../shared"))
    }

    /// One of the environment's programs, such as `python`.
    pub(crate) fn program(&self, name: &str) -> Result<Command> {
        let peer = self.peer.clone().unwrap_or_else(|| workspace().join("target/peer"));
        if !peer.join("bin/msst").exists() {
            let setup = self.shared().join("peer/setup");
            ensure!(setup.is_file(), "{} is missing; give --shared DIR", setup.display());
            eprintln!("installing PyTorch and MSST in {}", peer.display());
            output_of(Command::new("bash").arg(setup).arg(&peer))?;
        }
        Ok(Command::new(peer.join("bin").join(name)))
    }

    /// Installs what a model type needs besides MSST. Mamba's GPU kernels are left out, since on_cpu.py replaces them.
    pub(crate) fn install_for(&self, model_type: &str) -> Result<()> {
        if model_type == "bs_mamba2" {
            let mut pip = self.program("pip")?;
            pip.args(["install", "--quiet", "--no-deps", "--no-build-isolation", "mamba-ssm"]);
            output_of(
                pip.envs([("MAMBA_FORCE_BUILD", "TRUE"), ("MAMBA_SKIP_CUDA_BUILD", "TRUE")]),
            )?;
        }
        Ok(())
    }
}

/// MSST's `model_type` for a config. MSST calls both kinds of Demucs `htdemucs`.
pub(crate) fn upstream_type(yaml: &Path) -> Result<String> {
    let resolved = Config::for_inference(&[Layer::file(yaml)?])?;
    let name = resolved.settings()["model.type"].value.as_str().context("no model.type")?;
    Ok(name.replace("hdemucs", "htdemucs"))
}
