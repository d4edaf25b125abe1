//! Moves tensors between GPUs through NCCL, and adds them on the same stream.
//!
//! NCCL's own reductions are not used, since their order depends on the number of GPUs and on how they are connected.
//!
//! The communicator is non-blocking: every call is started and then polled, so that one that will
//! never finish can be aborted. cudarc's safe `Comm` cannot do that.

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::{CStr, c_int, c_uint},
    ptr,
    sync::Arc,
};

use candle_core::{
    CudaDevice, CudaStorage, Shape, Storage, Tensor,
    cuda::{
        WrapErr,
        cudarc::{
            driver::{CudaEvent, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg},
            nccl::{
                result::{self, NcclError, NcclStatus},
                sys,
            },
        },
        kernels,
    },
    op::BackpropOp,
};

use super::{Parcel, Parcels, route};
use crate::{
    Error, Ready, Result, SumOrder,
    job::{link::Link, wire::Operation},
    routes::Medium,
};

const TRANSFER: &str = "ncclSend or ncclRecv";

/// The leading fields of `ncclConfig_t`, as of NCCL 2.14. Later versions read `size` and `version`, and use their
/// defaults for the remaining fields.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Occupies 2.14's trailing padding. Later versions read a field here, and take `c_int::MIN` to mean unset.
    unset: c_int,
}

/// An NCCL communicator. Dropping it aborts any operation in flight.
pub(super) struct Communicator {
    /// Null once the communicator has been destroyed or aborted.
    handle: sys::ncclComm_t,
    device: CudaDevice,
    /// A dedicated stream, so that sums overlap with the backward pass.
    stream: Arc<CudaStream>,
    /// The completion event, inputs and results of each queued transfer. Dropping a tensor frees it on the device's
    /// stream, which does not wait for `stream`, so the tensors are kept until the event has fired.
    pending: VecDeque<(CudaEvent, Vec<Tensor>)>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, and `Communicator` is not `Sync`.
unsafe impl Send for Communicator {}

/// Queues a sum in `order`, or else a gather, after `ready` or else after all work on the device. Returns the tensors
/// that this rank ends with, by owner. On failure, `slot` is left empty and the communicator is aborted.
pub(super) fn start(
    slot: &mut Option<Communicator>,
    link: &Link,
    gpu: &CudaDevice,
    order: Option<&SumOrder>,
    ready: Option<&Ready>,
    parcels: &Parcels,
) -> Result<BTreeMap<usize, Vec<Tensor>>> {
    let mut communicator = slot.take().map_or_else(|| Communicator::join(link, gpu), Ok)?;
    let failed = |error: candle_core::Error| link.error(error);
    let pieces = communicator.pack_all(ready, parcels).map_err(failed)?;
    let pieces =
        route(&mut Queue { communicator: &mut communicator, link, parcels }, link, order, pieces)?;
    let unpack = |(owner, flat)| Ok((owner, communicator.unpack(flat, &parcels[&owner].shapes)?));
    let results: BTreeMap<_, _> =
        pieces.into_iter().map(unpack).collect::<Result<_, _>>().map_err(failed)?;

    let inputs = parcels.values().flat_map(|parcel| &parcel.values);
    let in_use = inputs.chain(results.values()).flatten().cloned().collect();
    communicator
        .pending
        .push_back((communicator.stream.record_event(None).w().map_err(failed)?, in_use));
    communicator.is_done(link)?;
    *slot = Some(communicator);
    Ok(results)
}

/// Blocks until all queued transfers have finished, so that any stream may read the results.
pub(super) fn wait(slot: &mut Option<Communicator>, link: &Link) -> Result<()> {
    if let Some(mut communicator) = slot.take() {
        communicator.wait(link)?;
        *slot = Some(communicator);
    }
    Ok(())
}

/// Queues the steps of one transfer on the communicator's stream. Pieces are allocated and freed in that stream's order.
struct Queue<'a> {
    communicator: &'a mut Communicator,
    link: &'a Link,
    parcels: &'a Parcels,
}

impl Medium for Queue<'_> {
    type Piece = CudaSlice<f32>;
    type Error = Error;

    fn swap(
        &mut self,
        sends: &[(usize, &Self::Piece)],
        receives: &[(usize, usize)],
    ) -> Result<Vec<Self::Piece>> {
        let Self { communicator, link, parcels } = self;
        if sends.is_empty() && receives.is_empty() {
            return Ok(Vec::new());
        }
        let received =
            receives.iter().map(|(_, owner)| communicator.allocate(&parcels[owner].shapes));
        let received: Vec<_> =
            received.collect::<Result<_, _>>().map_err(|error| link.error(error))?;
        let (handle, stream) = (communicator.handle, communicator.stream.cu_stream().cast());
        let address = |piece: &Self::Piece| piece.device_ptr(&communicator.stream).0 as *mut _;
        let float = sys::ncclDataType_t::ncclFloat32;
        // SAFETY: each piece holds `len` floats, and is freed only after this group is queued or aborted.
        let queue_all = || unsafe {
            for &(peer, piece) in sends {
                result::send(address(piece), piece.len(), float, peer as c_int, handle, stream)?;
            }
            for (&(peer, _), piece) in receives.iter().zip(&received) {
                result::recv(address(piece), piece.len(), float, peer as c_int, handle, stream)?;
            }
            Ok(())
        };
        // A group must be ended even if one of its calls has failed.
        let started = result::group_start().and_then(|_| queue_all().and(result::group_end()));
        // NCCL queues the group on the stream in the background, so wait for that before queueing anything after it.
        let outcome = communicator.complete(link, TRANSFER, started);
        outcome.inspect_err(|_| communicator.abort()).map(|()| received)
    }

    fn add(&mut self, left: Self::Piece, right: Self::Piece) -> Result<Self::Piece> {
        let Communicator { device, stream, .. } = &*self.communicator;
        let launch = || {
            let kernel = device.get_or_load_func("badd_f32", &kernels::BINARY)?;
            let (len, no_dims, no_strides) = (left.len(), 0usize, 0u64);
            let mut call = stream.launch_builder(&kernel);
            call.arg(&len).arg(&no_dims).arg(&no_strides).arg(&left).arg(&right).arg(&left);
            // SAFETY: these are the arguments of Candle's kernel, which takes null strides to mean contiguous. Both
            // pieces hold `len` floats, and each element is read only by the thread that overwrites it.
            unsafe { call.launch(LaunchConfig::for_num_elems(len as u32)) }.w()
        };
        launch().map_err(|error| self.link.error(error))?;
        Ok(left)
    }
}

impl Communicator {
    fn join(link: &Link, device: &CudaDevice) -> Result<Self> {
        consort_cuda::Library::Nccl.load().map_err(|problem| link.error(problem))?;
        // Creating the stream also makes the GPU current on this thread, which tells NCCL which GPU to use.
        let stream =
            device.cuda_stream().context().new_stream().map_err(|error| link.error(error))?;
        let root_id = (link.rank == 0).then(result::get_uniqueid).transpose();
        let root_id = root_id.map_err(|error| link.error(describe("ncclGetUniqueId", &error)))?;
        let root_id = root_id.iter().flat_map(|id| id.internal.map(|byte| byte as u8));
        let ids = link.call(Operation::Broadcast { root: 0 }, &Vec::from_iter(root_id))?;
        let id = sys::ncclUniqueId { internal: std::array::from_fn(|index| ids[0][index] as _) };

        let size = size_of::<Config>();
        let mut config =
            Config { size, magic: 0xcafe_beef, version: 21_400, blocking: 0, unset: c_int::MIN };
        let (handle, device) = (ptr::null_mut(), device.clone());
        let mut joined = Self { handle, device, stream, pending: VecDeque::new() };
        let (ranks, rank) = (link.world_size as c_int, link.rank as c_int);
        // SAFETY: NCCL copies `size` bytes of the config and writes the handle before it returns.
        let started = unsafe {
            let config = ptr::from_mut(&mut config).cast();
            result::comm_init_rank_config(&mut joined.handle, ranks, id, rank, config)
        };
        joined.complete(link, "ncclCommInitRankConfig", started)?;
        Ok(joined)
    }

    /// An unwritten piece for tensors of these shapes. It has at least one element, since an allocation must.
    fn allocate(&self, shapes: &[Shape]) -> candle_core::Result<CudaSlice<f32>> {
        // SAFETY: the callers write every element of the tensors, and the placeholder of an empty piece is never used.
        unsafe { self.stream.alloc(shapes.iter().map(Shape::elem_count).sum::<usize>().max(1)) }.w()
    }

    /// Copies each value of each parcel into a flat piece, on NCCL's stream.
    fn pack_all(
        &self,
        ready: Option<&Ready>,
        parcels: &Parcels,
    ) -> candle_core::Result<BTreeMap<usize, Vec<CudaSlice<f32>>>> {
        self.stream.context().bind_to_thread().w()?;
        match ready.and_then(|ready| ready.event.as_ref()) {
            Some(event) => self.stream.wait(event).w()?,
            None => self.stream.join(&self.device.cuda_stream()).w()?,
        }
        let pack = |(&owner, Parcel { shapes, values }): (&usize, &Parcel)| {
            let pieces = values.iter().map(|tensors| self.pack(shapes, tensors));
            Ok((owner, pieces.collect::<candle_core::Result<_>>()?))
        };
        parcels.iter().map(pack).collect()
    }

    fn pack(&self, shapes: &[Shape], tensors: &[Tensor]) -> candle_core::Result<CudaSlice<f32>> {
        let (mut flat, mut start) = (self.allocate(shapes)?, 0);
        for tensor in tensors.iter().filter(|tensor| tensor.elem_count() > 0) {
            let (storage, layout) = tensor.storage_and_layout();
            let Storage::Cuda(storage) = &*storage else { unreachable!("it was put on the GPU") };
            let (from, len) = (layout.start_offset(), tensor.elem_count());
            let elements = storage.as_cuda_slice::<f32>()?.slice(from..from + len);
            self.stream.memcpy_dtod(&elements, &mut flat.slice_mut(start..start + len)).w()?;
            start += len;
        }
        Ok(flat)
    }

    /// Views of a piece's tensors, which are valid once [`Communicator::wait`] has returned.
    fn unpack(&self, flat: CudaSlice<f32>, shapes: &[Shape]) -> candle_core::Result<Vec<Tensor>> {
        let (len, address) = (flat.len(), flat.leak());
        // SAFETY: the memory has no other owner, and is kept until the transfer is done or aborted. It is handed to the
        // device's stream, so that it is freed only after the kernels there that read it.
        let flat = unsafe { self.device.cuda_stream().upgrade_device_ptr::<f32>(address, len) };
        let storage = Storage::Cuda(CudaStorage::wrap_cuda_slice(flat, self.device.clone()));
        let (flat, mut end) = (Tensor::from_storage(storage, len, BackpropOp::none(), false), 0);
        let view = |shape: &Shape| {
            end += shape.elem_count();
            flat.narrow(0, end - shape.elem_count(), shape.elem_count())?.reshape(shape)
        };
        shapes.iter().map(view).collect()
    }

    /// Releases the tensors of finished transfers, and returns whether all have finished.
    fn is_done(&mut self, link: &Link) -> Result<bool> {
        while let Some((end, _)) = self.pending.front() {
            if !end.try_is_complete().map_err(|error| link.error(error))? {
                return Ok(false);
            }
            self.pending.pop_front();
        }
        Ok(true)
    }

    fn wait(&mut self, link: &Link) -> Result<()> {
        link.wait_until(|| self.is_idle(link, TRANSFER).and_then(|_| self.is_done(link)))
    }

    pub(super) fn finish(mut self, link: &Link) -> Result<()> {
        // SAFETY: the handle is live, and nothing is under way on it.
        let started = unsafe { result::comm_finalize(self.handle) };
        self.complete(link, "ncclCommFinalize", started)?;
        // SAFETY: the handle is live, and this takes the only copy of it.
        let destroyed =
            unsafe { result::comm_destroy(std::mem::replace(&mut self.handle, ptr::null_mut())) };
        destroyed.map(drop).map_err(|error| link.error(describe("ncclCommDestroy", &error)))
    }

    /// Waits until the communicator has left `ncclInProgress`, since NCCL accepts no further call before then.
    fn complete(
        &self,
        link: &Link,
        call: &str,
        started: Result<NcclStatus, NcclError>,
    ) -> Result<()> {
        started.map_err(|error| link.error(describe(call, &error)))?;
        link.wait_until(|| self.is_idle(link, call))
    }

    fn is_idle(&self, link: &Link, call: &str) -> Result<bool> {
        let mut state = sys::ncclResult_t::ncclSuccess;
        // SAFETY: the handle is live, and NCCL writes one code.
        let asked = unsafe { sys::ncclCommGetAsyncError(self.handle, &mut state) };
        let status = asked.result().and_then(|_| state.result());
        Ok(status.map_err(|error| link.error(describe(call, &error)))? != NcclStatus::InProgress)
    }

    fn abort(&mut self) {
        let handle = std::mem::replace(&mut self.handle, ptr::null_mut());
        if !handle.is_null() {
            // SAFETY: the handle is live, and this was the only copy of it. An abort is allowed at any time.
            let _ = unsafe { result::comm_abort(handle) };
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}

fn describe(call: &str, error: &NcclError) -> String {
    // SAFETY: both return NUL-terminated strings that NCCL owns; `ncclGetLastError` ignores its argument.
    let [kind, detail] = unsafe {
        [sys::ncclGetErrorString(error.0), sys::ncclGetLastError(ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
    };
    format!("{call} failed: {kind} ({}); set NCCL_DEBUG=INFO for details", detail.trim())
}
