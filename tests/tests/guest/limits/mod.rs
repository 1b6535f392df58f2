//! The limits subsystem. Most run on the instruction-counted clock, so time is the guest's own.

mod cpu;
mod demand;
mod journal;
mod kernels;
mod kills;
mod memory;
mod operators;
mod runtimes;
mod smp;
mod systemd;

use serde_json::{Value, json};
use trimtab_tests::cgroup::Cgroup;
use trimtab_tests::daemon::request;
use trimtab_tests::guest::{rates, wait_until};

fn status() -> Value {
    request(&json!({ "request": "status" })).unwrap()["limits"].take()
}

#[track_caller]
fn await_warning(words: &str) {
    wait_until(words, || status().to_string().contains(words));
}

fn memory_only(mib: u32, rest: &str) -> String {
    trimtab_tests::limits::config(1.0, mib, rest).replace("cpu = 1\n", "")
}

/// The CPUs that each uses, by the kernel's account.
fn use_of<const N: usize>(seconds: f64, members: [&Cgroup; N]) -> [f64; N] {
    rates(seconds, || members.map(Cgroup::usage))
}

fn is_untouched(member: &Cgroup) -> bool {
    ["cpu.max", "memory.high", "memory.max"].iter().all(|file| member.get(file).starts_with("max"))
}
