//! A model's named variables.

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{Device, Result, Tensor, Var};

use crate::refuse;

/// Tensors by name, as a weight file holds them.
pub type Weights = BTreeMap<String, Tensor>;

/// The variables of a model, in the order of their names. A clone shares their storage.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    by_name: BTreeMap<String, Parameter>,
    /// See [`Parameters::add_redundant`].
    pub(crate) redundant: Weights,
}

/// One named variable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parameter {
    /// The dotted name, as in weight files.
    pub name: String,
    /// The variable that holds the value.
    pub var: Var,
    /// False for a buffer, such as a running mean, which is saved but never optimised.
    pub is_trainable: bool,
}

/// Why a set of weights does not fit a model. The model is left as it was.
#[derive(Debug, thiserror::Error)]
#[error("{}", describe(.problems))]
pub struct WeightMismatch {
    problems: Vec<String>,
}

fn describe(problems: &[String]) -> String {
    const SHOWN: usize = 6;
    let lines: String = problems.iter().take(SHOWN).map(|line| format!("\n  {line}")).collect();
    match problems.len().saturating_sub(SHOWN) {
        0 => format!("the weights do not fit the model:{lines}"),
        more => format!("the weights do not fit the model:{lines}\n  and {more} more"),
    }
}

impl Parameters {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a variable that the optimizer updates.
    pub fn add_trainable(&mut self, name: &str, var: &Var) -> Result<()> {
        self.add(name, var, true)
    }

    /// Adds all the variables of `other`, and marks them all trainable.
    pub fn add_all(&mut self, other: &Self) -> Result<()> {
        other.iter().try_for_each(|parameter| self.add_trainable(&parameter.name, &parameter.var))
    }

    /// Adds a buffer: a variable that is saved, but that the optimizer does not update.
    pub fn add_buffer(&mut self, name: &str, var: &Var) -> Result<()> {
        self.add(name, var, false)
    }

    /// Adds an entry that upstream's weight files have and the model does not need: a second name for a variable, or a
    /// constant. Loading ignores it, and only [`Parameters::upstream_weights`] gives it.
    pub fn add_redundant(&mut self, name: &str, value: &Tensor) {
        self.redundant.insert(name.to_owned(), value.detach());
    }

    fn add(&mut self, name: &str, var: &Var, is_trainable: bool) -> Result<()> {
        if self.by_name.contains_key(name) {
            refuse!("two parameters are named `{name}`");
        }
        let parameter = Parameter { name: name.to_owned(), var: var.clone(), is_trainable };
        self.by_name.insert(name.to_owned(), parameter);
        Ok(())
    }

    /// The variable of this name.
    pub fn get(&self, name: &str) -> Option<&Parameter> {
        self.by_name.get(name)
    }

    /// Every variable, buffers included.
    pub fn iter(&self) -> impl Iterator<Item = &Parameter> {
        self.by_name.values()
    }

    /// The variables that the optimizer updates.
    pub fn trainable(&self) -> impl Iterator<Item = &Parameter> {
        self.iter().filter(|parameter| parameter.is_trainable)
    }

    /// The device of the first variable, or the CPU if there is none.
    pub fn device(&self) -> &Device {
        self.iter().next().map_or(&Device::Cpu, |parameter| parameter.var.device())
    }

    /// The total number of elements in the trainable variables.
    pub fn trainable_elements(&self) -> usize {
        self.trainable().map(|parameter| parameter.var.elem_count()).sum()
    }

    /// The tensors by name, like PyTorch's `state_dict`. They share storage with the variables, so updates change them.
    pub fn weights(&self) -> Weights {
        self.iter().map(|param| (param.name.clone(), param.var.as_detached_tensor())).collect()
    }

    /// [`Parameters::weights`] and the [redundant](Parameters::add_redundant) entries, all of which upstream's code needs.
    pub fn upstream_weights(&self) -> Weights {
        self.weights().into_iter().chain(self.redundant.clone()).collect()
    }

    /// Sets every variable from `weights`, whose names and shapes must match the model's exactly.
    pub fn load(&self, weights: &Weights) -> std::result::Result<(), WeightMismatch> {
        let report = self.compare(weights, &BTreeSet::new());
        match report.is_complete() {
            true => self.set(&report.loaded, weights),
            false => Err(WeightMismatch { problems: report.problems().concat() }),
        }
    }

    /// Sets the variables in `names`. The caller has checked that `weights` has them in the right shapes.
    pub(crate) fn set(
        &self,
        names: &[String],
        weights: &Weights,
    ) -> std::result::Result<(), WeightMismatch> {
        let failed =
            |name, why| WeightMismatch { problems: vec![format!("{name} cannot be set: {why}")] };
        let mut values = Vec::new();
        for name in names {
            let var = &self.by_name[name].var;
            // Copy, since the source may share storage with the variable.
            let value = weights[name].to_dtype(var.dtype());
            let value = value.and_then(|value| value.to_device(var.device())?.copy());
            values.push((name, var, value.map_err(|error| failed(name, error))?));
        }
        let mut values = values.into_iter();
        values.try_for_each(|(name, var, value)| var.set(&value).map_err(|e| failed(name, e)))
    }
}
