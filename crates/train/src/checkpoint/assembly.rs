//! Brings the ranks' shares of a checkpoint's file to rank 0 a little at a time, so that no rank holds all of it.

use std::{
    collections::BTreeMap,
    sync::mpsc::{SyncSender, sync_channel},
};

use candle_core::{DType, Device, Tensor};
use consort_dist::{Collective, Owned};
use consort_ops::Weights;
use serde::{Deserialize, Serialize};

use super::TensorFile;
use crate::{Result, exchange::combine};

/// A file is sent in at least this many parts, of at most about `MAX_PART_LEN` elements.
const MIN_PARTS: usize = 32;
const MAX_PART_LEN: usize = 1 << 24;

/// One rank's tensors: the shapes of those in `f32`, and the rest, such as step counts, as a safetensors file.
#[derive(Serialize, Deserialize)]
struct Listing {
    shapes: BTreeMap<String, Vec<usize>>,
    others: Vec<u8>,
}

/// The tensors of one file that are still to be sent.
pub(crate) struct Assembly {
    local: Weights,
    /// The rank and the shape of each tensor.
    plan: BTreeMap<String, (usize, Vec<usize>)>,
    writer: SyncSender<(String, Tensor)>,
}

impl Assembly {
    /// Joins all ranks' `local` tensors into a file for rank 0 to write. The write waits for [`Assembly::send`].
    pub(crate) fn begin(
        world: &dyn Collective,
        local: Weights,
    ) -> Result<(TensorFile, Option<Self>)> {
        if world.world_size() == 1 {
            return Ok((local.into(), None));
        }
        let (local, others): (Weights, Weights) =
            local.into_iter().partition(|(_, tensor)| tensor.dtype() == DType::F32);
        let shapes =
            local.iter().map(|(name, tensor)| (name.clone(), tensor.dims().to_vec())).collect();
        let others = safetensors::serialize(others, None).map_err(candle_core::Error::from)?;
        let mut files = Vec::new();
        let plan = combine(world, &Listing { shapes, others }, |ranks| {
            let mut plan = BTreeMap::new();
            for (rank, Listing { shapes, others }) in ranks.into_iter().enumerate() {
                plan.extend(shapes.into_iter().map(|(name, shape)| (name, (rank, shape))));
                files.push(others);
            }
            plan
        })?;
        let ((writer, arrivals), mut held) = (sync_channel(0), Weights::new());
        for bytes in files {
            held.extend(candle_core::safetensors::load_buffer(&bytes, &Device::Cpu)?);
        }
        let awaited = plan.iter().map(|(name, (_, shape))| (name.clone(), shape.clone())).collect();
        Ok((
            TensorFile { held, awaited, arrivals: Some(arrivals) },
            Some(Self { local, plan, writer }),
        ))
    }

    /// Sends the tensors to rank 0, which must have started to write the file.
    pub(crate) fn send(self, world: &dyn Collective, device: &Device) -> Result<()> {
        let len_of = |(_, shape): &(usize, Vec<usize>)| shape.iter().product::<usize>();
        let part_len =
            (self.plan.values().map(len_of).sum::<usize>() / MIN_PARTS).min(MAX_PART_LEN);
        let (mut names, mut part, mut len) = (Vec::new(), Vec::new(), 0);
        for (index, (name, entry @ (owner, shape))) in self.plan.iter().enumerate() {
            let values =
                Vec::from_iter(self.local.get(name).filter(|_| *owner == world.rank()).cloned());
            names.push(name);
            part.push(Owned { owner: *owner, shape: shape.clone().into(), values });
            len += len_of(entry);
            if len < part_len && index + 1 < self.plan.len() {
                continue;
            }
            len = 0;
            let tensors = world.gather_owned(device, std::mem::take(&mut part))?;
            for (name, tensor) in names.drain(..).zip(tensors).filter(|_| world.rank() == 0) {
                // If the writer has failed, collecting its result returns the error.
                let _ = self.writer.send((name.clone(), tensor.to_device(&Device::Cpu)?));
            }
        }
        Ok(())
    }
}
