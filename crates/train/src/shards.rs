//! Gives each parameter to one rank, its owner, which gets its summed gradient and keeps its optimizer state and EMA.
//!
//! A parameter is never split, so that an optimizer such as Muon sees whole matrices, and computes the same bits as on
//! a single rank.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use candle_core::{DType, Tensor, TensorId};
use consort_dist::{Collective, Owned};
use consort_ops::{Parameter, Parameters};

use crate::{MovingAverage, Result};

#[derive(Clone)]
pub(crate) struct Shards<'a> {
    world: &'a dyn Collective,
    model: &'a Parameters,
    owners: HashMap<TensorId, usize>,
    /// The parameters that this rank owns, and those that are not `f32`, which cannot be sent and so are on every rank.
    pub(crate) local: Parameters,
}

/// The owner of each variable of `groups`. Each group in turn is spread as evenly as its largest tensors allow.
pub(crate) fn owners(groups: &[&Parameters], world_size: usize) -> HashMap<TensorId, usize> {
    let mut loads = BinaryHeap::from_iter((0..world_size).map(|rank| Reverse((0, rank))));
    let mut owners = HashMap::new();
    for group in groups {
        let mut variables = Vec::from_iter(group.iter().map(|parameter| &parameter.var));
        variables.sort_by_key(|variable| Reverse(variable.elem_count()));
        for variable in variables {
            owners.entry(variable.id()).or_insert_with(|| {
                let Reverse((load, rank)) = loads.pop().unwrap_or_default();
                loads.push(Reverse((load + variable.elem_count(), rank)));
                rank
            });
        }
    }
    owners
}

impl<'a> Shards<'a> {
    /// `trained` is each objective's parameters, so that every rank gets its part of each update.
    pub(crate) fn new(
        model: &'a Parameters,
        trained: &[&Parameters],
        world: &'a dyn Collective,
    ) -> Result<Self> {
        let (owners, mut local) =
            (owners(&[trained, &[model]].concat(), world.world_size()), Parameters::new());
        for Parameter { name, var, is_trainable, .. } in model.iter() {
            if owners[&var.id()] == world.rank() || var.dtype() != DType::F32 {
                let add =
                    if *is_trainable { Parameters::add_trainable } else { Parameters::add_buffer };
                add(&mut local, name, var)?;
            }
        }
        Ok(Self { world, model, owners, local })
    }

    pub(crate) fn owners(&self) -> &HashMap<TensorId, usize> {
        &self.owners
    }

    /// Sets each of `parameters` to its owner's value. All ranks must call it together.
    pub(crate) fn gather<'b>(&self, parameters: impl Iterator<Item = &'b Parameter>) -> Result<()> {
        if self.world.world_size() == 1 {
            return Ok(());
        }
        let parameters =
            Vec::from_iter(parameters.filter(|parameter| parameter.var.dtype() == DType::F32));
        let values = parameters
            .iter()
            .map(|parameter| self.local.get(&parameter.name).map(|it| it.var.detach()));
        let values =
            gather_values(self.world, &self.owners, parameters.iter().copied().zip(values))?;
        let mut remote = parameters
            .into_iter()
            .zip(values)
            .filter(|(parameter, _)| self.local.get(&parameter.name).is_none());
        Ok(remote.try_for_each(|(parameter, value)| parameter.var.set(&value))?)
    }

    /// Runs `work` with all ranks' shares of the EMA in the model, and then restores the training weights.
    pub(crate) fn with_average<T>(
        &self,
        average: &MovingAverage,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outcome = average
            .swapped_in(&self.local, || self.gather(self.model.iter()).and_then(|()| work()))??;
        self.gather(self.model.iter()).map(|()| outcome)
    }
}

/// Gives every rank a value for each parameter, which only that parameter's owner has.
pub(crate) fn gather_values<'a>(
    world: &dyn Collective,
    owners: &HashMap<TensorId, usize>,
    values: impl Iterator<Item = (&'a Parameter, Option<Tensor>)>,
) -> Result<Vec<Tensor>> {
    let owned = |(Parameter { var, .. }, value): (&'a Parameter, Option<Tensor>)| {
        let (owner, shape) = (owners[&var.id()], var.shape().clone());
        (var.device(), Owned { owner, shape, values: Vec::from_iter(value) })
    };
    let (devices, tensors): (Vec<_>, Vec<_>) = values.map(owned).unzip();
    let Some(first) = devices.first() else { return Ok(Vec::new()) };
    let values = world.gather_owned(first, tensors)?.into_iter().zip(&devices);
    Ok(values.map(|(value, device)| value.to_device(device)).collect::<Result<_, _>>()?)
}

/// The most elements of `parameters` that any of `world_size` ranks owns.
pub(crate) fn largest_share(parameters: &Parameters, world_size: usize) -> usize {
    let (owners, mut loads) = (owners(&[parameters], world_size), vec![0; world_size]);
    parameters
        .iter()
        .for_each(|Parameter { var, .. }| loads[owners[&var.id()]] += var.elem_count());
    loads.into_iter().max().unwrap_or(0)
}
