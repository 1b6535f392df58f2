//! Workloads. Each reports what it saw itself.

pub mod append;
pub mod cache;
pub mod calls;
pub mod frames;
pub mod function;
pub mod handoff;
pub mod hotset;
pub mod locker;
pub mod meet;
pub mod memory;
pub mod mix;
pub mod packets;
pub mod relay;
pub mod shop;
pub mod skewed;
pub mod sockets;
pub mod spin;

use std::thread::JoinHandle;

use hdrhistogram::Histogram;
use rustix::thread::clock_nanosleep_absolute;
use rustix::time::{ClockId, Timespec, clock_gettime};
use serde::{Deserialize, Serialize};

fn nanos(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn now() -> u64 {
    nanos(ClockId::Monotonic)
}

pub fn sleep_until(ns: u64) {
    let time = Timespec { tv_sec: (ns / 1_000_000_000) as _, tv_nsec: (ns % 1_000_000_000) as _ };
    while clock_nanosleep_absolute(ClockId::Monotonic, &time).is_err() {}
}

/// Puts the calling thread in the real-time class, above every scheduler under test.
pub fn become_realtime() {
    // SAFETY: the parameter is valid for the length of the call.
    let status = unsafe {
        libc::sched_setscheduler(
            0,
            libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK,
            &libc::sched_param { sched_priority: 10 },
        )
    };
    assert_eq!(status, 0, "SCHED_FIFO needs root");
}

pub fn small_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    std::thread::Builder::new().stack_size(64 << 10).spawn(work).expect("a thread")
}

/// Instructions that a guest's clock counts, and that cost its emulator next to nothing.
#[inline(always)]
pub fn nops() {
    // SAFETY: they do nothing.
    unsafe {
        std::arch::asm!(".rept 64", "nop", ".endr", options(nomem, nostack, preserves_flags))
    };
}

/// Work that is counted in turns of a loop, so that it does not get done while a thread waits.
#[derive(Clone, Copy)]
pub struct Work {
    turns_per_ms: u64,
}

impl Work {
    #[inline(never)]
    fn turn(turns: u64) {
        (0..turns).for_each(|_| nops());
    }

    pub fn calibrate() -> Self {
        const TURNS: u64 = 10_000;
        let time = |_| {
            let began = nanos(ClockId::ThreadCPUTime);
            Self::turn(TURNS);
            nanos(ClockId::ThreadCPUTime) - began
        };
        Self { turns_per_ms: TURNS * 1_000_000 / (0..20).map(time).min().unwrap_or(1).max(1) }
    }

    pub fn run(self, ns: u64) {
        Self::turn(self.turns_per_ms * ns / 1_000_000);
    }
}

/// In microseconds.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Latency {
    pub count: u64,
    pub p50: f64,
    pub p99: f64,
    pub max: f64,
}

impl FromIterator<u64> for Latency {
    fn from_iter<I: IntoIterator<Item = u64>>(nanos: I) -> Self {
        let mut histogram = Histogram::<u64>::new(3).expect("three digits");
        nanos.into_iter().for_each(|ns| histogram.record(ns).expect("it resizes"));
        let at = |share| histogram.value_at_quantile(share) as f64 / 1e3;
        Self { count: histogram.len(), p50: at(0.5), p99: at(0.99), max: at(1.0) }
    }
}
