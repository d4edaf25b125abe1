//! Translating between upstream F5-TTS's YAML keys and Consort's config keys.

use std::path::Path;

use consort_job::{
    Error, Result,
    config::{Entry, Layer, coerce, devices_of},
};
use serde_json::{Value, json};

use super::{Config, Tokenizer};

const ARCH: &str = "model.arch.";
const ACCUMULATION: &str = "optim.grad_accumulation_steps";

/// Pairs of upstream's key and Consort's key for the same setting.
const RENAMED: [(&str, &str); 14] = [
    ("datasets.batch_size_per_gpu", "batch.frames"),
    ("datasets.max_samples", "batch.max_clips"),
    ("optim.epochs", "data.epochs"),
    ("optim.learning_rate", "optimizer.lr"),
    ("optim.num_warmup_updates", "schedule.warmup_steps"),
    (ACCUMULATION, "batch.accumulation"),
    ("optim.max_grad_norm", "optimizer.grad_clip"),
    ("model.arch.checkpoint_activations", "batch.recompute"),
    ("model.mel_spec.target_sample_rate", "audio.sample_rate"),
    ("model.mel_spec.n_mel_channels", "audio.n_mels"),
    ("model.mel_spec.hop_length", "audio.hop_length"),
    ("model.mel_spec.win_length", "audio.win_length"),
    ("model.mel_spec.n_fft", "audio.n_fft"),
    ("ckpts.last_per_updates", "checkpoint.every"),
];

/// Upstream's keys that have no effect in Consort.
const UNUSED: [&str; 11] = [
    "hydra.run.dir",
    "datasets.name",
    "datasets.num_workers",
    "model.name",
    "model.arch.attn_backend",
    "ckpts.save_dir",
    "ckpts.save_per_updates",
    "ckpts.keep_last_n_checkpoints",
    "ckpts.wandb_project",
    "ckpts.wandb_run_name",
    "ckpts.wandb_resume_id",
];

/// Upstream's options that must be off, each with the feature that Consort lacks.
const UNSUPPORTED: [(&str, &str); 2] = [
    ("optim.bnb_optimizer", "8-bit AdamW"),
    ("model.arch.text_embedding_average_upsampling", "average upsampling of the text embedding"),
];

/// The remaining keys, which [`translate_one`] handles individually.
const OTHERS: [&str; 9] = [
    "model.backbone",
    "model.mel_spec.mel_spec_type",
    "model.tokenizer",
    "model.tokenizer_path",
    "model.vocoder.is_local",
    "model.vocoder.local_path",
    "datasets.batch_size_type",
    "ckpts.logger",
    "ckpts.log_samples",
];

/// Whether this key identifies a config as upstream F5-TTS's.
pub(super) fn is_marker(key: &str) -> bool {
    key == "model.backbone" || key.starts_with(ARCH)
}

pub(super) fn keys() -> Vec<String> {
    let paired = RENAMED.iter().chain(&UNSUPPORTED).map(|it| it.0);
    paired.chain(UNUSED).chain(OTHERS).map(String::from).collect()
}

pub(super) fn translate(layers: Vec<Layer>) -> Result<Vec<Entry>> {
    let (mut entries, mut unused) = (Vec::new(), Vec::new());
    let devices = devices_of(layers.iter().flat_map(|layer| &layer.entries))?;
    for layer in &layers {
        // Check the backbone first, since another architecture's keys would all be reported as unknown.
        let mut ordered = Vec::from_iter(&layer.entries);
        ordered.sort_by_key(|entry| entry.key != "model.backbone");
        for entry in ordered {
            if UNUSED.contains(&&*entry.key) {
                unused.push(&*entry.key);
                continue;
            }
            let Entry { key, value, origin } = entry;
            // Upstream counts its micro-batches for each device.
            if let (ACCUMULATION, Some(count)) = (key.as_str(), coerce(value, &0.into()).as_u64()) {
                entries
                    .push(entry.with("batch.accumulation", count.saturating_mul(devices).into()));
                continue;
            }
            let pairs = translate_one(entry, layer).map_err(|problem| {
                Error::Config(format!("{key} is {value} (from {origin}), but {problem}"))
            })?;
            entries.extend(pairs.into_iter().map(|(key, value)| entry.with(key, value)));
        }
    }
    if !unused.is_empty() {
        tracing::info!("without effect here: {}", unused.join(", "));
    }
    Ok(entries)
}

fn translate_one(entry: &Entry, layer: &Layer) -> Result<Vec<(String, Value)>, String> {
    let (key, value) = (entry.key.as_str(), &entry.value);
    let one = |key: &str, value: Value| Ok(vec![(key.to_owned(), value)]);
    let is_by_clips =
        layer.value::<String>("datasets.batch_size_type").is_some_and(|it| it == "sample");
    if let Some((_, what)) = UNSUPPORTED.iter().find(|it| it.0 == key) {
        let refusal = format!("Consort does not have {what}; turn it off");
        return if is_on(value) { Err(refusal) } else { Ok(Vec::new()) };
    }
    match (key, value.as_str()) {
        ("model.backbone", Some("DiT")) => one("model.type", "f5".into()),
        ("model.backbone", Some("UNetT")) => {
            Err("that is E2-TTS, which Consort does not have".into())
        }
        ("model.backbone", _) => Err("Consort has only F5-TTS's DiT".into()),
        ("model.mel_spec.mel_spec_type", Some("vocos")) => Ok(Vec::new()),
        ("model.mel_spec.mel_spec_type", _) => {
            Err("Consort supports only Vocos's mel spectrogram, not BigVGAN's".into())
        }
        // Upstream's `custom` tokenizer only changes the vocabulary; it still converts text to pinyin.
        ("model.tokenizer", Some("custom")) => one("text.tokenizer", "pinyin".into()),
        ("model.tokenizer", _) => one("text.tokenizer", value.clone()),
        ("model.tokenizer_path", Some(path)) => {
            one("text.vocab", beside(path, &entry.origin).into())
        }
        ("model.vocoder.local_path", Some(path))
            if layer.value("model.vocoder.is_local").is_some_and(|it| is_on(&it)) =>
        {
            one("synthesis.vocoder", beside(path, &entry.origin).into())
        }
        ("datasets.batch_size_type", Some("sample")) => one("batch.frames", (1u64 << 32).into()),
        ("datasets.batch_size_type", Some("frame")) => Ok(Vec::new()),
        ("datasets.batch_size_type", _) => Err("it must be frame or sample".into()),
        ("datasets.batch_size_per_gpu", _) if is_by_clips => one("batch.max_clips", value.clone()),
        ("datasets.max_samples", _) if is_by_clips => Ok(Vec::new()),
        ("datasets.max_samples", _) if *value == 0 => one("batch.max_clips", (1 << 16).into()),
        ("ckpts.logger", Some("wandb")) => {
            tracing::info!(
                "nothing is sent to wandb; the run folder has TensorBoard's events instead"
            );
            Ok(Vec::new())
        }
        ("ckpts.log_samples", _) if !is_on(value) => one("synthesis.samples", 0.into()),
        _ if OTHERS.contains(&key) => Ok(Vec::new()),
        _ => match (RENAMED.iter().find(|it| it.0 == key), key.strip_prefix(ARCH)) {
            (Some((_, ours)), _) => one(ours, value.clone()),
            (None, Some(name)) => one(&format!("model.{name}"), value.clone()),
            (None, None) => one(key, value.clone()),
        },
    }
}

fn is_on(value: &Value) -> bool {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    !matches!(&*text.to_lowercase(), "null" | "none" | "false" | "no" | "off" | "0")
}

/// Resolves a relative path against the config's folder if it does not exist in the working directory.
fn beside(path: &str, config: &str) -> String {
    let other = Path::new(config).with_file_name(path);
    if !Path::new(path).exists() && other.exists() {
        other.to_string_lossy().into()
    } else {
        path.into()
    }
}

/// The `model` section that upstream's inference reads.
pub(super) fn model_section(config: &Config, vocabulary: &str) -> Value {
    let (network, audio) = (config.network(), &config.audio);
    let mut arch = json!(network);
    arch["attn_mask_enabled"] = (network.attn_mask_enabled || !network.upstream_padding).into();
    arch.as_object_mut().map(|arch| arch.remove("upstream_padding"));
    let is_of_bytes = config.text.tokenizer == Tokenizer::Byte;
    json!({ "model": {
        "backbone": "DiT",
        "tokenizer": config.text.tokenizer,
        "tokenizer_path": (!is_of_bytes).then_some(vocabulary),
        "arch": arch,
        "mel_spec": {
            "target_sample_rate": audio.sample_rate,
            "n_mel_channels": audio.n_mels,
            "hop_length": audio.hop_length,
            "win_length": audio.win_length,
            "n_fft": audio.n_fft,
            "mel_spec_type": "vocos",
        },
    }})
}
