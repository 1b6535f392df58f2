//! The words of the shape subsystem: flows share a disk or an interface.
//!
//! Everything is a share of a resource's capacity, where 1.0 is all of it. The host turns operations
//! and bytes into shares by the resource's profile, and back again, so a policy meets no units.

mod bench;

use serde::{Deserialize, Serialize};

use crate::limits::Split;
use crate::{Decisions, Nested, Span, Subsystem};
pub use bench::{Bench, Load, Outcome};

/// Rates on disks and interfaces.
#[derive(Debug, Clone, Copy)]
pub struct Shape;

impl Subsystem for Shape {
    const NAME: &str = "shape";
    type Event = Event;
    type Decision = Decision;
    const ENUMS: &[Nested] = &[
        Nested::of::<Refusal>(),
        Nested::of::<Reason>(),
        Nested::of::<Class>(),
        Nested::of::<Allowance>(),
    ];
    const VERSION_1: &str = include_str!("../version-1/shape.json");
}

/// A disk or an interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ResourceId(pub u64);

/// One cgroup's traffic on one resource. A flow that a reload changes is a new one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlowId(pub u64);

/// What a flow has been promised.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Class {
    /// Its rate, at any time.
    #[default]
    Reserved,
    /// Its rate for as long as it stays active, if there was room when it began.
    OnDemand,
    /// Its rate at any time, and more while it has credit and there is room.
    Burst,
    /// A fair part of what the others leave.
    Opportunistic,
    /// Its rate at any time, and on top a fair part of what is spare.
    Guaranteed,
}

impl Class {
    /// Whether admission holds capacity for it at all times.
    pub fn is_guaranteed(self) -> bool {
        matches!(self, Self::Reserved | Self::Burst | Self::Guaranteed)
    }
}

/// A flow as it was admitted.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    /// Which.
    pub id: FlowId,
    /// Where.
    pub resource: ResourceId,
    /// Its class.
    pub class: Class,
    /// What its rate costs with the requests that it declared; 0 if it has no rate.
    pub admitted: f64,
    /// What it may use now.
    pub allowed: f64,
}

/// What a flow did in one tick.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Whose.
    pub flow: FlowId,
    /// What that cost.
    pub used: f64,
    /// What its rate costs with the requests that it really makes.
    pub promise: f64,
    /// The most that it may be allowed, which for a burst flow with credit is over its promise.
    pub ceiling: f64,
    /// The part of the tick in which it waited for the resource itself, as opposed to its limit.
    pub waiting: f64,
}

/// The rest of what a flow's config says.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Terms {
    /// What is spare is shared in proportion to this.
    pub weight: u32,
    /// The most that 99 in 100 of its requests, or of its round trips, should take.
    pub latency: Option<Span>,
}

impl Default for Terms {
    fn default() -> Self {
        Self { weight: 100, latency: None }
    }
}

/// What the host tells a policy. A briefing is each flow.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// A flow has been admitted.
    Flow(Flow),
    /// It has gone.
    Gone(FlowId),
    /// It was active in this tick.
    Usage(Usage),
    /// A tick of 100 ms has ended, after its usages, with this much used by traffic that is not shaped.
    Tick(ResourceId, f64),
    /// A decision about it was not carried out as it stood.
    Refused(FlowId, Refusal),
    /// This follows a flow whose terms are not the default.
    Terms(FlowId, Terms),
    /// In this tick, for a flow with a goal for its latency.
    Timed {
        /// Whose.
        flow: FlowId,
        /// How many requests or round trips were timed.
        count: u64,
        /// How many of those missed the goal.
        late: u64,
    },
}

/// What stood in a decision's way. But for `Unknown`, the host grants the nearest that it can.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Refusal {
    /// There is no such flow, or the share is no number.
    Unknown,
    /// It was under what admission guarantees.
    Floor,
    /// It was over the flow's ceiling.
    Ceiling,
}

/// What a flow may use.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Allowance {
    /// Exactly its rate, whatever that costs.
    Promise,
    /// This share. The host leaves every flow a trickle, so that it can show its demand.
    Share(f64),
}

/// Why, for `trimtab why`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It was promised this.
    #[default]
    Promised,
    /// It asks for less than its rate, and others have the difference.
    LowDemand,
    /// It is waiting for the resource and is short of its rate.
    Violation,
    /// Its requests cost more than it declared, and there is no room for the difference.
    Oversize,
    /// It is spending credit.
    Burst,
    /// It is on demand, and others' commitments leave no room.
    NoRoom,
    /// This is its part of what is spare.
    Spare,
    /// It gives way to a flow that is short of its rate, or that misses its goal for latency.
    Yield,
}

/// What a policy wants.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// This stands until the next.
    Allow(FlowId, Allowance, Reason),
}

impl Decisions<Shape> {
    /// Sets what a flow may use.
    pub fn allow(&mut self, flow: FlowId, allowance: Allowance, reason: Reason) {
        self.push(Decision::Allow(flow, allowance, reason));
    }
}

/// A division of one resource that needs no measurement: rates in turn for as long as they fit, the
/// guaranteed ones first, and equal parts of the rest.
pub fn divide_statically(flows: &[Flow]) -> Vec<(FlowId, Allowance, Reason)> {
    const WHOLE: f64 = 1e12;
    let guaranteed = flows.iter().filter(|flow| flow.class.is_guaranteed());
    let mut left = 1.0 - guaranteed.map(|flow| flow.admitted).sum::<f64>();
    let (promised, rest): (Vec<&Flow>, Vec<&Flow>) = flows.iter().partition(|flow| {
        let fits = flow.class == Class::OnDemand && flow.admitted <= left + 1e-9;
        left -= if fits { flow.admitted } else { 0.0 };
        fits || flow.class.is_guaranteed()
    });
    let extra = |flow: &&Flow| flow.class == Class::Guaranteed;
    let (sharers, promised): (Vec<&Flow>, Vec<&Flow>) = promised.into_iter().partition(extra);
    let sharers = [rest, sharers].concat();
    let most = |flow: &&Flow| if extra(flow) || flow.admitted == 0.0 { 1.0 } else { flow.admitted };
    let mut split = Split::new((left * WHOLE).round() as u64, sharers.len());
    split.raise_to(sharers.iter().map(|flow| (most(flow) * WHOLE).round() as u64));
    let spare = sharers.iter().zip(split.given()).map(|(flow, part)| {
        let part = *part as f64 / WHOLE;
        match flow.class {
            Class::OnDemand => (flow.id, Allowance::Share(part), Reason::NoRoom),
            Class::Guaranteed => (flow.id, Allowance::Share(flow.admitted + part), Reason::Spare),
            _ => (flow.id, Allowance::Share(part), Reason::Spare),
        }
    });
    promised
        .iter()
        .map(|flow| (flow.id, Allowance::Promise, Reason::Promised))
        .chain(spare)
        .collect()
}
