//! The machine's CPUs, with their cores, caches and NUMA nodes, as sysfs has them.
//!
//! scx_utils has a reader too, but it sizes its masks once, by the CPUs that are present at the time.
//! After a CPU is plugged into a virtual machine it fails, and the scheduler could not attach again.

use std::fs;
use std::path::Path;

use trimtab_policy::sched::Cpu;
use trimtab_policy::{CpuId, CpuSet};

use crate::{Doing, Result};

/// Beyond this many, neighbouring cache domains count as one.
pub const MAX_DOMAINS: u32 = 64;

/// The CPUs on which the kernel stops the tick for a lone task.
pub fn nohz_full() -> CpuSet {
    let list = fs::read_to_string("/sys/devices/system/cpu/nohz_full");
    list.ok().and_then(|list| list.parse().ok()).unwrap_or_default()
}

/// With SMT on, the kernel gives an Intel hybrid's efficiency cores full capacity. Their top frequency
/// then stands for it.
fn rate_efficiency_cores(root: &Path, cpus: &mut [Cpu]) -> Option<()> {
    let little: CpuSet = fs::read_to_string(root.join("../../cpu_atom/cpus")).ok()?.parse().ok()?;
    let top = |cpu: &Cpu| -> Option<u64> {
        let file = root.join(format!("cpu{}/cpufreq/cpuinfo_max_freq", cpu.id.0));
        fs::read_to_string(file).ok()?.trim().parse().ok().filter(|top| *top > 0)
    };
    let tops: Vec<u64> = cpus.iter().map(top).collect::<Option<_>>()?;
    let fastest = *tops.iter().max()?;
    if cpus.iter().all(|cpu| cpu.capacity.is_none_or(|capacity| capacity == 1024)) {
        for (cpu, top) in cpus.iter_mut().zip(tops) {
            cpu.capacity =
                Some(if little.contains(cpu.id) { top * 1024 / fastest } else { 1024 } as u32);
        }
    }
    Some(())
}

/// A reading of the CPUs. It is out of date once one goes offline or online.
#[derive(Debug, Clone)]
pub struct Topology {
    /// Those that are online, in order.
    pub cpus: Vec<Cpu>,
    /// Those that could ever be.
    pub possible: CpuSet,
}

impl Topology {
    /// Reads this machine's.
    pub fn read() -> Result<Self> {
        Self::read_from(Path::new("/sys/devices/system/cpu"))
    }

    fn read_from(root: &Path) -> Result<Self> {
        let list = |path: &Path| -> Result<CpuSet> {
            let what = format!("read {}", path.display());
            fs::read_to_string(path).doing(&what)?.parse().doing(&what)
        };
        let first = |path: &Path| list(path).ok()?.iter().next();
        let mut domains = Vec::new();
        let mut cpus = Vec::new();
        for id in list(&root.join("online"))?.iter() {
            let folder = root.join(format!("cpu{}", id.0));
            let names = fs::read_dir(&folder)
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.file_name());
            let node =
                names.filter_map(|name| name.to_str()?.strip_prefix("node")?.parse().ok()).next();
            let cache = (0..8).rev().find_map(|index| {
                first(&folder.join(format!("cache/index{index}/shared_cpu_list")))
            });

            // With sub-NUMA clustering one cache spans nodes; a domain never does.
            let key = (node, cache);
            if !domains.contains(&key) {
                domains.push(key);
            }
            let mut cpu = Cpu::default();
            cpu.id = id;
            cpu.core = first(&folder.join("topology/thread_siblings_list")).unwrap_or(id);
            cpu.domain = domains.iter().take_while(|domain| **domain != key).count() as u32;
            cpu.node = node.unwrap_or(0);
            let capacity = fs::read_to_string(folder.join("cpu_capacity"));
            cpu.capacity = capacity.ok().and_then(|text| text.trim().parse().ok());
            cpus.push(cpu);
        }
        rate_efficiency_cores(root, &mut cpus);
        let merged = (domains.len() as u32).div_ceil(MAX_DOMAINS).max(1);
        cpus.iter_mut().for_each(|cpu| cpu.domain /= merged);
        Ok(Self { cpus, possible: list(&root.join("possible"))? })
    }

    /// The online CPUs.
    pub fn online(&self) -> CpuSet {
        self.cpus.iter().map(|cpu| cpu.id).collect()
    }

    /// Those of a set that are online.
    pub fn within(&self, set: &CpuSet) -> Vec<Cpu> {
        self.cpus.iter().filter(|cpu| set.contains(cpu.id)).copied().collect()
    }

    /// One more than the highest number that a CPU could have.
    pub fn id_limit(&self) -> u32 {
        self.possible.iter().last().map_or(1, |cpu| cpu.0 + 1)
    }

    /// How many cache domains there are.
    pub fn domains(&self) -> u32 {
        self.cpus.iter().map(|cpu| cpu.domain + 1).max().unwrap_or(1)
    }

    /// The CPUs of a cache domain.
    pub fn members(&self, domain: u32) -> impl Iterator<Item = &Cpu> {
        self.cpus.iter().filter(move |cpu| cpu.domain == domain)
    }

    /// The other CPUs of one's core.
    pub fn siblings(&self, of: &Cpu) -> impl Iterator<Item = CpuId> {
        self.cpus.iter().filter(|cpu| cpu.core == of.core && cpu.id != of.id).map(|cpu| cpu.id)
    }

    /// The other domains, those of the same node first. Each starts its round at a different one.
    pub fn neighbours(&self, domain: u32) -> Vec<u32> {
        let node = |domain| self.members(domain).next().map(|cpu| cpu.node);
        let mut others: Vec<u32> =
            (1..self.domains()).map(|step| (domain + step) % self.domains()).collect();
        others.sort_by_key(|other| node(*other) != node(domain));
        others
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_cores_caches_and_nodes_and_leaves_out_offline_cpus() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: String| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("online".into(), "0-6\n".into());
        write("possible".into(), "0-511\n".into());
        for cpu in 0..8 {
            let pair = format!("{},{}\n", cpu % 4, cpu % 4 + 4);
            write(format!("cpu{cpu}/topology/thread_siblings_list"), pair.clone());
            write(format!("cpu{cpu}/cache/index0/shared_cpu_list"), format!("{cpu}\n"));
            write(format!("cpu{cpu}/cache/index3/shared_cpu_list"), pair);
            write(format!("cpu{cpu}/node{}/cpulist", cpu % 2), String::new());
        }
        write("cpu1/cpu_capacity".into(), "446\n".into());
        let topology = Topology::read_from(root.path()).unwrap();
        assert_eq!([0, 1].map(|cpu| topology.cpus[cpu].capacity), [None, Some(446)]);
        assert_eq!((topology.cpus.len(), topology.id_limit(), topology.domains()), (7, 512, 4));
        assert_eq!(topology.siblings(&topology.cpus[5]).collect::<Vec<_>>(), [CpuId(1)]);
        assert_eq!(topology.neighbours(1), [3, 2, 0]);
    }

    #[test]
    fn efficiency_cores_with_no_capacity_of_their_own_are_rated_by_frequency() {
        let devices = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("cpu_atom/cpus", "1\n"),
            ("system/cpu/online", "0-1\n"),
            ("system/cpu/possible", "0-1\n"),
            ("system/cpu/cpu0/cpufreq/cpuinfo_max_freq", "4800000\n"),
            ("system/cpu/cpu1/cpufreq/cpuinfo_max_freq", "3600000\n"),
            ("system/cpu/cpu1/cpu_capacity", "1024\n"),
        ] {
            let path = devices.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let cpus = Topology::read_from(&devices.path().join("system/cpu")).unwrap().cpus;
        assert_eq!([cpus[0].capacity, cpus[1].capacity], [Some(1024), Some(768)]);
    }
}
