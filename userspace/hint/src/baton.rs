//! A wake-up that hands the waker's CPU to the thread that it wakes.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::thread::futex::{self, Flags};

/// Tells Trimtab that a futex call is a hand-off; as in its abi.h and in include/trimtab_baton.h.
const BITSET: NonZeroU32 = NonZeroU32::new(0x7472_696d).unwrap();

const EMPTY: u32 = 0;
const PASSED: u32 = 1;
const AWAITED: u32 = 2;

/// One thread waits on it, and any may pass it. It may also lie in memory that processes share.
///
/// Where the wake policy's `handoff` covers the waiter's cgroup, the waiter runs next on the
/// passer's CPU, ahead of every queue: once the passer sleeps, or in 20 µs. Anywhere else, and
/// without the daemon, this is an ordinary futex.
///
/// ```
/// let baton = trimtab_hint::Baton::new();
/// std::thread::scope(|scope| {
///     scope.spawn(|| baton.wait());
///     baton.pass();
/// });
/// ```
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Baton(AtomicU32);

impl Baton {
    /// One that has not been passed.
    pub const fn new() -> Self {
        Self(AtomicU32::new(EMPTY))
    }

    /// Sleeps until it is passed. Passes that came before the call count as one.
    pub fn wait(&self) {
        while self.0.compare_exchange(EMPTY, AWAITED, Ordering::Relaxed, Ordering::Relaxed)
            != Err(PASSED)
        {
            // Whatever ends the sleep, the word says whether to go on.
            let _ = futex::wait(&self.0, Flags::empty(), AWAITED, None);
        }
        self.0.swap(EMPTY, Ordering::Acquire);
    }

    /// Wakes the waiter, which then sees all that this thread has written.
    pub fn pass(&self) {
        if self.0.swap(PASSED, Ordering::Release) == AWAITED {
            // It fails only for a bad address.
            let _ = futex::wake_bitset(&self.0, Flags::empty(), 1, BITSET);
        }
    }
}
