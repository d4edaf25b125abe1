//! The time of a step of each preset, beside PyTorch's on the same card.

use std::{fs, path::Path, process::Command, time::Instant};

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use consort_dist::Solo;
use consort_models::Targets;
use consort_ops::{Precision, Tape, gpu};
use consort_recipes::{
    config::{self, Layer},
    separation::{Config, Model},
};
use consort_train::Accumulator;
use serde_json::Value;

use super::Setup;

const PRESETS: [&str; 5] = ["mdx23c", "htdemucs", "bs_roformer", "mel_band_roformer", "scnet"];
const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::Tf32, Precision::Bf16];
const SETTINGS: [&str; 3] =
    ["stems.names=vocals,bass,drums,other", "batch.global=2", "batch.micro=2"];
const WARM_UP_STEPS: usize = 2;
const TIMED_STEPS: usize = 5;

pub(super) fn measure(setup: &Setup, scratch: &Path) -> Result<()> {
    let device = setup.device()?;
    let (presets, mut lines, mut peer) = (
        if setup.stand_in { &["small"][..] } else { &PRESETS },
        Vec::new(),
        Command::new(&setup.python),
    );
    let script = scratch.join("gpu_step.py");
    fs::write(&script, include_str!("../../peers/gpu_step.py"))?;
    peer.arg(script).args([WARM_UP_STEPS, TIMED_STEPS].map(|steps| steps.to_string()));
    for preset in presets {
        let config =
            Config::for_training(&[config::preset(preset)?, Layer::assignments(&SETTINGS)?])?
                .into_config();
        let (model, yaml) = (Model::new(&config, &device)?, scratch.join(format!("{preset}.yaml")));
        fs::write(&yaml, config.to_msst()?)?;
        peer.arg(crate::peer::upstream_type(&yaml)?).arg(yaml);
        for precision in PRECISIONS.into_iter().filter(|it| it.is_native(&device)) {
            lines.push((format!("{preset} {precision}"), time(&model, precision, &device)));
        }
    }

    // Asking gives the memory back, for PyTorch to use.
    gpu::memory(&device);
    let theirs = peer_figures(&mut peer).unwrap_or_else(|error| {
        println!("PyTorch is NOT RUN: {error:#}");
        Value::Null
    });
    println!(
        "batches of 2, four stems, Adam; the median of {TIMED_STEPS} steps, and the tensors' peak"
    );
    if let Some(version) = theirs["version"].as_str() {
        println!("PyTorch {version}");
    }
    for (name, ours) in lines {
        let show = |[secs, mib]: [f64; 2]| format!("{:7.1} ms {mib:6.0} MiB", 1e3 * secs);
        let peer = serde_json::from_value::<[f64; 2]>(theirs[&name].clone()).ok();
        let beside = match (&ours, peer, theirs[&name].as_str()) {
            (Ok(ours), Some(peer), _) => {
                let (speed, memory) = (peer[0] / ours[0], ours[1] / peer[1]);
                format!(
                    ", PyTorch {}: {speed:.2} times as fast, {memory:.2} of its memory",
                    show(peer)
                )
            }
            (_, _, Some(error)) => format!(", PyTorch: {error}"),
            _ => String::new(),
        };
        match ours {
            Err(error) if gpu::is_out_of_memory(&*error) => {
                println!("{name:<23} does not fit{beside}")
            }
            ours => println!("{name:<23} Consort {}{beside}", show(ours.context(name.clone())?)),
        }
    }
    Ok(())
}

/// The seconds of a step and the peak in MiB.
fn time(model: &Model, precision: Precision, device: &Device) -> Result<[f64; 2]> {
    let (config, parameters, mut rng) =
        (model.config(), model.network().parameters(), fastrand::Rng::with_seed(0));
    let dims = [
        config.batch.global,
        config.targets().len(),
        config.audio.channels,
        config.audio.chunk_size,
    ];
    let noise = (0..dims.iter().product()).map(|_| 0.35 * (rng.f32() - 0.5));
    let stems = Tensor::from_vec(noise.collect(), &dims, &Device::Cpu)?;
    let (mixture, stems) = (stems.sum(1)?.to_device(device)?, stems.to_device(device)?);
    let (mut optimizer, mut secs) = (config.trainer.optimizer.build(parameters)?, Vec::new());
    for step in 0..WARM_UP_STEPS + TIMED_STEPS {
        if step == 1 {
            gpu::memory(device);
        }
        let (began, keys) = (Instant::now(), Vec::from_iter((0..dims[0]).map(|_| rng.u64(..))));
        let input = Tape::recording().with_examples(&keys).trace(&mixture)?;
        let estimate = precision.scope(|| model.network().forward(&input))?;
        let loss = model.loss(&estimate, Targets::from(&stems).with_mixture(&mixture))?;
        drop(estimate);
        let reduced = Accumulator::new().reduce(Some(loss.into()), parameters, &Solo, None)?;
        optimizer.step(
            reduced.gradients.context("a step is not finite")?,
            config.trainer.optimizer.lr,
        )?;
        device.synchronize()?;
        secs.push(began.elapsed().as_secs_f64());
    }
    secs[WARM_UP_STEPS..].sort_by(f64::total_cmp);
    let peak = gpu::memory(device).map_or(f64::NAN, |memory| memory.peak as f64);
    Ok([secs[WARM_UP_STEPS + TIMED_STEPS / 2], peak / f64::from(1 << 20)])
}

fn peer_figures(peer: &mut Command) -> Result<Value> {
    let output = peer.output().context("Python cannot be started")?;
    let complaint =
        || String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default().to_owned();
    serde_json::from_slice(&output.stdout).ok().with_context(complaint)
}
