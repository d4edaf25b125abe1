//! Finding a library's file, and a function in it.

use std::{
    env,
    ffi::c_void,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use crate::Library::{self, *};

const ROOTS: [&str; 3] = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"];

/// The names that it has with CUDA 13 and with CUDA 12, and what installs it.
fn files_of(library: Library) -> (&'static [&'static str], &'static str) {
    const TOOLKIT: &str = "the CUDA toolkit";
    match library {
        Driver => (&["libcuda.so.1"], "NVIDIA's driver"),
        Runtime => (&["libcudart.so.13", "libcudart.so.12"], TOOLKIT),
        Nvrtc => (&["libnvrtc.so.13", "libnvrtc.so.12"], TOOLKIT),
        Cublas => (&["libcublas.so.13", "libcublas.so.12"], TOOLKIT),
        Curand => (&["libcurand.so.10"], TOOLKIT),
        Cudnn => (&["libcudnn.so.9"], "cuDNN 9"),
        Cufft => (&["libcufft.so.12", "libcufft.so.11"], TOOLKIT),
        Nccl => (&["libnccl.so.2"], "NCCL"),
    }
}

pub(crate) fn open(library: Library) -> Result<&'static libloading::Library, String> {
    static OPEN: [OnceLock<Result<libloading::Library, String>>; Nccl as usize + 1] =
        [const { OnceLock::new() }; _];
    OPEN[library as usize].get_or_init(|| search(library)).as_ref().map_err(String::clone)
}

/// Where the system's loader looks, and then in the toolkit.
fn search(library: Library) -> Result<libloading::Library, String> {
    let (files, package) = files_of(library);
    let roots =
        ROOTS.iter().filter_map(env::var_os).map(PathBuf::from).chain(["/usr/local/cuda".into()]);
    let roots = roots.filter(|root| root.is_absolute());
    let folders = [PathBuf::new()]
        .into_iter()
        .chain(roots.flat_map(|root| ["lib64", "lib"].map(|it| root.join(it))));
    let paths = folders.flat_map(|folder| files.iter().map(move |file| Path::join(&folder, file)));
    // SAFETY: these are the libraries that the program would otherwise have loaded at its start.
    let found = paths.into_iter().find_map(|path| unsafe { libloading::Library::new(path) }.ok());
    found.ok_or_else(|| {
        format!(
            "{} cannot be loaded; install {package}, or add its folder to LD_LIBRARY_PATH",
            files.join(" or ")
        )
    })
}

pub(crate) fn address(library: Library, function: &str) -> Option<*mut c_void> {
    // SAFETY: the address is only jumped to, by callers that know its type.
    unsafe { open(library).ok()?.get::<*mut c_void>(function) }.ok().map(|symbol| *symbol)
}
