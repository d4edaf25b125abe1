//! Locating each stem's weights in a separator, and remapping them to another set of stems.

use candle_core::Tensor;
use consort_ops::{Parameters, Weights};

use crate::{Error, Result};

/// The location of weights that a model has once per stem.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StemWeights {
    /// A tensor with an equal block for each stem, in stem order.
    Blocks {
        /// The tensor's name.
        name: String,
        /// The axis that the blocks lie along.
        axis: usize,
    },
    /// Like `Blocks`, for the input of a layer that mixes the stems, so that dropping one stem changes the others.
    Mixed {
        /// The tensor's name.
        name: String,
        /// The axis that the blocks lie along.
        axis: usize,
    },
    /// A `ModuleDict` of this name with one entry per stem: a stem's weights are named `<name>.<stem>.*`.
    Named(String),
    /// A `ModuleList` of this name with one entry per stem: stem N's weights are named `<name>.N.*`.
    Layers(String),
}

impl StemWeights {
    /// The weight and bias of a transposed convolution whose output channels are grouped by stem.
    pub(crate) fn of_transposed_conv(layer: &str) -> [Self; 2] {
        [("weight", 1), ("bias", 0)]
            .map(|(part, axis)| Self::Blocks { name: format!("{layer}.{part}"), axis })
    }

    /// Whether the tensor named `tensor` is one of these weights.
    pub fn has(&self, tensor: &str) -> bool {
        match self {
            Self::Blocks { name, .. } | Self::Mixed { name, .. } => name == tensor,
            Self::Layers(list) | Self::Named(list) => {
                tensor.strip_prefix(list).is_some_and(|rest| rest.starts_with('.'))
            }
        }
    }

    /// Remaps these entries of `weights` from a model with the stems `from` to a model with the stems `to`.
    ///
    /// A stem that is only in `to` takes its values from `parameters`. Returns the tensors that got such values.
    pub fn rearrange(
        &self,
        weights: &mut Weights,
        from: &[String],
        to: &[String],
        parameters: &Parameters,
    ) -> Result<Vec<String>> {
        let sources = Vec::from_iter(to.iter().map(|stem| from.iter().position(|it| it == stem)));
        match self {
            Self::Blocks { name, axis } | Self::Mixed { name, axis } => {
                blocks(weights, (name, *axis), from.len(), &sources, parameters)
            }
            Self::Layers(list) => layers(weights, list, from.len(), &sources, parameters),
            Self::Named(list) => named(weights, list, from, to, parameters),
        }
    }
}

fn blocks(
    weights: &mut Weights,
    (name, axis): (&str, usize),
    count: usize,
    sources: &[Option<usize>],
    parameters: &Parameters,
) -> Result<Vec<String>> {
    let (Some(found), Some(init)) = (weights.get_mut(name), parameters.get(name)) else {
        return Ok(Vec::new());
    };
    let init = init.var.as_detached_tensor();
    let (len, mut expected) = (init.dim(axis)? / sources.len().max(1), init.dims().to_vec());
    expected[axis] = len * count;
    if found.dims() != expected {
        let problem = format!("{name} has shape {:?} instead of {expected:?}", found.dims());
        return Err(Error::StemCount { problem });
    }
    let old = found.to_dtype(init.dtype())?.to_device(init.device())?;
    let block = |(index, source): (usize, &Option<usize>)| match source {
        Some(source) => old.narrow(axis, source * len, len),
        None => init.narrow(axis, index * len, len),
    };
    let blocks = sources.iter().enumerate().map(block).collect::<Result<Vec<_>, _>>()?;
    *found = Tensor::cat(&blocks, axis)?.contiguous()?;
    Ok(Vec::from_iter(sources.contains(&None).then(|| name.to_owned())))
}

fn layers(
    weights: &mut Weights,
    list: &str,
    count: usize,
    sources: &[Option<usize>],
    parameters: &Parameters,
) -> Result<Vec<String>> {
    let place = |name: &str| {
        let (index, rest) = name.strip_prefix(list)?.strip_prefix('.')?.split_once('.')?;
        Some((index.parse::<usize>().ok()?, rest.to_owned()))
    };
    let last = weights.keys().filter_map(|name| Some(place(name)?.0)).max();
    let Some(found) = last.map(|last| last.saturating_add(1)) else { return Ok(Vec::new()) };
    if found != count {
        return Err(Error::StemCount { problem: format!("{list} has {found} stems, not {count}") });
    }
    let old = Weights::from_iter(weights.extract_if(.., |name, _| place(name).is_some()));
    for (name, tensor) in old {
        let Some((source, rest)) = place(&name) else { continue };
        if let Some(index) = sources.iter().position(|&it| it == Some(source)) {
            weights.insert(format!("{list}.{index}.{rest}"), tensor);
        }
    }
    let is_new =
        |name: &str| place(name).is_some_and(|(index, _)| sources.get(index) == Some(&None));
    let fresh = Vec::from_iter(parameters.weights().into_iter().filter(|(name, _)| is_new(name)));
    weights.extend(fresh.iter().cloned());
    Ok(fresh.into_iter().map(|(name, _)| name).collect())
}

fn named(
    weights: &mut Weights,
    list: &str,
    from: &[String],
    to: &[String],
    parameters: &Parameters,
) -> Result<Vec<String>> {
    // Released models have `Vocals` as often as `vocals`.
    let rest_of = |name: &str, stem: &str| {
        let (found, rest) =
            name.strip_prefix(list)?.strip_prefix('.')?.split_at_checked(stem.len())?;
        (found.to_lowercase() == stem.to_lowercase() && rest.starts_with('.'))
            .then(|| rest.to_owned())
    };
    if let Some(stem) =
        from.iter().find(|stem| weights.keys().all(|name| rest_of(name, stem).is_none()))
    {
        return Err(Error::StemCount { problem: format!("{list} has no stem named {stem}") });
    }
    let old = Weights::from_iter(
        weights.extract_if(.., |name, _| from.iter().any(|stem| rest_of(name, stem).is_some())),
    );
    let (initial, mut fresh) = (parameters.weights(), Vec::new());
    for stem in to {
        for (name, tensor) in if from.contains(stem) { &old } else { &initial } {
            let Some(rest) = rest_of(name, stem) else { continue };
            fresh.extend((!from.contains(stem)).then(|| name.clone()));
            weights.insert(format!("{list}.{stem}{rest}"), tensor.clone());
        }
    }
    Ok(fresh)
}
