//! The settings of a separation job.

mod adversarial;
mod augmentations;
mod check;
mod data;
mod data_only;
mod degrade;
mod inference;
mod loss;
mod metrics;
mod model;
mod msst;
mod msst_lora;
mod msst_model;
mod msst_optimizer;
mod reverb;
mod sections;
mod to_msst;
mod yaml;

use consort_job::{
    Error, Result,
    config::{BadSetting, Entry, Layer, Purpose, Resolved, Schema, job_config},
};
use consort_models::{Architecture, FAMILIES, Family, LoraConfig};
use serde::{Serialize, de::DeserializeOwned};

pub use self::{
    adversarial::AdversarialConfig,
    augmentations::Augmentations,
    data::{CacheConfig, DataConfig},
    degrade::{Codec, DegradeConfig},
    inference::InferenceConfig,
    loss::{LossConfig, LossName, LossStftConfig},
    metrics::MetricsConfig,
    model::ModelConfig,
    reverb::{ReverbConfig, ReverbMethods},
    sections::{AudioConfig, BatchConfig, InitConfig, StemsConfig},
};
pub(super) use self::{augmentations::ALL_STEMS, metrics::distinct};

/// The `model.type` of [`Config::with_architecture`].
const CUSTOM: &str = "custom";

/// Stands for any stem's name in the keys of `stems.map`.
const MAPPED_STEM: &str = "STEM";

job_config! {
    /// Every setting of a separation job. Each field is a section of a config file.
    Config {
        /// The audio format and chunk length.
        audio: AudioConfig = AudioConfig::default(),
        /// The stems to separate.
        stems: StemsConfig = StemsConfig::default(),
        /// The network.
        model: ModelConfig = ModelConfig::default(),
        /// How a new run loads its initial weights.
        init: InitConfig = InitConfig::default(),
        /// Low-rank adapters, to train or to merge.
        lora: LoraConfig = LoraConfig::default(),
        /// The songs, and how examples are drawn from them.
        data: DataConfig = DataConfig::default(),
        /// The data augmentations.
        augmentations: Augmentations = Augmentations::default(),
        /// How the layout `dry_stems` adds reverb.
        reverb: ReverbConfig = ReverbConfig::default(),
        /// How the layout `clips` adds reverb, noise and a codec's artefacts.
        degrade: DegradeConfig = DegradeConfig::default(),
        /// The index and the decoded audio that are kept between runs.
        cache: CacheConfig = CacheConfig::default(),
        /// What training minimises.
        loss: LossConfig = LossConfig::default(),
        /// The discriminators that add to the loss.
        adversarial: AdversarialConfig = AdversarialConfig::default(),
        /// What a validation computes.
        metrics: MetricsConfig = MetricsConfig::default(),
        /// Batch sizes, in examples.
        batch: BatchConfig = BatchConfig::default(),
        /// How whole songs are separated.
        inference: InferenceConfig = InferenceConfig::default(),
    }
}

impl Config {
    /// Merges `layers`, lowest first, over the defaults, and checks the result.
    pub fn for_training(layers: &[Layer]) -> Result<Resolved<Self>> {
        Separation::default().for_training(layers)
    }

    /// Like [`Config::for_training`], but ignores upstream settings that only training reads.
    pub fn for_inference(layers: &[Layer]) -> Result<Resolved<Self>> {
        Separation::default().resolve(layers, Purpose::Inference)
    }

    /// Like [`Config::for_training`], with the fields of `A` as the `model` section. The result works with
    /// [`train`](super::train) and [`Model`](super::Model) like any other config.
    pub fn with_architecture<A>(layers: &[Layer]) -> Result<Resolved<Self>>
    where
        A: Architecture + Default + Serialize + DeserializeOwned,
    {
        Separation { families: vec![Family::of::<A>(CUSTOM)] }.for_training(layers)
    }

    /// The stems that the model estimates, in the order of its output.
    pub fn targets(&self) -> &[String] {
        self.stems.target.as_ref().map_or(&self.stems.names, std::slice::from_ref)
    }

    /// The length of the shortest training chunk, with the key that sets it.
    fn shortest_chunk(&self) -> (&'static str, usize) {
        match self.augmentations.chunk_size_augm {
            true => ("augmentations.chunk_size_min", self.augmentations.chunk_size_min.max(1)),
            false => ("audio.chunk_size", self.audio.chunk_size),
        }
    }

    /// The lengths that `augmentations.chunk_size_augm` draws from.
    pub(super) fn chunk_sizes(&self) -> Vec<usize> {
        let range = self.augmentations.chunk_size_min..=self.augmentations.chunk_size_max;
        let sizes = self.model.chunk_sizes(self.audio.chunk_size);
        sizes.into_iter().filter(|size| range.contains(size)).collect()
    }
}

/// The recipe of source separation.
#[derive(Clone, Debug)]
pub struct Separation {
    /// The model families that `model.type` can name. The first is the default.
    pub families: Vec<Family>,
}

impl Default for Separation {
    fn default() -> Self {
        Self { families: FAMILIES.into() }
    }
}

impl Separation {
    /// The family that `layers` choose, before any of their keys is checked.
    pub fn family_of(&self, layers: &[Layer]) -> Result<&Family> {
        self.family(msst_model::choose_type(&mut layers.to_vec(), &self.families).as_ref())
    }

    /// The family that a `model.type` entry names, or the first family if there is no entry.
    fn family(&self, chosen: Option<&Entry>) -> Result<&Family> {
        let is_chosen = |family: &&Family| chosen.is_none_or(|entry| entry.value == family.name);
        let named = self.families.iter().find(is_chosen);
        let known = Vec::from_iter(self.families.iter().map(|family| family.name)).join(", ");
        named.ok_or_else(|| Error::Config(match chosen {
            Some(Entry { value, origin, .. }) if known == CUSTOM => format!("model.type is {value} (from {origin}), but this program has a model of its own; remove that key"),
            Some(Entry { value, origin, .. }) if value == CUSTOM => format!("{origin} uses a custom architecture from another program; run it with that program"),
            Some(Entry { value, origin, .. }) => format!("there is no model type {value} (from {origin}); Consort has: {known}"),
            None => "the recipe has no family of separators".into(),
        }))
    }

    fn family_in(&self, entries: &[Entry]) -> Result<&Family> {
        self.family(entries.iter().rfind(|entry| entry.key == "model.type"))
    }
}

impl Schema for Separation {
    type Config = Config;

    fn check(&self, config: &Config, _: Purpose) -> Result<(), BadSetting> {
        check::check(config)
    }

    fn set_every_key(&self, config: &mut Config) {
        let (list, name) = (vec![String::new()], Some(String::new()));
        let map = [(MAPPED_STEM.to_owned(), list.clone())].into();
        config.stems = StemsConfig { names: list, target: name.clone(), map, rest: name };
        let degrade = &mut config.degrade;
        (degrade.noise, degrade.rooms, degrade.room_probability) =
            (vec!["".into()], vec!["".into()], Some(0.0));
        degrade.codec = Some(Codec::Mp3);
        (config.data.weights, config.cache.folder) = (vec![0.0], Some("".into()));
        config.augmentations.set_every_key();
        let (reverb, names) = (&mut config.reverb, vec![String::new()]);
        (reverb.source_instruments, reverb.preferred_reverb_stems) = (Some(names.clone()), names);
        reverb.ir_paths = vec!["".into()];
        config.loss.set_every_key();
        let Config { init, lora, .. } = config;
        [init.skip, init.stems] = [(); 2].map(|()| vec!["".into()]);
        crate::adapters::set_every_key(lora);
        config.inference.chunk_size = Some(0);
        config.inference.precision = Some(config.trainer.train.precision);
        config.inference.blend = Some(consort_models::Blend::Fade);
    }

    fn translate(&self, mut layers: Vec<Layer>, purpose: Purpose) -> Result<Vec<Entry>> {
        // Choose the family first, since another family's keys would all be reported as unknown.
        let family = self.family(msst_model::choose_type(&mut layers, &self.families).as_ref())?;
        msst::translate(layers, family, purpose)
    }

    fn upstream_keys(&self) -> Vec<String> {
        msst::keys()
    }

    fn upstream_ignores(&self, key: &str, entries: &[Entry]) -> bool {
        self.family_in(entries).is_ok_and(|family| msst::ignores(key, family))
    }

    fn pattern(&self, key: &str) -> String {
        if key
            .strip_prefix("stems.map.")
            .is_some_and(|stem| !stem.is_empty() && !stem.contains('.'))
        {
            return format!("stems.map.{MAPPED_STEM}");
        }
        match key.strip_prefix("augmentations.").and_then(|rest| rest.split_once('.')) {
            Some((_, effect)) => format!("augmentations.{ALL_STEMS}.{effect}"),
            None => key.to_owned(),
        }
    }

    fn defaults(&self, entries: &[Entry]) -> Config {
        let model = self.family_in(entries).map(ModelConfig::of).unwrap_or_default();
        Config { model, ..Config::default() }
    }

    fn bind(&self, config: &mut Config, entries: &[Entry]) -> Result<(), String> {
        let global = entries.iter().rfind(|entry| entry.key == "batch.global");
        config.batch.is_per_device = global.is_some_and(|entry| msst::is_count(&entry.origin));
        config.model.bind(&self.families)
    }
}
