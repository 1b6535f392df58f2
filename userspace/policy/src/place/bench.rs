//! Nodes and workloads on a virtual clock, for testing place policies without a kernel.
//!
//! It checks placements as the host does. A workload's demand is spread evenly over its nodes, its
//! memory follows at once, and a node that is asked for too much gives each the same share of its wish.

use std::collections::BTreeMap;

use super::{Bond, Capacity, Decision, Demand, Event, Nodes, Place, Refusal, WorkloadId, check};
use crate::stepper::{Host, Stepper, transcript};
use crate::{Bytes, Cpus, Policy, Span, Time};

const TICK: Span = Span::secs(1);

struct Workload {
    cpu: Cpus,
    memory: Bytes,
    demand: Demand,
    changed_at: Option<Time>,
    changes: u64,
}

#[derive(Default)]
struct Model {
    nodes: Vec<Capacity>,
    workloads: BTreeMap<WorkloadId, Workload>,
    /// Those of the last step.
    decisions: Vec<Decision>,
    tick_at: Time,
}

impl Workload {
    fn reach(&self) -> Nodes {
        if self.demand.nodes.is_empty() { self.demand.allowed } else { self.demand.nodes }
    }
}

impl Model {
    /// By node, in CPUs and in bytes.
    fn loads(&self) -> Vec<[f64; 2]> {
        let mut loads = vec![[0.0; 2]; self.nodes.len()];
        for it in self.workloads.values() {
            let count = it.reach().len() as f64;
            for node in it.reach().iter() {
                loads[node as usize][0] += f64::from(it.cpu) / count;
                loads[node as usize][1] += it.memory.0 as f64 / count;
            }
        }
        loads
    }

    fn settle(&mut self, now: Time, events: &mut Vec<Event>) {
        let known =
            self.workloads.iter().map(|(id, it)| (*id, (&it.demand, it.changed_at))).collect();
        for (id, verdict) in check(&known, &std::mem::take(&mut self.decisions), now) {
            match (verdict, self.workloads.get_mut(&id)) {
                (Ok(nodes), Some(it)) if nodes != it.demand.nodes => {
                    (it.demand.nodes, it.changed_at, it.changes) =
                        (nodes, Some(now), it.changes + 1);
                }
                (Err(refusal), _) => events.push(Event::Refused(id, refusal)),
                _ => {}
            }
        }
    }
}

impl Host<Place> for Model {
    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        self.settle(now, events);
        if now < self.tick_at {
            return self.tick_at;
        }
        let loads = self.loads();
        let served = |node: u32| {
            (f64::from(self.nodes[node as usize].cpus) / loads[node as usize][0]).min(1.0)
        };
        events.extend((0..).zip(&self.nodes).map(|(node, it)| Event::Node(node, *it)));
        for (id, it) in &mut self.workloads {
            let (reach, part) = (it.reach(), 1.0 / it.reach().len() as f64);
            it.demand.running = it.cpu * (reach.iter().map(served).sum::<f64>() * part);
            it.demand.waiting = it.cpu - it.demand.running;
            it.demand.memory = reach.iter().map(|node| (node, it.memory * part)).collect();
            events.push(Event::Demand(*id, it.demand.clone()));
        }
        self.tick_at = now + TICK;
        self.tick_at
    }

    fn take(&mut self, _now: Time, decision: &Decision, _events: &mut Vec<Event>) {
        self.decisions.push(decision.clone());
    }
}

/// See the module.
pub struct Bench {
    stepper: Stepper<Place>,
    model: Model,
    count: u64,
}

impl Bench {
    /// With so many nodes, each of this size, and no workload yet.
    pub fn new<P: Policy<Subsystem = Place>>(
        params: P::Params,
        nodes: u32,
        cpus: Cpus,
        memory: Bytes,
    ) -> Self {
        let nodes =
            vec![Capacity { cpus, memory, foreign: Cpus(0) }; nodes.min(super::MAX_NODES) as usize];
        Self {
            stepper: Stepper::new::<P>(params),
            model: Model { nodes, ..Model::default() },
            count: 0,
        }
    }

    /// Adds a workload that wants this much.
    pub fn add(&mut self, cpu: Cpus, memory: Bytes, bond: Bond) -> WorkloadId {
        let demand = Demand {
            bond,
            allowed: (0..self.model.nodes.len() as u32).collect(),
            ..Demand::default()
        };
        self.count += 1;
        let workload = Workload { cpu, memory, demand, changed_at: None, changes: 0 };
        self.model.workloads.insert(WorkloadId(self.count), workload);
        WorkloadId(self.count)
    }

    /// Changes what one wants.
    pub fn resize(&mut self, id: WorkloadId, cpu: Cpus, memory: Bytes) {
        self.model.workloads.entry(id).and_modify(|it| (it.cpu, it.memory) = (cpu, memory));
    }

    /// Ends one.
    pub fn remove(&mut self, id: WorkloadId) {
        self.stepper.pending.extend(self.model.workloads.remove(&id).map(|_| Event::Gone(id)));
    }

    /// Those that a workload has.
    pub fn nodes(&self, id: WorkloadId) -> Nodes {
        self.model.workloads[&id].demand.nodes
    }

    /// How often they have changed.
    pub fn changes(&self, id: WorkloadId) -> u64 {
        self.model.workloads[&id].changes
    }

    /// What is asked of the nodes beyond what they have, summed over them.
    pub fn overload(&self) -> (Cpus, Bytes) {
        let each = self.model.loads().into_iter().zip(&self.model.nodes);
        each.fold(Default::default(), |(cpus, bytes), ([cpu, memory], node)| {
            (cpus + (Cpus::ONE * cpu - node.cpus), bytes + (Bytes(memory as u64) - node.memory))
        })
    }

    /// Lets time pass.
    pub fn run(&mut self, span: Span) {
        self.stepper.run(&mut self.model, span);
    }

    transcript!(Event::Refused(_, refusal) => refusal);
}
