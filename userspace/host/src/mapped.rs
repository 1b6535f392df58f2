//! BPF arrays mapped into this process, so that reading and writing them takes no system call.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use libbpf_rs::MapCore;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Doing, Result};

/// BPF changes the memory at any moment, so every access is atomic and no reference to a `T` exists.
pub struct Mapped<T> {
    base: NonNull<T>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and all access to it is through atomics.
unsafe impl<T> Send for Mapped<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Mapped<T> {}

/// An atomic integer, for which every bit pattern is a value.
pub trait Word {}
impl Word for AtomicU8 {}
impl Word for AtomicU32 {}
impl Word for AtomicU64 {}

impl<T: FromBytes + IntoBytes + Immutable> Mapped<T> {
    pub fn new(map: &impl MapCore) -> Result<Self> {
        assert!(map.value_size() as usize == size_of::<T>() && size_of::<T>().is_multiple_of(8));
        let len = map.max_entries() as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing of ours.
        let base = unsafe {
            mmap(
                std::ptr::null_mut(),
                len * size_of::<T>(),
                access,
                MapFlags::SHARED,
                map.as_fd(),
                0,
            )
        };
        let base =
            NonNull::new(base.doing("map a BPF array")?.cast()).expect("mmap never returns null");
        Ok(Self { base, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The word at a byte offset of an element. Take the offset from `offset_of!`.
    pub fn word<W: Word>(&self, index: usize, offset: usize) -> &W {
        assert!(
            index < self.len
                && offset + size_of::<W>() <= size_of::<T>()
                && offset.is_multiple_of(size_of::<W>())
        );
        // SAFETY: the word is in bounds and aligned, as just checked, since elements are aligned to
        // 8. The mapping lives as long as `self`, and an atomic may be changed by others.
        unsafe { self.base.add(index).byte_add(offset).cast().as_ref() }
    }

    /// A copy of part of an element. Its words are each whole, but may be of different moments.
    pub fn read_at<P: FromBytes + IntoBytes>(&self, index: usize, offset: usize) -> P {
        let mut part = P::new_zeroed();
        for (n, bytes) in part.as_mut_bytes().as_chunks_mut::<8>().0.iter_mut().enumerate() {
            *bytes =
                self.word::<AtomicU64>(index, offset + n * 8).load(Ordering::Relaxed).to_ne_bytes();
        }
        part
    }

    pub fn read(&self, index: usize) -> T {
        self.read_at(index, 0)
    }

    /// Overwrites part of an element. The caller publishes it with a later store or system call.
    pub fn write_at<P: IntoBytes + Immutable>(&self, index: usize, offset: usize, part: &P) {
        for (n, bytes) in part.as_bytes().as_chunks::<8>().0.iter().enumerate() {
            self.word::<AtomicU64>(index, offset + n * 8)
                .store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and every borrow of it has ended.
        let _ = unsafe { munmap(self.base.as_ptr().cast(), self.len * size_of::<T>()) };
    }
}
