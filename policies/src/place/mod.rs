//! Gives each workload as few nodes as it needs, and moves it only where that relieves a node.
//!
//! Both policies size workloads alike: one grows at once, and shrinks only after it has long been small.
//! They differ in how they solve the packing problem that follows.

mod problem;
mod solvers;

use std::collections::BTreeMap;

use trimtab_policy::place::{Bond, Demand, Event, Nodes, Place, WorkloadId};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

use problem::{Load, Part, Problem};

params! {
    /// See the module.
    pub struct Params {
        /// How long a workload must fit on fewer nodes before it loses one, and stays put after a move.
        settle: Span = Span::secs(20) => Span::secs(5)..=Span::secs(3600),
    }
}

/// How much of a workload's past demand for CPU stays with each reading.
const KEPT: f64 = 0.5;
/// It has outgrown its nodes above these shares of their CPUs and of their memory.
const OUTGROWN: Load = [1.1, 1.0];
/// It fits on them below these.
const FITS: Load = [0.9, 0.8];
/// For so many readings running, a node must be overloaded before anything is moved for that. After
/// twice as many, a workload there grows.
const PATIENCE: u32 = 3;
/// The price of leaving a node: at all, for each CPU, and for each GiB.
const MOVING: [f64; 3] = [0.15, 0.03, 0.02];
const GIB: f64 = (1u64 << 30) as f64;

/// A workload, or those that are near one another.
#[derive(Default)]
struct Unit {
    members: Vec<WorkloadId>,
    clan: u64,
    allowed: Nodes,
    nodes: Nodes,
    load: Load,
    /// By node.
    memory: Vec<f64>,
}

#[derive(Default)]
struct History {
    moved_at: Option<Time>,
    small_since: Option<Time>,
}

/// See the module.
pub struct Planner<const THOROUGH: bool> {
    params: Params,
    seed: u64,
    /// By node, with what others use and the readings for which it has been overloaded.
    nodes: Vec<(Load, f64, u32)>,
    /// Each with its smoothed demand for CPU.
    workloads: BTreeMap<WorkloadId, (Demand, f64)>,
    /// By each unit's first member.
    histories: BTreeMap<WorkloadId, History>,
    has_news: bool,
}

/// Places one workload at a time.
pub type Greedy = Planner<false>;
/// Also solves for exchanges among all nodes.
pub type Solver = Planner<true>;

fn share(unit: &Unit, parts: usize) -> Load {
    unit.load.map(|amount| amount / parts.max(1) as f64)
}

/// Those that are apart cannot have more nodes in all than there are, so the largest give way.
fn share_out(units: &[Unit], sizes: &mut [(Nodes, usize)]) {
    let mut clans = BTreeMap::<u64, (Nodes, Vec<&mut (Nodes, usize)>)>::new();
    for (unit, size) in units.iter().zip(sizes) {
        let (allowed, all) = clans.entry(unit.clan).or_default();
        *allowed = *allowed | unit.allowed;
        all.push(size);
    }
    for (allowed, all) in clans.values_mut() {
        for _ in allowed.len()..all.iter().map(|it| it.1).sum() {
            let several = all.iter_mut().filter(|it| it.1 > 1);
            let Some(largest) = several.max_by_key(|it| (it.1, it.1 > it.0.len())) else { break };
            largest.1 -= 1;
        }
    }
}

impl<const THOROUGH: bool> Planner<THOROUGH> {
    fn units(&self) -> Vec<Unit> {
        let usable: Nodes =
            (0..).zip(&self.nodes).filter(|it| it.1.0[0] > 0.0).map(|it| it.0).collect();
        let mut units = BTreeMap::<(bool, u64), Unit>::new();
        for (id, (demand, cpu)) in &self.workloads {
            // No cgroup's id is as high as these clans' numbers.
            let (key, clan) = match demand.bond {
                Bond::Near(section) => ((true, section.into()), id.0),
                Bond::Apart(section) => ((false, id.0), !u64::from(section)),
                _ => ((false, id.0), id.0),
            };
            let memory = || vec![0.0; self.nodes.len()];
            let unit = units.entry(key).or_insert_with(|| Unit {
                clan,
                allowed: usable,
                memory: memory(),
                ..Unit::default()
            });
            unit.members.push(*id);
            unit.allowed = unit.allowed & demand.allowed;
            unit.nodes = (unit.nodes | demand.nodes) & unit.allowed;
            unit.load[0] += cpu;
            for (node, bytes) in &demand.memory {
                unit.memory
                    .get_mut(*node as usize)
                    .into_iter()
                    .for_each(|it| *it += bytes.0 as f64);
                unit.load[1] += bytes.0 as f64;
            }
        }
        units.into_values().collect()
    }

    /// By node, as things stand.
    fn loads(&self, units: &[Unit]) -> Vec<Load> {
        let mut loads: Vec<Load> = self.nodes.iter().map(|it| [it.1, 0.0]).collect();
        for unit in units {
            let share = share(unit, unit.nodes.len());
            unit.nodes
                .iter()
                .for_each(|node| (0..2).for_each(|kind| loads[node as usize][kind] += share[kind]));
        }
        loads
    }

    /// The nodes that a unit keeps, and how many it is to have.
    fn size(&mut self, unit: &Unit, loads: &[Load], now: Time) -> (Nodes, usize) {
        let capacity = |node: u32| self.nodes[node as usize].0;
        let reach = if unit.nodes.is_empty() { unit.allowed } else { unit.nodes };
        let mean = |kind: usize| {
            reach.iter().map(|node| capacity(node)[kind]).sum::<f64>() / reach.len() as f64
        };
        let needed =
            [0, 1].map(|kind| (unit.load[kind] / (mean(kind) * OUTGROWN[kind])).ceil() as usize);
        let count = needed[0].max(needed[1]).max(unit.nodes.len()).max(1).min(unit.allowed.len());

        let least_held = unit
            .nodes
            .iter()
            .min_by(|a, b| unit.memory[*a as usize].total_cmp(&unit.memory[*b as usize]));
        let kept = unit.nodes - least_held.map_or(Nodes(0), Nodes::one);
        let (before, after) = (share(unit, unit.nodes.len()), share(unit, kept.len()));
        let fits = |node: u32| {
            (0..2).all(|kind| {
                loads[node as usize][kind] - before[kind] + after[kind]
                    <= capacity(node)[kind] * FITS[kind]
            })
        };
        let is_small = !kept.is_empty() && kept.iter().all(fits);
        let history = self.histories.entry(unit.members[0]).or_default();
        history.small_since = is_small.then(|| history.small_since.unwrap_or(now));
        match history.small_since.take_if(|since| now - *since >= self.params.settle) {
            Some(_) => (kept, kept.len()),
            None => (unit.nodes, count),
        }
    }

    /// Where moves have not relieved a node and others have room, its largest unit gets one more.
    fn spread(&mut self, units: &[Unit], loads: &[Load], sizes: &mut [(Nodes, usize)]) {
        let room = |node: u32, kind: usize| {
            1.0 - loads[node as usize][kind] / self.nodes[node as usize].0[kind]
        };
        for (node, _) in
            (0..).zip(&self.nodes).filter(|it| it.1.2 > 0 && it.1.2 % (2 * PATIENCE) == 0)
        {
            let kind = usize::from(room(node, 1) < room(node, 0));
            let can_grow =
                |it: &Unit| (it.allowed - it.nodes).iter().any(|other| room(other, kind) > 0.1);
            let residents = units
                .iter()
                .zip(&mut *sizes)
                .filter(|it| it.0.nodes.contains(node) && can_grow(it.0));
            let weight = |unit: &Unit| share(unit, unit.nodes.len())[kind];
            if let Some((unit, size)) = residents.max_by(|a, b| weight(a.0).total_cmp(&weight(b.0)))
            {
                *size = (unit.nodes, size.1.max(unit.nodes.len() + 1));
            }
        }
    }

    fn pose(&self, units: &[Unit], sizes: &[(Nodes, usize)], now: Time) -> Problem {
        let foreign = self.nodes.iter().map(|it| [it.1, 0.0]).collect();
        let mut problem = Problem::new(self.nodes.iter().map(|it| it.0).collect(), foreign);
        let is_strained = self.nodes.iter().any(|it| it.2 >= PATIENCE);
        for (unit, (kept, count)) in units.iter().zip(sizes) {
            let moved_at = self.histories.get(&unit.members[0]).and_then(|it| it.moved_at);
            let may_move = is_strained && moved_at.is_none_or(|at| now - at >= self.params.settle);
            let load = share(unit, *count);
            for at in kept.iter().map(Some).chain(std::iter::repeat(None)).take(*count) {
                let price = |(node, held): (u32, &f64)| match at {
                    Some(_) if kept.contains(node) => 0.0,
                    Some(_) => MOVING[0] + MOVING[1] * load[0] + MOVING[2] * load[1] / GIB,
                    None => {
                        (1.0 - held / load[1].max(1.0)).max(0.0)
                            * MOVING[2]
                            * (0.25 + load[1] / GIB)
                    }
                };
                let allowed = at.filter(|_| !may_move).map_or(unit.allowed, Nodes::one);
                let prices = (0..).zip(&unit.memory).map(price).collect();
                problem.add(Part {
                    load,
                    clan: unit.clan,
                    allowed,
                    prices,
                    at: at.map(|it| it as usize),
                });
            }
        }
        problem
    }
}

impl<const THOROUGH: bool> Policy for Planner<THOROUGH> {
    type Subsystem = Place;
    type Params = Params;
    const NAME: &str = if THOROUGH { "solver" } else { "greedy" };
    const PURPOSE: &str = if THOROUGH {
        "Also solves for exchanges among all nodes at once, which fits more on a full host."
    } else {
        "Gives each workload in turn the nodes that suit it best."
    };

    fn new(params: Params, seed: u64) -> Self {
        let (nodes, workloads, histories, has_news) = Default::default();
        Self { params, seed, nodes, workloads, histories, has_news }
    }

    fn event(&mut self, _now: Time, event: &Event, _out: &mut Decisions<Place>) {
        match event {
            Event::Node(node @ ..trimtab_policy::place::MAX_NODES, it) => {
                self.nodes.resize(self.nodes.len().max(*node as usize + 1), Default::default());
                let (capacity, foreign, _) = &mut self.nodes[*node as usize];
                *capacity = [it.cpus.into(), it.memory.0 as f64];
                *foreign = KEPT * *foreign + (1.0 - KEPT) * f64::from(it.foreign);
                self.has_news = true;
            }
            Event::Demand(id, demand) => {
                let wish = f64::from(demand.running + demand.waiting);
                let cpu =
                    self.workloads.get(id).map_or(wish, |it| KEPT * it.1 + (1.0 - KEPT) * wish);
                self.workloads.insert(*id, (demand.clone(), cpu));
            }
            Event::Gone(id) => _ = (self.workloads.remove(id), self.histories.remove(id)),
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Place>) {
        if !std::mem::take(&mut self.has_news) {
            return;
        }
        let units = self.units();
        let loads = self.loads(&units);
        for ((capacity, _, readings), load) in self.nodes.iter_mut().zip(&loads) {
            let is_over =
                capacity[0] > 0.0 && (load[0] > capacity[0] * 1.05 || load[1] > capacity[1]);
            *readings = if is_over { *readings + 1 } else { 0 };
        }
        let mut sizes: Vec<_> = units.iter().map(|unit| self.size(unit, &loads, now)).collect();
        self.spread(&units, &loads, &mut sizes);
        share_out(&units, &mut sizes);

        let mut problem = self.pose(&units, &sizes, now);
        let is_due = self.nodes.iter().any(|it| it.2 > 0 && it.2 % PATIENCE == 0);
        if is_due || problem.parts.iter().any(|it| it.at.is_none()) {
            self.seed = self.seed.wrapping_add(1);
            if THOROUGH {
                solvers::exchange(&mut problem, self.seed)
            } else {
                solvers::greedy(&mut problem)
            }
        }
        let mut parts = problem.parts.iter();
        for (unit, (_, count)) in units.iter().zip(sizes) {
            let nodes: Nodes =
                parts.by_ref().take(count).filter_map(|it| Some(it.at? as u32)).collect();
            if !(unit.nodes - nodes).is_empty() || !unit.nodes.is_empty() && nodes != unit.nodes {
                self.histories.entry(unit.members[0]).or_default().moved_at = Some(now);
            }
            let elsewhere = unit.members.iter().filter(|id| self.workloads[id].0.nodes != nodes);
            elsewhere.for_each(|id| out.place(*id, nodes));
        }
    }
}
