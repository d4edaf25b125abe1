//! A card that is simulated on the CPU, so that all of the GPU path but the driver runs in tests.
//!
//! Consort's kernels are compiled from their own source by the host's C++ compiler, behind
//! `shim.hpp`. NVIDIA's libraries are stood in for by their definitions.

mod libraries;

use std::{
    cell::Cell,
    collections::HashMap,
    ffi::c_void,
    process::Command,
    sync::{LazyLock, Mutex},
};

use candle_core::{CpuStorage, Device, Error, Result, Shape, Storage, Tensor};
use libloading::Library;

use super::{
    Card,
    backend::{Address, Backend},
    check::Trust,
    descriptors::{Convolution, Fft, Gemm},
    launch::Arguments,
    sources::Source,
};
use crate::refuse;

thread_local! {
    static STAND_IN: Cell<Option<&'static Card>> = const { Cell::new(None) };
}

pub(super) fn card() -> &'static Card {
    static SIMULATOR: LazyLock<Simulator> = LazyLock::new(Simulator::default);
    static CARD: LazyLock<Card> =
        LazyLock::new(|| Card { backend: &*SIMULATOR, trust: Trust::blind() });
    STAND_IN.get().unwrap_or(&CARD)
}

#[derive(Default)]
pub(super) struct Simulator {
    /// Locked for a whole launch, since a library has one set of fibers.
    state: Mutex<State>,
    /// Text of the kernels, and what to put in its place.
    fault: Option<(&'static str, &'static str)>,
}

#[derive(Default)]
struct State {
    compiled: HashMap<&'static str, Library>,
    launches: HashMap<&'static str, usize>,
}

impl Simulator {
    fn compile(&self, source: Source) -> Result<Library> {
        let mut text = [include_str!("shim.hpp"), &source.text()].concat();
        text.extend(source.kernels().map(|kernel| format!("SIMULATE({kernel})\n")));
        if let Some((right, wrong)) = self.fault {
            text = text.replace(right, wrong);
        }
        let folder = tempfile::tempdir()?;
        let [input, output] = ["kernels.cpp", "kernels.so"].map(|name| folder.path().join(name));
        std::fs::write(&input, text)?;
        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]);
        let compiled = compiler.arg("-o").arg(&output).arg(input).output();
        let compiled = compiled.or_else(|error| refuse!("a simulated GPU needs `c++`: {error}"))?;
        if !compiled.status.success() {
            refuse!(
                "{} does not compile:\n{}",
                source.name,
                String::from_utf8_lossy(&compiled.stderr)
            );
        }
        // SAFETY: it was just built from this crate's source, which runs nothing when it is loaded.
        unsafe { Library::new(output) }.map_err(Error::wrap)
    }
}

impl Backend for Simulator {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn identity(&self) -> String {
        "a simulated card".to_owned()
    }

    fn has_tensor_cores(&self) -> bool {
        true
    }

    /// So little that small tests are cut into batches.
    fn scratch_len(&self) -> usize {
        1 << 12
    }

    /// An element that no kernel writes stays a NaN, and so does one that is read from beside it.
    fn uninitialised(&self, shape: Shape) -> Result<Tensor> {
        const MARGIN: usize = 64;
        let len = shape.elem_count();
        Tensor::new(vec![f32::NAN; len + 2 * MARGIN], &Device::Cpu)?
            .narrow(0, MARGIN, len)?
            .reshape(shape)
    }

    fn address(&self, tensor: &Tensor) -> Result<Address> {
        let (storage, layout) = tensor.storage_and_layout();
        let start = match &*storage {
            Storage::Cpu(CpuStorage::F32(all)) => all.as_ptr() as Address,
            Storage::Cpu(CpuStorage::F64(all)) => all.as_ptr() as Address,
            Storage::Cpu(CpuStorage::U32(all)) => all.as_ptr() as Address,
            _ => refuse!("no GPU kernel takes {:?}", tensor.dtype()),
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as Address)
    }

    fn launch(
        &self,
        source: Source,
        kernel: &'static str,
        blocks: u32,
        all: &Arguments,
    ) -> Result<()> {
        type Entry = unsafe extern "C" fn(u32, *const *mut c_void, *const u32, u32) -> i32;
        let mut state = self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        if !state.compiled.contains_key(source.name) {
            state.compiled.insert(source.name, self.compile(source)?);
        }
        *state.launches.entry(kernel).or_default() += 1;
        // SAFETY: the type is that of `SIMULATE`, which checks the arguments against the kernel's
        // parameters. The addresses among them hold by the trait's contract.
        let outcome = unsafe {
            let entry = state.compiled[source.name].get::<Entry>(format!("simulate_{kernel}"));
            let count = all.kinds.len() as u32;
            entry.map_err(Error::wrap)?(blocks, all.pointers().as_ptr(), all.kinds.as_ptr(), count)
        };
        match outcome {
            0 if blocks > 0 => Ok(()),
            0 => refuse!("{kernel} was given no blocks"),
            1 => refuse!("{kernel} does not take arguments of the kinds {:?}", all.kinds),
            _ => refuse!("threads of {kernel} wait for ever for others"),
        }
    }

    fn multiply(&self, gemm: &Gemm, addresses: [Address; 3]) -> Result<()> {
        // SAFETY: by the trait's contract.
        unsafe { libraries::multiply(gemm, addresses) }
    }

    fn convolve(&self, convolution: &Convolution, addresses: [Address; 3]) -> Result<()> {
        // SAFETY: by the trait's contract.
        unsafe { libraries::convolve(convolution, addresses) }
    }

    fn transform(&self, fft: &Fft, addresses: [Address; 2]) -> Result<()> {
        // SAFETY: by the trait's contract.
        unsafe { libraries::transform(fft, addresses) }
    }
}

#[cfg(test)]
impl Simulator {
    pub(super) fn with_fault(right: &'static str, wrong: &'static str) -> Self {
        Self { fault: Some((right, wrong)), ..Self::default() }
    }

    pub(super) fn launches(&self, kernel: &str) -> usize {
        self.state.lock().unwrap().launches.get(kernel).copied().unwrap_or(0)
    }
}

#[cfg(test)]
impl Card {
    pub(super) fn standing_in<T>(&'static self, work: impl FnOnce() -> T) -> T {
        STAND_IN.set(Some(self));
        crate::Kernels::SimulatedGpu.scope(work).unwrap()
    }
}
