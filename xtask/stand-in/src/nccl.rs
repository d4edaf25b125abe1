//! A fake NCCL, whose sends and receives run between the processes of one host, through files in a temporary folder.
//!
//! Only non-blocking communicators, and transfers within a group, are implemented. Each call stays in progress for a few polls, and no other call is
//! accepted until it has ended.

use std::{
    cell::RefCell,
    collections::{HashMap, VecDeque},
    env,
    ffi::{CStr, OsStr, c_char, c_int, c_uint},
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    thread,
    time::Duration,
};

use crate::{
    Address, Handle, Out, Status,
    error::{CallError, Code, Result, fail, require},
    machine::{Library, Machine},
    memory::Memory,
    put,
    settings::SETTINGS,
    streams::Mark,
};

const NCCL: Library = Library(status_of);
const POLLS_IN_PROGRESS: u32 = 3;
/// The GPU memory that each communicator reserves.
const BUFFER_BYTES: usize = 128 << 20;
const FLOAT32: c_int = 7;

/// A transfer with its communicator and stream.
type GroupedCall = ([Handle; 2], Transfer);

thread_local! {
    /// The calls since this thread's `ncclGroupStart`.
    static OPEN_GROUP: RefCell<Option<Vec<GroupedCall>>> = RefCell::default();
}

fn status_of(code: Code) -> Status {
    match code {
        Code::NotFound => 2,
        Code::InvalidValue | Code::InvalidHandle => 4,
        Code::NotSupported | Code::InvalidDevice => 5,
        // `ncclRemoteError`.
        Code::NoDevice => 6,
        Code::NotReady => 7,
        _ => 1,
    }
}

/// `ncclUniqueId`. Here it holds the path of the ranks' shared folder.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u8; 128]);

/// The start of `ncclConfig_t`.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

struct Communicator {
    gpu: usize,
    group: Group,
    polls_left: u32,
    call: Call,
    error: Option<Code>,
    /// The number of transfers so far, by sender and receiver.
    counts: HashMap<[usize; 2], u64>,
    /// Each queued group of transfers, and the stream position just after it.
    queued: VecDeque<(Vec<Transfer>, Mark)>,
}

/// One send or receive. A send ends only when its peer has received it, so that a wrong order hangs as on a GPU.
#[derive(Clone, PartialEq)]
struct Transfer {
    is_send: bool,
    address: Address,
    len: usize,
    /// The sender writes the elements to this file, and the receiver deletes it.
    file: PathBuf,
}

impl Transfer {
    /// The file that shows that the receiver is waiting.
    fn request(&self) -> PathBuf {
        self.file.with_extension("wanted")
    }

    fn is_awaited(&self) -> bool {
        if self.is_send { self.request().exists() } else { self.file.exists() }
    }

    fn begin(&self, memory: &mut Memory, gpu: usize) -> Result {
        if !self.is_send {
            return fs::write(self.request(), []).map_err(system_error);
        }
        write_whole(
            &self.file,
            bytemuck::cast_slice(&memory.read::<f32>(gpu, self.address, self.len)?),
        )
    }

    fn try_end(&self, memory: &mut Memory, gpu: usize) -> Result<bool> {
        if self.is_send || !self.file.exists() {
            return Ok(self.is_send && !self.file.exists());
        }
        let bytes = fs::read(&self.file).map_err(system_error)?;
        require!(bytes.len() == 4 * self.len, LaunchFailed, "the ranks' counts differ");
        let values = bytes.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes));
        memory.write(gpu, self.address, &Vec::from_iter(values))?;
        fs::remove_file(self.request()).and(fs::remove_file(&self.file)).map_err(system_error)?;
        Ok(true)
    }
}

#[derive(Clone, PartialEq)]
enum Call {
    None,
    Joining,
    Transferring { transfers: Vec<Transfer>, stream: Handle },
    Finalizing,
    Finalized,
}

#[derive(Clone)]
struct Group {
    folder: PathBuf,
    rank: usize,
    ranks: usize,
    is_aborted: Arc<AtomicBool>,
}

fn system_error(error: io::Error) -> CallError {
    CallError {
        code: Code::NotFound,
        violation: format!("the ranks' folder cannot be used: {error}"),
    }
}

fn write_whole(path: &Path, bytes: &[u8]) -> Result {
    let unfinished = path.with_extension("unfinished");
    fs::write(&unfinished, bytes).and_then(|()| fs::rename(unfinished, path)).map_err(system_error)
}

impl Group {
    fn path(&self, subject: impl std::fmt::Display, rank: usize) -> PathBuf {
        self.folder.join(format!("{subject}-{rank}"))
    }

    fn publish(&self, subject: impl std::fmt::Display, bytes: &[u8]) -> Result {
        write_whole(&self.path(subject, self.rank), bytes)
    }

    /// Every rank's file for `subject`, or `None` until all ranks have published one.
    fn gather(&self, subject: impl std::fmt::Display + Copy) -> Option<Vec<Vec<u8>>> {
        let paths = Vec::from_iter((0..self.ranks).map(|rank| self.path(subject, rank)));
        paths.iter().all(|path| path.exists()).then_some(())?;
        paths.iter().map(|path| fs::read(path).ok()).collect()
    }

    /// Whether `STAND_IN_FAULT` injects this fault here. Faults are injected only on rank 1.
    fn has_fault(&self, name: &str) -> bool {
        self.rank == 1 && SETTINGS.fault.strip_prefix("nccl-") == Some(name)
    }

    fn log(&self, call: &str) {
        if env::var_os("NCCL_DEBUG").is_some_and(|level| level == "INFO") {
            // Print the line in one write, since the ranks share stderr.
            let line = format!("NCCL INFO rank {}: {call}\n", self.rank);
            eprint!("{line}");
        }
    }

    /// The work of one group of transfers on its stream.
    fn run(
        self,
        mut transfers: Vec<Transfer>,
    ) -> impl FnMut(&mut Memory, usize) -> Result<Poll<()>> {
        let mut has_begun = false;
        move |memory, gpu| {
            if self.is_aborted.load(Relaxed) {
                return Ok(Poll::Ready(()));
            } else if self.has_fault("hang") || self.has_fault("later") {
                return Ok(Poll::Pending);
            } else if !std::mem::replace(&mut has_begun, true) {
                transfers.iter().try_for_each(|transfer| transfer.begin(memory, gpu))?;
            }
            for transfer in std::mem::take(&mut transfers) {
                if !transfer.try_end(memory, gpu)? {
                    transfers.push(transfer);
                }
            }
            Ok(if transfers.is_empty() { Poll::Ready(()) } else { Poll::Pending })
        }
    }

    /// The last rank to leave removes the folder.
    fn leave(&self) {
        if self.publish("left", &[]).is_ok() && self.gather("left").is_some() {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

impl Communicator {
    fn begin(&mut self, name: &str, call: Call) -> Result {
        self.group.log(name);
        let is_free = self.call == Call::None && self.error.is_none();
        require!(is_free, NotSupported, "the last call has not ended with ncclSuccess");
        (self.call, self.polls_left) = (call, POLLS_IN_PROGRESS);
        Err(Code::NotReady.into())
    }
}

/// Runs this rank's queued transfers once a peer waits for them. A real GPU would run them without being asked.
fn serve_peers(handle: Handle) {
    loop {
        thread::sleep(Duration::from_millis(2));
        let mut machine = Machine::lock();
        let Ok(Communicator { queued, .. }) = machine.get(handle) else { return };
        if let Some(&(_, mark)) =
            queued.iter().rfind(|(group, _)| group.iter().any(Transfer::is_awaited))
        {
            let _ = machine.advance(mark);
        }
        forget_finished(&mut machine, handle);
    }
}

fn forget_finished(machine: &mut Machine, handle: Handle) {
    let Ok(communicator) = machine.get::<Communicator>(handle) else { return };
    let mut queued = std::mem::take(&mut communicator.queued);
    queued.retain(|&(_, mark)| !machine.has_reached(mark));
    machine.get::<Communicator>(handle).expect("it was just found").queued = queued;
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(version: Out<c_int>) -> Status {
    NCCL.status("ncclGetVersion", put(version, 22_105))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    NCCL.call("ncclGetUniqueId", |_| {
        let folder = tempfile::Builder::new().prefix("stand-in-nccl").tempdir();
        let (folder, mut bytes) = (folder.map_err(system_error)?.keep(), [0; 128]);
        let path = folder.as_os_str().as_bytes();
        require!(path.len() < bytes.len(), NotFound, "TMPDIR is too long");
        bytes[..path.len()].copy_from_slice(path);
        put(id, UniqueId(bytes))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRankConfig(
    communicator: Out<Handle>,
    ranks: c_int,
    id: UniqueId,
    rank: c_int,
    config: Option<&Config>,
) -> Status {
    NCCL.call("ncclCommInitRankConfig", |machine| {
        let gpu = machine.current()?;
        require!((0..ranks).contains(&rank), InvalidValue, "there is no rank {rank} of {ranks}");
        let Some(&Config { size, magic, version, blocking: 0 }) = config else {
            fail!(NotSupported, "blocking communicators are not implemented")
        };
        let is_valid = magic == 0xcafe_beef && size >= size_of::<Config>() && version >= 21_400;
        require!(is_valid, InvalidValue, "the config is not from NCCL_CONFIG_INITIALIZER");
        let path = CStr::from_bytes_until_nul(&id.0).unwrap_or_default().to_bytes();
        let folder = Path::new(OsStr::from_bytes(path)).to_owned();
        require!(folder.is_dir(), InvalidValue, "the id is not from ncclGetUniqueId");
        let group =
            Group { folder, rank: rank as _, ranks: ranks as _, is_aborted: Arc::default() };
        let host = env::var("NCCL_HOSTID").unwrap_or_default();
        group.publish("gpu", format!("{host} {}", SETTINGS.visible[gpu]).as_bytes())?;
        machine.memory.take(gpu, BUFFER_BYTES, false)?;
        let (call, queued) = (Call::None, VecDeque::new());
        let mut joined = Communicator {
            gpu,
            group,
            polls_left: 0,
            call,
            error: None,
            counts: HashMap::new(),
            queued,
        };
        let started = joined.begin("init", Call::Joining);
        let handle = machine.add(joined);
        thread::spawn(move || serve_peers(handle));
        put(communicator, handle).and(started)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> Status {
    NCCL.call("ncclGroupStart", |_| {
        require!(
            OPEN_GROUP.replace(Some(Vec::new())).is_none(),
            NotSupported,
            "groups do not nest"
        );
        Ok(())
    })
}

macro_rules! transfers {
    ($($name:ident: $is_send:literal,)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(
            address: Address,
            len: usize,
            data_type: c_int,
            peer: c_int,
            communicator: Handle,
            stream: Handle,
        ) -> Status {
            NCCL.call(stringify!($name), |machine| {
                require!(data_type == FLOAT32, InvalidValue, "only floats are implemented");
                let transfer = Transfer { is_send: $is_send, address, len, file: PathBuf::new() };
                add_to_group(machine, transfer, peer as usize, [communicator, stream])
            })
        }
    )*};
}

transfers! {
    ncclSend: true,
    ncclRecv: false,
}

fn add_to_group(
    machine: &mut Machine,
    transfer: Transfer,
    peer: usize,
    [handle, stream]: [Handle; 2],
) -> Result {
    let (stream, gpu) = machine.stream(stream)?;
    let Communicator { gpu: home, group, counts, .. } = machine.get(handle)?;
    require!(gpu == *home, InvalidValue, "the stream belongs to another GPU");
    require!(peer < group.ranks && peer != group.rank, InvalidValue, "{peer} is no other rank");
    let ends @ [from, to] = if transfer.is_send { [group.rank, peer] } else { [peer, group.rank] };
    let number = counts.entry(ends).and_modify(|count| *count += 1).or_default();
    let transfer = Transfer { file: group.path(format!("{number}-{from}"), to), ..transfer };
    OPEN_GROUP.with_borrow_mut(|calls| {
        let Some(calls) = calls else {
            fail!(NotSupported, "a transfer outside a group would block")
        };
        calls.push(([handle, stream], transfer));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> Status {
    NCCL.call("ncclGroupEnd", |machine| {
        let Some(calls) = OPEN_GROUP.take() else {
            fail!(NotSupported, "no group has been started")
        };
        let (handles, transfers): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
        let Some(&first @ [handle, stream]) = handles.first() else { return Ok(()) };
        let is_uniform = handles.iter().all(|&other| other == first);
        require!(is_uniform, NotSupported, "a group must have one communicator and one stream");
        let communicator = machine.get::<Communicator>(handle)?;
        let started = communicator.begin("transfer", Call::Transferring { transfers, stream });
        if communicator.group.has_fault("call") { Err(Code::InvalidValue.into()) } else { started }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(handle: Handle, state: Out<Status>) -> Status {
    NCCL.call("ncclCommGetAsyncError", |machine| {
        forget_finished(machine, handle);
        let communicator = machine.get::<Communicator>(handle)?;
        let group = communicator.group.clone();
        communicator.polls_left = communicator.polls_left.saturating_sub(1);
        match communicator.call.clone() {
            _ if communicator.polls_left > 0 => {}
            Call::Joining => {
                if let Some(gpus) = group.gather("gpu") {
                    let is_shared = gpus.iter().filter(|&gpu| *gpu == gpus[group.rank]).count() > 1;
                    let fault = group.has_fault("init").then_some(Code::NotFound);
                    communicator.error = is_shared.then_some(Code::InvalidDevice).or(fault);
                    communicator.call = Call::None;
                }
            }
            // The group is queued on its stream only now, at the poll that reports its call as complete.
            Call::Transferring { transfers, stream } => {
                communicator.call = Call::None;
                machine.launch_collective(
                    stream,
                    "ncclSendRecv",
                    Box::new(group.run(transfers.clone())),
                );
                let end = machine.end_of(stream);
                machine.get::<Communicator>(handle)?.queued.push_back((transfers, end));
            }
            Call::Finalizing => match communicator.queued.back() {
                Some(&(_, end)) => drop(machine.advance(end)?),
                None => communicator.call = Call::Finalized,
            },
            Call::None if !communicator.counts.is_empty() && group.has_fault("later") => {
                communicator.error = Some(Code::NoDevice);
            }
            Call::None | Call::Finalized => {}
        }
        let Communicator { call, error, .. } = machine.get(handle)?;
        let busy = (!matches!(call, Call::None | Call::Finalized)).then_some(Code::NotReady);
        put(state, error.or(busy).map_or(0, status_of))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommFinalize(communicator: Handle) -> Status {
    NCCL.call("ncclCommFinalize", |machine| {
        machine.get::<Communicator>(communicator)?.begin("finalize", Call::Finalizing)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(communicator: Handle) -> Status {
    NCCL.call("ncclCommDestroy", |machine| {
        let is_finalized = machine.get::<Communicator>(communicator)?.call == Call::Finalized;
        require!(
            is_finalized,
            NotSupported,
            "it would block, since the communicator is not finalized"
        );
        end(machine, communicator, "destroy")
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(communicator: Handle) -> Status {
    NCCL.call("ncclCommAbort", |machine| end(machine, communicator, "abort"))
}

fn end(machine: &mut Machine, handle: Handle, call: &str) -> Result {
    let Communicator { gpu, group, .. } = machine.remove(handle)?;
    group.log(call);
    group.is_aborted.store(true, Relaxed);
    group.leave();
    machine.memory.usage[gpu].outside_pool -= BUFFER_BYTES;
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    let texts = [
        c"no error",
        c"unhandled cuda error",
        c"unhandled system error",
        c"internal error",
        c"invalid argument",
        c"invalid usage",
        c"remote process exited or there was a network error",
        c"NCCL operation in progress",
    ];
    texts.get(status as usize).unwrap_or(&c"unknown result code").as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_communicator: Handle) -> *const c_char {
    c"in the stand-in for NCCL".as_ptr()
}
