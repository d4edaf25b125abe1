//! Weight files: safetensors, and PyTorch's checkpoints without running anything in them.

mod pickle;
mod state_dict;
mod torch_archive;
mod writing;

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufWriter, Read},
    path::Path,
};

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

/// Writes safetensors if `path` ends in `.safetensors`, and otherwise a bare state dict that
/// `torch.load` reads. The file is replaced whole or not at all.
pub fn write_weights(path: impl AsRef<Path>, weights: &Weights) -> io::Result<()> {
    let (path, unfinished) = (path.as_ref(), path.as_ref().with_added_extension("unfinished"));
    let write = || {
        let file = File::create(&unfinished)?;
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors")) {
            let tensors = HashMap::from_iter(weights.clone());
            candle_core::safetensors::save(&tensors, &unfinished).map_err(io::Error::other)?;
            // safetensors replaces the file with one that only its owner may read.
            fs::set_permissions(&unfinished, file.metadata()?.permissions())?;
        } else {
            writing::write_torch(BufWriter::new(file), weights)?;
        }
        File::options().append(true).open(&unfinished)?.sync_all()?;
        fs::rename(&unfinished, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&unfinished)))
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
