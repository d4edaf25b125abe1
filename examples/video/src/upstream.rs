//! MakeLongVideo's defaults, and those of its keys that are the SDK's under another name.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

const RENAMED: [(&str, &str); 13] = [
    ("learning_rate", "optimizer.lr"),
    ("adam_beta1", "optimizer.betas.0"),
    ("adam_beta2", "optimizer.betas.1"),
    ("adam_weight_decay", "optimizer.weight_decay"),
    ("adam_epsilon", "optimizer.eps"),
    ("max_grad_norm", "optimizer.grad_clip"),
    ("lr_scheduler", "schedule.name"),
    ("lr_warmup_steps", "schedule.warmup_steps"),
    ("max_train_steps", "train.steps"),
    ("seed", "train.seed"),
    ("mixed_precision", "train.precision"),
    ("validation_steps", "validation.every"),
    ("checkpointing_steps", "checkpoint.every"),
];

pub(crate) fn defaults() -> Value {
    json!({
        "train_batch_size": 1, "gradient_accumulation_steps": 1, "gradient_checkpointing": true,
        "use_offset_noise": false, "offset_noise_strength": 0.1, "caption_dropout": 0.1,
        "max_bad_files": 100, "cache": false, "dist": {}, "runtime": {},
        "train_data": {
            "video_dir": ".", "train_list": "train.txt", "n_sample_frames": 8, "width": 512,
            "height": 512, "sample_start_idx": 0, "sample_frame_rate": 1,
        },
        "validation_data": { "num_inference_steps": 50, "guidance_scale": 7.5, "fps": 12 },
        "train": { "steps": 500 },
        "optimizer": { "name": "adamw", "lr": 3e-5, "betas": [0.9, 0.999], "weight_decay": 0.01, "grad_clip": 1.0 },
        "schedule": { "name": "constant" },
        "validation": { "every": 100 },
        "checkpoint": { "every": 500 },
    })
}

/// Puts `value`, which may be a whole section, under the dotted `key` of `all`.
pub(crate) fn merge(all: &mut Value, key: &str, value: Value) -> Result<()> {
    let value = match (key, value) {
        (_, Value::Null) => return Ok(()),
        ("train_image", _) => {
            bail!("train_image asks for training on pictures too, which is not built; remove it")
        }
        (_, Value::Object(section)) => {
            let prefix = if key.is_empty() { String::new() } else { format!("{key}.") };
            return section
                .into_iter()
                .try_for_each(|(name, it)| merge(all, &format!("{prefix}{name}"), it));
        }
        ("scale_lr" | "validation_data.use_inv_latent", Value::Bool(true)) => {
            bail!("{key} is not built; set it to false")
        }
        ("use_8bit_adam", Value::Bool(true)) => {
            tracing::info!("use_8bit_adam has no effect: Adam's moments have 32 bits");
            return Ok(());
        }
        ("scale_lr" | "use_8bit_adam" | "validation_data.use_inv_latent", Value::Bool(false))
        | ("enable_xformers_memory_efficient_attention" | "validation_data.num_inv_steps", _) => {
            return Ok(());
        }
        ("resume_from_checkpoint", it) if it == "latest" => return Ok(()),
        ("mixed_precision", it) if it == "fp16" => json!("auto"),
        ("mixed_precision", it) if it == "no" || it == false => json!("f32"),
        ("lr_scheduler", it) if it == "constant_with_warmup" => json!("constant"),
        ("train_data.sample_frame_rates", Value::Number(only)) => json!([only]),
        ("train_data.sample_frame_rates", Value::String(list)) => {
            serde_json::from_str(&format!("[{list}]"))
                .with_context(|| format!("write {key} as numbers with commas between"))?
        }
        (_, it) => it,
    };
    let mut place = all;
    for name in RENAMED.iter().find(|it| it.0 == key).map_or(key, |it| it.1).split('.') {
        let inner = match place.is_null() || place.is_object() {
            true => Some(&mut place[name]),
            false => name.parse().ok().and_then(|at: usize| place.get_mut(at)),
        };
        place = inner.with_context(|| format!("there is no setting {key}"))?;
    }
    *place = value;
    Ok(())
}
