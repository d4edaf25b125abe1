//! An optimizer's per-parameter state, and how it is saved.
//!
//! A tensor is saved as `<parameter>.<slot>`, with PyTorch's name for the slot. Names without a
//! dot belong to the optimizer as a whole.

use std::collections::{BTreeMap, btree_map::Entry};

use candle_core::{DType, Device, Tensor, Var};
use consort_ops::{Parameters, Weights};

use super::OptimizerName;
use crate::{Error, Result};

/// The saved tensor that holds the optimizer's name, as bytes.
const OWNER: &str = "optimizer";
const UPDATES: &str = "step";

pub(super) struct State {
    owner: OptimizerName,
    by_parameter: BTreeMap<String, Slots>,
}

/// The state of one parameter.
#[derive(Default)]
pub(super) struct Slots {
    /// The number of updates so far. Counted per parameter, since a parameter may get no gradient in some steps.
    pub(super) updates: u64,
    tensors: BTreeMap<String, Var>,
}

impl Slots {
    /// The state tensor called `name`, which starts as zeros like `weight`.
    pub(super) fn get(&mut self, name: &str, weight: &Var) -> Result<Var> {
        self.get_or(name, || Var::zeros(weight.shape(), weight.dtype(), weight.device()))
    }

    pub(super) fn get_or(
        &mut self,
        name: &str,
        start: impl FnOnce() -> candle_core::Result<Var>,
    ) -> Result<Var> {
        Ok(match self.tensors.entry(name.to_owned()) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(start()?).clone(),
        })
    }
}

impl State {
    pub(super) fn new(owner: OptimizerName) -> Self {
        Self { owner, by_parameter: BTreeMap::new() }
    }

    pub(super) fn of(&mut self, parameter: &str) -> &mut Slots {
        self.by_parameter.entry(parameter.to_owned()).or_default()
    }

    pub(super) fn save(&self) -> Result<Weights> {
        let owner = Tensor::from_iter(self.owner.to_string().bytes(), &Device::Cpu)?;
        let mut saved = Weights::from([(OWNER.to_owned(), owner)]);
        for (name, Slots { updates, tensors }) in &self.by_parameter {
            saved.insert(format!("{name}.{UPDATES}"), Tensor::new(*updates as i64, &Device::Cpu)?);
            saved
                .extend(tensors.iter().map(|(slot, var)| (format!("{name}.{slot}"), var.detach())));
        }
        Ok(saved)
    }

    /// Restores `saved`, or changes nothing on an error. The state of parameters that are not trained is dropped.
    pub(super) fn restore(&mut self, parameters: &Parameters, saved: &Weights) -> Result<()> {
        self.check_owner(saved)?;
        let mut restored = Self::new(self.owner);
        for (key, value) in saved {
            let Some((name, slot)) = key.rsplit_once('.') else { continue };
            let Some(parameter) = parameters.get(name).filter(|param| param.is_trainable) else {
                continue;
            };
            let (slots, weight) = (restored.of(name), &parameter.var);
            let square = super::soap::square_dims(slot, weight);
            let expected = square.as_ref().map_or(weight.dims(), |dims| dims);
            if slot == UPDATES {
                slots.updates = value.to_dtype(DType::I64)?.to_scalar::<i64>()?.max(0) as u64;
            } else if value.dims() == expected {
                let value = value.detach().to_dtype(weight.dtype())?.to_device(weight.device())?;
                slots.tensors.insert(slot.to_owned(), Var::from_tensor(&value)?);
            } else {
                let found = value.dims();
                let problem = format!(
                    "the saved optimizer state is for a different model: {key} has shape \
                     {found:?}, but the parameter has {expected:?}"
                );
                return Err(Error::SavedState { problem });
            }
        }
        *self = restored;
        Ok(())
    }

    fn check_owner(&self, saved: &Weights) -> Result<()> {
        // A saved state without an optimizer's name is taken to be Adam's or AdamW's if it has only Adam's slots.
        let is_adams = |key: &String| {
            let slot = key.rsplit_once('.').map_or("", |(_, slot)| slot);
            ["exp_avg", "exp_avg_sq", UPDATES].contains(&slot)
        };
        let found = match saved.get(OWNER) {
            Some(name) => String::from_utf8_lossy(&name.to_vec1::<u8>()?).into_owned(),
            None if saved.is_empty() => return Ok(()),
            None if !saved.keys().all(is_adams) => "a custom optimizer".to_owned(),
            None if self.owner == OptimizerName::AdamW => return Ok(()),
            None => OptimizerName::Adam.to_string(),
        };
        if found == self.owner.to_string() {
            return Ok(());
        }
        let problem = format!(
            "the saved optimizer state is from {found}, but optimizer.name is {}; resume with \
             {found}, or start a new run from these weights",
            self.owner
        );
        Err(Error::SavedState { problem })
    }
}
