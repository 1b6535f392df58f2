//! The words of the place subsystem: each workload's CPUs and memory sit on the same NUMA nodes.
//!
//! A policy hears each workload's demand about once a second, and says which nodes it gets. The
//! scheduler chooses CPUs within them, and the host moves the memory.

mod bench;
mod nodes;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Cpus, Decisions, Nested, Span, Subsystem, Time};
pub use bench::Bench;
pub use nodes::{MAX_NODES, Nodes};

/// Which nodes a workload gets.
#[derive(Debug, Clone, Copy)]
pub struct Place;

impl Subsystem for Place {
    const NAME: &str = "place";
    type Event = Event;
    type Decision = Decision;
    const ENUMS: &[Nested] = &[Nested::of::<Refusal>(), Nested::of::<Bond>()];
}

/// After a change, a workload loses no node for this long.
pub const DWELL: Span = Span::secs(5);

/// This is its cgroup's id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WorkloadId(pub u64);

/// What a node has for the workloads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capacity {
    /// Its CPUs, but for those of enclaves.
    pub cpus: Cpus,
    /// How much of that other tasks use.
    pub foreign: Cpus,
    /// The memory that others do not hold.
    pub memory: Bytes,
}

/// How a workload stands to the others of its section, which has this number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Bond {
    /// In no way.
    #[default]
    Free,
    /// No two share a node.
    Apart(u32),
    /// All have the same nodes.
    Near(u32),
}

/// A workload as it is now.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Demand {
    /// See there.
    pub bond: Bond,
    /// Those that it may be given.
    pub allowed: Nodes,
    /// Those that it has. With none, it runs anywhere.
    pub nodes: Nodes,
    /// How many of its threads were running, on average.
    pub running: Cpus,
    /// How many were waiting for a CPU.
    pub waiting: Cpus,
    /// What its processes have mapped, on each node where they have any.
    pub memory: Vec<(u32, Bytes)>,
}

/// What the host tells a policy. Each batch has every node and every workload, and so is a briefing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// The node with this number. One that can no longer be given has no CPUs.
    Node(u32, Capacity),
    /// A workload.
    Demand(WorkloadId, Demand),
    /// It has gone, is empty, or is no longer Trimtab's to place.
    Gone(WorkloadId),
    /// It stays where it was.
    Refused(WorkloadId, Refusal),
}

/// What stood in a placement's way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Refusal {
    /// There is no such workload.
    Unknown,
    /// It has a node that is not allowed.
    Bounds,
    /// It would lose a node within [`DWELL`] of its last change.
    TooSoon,
    /// It would share a node with one from which it is to be apart.
    Apart,
}

/// What a policy wants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// Gives a workload these nodes, or with none lets it run anywhere.
    Place(WorkloadId, Nodes),
}

impl Decisions<Place> {
    /// Gives a workload these nodes, or with none lets it run anywhere.
    pub fn place(&mut self, workload: WorkloadId, nodes: Nodes) {
        self.push(Decision::Place(workload, nodes));
    }
}

/// The host's check of one step's decisions, which are taken together so that two workloads can change
/// places. `known` has each workload with the time of its last change, if any.
pub fn check(
    known: &BTreeMap<WorkloadId, (&Demand, Option<Time>)>,
    decisions: &[Decision],
    now: Time,
) -> BTreeMap<WorkloadId, Result<Nodes, Refusal>> {
    let reach = |it: &Demand, nodes: Nodes| if nodes.is_empty() { it.allowed } else { nodes };
    let judge = |&Decision::Place(id, nodes): &Decision| {
        let verdict = match known.get(&id) {
            None => Err(Refusal::Unknown),
            Some((it, _)) if !(nodes - it.allowed).is_empty() => Err(Refusal::Bounds),
            Some((it, Some(at)))
                if now - *at < DWELL && !(reach(it, it.nodes) - reach(it, nodes)).is_empty() =>
            {
                Err(Refusal::TooSoon)
            }
            Some(_) => Ok(nodes),
        };
        (id, verdict)
    };
    let mut verdicts: BTreeMap<_, _> = decisions.iter().map(judge).collect();
    // One that is refused stays where it was, and may then be in another's way.
    loop {
        let mut taken = BTreeMap::<u32, [Nodes; 2]>::new();
        for (id, (demand, _)) in known {
            let Bond::Apart(section) = demand.bond else { continue };
            let nodes = verdicts.get(id).and_then(|it| it.ok()).unwrap_or(demand.nodes);
            let [once, twice] = taken.entry(section).or_default();
            (*once, *twice) = (*once | nodes, *twice | (*once & nodes));
        }
        let mut is_settled = true;
        for (id, verdict) in &mut verdicts {
            if let (Ok(nodes), Some((Demand { bond: Bond::Apart(section), nodes: before, .. }, _))) =
                (*verdict, known.get(id))
                && !(taken[section][1] & (nodes - *before)).is_empty()
            {
                (*verdict, is_settled) = (Err(Refusal::Apart), false);
            }
        }
        if is_settled {
            return verdicts;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_that_are_apart_can_change_places_but_never_meet() {
        let on = |node| Demand {
            bond: Bond::Apart(0),
            allowed: Nodes(0b11),
            nodes: Nodes::one(node),
            ..Demand::default()
        };
        let (demands, [a, b], now) = ([on(0), on(1)], [0, 1].map(WorkloadId), Time(0));
        let verdicts = |changed, wishes: &[(WorkloadId, u64)]| {
            let known = [(a, (&demands[0], changed)), (b, (&demands[1], None))].into();
            let decisions =
                Vec::from_iter(wishes.iter().map(|it| Decision::Place(it.0, Nodes(it.1))));
            Vec::from_iter(check(&known, &decisions, now).into_values().map(Result::err))
        };
        assert_eq!(verdicts(None, &[(a, 0b10), (b, 0b01)]), [None, None]);
        assert_eq!(
            verdicts(Some(now), &[(a, 0b10), (b, 0b01)]),
            [Some(Refusal::TooSoon), Some(Refusal::Apart)]
        );
        assert_eq!(
            verdicts(None, &[(a, 0b11), (WorkloadId(9), 1)]),
            [Some(Refusal::Apart), Some(Refusal::Unknown)]
        );
        assert_eq!(verdicts(Some(now), &[(a, 0), (b, 0b100)]), [None, Some(Refusal::Bounds)]);
    }
}
