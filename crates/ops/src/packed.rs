//! Weights that are converted and packed once, for inference on a CPU.

use std::{
    cell::Cell,
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use candle_core::{Layout, Result, Tensor};

use crate::{
    Parameters,
    cpu::{Isa, packed::PackedWeight},
    scoped,
};

/// A layer with fewer rows of input keeps its own weights, since packing them would cost more than it saves.
const MIN_ROWS: usize = 48;

thread_local! {
    static CURRENT: Cell<Option<PackedWeights>> = const { Cell::new(None) };
}

/// The format of [`PackedWeights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packing {
    /// Weights and inputs are rounded to `bfloat16`.
    Bf16,
    /// Weights and inputs are quantised to 8 bits, with a scale for each run of up to 256 input features in each row.
    /// On x86 without VNNI, weights have 7 bits.
    Int8,
}

/// Copies of a model's linear layers' weights in a smaller format, each made when it is first used.
///
/// The copies do not follow later changes of the parameters, so drop this value before the model trains again.
#[derive(Clone)]
pub struct PackedWeights(Arc<Store>);

struct Store {
    packing: Packing,
    /// The parameters by the address of their storage, which cannot be reused while they are held here.
    parameters: HashMap<usize, Tensor>,
    copies: Mutex<HashMap<usize, Vec<View>>>,
}

/// A packed view of a parameter.
type View = (Layout, Arc<PackedWeight>);

impl PackedWeights {
    /// Prepares to pack any of `parameters`.
    pub fn new(parameters: &Parameters, packing: Packing) -> Self {
        let tensors = parameters.iter().map(|parameter| parameter.var.as_tensor().clone());
        let parameters = tensors.map(|tensor| (address(&tensor), tensor)).collect();
        Self(Arc::new(Store { packing, parameters, copies: Mutex::default() }))
    }

    /// Runs `work`, in which this thread's linear layers use the packed weights on a CPU, unless their tape records.
    pub fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        scope(Some(self.clone()), work)
    }

    /// The packed copies of a layer's `weights`; `None` if the layer should use its own.
    pub(crate) fn of(
        &self,
        isa: Isa,
        weights: &[Tensor],
        rows: usize,
    ) -> Result<Option<Vec<Arc<PackedWeight>>>> {
        let is_parameter = |weight| self.0.parameters.contains_key(&address(weight));
        if rows < MIN_ROWS || !weights.iter().all(is_parameter) {
            return Ok(None);
        }
        weights.iter().map(|weight| self.copy(isa, weight).map(Some)).collect()
    }

    fn copy(&self, isa: Isa, weight: &Tensor) -> Result<Arc<PackedWeight>> {
        let (address, layout) = (address(weight), weight.layout());
        let find = |copies: &[View]| {
            copies.iter().find(|copy| copy.0 == *layout).map(|copy| copy.1.clone())
        };
        if let Some(copy) = find(self.copies().entry(address).or_default()) {
            return Ok(copy);
        }
        // The lock is free meanwhile, since this thread may take over another chunk's work while it waits for tasks.
        let packed = Arc::new(PackedWeight::new(isa, self.0.packing, weight)?);
        let mut all = self.copies();
        let copies = all.entry(address).or_default();
        Ok(find(copies).unwrap_or_else(|| copies.push_mut((layout.clone(), packed)).1.clone()))
    }

    fn copies(&self) -> MutexGuard<'_, HashMap<usize, Vec<View>>> {
        self.0.copies.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for PackedWeights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("PackedWeights").field(&self.0.packing).finish()
    }
}

fn address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

pub(crate) fn current() -> Option<PackedWeights> {
    let weights = CURRENT.take();
    CURRENT.set(weights.clone());
    weights
}

pub(crate) fn scope<T>(weights: Option<PackedWeights>, work: impl FnOnce() -> T) -> T {
    scoped::with(&CURRENT, weights, work)
}
