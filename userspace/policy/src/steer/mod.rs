//! The words of the steer subsystem: several servers share one port.
//!
//! No connection can wait for a policy, so a policy speaks ahead, in a [`Plan`] for each service. It
//! hears how each backend is doing about twenty times a second.

mod bench;

use serde::{Deserialize, Serialize};

use crate::{Cpus, Decisions, Nested, Subsystem};
pub use bench::{Bench, Server};

/// Which server gets a connection.
#[derive(Debug, Clone, Copy)]
pub struct Steer;

impl Subsystem for Steer {
    const NAME: &str = "steer";
    type Event = Event;
    type Decision = Decision;
    const ENUMS: &[Nested] = &[Nested::of::<Refusal>(), Nested::of::<Method>()];
}

/// The highest weight, which is also that of a backend that no plan has named.
pub const FULL_WEIGHT: u32 = 10_000;

/// A port that backends share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ServiceId(pub u64);

/// One listening socket, in one service.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BackendId(pub u64);

/// How a backend has done in a tick. The times are those of its whole cgroup.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Load {
    /// The connections that it was given.
    pub connections: u64,
    /// Those that are open now.
    pub open: u64,
    /// Those of them that it has yet to accept.
    pub queued: u64,
    /// How many of its threads were running, on average.
    pub running: Cpus,
    /// How many were waiting for a CPU.
    pub waiting: Cpus,
    /// On how many CPUs it was out of quota, if the kernel's own scheduler has said so.
    pub throttled: Cpus,
    /// Its `cpu.max`.
    pub quota: Option<Cpus>,
    /// It is drained or has stopped accepting, so the host passes it over.
    pub passed_over: bool,
}

/// What the host tells a policy. A briefing is the services and their backends.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// There is such a service.
    Service(ServiceId),
    /// It has gone, after its backends.
    Closed(ServiceId),
    /// It has such a backend.
    Backend(ServiceId, BackendId),
    /// That has gone.
    Gone(ServiceId, BackendId),
    /// A backend has been at work, or has just ceased to be. All of one tick's come in one batch.
    Load(ServiceId, BackendId, Load),
    /// A plan was refused, and the one before it stands.
    Refused(ServiceId, Refusal),
}

/// What stood in a plan's way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Refusal {
    /// There is no such service.
    Unknown,
    /// It fails [`Plan::is_valid`].
    Bounds,
}

/// How a backend is chosen for a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// The one that would have the fewest connections for its weight, at that very moment.
    #[default]
    LeastConnections,
    /// Always the same for one client's address. A backend that comes or goes moves only its own part of them.
    Hash,
}

/// How a service's connections are given out.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// How to choose.
    pub method: Method,
    /// With 0, a backend gets only what no other can take. One that has gone meanwhile is left out.
    pub weights: Vec<(BackendId, u32)>,
}

impl Plan {
    /// Whether it has at most 1,024 weights, and none above [`FULL_WEIGHT`].
    pub fn is_valid(&self) -> bool {
        self.weights.len() <= 1024 && self.weights.iter().all(|(_, weight)| *weight <= FULL_WEIGHT)
    }

    /// That of a backend.
    pub fn weight(&self, backend: BackendId) -> u32 {
        self.weights.iter().find(|(id, _)| *id == backend).map_or(FULL_WEIGHT, |it| it.1)
    }
}

/// What a policy wants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// Replaces a service's plan.
    Plan(ServiceId, Plan),
}

impl Decisions<Steer> {
    /// Replaces a service's plan.
    pub fn plan(&mut self, service: ServiceId, plan: Plan) {
        self.push(Decision::Plan(service, plan));
    }
}
