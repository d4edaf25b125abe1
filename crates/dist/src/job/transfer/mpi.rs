//! Sends chunks of tensors between hosts, through any MPI library with the standard ABI of MPI 5.
//!
//! The library is loaded at run time. Each transfer is non-blocking and polled, so that a rank can abandon one that
//! will never finish.

use std::{
    env,
    ffi::{CStr, c_char, c_int, c_void},
    mem::ManuallyDrop,
    path::PathBuf,
    ptr,
};

use libloading::Library;

pub(super) const CHUNK_LEN: usize = 1 << 19;
const LIBRARY: &str = "libmpi_abi.so.1";

/// MPI handles are pointer-sized, and the ABI defines the ones below as small constants.
type Handle = usize;
const COMM_WORLD: Handle = 0x101;
const ERRORS_RETURN: Handle = 0x143;
const FLOAT: Handle = 0x210;
const BYTE: Handle = 0x247;
const TAG: c_int = 0;
const THREAD_SERIALIZED: c_int = 2048;
const MAX_ERROR_STRING: usize = 512;

/// Declares the MPI functions to load. Each returns an error code.
macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Functions {
            fn find(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the ABI's signatures, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    MPI_Init_thread(*mut c_int, *mut c_void, c_int, *mut c_int);
    MPI_Comm_set_errhandler(Handle, Handle);
    MPI_Comm_size(Handle, *mut c_int);
    MPI_Bcast(*mut c_void, c_int, Handle, c_int, Handle);
    MPI_Isend(*const c_void, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    MPI_Irecv(*mut c_void, c_int, Handle, c_int, c_int, Handle, *mut Handle);
    MPI_Test(*mut Handle, *mut c_int, *mut c_void);
    MPI_Error_string(c_int, *mut c_char, *mut c_int);
    MPI_Finalize();
}

/// The loaded MPI library. A process has at most one, and its methods need exclusive access, so calls never overlap.
pub(in crate::job) struct Mpi {
    functions: Functions,
    /// The buffers are never freed or moved, since an abandoned transfer may still use them.
    outgoing: ManuallyDrop<Vec<f32>>,
    incoming: ManuallyDrop<Vec<f32>>,
    /// The requests that are under way on the buffers.
    sending: Option<Handle>,
    receiving: Option<Handle>,
}

impl Mpi {
    /// Loads the library from the system's search path, or else from `../lib` beside an `mpiexec` on the `PATH`.
    pub(in crate::job) fn load() -> Result<Self, String> {
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = env::split_paths(&path).filter(|folder| folder.join("mpiexec").is_file());
        let beside = folders.map(|folder| folder.join("../lib").join(LIBRARY));
        // SAFETY: loading runs the library's initialisers, which MPI libraries are built for.
        let open = |path: PathBuf| unsafe { Library::new(path) }.ok();
        let library = std::iter::once(LIBRARY.into()).chain(beside).find_map(open).ok_or(format!(
            "{LIBRARY} cannot be loaded; install MPICH 5 or another library with MPI's standard \
             ABI, and put its folder in LD_LIBRARY_PATH"
        ))?;
        let functions = Functions::find(Box::leak(Box::new(library)));
        Ok(Self {
            functions: functions.map_err(|error| format!("{LIBRARY} is incomplete: {error}"))?,
            outgoing: ManuallyDrop::new(Vec::with_capacity(CHUNK_LEN)),
            incoming: ManuallyDrop::new(vec![0.0; CHUNK_LEN]),
            sending: None,
            receiving: None,
        })
    }

    /// Initialises MPI and broadcasts rank 0's `message`. Blocks until all ranks have joined. Must be the first call.
    pub(in crate::job) fn start(
        &mut self,
        world_size: usize,
        message: &mut [u8],
    ) -> Result<(), String> {
        let (mpi, mut threading, mut size) = (&self.functions, 0, 0);
        // SAFETY: MPI takes null for the program's arguments, and writes one number to each pointer.
        unsafe {
            let (count, arguments) = (ptr::null_mut(), ptr::null_mut());
            self.check((mpi.MPI_Init_thread)(count, arguments, THREAD_SERIALIZED, &mut threading))?;
            self.check((mpi.MPI_Comm_set_errhandler)(COMM_WORLD, ERRORS_RETURN))?;
            self.check((mpi.MPI_Comm_size)(COMM_WORLD, &mut size))?;
        }
        if threading < THREAD_SERIALIZED {
            return Err(format!("{LIBRARY} was built without support for threads"));
        } else if size as usize != world_size {
            return Err(format!(
                "{LIBRARY} sees {size} of the launcher's {world_size} ranks; use that library's mpiexec"
            ));
        }
        let (start, len) = (message.as_mut_ptr().cast(), message.len() as c_int);
        // SAFETY: `message` holds `len` bytes, and MPI does not use it after the call returns.
        self.check(unsafe { (mpi.MPI_Bcast)(start, len, BYTE, 0, COMM_WORLD) })
    }

    /// Starts sending the concatenated `slices`, which must fit in one chunk. Returns false if a send is under way.
    pub(super) fn try_send(&mut self, peer: usize, slices: &[&[f32]]) -> Result<bool, String> {
        if !self.has_sent()? {
            return Ok(false);
        }
        self.outgoing.clear();
        slices.iter().for_each(|slice| self.outgoing.extend_from_slice(slice));
        let (start, len) = (self.outgoing.as_ptr().cast(), self.outgoing.len() as c_int);
        let (send, mut request) = (self.functions.MPI_Isend, 0);
        // SAFETY: the buffer holds `len` floats, and nothing touches it until the request is done.
        self.check(unsafe {
            send(start, len, FLOAT, peer as c_int, TAG, COMM_WORLD, &mut request)
        })?;
        self.sending = Some(request);
        Ok(true)
    }

    pub(super) fn has_sent(&mut self) -> Result<bool, String> {
        self.sending = self.unless_done(self.sending)?;
        Ok(self.sending.is_none())
    }

    /// The next chunk from `peer`, once it has arrived. Until then, each call must have the same arguments.
    pub(super) fn try_receive(
        &mut self,
        peer: usize,
        len: usize,
    ) -> Result<Option<&[f32]>, String> {
        if self.receiving.is_none() {
            let (start, count) = (self.incoming[..len].as_mut_ptr().cast(), len as c_int);
            let (receive, mut request) = (self.functions.MPI_Irecv, 0);
            // SAFETY: the buffer holds `len` floats, and nothing touches it until the request is done.
            self.check(unsafe {
                receive(start, count, FLOAT, peer as c_int, TAG, COMM_WORLD, &mut request)
            })?;
            self.receiving = Some(request);
        }
        self.receiving = self.unless_done(self.receiving)?;
        Ok(self.receiving.is_none().then(|| &self.incoming[..len]))
    }

    fn unless_done(&self, request: Option<Handle>) -> Result<Option<Handle>, String> {
        let (Some(mut request), mut is_done) = (request, 0) else { return Ok(None) };
        // SAFETY: the request is under way, and a null status is ignored.
        self.check(unsafe {
            (self.functions.MPI_Test)(&mut request, &mut is_done, ptr::null_mut())
        })?;
        Ok((is_done == 0).then_some(request))
    }

    pub(super) fn finish(self) -> Result<(), String> {
        // SAFETY: no MPI call can follow, since this method consumes the process's only `Mpi`.
        self.check(unsafe { (self.functions.MPI_Finalize)() })
    }

    fn check(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut len) = ([0u8; MAX_ERROR_STRING + 1], 0);
        // SAFETY: MPI writes at most MAX_ERROR_STRING bytes, and allows this call at any time.
        unsafe { (self.functions.MPI_Error_string)(code, text.as_mut_ptr().cast(), &mut len) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
        Err(format!("MPI error {code}: {}", text.to_string_lossy()))
    }
}
