//! The limits subsystem. Most run on the instruction-counted clock, so time is the guest's own.

mod cpu;
mod journal;
mod kernels;
mod memory;
mod operators;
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

/// The CPUs that each uses, by the kernel's account.
fn use_of<const N: usize>(seconds: f64, members: [&Cgroup; N]) -> [f64; N] {
    rates(seconds, || members.map(Cgroup::usage))
}

fn is_untouched(member: &Cgroup) -> bool {
    ["cpu.max", "memory.high", "memory.max"].iter().all(|file| member.get(file).starts_with("max"))
}
