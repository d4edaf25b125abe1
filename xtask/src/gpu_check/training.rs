//! Training on the GPU against training on the CPU.

use std::fs;

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use consort_dist::Solo;
use consort_models::FAMILIES;
use consort_ops::{Precision, gpu};

use super::{
    Findings,
    runs::{On, Outcome, Runs, compare, train},
    workload::with_presets,
};

/// The relative tolerance of a loss in f32. It is looser than a single op's, since rounding errors grow over the steps.
pub(super) const EXACT_BOUND: f64 = 1e-3;
const ROUNDED_BOUND: f64 = 3e-2;
/// The SDR tolerance in dB, as a multiple of the loss tolerance.
const SDR_SCALE: f64 = 20.0;

/// Each precision that the device supports, with the relative tolerance of a loss at that precision.
pub(super) fn bounds(device: &Device) -> impl Iterator<Item = (Precision, f64)> {
    let rounded = [Precision::Bf16, Precision::Tf32].map(|it| (it, ROUNDED_BOUND));
    [(Precision::F32, EXACT_BOUND)].into_iter().chain(rounded).filter(|it| it.0.is_native(device))
}

pub(super) fn families(runs: &Runs) -> Result<()> {
    let (mut findings, device) = (Findings::default(), gpu::open(0)?);
    let steps = if runs.setup.short { "train.steps=3" } else { "" };
    for family in FAMILIES.iter().map(|family| family.name) {
        let expected = runs.train(family, On::Cpu, steps)?;
        for (precision, bound) in runs.setup.cases(bounds(&device), 1) {
            let found =
                runs.train(family, On::Gpu, &format!("{steps} train.precision={precision}"));
            findings.add(
                &format!("{family} {precision}"),
                found.and_then(|it| verify(&it, &expected, bound, 1)),
            );
        }
    }
    findings.finish()
}

pub(super) fn options(runs: &Runs) -> Result<()> {
    let losses = "l1 multistft spec_rmse spec_masked log_wmse multi_l1_snr_db relative_magnitude fullness_penalty bleedless_penalty";
    let losses = losses.split(' ').map(|name| ("mdx23c", format!("loss.names={name}")));
    // The learning rates are high enough that a wrong update would show in the next loss.
    let optimizers = [
        "adamw",
        "sgd optimizer.lr=1",
        "radam optimizer.lr=1",
        "rmsprop",
        "muon",
        "prodigy optimizer.lr=1 optimizer.d0=0.001",
    ];
    let optimizers = optimizers.map(|name| ("mdx23c", format!("optimizer.name={name}")));
    let others = [
        ("mdx23c", "loss.group=4"),
        ("mdx23c", "loss.coarse=false"),
        ("mdx23c", "model.norm=BatchNorm"),
        ("mdx23c", "ema.decay=0.9"),
        ("bs_roformer", "batch.recompute=true"),
        ("bs_roformer", "model.linear_transformer_depth=1"),
        ("bs_roformer", "model.use_pope=true"),
        ("apollo", "adversarial.enable=true train.steps=3 batch.global=2"),
    ];
    let mut findings = Findings::default();
    let cases = losses.chain(optimizers).chain(others.map(|it| (it.0, it.1.into())));
    for (family, settings) in cases.step_by(if runs.setup.short { 4 } else { 1 }) {
        let run = |on| runs.train(family, on, &format!("train.steps=4 {settings}"));
        // A step copies from the GPU to the host once. Prodigy adds a copy, of the two sums that set its step size.
        let waits = 1 + u64::from(settings.contains("prodigy"));
        // The discriminators have a step of their own.
        let waits = waits + u64::from(settings.contains("adversarial"));
        // With `loss.group`, the errors of both micro-batches are copied to the host to be sorted.
        let waits = waits + 2 * u64::from(settings.contains("loss.group"));
        let outcome = run(On::Cpu).and_then(|it| verify(&run(On::Gpu)?, &it, EXACT_BOUND, waits));
        findings.add(settings.split(' ').next().unwrap_or_default(), outcome);
    }
    findings.finish()
}

fn verify(found: &Outcome, expected: &Outcome, bound: f64, waits: u64) -> Result<String> {
    let mut detail = compare(&found.losses, &expected.losses, bound)?;
    let scores = found.scores.get("sdr").zip(expected.scores.get("sdr"));
    let (sdr, on_cpu) = scores.context("a run was not validated")?;
    ensure!(
        (sdr - on_cpu).abs() <= SDR_SCALE * bound,
        "SDR {sdr:.3} dB, but {on_cpu:.3} on the CPU"
    );
    detail += &format!(", SDR within {:.4} dB", (sdr - on_cpu).abs());
    if let Some(counts) = found.counts {
        detail += &format!("; {}", counts.require_waits(waits)?);
    }
    Ok(detail)
}

pub(super) fn checkpoints(runs: &Runs) -> Result<()> {
    let mut findings = Findings::default();
    for family in runs.setup.cases(with_presets(), 1) {
        // Trains six steps, resuming on each of `devices` in turn for an equal share. Returns the losses and weights.
        let run = |devices: &[On]| -> Result<_> {
            let (folder, mut losses) = (runs.new_folder(), Vec::new());
            for (&on, part) in devices.iter().zip(1..) {
                let settings = format!(
                    "ema.decay=0.9 validation.every=3 train.steps={}",
                    6 * part / devices.len()
                );
                losses.extend(
                    train(&*runs.config(family, on, &settings)?, &folder, &Solo, |_| {})?.losses,
                );
            }
            Ok((losses, fs::read(folder.join("checkpoints/step-6/model.safetensors"))?))
        };
        let (losses, weights) = run(&[On::Gpu])?;
        let resumed = run(&[On::Gpu, On::Gpu]).and_then(|found| {
            ensure!(found.1 == weights, "the weights differ from an unbroken run's");
            Ok("the same weights to the bit".into())
        });
        findings.add(&format!("{family} resumed"), resumed);
        for (way, devices) in
            [("GPU to CPU", [On::Gpu, On::Cpu]), ("CPU to GPU", [On::Cpu, On::Gpu])]
        {
            let outcome = run(&devices).and_then(|found| compare(&found.0, &losses, EXACT_BOUND));
            findings.add(&format!("{family} {way}"), outcome);
        }
    }
    findings.finish()
}
