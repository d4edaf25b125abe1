//! Summing over ranks through memory that they share.
//!
//! The elements pass in chunks that stay in cache. Each rank writes its chunk to its own slot, sums
//! its part of all the slots in the order of the ranks, and reads the whole result. So each sum is
//! made once, and all ranks get the same bits.

use std::{
    fs::File,
    io, slice,
    sync::atomic::{AtomicU64, Ordering},
};

use memmap2::MmapRaw;

use crate::{Result, job::link::Link};

pub(super) const CHUNK_LEN: usize = 1 << 16;
/// The bytes before the slots, which hold the barrier's counter.
const HEADER_BYTES: usize = 128;

fn size_in_bytes(world_size: usize) -> usize {
    HEADER_BYTES + (world_size + 1) * CHUNK_LEN * size_of::<f32>()
}

pub(in crate::job) struct SharedMemory {
    map: MmapRaw,
    rank: usize,
    world_size: usize,
    barriers_passed: u64,
}

impl SharedMemory {
    /// Zeroed memory that is in no folder. Linux shows `label` for it.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub(in crate::job) fn create(label: &str, world_size: usize) -> io::Result<File> {
        #[cfg(target_os = "linux")]
        let file = File::from(rustix::fs::memfd_create(label, rustix::fs::MemfdFlags::CLOEXEC)?);
        #[cfg(not(target_os = "linux"))]
        let file = tempfile::tempfile()?;
        file.set_len(size_in_bytes(world_size) as u64)?;
        Ok(file)
    }

    pub(in crate::job) fn open(file: &File, rank: usize, world_size: usize) -> io::Result<Self> {
        let map = MmapRaw::map_raw(file)?;
        if map.len() != size_in_bytes(world_size) || rank >= world_size {
            return Err(io::Error::other("the ranks differ in dist.devices"));
        }
        Ok(Self { map, rank, world_size, barriers_passed: 0 })
    }

    /// The sums of the pieces, end to end. All ranks give the same lengths, which fit one chunk.
    pub(super) fn sum(&mut self, link: &Link, pieces: &[&[f32]]) -> Result<&[f32]> {
        let len: usize = pieces.iter().map(|piece| piece.len()).sum();
        // SAFETY: the others last read this rank's slot before the previous chunk's second barrier.
        let mut own = unsafe { slice::from_raw_parts_mut(self.slot(self.rank, len), len) };
        for piece in pieces {
            let (place, rest) = own.split_at_mut(piece.len());
            place.copy_from_slice(piece);
            own = rest;
        }
        self.barrier(link)?;

        let [start, end] = [self.rank, self.rank + 1].map(|rank| rank * len / self.world_size);
        // SAFETY: between the barriers the ranks' slots are only read, and each rank writes its own
        // part of the result, which all had finished reading before the first.
        unsafe {
            let part = |slot: usize| self.slot(slot, len).add(start);
            let sums = slice::from_raw_parts_mut(part(self.world_size), end - start);
            sums.copy_from_slice(slice::from_raw_parts(part(0), sums.len()));
            for rank in 1..self.world_size {
                let terms = slice::from_raw_parts(part(rank), sums.len());
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
        }
        self.barrier(link)?;

        // SAFETY: nothing writes the result until this rank reaches the next barrier, which it
        // cannot while the slice borrows it.
        Ok(unsafe { slice::from_raw_parts(self.slot(self.world_size, len), len) })
    }

    /// The start of a rank's slot or, after the last, of the result's. `len` elements are in it.
    fn slot(&self, index: usize, len: usize) -> *mut f32 {
        assert!(index <= self.world_size && len <= CHUNK_LEN);
        self.map
            .as_mut_ptr()
            .wrapping_add(HEADER_BYTES)
            .cast::<f32>()
            .wrapping_add(index * CHUNK_LEN)
    }

    fn barrier(&mut self, link: &Link) -> Result<()> {
        // SAFETY: the map starts on a page, and all ranks use these bytes only as this counter.
        let arrivals = unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().cast()) };
        self.barriers_passed += 1;
        arrivals.fetch_add(1, Ordering::AcqRel);
        let due = self.barriers_passed * self.world_size as u64;
        link.wait_until(|| Ok(arrivals.load(Ordering::Acquire) >= due))
    }
}
