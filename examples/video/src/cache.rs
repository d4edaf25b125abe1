//! Tensors that are made once, and then read from a folder that runs and ranks share.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, safetensors};
use consort_data::Monitor;
use xxhash_rust::xxh3::xxh3_128;

const NAME: &str = "tensor";

/// Without a folder, nothing is kept.
pub(crate) struct Cache(pub(crate) Option<PathBuf>);

impl Cache {
    /// `what` says all that the tensor depends on. A damaged file is made again.
    pub(crate) fn get(&self, what: &str, make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        let Some(root) = &self.0 else { return make() };
        let hash = format!("{:032x}", xxh3_128(what.as_bytes()));
        let folder = root.join(&hash[..2]);
        let path = folder.join(hash).with_extension("safetensors");
        let read = || safetensors::load(&path, &Device::Cpu).ok()?.remove(NAME);
        if let Some(tensor) = Monitor::stage("reading the cache", Some(&path), read) {
            return Ok(tensor);
        }
        let tensor = make()?;
        let write = || {
            fs::create_dir_all(&folder)?;
            let partial = tempfile::NamedTempFile::new_in(&folder)?;
            tensor.save_safetensors(NAME, partial.path())?;
            anyhow::Ok(partial.persist(&path)?)
        };
        write().with_context(|| {
            format!("cannot write in {}; change cache_dir, or set cache to false", root.display())
        })?;
        Ok(tensor)
    }
}
