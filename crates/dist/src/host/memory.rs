//! Summing over ranks through memory that they share.
//!
//! The elements pass in chunks that stay in cache. Each rank writes its chunk to its own slot, sums
//! its part of all the slots in the order of the ranks, and reads the whole result. So each sum is
//! made once, and all ranks get the same bits.

use std::{
    fs::File,
    io, slice,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Duration,
};

use memmap2::MmapRaw;

const CHUNK_LEN: usize = 1 << 16;
/// The bytes before the slots, which hold the barrier's counter.
const HEADER_BYTES: usize = 128;

fn size_in_bytes(world_size: usize) -> usize {
    HEADER_BYTES + (world_size + 1) * CHUNK_LEN * size_of::<f32>()
}

/// Zeroed memory without a name, which the processes that this one starts inherit.
pub(super) fn create(world_size: usize) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    let file = File::from(rustix::fs::memfd_create("consort", rustix::fs::MemfdFlags::empty())?);
    #[cfg(not(target_os = "linux"))]
    let file = tempfile::tempfile()?;
    rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty())?;
    file.set_len(size_in_bytes(world_size) as u64)?;
    Ok(file)
}

pub(super) struct SharedMemory {
    map: MmapRaw,
    rank: usize,
    world_size: usize,
    barriers_passed: u64,
}

impl SharedMemory {
    pub(super) fn open(file: &File, rank: usize, world_size: usize) -> io::Result<Self> {
        let map = MmapRaw::map_raw(file)?;
        if map.len() != size_in_bytes(world_size) || rank >= world_size {
            return Err(io::Error::other("this rank and its supervisor differ in dist.devices"));
        }
        Ok(Self { map, rank, world_size, barriers_passed: 0 })
    }

    /// The sum of each input over the ranks, which must all call this with the same lengths.
    pub(super) fn sum(&mut self, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
        let mut outputs: Vec<_> =
            inputs.iter().map(|input| Vec::with_capacity(input.len())).collect();
        let mut chunk: Vec<(usize, &[f32])> = Vec::new();
        let mut room = CHUNK_LEN;
        for (index, mut rest) in inputs.iter().copied().enumerate() {
            while !rest.is_empty() {
                let (piece, later) = rest.split_at(room.min(rest.len()));
                chunk.push((index, piece));
                (rest, room) = (later, room - piece.len());
                if room == 0 {
                    self.sum_chunk(&std::mem::take(&mut chunk), &mut outputs);
                    room = CHUNK_LEN;
                }
            }
        }
        if !chunk.is_empty() {
            self.sum_chunk(&chunk, &mut outputs);
        }
        outputs
    }

    /// Appends each piece's sum to the output that it names. Together they fit one slot.
    fn sum_chunk(&mut self, pieces: &[(usize, &[f32])], outputs: &mut [Vec<f32>]) {
        let len: usize = pieces.iter().map(|(_, piece)| piece.len()).sum();
        // SAFETY: the others last read this rank's slot before the previous chunk's second barrier.
        let mut own = unsafe { slice::from_raw_parts_mut(self.slot(self.rank, len), len) };
        for (_, piece) in pieces {
            let (place, rest) = own.split_at_mut(piece.len());
            place.copy_from_slice(piece);
            own = rest;
        }
        self.barrier();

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
        self.barrier();

        // SAFETY: nothing writes the result until this rank reaches the next barrier.
        let mut sums = unsafe { slice::from_raw_parts(self.slot(self.world_size, len), len) };
        for (index, piece) in pieces {
            let (own, rest) = sums.split_at(piece.len());
            outputs[*index].extend_from_slice(own);
            sums = rest;
        }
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

    /// Needs no time limit: if another rank never comes, the supervisor ends this one.
    fn barrier(&mut self) {
        // SAFETY: the map starts on a page, and all ranks use these bytes only as this counter.
        let arrivals = unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().cast()) };
        self.barriers_passed += 1;
        arrivals.fetch_add(1, Ordering::AcqRel);
        let mut polls = 0u32;
        while arrivals.load(Ordering::Acquire) < self.barriers_passed * self.world_size as u64 {
            match polls {
                0..200 => std::hint::spin_loop(),
                200..2000 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(200)),
            }
            polls = polls.saturating_add(1);
        }
    }
}
