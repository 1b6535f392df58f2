//! How the machine's CPUs are divided: among queues, and among the engines of an enclave.

use std::cmp::Reverse;

use trimtab_machinery::topology::{MAX_DOMAINS, Topology};
use trimtab_policy::sched::Cpu;
use trimtab_policy::{CpuId, CpuSet, Patterns};

use super::Territory;

/// More CPUs than this would spend their time waiting for the lock of one queue.
const QUEUE_CPUS: usize = 8;

/// Deals the CPUs into runs that are as even as can be, and never parts those with the same key.
fn deal<K: Ord>(cpus: &[Cpu], runs: usize, key: impl Fn(&Cpu) -> K) -> Vec<CpuSet> {
    let mut cpus = cpus.to_vec();
    cpus.sort_by_key(&key);
    let units: Vec<&[Cpu]> = cpus.chunk_by(|a, b| key(a) == key(b)).collect();
    let edge = |run: usize| (run * units.len()).div_ceil(runs);
    let run = |run| units[edge(run)..edge(run + 1)].concat().iter().map(|cpu| cpu.id).collect();
    (0..runs).map(run).collect()
}

/// The topology as BPF has it, in which a large cache is several domains.
pub fn for_queues(topology: &Topology) -> Topology {
    let most = (MAX_DOMAINS / topology.domains()) as usize;
    let runs = (0..topology.domains()).flat_map(|domain| {
        let members: Vec<Cpu> = topology.members(domain).copied().collect();
        deal(&members, members.len().div_ceil(QUEUE_CPUS).min(most), |cpu| cpu.core)
    });
    let mut divided = topology.clone();
    for (domain, run) in (0..).zip(runs.filter(|run| !run.is_empty())) {
        let members = divided.cpus.iter_mut().filter(|cpu| run.contains(cpu.id));
        members.for_each(|cpu| cpu.domain = domain);
    }
    divided
}

/// The CPUs, fastest first, each with a capacity. Those within an eighth of a faster one count as equal
/// to it, since makers rate the cores of one kind a little apart.
pub fn by_speed(topology: &Topology) -> Vec<(CpuId, u32)> {
    let mut cpus = topology.cpus.clone();
    cpus.iter_mut().for_each(|cpu| _ = cpu.capacity.get_or_insert(1024));
    cpus.sort_by_key(|cpu| Reverse(cpu.capacity));
    let mut tier = None;
    for cpu in &mut cpus {
        tier = tier.filter(|tier| cpu.capacity >= Some(tier - tier / 8)).or(cpu.capacity);
        cpu.capacity = tier;
    }
    // Packing starts at the end, where that puts the first core.
    cpus.sort_by_key(|cpu| Reverse((cpu.capacity, cpu.node, cpu.domain, cpu.core, cpu.id)));
    cpus.iter().map(|cpu| (cpu.id, cpu.capacity.unwrap_or_default())).collect()
}

/// What one engine decides for.
pub struct Part {
    pub territory: Territory,
    /// The index of its enclave, which is also that of the enclave's first part.
    pub head: usize,
}

/// The top level, the enclaves, and then each further engine of those. `engines` starts with the top
/// level's number. An enclave is split by cache domain or, if it has too few, by core.
pub fn parts(enclaves: &[Territory], engines: &[usize], topology: &Topology) -> Vec<Part> {
    let whole = Territory::with_top(enclaves, topology.online()).into_iter().enumerate();
    let mut parts: Vec<Part> = whole.map(|(head, territory)| Part { territory, head }).collect();
    for (head, &count) in engines.iter().enumerate().filter(|(_, count)| **count > 1) {
        let cpus = topology.within(&parts[head].territory.cpus);
        let mut runs = deal(&cpus, count, |cpu| (cpu.node, cpu.domain));
        if runs.iter().any(CpuSet::is_empty) {
            runs = deal(&cpus, count, |cpu| (cpu.node, cpu.domain, cpu.core));
        }
        for cpus in runs.into_iter().skip(1) {
            parts[head].territory.cpus = parts[head].territory.cpus - cpus;
            parts.push(Part { territory: Territory { cpus, cgroups: Patterns::default() }, head });
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(cores: u32, cores_to_a_cache: u32) -> Topology {
        let mut cpus = Cpu::uniform(cores, 2);
        cpus.iter_mut().for_each(|cpu| cpu.domain = cpu.id.0 / 2 / cores_to_a_cache);
        Topology { possible: cpus.iter().map(|cpu| cpu.id).collect(), cpus }
    }

    #[test]
    fn a_large_cache_gets_several_queues_and_no_core_is_parted() {
        let sizes = |cores, to_a_cache| {
            let divided = for_queues(&machine(cores, to_a_cache));
            (0..divided.domains()).map(|domain| divided.members(domain).count()).collect::<Vec<_>>()
        };
        assert_eq!(sizes(8, 4), [8, 8]);
        assert_eq!(sizes(10, 5), [6, 4, 6, 4]);
        assert_eq!(sizes(512, 256), [16; 64]);
    }

    #[test]
    fn cores_that_are_nearly_as_fast_count_as_equal() {
        let mut host = machine(2, 2);
        let capacities = [446, 1024, 1000, 760];
        host.cpus.iter_mut().zip(capacities).for_each(|(cpu, it)| cpu.capacity = Some(it));
        let ranked: Vec<_> = by_speed(&host).iter().map(|(cpu, it)| (cpu.0, *it)).collect();
        assert_eq!(ranked, [(2, 1024), (1, 1024), (3, 760), (0, 446)]);
    }

    #[test]
    fn engines_get_whole_caches_or_else_whole_cores() {
        let web = Territory { cpus: "12-15".parse().unwrap(), cgroups: "web".parse().unwrap() };
        let split = |engines: &[usize]| {
            let parts = parts(std::slice::from_ref(&web), engines, &machine(8, 2));
            let each = parts.iter().map(|part| format!("{}:{}", part.head, part.territory.cpus));
            each.collect::<Vec<_>>().join(" ")
        };
        assert_eq!(split(&[1, 1]), "0:0-11 1:12-15");
        assert_eq!(split(&[2, 1]), "0:0-7 1:12-15 0:8-11");
        assert_eq!(split(&[1, 3]), "0:0-11 1:12-13 1:14-15 1:");
    }
}
