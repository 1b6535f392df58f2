//! Four threads that each do 200 µs of work, and then yield until the others have too, as MPI's do.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::{Work, become_realtime, now, sleep_until, small_thread};

const THREADS: u64 = 4;

/// Rounds a second. The threads go on until the process exits.
pub fn run(seconds: f64) -> f64 {
    static ARRIVALS: AtomicU64 = AtomicU64::new(0);
    let work = Work::calibrate();
    for _ in 0..THREADS {
        small_thread(move || {
            for round in 1.. {
                work.run(200_000);
                ARRIVALS.fetch_add(1, SeqCst);
                while ARRIVALS.load(SeqCst) < round * THREADS {
                    std::thread::yield_now();
                }
            }
        });
    }
    become_realtime();
    sleep_until(now() + (seconds * 1e9) as u64);
    (ARRIVALS.load(SeqCst) / THREADS) as f64 / seconds
}
