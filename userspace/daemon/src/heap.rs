//! Keeps the daemon's resident memory at what it uses.
//!
//! Loading BPF takes megabytes for a moment. Left alone, glibc concludes that blocks of that size are
//! usual, and from then on lets each thread's arena keep as much after it is freed. Each arena also
//! keeps 128 KiB of used pages at its top. The daemon's passing threads take the arenas in turn, eight
//! for each CPU, so that would add up for a long time.

/// Fixes glibc's thresholds, at values that keep little.
pub fn stay_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: each takes two integers, and sets the allocator's parameter under its lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 32 << 10);
        libc::mallopt(libc::M_TOP_PAD, 0);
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
