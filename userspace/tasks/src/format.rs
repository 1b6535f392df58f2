//! A recording of tasks: the preamble of [`FORMAT`], a frame with the [`Host`], then one for each
//! [`Entry`]. Times are nanoseconds from its start.

#![allow(missing_docs)]

use serde::{Deserialize, Serialize};
use trimtab_link::frame::Format;
use trimtab_policy::{CpuSet, Span};

pub const FORMAT: Format = Format { name: "recording of tasks", magic: *b"TTTASKS\n", version: 1 };

/// A recording stops at this many events, which are about 200 MB.
pub const MAX_EVENTS: u64 = 20_000_000;
/// Likewise for threads.
pub const MAX_THREADS: usize = 500_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Host {
    /// Each online CPU's number, core, domain and node, in order.
    pub cpus: Vec<[u32; 4]>,
    pub tick: Span,
    /// What was in charge.
    pub scheduler: String,
    /// Trimtab's own processes, whose threads are no part of the workload.
    pub own: Vec<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Entry {
    /// It comes before any thread in it. An ancestor that has no thread has the id 0.
    Cgroup {
        id: u64,
        path: String,
        control: Option<Control>,
    },
    User {
        id: u32,
        name: String,
    },
    /// It holds from this time, and comes before the events that it bears on.
    Thread(u64, Thread),
    Events(Vec<Event>),
    /// Nothing is missing up to this time.
    Reached(u64),
}

/// A cgroup's files of the cpu controller. The weight of `cpu.idle` is 0.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Control {
    pub weight: u32,
    pub quota: Option<Span>,
    pub period: Span,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Thread {
    pub id: u32,
    pub name: [u8; 16],
    pub process: u32,
    pub process_name: [u8; 16],
    pub cgroup: u64,
    pub user: u32,
    pub policy: u32,
    pub nice: i32,
    pub kernel: bool,
    pub cpus: Option<Box<CpuSet>>,
}

/// When, to which thread, what, and the other number of `bpf/tasks/abi.h`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Event(pub u64, pub u32, pub Kind, pub u32);

/// As in `bpf/tasks/abi.h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    WasRunning,
    WasWaiting,
    Forked,
    Woken,
    WokenByData,
    Preempted,
    Sleeps,
    SleepsToTime,
    Exits,
    TakesRequest,
}
