//! Sums and gathers of tensors. The data moves once the coordinator (the hub) has seen all ranks make the same call.

mod host;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod mpi;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod nccl;

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
};

use candle_core::{Device, Shape, Tensor};
use xxhash_rust::xxh3::Xxh3;

pub(super) use self::{host::Transport, memory::SharedMemory, mpi::Mpi};
use super::{link::Link, wire::Operation};
use crate::{
    Error, Owned, Ready, Result, SumOrder,
    routes::{self, Medium},
};

/// Moves a rank's tensors: through NCCL on a GPU, and otherwise through `transport`.
pub(super) struct Mover {
    transport: Transport,
    /// Created by the first transfer on a GPU.
    #[cfg(feature = "cuda")]
    nccl: Option<nccl::Communicator>,
}

/// The tensors of one call that have the same owner, and so travel together.
#[derive(Default)]
struct Parcel {
    shapes: Vec<Shape>,
    /// For each value that this rank has, that value of each tensor. They are contiguous, and on the call's device.
    values: Vec<Vec<Tensor>>,
}

type Parcels = BTreeMap<usize, Parcel>;

impl Mover {
    pub(super) fn new(transport: Transport) -> Self {
        Self {
            transport,
            #[cfg(feature = "cuda")]
            nccl: None,
        }
    }

    /// Starts a sum in `order`, or else a gather. Results on a GPU may be read only after [`Mover::wait`].
    pub(super) fn start(
        &mut self,
        link: &Link,
        order: Option<&SumOrder>,
        device: &Device,
        ready: &Ready,
        tensors: Vec<Owned>,
    ) -> Result<Vec<Option<Tensor>>> {
        let layout =
            Vec::from_iter(tensors.iter().map(|tensor| (tensor.owner, tensor.shape.elem_count())));
        let mut hasher = Xxh3::new();
        (order, &layout).hash(&mut hasher);
        let is_through_nccl = cfg!(feature = "cuda") && device.is_cuda();
        let (is_sum, elements) = (order.is_some(), layout.iter().map(|(_, len)| len).sum());
        link.call(
            Operation::Transfer { is_sum, elements, layout: hasher.finish(), is_through_nccl },
            &[],
        )?;

        let place = if is_through_nccl { device } else { &Device::Cpu };
        let failed = |error: candle_core::Error| link.error(error);
        let is_in_place =
            |value: &Tensor| value.is_contiguous() && value.device().same_device(place);
        let needs_copies = !tensors.iter().flat_map(|tensor| &tensor.values).all(is_in_place);
        if needs_copies {
            ready.wait().map_err(failed)?;
        }
        let parcels = by_owner(tensors, place).map_err(failed)?;
        let results = match place {
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => {
                let ready = Some(ready).filter(|_| !needs_copies);
                nccl::start(&mut self.nccl, link, gpu, order, ready, &parcels)?
            }
            _ => host::run(&mut self.transport, link, order, &parcels)?,
        };
        let mut results =
            BTreeMap::from_iter(results.into_iter().map(|(owner, list)| (owner, list.into_iter())));
        let next =
            |(owner, _)| results.get_mut(&owner)?.next().map(|result| result.to_device(device));
        layout.into_iter().map(next).map(|result| result.transpose().map_err(failed)).collect()
    }

    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub(super) fn wait(&mut self, link: &Link) -> Result<()> {
        #[cfg(feature = "cuda")]
        nccl::wait(&mut self.nccl, link)?;
        Ok(())
    }

    /// Shuts down NCCL and MPI cleanly, after all ranks have finished.
    pub(super) fn finish(&mut self, link: &Link) -> Result<()> {
        #[cfg(feature = "cuda")]
        self.nccl.take().map(|nccl| nccl.finish(link)).transpose()?;
        match std::mem::replace(&mut self.transport, Transport::Hub) {
            Transport::Mpi(mpi) => mpi.finish().map_err(|error| link.error(error)),
            _ => Ok(()),
        }
    }
}

fn by_owner(tensors: Vec<Owned>, device: &Device) -> candle_core::Result<Parcels> {
    let mut parcels = Parcels::new();
    for Owned { owner, shape, values } in tensors {
        let parcel = parcels.entry(owner).or_default();
        parcel.shapes.push(shape);
        parcel.values.resize_with(values.len(), Vec::new);
        for (list, value) in parcel.values.iter_mut().zip(values) {
            list.push(value.detach().to_device(device)?.contiguous()?);
        }
    }
    Ok(parcels)
}

/// Sums `pieces` in `order`, or else gathers them. Returns the pieces that this rank ends with, by owner.
fn route<M: Medium<Error = Error>>(
    medium: &mut M,
    link: &Link,
    order: Option<&SumOrder>,
    pieces: BTreeMap<usize, Vec<M::Piece>>,
) -> Result<BTreeMap<usize, M::Piece>> {
    if let Some(order) = order {
        let sum = routes::reduce(medium, link.rank, order, pieces)?;
        return Ok(sum.into_iter().map(|sum| (link.rank, sum)).collect());
    }
    let owners = Vec::from_iter(pieces.keys().copied());
    let held = pieces.into_iter().filter_map(|(owner, mut values)| Some((owner, values.pop()?)));
    routes::spread(medium, [link.rank, link.world_size], &owners, held.collect())
}
