//! Tests that run in a guest, one at a time and many to a boot. Each names its boots of boots.rs
//! in its `#[test]`. They judge by what the kernel or the workload reports.

#[macro_use]
extern crate trimtab_test_macros;

mod basics;
mod boots;
mod cards;
mod cgroups;
mod enclaves;
mod engine;
mod faults;
mod harness;
mod hosts;
mod large;
mod limits;
mod lockstep;
mod manners;
mod memtier;
mod offload;
mod old_kernel;
mod outside;
mod panics;
mod place;
mod policies;
mod programs;
mod released;
mod rules;
mod shape;
mod soak;
mod steer;
mod swap;
mod systemd;
mod tools;
mod topology;
mod wake;
mod warm;
mod watch;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};
use trimtab_tests::guest::Process;

const POLICIES: [&str; 6] = ["fair", "fifo", "shinjuku", "slo", "colocate", "tableau"];

fn main() -> std::process::ExitCode {
    harness::main()
}

fn spin(args: &str) -> Process {
    Process::ready(&format!("trimtab-load spin {args}"))
}

/// Thread 0 is the caller.
fn pin(tid: u32, cpus: &[usize]) -> rustix::io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|cpu| set.set(*cpu));
    sched_setaffinity(Pid::from_raw(tid as i32), &set)
}

/// Does something on a thread that needs no sched_ext scheduler to run.
fn as_realtime<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let realtime = || {
        trimtab_tests::load::become_realtime();
        work()
    };
    std::thread::scope(|scope| scope.spawn(realtime).join().unwrap())
}

/// The daemon's metrics, from a config with a `[metrics]` section.
fn metrics() -> String {
    use std::io::Write;

    let mut socket = std::net::TcpStream::connect("127.0.0.1:9477").unwrap();
    socket.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    std::io::read_to_string(socket).unwrap()
}

#[track_caller]
fn assert_near(what: &str, measured: f64, expected: f64, tolerance: f64) {
    println!("{what}: {measured:.3}");
    assert!(
        (measured - expected).abs() <= tolerance,
        "{what} is {measured:.3}, not {expected} ± {tolerance}"
    );
}
