//! Where workloads and their pages are, by the kernel's account.

use crate::cgroup::Cgroup;
use crate::guest::{read, wait_until};

pub fn config(cgroups: &str, rest: &str) -> String {
    format!("[[place.workload]]\ncgroups = '{cgroups}'\n{rest}\n")
}

/// What the kernel has moved between nodes since boot, in MiB.
pub fn migrated_mib() -> f64 {
    let stat = read("/proc/vmstat");
    trimtab_machinery::cgroups::field(&stat, "pgmigrate_success") as f64 / 256.0
}

impl Cgroup {
    /// By node, the share of its anonymous memory.
    pub fn spread(&self) -> Vec<f64> {
        let stat = self.get("memory.numa_stat");
        let words = stat.lines().next().unwrap_or_default().split(' ');
        let bytes: Vec<f64> =
            words.filter_map(|word| word.split_once('=')?.1.parse().ok()).collect();
        bytes.iter().map(|it| it / bytes.iter().sum::<f64>()).collect()
    }

    /// On a machine with a CPU to each node: waits until it has one node and its memory is there.
    #[track_caller]
    pub fn await_gathered(&self) -> usize {
        let node = || self.get("cpuset.cpus.effective").parse::<usize>().ok();
        wait_until("its memory to be where it runs", || {
            node().is_some_and(|node| self.spread()[node] > 0.95)
        });
        node().expect("one node")
    }
}
