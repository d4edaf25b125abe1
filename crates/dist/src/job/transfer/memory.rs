//! Sends chunks of tensors through shared memory, between ranks on one host.
//!
//! Each rank has an outbox for one chunk, which fits in cache, and a label that says which rank that chunk is for. The
//! sender sets the label once it has written the chunk, and the receiver clears it once it has read the chunk.

use std::{
    fs::File,
    io, slice,
    sync::atomic::{AtomicU64, Ordering},
};

use memmap2::MmapRaw;

pub(super) const CHUNK_LEN: usize = 1 << 16;
/// The bytes before each chunk, which keep its label in a cache line of its own.
const LABEL_BYTES: usize = 128;
const OUTBOX_BYTES: usize = LABEL_BYTES + CHUNK_LEN * size_of::<f32>();
/// The label of an empty outbox. Otherwise the label is the receiver's rank plus 1.
const EMPTY: u64 = 0;

pub(in crate::job) struct SharedMemory {
    map: MmapRaw,
    rank: usize,
}

impl SharedMemory {
    /// Creates zeroed memory with no path in the file system. On Linux, `/proc` shows it as `label`.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub(in crate::job) fn create(label: &str, world_size: usize) -> io::Result<File> {
        #[cfg(target_os = "linux")]
        let file = File::from(rustix::fs::memfd_create(label, rustix::fs::MemfdFlags::CLOEXEC)?);
        #[cfg(not(target_os = "linux"))]
        let file = tempfile::tempfile()?;
        file.set_len((world_size * OUTBOX_BYTES) as u64)?;
        Ok(file)
    }

    pub(in crate::job) fn open(file: &File, rank: usize, world_size: usize) -> io::Result<Self> {
        let map = MmapRaw::map_raw(file)?;
        if map.len() != world_size * OUTBOX_BYTES || rank >= world_size {
            return Err(io::Error::other("dist.devices differs between the ranks"));
        }
        Ok(Self { map, rank })
    }

    /// Posts the concatenated `slices`, which must fit in one chunk. Returns false if the outbox is still full.
    pub(super) fn try_send(&mut self, peer: usize, slices: &[&[f32]]) -> bool {
        let len = slices.iter().map(|slice| slice.len()).sum();
        let (label, start) = self.outbox(self.rank, len);
        if label.load(Ordering::Acquire) != EMPTY {
            return false;
        }
        // SAFETY: no other rank touches an outbox while its label is empty.
        let mut unfilled = unsafe { slice::from_raw_parts_mut(start, len) };
        for slice in slices {
            let (target, rest) = unfilled.split_at_mut(slice.len());
            target.copy_from_slice(slice);
            unfilled = rest;
        }
        label.store(peer as u64 + 1, Ordering::Release);
        true
    }

    /// Calls `take` with the `len` elements that `peer` has posted to this rank. Returns false if there are none yet.
    pub(super) fn try_receive(
        &mut self,
        peer: usize,
        len: usize,
        take: impl FnOnce(&[f32]),
    ) -> bool {
        let (label, start) = self.outbox(peer, len);
        if label.load(Ordering::Acquire) != self.rank as u64 + 1 {
            return false;
        }
        // SAFETY: the sender does not touch its outbox until this rank has cleared the label.
        take(unsafe { slice::from_raw_parts(start, len) });
        label.store(EMPTY, Ordering::Release);
        true
    }

    /// The label and the first element of `rank`'s outbox. Checks that `len` elements fit.
    fn outbox(&self, rank: usize, len: usize) -> (&AtomicU64, *mut f32) {
        assert!(rank < self.map.len() / OUTBOX_BYTES && len <= CHUNK_LEN);
        let start = self.map.as_mut_ptr().wrapping_add(rank * OUTBOX_BYTES);
        // SAFETY: the map is page-aligned, and all ranks use an outbox's first 8 bytes only as this atomic label.
        (unsafe { AtomicU64::from_ptr(start.cast()) }, start.wrapping_add(LABEL_BYTES).cast())
    }
}
