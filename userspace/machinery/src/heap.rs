//! Keeps the daemon's resident memory at what it uses.
//!
//! Loading BPF takes megabytes for a moment. Left alone, glibc concludes that blocks of that size are
//! usual, and from then on lets each thread's arena keep as much after it is freed.
//!
//! An arena also outlives its thread, with the used pages at its top. Threads come and go with commands,
//! swaps and reloads, so in time each arena would keep what the hungriest of them needed. One arena for
//! all would cure that, but an engine would then wait for any idle-time thread that held its lock.

/// Fixes glibc's thresholds, at values that keep little.
pub fn stay_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: each takes two integers, and sets the allocator's parameter under its lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 10);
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

/// For a new thread: gives the kernel the top of the arena that it has inherited, which [`trim`] leaves.
pub(crate) fn start_afresh() {
    // glibc looks at an arena's top only when it is given back a block of 64 KiB or more.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(64 << 10)));
}
