//! The self-test's workloads: one that switches, one that computes, and one that must wake on time.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

pub const TITLES: [&str; 3] = [
    "pipe round trip (us)",
    "work beside a sleeper (units/ms)",
    "that sleeper's p99 lateness (us)",
];
const EACH: Duration = Duration::from_secs(2);
const NAP: Duration = Duration::from_millis(1);

fn round_trip() -> io::Result<f64> {
    let ((mut theirs, mut there), (mut ours, mut back)) = (io::pipe()?, io::pipe()?);
    thread::spawn(
        move || while theirs.read_exact(&mut [0]).and_then(|()| back.write_all(&[0])).is_ok() {},
    );
    let (began, mut rounds) = (Instant::now(), 0u32);
    while began.elapsed() < EACH {
        there.write_all(&[0])?;
        ours.read_exact(&mut [0])?;
        rounds += 1;
    }
    Ok(began.elapsed().as_secs_f64() * 1e6 / f64::from(rounds))
}

/// Two busy threads for each CPU, and one that naps.
fn crowd() -> io::Result<[f64; 2]> {
    let (threads, units) = (2 * thread::available_parallelism()?.get(), AtomicU64::new(0));
    let (began, mut lateness) = (Instant::now(), Vec::new());
    let work = || {
        let mut done = 0;
        while began.elapsed() < EACH {
            black_box((0..10_000u64).fold(done, |sum, step| black_box(sum ^ step)));
            done += 1;
        }
        units.fetch_add(done, Relaxed);
    };
    thread::scope(|scope| {
        (0..threads)
            .try_for_each(|_| thread::Builder::new().spawn_scoped(scope, work).map(drop))?;
        while lateness.is_empty() || began.elapsed() < EACH {
            let slept = Instant::now();
            thread::sleep(NAP);
            lateness.push(slept.elapsed() - NAP);
        }
        io::Result::Ok(())
    })?;
    lateness.sort();
    let p99 = lateness[lateness.len() * 99 / 100];
    Ok([units.into_inner() as f64 / (began.elapsed().as_secs_f64() * 1e3), p99.as_secs_f64() * 1e6])
}

/// A figure for each title.
pub fn measure() -> Result<Vec<f64>> {
    Ok([round_trip()?].into_iter().chain(crowd()?).collect())
}
