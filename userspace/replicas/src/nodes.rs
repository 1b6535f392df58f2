//! Which NUMA node each CPU is on.

use std::fs::read_dir;
use std::io;

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// By CPU. One that the kernel does not list is taken to be on node 0.
pub struct Nodes(Vec<usize>);

fn numbers(folder: &str, prefix: &str) -> Vec<usize> {
    let names = read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.strip_prefix(prefix)?.parse().ok()).collect()
}

impl Nodes {
    pub fn read() -> Self {
        let mut nodes = vec![0; CpuSet::MAX_CPU];
        for node in numbers("/sys/devices/system/node", "node") {
            for cpu in numbers(&format!("/sys/devices/system/node/node{node}"), "cpu") {
                nodes.get_mut(cpu).into_iter().for_each(|it| *it = node);
            }
        }
        Self(nodes)
    }

    /// One more than the highest number.
    pub fn count(&self) -> usize {
        self.0.iter().max().map_or(1, |last| last + 1)
    }

    pub fn current(&self) -> usize {
        self.0.get(sched_getcpu()).copied().unwrap_or(0)
    }

    fn cpus(&self) -> impl Iterator<Item = (usize, usize)> {
        let allowed = sched_getaffinity(Some(getpid())).unwrap_or_default();
        self.0.iter().copied().enumerate().filter(move |(cpu, _)| allowed.is_set(*cpu))
    }

    /// Those on which the process may run.
    pub fn allowed(&self) -> std::collections::BTreeSet<usize> {
        self.cpus().map(|(_, node)| node).collect()
    }

    /// Moves the calling thread.
    pub fn run_on(&self, node: usize) -> io::Result<()> {
        let mut set = CpuSet::new();
        self.cpus().filter(|it| it.1 == node).for_each(|(cpu, _)| set.set(cpu));
        Ok(sched_setaffinity(None, &set)?)
    }
}
