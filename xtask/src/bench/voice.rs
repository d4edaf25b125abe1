//! Benchmarks kNN-VC's matching and its vocoder's training against the same methods in PyTorch.

use std::{fs, path::Path, process::Command, time::Instant};

use anyhow::Result;
use consort_data::{FeatureKind, FeatureSource, FeatureStore, write_wav};
use consort_dist::Solo;
use consort_recipes::{
    config::{Layer, Schema},
    voice::{Vocoding, Voice},
};
use ndarray::Array2;
use serde_json::json;

use super::{
    Options,
    run::{Run, TIMED_STEPS, print_figures},
    step::{Figures, figures_of},
};
use crate::consort::Binary;

const FEATURES: usize = 1024;
const HOP: usize = 320;
const QUERIES: usize = 500;
const NEIGHBOURS: usize = 4;
/// Feature frames in a recording of 10 s.
const FRAMES: usize = 500;
/// A vocoder whose steps are so short that any wait for data would show.
const SMALL: &str =
    "model.hifi_dim=64 model.upsample_initial_channel=32 model.discriminator_channels=32";

pub(super) fn matching(options: &Options) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let [queries, small, large] = [("queries", 1), ("small", 100), ("large", 1000)]
        .map(|(name, count)| store(&scratch.path().join(name), [count, FRAMES], false));
    let (queries, small, large) = (queries?, small?, large?);
    let [ours, theirs] = ["ours", "theirs"].map(|it| scratch.path().join(it));
    let time = |pool: &Path| options.time_task("time-matching", &[&queries, pool, &ours]);
    let [secs, mib, their_secs, their_mib, small_secs, small_mib] = options.alternate(|| {
        let ([small_secs, small_mib], [secs, mib]) = (time(&small)?, time(&large)?);
        let rows = [&queries, &large].map(|it| it.join("shard-0.f32"));
        let [their_secs, their_mib] = figures_of(peer("match", options)?.args(rows).arg(&theirs))?;
        Ok([secs, mib, their_secs, their_mib, small_secs, small_mib])
    })?;
    Figures([secs, mib, their_secs, their_mib]).show("matching");
    let [ours, theirs] = [ours, theirs]
        .map(|it| anyhow::Ok(serde_json::from_slice::<Vec<Vec<u64>>>(&fs::read(it)?)?));
    let same = ours?
        .iter()
        .zip(&theirs?)
        .filter(|(ours, theirs)| theirs.iter().all(|it| ours.contains(it)))
        .count();
    println!("  {same} of {QUERIES} frames have the same {NEIGHBOURS} neighbours");
    println!(
        "  a tenth of the store: {small_secs:.3} s and {small_mib:.0} MiB; the whole store takes {:.1} times as long",
        secs / small_secs
    );
    Ok(())
}

/// Prints the time of matching and writes the neighbours to `out`, as `knn_vc.py match` does.
pub(crate) fn time_matching([queries, pool, out]: [&Path; 3], settings: &[String]) -> Result<()> {
    let runtime = Vocoding.for_training(&[Layer::assignments(settings)?])?.into_config().runtime;
    let queries =
        Vec::from_iter(FeatureStore::open(queries)?.runs(0..u64::MAX).flat_map(|it| it.1).copied());
    let began = Instant::now();
    let voice = Voice::new(vec![FeatureStore::open(pool)?])?;
    let nearest =
        runtime.run(&Solo, || voice.nearest(&queries, NEIGHBOURS, &Solo, &mut || Ok(())))?;
    std::hint::black_box(voice.means(&nearest));
    print_figures(serde_json::json!({ "seconds": began.elapsed().as_secs_f64() }));
    Ok(fs::write(out, json!(nearest).to_string())?)
}

pub(super) fn training(binary: &Binary, config: &Path, options: &Options) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let short = store(&scratch.path().join("short"), [1000, 50], true)?;
    let long = store(&scratch.path().join("long"), [5, 10_000], true)?;
    let valid = store(&scratch.path().join("valid"), [24, 100], true)?;
    let run = |data: &Path, settings: &str| {
        Run::start(binary, config, Some(data), options, settings)?.watch(|_| ())
    };
    let batch = options.batch.map_or_else(
        || anyhow::Ok(Vocoding.for_training(&[Layer::file(config)?])?.into_config().batch.global),
        Ok,
    )?;
    let steps = options.alternate(|| {
        let ours = run(&short, &format!("batch.global={batch}"))?;
        let [secs, their_mib] = figures_of(
            peer("step", options)?.arg(config).args([batch, TIMED_STEPS].map(|it| it.to_string())),
        )?;
        Ok([ours.median("/seconds"), ours.peak_mib, secs, their_mib])
    })?;
    Figures(steps).show("step");

    let [short_secs, long_secs, on_one, on_two] = options.alternate(|| {
        let mean_step = |data| {
            let steps = run(data, &format!("{SMALL} batch.global=16 train.steps=12"))?.steps();
            anyhow::Ok(steps.iter().skip(2).filter_map(|it| it["seconds"].as_f64()).sum::<f64>() / 10.0)
        };
        let validation = |ranks: usize| {
            let settings = format!("batch.global=2 runtime.threads=1 dist.devices={ranks} validation.every=1 train.steps=4");
            let sizes = format!("{SMALL} model.upsample_initial_channel=128 data.valid={}", valid.display());
            anyhow::Ok(run(&short, &format!("{settings} {sizes}"))?.median("/time/validation"))
        };
        Ok([mean_step(&short)?, mean_step(&long)?, validation(1)?, validation(2)?])
    })?;
    println!(
        "  a small model's step: {short_secs:.3} s on 1,000 files of 1 s, {long_secs:.3} s on 5 of 200 s"
    );
    println!(
        "  validation: {on_one:.2} s on one rank, {on_two:.2} s on two, {:.2} of the time",
        on_two / on_one
    );
    Ok(())
}

/// Writes a store of random features: `count` recordings of `frames` frames, with noise as audio if `has_audio`.
fn store(
    folder: &Path,
    [count, frames]: [usize; 2],
    has_audio: bool,
) -> Result<std::path::PathBuf> {
    let mut writer =
        FeatureStore::create(folder, &FeatureKind::new(FEATURES, 16_000, HOP))?.writer(0)?;
    let mut random = fastrand::Rng::with_seed(count as u64);
    for index in 0..count {
        let (path, samples) = (folder.join(format!("{index:04}.wav")), frames * HOP);
        if has_audio {
            let noise = Array2::from_shape_simple_fn((1, samples), || 0.2 * (random.f32() - 0.5));
            write_wav(&path, noise.view(), 16_000)?;
        }
        writer.append(&Vec::from_iter((0..frames * FEATURES).map(|_| random.f32() - 0.5)))?;
        writer.finish(FeatureSource::new(path, 0, samples as u64))?;
    }
    writer.commit()?;
    Ok(folder.into())
}

fn peer(job: &str, options: &Options) -> Result<Command> {
    let mut python = options.script("knn_vc.py")?;
    python.args([job, &options.threads.to_string()]);
    Ok(python)
}
