//! Placement as a packing problem: parts of workloads go on nodes, at the least cost.
//!
//! A workload with three nodes is three equal parts. Costs are in CPUs' worth of demand that goes unmet.

use std::collections::HashMap;

use trimtab_policy::place::Nodes;

/// Between two nodes that both have room, the emptier is better by about this much for each CPU.
const BALANCE: f64 = 0.01;

/// In CPUs, and in bytes.
pub type Load = [f64; 2];

/// What one node gets of a workload.
pub struct Part {
    pub load: Load,
    /// Parts of one clan never share a node.
    pub clan: u64,
    pub allowed: Nodes,
    /// By node, what it costs to go there, whatever else is there.
    pub prices: Vec<f64>,
    pub at: Option<usize>,
}

/// See the module. Nodes go by their numbers, and one that is missing has no CPUs.
pub struct Problem {
    pub capacities: Vec<Load>,
    pub loads: Vec<Load>,
    pub parts: Vec<Part>,
    clans: HashMap<u64, Nodes>,
}

impl Problem {
    /// With what others put on each node.
    pub fn new(capacities: Vec<Load>, loads: Vec<Load>) -> Self {
        Self { capacities, loads, parts: Vec::new(), clans: HashMap::new() }
    }

    /// It stays on its node, unless its clan is there already.
    pub fn add(&mut self, mut part: Part) {
        let (at, index) = (part.at.take(), self.parts.len());
        self.parts.push(part);
        at.filter(|node| self.open_to(index).contains(*node as u32))
            .into_iter()
            .for_each(|node| self.put(index, node));
    }

    /// By how many CPUs' worth a load is too much for a node.
    fn excess(&self, node: usize, [cpu, memory]: Load) -> f64 {
        let [cpus, bytes] = self.capacities[node];
        (cpu - cpus).max(0.0) + (memory / bytes.max(1.0) - 1.0).max(0.0) * cpus
    }

    pub fn overload(&self, node: usize) -> f64 {
        self.excess(node, self.loads[node])
    }

    /// It rises ever faster, so that a host which is too small is still loaded evenly.
    fn cost(&self, node: usize, load: Load) -> f64 {
        let (excess, cpus) = (self.excess(node, load), self.capacities[node][0].max(0.01));
        excess * (1.0 + excess / cpus) + BALANCE * load[0] * load[0] / cpus
    }

    /// Where a part that is on no node may go.
    pub fn open_to(&self, part: usize) -> Nodes {
        let part = &self.parts[part];
        part.allowed - self.clans.get(&part.clan).copied().unwrap_or_default()
    }

    /// What it would add there.
    pub fn price(&self, part: usize, node: usize) -> f64 {
        let (part, before) = (&self.parts[part], self.loads[node]);
        let after = [0, 1].map(|kind| before[kind] + part.load[kind]);
        self.cost(node, after) - self.cost(node, before) + part.prices[node]
    }

    fn shift(&mut self, part: usize, node: usize, sign: f64) {
        let part = &self.parts[part];
        (0..2).for_each(|kind| self.loads[node][kind] += sign * part.load[kind]);
        self.clans.entry(part.clan).or_default().0 ^= 1 << node;
    }

    pub fn put(&mut self, part: usize, node: usize) {
        self.shift(part, node, 1.0);
        self.parts[part].at = Some(node);
    }

    pub fn take(&mut self, part: usize) {
        self.parts[part].at.take().into_iter().for_each(|node| self.shift(part, node, -1.0));
    }

    pub fn is_overloaded(&self) -> bool {
        (0..self.loads.len())
            .any(|node| self.overload(node) > 0.01 && self.capacities[node][0] > 0.0)
    }
}
