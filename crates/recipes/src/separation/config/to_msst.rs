//! Exporting a config as MSST's YAML, with every key that MSST's training, validation and inference require.

use std::collections::BTreeMap;

use consort_augment::keys::spelt_out;
use consort_data::Layout;
use consort_job::{
    Result,
    config::{flatten, leaves},
};
use consort_models::{MsstKeys, MsstLayout, MsstModel};
use consort_train::{OptimizerName, PrecisionChoice, ScheduleName};
use serde_json::{Value, json};

use super::yaml;
use super::{ALL_STEMS, Config, LossName, msst};

type Keys = BTreeMap<String, Value>;

/// The keys that have the same name in MSST and in Consort.
const SHARED: [&str; 4] =
    ["audio.sample_rate", "audio.chunk_size", "inference.chunk_size", "inference.normalize"];

/// The scheduler exported in place of any schedule that MSST lacks. It has no warm-up.
const PLATEAU: &str = "ReduceLROnPlateau";

/// The keys of the `optimizer` section that are not arguments of PyTorch's optimizers.
const NOT_ARGUMENTS: [&str; 4] = ["name", "lr", "grad_clip", "groups"];

impl Config {
    /// Every value that is set, by its dotted key.
    pub(crate) fn values(&self) -> Result<Keys> {
        Ok(leaves(self)?.into_iter().filter(|(_, value)| !value.is_null()).collect())
    }

    /// The config as an MSST YAML file. Settings that MSST has no key for are omitted.
    pub fn to_msst(&self) -> Result<String> {
        let ours = self.values()?;
        let is_plain = |key: &str| key.starts_with("audio.") || key.starts_with("training.");
        let names = msst::renamed()
            .filter(|(upstream, ours)| is_plain(upstream) && !ours.starts_with("model."));
        let mut keys = renamed(&ours, names.chain(SHARED.map(|key| (key, key))));
        keys.entry("training.target_instrument".into()).or_default();
        // MSST takes only a whole number.
        keys.insert(
            "inference.num_overlap".into(),
            json!(self.inference.num_overlap.ceil() as u64),
        );
        keys.extend(self.model_keys(&ours));
        keys.extend(self.count_keys());
        keys.extend(self.update_keys(&ours));
        if keys["training.scheduler"] == PLATEAU {
            keys.remove("training.num_warmup_steps");
        }
        keys.extend(self.augmentation_keys(&ours));
        if self.loss.names.contains(&LossName::Multistft) {
            keys.extend(section(&ours, "loss.multistft", "loss_multistft"));
            keys.entry("loss_multistft.sample_rate".into())
                .or_insert(self.audio.sample_rate.into());
        }
        if self.data.layout == Layout::DryStems {
            keys.extend(section(&ours, "reverb", "reverb"));
        }
        let tuples =
            self.model.family.and_then(|family| family.msst).map_or(&[][..], |keys| keys.tuples);
        Ok(yaml::write(&keys, |key| {
            key.strip_prefix("model.").is_some_and(|name| tuples.contains(&name))
        }))
    }

    /// The model's constructor arguments under MSST's keys, including the arguments derived from `audio` and `stems`.
    fn model_keys(&self, ours: &Keys) -> Keys {
        let arguments = ours.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix("model.")?.to_owned(), value.clone()))
        });
        let mut model = MsstModel {
            arguments: arguments.collect(),
            stems: self.targets(),
            channels: self.audio.channels,
            sample_rate: self.audio.sample_rate,
            chunk_samples: self.inference.chunk_size.unwrap_or(self.audio.chunk_size),
        };
        let name = model.arguments.remove("type").unwrap_or_default();
        let keys = self.model.family.and_then(|family| family.msst).unwrap_or(MsstKeys::USUAL);
        let implied = (keys.export)(&mut model);
        let mut placed =
            json!({ keys.section: model.arguments, "training": { "model_type": name } });
        if keys.layout == MsstLayout::NamedSection {
            placed[name.as_str().unwrap_or_default()] =
                std::mem::replace(&mut placed["model"], name.clone());
        }
        flatten(&placed).into_iter().chain(flatten(&implied)).collect()
    }

    /// MSST's batch and epoch counts, for one device. An epoch is the interval between two validations.
    fn count_keys(&self) -> Keys {
        // MSST takes the masked loss's quantile per batch, so `loss.group` becomes its batch size.
        let micro =
            self.loss.group.map_or(self.batch.micro_size(), |group| group.min(self.batch.global));
        let steps = self.trainer.train.steps;
        let accumulation = self.batch.global.div_ceil(micro) as u64;
        let epoch_steps = self.trainer.validation.every.min(steps);
        let counts = json!({
            "batch_size": micro,
            "gradient_accumulation_steps": accumulation,
            "num_steps": epoch_steps.saturating_mul(accumulation),
            "num_epochs": steps.div_ceil(epoch_steps),
            "use_amp": self.trainer.train.precision != PrecisionChoice::F32,
        });
        flatten(&json!({ "training": counts, "inference": { "batch_size": self.inference.batch_size.max(1) } })).into_iter().collect()
    }

    fn update_keys(&self, ours: &Keys) -> Keys {
        let (optimizer, schedule) = (&self.trainer.optimizer, &self.trainer.schedule);
        let mut keys = section(ours, "optimizer", "optimizer");
        keys.retain(|key, _| !NOT_ARGUMENTS.iter().any(|name| *key == format!("optimizer.{name}")));
        match optimizer.name {
            // MSST has neither.
            OptimizerName::Sgd | OptimizerName::Soap => {
                keys = Keys::from([("training.optimizer".into(), json!("adam"))])
            }
            OptimizerName::Prodigy => {
                let decoupling = keys.remove("optimizer.decoupled_weight_decay");
                keys.extend(decoupling.map(|value| ("optimizer.decouple".into(), value)));
            }
            OptimizerName::Muon => {
                keys = renamed(ours, msst::renamed().filter(|(key, _)| key.contains("_group.")));
                if let Some(scaling) = keys.get_mut("optimizer.muon_group.use_adjusted_lr") {
                    *scaling = json!(*scaling == "original");
                }
                let decay = optimizer.weight_decay.unwrap_or(0.0);
                for (name, value) in [("lr", optimizer.lr), ("weight_decay", decay)] {
                    keys.entry(format!("optimizer.adam_group.{name}")).or_insert(json!(value));
                }
            }
            _ => {}
        }
        let scheduler = match schedule.name {
            ScheduleName::Linear => "linear_scheduler",
            ScheduleName::Cosine => "cosine_scheduler",
            _ => PLATEAU,
        };
        keys.insert("training.scheduler".into(), json!(scheduler));
        if let Some(cycles @ 2..) = schedule.cycles {
            let steps = self.trainer.train.steps;
            let epochs = steps.saturating_sub(schedule.warmup_steps) as f64
                / self.trainer.validation.every.min(steps) as f64;
            keys.insert("training.restart_cycle_epochs".into(), json!(epochs / cycles as f64));
        }
        keys
    }

    fn augmentation_keys(&self, ours: &Keys) -> Keys {
        const ON_MIXTURE: &str = "augmentations.mp3_compression_on_mixture";
        let augmentations = &self.augmentations;
        let mut keys = section(ours, "augmentations", "augmentations");
        // MSST sets up its MP3 encoder even at probability 0, so either name a backend or omit all these keys.
        match augmentations.mp3_compression_on_mixture > 0.0 {
            true => drop(keys.entry(format!("{ON_MIXTURE}_backend")).or_insert(json!("lameenc"))),
            false => keys.retain(|key, _| !key.starts_with(ON_MIXTURE)),
        }
        let shared = spelt_out(augmentations.block_of(ALL_STEMS));
        for stem in augmentations.effects.keys() {
            for (name, value) in spelt_out(augmentations.block_of(stem)) {
                if stem == ALL_STEMS || !shared.contains_key(&name) {
                    keys.entry(format!("augmentations.{stem}.{name}")).or_insert(value);
                }
            }
        }
        keys
    }
}

/// The values that are set, under MSST's keys. `names` pairs MSST's key with Consort's.
fn renamed<'a>(ours: &Keys, names: impl Iterator<Item = (&'a str, &'a str)>) -> Keys {
    names.filter_map(|(theirs, key)| Some((theirs.to_owned(), ours.get(key)?.clone()))).collect()
}

/// The values of the section `from`, renamed into the section `to`.
fn section(ours: &Keys, from: &str, to: &str) -> Keys {
    let moved = |(key, value): (&String, &Value)| {
        Some((format!("{to}.{}", key.strip_prefix(from)?.strip_prefix('.')?), value.clone()))
    };
    ours.iter().filter_map(moved).collect()
}
