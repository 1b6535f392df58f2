//! Who ran where and when, from the kernel's own sched_switch events.

use std::collections::BTreeMap;

use crate::guest::{read, write};

const TRACING: &str = "/sys/kernel/tracing";

/// One stay of one task on one CPU, in seconds.
#[derive(Debug, Clone)]
pub struct Stay {
    pub cpu: u32,
    pub name: String,
    pub tid: u32,
    pub from: f64,
    pub to: f64,
}

/// One sched_switch event.
struct Switch {
    cpu: u32,
    at: f64,
    /// The name and the ID of the thread that leaves.
    from: (String, u32),
    /// That thread could have run on.
    preempts: bool,
    to: (String, u32),
}

impl Switch {
    fn parse(line: &str) -> Option<Self> {
        let (head, fields) = line.split_once(": sched_switch:")?;
        let thread = |side: &str| {
            let after = fields.split_once(&format!("{side}_comm="))?.1;
            let (name, rest) = after.split_once(&format!(" {side}_pid="))?;
            Some((name.to_owned(), rest.split(' ').next()?.parse().ok()?))
        };
        Some(Self {
            cpu: head.rsplit_once('[')?.1.split(']').next()?.parse().ok()?,
            at: head.rsplit(' ').next()?.parse().ok()?,
            from: thread("prev")?,
            preempts: fields.contains("prev_state=R"),
            to: thread("next")?,
        })
    }
}

/// The switches that pass a filter, of which 0 passes all.
fn switches_during(filter: &str, work: impl FnOnce()) -> Vec<Switch> {
    let set = |file: &str, value: &str| write(&format!("{TRACING}/{file}"), value);
    for (file, value) in [
        ("trace_clock", "mono"),
        ("buffer_size_kb", "8192"),
        ("trace", ""),
        ("events/sched/sched_switch/filter", filter),
        ("events/sched/sched_switch/enable", "1"),
    ] {
        set(file, value);
    }
    work();
    set("events/sched/sched_switch/enable", "0");
    set("events/sched/sched_switch/filter", "0");
    read(&format!("{TRACING}/trace")).lines().filter_map(Switch::parse).collect()
}

/// The longest that a preempted thread of this name waited to run again, in seconds. It cannot time
/// that itself, since an emulated switch can take the whole of a short turn.
pub fn longest_wait_during(name: &str, work: impl FnOnce()) -> f64 {
    let filter = format!("prev_comm == {name:?} || next_comm == {name:?}");
    let (mut waits, mut preempted) = (Vec::new(), BTreeMap::new());
    for Switch { at, from, preempts, to, .. } in switches_during(&filter, work) {
        if preempts && from.0 == name {
            preempted.insert(from.1, at);
        }
        waits.extend(preempted.remove(&to.1).map(|since| at - since));
    }
    waits.into_iter().reduce(f64::max).expect("a preemption")
}

pub fn stays_during(work: impl FnOnce()) -> Vec<Stay> {
    let (mut stays, mut present) = (Vec::new(), BTreeMap::new());
    for Switch { cpu, at, to: task, .. } in switches_during("0", work) {
        stays.extend(present.insert(cpu, (at, task)).map(|(from, (name, tid))| Stay {
            cpu,
            name,
            tid,
            from,
            to: at,
        }));
    }
    stays
}

/// Of the time that tasks named `tenant…` ran, the share in which a sibling ran another tenant's.
/// CPUs 2n and 2n+1 are a core.
pub fn tenant_overlap(stays: &[Stay]) -> f64 {
    let tenants: Vec<&Stay> = stays.iter().filter(|stay| stay.name.starts_with("tenant")).collect();
    let shared = |ours: &Stay| -> f64 {
        let rivals =
            tenants.iter().filter(|other| other.cpu == ours.cpu ^ 1 && other.name != ours.name);
        rivals.map(|other| (ours.to.min(other.to) - ours.from.max(other.from)).max(0.0)).sum()
    };
    tenants.iter().map(|stay| shared(stay)).sum::<f64>()
        / tenants.iter().map(|stay| stay.to - stay.from).sum::<f64>()
}
