//! The custom resources. `manifests/crds.yaml` has their schemas. Fields are added, and never renamed.

// The derived root types have no doc comments on their fields.
#![allow(missing_docs)]

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use serde::{Deserialize, Serialize};

/// The pod annotation that names its latency class.
pub const CLASS: &str = "trimtab.dev/class";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    /// In thousandths of a CPU.
    Cpu,
    /// In bytes.
    Memory,
}

pub const RESOURCES: [Resource; 2] = [Resource::Cpu, Resource::Memory];

/// Something for each resource.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Each<T> {
    pub cpu: T,
    pub memory: T,
}

impl<T> Each<T> {
    pub fn from_fn(mut of: impl FnMut(Resource) -> T) -> Self {
        Self { cpu: of(Resource::Cpu), memory: of(Resource::Memory) }
    }
}

impl<T> Index<Resource> for Each<T> {
    type Output = T;

    fn index(&self, resource: Resource) -> &T {
        if resource == Resource::Cpu { &self.cpu } else { &self.memory }
    }
}

impl<T> IndexMut<Resource> for Each<T> {
    fn index_mut(&mut self, resource: Resource) -> &mut T {
        if resource == Resource::Cpu { &mut self.cpu } else { &mut self.memory }
    }
}

/// What the pods that it selects in its own namespace may use between them.
#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "trimtab.dev", version = "v1", kind = "Budget", namespaced)]
#[kube(status = "BudgetStatus", schema = "disabled")]
#[serde(default)]
pub struct BudgetSpec {
    pub selector: LabelSelector,
    #[serde(deserialize_with = "crate::quantity::of_any_size")]
    pub cpu: Option<IntOrString>,
    #[serde(deserialize_with = "crate::quantity::of_any_size")]
    pub memory: Option<IntOrString>,
    /// Reports use and grants, and limits nothing.
    pub observe: bool,
}

/// As quantities.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    pub used: String,
    pub granted: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStanding {
    pub name: String,
    pub pods: usize,
    pub cpu: Option<Standing>,
    pub memory: Option<Standing>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetStatus {
    pub observed_generation: i64,
    pub pods: usize,
    pub node_count: usize,
    pub cpu: Option<Standing>,
    pub memory: Option<Standing>,
    /// Those with the largest shares.
    pub nodes: Vec<NodeStanding>,
    pub warnings: Vec<String>,
}

/// A pod's requests and limits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bounds {
    pub floor: Each<u64>,
    pub ceiling: Each<Option<u64>>,
}

/// A node's part of one resource of one budget.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    /// What it may use while its lease lasts.
    pub share: u64,
    /// What it keeps of that afterwards.
    pub floor: u64,
    /// What it may be using under this or an earlier spec, until it reports on this one.
    pub held: u64,
    /// It wants more, and the budget has no more for it.
    pub exhausted: bool,
}

/// A node's part of one budget.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    pub observe: bool,
    /// By the uid that is in each one's cgroup's name.
    pub pods: BTreeMap<String, Bounds>,
    pub grants: Each<Option<Grant>>,
}

/// All that one node is told, under the node's name. The controller writes the spec and the node the
/// status, so a write that names the version it has seen proves that the node has not renewed since.
#[derive(CustomResource, Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[kube(group = "trimtab.dev", version = "v1", kind = "BudgetLease")]
#[kube(status = "BudgetLeaseStatus", schema = "disabled")]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetLeaseSpec {
    /// The term of the leader that wrote it.
    pub term: i32,
    pub duration_seconds: u32,
    /// By the budget's namespace and name, with a slash between them.
    pub shares: BTreeMap<String, Share>,
    /// Latency classes, by pod uid.
    pub classes: BTreeMap<String, String>,
}

/// What a node says of one resource of one budget.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub used: u64,
    /// What it would be content with. With none, it is starved and takes all that it can get.
    pub wanted: Option<u64>,
    /// What it cannot give up: for memory, all but the page cache.
    pub pinned: u64,
    /// What its pods can take under the limits that are in force.
    pub holding: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetLeaseStatus {
    /// The spec that the node had put in force when it wrote this.
    pub observed_generation: i64,
    /// Differs from the last each time. It is no time, since the two sides share no clock.
    pub renewal: u64,
    pub reports: BTreeMap<String, Each<Report>>,
    /// Why it cannot enforce its shares.
    pub problem: Option<String>,
}
