//! Reading weight files: safetensors, and PyTorch's checkpoints without running anything in them.

mod pickle;
mod state_dict;
mod torch_archive;

use std::{fs::File, io::Read, path::Path};

use candle_core::Device;
use consort_ops::Weights;

use crate::{Error, Result};

/// What is wrong with a file, to be shown after its name.
type Fault = String;

/// Reads a model's weights onto the CPU, from a safetensors file or one written by `torch.save`.
///
/// A PyTorch file may hold a bare state dict, or one under `model_state_dict`, `state_dict` or
/// `state`. Whatever else it holds is passed over. Its pickle is parsed as data: the names of
/// classes and functions in it are compared as text, and nothing is imported or called.
pub fn read_weights(path: impl AsRef<Path>) -> Result<Weights> {
    let path = path.as_ref();
    read(path).map_err(|problem| Error::WeightFile { path: path.to_owned(), problem })
}

fn read(path: &Path) -> Result<Weights, Fault> {
    let mut file = File::open(path).map_err(|error| error.to_string())?;
    let mut start = Vec::new();
    file.by_ref().take(64).read_to_end(&mut start).map_err(|error| error.to_string())?;
    match start.as_slice() {
        [b'P', b'K', 3, 4, ..] => torch_archive::read(file),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => candle_core::safetensors::load(path, &Device::Cpu)
            .map(Weights::from_iter)
            .map_err(|error| format!("this safetensors file is damaged or incomplete ({error})")),
        [0x80, 2..=5, ..] => Err("it is a bare pickle, as PyTorch wrote before version 1.6; \
                                  load it there and save it again with torch.save"
            .into()),
        _ if start.starts_with(b"version https://git-lfs") => {
            Err("it is a Git LFS pointer; fetch the real file with `git lfs pull`".into())
        }
        _ => Err("it is neither a PyTorch checkpoint nor a safetensors file".into()),
    }
}
