//! A recipe of your own: an audio classifier, trained on folders of `CLASS/clip.wav`.
//!
//! `cargo run --release -p consort-examples --bin classifier -- train --data sounds --valid others --out run`
//!
//! Layered config, resuming, several devices, `doctor`, `replay` and the report come with `App`.
#![allow(missing_docs)]

use std::{collections::BTreeSet, path::PathBuf, process::ExitCode, sync::Arc};

use candle_core::{Device, Tensor};
use consort_data::{Index, IndexedFile, Key, find_audio_files};
use consort_job::config::{
    BadSetting, BatchConfig, DataConfig, Micro, Purpose, Schema, job_config, section, within,
};
use consort_job::{Context, DataTask, Error, Example, Examples, Files, Recipe, Result, Validation};
use consort_models::{
    LogMel, MelConfig,
    layers::{Conv1d, LayerNorm, Linear},
};
use consort_ops::{Activation, Initializer, Parameters, Tape, Traced, activate};
use consort_train::{Clip, Loss, Metrics, Pass};

section! {
    ModelConfig {
        /// Channels of the hidden layer, from 1 to 4096.
        hidden: usize = 64,
        /// Class names. If empty, they are the folder names in the training data.
        classes: Vec<String> = Vec::new(),
    }
}

job_config! {
    Config {
        audio: MelConfig = MelConfig::default(),
        model: ModelConfig = ModelConfig::default(),
        data: DataConfig = DataConfig::default(),
        batch: BatchConfig = BatchConfig::new(16, Some(Micro::Examples(8))),
    }
}

/// Each example is one second of a file.
struct Sounds {
    files: Vec<IndexedFile>,
    classes: Vec<String>,
    sample_rate: u32,
}

fn class_of(file: &IndexedFile) -> String {
    let folder = file.path().parent().and_then(|folder| folder.file_name());
    folder.unwrap_or_default().to_string_lossy().into()
}

impl Sounds {
    fn open(folders: &[PathBuf], config: &mut Config) -> Result<Self> {
        let (mut files, classes) = (Vec::new(), &mut config.model.classes);
        for folder in folders {
            files.extend(Index::default().open(folder, &find_audio_files(folder)?)?);
        }
        if classes.is_empty() {
            classes.extend(BTreeSet::from_iter(files.iter().map(class_of)));
        }
        if let Some(file) = files.iter().find(|file| !classes.contains(&class_of(file))) {
            let path = file.path().display();
            return Err(Error::Input(format!("{path} is not in a class folder: {classes:?}")));
        }
        Ok(Self { files, classes: classes.clone(), sample_rate: config.audio.sample_rate })
    }
}

impl Examples for Sounds {
    type Value = (Vec<f32>, u32);
    /// Audio `[batch, samples]` and class indices `[batch]`.
    type Batch = [Tensor; 2];

    fn items(&self) -> usize {
        self.files.len()
    }

    fn example(&self, key: Key) -> Result<Example<Self::Value>> {
        let (file, second) = (&self.files[key.item().unwrap_or(0)], self.sample_rate);
        let start = key.below(file.frames_at(second).saturating_sub(second.into()) + 1);
        let audio = file.read_mono(self.sample_rate, start, second as usize)?;
        let class = self.classes.iter().position(|class| *class == class_of(file)).unwrap_or(0);
        let origin = format!("{} from sample {start}", file.path().display());
        Ok(Example { value: (audio, class as u32), origin, audio_secs: Some(1.0) })
    }

    fn collate(&self, values: Vec<Self::Value>, _: &[Key], device: &Device) -> Result<[Tensor; 2]> {
        let (audio, classes): (Vec<_>, Vec<_>) = values.into_iter().unzip();
        Ok([Tensor::new(audio, device)?, Tensor::new(classes, device)?])
    }

    fn sounds(&self, (audio, _): &Self::Value) -> Result<Vec<Clip>> {
        Ok(vec![Clip::new("sound", self.sample_rate, vec![audio.clone()])])
    }
}

struct Network {
    mel: LogMel,
    layers: (LayerNorm, Conv1d, Linear),
    parameters: Parameters,
    train: Arc<Sounds>,
    valid: Sounds,
}

impl Network {
    /// The logits, and their mean cross-entropy.
    fn forward(&self, tape: &Tape, [audio, classes]: &[Tensor; 2]) -> Result<(Tensor, Traced)> {
        let (norm, conv, head) = &self.layers;
        let frames = norm.forward(&self.mel.forward(&tape.trace(audio)?)?)?.permute(&[0, 2, 1])?;
        let hidden = activate(&conv.forward(&frames)?, Activation::Gelu)?;
        let logits = head.forward(&hidden.map(|hidden| hidden.mean(2))?)?;
        Ok((logits.detach(), logits.map(|logits| candle_nn::loss::cross_entropy(logits, classes))?))
    }
}

impl DataTask for Network {
    type Examples = Sounds;

    fn examples(&self) -> Arc<Sounds> {
        self.train.clone()
    }

    fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    fn loss(&self, pass: &Pass, batch: &[Tensor; 2]) -> Result<Loss> {
        Ok(Loss::mean_of(self.forward(pass, batch)?.1, batch[1].dim(0)?))
    }

    fn files(&self) -> Files<'_> {
        Files::new(self.train.files.iter(), self.valid.files.iter())
    }
}

impl Validation for Network {
    fn items(&self) -> usize {
        self.valid.items()
    }

    fn score(&self, item: usize) -> Result<Metrics> {
        let batch = self.valid.fixed_batch(item, self.parameters.device())?;
        let (logits, loss) = self.forward(&Tape::inference(), &batch)?;
        let is_right = logits.argmax(1)?.to_vec1::<u32>()? == batch[1].to_vec1::<u32>()?;
        let loss = loss.detach().to_scalar::<f32>()?;
        Ok([("accuracy".into(), is_right.into()), ("loss".into(), loss.into())].into())
    }
}

struct Classifier;

impl Schema for Classifier {
    type Config = Config;

    fn check(&self, config: &Config, _: Purpose) -> Result<(), BadSetting> {
        within("model.hidden", config.model.hidden, 1..=4096)
    }
}

impl Recipe for Classifier {
    type Task = Network;

    fn open(&self, config: &mut Config, context: &Context) -> Result<Network> {
        let (data, device, mut parameters) =
            (config.data.clone(), &context.device, Parameters::new());
        let train = Sounds::open(context.training_data(&data.train), config)?.into();
        let valid = Sounds::open(&data.valid, config)?;
        let mel = LogMel::new(&config.audio, 1e-5, device)?;
        let mut init = Initializer::new(&mut parameters, config.trainer.train.seed, device);
        let (bands, hidden) = (config.audio.n_mels, config.model.hidden);
        let layers = (
            LayerNorm::of_step(init.scope("norm"), bands)?,
            Conv1d::new(init.scope("conv"), [bands, hidden], 5, 1)?,
            Linear::new(init.scope("head"), hidden, config.model.classes.len())?,
        );
        Ok(Network { mel, layers, parameters, train, valid })
    }
}

fn main() -> ExitCode {
    consort_cli::App::new("classifier", "Tell classes of sounds apart").recipe(Classifier).main()
}
