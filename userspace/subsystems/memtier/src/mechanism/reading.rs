//! The kernel's account of a target's cgroups.

use std::collections::HashMap;

use trimtab_memtier_pages::{Direction, Tier, page_size};
use trimtab_policy::{Span, Time};

use super::Target;
use trimtab_machinery::cgroups::{Cgroup, field};

/// One cgroup's running totals, or their growth.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    /// From swap, and from files.
    pub refaulted: u64,
    pub reread: u64,
    pub stalled: Span,
    /// Times that it ran into its own memory limit.
    pub limited: u64,
}

#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub at: Time,
    /// By cgroup id, since a sum would fall when one is removed.
    pub tallies: HashMap<u64, Tally>,
    /// What each has in the swap cache, and what all have under writeback, swap's included.
    pub swap_cached: HashMap<u64, u64>,
    pub unwritten: u64,
    /// The path of one that has no memory controller, and so no refaults for the guard to go by.
    pub uncontrolled: Option<String>,
    pub fast: u64,
    pub slow: u64,
    /// The node with CPUs on which it has most.
    pub home: u32,
}

fn number(cgroup: &Cgroup, file: &str) -> Option<u64> {
    cgroup.read(file)?.trim().parse().ok()
}

/// What may go to a cgroup's swap or come from it, under its own limits and those above it. The
/// kernel keeps to memory.swap.max by itself, but past memory.swap.high it only stalls the cgroup.
pub fn headroom(cgroup: &Cgroup, direction: Direction) -> u64 {
    let (limits, current): (&[&str], _) = match direction {
        Direction::Demote => (&["memory.swap.high"], "memory.swap.current"),
        _ => (&["memory.high", "memory.max"], "memory.current"),
    };
    let own = |cgroup: &Cgroup| {
        let limit = limits.iter().filter_map(|file| number(cgroup, file)).min()?;
        Some(limit.saturating_sub(number(cgroup, current)?))
    };
    cgroup.lineage().iter().filter_map(own).min().unwrap_or(u64::MAX)
}

impl Reading {
    pub fn take(cgroups: &[Cgroup], target: &Target, now: Time) -> Self {
        let mut reading = Self { at: now, ..Self::default() };
        let mut by_node = HashMap::<u32, u64>::new();
        for cgroup in cgroups {
            let Some(stat) = cgroup.read("memory.stat") else {
                // Or else it has just been removed.
                if cgroup.read("cgroup.type").is_some() {
                    reading.uncontrolled = Some(cgroup.path.clone());
                }
                continue;
            };
            let events = cgroup.read("memory.events").unwrap_or_default();
            let pressure = cgroup.read("memory.pressure").unwrap_or_default();
            let stalled = pressure
                .split_whitespace()
                .find_map(|word| word.strip_prefix("total=")?.parse().ok());
            let tally = Tally {
                refaulted: field(&stat, "workingset_refault_anon") * page_size(),
                reread: field(&stat, "workingset_refault_file") * page_size(),
                stalled: Span::micros(stalled.unwrap_or(0)),
                limited: field(&events, "high") + field(&events, "max"),
            };
            reading.tallies.insert(cgroup.id, tally);
            if target.slow == Tier::Swap {
                let cached = field(&stat, "swapcached");
                reading.swap_cached.insert(cgroup.id, cached);
                reading.unwritten += field(&stat, "file_writeback");
                reading.fast += number(cgroup, "memory.current").unwrap_or(0);
                reading.slow +=
                    number(cgroup, "memory.swap.current").unwrap_or(0).saturating_sub(cached);
                continue;
            }
            let text = cgroup.read("memory.numa_stat").unwrap_or_default();
            let lines = text
                .lines()
                .filter_map(|line| line.strip_prefix("anon ").or(line.strip_prefix("file ")));
            for (node, bytes) in lines
                .flat_map(str::split_whitespace)
                .filter_map(|word| word.strip_prefix('N')?.split_once('='))
            {
                *by_node.entry(node.parse().unwrap_or(u32::MAX)).or_default() +=
                    bytes.parse().unwrap_or(0);
            }
        }
        if let Tier::Node(slow) = target.slow {
            reading.slow = by_node.remove(&slow).unwrap_or(0);
            reading.fast = by_node.values().sum();
            reading.home = target
                .slow
                .fast_nodes()
                .into_iter()
                .max_by_key(|node| by_node.get(node))
                .unwrap_or(0);
        }
        reading
    }

    pub fn since(&self, earlier: &Self) -> Tally {
        self.tallies.iter().fold(Tally::default(), |sum, (id, now)| {
            let before = earlier.tallies.get(id).copied().unwrap_or_default();
            Tally {
                refaulted: sum.refaulted + now.refaulted.saturating_sub(before.refaulted),
                reread: sum.reread + now.reread.saturating_sub(before.reread),
                limited: sum.limited + now.limited.saturating_sub(before.limited),
                stalled: sum.stalled + (now.stalled - before.stalled),
            }
        })
    }
}
