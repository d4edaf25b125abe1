//! The zip archive that `torch.save` writes: a pickle, and a file of raw elements per storage.

use std::{
    fs::File,
    io::{BufReader, Read},
};

use candle_core::{DType, Device, Tensor};
use consort_ops::Weights;
use zip::ZipArchive;

use super::{
    Fault, pickle,
    state_dict::{self, TensorView},
};

const MAX_PICKLE_BYTES: u64 = 256 << 20;
/// How much larger than the file its tensors may be, through compression or shared storage.
const MAX_EXPANSION: u64 = 64;

type Archive = ZipArchive<BufReader<File>>;

pub(super) fn read(file: File) -> Result<Weights, Fault> {
    let file_bytes = file.metadata().map_err(|error| error.to_string())?.len();
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(damaged)?;
    let folder = (0..archive.len())
        .filter_map(|index| Some(archive.by_index_raw(index).ok()?.name_raw().to_vec()))
        .find_map(|name| Some(str::from_utf8(&name).ok()?.strip_suffix("/data.pkl")?.to_owned()))
        .ok_or("it is a zip archive, but not a PyTorch checkpoint (it has no data.pkl)")?;
    if entry(&mut archive, &format!("{folder}/byteorder"), 16).is_ok_and(|order| order == b"big") {
        return Err("it was written on a big-endian machine; save it as safetensors there".into());
    }

    let bytes = entry(&mut archive, &format!("{folder}/data.pkl"), MAX_PICKLE_BYTES)?;
    let mut views = state_dict::find(&pickle::parse(&bytes)?)?;
    views.sort_by_key(|(_, view)| view.storage_key);
    let mut bytes_left = file_bytes.saturating_mul(MAX_EXPANSION);
    let mut weights = Weights::new();
    for sharing in views.chunk_by(|(_, a), (_, b)| a.storage_key == b.storage_key) {
        let name = format!("{folder}/data/{}", sharing[0].1.storage_key);
        let storage = entry(&mut archive, &name, bytes_left)?;
        for (name, view) in sharing {
            let tensor = extract(view, &storage, &mut bytes_left);
            weights.insert((*name).to_owned(), tensor.map_err(|fault| format!("{name} {fault}"))?);
        }
    }
    Ok(weights)
}

fn damaged(error: impl std::fmt::Display) -> Fault {
    format!("it is damaged or incomplete ({error}); copy or download it again")
}

fn entry(archive: &mut Archive, name: &str, max_bytes: u64) -> Result<Vec<u8>, Fault> {
    let entry = archive.by_name(name).map_err(|error| damaged(format!("{name}: {error}")))?;
    let (size, mut bytes) = (entry.size(), Vec::new());
    if size > max_bytes {
        return Err(format!("its entry {name} is larger than the limit of {max_bytes} bytes"));
    }
    // One byte more, since the checksum is compared on reaching the end.
    entry.take(size + 1).read_to_end(&mut bytes).map_err(damaged)?;
    Ok(bytes)
}

fn extract(view: &TensorView, storage: &[u8], bytes_left: &mut u64) -> Result<Tensor, Fault> {
    let dtype = match view.storage_type {
        "FloatStorage" => DType::F32,
        "DoubleStorage" => DType::F64,
        "HalfStorage" => DType::F16,
        "BFloat16Storage" => DType::BF16,
        "LongStorage" => DType::I64,
        "IntStorage" => DType::I32,
        "ShortStorage" => DType::I16,
        "ByteStorage" | "BoolStorage" => DType::U8,
        other => return Err(format!("is a {other}, which Consort does not read")),
    };
    let width = dtype.size_in_bytes();
    let size = view.dims.iter().try_fold(width, |size, &dim| size.checked_mul(dim));
    *bytes_left = (size.and_then(|size| bytes_left.checked_sub(size as u64))).ok_or_else(|| {
        format!("makes the tensors over {MAX_EXPANSION} times as large as the file")
    })?;
    let bytes = gather(view, storage, width).ok_or("reaches outside its storage")?;
    Tensor::from_raw_buffer(&bytes, dtype, &view.dims, &Device::Cpu)
        .map_err(|error| error.to_string())
}

/// The view's elements in row-major order, copied in the longest runs that are contiguous.
fn gather(view: &TensorView, storage: &[u8], width: usize) -> Option<Vec<u8>> {
    let mut axes: Vec<(usize, usize)> =
        view.dims.iter().copied().zip(view.strides.iter().copied()).collect();
    if axes.len() != view.dims.len() || view.dims.contains(&0) {
        return view.dims.contains(&0).then(Vec::new);
    }
    let mut run = 1;
    while let Some((len, _)) = axes.pop_if(|&mut (len, stride)| len == 1 || stride == run) {
        run *= len;
    }
    let mut bytes = Vec::new();
    for mut index in 0..axes.iter().map(|(len, _)| len).product() {
        let mut start = view.offset;
        for &(len, stride) in axes.iter().rev() {
            start = start.checked_add((index % len).checked_mul(stride)?)?;
            index /= len;
        }
        bytes.extend_from_slice(storage.get(start.checked_mul(width)?..)?.get(..run * width)?);
    }
    Some(bytes)
}
