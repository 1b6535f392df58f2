//! The host's NUMA nodes, and what each has to give.

use std::collections::BTreeMap;
use std::fs::read_to_string;

use trimtab_machinery::board::{ENCLAVES, Reserve, SLOW_NODES};
use trimtab_machinery::cgroups::Cgroup;
use trimtab_machinery::probe::{Check, verdict};
use trimtab_memtier_pages::node_memory;
use trimtab_policy::place::{MAX_NODES, Nodes};
use trimtab_policy::{Bytes, CpuId, CpuSet, Cpus, Span, Time};

const FOLDER: &str = "/sys/devices/system/node";

pub const NODES: Check = Check::new("nodes", || {
    let all = list(read_to_string(format!("{FOLDER}/online")).ok());
    verdict(
        all.iter().last().is_some_and(|last| last.0 < MAX_NODES),
        &format!("{} NUMA nodes", all.len()),
        "place needs a kernel with CONFIG_NUMA, and at most 64 nodes",
    )
});

/// Of CPUs or of nodes, which are spelled alike.
pub fn list(text: Option<String>) -> CpuSet {
    text.and_then(|it| it.trim().parse().ok()).unwrap_or_default()
}

pub fn nodes(text: Option<String>) -> Nodes {
    list(text).iter().map(|it| it.0).collect()
}

/// One that has both CPUs and memory, and is no slow tier.
pub struct Node {
    pub cpus: CpuSet,
    /// Those that are no enclave's.
    pub open: CpuSet,
    /// How much of those is in use.
    pub busy: Cpus,
    /// What could be had with no swapping, less a margin.
    pub room: Bytes,
}

#[derive(Default)]
pub struct Host {
    pub nodes: BTreeMap<u32, Node>,
    /// The nodes with memory that are not among those. Their pages stay where they are.
    pub slow: Nodes,
    pub enclaves: Vec<Reserve>,
    /// It has a pool of huge pages, of which a node's own part can run out.
    pub has_hugetlb: bool,
    /// By path, whether a cgroup had a partition among its children at this reading.
    partitioned: BTreeMap<String, bool>,
    /// By CPU, the time that it had been busy.
    totals: BTreeMap<CpuId, Span>,
    at: Time,
}

fn busy_times() -> BTreeMap<CpuId, Span> {
    let tick = Span(1_000_000_000 / rustix::param::clock_ticks_per_second());
    let read = |line: &str| {
        let mut numbers = line.strip_prefix("cpu")?.split(' ').map(str::parse::<u64>);
        let cpu = CpuId(numbers.next()?.ok()? as u32);
        // User, nice and system, then idle and I/O wait, then the two kinds of interrupt.
        let busy = numbers.flatten().take(7).enumerate().filter(|it| !matches!(it.0, 3 | 4));
        Some((cpu, tick * busy.map(|it| it.1).sum::<u64>()))
    };
    read_to_string("/proc/stat").unwrap_or_default().lines().filter_map(read).collect()
}

impl Host {
    pub fn read(&mut self, now: Time) {
        let before = std::mem::replace(&mut self.totals, busy_times());
        let window = now - std::mem::replace(&mut self.at, now);
        let with_memory = nodes(read_to_string(format!("{FOLDER}/has_memory")).ok());
        self.enclaves = ENCLAVES.read(|it| Some(it.clone()));
        self.partitioned.clear();
        let memory = read_to_string("/proc/meminfo").unwrap_or_default();
        let mut pools = memory.lines().filter_map(|line| line.strip_prefix("Hugetlb:"));
        self.has_hugetlb = pools.any(|size| size.trim() != "0 kB");
        let describe = |node: u32| {
            let cpus = list(read_to_string(format!("{FOLDER}/node{node}/cpulist")).ok());
            let open = self.enclaves.iter().fold(cpus, |open, it| open - it.cpus);
            let busy =
                open.iter().filter_map(|cpu| Some(*self.totals.get(&cpu)? - *before.get(&cpu)?));
            let busy = Cpus::of(busy.fold(Span::ZERO, |sum, it| sum + it), window.max(Span(1)));
            (!cpus.is_empty()).then(|| (node, Node { cpus, open, busy, room: node_memory(node) }))
        };
        let fast = with_memory - SLOW_NODES.read(|it| Some(*it)).into_iter().collect();
        self.nodes = fast.iter().filter_map(describe).collect();
        self.slow = with_memory - self.nodes.keys().copied().collect();
    }

    /// The kernel voids a partition if a sibling names any of its CPUs, as giving a cpuset back would.
    pub fn is_beside_partition(&mut self, cgroup: &Cgroup) -> bool {
        let parent = cgroup.path.rsplit_once('/').map_or("", |it| it.0);
        let is_partition = |it: Cgroup| {
            it.read("cpuset.cpus.partition").is_some_and(|kind| kind.trim() != "member")
        };
        let look = || Some(Cgroup::root().ok()?.child(parent)?.children().any(is_partition));
        *self.partitioned.entry(parent.to_owned()).or_insert_with(|| look() == Some(true))
    }

    pub fn cpus_of(&self, nodes: Nodes) -> CpuSet {
        nodes
            .iter()
            .filter_map(|node| self.nodes.get(&node))
            .flat_map(|it| it.cpus.iter())
            .collect()
    }

    pub fn room_on(&self, nodes: Nodes) -> Bytes {
        nodes.iter().filter_map(|node| self.nodes.get(&node)).map(|it| it.room).sum()
    }
}
