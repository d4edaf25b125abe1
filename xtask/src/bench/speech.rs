//! Benchmarks an F5-TTS training step and synthesis against upstream's on PyTorch.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use consort_data::{AudioFile, AudioFormat, write_wav};
use consort_dist::Solo;
use consort_job::InferencePrecision;
use consort_models::{F5, Solver, Utterance};
use consort_recipes::{
    Runtime,
    config::{Layer, Schema},
    recognition::{RecognitionConfig, Recognizer},
    speech::Speech,
};
use ndarray::Array2;

use super::{
    Options,
    run::{Run, TIMED_STEPS, print_figures},
    step::{Figures, figures_of},
};
use crate::consort::Binary;

/// The length in mel frames of each training clip, of the synthesis prompt, and of the generated speech.
const FRAMES: usize = 280;
const TOKENS: usize = 45;
const SOLVER: Solver = Solver::new(4, 2.0, -1.0);

pub(super) fn compare(binary: &Binary, config: &Path, options: &Options) -> Result<()> {
    ensure!(!options.bf16 && !options.compile, "--of speech takes neither --bf16 nor --compile");
    let (clips, audio) =
        (tempfile::tempdir()?, Speech.for_training(&[Layer::file(config)?])?.into_config().audio);
    let mut list = String::new();
    for name in ["a.wav", "b.wav"] {
        let shape = (1, (FRAMES - 1) * audio.hop_length);
        let noise = Array2::from_shape_simple_fn(shape, || 0.2 * (fastrand::f32() - 0.5));
        write_wav(clips.path().join(name), noise.view(), audio.sample_rate)?;
        list += &format!("{name}|{}\n", "x".repeat(TOKENS));
    }
    fs::write(clips.path().join("metadata.csv"), list)?;

    let settings = format!("batch.frames={} batch.passes=1 text.tokenizer=byte", 2 * FRAMES);
    let steps = options.alternate(|| {
        let run =
            Run::start(binary, config, Some(clips.path()), options, &settings)?.watch(|_| ())?;
        let [secs, mib] = peer("step", config, TIMED_STEPS, options)?;
        Ok([run.median("/seconds"), run.peak_mib, secs, mib])
    })?;
    Figures(steps).show("step");

    let syntheses = options.alternate(|| {
        let precision = format!("synthesis.precision={}", options.precision);
        let [our_secs, our_mib] =
            figures_of(options.task("time-synthesis", &[config])?.arg(precision))?;
        let [secs, mib] = peer("speak", config, SOLVER.steps, options)?;
        Ok([our_secs, our_mib, secs, mib])
    })?;
    Figures(syntheses).show("synthesis");
    Ok(())
}

/// Prints the time that an untrained model takes to synthesise its first spectrogram, as `f5.py speak` does.
pub(crate) fn time_synthesis(config: &Path, settings: &[String]) -> Result<()> {
    let layers = [Layer::file(config)?, Layer::assignments(settings)?];
    let config = Speech.for_training(&layers)?.into_config();
    let (bands, device) = (config.audio.n_mels, &Device::Cpu);
    let normal = |frames| Tensor::randn(0f32, 1.0, (frames, bands), device);
    let utterance = Utterance::new(normal(FRAMES)?, vec![1; 2 * TOKENS], normal(2 * FRAMES)?);
    let seconds = config.runtime.run(&Solo, || {
        let (model, began) = (F5::new(config.network(), bands, 256, 0, device)?, Instant::now());
        let (asked, training) = (config.synthesis.precision, config.trainer.train.precision);
        let precision = InferencePrecision::new(asked, training, model.parameters());
        precision.scope(|| model.synthesize(&[utterance], &SOLVER))?;
        anyhow::Ok(began.elapsed().as_secs_f64())
    })?;
    print_figures(serde_json::json!({ "seconds": seconds }));
    Ok(())
}

/// Prints Whisper's transcripts of `clips`, and the time that they took, for `transcripts.py`.
pub(crate) fn time_recognition(model: PathBuf, clips: &[PathBuf]) -> Result<()> {
    let mut config = RecognitionConfig::default();
    config.model = Some(model);
    let (whisper, began) = (Recognizer::open(&config, &Device::Cpu)?, Instant::now());
    let transcribe = |path: &PathBuf| {
        let file = AudioFile::open(path)?;
        let format = AudioFormat { channels: 1, ..file.format() };
        anyhow::Ok(
            whisper
                .transcribe(&Vec::from_iter(file.read_all(format)?), format.sample_rate, None)?
                .text,
        )
    };
    let texts = Runtime::default()
        .run(&Solo, || clips.iter().map(transcribe).collect::<Result<Vec<_>>>())?;
    print_figures(serde_json::json!({ "seconds": began.elapsed().as_secs_f64(), "texts": texts }));
    Ok(())
}

fn peer(job: &str, config: &Path, steps: usize, options: &Options) -> Result<[f64; 2]> {
    let sizes = [options.threads, FRAMES, TOKENS, steps].map(|number| number.to_string());
    figures_of(options.script("f5.py")?.arg(job).arg(config).args(sizes))
}
