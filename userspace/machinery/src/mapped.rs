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
pub trait Word: sealed::Sealed {}
impl<W: sealed::Sealed> Word for W {}

/// [`Mapped::word`] is sound only for these.
mod sealed {
    pub trait Sealed {}
    impl Sealed for super::AtomicU8 {}
    impl Sealed for super::AtomicU32 {}
    impl Sealed for super::AtomicU64 {}
}

/// Whether a word of this size, at this offset, is aligned and within an element of that size.
fn fits(offset: usize, word: usize, element: usize) -> bool {
    offset.is_multiple_of(word) && offset / word < element / word
}

impl<T: FromBytes + IntoBytes + Immutable> Mapped<T> {
    /// For an array that may be mapped, whose values are `T`s.
    pub fn new(map: &impl MapCore) -> Result<Self> {
        assert!(map.value_size() as usize == size_of::<T>() && size_of::<T>().is_multiple_of(8));
        let len = map.max_entries() as usize;
        let bytes =
            len.checked_mul(size_of::<T>()).ok_or("it is too large").doing("map a BPF array")?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing of ours.
        let base =
            unsafe { mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, map.as_fd(), 0) };
        let base =
            NonNull::new(base.doing("map a BPF array")?.cast()).expect("mmap never returns null");
        Ok(Self { base, len })
    }

    /// How many elements it has, which is at least one.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The word at a byte offset of an element. Take the offset from `offset_of!`.
    pub fn word<W: Word>(&self, index: usize, offset: usize) -> &W {
        assert!(index < self.len && fits(offset, size_of::<W>(), size_of::<T>()));
        // SAFETY: the word is in bounds and aligned, as just checked, since elements are aligned to
        // 8. The mapping lives as long as `self`, and an atomic may be changed by others.
        unsafe { self.base.add(index).byte_add(offset).cast().as_ref() }
    }

    /// A copy of part of an element. Its words are each whole, but may be of different moments.
    pub fn read_at<P: FromBytes + IntoBytes>(&self, index: usize, offset: usize) -> P {
        const { assert!(size_of::<P>().is_multiple_of(8), "a part is whole words") };
        let mut part = P::new_zeroed();
        for (n, bytes) in part.as_mut_bytes().as_chunks_mut::<8>().0.iter_mut().enumerate() {
            *bytes =
                self.word::<AtomicU64>(index, offset + n * 8).load(Ordering::Relaxed).to_ne_bytes();
        }
        part
    }

    /// A copy of an element, likewise.
    pub fn read(&self, index: usize) -> T {
        self.read_at(index, 0)
    }

    /// Overwrites part of an element. The caller publishes it with a later store or system call.
    pub fn write_at<P: IntoBytes + Immutable>(&self, index: usize, offset: usize, part: &P) {
        const { assert!(size_of::<P>().is_multiple_of(8), "a part is whole words") };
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

#[cfg(test)]
mod tests {
    #[test]
    fn an_offset_that_would_wrap_does_not_fit() {
        let fit = [0, 8, 4, 16, usize::MAX - 7].map(|offset| super::fits(offset, 8, 16));
        assert_eq!(fit, [true, true, false, false, false]);
    }
}
