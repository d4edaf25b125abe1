//! Converting recordings to another speaker's voice with kNN-VC, or passing them through a mel vocoder.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use candle_core::{Device, Tensor};
use consort_data::{
    AudioFormat, FeatureStore, FileType, IndexedFile, Output, Outputs, Provenance, Spool,
};
use consort_dist::{Collective, Solo};
use consort_job::{Error, Result, Trained, progress::Watch};
use consort_ops::Tape;
use consort_train::gather;
use ndarray::aview1;

use super::{
    Config, ConversionConfig, Encoder, InputKind, Model, Voice,
    encoder::{ENCODER, FORMAT},
    filling,
    loudness::Meter,
    prematch, storing,
};
use crate::{
    bulk::{self, Job, Source},
    inputs::recordings,
};

type Alive<'a> = &'a mut dyn FnMut() -> Result<()>;

/// Converts the speech in `sources` to the voice of `targets`, which are feature stores, recordings, folders or lists.
/// A mel vocoder takes no targets, and turns each source's spectrogram back into audio.
///
/// For one source file, `out` is an audio file, and the ranks share the matching. Otherwise it is a folder, and they
/// share the files. `on_written` is called for each. One that is there already, from the same inputs, is skipped.
pub fn convert(
    (config, vocoder): (&Config, &Trained),
    [sources, targets]: [&[PathBuf]; 2],
    (out, file_type): (&Path, Option<FileType>),
    world: &dyn Collective,
    mut on_written: impl FnMut(&Path),
) -> Result<()> {
    world.announce(0, "loading the models");
    let is_single = matches!(sources, [source] if !source.is_dir());
    let file_type =
        if is_single { bulk::file_type_of(out, file_type)? } else { file_type.unwrap_or_default() };
    file_type.check(1).map_err(Error::Input)?;
    let sources =
        bulk::sources(sources, out, |relative| relative.with_extension(file_type.extension()))?;
    let (stores, others): (Vec<_>, Vec<_>) =
        targets.iter().cloned().partition(|target| FeatureStore::is_at(target));
    let (files, stores) = (
        recordings(&others)?,
        stores.iter().map(FeatureStore::open).collect::<Result<Vec<_>, _>>()?,
    );
    let device = config.runtime.device(world)?;
    let model = Model::load(config, vocoder, &device)?;
    let encoder = open_encoder(&model, vocoder.path(), !targets.is_empty())?;
    encoder
        .iter()
        .try_for_each(|encoder| stores.iter().try_for_each(|store| check_target(store, encoder)))?;

    let stored = Vec::from_iter(
        stores.iter().flat_map(|store| store.recordings()).map(|recording| &recording.source),
    );
    let inputs =
        files.iter().map(IndexedFile::path).chain(stored.iter().map(|source| &*source.path));
    let inputs = inputs.chain(sources.iter().map(|source| &*source.path)).chain([vocoder.path()]);
    let outputs = Outputs::new(config.runtime.overwrite, inputs);
    let voice = (
        filling::content_hashes(&files)?,
        Vec::from_iter(stored.iter().map(|source| (source.stamp, source.contents))),
    );
    let models = (
        bulk::digest(model.network().parameters())?,
        encoder.as_ref().map(Encoder::kind).transpose()?.map(|kind| kind.made_by),
    );
    let settings = serde_json::json!([
        env!("CARGO_PKG_VERSION"),
        models,
        voice,
        config.model,
        config.audio,
        config.conversion
    ]);
    let settings = format!("{settings} {file_type:?}");
    let claim = |source: &Source| {
        let provenance =
            Provenance::new("convert").contents([&source.path]).places(targets).settings(&settings);
        let path = if is_single { out.into() } else { out.join(&source.name) };
        Ok(Job { output: outputs.claim(path, &provenance)?, cost: source.cost() })
    };
    let jobs = sources.iter().map(claim).collect::<Result<Vec<_>>>()?;

    let unfinished = jobs.iter().find(|job| !job.output.is_up_to_date());
    let target = encoder.zip(unfinished).map(|(encoder, job)| {
        Target::open(encoder, (stores, &files), (config, &job.output), world)
    });
    let converter = Converter { model, target: target.transpose()?, file_type };
    if is_single && unfinished.is_some() {
        let (file, mut watch) = (IndexedFile::open(&sources[0].path)?, Watch::new(world));
        converter.convert(&file, &jobs[0].output, world, &mut || watch.at("converting", 0, 1))?;
        watch.done();
        gather(world, &())?;
        jobs.iter().filter(|_| world.rank() == 0).for_each(|job| on_written(job.output.path()));
        return Ok(());
    }
    let convert = |index: usize, progress: &mut dyn FnMut(f64) -> Result<()>| {
        converter.convert(
            &IndexedFile::open(&sources[index].path)?,
            &jobs[index].output,
            &Solo,
            &mut || progress(0.0),
        )
    };
    bulk::run(("converting", "recordings"), &jobs, world, convert, on_written)?.verdict()
}

/// The voice to convert to, and the encoder of its frames.
struct Target {
    encoder: Encoder,
    voice: Voice,
    /// The store of the voice's recordings, which is deleted with this value.
    _scratch: Option<tempfile::TempDir>,
}

impl Target {
    fn open(
        encoder: Encoder,
        (mut stores, files): (Vec<FeatureStore>, &[IndexedFile]),
        (config, output): (&Config, &Output),
        world: &dyn Collective,
    ) -> Result<Self> {
        // The temporary store goes beside an output, where all ranks can see it.
        let folder = output.folder()?;
        let scratch = (world.rank() == 0 && !files.is_empty())
            .then(|| tempfile::Builder::new().prefix(".consort-voice-").tempdir_in(&folder));
        let scratch = scratch.transpose().map_err(|cause| output.failed(cause))?;
        let name = scratch
            .as_ref()
            .and_then(|scratch| scratch.path().file_name()?.to_str().map(String::from));
        if let Some(name) = gather(world, &name)?.swap_remove(0) {
            let (out, level) = (folder.join(name), config.conversion.trim_level);
            let made = storing::add(&encoder, (&[], files), &out, level, &mut Watch::new(world))?;
            stores.push(FeatureStore::open(made.path)?);
        }
        let voice = Voice::new(stores)?;
        let secs = (voice.frames() * config.audio.hop_length as u64) as f64
            / f64::from(config.audio.sample_rate);
        tracing::info!("target: {} frames, {secs:.1} s", voice.frames());
        Ok(Self { encoder, voice, _scratch: scratch })
    }
}

struct Converter {
    model: Model,
    /// `None` for a mel vocoder.
    target: Option<Target>,
    file_type: FileType,
}

impl Converter {
    /// The ranks of `world` share the matching, and rank 0 writes the file.
    fn convert(
        &self,
        source: &IndexedFile,
        output: &Output,
        world: &dyn Collective,
        alive: Alive,
    ) -> Result<()> {
        let (Config { audio, conversion, .. }, mut nearest) = (self.model.config(), Vec::new());
        let mut frames = source.frames_at(audio.sample_rate) as usize / audio.hop_length;
        if let Some(Target { encoder, voice, .. }) = &self.target {
            encoder.encode_file(source, 0..source.frames_at(FORMAT.sample_rate), |queries| {
                nearest.extend(voice.nearest(queries, conversion.top_k, world, alive)?);
                Ok(())
            })?;
            frames = nearest.len();
        }
        if frames == 0 || self.target.is_none() && frames * audio.hop_length < audio.n_fft {
            return Err(Error::Input(format!(
                "{} is too short to encode",
                source.path().display()
            )));
        } else if world.rank() > 0 {
            return Ok(());
        }
        let features = |span: Range<usize>| {
            alive()?;
            match &self.target {
                Some(target) => Ok(target.voice.means(&nearest[span])),
                None => self.spectrogram(source, span),
            }
        };
        let (mut spool, mut meter) =
            (Spool::new(&output.folder()?, 1)?, Meter::new(audio.sample_rate));
        self.model.decode_in_parts(frames, features, |part| {
            meter.add(&part);
            Ok(spool.append(aview1(&part).insert_axis(ndarray::Axis(0)))?)
        })?;
        let gain = self.target.as_ref().and_then(|_| gain(&meter, conversion));
        let format = AudioFormat { sample_rate: audio.sample_rate, channels: 1 };
        let mut writer = output.audio(self.file_type, format, Some(spool.frames()))?;
        for block in spool.blocks() {
            let block = block?
                .mapv_into(|sample| gain.map_or(sample, |gain| (sample * gain).clamp(-1.0, 1.0)));
            writer.write(block.view())?;
        }
        Ok(writer.finish()?)
    }

    /// Some `frames` of the whole recording's spectrogram.
    fn spectrogram(&self, source: &IndexedFile, frames: Range<usize>) -> Result<Vec<f32>> {
        let audio = &self.model.config().audio;
        let (hop, context) = (audio.hop_length, audio.n_fft.div_ceil(audio.hop_length));
        let first = frames.start.saturating_sub(context);
        let end = ((frames.end + context) * hop).min(source.frames_at(audio.sample_rate) as usize);
        let samples =
            source.read_mono(audio.sample_rate, (first * hop) as u64, end - first * hop)?;
        let samples =
            Tape::inference().trace(&Tensor::new(samples, &Device::Cpu)?.unsqueeze(0)?)?;
        let mel = audio.mel(&Device::Cpu)?.forward(&samples)?.detach();
        Ok(mel.narrow(1, frames.start - first, frames.len())?.flatten_all()?.to_vec1()?)
    }
}

/// The encoder whose features the vocoder at `path` takes; `None` if it takes spectrograms.
fn open_encoder(model: &Model, path: &Path, has_target: bool) -> Result<Option<Encoder>> {
    let (Config { audio, input, encoder, .. }, shown) = (model.config(), path.display());
    let takes_mel =
        input.kind.map_or(input.features == Some(audio.n_mels), |kind| kind == InputKind::Mel);
    match (takes_mel, has_target) {
        (true, false) => return Ok(None),
        (false, true) => {}
        (true, true) => {
            return Err(Error::Input(format!(
                "{shown} was trained on spectrograms, so it cannot change a voice; leave out --target, or train a vocoder on a feature store"
            )));
        }
        (false, false) => {
            return Err(Error::Input(format!(
                "{shown} takes an encoder's features; give the voice to convert to as --target"
            )));
        }
    }
    let encoder = Encoder::open(encoder, model.network().parameters().device())?;
    input.made_by.iter().try_for_each(|identity| encoder.check_is(identity, path))?;
    let (kind, features) = (encoder.kind()?, input.features.unwrap_or(0));
    if features == kind.features && audio.has_frame_rate_of(kind.hop, kind.sample_rate) {
        return Ok(Some(encoder));
    }
    let [expected, given] = [
        (features, audio.hop_length, audio.sample_rate),
        (kind.features, kind.hop, kind.sample_rate),
    ]
    .map(|(features, hop, rate)| format!("{features} features every {hop} samples at {rate} Hz"));
    Err(Error::Input(format!(
        "{shown} takes {expected}, but the encoder gives {given}; give the vocoder's encoder with --encoder"
    )))
}

fn check_target(store: &FeatureStore, encoder: &Encoder) -> Result<()> {
    filling::check_rows(store)?;
    let (made_by, folder) = (&store.kind().made_by, store.folder());
    if made_by.contains_key(prematch::TOP_K) {
        tracing::warn!(
            "{} is prematched; use the store that it was made from for better results",
            folder.display()
        );
    }
    encoder.check_is(made_by.get(ENCODER).map_or("unknown", String::as_str), folder)
}

/// The gain that brings the output to `config.lufs` without clipping; `None` leaves the level unchanged.
fn gain(meter: &Meter, config: &ConversionConfig) -> Option<f32> {
    if !config.normalize {
        return None;
    }
    let Some(found) = meter.loudness() else {
        tracing::warn!(
            "the output is too short or too quiet to measure its loudness, so it is not normalised"
        );
        return None;
    };
    let gain_db = (config.lufs - found).min(-20.0 * f64::from(meter.peak).log10());
    if gain_db < config.lufs - found {
        tracing::info!("loudness: {:.1} LUFS, since {} would clip", found + gain_db, config.lufs);
    }
    Some(10f64.powf(gain_db / 20.0) as f32)
}
