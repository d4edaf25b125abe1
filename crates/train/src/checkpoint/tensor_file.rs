//! Writes and reads a safetensors file without holding all of its tensors in memory.

use std::{
    borrow::Cow,
    cell::Cell,
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::Path,
    sync::mpsc::Receiver,
};

use candle_core::{Device, Tensor};
use consort_ops::Weights;
use safetensors::{Dtype, View, tensor::Metadata};

/// The tensors of a file that is still to be written.
#[derive(Default)]
pub(crate) struct TensorFile {
    pub(super) held: Weights,
    /// The shapes of further `f32` tensors. They come from `arrivals`, by ascending name, while the file is written.
    pub(super) awaited: BTreeMap<String, Vec<usize>>,
    pub(super) arrivals: Option<Receiver<(String, Tensor)>>,
}

enum Entry<'a> {
    Held(&'a Tensor),
    Awaited(&'a str, &'a [usize], &'a dyn Fn(&str) -> Vec<u8>),
}

impl View for Entry<'_> {
    fn dtype(&self) -> Dtype {
        if let Self::Held(tensor) = self { View::dtype(tensor) } else { Dtype::F32 }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Held(tensor) => tensor.dims(),
            Self::Awaited(_, shape, _) => shape,
        }
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Held(tensor) => tensor.data(),
            Self::Awaited(name, _, receive) => receive(name).into(),
        }
    }

    fn data_len(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}

impl From<Weights> for TensorFile {
    fn from(held: Weights) -> Self {
        Self { held, ..Self::default() }
    }
}

impl TensorFile {
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.awaited.is_empty()
    }

    pub(super) fn write(&self, path: &Path) -> io::Result<()> {
        let is_whole = Cell::new(true);
        let receive =
            |name: &str| match self.arrivals.as_ref().and_then(|arrivals| arrivals.recv().ok()) {
                Some((arrived, tensor)) if arrived == name => tensor.data().into_owned(),
                _ => {
                    is_whole.set(false);
                    Vec::new()
                }
            };
        let held = self.held.iter().map(|(name, tensor)| (name, Entry::Held(tensor)));
        let awaited =
            self.awaited.iter().map(|(name, shape)| (name, Entry::Awaited(name, shape, &receive)));
        safetensors::serialize_to_file(held.chain(awaited), None, path)
            .map_err(io::Error::other)?;
        is_whole
            .get()
            .then_some(())
            .ok_or_else(|| io::Error::other("a rank failed before it had sent its tensors"))
    }
}

/// Reads the tensors whose names `is_wanted`. It trusts the file, so its checksum must have been verified.
pub(super) fn read_some(path: &Path, is_wanted: impl Fn(&str) -> bool) -> io::Result<Weights> {
    let (mut file, mut header_len) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut header_len)?;
    let mut read = |start: u64, len: u64| {
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(8 + start))?;
        file.by_ref().take(len).read_to_end(&mut bytes).map(|_| bytes)
    };
    let header_len = u64::from_le_bytes(header_len);
    let header: Metadata = serde_json::from_slice(&read(0, header_len)?)?;
    let mut tensors = Weights::new();
    for (name, info) in
        BTreeMap::from_iter(header.tensors()).into_iter().filter(|(name, _)| is_wanted(name))
    {
        let (start, end) = info.data_offsets;
        let bytes = read(header_len + start as u64, (end - start) as u64)?;
        let tensor = info
            .dtype
            .try_into()
            .and_then(|dtype| Tensor::from_raw_buffer(&bytes, dtype, &info.shape, &Device::Cpu));
        tensors.insert(name, tensor.map_err(io::Error::other)?);
    }
    Ok(tensors)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_file_whose_tensors_stop_arriving_is_an_error() {
        let ((sender, arrivals), folder) = (channel(), tempfile::tempdir().unwrap());
        sender.send(("a".to_owned(), Tensor::new(&[1f32], &Device::Cpu).unwrap())).unwrap();
        drop(sender);
        let awaited = ["a", "b"].map(|name| (name.to_owned(), vec![1])).into();
        let file = TensorFile { held: Weights::new(), awaited, arrivals: Some(arrivals) };
        assert!(file.write(&folder.path().join("file")).is_err());
    }
}
