//! Agents, and where each subsystem's policy is running.

use serde_json::{Value, json};

use crate::daemon::request;
use crate::guest::{Process, wait_until};

pub const REGION: &str = "/dev/shm/trimtab.link";

/// An agent on the host's own CPUs. It is real-time, so that it is as quick as a card's for every subsystem.
pub fn agent() -> Process {
    Process::spawn(&format!("chrt --fifo 5 trimtab-agent --link file:{REGION} 2>/dev/null"))
}

pub fn status() -> Value {
    request(&json!({ "request": "status" })).expect("a status")
}

/// Waits until every subsystem that is on has this `engine`.
#[track_caller]
pub fn await_engines(engine: &str) {
    wait_until(engine, || {
        let status = status();
        ["sched", "limits", "memtier", "wake", "shape", "steer", "warm", "place"]
            .iter()
            .all(|name| status[name].is_null() || status[name]["engine"] == engine)
    });
}
