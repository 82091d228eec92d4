//! Memory that a thread reuses from image to image. Fresh pages would cost as much as the resizing.

use std::cell::RefCell;

use bytemuck::Pod;

/// The most buffers that a thread keeps, and the most bytes in them.
const KEPT_BUFFERS: usize = 12;
const KEPT_BYTES: usize = 128 << 20;

/// The size of a cache line, and of the widest vector.
const ALIGNMENT: usize = 64;

thread_local! {
    /// The buffers that are not in use, shortest first.
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Bytes that go back to the thread's spare buffers when they are dropped.
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    len: usize,
}

impl Buffer {
    /// Makes a buffer of `len` bytes, aligned for any vector. They may be left over from an earlier use.
    pub fn new(len: usize) -> Self {
        let needed = len + ALIGNMENT;
        let spare = SPARE.with_borrow_mut(|spare| {
            let fitting = spare.iter().position(|bytes| bytes.len() >= needed);
            if fitting.is_none() {
                // The new buffer replaces one, or images of growing sizes would leave ever more behind.
                spare.pop();
            }
            Some(spare.remove(fitting?))
        });
        let bytes = spare.unwrap_or_else(|| vec![0; needed]);
        Self { start: bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT, bytes, len }
    }

    /// Makes a buffer that holds `count` values of type `T`.
    pub fn holding<T>(count: usize) -> Self {
        Self::new(count * size_of::<T>())
    }

    /// Makes a buffer of the first `len` of `bytes`, which need not be aligned.
    pub fn of(bytes: Vec<u8>, len: usize) -> Self {
        assert!(bytes.len() >= len);
        Self { bytes, start: 0, len }
    }

    #[inline(always)]
    pub fn values<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.bytes[self.start..][..self.len])
    }

    #[inline(always)]
    pub fn values_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.bytes[self.start..][..self.len])
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() == KEPT_BUFFERS {
                spare.remove(0);
            }
            if spare.iter().map(Vec::capacity).sum::<usize>() + self.bytes.capacity() <= KEPT_BYTES {
                let place = spare.partition_point(|bytes| bytes.len() < self.bytes.len());
                spare.insert(place, std::mem::take(&mut self.bytes));
            }
        });
    }
}
