//! The slow tier, and the room that each tier has.

use std::{fmt, str::FromStr};

use trimtab_policy::{Bytes, CpuSet};

use crate::{kib_field, read};

const NODES: &str = "/sys/devices/system/node";

/// Where cold pages go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    /// Anonymous and shared memory goes to swap, and a file's pages back to their file.
    Swap,
    /// A NUMA node.
    Node(u32),
}

impl FromStr for Tier {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.trim().to_lowercase();
        let node = word
            .strip_prefix("node:")
            .and_then(|node| node.trim().parse().ok())
            .filter(|node| *node < 1024);
        (node.map(Self::Node).or((word == "swap").then_some(Self::Swap))).ok_or_else(|| {
            format!("{text:?} is no slow tier; write \"swap\", or a NUMA node as in \"node:1\"")
        })
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Swap => f.write_str("swap"),
            Self::Node(node) => write!(f, "node:{node}"),
        }
    }
}

/// Node lists are spelled as CPU lists are.
fn nodes(list: &str) -> Vec<u32> {
    let set: CpuSet = read(format!("{NODES}/{list}"))
        .ok()
        .and_then(|text| text.trim().parse().ok())
        .unwrap_or_default();
    set.iter().map(|node| node.0).collect()
}

/// What is free, less a twentieth of the whole, which is left for the kernel's own use of it.
fn spare(path: &str, free: &[&str], total: &str) -> Bytes {
    let text = read(path).unwrap_or_default();
    let field = |key: &&str| Bytes(kib_field(&text, key).unwrap_or(0));
    free.iter().map(field).sum::<Bytes>() - (field(&total) * 0.05).max(Bytes::mib(8))
}

/// What the host could give without taking anything that is in use.
pub fn unused_memory() -> Bytes {
    spare("/proc/meminfo", &["MemFree", "Inactive(file)"], "MemTotal")
}

/// The same for one node.
pub fn node_memory(node: u32) -> Bytes {
    spare(&format!("{NODES}/node{node}/meminfo"), &["MemFree", "Inactive(file)"], "MemTotal")
}

impl Tier {
    /// Fails unless this host has it, and has DRAM apart from it.
    pub fn check(self) -> Result<(), String> {
        match self {
            Self::Swap
                if kib_field(&read("/proc/meminfo").unwrap_or_default(), "SwapTotal")
                    == Some(0) =>
            {
                Err("this host has no swap; add some with zramctl or a swap file, and swapon"
                    .to_owned())
            }
            Self::Node(node) if !nodes("has_memory").contains(&node) => Err(format!(
                "there is no NUMA node {node} with memory; this host has {:?}",
                nodes("has_memory")
            )),
            Self::Node(node) if self.fast_nodes().is_empty() => Err(format!(
                "node {node} is the only one with both CPUs and memory, so it cannot be the slow tier"
            )),
            _ => Ok(()),
        }
    }

    /// The nodes to which pages may be promoted.
    pub fn fast_nodes(self) -> Vec<u32> {
        let with_cpus = nodes("has_cpu");
        nodes("has_memory")
            .into_iter()
            .filter(|node| with_cpus.contains(node) && self != Self::Node(*node))
            .collect()
    }

    /// The node to promote a process's pages to: this one if its `cpuset.mems` has it, or else another.
    pub fn way_home(self, pid: u32, wanted: Option<u32>) -> Option<u32> {
        let status = read(format!("/proc/{pid}/status")).ok()?;
        let list = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"));
        let allowed = list.and_then(|list| list.trim().parse::<CpuSet>().ok());
        let is_allowed =
            |node: &u32| allowed.as_ref().is_none_or(|set| set.iter().any(|it| it.0 == *node));
        wanted.into_iter().chain(self.fast_nodes()).find(is_allowed)
    }

    /// How much more it can take without anything else having to make way.
    pub fn room(self) -> Bytes {
        match self {
            Self::Swap => spare("/proc/meminfo", &["SwapFree"], "SwapTotal"),
            Self::Node(node) => {
                spare(&format!("{NODES}/node{node}/meminfo"), &["MemFree"], "MemTotal")
            }
        }
    }

    /// The same for what is promoted from it, to this node if it is one. Cold page cache may make way.
    pub fn room_in_dram(self, home: u32) -> Bytes {
        match self {
            Self::Swap => spare("/proc/meminfo", &["MemAvailable"], "MemTotal"),
            Self::Node(_) => node_memory(home),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiers_are_spelled_and_found() {
        assert_eq!([" Swap", "node: 1"].map(str::parse), [Ok(Tier::Swap), Ok(Tier::Node(1))]);
        assert!(["zram", "node:", "node:-1", "1"].iter().all(|text| text.parse::<Tier>().is_err()));
        assert!(Tier::Node(1023).check().unwrap_err().contains("no NUMA node 1023"));
        assert_eq!(
            kib_field("Node 1 MemTotal: 8 kB\nNode 1 MemFree:   2 kB", "MemFree"),
            Some(2048)
        );
    }
}
