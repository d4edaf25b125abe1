//! Finding the model's tensors in a parsed checkpoint.

use super::{
    Fault,
    pickle::{Id, Pickle, Value},
};

/// The keys under which trainers put the state dict, beside their other state.
const WRAPPERS: [&str; 3] = ["model_state_dict", "state_dict", "state"];
const MAX_NAME_BYTES: usize = 1024;
const MAX_DIMENSIONS: usize = 16;

/// Where a tensor's elements lie in one of the archive's storages.
pub(super) struct TensorView<'a> {
    /// PyTorch's class, such as `FloatStorage`.
    pub(super) storage_type: &'a str,
    pub(super) storage_key: &'a str,
    pub(super) offset: usize,
    pub(super) dims: Vec<usize>,
    pub(super) strides: Vec<usize>,
}

pub(super) fn find<'a>(pickle: &Pickle<'a>) -> Result<Vec<(&'a str, TensorView<'a>)>, Fault> {
    let Some(top) = pickle.entries(pickle.root) else {
        return Err("it holds a Python object that only running its code could rebuild; \
                    save `model.state_dict()` instead"
            .into());
    };
    let wrapped = WRAPPERS
        .iter()
        .find_map(|wrapper| pickle.entries(top.iter().find(|(key, _)| key == wrapper)?.1));
    let entries = wrapped.unwrap_or(top);
    let tensors: Vec<_> =
        entries.iter().filter_map(|&(name, id)| Some((name, pickle.tensor(id)?))).collect();
    if tensors.is_empty() {
        let keys: Vec<&str> = entries.iter().take(10).map(|&(key, _)| key).collect();
        let wrappers = WRAPPERS.join(", ");
        return Err(format!(
            "it has no tensors at the top or under {wrappers}; its keys: {keys:?}"
        ));
    }
    Ok(tensors)
}

impl<'a> Pickle<'a> {
    /// The entries of a dict whose keys are text.
    fn entries(&self, id: Id) -> Option<Vec<(&'a str, Id)>> {
        let Value::Dict(items) = &self[id] else { return None };
        let pairs = items.as_chunks().0.iter();
        Some(pairs.filter_map(|&[key, value]| Some((self.text(key)?, value))).collect())
    }

    fn text(&self, id: Id) -> Option<&'a str> {
        let (Value::Text(text) | Value::Global { name: text, .. }) = self[id] else { return None };
        // Bounded, since a pickle can refer to one long text millions of times.
        (text.len() <= MAX_NAME_BYTES).then(|| str::from_utf8(text).ok())?
    }

    fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Value::Sequence(items) = &self[id] { Some(items) } else { None }
    }

    fn size(&self, id: Id) -> Option<usize> {
        if let Value::Int(number) = self[id] { number.try_into().ok() } else { None }
    }

    fn sizes(&self, id: Id) -> Option<Vec<usize>> {
        let items = self.sequence(id).filter(|items| items.len() <= MAX_DIMENSIONS)?;
        items.iter().map(|&item| self.size(item)).collect()
    }

    /// The arguments, if this is a call of one of these functions of `torch._utils`.
    fn rebuilt_by(&self, id: Id, functions: &[&str]) -> Option<&[Id]> {
        let Value::Call { callable, arguments } = self[id] else { return None };
        let is_torch = matches!(self[callable], Value::Global { module: b"torch._utils", .. });
        (is_torch && functions.contains(&self.text(callable)?)).then(|| self.sequence(arguments))?
    }

    fn tensor(&self, id: Id) -> Option<TensorView<'a>> {
        let id = match self.rebuilt_by(id, &["_rebuild_parameter", "_rebuild_parameter_with_state"])
        {
            Some(&[data, ..]) => data,
            _ => id,
        };
        let arguments = self.rebuilt_by(id, &["_rebuild_tensor", "_rebuild_tensor_v2"])?;
        let &[storage, offset, dims, strides, ..] = arguments else { return None };
        let Value::Persistent(storage) = self[storage] else { return None };
        let &[_, storage_type, storage_key, ..] = self.sequence(storage)? else { return None };
        Some(TensorView {
            storage_type: self.text(storage_type)?,
            storage_key: self.text(storage_key)?,
            offset: self.size(offset)?,
            dims: self.sizes(dims)?,
            strides: self.sizes(strides)?,
        })
    }
}
