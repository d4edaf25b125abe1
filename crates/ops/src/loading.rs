//! Loading weights that may match a model only in part, as for fine-tuning.

use std::{collections::BTreeSet, fmt};

use crate::{Parameters, UnmatchedPattern, WeightMismatch, Weights, matching_names};

/// What [`Parameters::load_matching`] may leave out.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Whether to load anyway when tensors are missing, mismatched or unused, like PyTorch's `strict=False`.
    pub partial: bool,
    /// Patterns of tensor names to skip, in the model or the weights; see [`matching_names`].
    pub skip: Vec<String>,
}

/// What happened to each tensor of the model and of the weights. `Display` prints a summary.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// Tensors that match by name and shape.
    pub loaded: Vec<String>,
    /// Tensors that match a skip pattern.
    pub skipped: Vec<String>,
    /// Tensors that only the model has.
    pub missing: Vec<String>,
    /// Tensors whose shape differs between the model and the weights.
    pub mismatched: Vec<ShapeMismatch>,
    /// Tensors that only the weights have.
    pub unused: Vec<String>,
}

/// A tensor whose shape is not the model's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShapeMismatch {
    /// The tensor's name.
    pub name: String,
    /// The shape in the weights.
    pub found: Vec<usize>,
    /// The shape in the model.
    pub expected: Vec<usize>,
}

/// Why [`Parameters::load_matching`] loaded nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// A skip pattern matches no tensor.
    #[error(transparent)]
    Pattern(#[from] UnmatchedPattern),
    /// Some tensors do not match, and [`LoadOptions::partial`] is off.
    #[error("the weights fit the model only in part: {0}")]
    Partial(Box<LoadReport>),
    /// No trainable parameter would be set.
    #[error("the weights would set none of the model's parameters: {0}")]
    NothingFits(Box<LoadReport>),
    /// A tensor of the right shape could not be converted or copied into the model.
    #[error(transparent)]
    Unusable(#[from] WeightMismatch),
}

impl Parameters {
    /// Sets each variable whose name and shape match a tensor in `weights`. The other variables keep their values.
    pub fn load_matching(
        &self,
        weights: &Weights,
        options: &LoadOptions,
    ) -> Result<LoadReport, LoadError> {
        let in_model = self.iter().map(|parameter| &parameter.name);
        let names: BTreeSet<&str> = in_model.chain(weights.keys()).map(String::as_str).collect();
        let mut skipped = BTreeSet::new();
        for pattern in &options.skip {
            skipped.extend(matching_names(pattern, names.iter().copied())?);
        }
        let report = self.compare(weights, &skipped);
        let is_trainable = |name: &String| self.get(name).is_some_and(|param| param.is_trainable);
        if !report.loaded.iter().any(is_trainable) {
            return Err(LoadError::NothingFits(report.into()));
        }
        if !report.is_complete() && !options.partial {
            return Err(LoadError::Partial(report.into()));
        }
        self.set(&report.loaded, weights)?;
        Ok(report)
    }

    pub(crate) fn compare(&self, weights: &Weights, skipped: &BTreeSet<&str>) -> LoadReport {
        let mut report = LoadReport::default();
        report.skipped.extend(skipped.iter().map(|&name| name.to_owned()));
        for parameter in self.iter().filter(|param| !skipped.contains(param.name.as_str())) {
            let (name, expected) = (parameter.name.clone(), parameter.var.dims().to_vec());
            match weights.get(&name).map(|value| value.dims().to_vec()) {
                None => report.missing.push(name),
                Some(found) if found == expected => report.loaded.push(name),
                Some(found) => report.mismatched.push(ShapeMismatch { name, found, expected }),
            }
        }
        let is_unused = |name: &&String| {
            self.get(name).is_none()
                && !self.redundant.contains_key(*name)
                && !skipped.contains(&***name)
        };
        report.unused.extend(weights.keys().filter(is_unused).cloned());
        report
    }
}

impl LoadReport {
    /// Whether every tensor was loaded or skipped.
    pub fn is_complete(&self) -> bool {
        self.missing.is_empty() && self.mismatched.is_empty() && self.unused.is_empty()
    }

    /// One message per tensor, in three lists: mismatched, missing and unused.
    pub(crate) fn problems(&self) -> [Vec<String>; 3] {
        let misshapen = |ShapeMismatch { name, found, expected }: &ShapeMismatch| {
            format!("{name} has shape {found:?}; the model's is {expected:?}")
        };
        [
            self.mismatched.iter().map(misshapen).collect(),
            self.missing.iter().map(|name| format!("{name} is missing")).collect(),
            self.unused.iter().map(|name| format!("{name} is not in the model")).collect(),
        ]
    }
}

/// Prints the counts, then the first few tensors of each kind that was not loaded.
impl fmt::Display for LoadReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        let skipped = self.skipped.iter().map(|name| format!("{name} is skipped")).collect();
        let [mismatched, missing, unused] = self.problems();
        let kinds: [(&str, Vec<String>); 4] = [
            ("skipped", skipped),
            ("missing", missing),
            ("mismatched", mismatched),
            ("unused", unused),
        ];
        write!(formatter, "{} matched", self.loaded.len())?;
        kinds.iter().try_for_each(|(kind, lines)| write!(formatter, ", {} {kind}", lines.len()))?;
        for (kind, lines) in &kinds {
            lines.iter().take(SHOWN).try_for_each(|line| write!(formatter, "\n  {line}"))?;
            if lines.len() > SHOWN {
                write!(formatter, "\n  and {} more {kind}", lines.len() - SHOWN)?;
            }
        }
        Ok(())
    }
}
