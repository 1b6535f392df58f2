//! Pairs of threads that pass a futex back and forth.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Arc, Barrier};

use rustix::thread::futex::{self, Flags};

use super::{become_realtime, now, sleep_until, small_thread};

#[derive(clap::Args)]
pub struct Args {
    /// Half of the tasks are runnable at any moment.
    #[arg(long, default_value_t = 2)]
    pub tasks: usize,
    #[arg(long, default_value_t = 0.2)]
    pub seconds: f64,
    #[arg(long, default_value_t = 0.05)]
    pub warm_up: f64,
}

#[derive(Default)]
struct Pair {
    turn: AtomicU32,
    handoffs: AtomicU64,
}

/// Since 6.17 a process on one CPU has 16 futex buckets, and with thousands of sleepers the walk
/// along a bucket would be most of what is measured. Older kernels refuse this, and have more.
fn widen_futex_hash() {
    const PR_FUTEX_HASH: libc::c_int = 78;
    const SET_SLOTS: libc::c_ulong = 1;
    // SAFETY: this request takes only numbers.
    unsafe {
        libc::prctl(
            PR_FUTEX_HASH,
            SET_SLOTS,
            32768 as libc::c_ulong,
            0 as libc::c_ulong,
            0 as libc::c_ulong,
        )
    };
}

/// Microseconds for each hand-off. The threads go on until the process exits.
pub fn run(args: &Args) -> f64 {
    widen_futex_hash();
    let pairs: Vec<Arc<Pair>> = (0..args.tasks / 2).map(|_| Arc::default()).collect();
    let all_made = Arc::new(Barrier::new(pairs.len() * 2 + 1));
    for (pair, side) in pairs.iter().flat_map(|pair| [(pair, 0), (pair, 1)]) {
        let (pair, all_made) = (Arc::clone(pair), Arc::clone(&all_made));
        small_thread(move || {
            all_made.wait();
            loop {
                while pair.turn.load(Acquire) != side {
                    let _ = futex::wait(&pair.turn, Flags::PRIVATE, 1 - side, None);
                }
                pair.handoffs.fetch_add(1, Relaxed);
                pair.turn.store(1 - side, Release);
                let _ = futex::wake(&pair.turn, Flags::PRIVATE, 1);
            }
        });
    }
    // Only the clock-keeper is real-time, so that it reads the counts on time.
    become_realtime();
    all_made.wait();
    let reading = || (now(), pairs.iter().map(|pair| pair.handoffs.load(Relaxed)).sum::<u64>());
    sleep_until(now() + (args.warm_up * 1e9) as u64 + args.tasks as u64 * 30_000);
    let before = reading();
    sleep_until(before.0 + (args.seconds * 1e9) as u64);
    let after = reading();
    (after.0 - before.0) as f64 / 1e3 / (after.1 - before.1) as f64
}
