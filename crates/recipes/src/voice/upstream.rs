//! Translating between upstream HiFi-GAN's JSON keys and Consort's config keys.

use consort_job::config::{Entry, Layer, coerce, flatten};
use serde_json::{Value, json};

use super::Config;

/// The key that marks a JSON file as written by `consort export`.
pub(super) const MARK: &str = "written_by_consort";

/// Pairs of upstream's key and Consort's key for the same setting.
const RENAMED: [(&str, &str); 21] = [
    ("resblock", "model.resblock"),
    ("upsample_rates", "model.upsample_rates"),
    ("upsample_kernel_sizes", "model.upsample_kernel_sizes"),
    ("upsample_initial_channel", "model.upsample_initial_channel"),
    ("resblock_kernel_sizes", "model.resblock_kernel_sizes"),
    ("resblock_dilation_sizes", "model.resblock_dilation_sizes"),
    ("hifi_dim", "model.hifi_dim"),
    ("hubert_dim", "input.features"),
    ("batch_size", "batch.global"),
    ("learning_rate", "optimizer.lr"),
    ("lr_decay", "schedule.gamma"),
    ("seed", "train.seed"),
    ("segment_size", "audio.segment_size"),
    ("num_mels", "audio.n_mels"),
    ("n_fft", "audio.n_fft"),
    ("hop_size", "audio.hop_length"),
    ("win_size", "audio.win_length"),
    ("sampling_rate", "audio.sample_rate"),
    ("fmin", "audio.fmin"),
    ("fmax", "audio.fmax"),
    ("fmax_for_loss", "audio.fmax_for_loss"),
];
const BETAS: [(&str, f64); 2] = [("adam_b1", 0.8), ("adam_b2", 0.99)];
/// Upstream's keys that have no effect in Consort.
const UNUSED: [&str; 6] = [
    "num_gpus",
    "num_freq",
    "num_workers",
    "dist_config.dist_backend",
    "dist_config.dist_url",
    "dist_config.world_size",
];

/// Whether this key identifies a config as upstream HiFi-GAN's.
pub(super) fn is_marker(key: &str) -> bool {
    key == "upsample_rates"
}

pub(super) fn keys() -> Vec<String> {
    let paired = RENAMED.iter().map(|it| it.0).chain(BETAS.map(|it| it.0));
    paired.chain(UNUSED).map(String::from).collect()
}

pub(super) fn translate(layers: &[Layer]) -> Vec<Entry> {
    let (mut entries, mut unused) = (Vec::new(), Vec::new());
    for (layer, entry) in
        layers.iter().flat_map(|it| it.entries.iter().map(move |entry| (it, entry)))
    {
        let mut add =
            |key: &str, value| entries.push(Entry { key: key.into(), value, ..entry.clone() });
        // The original HiFi-GAN has no input linear layer, so its configs have no `hifi_dim`.
        if is_marker(&entry.key) && layer.value::<Value>("hifi_dim").is_none() {
            add("model.hifi_dim", 0.into());
        }
        match entry.key.as_str() {
            MARK => {}
            key if UNUSED.contains(&key) => unused.push(key),
            key if BETAS.iter().any(|it| it.0 == key) => {
                let beta = |(key, usual): (_, f64)| layer.value(key).unwrap_or(json!(usual));
                add("optimizer.betas", coerce(&json!(BETAS.map(beta)), &json!([0.0])));
            }
            key => add(
                RENAMED.iter().find(|it| it.0 == key).map_or(key, |it| it.1),
                entry.value.clone(),
            ),
        }
    }
    if !unused.is_empty() {
        tracing::info!("without effect here: {}", unused.join(", "));
    }
    entries
}

/// The config as the JSON that upstream's training and inference code reads.
pub(super) fn json_of(config: &Config) -> Value {
    let flat = flatten(&json!(config));
    let value =
        |key: &str| flat.iter().find(|it| it.0 == key).map(|it| it.1.clone()).unwrap_or_default();
    let mut table = Value::from_iter(RENAMED.map(|(theirs, ours)| (theirs, value(ours))));
    let betas = config.trainer.optimizer.betas.unwrap_or(BETAS.map(|it| it.1));
    let others = json!({
        MARK: true,
        "resblock": config.network().resblock.to_string(),
        "lr_decay": config.trainer.schedule.gamma.unwrap_or(1.0),
        "adam_b1": betas[0],
        "adam_b2": betas[1],
        "fmax": config.audio.highest_hertz(),
        "num_gpus": 0,
        "num_workers": 4,
        "dist_config": { "dist_backend": "nccl", "dist_url": "tcp://localhost:54321", "world_size": 1 },
    });
    others.as_object().into_iter().flatten().for_each(|(key, value)| table[key] = value.clone());
    table
}
