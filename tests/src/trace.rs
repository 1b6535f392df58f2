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

pub fn stays_during(work: impl FnOnce()) -> Vec<Stay> {
    let set = |file: &str, value: &str| write(&format!("{TRACING}/{file}"), value);
    for (file, value) in [
        ("trace_clock", "mono"),
        ("buffer_size_kb", "8192"),
        ("trace", ""),
        ("events/sched/sched_switch/enable", "1"),
    ] {
        set(file, value);
    }
    work();
    set("events/sched/sched_switch/enable", "0");

    let parse = |line: &str| {
        let (head, fields) = line.split_once(": sched_switch:")?;
        let cpu = head.rsplit_once('[')?.1.split(']').next()?.parse().ok()?;
        let (name, rest) = fields.split_once("next_comm=")?.1.split_once(" next_pid=")?;
        let task = (name.to_owned(), rest.split(' ').next()?.parse().ok()?);
        Some((cpu, head.rsplit(' ').next()?.parse::<f64>().ok()?, task))
    };
    let (mut stays, mut present) = (Vec::new(), BTreeMap::new());
    for (cpu, at, task) in read(&format!("{TRACING}/trace")).lines().filter_map(parse) {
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
