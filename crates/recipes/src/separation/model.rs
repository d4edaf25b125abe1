//! A separator together with the config that says how to run it on songs.

use std::sync::OnceLock;

use candle_core::{DType, Device, Tensor};
use consort_data::AudioFormat;
use consort_job::{Error, InferencePrecision, Result, Trained, config::Schema, gpu_room_mib};
use consort_models::{Separator, SeparatorShape, StemWeights};
use consort_ops::gpu;
use ndarray::{Array3, ArrayView2, s};

use super::{Config, Separation, adversary::drop_discriminators, bag::Bag, streaming::SongStream};

/// A batch of this many samples, 48 s at 44.1 kHz, saturates any GPU. A larger one only uses more memory.
const FULL_BATCH_SAMPLES: usize = 1 << 21;
/// The cores that one chunk keeps busy. With more, several chunks are separated at once.
const CORES_PER_CHUNK: usize = 4;
/// The fraction of free GPU memory that a batch may use. Other programs may need the rest later.
const BATCH_SHARE: f64 = 0.5;

/// A network that separates whole songs.
pub struct Model {
    config: Config,
    network: Box<dyn Separator>,
    /// The automatic inference batch size, once it has been measured.
    full_batch: OnceLock<usize>,
}

impl Model {
    /// Builds a model with random weights seeded by `train.seed`.
    pub fn new(config: &Config, device: &Device) -> Result<Self> {
        Separation::default().check_config(config)?;
        if config.stems.names.is_empty() {
            let advice = "name the stems, as in --set stems.names=vocals,other";
            return Err(Error::Config(format!("stems.names is empty; {advice}")));
        }
        let (audio, stems) = (&config.audio, config.targets());
        let shape = SeparatorShape::new(audio.channels, stems.len(), audio.chunk_size);
        let network = config
            .model
            .settings
            .build_for(stems, shape, config.trainer.train.seed, device)
            .map_err(|error| match error.downcast() {
                Ok(error) => Error::Model(*error),
                Err(error) => Error::Config(format!("the model cannot be built: {error}")),
            })?;
        Ok(Self { config: config.clone(), network, full_batch: OnceLock::new() })
    }

    /// Builds a model and loads trained weights into it. If the weights have a head for every stem and the config
    /// has `stems.target`, only that head is loaded.
    pub fn load(config: &Config, trained: &Trained, device: &Device) -> Result<Self> {
        if !trained.members().is_empty() {
            let network = Box::new(Bag::load(config, trained, device)?);
            return Ok(Self { config: config.clone(), network, full_batch: OnceLock::new() });
        }
        let model = Self::new(config, device)?;
        let trained = model.as_own(trained.clone())?;
        let picked = model.target_of(&trained);
        if picked.is_none() {
            check_stems(&trained, config)?;
        }
        picked.unwrap_or(trained).load_into(model.network.parameters())?;
        Ok(model)
    }

    /// The weights as this model names them: with `lora.adapters` merged, without discriminators, and with their stems
    /// in the config's letter case.
    pub(super) fn as_own(&self, trained: Trained) -> Result<Trained> {
        let (mut trained, parameters) =
            (trained.with_adapters(&self.config.lora)?, self.network.parameters());
        drop_discriminators(trained.weights_mut());
        for head in
            self.network.stem_weights().iter().filter(|head| matches!(head, StemWeights::Named(_)))
        {
            for stem in self.config.targets().chunks(1) {
                // This fails for a stem that the weights lack, which loading them reports.
                let _ = head.rearrange(trained.weights_mut(), stem, stem, parameters);
            }
        }
        Ok(trained)
    }

    /// The weights with only the head of `stems.target`, if they have a head for each stem that works without the others.
    pub(super) fn target_of(&self, trained: &Trained) -> Option<Trained> {
        let (target, heads) = (self.config.stems.target.as_ref()?, self.network.stem_weights());
        // MSST's files may list only the target even if they hold all heads, so then use the config's stem names.
        let stems = stems_of(trained, &self.config).filter(|names| names.len() > 1);
        let stems = stems.as_ref().unwrap_or(&self.config.stems.names);
        let are_mixed = heads.iter().any(|head| matches!(head, StemWeights::Mixed { .. }));
        if stems.len() < 2 || !stems.contains(target) || heads.is_empty() || are_mixed {
            return None;
        }
        let (mut picked, parameters) = (trained.clone(), self.network.parameters());
        for head in heads {
            head.rearrange(picked.weights_mut(), stems, self.config.targets(), parameters).ok()?;
        }
        Some(picked)
    }

    /// Wraps the model's network in another separator, such as a LoRA wrapper.
    pub(super) fn wrapped(
        self,
        wrap: impl FnOnce(Box<dyn Separator>) -> Result<Box<dyn Separator>>,
    ) -> Result<Self> {
        Ok(Self { network: wrap(self.network)?, ..self })
    }

    pub(super) fn into_network(self) -> Box<dyn Separator> {
        self.network
    }

    /// The model's config.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The network, which takes batches of chunks rather than whole songs.
    pub fn network(&self) -> &dyn Separator {
        &*self.network
    }

    /// The device of the weights. [`Runtime::device`](crate::Runtime::device) gives the one that a config selects.
    pub fn device(&self) -> &Device {
        self.network.parameters().device()
    }

    /// Separates a song `[channels, samples]` in the model's format into `[stems, channels, samples]`.
    pub fn separate(&self, song: ArrayView2<f32>) -> Result<Array3<f32>> {
        let audio = &self.config.audio;
        if song.nrows() != audio.channels {
            let (found, expected) = (song.nrows(), audio.channels);
            return Err(Error::Input(format!("the model takes {expected} channels, not {found}")));
        }
        let mut stems = Array3::zeros((self.config.targets().len(), audio.channels, song.ncols()));
        let (mut read, mut done) = (|span| Ok(song.slice(s![.., span]).to_owned()), 0);
        SongStream::new(self, song.ncols(), &mut read)?.run(&mut read, &mut |block| {
            let end = done + block.dim().2;
            stems.slice_mut(s![.., .., done..end]).assign(&block);
            done = end;
            Ok(())
        })?;
        Ok(stems)
    }

    /// The precision for one song.
    pub(super) fn precision(&self) -> InferencePrecision {
        let Config { inference, trainer, .. } = &self.config;
        InferencePrecision::new(
            inference.precision,
            trainer.train.precision,
            self.network.parameters(),
        )
    }

    /// How many single chunks of `samples` a CPU separates at once. Each has its own forward pass, so the number changes no bit.
    pub(super) fn chunks_at_once(&self, samples: usize) -> usize {
        let most = if self.device().is_cpu() { FULL_BATCH_SAMPLES / samples } else { 1 };
        (consort_ops::split_cores() / CORES_PER_CHUNK).min(most).max(1)
    }

    /// `inference.batch_size`, or else a size that fills the GPU, measured from the memory use of one chunk.
    pub(super) fn inference_batch_size(&self) -> Result<usize> {
        let (Config { audio, inference, runtime, .. }, device) = (&self.config, self.device());
        if let Some(known) =
            Some(inference.batch_size).filter(|&size| size > 0).or(self.full_batch.get().copied())
        {
            return Ok(known);
        }
        let Some((room_mib, idle)) = gpu_room_mib(runtime, device).zip(gpu::memory(device)) else {
            return Ok(1);
        };
        let samples = inference.chunk_size.unwrap_or(audio.chunk_size);
        let silence = Tensor::zeros((1, audio.channels, samples), DType::F32, device)?;
        self.precision().scope(|| self.network.separate(&silence))?;
        let chunk_bytes =
            gpu::memory(device).map_or(0, |memory| memory.peak.saturating_sub(idle.used));
        let fitting =
            BATCH_SHARE * (room_mib * 1_048_576.0 - idle.used as f64) / chunk_bytes as f64;
        Ok(*self
            .full_batch
            .get_or_init(|| (fitting as usize).min(FULL_BATCH_SAMPLES / samples).max(1)))
    }

    /// The model's audio format, at another sample rate.
    pub(super) fn format_at(&self, sample_rate: u32) -> AudioFormat {
        AudioFormat { sample_rate, ..self.config.audio.format() }
    }
}

/// `stems.names` and `stems.target` of the weights' config, under Consort's keys or MSST's.
fn configured_stems(trained: &Trained) -> (Option<Vec<String>>, Option<String>) {
    let Some(config) = trained.found_config() else { return (None, None) };
    (
        config.value("stems.names").or_else(|| config.value("training.instruments")),
        config.value("stems.target").or_else(|| config.value("training.target_instrument")),
    )
}

/// The stems that the weights output, in order, if their file or their config says. A stem that `config` has too is
/// spelt as it is there, since released models have `Vocals` as often as `vocals`.
pub(super) fn stems_of(trained: &Trained, config: &Config) -> Option<Vec<String>> {
    let (names, target) = configured_stems(trained);
    let stems =
        trained.outputs().map(<[_]>::to_vec).or(target.map(|target| vec![target])).or(names)?;
    let respelt = |stem: String| {
        let same =
            config.stems.names.iter().find(|name| name.to_lowercase() == stem.to_lowercase());
        same.cloned().unwrap_or(stem)
    };
    Some(stems.into_iter().map(respelt).collect())
}

/// Rejects the config's stems if they would swap the labels of the weights' outputs. Entirely new names are allowed.
fn check_stems(trained: &Trained, config: &Config) -> Result<()> {
    let stems = config.targets();
    let Some(saved) = stems_of(trained, config).filter(|it| it.len() == stems.len()) else {
        return Ok(());
    };
    let mixed = configured_stems(trained).0;
    let is_taken = |name| saved.iter().chain(mixed.iter().flatten()).any(|it| it == name);
    match saved.iter().zip(stems).find(|(saved, name)| saved != name && is_taken(*name)) {
        Some((given, name)) => Err(Error::Config(format!(
            "{} gives {}, so its {given} would be mislabelled as {name}; keep the stems.names and \
                 stems.target that it was trained with",
            trained.path().display(),
            saved.join(", ")
        ))),
        None => Ok(()),
    }
}
