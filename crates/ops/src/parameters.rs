//! A model's named variables.

use std::collections::BTreeMap;

use candle_core::{Result, Tensor, Var};

use crate::refuse;

/// Tensors by name, as a weight file holds them.
pub type Weights = BTreeMap<String, Tensor>;

/// The variables of a model, in the order of their names. A clone shares their storage.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    by_name: BTreeMap<String, Parameter>,
}

/// One named variable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in weight files.
    pub name: String,
    /// Its value.
    pub var: Var,
    /// False for a buffer, such as a running mean, which is saved but never optimised.
    pub is_trainable: bool,
}

/// Why a set of weights does not fit a model. The model is left as it was.
#[derive(Debug, thiserror::Error)]
#[error("{}", describe(.faults))]
pub struct WeightMismatch {
    faults: Vec<String>,
}

fn describe(faults: &[String]) -> String {
    const SHOWN: usize = 6;
    let lines: String = faults.iter().take(SHOWN).map(|fault| format!("\n  {fault}")).collect();
    match faults.len().saturating_sub(SHOWN) {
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

    /// Adds a variable that the model updates by itself.
    pub fn add_buffer(&mut self, name: &str, var: &Var) -> Result<()> {
        self.add(name, var, false)
    }

    fn add(&mut self, name: &str, var: &Var, is_trainable: bool) -> Result<()> {
        if self.by_name.contains_key(name) {
            refuse!("two parameters are named `{name}`");
        }
        let parameter = Parameter { name: name.to_owned(), var: var.clone(), is_trainable };
        self.by_name.insert(name.to_owned(), parameter);
        Ok(())
    }

    /// Every variable, buffers included.
    pub fn iter(&self) -> impl Iterator<Item = &Parameter> {
        self.by_name.values()
    }

    /// The variables that the optimizer updates.
    pub fn trainable(&self) -> impl Iterator<Item = &Parameter> {
        self.iter().filter(|parameter| parameter.is_trainable)
    }

    /// How many numbers the optimizer updates.
    pub fn trainable_elements(&self) -> usize {
        self.trainable().map(|parameter| parameter.var.elem_count()).sum()
    }

    /// The values. They share the variables' storage, so they change with the next update.
    pub fn weights(&self) -> Weights {
        self.iter().map(|each| (each.name.clone(), each.var.as_detached_tensor())).collect()
    }

    /// Sets every variable from `weights`, which must hold just these names, in these shapes.
    pub fn load(&self, weights: &Weights) -> std::result::Result<(), WeightMismatch> {
        let (mut misshapen, mut missing, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for Parameter { name, var, .. } in self.iter() {
            let Some(value) = weights.get(name) else {
                missing.push(format!("{name} is missing"));
                continue;
            };
            let (found, expected) = (value.dims(), var.dims());
            if found != expected {
                misshapen.push(format!("{name} has shape {found:?}; the model's is {expected:?}"));
                continue;
            }
            // A copy, since `value` may be this very variable.
            match value.to_dtype(var.dtype()).and_then(|v| v.to_device(var.device())?.copy()) {
                Ok(value) => values.push((name, var, value)),
                Err(error) => misshapen.push(format!("{name} cannot be converted: {error}")),
            }
        }
        let unused = weights.keys().filter(|name| !self.by_name.contains_key(*name));
        let unused = unused.map(|name| format!("{name} is not in the model"));
        let faults: Vec<String> = misshapen.into_iter().chain(missing).chain(unused).collect();
        if !faults.is_empty() {
            return Err(WeightMismatch { faults });
        }
        values.into_iter().try_for_each(|(name, var, value)| {
            let fault = |error| vec![format!("{name} cannot be set: {error}")];
            var.set(&value).map_err(|error| WeightMismatch { faults: fault(error) })
        })
    }
}
