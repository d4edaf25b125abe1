//! Speaking a recording in another voice.

use std::path::{Path, PathBuf};

use consort_data::{FeatureStore, IndexedFile, write_wav};
use consort_dist::Collective;
use consort_train::gather;
use ndarray::aview1;

use super::{
    Config, ConversionConfig, Encoder, InputKind, Model, Voice,
    encoder::{ENCODER, FORMAT},
    loudness, prematch, storing,
};
use crate::{Error, Result, Trained, inputs::recordings, watch::Watch};

/// Writes to the WAV file `out` what `source` says, in the voice of `targets`: feature stores, or
/// recordings with their folders and lists. All ranks share the encoding of those and the matching.
pub fn convert(
    config: &Config,
    vocoder: &Trained,
    source: &Path,
    targets: &[PathBuf],
    out: &Path,
    world: &dyn Collective,
) -> Result<()> {
    world.announce(0, "loading the models");
    let (stores, others): (Vec<_>, Vec<_>) =
        targets.iter().cloned().partition(|it| FeatureStore::is_at(it));
    let (source, files) = (IndexedFile::open(source)?, recordings(&others)?);
    let folder = prepare(out, files.iter().chain([&source]))?;
    let device = config.runtime.device(world)?;
    let model = Model::load(config, vocoder, &device)?;
    if config.input.kind == Some(InputKind::Mel) {
        let path = vocoder.path().display();
        return Err(Error::Input(format!(
            "{path} has learnt from spectrograms; train one on a feature store"
        )));
    }
    let encoder = Encoder::open(&config.encoder, &device)?;
    check_fit(&encoder, &model, vocoder.path())?;
    let mut stores =
        stores.iter().map(|it| open_target(it, &encoder)).collect::<Result<Vec<_>>>()?;

    let mut watch = Watch::new(world);
    // Beside the result, where all ranks see it.
    let scratch = (world.rank() == 0 && !files.is_empty())
        .then(|| tempfile::Builder::new().prefix(".voice-").tempdir_in(&folder));
    let scratch = scratch
        .transpose()
        .map_err(|it| Error::Input(format!("cannot write in {}: {it}", folder.display())))?;
    if let Some(name) = gather(
        world,
        &scratch.as_ref().and_then(|it| it.path().file_name()?.to_str().map(String::from)),
    )?
    .swap_remove(0)
    {
        let made = storing::add(
            &encoder,
            &files,
            &folder.join(name),
            config.conversion.trim_level,
            &mut watch,
        )?;
        stores.push(FeatureStore::open(made.path)?);
    }
    let (voice, hop, mut nearest) =
        (Voice::new(stores)?, config.audio.hop_length as u64, Vec::new());
    let (secs, samples) = (
        (voice.frames() * hop) as f64 / f64::from(FORMAT.sample_rate),
        source.frames_at(FORMAT.sample_rate),
    );
    tracing::info!("target: {} frames, {secs:.1} s", voice.frames());
    encoder.encode_file(&source, 0..samples, |queries| {
        let done = nearest.len() as u64;
        let mut alive = || watch.at("matching frames", done, samples / hop);
        nearest.extend(voice.nearest(queries, config.conversion.top_k, world, &mut alive)?);
        Ok(())
    })?;
    watch.done();
    if nearest.is_empty() {
        return Err(Error::Input(format!("{} is too short for a frame", source.path().display())));
    } else if world.rank() == 0 {
        let mut audio = model.decode(nearest.len(), |frames| {
            watch.at("decoding frames", frames.start as u64, nearest.len() as u64)?;
            Ok(voice.means(&nearest[frames]))
        })?;
        watch.done();
        set_level(&mut audio, &config.conversion);
        write_wav(out, aview1(&audio).insert_axis(ndarray::Axis(0)), FORMAT.sample_rate)?;
    }
    Ok(gather(world, &()).map(drop)?)
}

/// Makes the folder of `out`, and returns it.
fn prepare<'a>(out: &Path, mut inputs: impl Iterator<Item = &'a IndexedFile>) -> Result<PathBuf> {
    let refused =
        |problem: &str| Error::Input(format!("cannot write {}: {problem}", out.display()));
    if out.extension().is_none_or(|it| !it.eq_ignore_ascii_case("wav")) {
        return Err(refused("it would be a WAV file; end its name in .wav"));
    } else if out
        .canonicalize()
        .is_ok_and(|out| inputs.any(|it| it.path().canonicalize().is_ok_and(|it| it == out)))
    {
        return Err(refused("it is one of the inputs; choose another --out"));
    }
    let folder = Path::new(".").join(out).with_file_name("");
    std::fs::create_dir_all(&folder).map(|()| folder).map_err(|error| refused(&error.to_string()))
}

fn check_fit(encoder: &Encoder, model: &Model, path: &Path) -> Result<()> {
    let (Config { audio, input, .. }, kind) = (model.config(), encoder.kind()?);
    input.made_by.iter().try_for_each(|identity| encoder.check_is(identity, path))?;
    let [taken, given] = [
        (input.features.unwrap_or(0), audio.hop_length, audio.sample_rate),
        (kind.features, kind.hop, kind.sample_rate),
    ]
    .map(|(features, hop, rate)| format!("{features} features every {hop} samples at {rate} Hz"));
    match taken == given {
        true => Ok(()),
        false => Err(Error::Input(format!(
            "{} takes {taken}, but the encoder gives {given}; give its own with --encoder",
            path.display()
        ))),
    }
}

fn open_target(folder: &Path, encoder: &Encoder) -> Result<FeatureStore> {
    let store = FeatureStore::open(folder)?;
    let made_by = &store.kind().made_by;
    if made_by.contains_key(prematch::TOP_K) {
        tracing::warn!(
            "{} is prematched; the store that it was made from is the better target",
            folder.display()
        );
    }
    encoder.check_is(made_by.get(ENCODER).map_or("unknown", String::as_str), folder).map(|()| store)
}

fn set_level(audio: &mut [f32], config: &ConversionConfig) {
    if !config.normalize {
        return;
    }
    let Some(found) = loudness(audio, FORMAT.sample_rate) else {
        return tracing::warn!(
            "the result is too short or too quiet to have a loudness, and keeps its level"
        );
    };
    let peak_db = 20.0 * f64::from(audio.iter().fold(0f32, |peak, it| peak.max(it.abs()))).log10();
    let gain_db = (config.lufs - found).min(-peak_db);
    if gain_db < config.lufs - found {
        tracing::info!("loudness: {:.1} LUFS, since {} would clip", found + gain_db, config.lufs);
    }
    let gain = 10f64.powf(gain_db / 20.0) as f32;
    audio.iter_mut().for_each(|sample| *sample = (*sample * gain).clamp(-1.0, 1.0));
}
