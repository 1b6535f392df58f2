//! The memtier subsystem. Most need the instruction-counted clock and a node 1 with no CPUs.

mod commands;
mod kernels;
mod nodes;
mod reclaim;
mod safety;
mod systemd;

use serde_json::{Value, json};
use trimtab_tests::daemon::request;
use trimtab_tests::guest::{read, wait_until};
use trimtab_tests::limits::MIB;
use trimtab_tests::memtier::{DAMON_STAT, KDAMONDS};

fn status() -> Value {
    request(&json!({ "request": "status" })).unwrap()["memtier"].take()
}

/// A field of the first target's, in MiB.
fn mib(field: &str) -> f64 {
    status()["targets"][0][field].as_f64().unwrap() / MIB
}

/// The same, of what it has saved.
fn saving(field: &str) -> f64 {
    status()["savings"][0][field].as_f64().unwrap() / MIB
}

#[track_caller]
fn await_words(words: &str) {
    wait_until(words, || status().to_string().contains(words));
}

/// As the guest booted: no kdamond of sysfs's, and DAMON_STAT on where there is one.
fn damon_is_as_found() -> bool {
    read(&format!("{KDAMONDS}/nr_kdamonds")) == "0"
        && std::fs::read_to_string(DAMON_STAT).map_or(true, |enabled| enabled == "Y\n")
}
