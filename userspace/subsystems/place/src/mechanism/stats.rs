//! What the place mechanism has seen and done. The JSON's fields are a contract.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trimtab_machinery::Remark;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::place::{Bond, Refusal};

use super::workload::{Hindrance, MEMS, Workload};
use super::{MOST_WORKLOADS, Placer};

trimtab_machinery::counters! {
    /// Over all workloads.
    pub struct Counters {
        /// Times that a workload's nodes changed.
        changes,
        /// What was moved between nodes.
        moved_bytes,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkloadStats {
    pub cgroup: String,
    /// As a list, which is empty if it may run anywhere.
    pub nodes: String,
    /// Its `cpuset.mems` is narrow too.
    pub bound: bool,
    pub cpu_demand: f64,
    pub memory_bytes: u64,
    pub local_bytes: u64,
    /// Why it is not placed, in words that follow its name.
    pub left_alone: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PlaceStats {
    pub halted: Option<String>,
    pub failures: Vec<String>,
    #[serde(flatten)]
    pub counters: Counters,
    pub refused: BTreeMap<Refusal, u64>,
    /// Those that have processes, by cgroup.
    pub workloads: Vec<WorkloadStats>,
}

impl Hindrance {
    fn words(self) -> &'static str {
        match self {
            Self::Empty => "has no process",
            Self::Theirs => "has a cpuset that someone else has set",
            Self::InEnclave => "is in an enclave, which says where it runs",
            Self::BesidePartition => "is beside a cpuset partition, which placing it would void",
            Self::NoWatch => "cannot be measured, since the daemon cannot watch waits",
            Self::NoController => {
                "lacks the cpuset or the memory controller; enable them in the parent's cgroup.subtree_control"
            }
        }
    }
}

impl Workload {
    fn stats(&self) -> WorkloadStats {
        WorkloadStats {
            cgroup: format!("/{}", self.cgroup.path),
            nodes: self.demand.nodes.to_string(),
            bound: self.written[MEMS].is_some(),
            cpu_demand: (self.demand.running + self.demand.waiting).into(),
            memory_bytes: self.memory().0,
            local_bytes: self.local().0,
            left_alone: self.hindrance.map(|it| it.words().to_owned()),
        }
    }
}

impl Placer {
    fn failures(&self) -> Vec<String> {
        let (mut failures, mut apart) = (Vec::new(), BTreeMap::<u32, usize>::new());
        for it in self.workloads.values() {
            let lack = it
                .hindrance
                .filter(|it| matches!(it, Hindrance::NoController | Hindrance::NoWatch))
                .map(Hindrance::words);
            let each = lack.into_iter().chain(it.failure.as_deref());
            failures.extend(each.map(|cause| format!("/{} {cause}", it.cgroup.path)));
            if let (Bond::Apart(section), None) = (it.demand.bond, it.hindrance) {
                *apart.entry(section).or_default() += 1;
            }
        }
        let nodes = self.host.nodes.values().filter(|it| !it.open.is_empty()).count();
        failures.extend(apart.into_values().filter(|count| *count > nodes).map(|count| {
            format!("{count} workloads are to be apart on {nodes} nodes, so some run anywhere")
        }));
        failures.extend((self.left_out > 0).then(|| {
            format!(
                "{} cgroups are left out, since there can be at most {MOST_WORKLOADS} workloads",
                self.left_out
            )
        }));
        failures
    }

    /// For `status`.
    pub fn stats(&self) -> PlaceStats {
        let alive = self.workloads.values().filter(|it| it.hindrance != Some(Hindrance::Empty));
        let mut workloads: Vec<WorkloadStats> = alive.map(Workload::stats).collect();
        workloads.sort_by(|a, b| a.cgroup.cmp(&b.cgroup));
        let (counters, refused) = (self.counters.clone(), self.refused.clone());
        PlaceStats {
            halted: self.custody.halted(),
            failures: self.failures(),
            counters,
            refused,
            workloads,
        }
    }

    /// For `why`.
    pub fn explain(&self, cgroup: &Cgroup) -> Vec<Remark> {
        let Some(it) = self.workloads.values().find(|it| it.cgroup.holds(&cgroup.path)) else {
            return Vec::new();
        };
        let (nodes, wanted) = (it.demand.nodes, it.demand.running + it.demand.waiting);
        vec![match it.hindrance {
            Some(hindrance) => {
                Remark::new(None, "is not placed", format!("it {}", hindrance.words()))
            }
            None if nodes.is_empty() => {
                Remark::new(None, "runs on any node", "the policy has given it none")
            }
            None => Remark::new(
                it.changed_at,
                format!(
                    "{} the nodes {nodes}",
                    if self.custody.observing { "would get" } else { "got" }
                ),
                format!(
                    "it wants {wanted:.2} CPU and has {:.1}, of which {:.1} is there",
                    it.memory(),
                    it.local()
                ),
            ),
        }]
    }
}
