//! LoRA's config, and the choice of which parameters to adapt or freeze.

use consort_ops::section;
use std::{collections::BTreeSet, path::PathBuf};

use consort_ops::{Parameter, Parameters, matching_names};

use super::merging::is_adapter;
use crate::{Error, F5, Result};

/// peft's name for the default targets.
const ALL_LINEAR: &str = "all-linear";

section! {
    /// The settings of [`Lora`](super::Lora), and of adapters that were trained elsewhere.
    LoraConfig {
        /// Whether to freeze the model's weights and train LoRA adapters instead. Needs initial weights (`--init`).
        enable: bool = false,
        /// Rank of each adapter, from 1 to 4096.
        rank: usize = 8,
        /// LoRA alpha, above 0: each adapter is scaled by `alpha / rank`. Unset, it equals `rank`.
        alpha: Option<f64> = None,
        /// Whether to scale adapters by `alpha / sqrt(rank)` (rsLoRA) instead of `alpha / rank`.
        rank_stabilized: bool = false,
        /// Dropout probability of an adapter's inputs, at least 0 and below 1. A micro-batch shares one mask.
        dropout: f64 = 0.0,
        /// Layers to adapt, by full name or dot-separated part (`to_qkv`); `*` matches any text. Empty, all linear
        /// layers.
        targets: Vec<String> = Vec::new(),
        /// Layers to train in full alongside the adapters, named as in `targets`.
        also_train: Vec<String> = Vec::new(),
        /// Adapters to merge into the loaded weights: a Consort or loralib file, or a peft folder. Unset, none.
        adapters: Option<PathBuf> = None,
        /// loralib's `enable_lora` for `MergedLinear`: for each equal slice of the outputs, whether it has an adapter.
        parts: Vec<bool> = Vec::new(),
    }
}

impl LoraConfig {
    /// Returns an error for the first key with an invalid value.
    pub fn check(&self) -> Result<()> {
        let (name, problem) = match *self {
            Self { rank: rank @ (0 | 4097..), .. } => {
                ("rank", format!("is {rank}, but must be from 1 to 4096"))
            }
            Self { alpha: Some(alpha), .. } if !(alpha > 0.0 && alpha.is_finite()) => {
                ("alpha", format!("is {alpha}, but must be above 0"))
            }
            Self { dropout, .. } if !(0.0..1.0).contains(&dropout) => {
                ("dropout", format!("is {dropout}, but must be at least 0 and below 1"))
            }
            _ => return Ok(()),
        };
        Err(Error::Setting { name, problem })
    }

    /// The names of the parameters to freeze: all trainable ones except the adapters and `also_train`.
    pub fn frozen<'a>(&self, parameters: &'a Parameters) -> Result<Vec<&'a str>> {
        let names = parameters.trainable().map(|parameter| parameter.name.as_str());
        let names = Vec::from_iter(names.filter(|name| !is_adapter(name)));
        let trained = in_layers("also_train", &self.also_train, &names)?;
        Ok(names.into_iter().filter(|name| !trained.contains(name)).collect())
    }

    /// The scale of an adapter of this rank.
    pub(super) fn scale(&self, rank: usize) -> f64 {
        let rank = rank as f64;
        self.alpha.unwrap_or(rank) / if self.rank_stabilized { rank.sqrt() } else { rank }
    }

    /// The weights that get an adapter.
    pub(super) fn adapted<'a>(&self, parameters: &'a Parameters) -> Result<Vec<&'a Parameter>> {
        let frozen = self.frozen(parameters)?.into_iter().filter_map(|name| parameters.get(name));
        let mut chosen = Vec::from_iter(frozen.filter(|parameter| parameter.var.rank() >= 2));
        if self.targets.is_empty() || self.targets == [ALL_LINEAR] {
            chosen.retain(|Parameter { name, .. }| {
                name.ends_with(".weight")
                    && !name.ends_with("embedding.weight")
                    && name != F5::TOKEN_TABLE
            });
            // A network without linear layers, such as Apollo, has pointwise convolutions in their place.
            let has_linear = chosen.iter().any(|parameter| parameter.var.rank() == 2);
            chosen.retain(|parameter| {
                parameter.var.dims()[2..] == *if has_linear { &[][..] } else { &[1] }
            });
        } else {
            let names = Vec::from_iter(chosen.iter().map(|&parameter| parameter.name.as_str()));
            let targets = in_layers("targets", &self.targets, &names)?;
            chosen.retain(|parameter| targets.contains(parameter.name.as_str()));
        }
        if chosen.is_empty() {
            let problem = "is empty, and there is no linear layer to adapt; list convolution layers, \
                           or use `*` for all layers";
            return Err(Error::Setting { name: "targets", problem: problem.to_owned() });
        }
        Ok(chosen)
    }
}

/// The parameter `names` that a pattern matches, either whole or as a run of dot-separated parts.
fn in_layers<'a>(
    setting: &'static str,
    patterns: &[String],
    names: &[&'a str],
) -> Result<BTreeSet<&'a str>> {
    let mut covered = BTreeSet::new();
    for pattern in patterns {
        let matching = |pattern: &str| matching_names(pattern, names.iter().copied());
        let wider = [format!("{pattern}.*"), format!("*.{pattern}"), format!("*.{pattern}.*")];
        let within = Vec::from_iter(wider.iter().flat_map(|wide| matching(wide)).flatten());
        match matching(pattern) {
            Err(unmatched) if within.is_empty() => {
                let problem = format!("is wrong: {unmatched}");
                return Err(Error::Setting { name: setting, problem });
            }
            whole => covered.extend(whole.into_iter().flatten().chain(within)),
        }
    }
    Ok(covered)
}
