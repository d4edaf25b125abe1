//! Writing weights as a bare state dict, the way that `torch.save` would.

use std::io::{self, Seek, Write};

use candle_core::{DType, Tensor};
use consort_ops::Weights;
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

pub(super) fn write_torch(file: impl Write + Seek, weights: &Weights) -> io::Result<()> {
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .with_alignment(64);
    let mut archive = ZipWriter::new(file);
    let mut add = |name: &str, bytes: &[u8]| {
        let is_large = bytes.len() >= u32::MAX as usize;
        archive.start_file(format!("archive/{name}"), options.large_file(is_large))?;
        archive.write_all(bytes)
    };
    add("data.pkl", &pickle(weights)?)?;
    add("byteorder", b"little")?;
    for (key, tensor) in weights.values().enumerate() {
        let mut bytes = Vec::new();
        tensor.write_bytes(&mut bytes).map_err(io::Error::other)?;
        add(&format!("data/{key}"), &bytes)?;
    }
    add("version", b"3\n")?;
    archive.finish()?.flush()
}

/// Protocol 2: `(` marks the start of a tuple that `t` ends, `c` names a class, `R` calls one, `Q`
/// fetches a storage, and `u` fills the dictionary `}`.
fn pickle(weights: &Weights) -> io::Result<Vec<u8>> {
    let text =
        |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    let number = |number: usize| [&[0x8a, 8], &(number as u64).to_le_bytes()[..]].concat();
    let tuple = |numbers: &[usize]| {
        [b"(".to_vec(), numbers.iter().flat_map(|&each| number(each)).collect(), b"t".to_vec()]
            .concat()
    };
    let mut bytes = b"\x80\x02}(".to_vec();
    for (key, (name, tensor)) in weights.iter().enumerate() {
        let class = format!("ctorch\n{}Storage\n", storage_type(name, tensor)?).into_bytes();
        let storage = [
            text("storage"),
            class,
            text(&key.to_string()),
            text("cpu"),
            number(tensor.elem_count()),
        ];
        let strides = candle_core::Layout::contiguous(tensor.shape());
        let view = [number(0), tuple(tensor.dims()), tuple(strides.stride())];
        bytes.extend(text(name));
        bytes.extend(b"ctorch._utils\n_rebuild_tensor_v2\n((");
        bytes.extend([&*storage.concat(), b"tQ", &view.concat()].concat());
        // It needs no gradient, and has no hooks.
        bytes.extend(b"\x89ccollections\nOrderedDict\n)RtR");
    }
    bytes.extend(b"u.");
    Ok(bytes)
}

fn storage_type(name: &str, tensor: &Tensor) -> io::Result<&'static str> {
    match tensor.dtype() {
        DType::F32 => Ok("Float"),
        DType::F64 => Ok("Double"),
        DType::F16 => Ok("Half"),
        DType::BF16 => Ok("BFloat16"),
        DType::I64 => Ok("Long"),
        DType::U8 => Ok("Byte"),
        other => Err(io::Error::other(format!("{name} is {other:?}; write a .safetensors file"))),
    }
}
