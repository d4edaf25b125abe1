//! Memory for kernels: views of tensors, results that threads fill together, and scratch space.

use std::{
    cell::{Cell, RefCell},
    mem::MaybeUninit,
    ops::{Deref, DerefMut, Range},
    slice,
};

use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Result, Shape, Storage, Tensor};

use super::{elementwise::TASK_LEN, isa::MAX_LANES, matrix::MatrixMut};
use crate::refuse;
use crate::tasks;

/// Calls `work` with the elements of each tensor, in row-major order.
pub(super) fn read<const N: usize, T>(
    tensors: [&Tensor; N],
    work: impl FnOnce([&[f32]; N]) -> T,
) -> Result<T> {
    read_all(tensors.map(Some), |slices| work(std::array::from_fn(|index| slices[index])))
}

/// Like [`read`], for any number of tensors. A `None` becomes an empty slice.
pub(super) fn read_all<'a, T>(
    tensors: impl IntoIterator<Item = Option<&'a Tensor>>,
    work: impl FnOnce(&[&[f32]]) -> T,
) -> Result<T> {
    let dense = tensors.into_iter().map(|it| it.map(|x| x.detach().contiguous()).transpose());
    let dense = dense.collect::<Result<Vec<_>>>()?;
    let guards = Vec::from_iter(dense.iter().map(|it| it.as_ref().map(Tensor::storage_and_layout)));
    let mut slices = Vec::new();
    for guard in &guards {
        slices.push(match guard.as_ref().map(|(storage, layout)| (&**storage, layout)) {
            None => &[][..],
            Some((Storage::Cpu(CpuStorage::F32(elements)), layout)) => {
                &elements[layout.start_offset()..][..layout.shape().elem_count()]
            }
            Some(_) => refuse!("a CPU kernel was given a tensor that is not f32 on the CPU"),
        });
    }
    Ok(work(&slices))
}

/// Calls `work` with the elements of a contiguous tensor, to change them in place.
pub(super) fn modify(tensor: &Tensor, work: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    struct Modify<F>(Cell<Option<F>>);
    impl<F: FnOnce(&mut [f32]) -> Result<()>> InplaceOp1 for Modify<F> {
        fn name(&self) -> &'static str {
            "modify"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            match (storage, layout.contiguous_offsets(), self.0.take()) {
                (CpuStorage::F32(data), Some((start, end)), Some(work)) => {
                    work(&mut data[start..end])
                }
                _ => refuse!("only a contiguous f32 tensor can be changed in place"),
            }
        }
    }
    tensor.inplace_op1(&Modify(Cell::new(Some(work))))
}

/// A kernel's result while it is being written.
///
/// It starts uninitialised, since zeroing it would cost a pass over memory on one thread. Builds
/// with debug assertions fill it with NaN, so that tests see any element that a kernel missed.
pub(super) struct Output {
    storage: Vec<MaybeUninit<f32>>,
    start: *mut f32,
}

// SAFETY: the accessors' callers promise that threads write disjoint parts.
unsafe impl Sync for Output {}

impl Output {
    pub(super) fn new(len: usize) -> Self {
        let mut storage = Box::new_uninit_slice(len).into_vec();
        if cfg!(debug_assertions) {
            storage.fill(MaybeUninit::new(f32::NAN));
        }
        Self { start: storage.as_mut_ptr().cast(), storage }
    }

    /// Wraps existing elements, so that threads can change them in place.
    pub(super) fn of(elements: Vec<f32>) -> Self {
        let mut storage = Vec::from_iter(elements.into_iter().map(MaybeUninit::new));
        Self { start: storage.as_mut_ptr().cast(), storage }
    }

    /// The address of an element, for prefetching.
    pub(super) fn address(&self, index: usize) -> *const f32 {
        self.start.wrapping_add(index)
    }

    /// # Safety
    /// Nothing else may use `range` while the slice lives, and it is written before it is read.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn slice(&self, range: Range<usize>) -> &mut [f32] {
        assert!(range.start <= range.end && range.end <= self.storage.len());
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// The `size[0]` rows of `size[1]` elements that start at `offset`, `pitch` apart.
    ///
    /// # Safety
    /// As for [`Output::slice`], for the elements of those rows.
    pub(super) unsafe fn matrix(
        &self,
        offset: usize,
        size: [usize; 2],
        pitch: usize,
    ) -> MatrixMut<'_> {
        assert!(offset + (size[0] - 1) * pitch + size[1] <= self.storage.len());
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { MatrixMut::from_raw(self.start.add(offset), size, pitch) }
    }

    /// # Safety
    /// Every element has been written.
    pub(super) unsafe fn into_vec(self) -> Vec<f32> {
        // SAFETY: initialised by the caller's promise.
        unsafe { self.storage.into_boxed_slice().assume_init() }.into_vec()
    }
}

/// Builds `len` elements in parallel, in blocks of `block_len`. `fill` gets each block and its
/// start index, and must write the whole block before it reads any of it.
pub(super) fn fill_blocks(
    len: usize,
    block_len: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Vec<f32> {
    let output = Output::new(len);
    tasks::run(len.div_ceil(block_len), &|block| {
        let start = block * block_len;
        // SAFETY: blocks are disjoint.
        fill(start, unsafe { output.slice(start..len.min(start + block_len)) });
    });
    // SAFETY: the blocks cover the output.
    unsafe { output.into_vec() }
}

/// Like [`fill_blocks`], for `rows` of `width` elements. Calls `fill(row, columns, elements to write)`.
pub(super) fn fill_rows(
    rows: usize,
    width: usize,
    fill: impl Fn(usize, Range<usize>, &mut [f32]) + Sync,
) -> Vec<f32> {
    let block_len = if width < TASK_LEN { TASK_LEN / width * width } else { TASK_LEN };
    fill_blocks(rows * width, block_len, |start, mut block| {
        let (mut row, mut column) = (start / width, start % width);
        while !block.is_empty() {
            let (piece, rest) = block.split_at_mut(block.len().min(width - column));
            fill(row, column..column + piece.len(), piece);
            (row, column, block) = (row + 1, 0, rest);
        }
    })
}

pub(crate) fn tensor(elements: Vec<f32>, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::from_vec(elements, shape.into(), &Device::Cpu)
}

thread_local! {
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// Scratch memory aligned to a cache line, with arbitrary contents. Each thread reuses its own
/// buffers, which are therefore likely to be in its cache.
pub(super) struct Scratch {
    storage: Vec<f32>,
    range: Range<usize>,
}

/// A spare buffer up to this length is reused for any request that fits in it.
const SMALL_LEN: usize = 1 << 18;

impl Scratch {
    pub(super) fn new(len: usize) -> Self {
        // Skip much larger spare buffers, or over time every buffer would be as large as the largest.
        let suits =
            |spare: &Vec<f32>| (len + MAX_LANES..=4 * len + SMALL_LEN).contains(&spare.len());
        let spare =
            SPARE.with_borrow_mut(|spares| Some(spares.remove(spares.iter().rposition(suits)?)));
        let storage = spare.unwrap_or_else(|| vec![0.0; len + MAX_LANES]);
        let start = storage.as_ptr().align_offset(size_of::<[f32; MAX_LANES]>()) % MAX_LANES;
        Self { storage, range: start..start + len }
    }
}

impl Deref for Scratch {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.storage[self.range.clone()]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.range.clone()]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Without limits, a thread that drops buffers allocated by other threads would collect ever more spares.
        const MAX_SPARES: usize = 24;
        const MAX_SPARE_LEN: usize = 1 << 23;
        SPARE.with_borrow_mut(|spares| {
            spares.push(std::mem::take(&mut self.storage));
            while spares.len() > MAX_SPARES
                || spares.iter().map(Vec::len).sum::<usize>() > MAX_SPARE_LEN
            {
                spares.remove(0);
            }
        });
    }
}
