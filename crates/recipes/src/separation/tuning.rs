//! Fine-tuning: loading initial weights, remapping their stems, and merging or adding LoRA adapters.

use std::collections::BTreeSet;

use candle_core::Device;
use consort_job::{Error, Result, Trained};
use consort_models::{Lora, LoraConfig, StemWeights};
use consort_ops::matching_names;

use super::{Config, InitConfig, Model, model::stems_of};
use crate::adapters;

/// Builds a new run's model, from the weights `init` or else with random weights.
pub(super) fn new_model(config: &Config, init: Option<Trained>, device: &Device) -> Result<Model> {
    let Config { lora, .. } = config;
    if !lora.enable && lora.adapters.is_none() && *lora != LoraConfig::default() {
        tracing::info!("the lora section has no effect, since lora.enable is off");
    }
    let model = Model::new(config, device)?;
    let Some(init) = init else {
        let needs_weights = [
            (config.init != InitConfig::default(), "a key of the section init"),
            (lora.enable, "lora.enable"),
            (lora.adapters.is_some(), "lora.adapters"),
        ];
        return match needs_weights.iter().find(|(is_set, _)| *is_set) {
            Some((_, key)) => Err(Error::Config(format!(
                "{key} is set, but there are no weights to start from; add --init WEIGHTS, or \
                 remove it"
            ))),
            None => Ok(model),
        };
    };
    let parameters = model.network().parameters();
    let has_unknown_stems = config.init.stems.is_empty() && stems_of(&init, config).is_none();
    let (trained, fresh) = for_stems(model.as_own(init)?, &model)?;
    let mut options = config.init.options();
    options.partial |= config.init.new_heads;
    let report = trained.initialize(parameters, &options).map_err(|error| match error {
        Error::Input(text) if has_unknown_stems => Error::Input(format!(
            "{text} If the weights give other stems, list them in init.stems."
        )),
        error => error,
    })?;
    if !config.init.partial {
        let (heads, mismatched) =
            (model.network().stem_weights(), report.mismatched.iter().map(|it| &it.name));
        let mut unfit = mismatched.chain(&report.missing).chain(&report.unused);
        if unfit.any(|name| heads.iter().all(|head| !head.has(name))) {
            // Repeat the load strictly, since its error lists the mismatches and how to fix them.
            trained.initialize(parameters, &config.init.options())?;
        }
    }
    tracing::info!("starting from the weights of {}: {report}", trained.path().display());
    if lora.enable {
        let loaded = BTreeSet::from_iter(report.loaded.iter().map(String::as_str));
        let is_new = |name: &&str| !loaded.contains(name) || fresh.contains(*name);
        if let Some(name) =
            lora.frozen(parameters).map_err(adapters::in_section)?.into_iter().find(is_new)
        {
            return Err(Error::Config(format!(
                "{name} is not fully loaded, and LoRA would keep its random values; name its layer \
                 in lora.also_train"
            )));
        }
    }
    with_lora(model)
}

pub(super) fn with_lora(model: Model) -> Result<Model> {
    let Config { lora, trainer, .. } = model.config().clone();
    if !lora.enable {
        return Ok(model);
    }
    model.wrapped(|network| {
        Ok(Box::new(Lora::new(network, &lora, trainer.train.seed).map_err(adapters::in_section)?))
    })
}

/// Reorders the output heads to match the model's stems. Also returns the tensors that got random values, by name.
fn for_stems(mut trained: Trained, model: &Model) -> Result<(Trained, BTreeSet<String>)> {
    let (InitConfig { stems, skip, .. }, to) = (&model.config().init, model.config().targets());
    let saved = stems_of(&trained, model.config());
    if let Some(picked) = model.target_of(&trained).filter(|_| stems.is_empty()) {
        let names = saved.as_ref().filter(|it| it.len() > 1).unwrap_or(&model.config().stems.names);
        tracing::info!("stems: of {}, in that order, {} is carried over", names.join(", "), to[0]);
        return Ok((picked, BTreeSet::new()));
    }
    let from = Some(&stems[..]).filter(|stems| !stems.is_empty()).or(saved.as_deref());
    let (path, mut fresh) = (trained.path().display().to_string(), BTreeSet::new());
    let (from, heads) = (from.map(<[_]>::to_vec), model.network().stem_weights());
    let Some(from) = from else {
        tracing::info!(
            "{path} does not name its stems, so they are taken to be {}; if they are not, list \
             them in init.stems",
            to.join(", ")
        );
        return Ok((trained, fresh));
    };
    if from == to || model.config().model.family.is_some_and(|family| family.has_one_stem) {
        return Ok((trained, fresh));
    }
    if heads.is_empty() {
        let is_moved = |(place, stem)| from.contains(stem) && from.get(place) != Some(stem);
        let problem = format!(
            "{path} gives {}, but the model does not declare which weights belong to each stem",
            from.join(", ")
        );
        if to.iter().enumerate().any(is_moved) {
            return Err(Error::Config(format!(
                "{problem}; keep that order, or load them as they are with --set init.stems={}",
                to.join(",")
            )));
        }
        tracing::warn!("{problem}, so they are loaded for {} as they are", to.join(", "));
        return Ok((trained, fresh));
    }
    let is_skipped = |head: &&StemWeights| match head {
        StemWeights::Blocks { name, .. } | StemWeights::Mixed { name, .. } => {
            skip.iter().any(|pattern| matching_names(pattern, [name.as_str()]).is_ok())
        }
        _ => false,
    };
    for head in heads.iter().filter(|head| !is_skipped(head)) {
        let moved = head.rearrange(trained.weights_mut(), &from, to, model.network().parameters());
        fresh.extend(moved.map_err(|error| {
            Error::Input(format!(
                "{path} is taken to give {}, but {error}\nList its stems in init.stems, and use \
                 the config that it was trained with.",
                from.join(", ")
            ))
        })?);
    }
    let list = |stems: &[String], others: &[String], is_shared| {
        let stems = stems.iter().filter(|stem| others.contains(stem) == is_shared);
        Some(Vec::from_iter(stems.cloned()).join(", ")).filter(|list| !list.is_empty())
    };
    let kinds = [
        ("carried over", list(to, &from, true)),
        ("starting fresh", list(to, &from, false)),
        ("dropped", list(&from, to, false)),
    ];
    let kinds = kinds.into_iter().filter_map(|(kind, stems)| Some(format!("{} {kind}", stems?)));
    tracing::info!("stems: {}", Vec::from_iter(kinds).join("; "));
    Ok((trained, fresh))
}
