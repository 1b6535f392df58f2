//! The kernel's account of a target's cgroups.

use std::collections::{BTreeMap, HashMap};

use trimtab_memtier_pages::{Direction, Tier, page_size};
use trimtab_policy::{CpuSet, Span, Time};

use super::Target;
use trimtab_machinery::cgroups::{Cgroup, by_node, field};

/// One cgroup's running totals, or their growth.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    /// From swap, and from files.
    pub refaulted: u64,
    pub reread: u64,
    /// On memory, and on I/O.
    pub stalled: Span,
    pub blocked: Span,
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
    /// The path of one whose `cpuset.mems` lacks the slow node.
    pub confined: Option<String>,
    pub holdings: BTreeMap<u64, Holding>,
    pub fast: u64,
    pub slow: u64,
    /// The node with CPUs on which it has most.
    pub home: u32,
}

/// What may go to a cgroup's swap or come from it, under its own limits and those above it. The
/// kernel keeps to memory.swap.max by itself, but past memory.swap.high it only stalls the cgroup.
pub fn headroom(cgroup: &Cgroup, direction: Direction) -> u64 {
    match direction {
        Direction::Demote => cgroup.room_under(&["memory.swap.high"], "memory.swap.current"),
        _ => cgroup.memory_room(),
    }
}

/// What one cgroup has, in bytes.
#[derive(Debug, Clone, Default)]
pub struct Holding {
    pub fast: u64,
    pub slow: u64,
    /// Of what is in DRAM: anonymous and shared memory, and clean page cache that nobody maps.
    pub anonymous: u64,
    pub cache: u64,
    /// What zswap holds for it, and what that stands for.
    pub zswap: u64,
    pub zswapped: u64,
    by_node: HashMap<u32, u64>,
}

impl Holding {
    pub fn read(cgroup: &Cgroup, tier: Tier) -> Self {
        Self::of(cgroup, &cgroup.read("memory.stat").unwrap_or_default(), tier)
    }

    fn of(cgroup: &Cgroup, stat: &str, tier: Tier) -> Self {
        let sum = |keys: &[&str]| keys.iter().map(|key| field(stat, key)).sum::<u64>();
        // Mapped shared memory counts as a mapped file, though it is on the other lists.
        let mapped = field(stat, "file_mapped").saturating_sub(field(stat, "shmem"));
        let mut holding = Self {
            anonymous: sum(&["active_anon", "inactive_anon"])
                .saturating_sub(field(stat, "swapcached")),
            cache: sum(&["active_file", "inactive_file"])
                .saturating_sub(mapped + sum(&["file_dirty", "file_writeback"])),
            zswap: field(stat, "zswap"),
            zswapped: field(stat, "zswapped"),
            ..Self::default()
        };
        let Tier::Node(slow) = tier else {
            holding.fast = cgroup.memory().unwrap_or(0);
            holding.slow = cgroup
                .number::<u64>("memory.swap.current")
                .unwrap_or(0)
                .saturating_sub(field(stat, "swapcached"));
            return holding;
        };
        let spread = cgroup.read("memory.numa_stat").unwrap_or_default();
        for kind in ["anon", "file"] {
            for (node, bytes) in by_node(&spread, kind) {
                *holding.by_node.entry(node).or_default() += bytes;
                if kind == "file" && node == slow {
                    holding.cache = holding.cache.saturating_sub(bytes);
                }
            }
        }
        holding.slow = holding.by_node.remove(&slow).unwrap_or(0);
        holding.fast = holding.by_node.values().sum();
        holding
    }
}

/// Whether a cgroup's tasks may not have memory on a node.
fn lacks_node(cgroup: &Cgroup, node: u32) -> bool {
    let mems = cgroup.lineage().iter().find_map(|it| it.read("cpuset.mems.effective"));
    let nodes = mems.and_then(|list| list.trim().parse::<CpuSet>().ok());
    nodes.is_some_and(|nodes| nodes.iter().all(|it| it.0 != node))
}

impl Reading {
    pub fn take(cgroups: &[Cgroup], target: &Target, now: Time) -> Self {
        let mut reading = Self { at: now, ..Self::default() };
        for cgroup in cgroups {
            let Some(stat) = cgroup.read("memory.stat") else {
                // Or else it has just been removed.
                if cgroup.read("cgroup.type").is_some() {
                    reading.uncontrolled = Some(cgroup.path.clone());
                }
                continue;
            };
            let events = cgroup.read("memory.events").unwrap_or_default();
            let [stalled, blocked] = ["memory.pressure", "io.pressure"].map(|file| {
                let text = cgroup.read(file).unwrap_or_default();
                let total = text
                    .split_whitespace()
                    .find_map(|word| word.strip_prefix("total=")?.parse().ok());
                Span::micros(total.unwrap_or(0))
            });
            let tally = Tally {
                refaulted: field(&stat, "workingset_refault_anon") * page_size(),
                reread: field(&stat, "workingset_refault_file") * page_size(),
                stalled,
                blocked,
                limited: field(&events, "high") + field(&events, "max"),
            };
            reading.tallies.insert(cgroup.id, tally);
            match target.slow {
                Tier::Swap => {
                    reading.swap_cached.insert(cgroup.id, field(&stat, "swapcached"));
                    reading.unwritten += field(&stat, "file_writeback");
                }
                Tier::Node(node) if lacks_node(cgroup, node) => {
                    reading.confined = Some(cgroup.path.clone())
                }
                Tier::Node(_) => {}
            }
            let holding = Holding::of(cgroup, &stat, target.slow);
            (reading.fast, reading.slow) =
                (reading.fast + holding.fast, reading.slow + holding.slow);
            reading.holdings.insert(cgroup.id, holding);
        }
        if target.slow != Tier::Swap {
            let on = |node: &u32| {
                reading.holdings.values().filter_map(|it| it.by_node.get(node)).sum::<u64>()
            };
            reading.home = target.slow.fast_nodes().into_iter().max_by_key(on).unwrap_or(0);
        }
        reading
    }

    /// `None` for a cgroup that is not in both.
    pub fn growth_of(&self, id: u64, earlier: &Self) -> Option<Tally> {
        Some(Tally::default().plus(self.tallies.get(&id)?, earlier.tallies.get(&id)?))
    }

    pub fn since(&self, earlier: &Self) -> Tally {
        self.tallies.iter().fold(Tally::default(), |sum, (id, now)| {
            sum.plus(now, &earlier.tallies.get(id).copied().unwrap_or_default())
        })
    }
}

impl Tally {
    fn plus(self, now: &Self, before: &Self) -> Self {
        Self {
            refaulted: self.refaulted + now.refaulted.saturating_sub(before.refaulted),
            reread: self.reread + now.reread.saturating_sub(before.reread),
            limited: self.limited + now.limited.saturating_sub(before.limited),
            stalled: self.stalled + (now.stalled - before.stalled),
            blocked: self.blocked + (now.blocked - before.blocked),
        }
    }
}
