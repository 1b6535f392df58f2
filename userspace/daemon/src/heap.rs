//! Keeps the daemon's resident memory at what it uses.
//!
//! Loading BPF takes megabytes for a moment. Left alone, glibc concludes that blocks of that size are
//! usual, and from then on lets each thread's arena keep as much after it is freed.

/// Fixes glibc's thresholds at their initial values.
pub fn stay_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes two integers, and sets the allocator's parameter under its lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Gives the kernel the free pages that lie between live blocks.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes an integer, and touches only free blocks, under their arena's lock.
    unsafe {
        libc::malloc_trim(0);
    }
}
