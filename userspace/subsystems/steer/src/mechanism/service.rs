//! A service while it is steered, and its part of BPF's maps.

use std::collections::BTreeMap;
use std::fmt;
use std::mem::offset_of;

use trimtab_machinery::cgroups::Cgroup;
use trimtab_policy::steer::{BackendId, Load, Method, Plan, ServiceId};
use zerocopy::{FromZeros, IntoBytes};

use super::kernel::Kernel;
use super::listener::Listener;
use crate::abi::*;
use crate::config::Spec;

/// What `status` and `drain` put before a card's name.
pub const CARD: &str = "card:";

/// Whose socket a backend is.
#[derive(Debug, Clone, PartialEq)]
pub enum Owner {
    Cgroup(Cgroup),
    /// The daemon's, in the place of a server on the card of this name.
    Card(String),
}

impl Owner {
    pub fn cgroup(&self) -> Option<&Cgroup> {
        match self {
            Self::Cgroup(cgroup) => Some(cgroup),
            Self::Card(_) => None,
        }
    }

    pub fn holds(&self, other: &Self) -> bool {
        let nested = self.cgroup().zip(other.cgroup());
        nested.map_or(self == other, |(outer, inner)| outer.holds(&inner.path))
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cgroup(cgroup) => write!(f, "/{}", cgroup.path),
            Self::Card(name) => write!(f, "{CARD}{name}"),
        }
    }
}

pub struct Backend {
    pub id: BackendId,
    pub owner: Owner,
    /// Its listener's.
    pub inode: u64,
    /// The same for the server that takes its place after a restart.
    pub key: u64,
    pub connections: u64,
    /// What the policy last heard.
    pub told: Load,
}

pub struct Service {
    pub id: ServiceId,
    pub slot: u32,
    pub spec: Spec,
    pub plan: Plan,
    /// By place.
    pub backends: BTreeMap<u32, Backend>,
    pub notes: Vec<String>,
    /// Who else listens on its address.
    pub intruder: Option<String>,
}

impl Service {
    pub fn new(id: ServiceId, slot: u32, spec: Spec, kernel: &Kernel) -> Self {
        kernel.services.write_at(slot as usize, 0, &tt_service::new_zeroed());
        let (plan, backends, notes, intruder) = Default::default();
        Self { id, slot, spec, plan, backends, notes, intruder }
    }

    pub fn slot_of(&self, place: u32) -> usize {
        (self.slot * TT_MAX_BACKENDS + place) as usize
    }

    pub fn vacate(&mut self, place: u32, kernel: &Kernel) -> Option<Backend> {
        kernel.backends.write_at(self.slot_of(place), offset_of!(tt_backend, takes), &0u64);
        kernel.backends.write_at(self.slot_of(place), 0, &tt_backend::new_zeroed());
        self.backends.remove(&place)
    }

    pub fn publish(&self, listeners: &BTreeMap<u64, Listener>, kernel: &Kernel) {
        for (place, backend) in &self.backends {
            let listener = &listeners[&backend.inode];
            let entry = tt_backend {
                key: backend.key,
                listener: listener.slot,
                weight: self.plan.weight(backend.id),
                takes: if listener.drained { 0 } else { listener.reach.takes },
                stalled: listener.stalled.into(),
                connections: 0,
            };
            let ours = entry.as_bytes().first_chunk::<{ offset_of!(tt_backend, connections) }>();
            kernel.backends.write_at(self.slot_of(*place), 0, ours.expect("a part of it"));
        }
        let method =
            if self.plan.method == Method::Hash { TT_METHOD_HASH } else { TT_METHOD_LEAST };
        let places = self.backends.last_key_value().map_or(0, |(place, _)| place + 1);
        kernel.services.write_at(self.slot as usize, 0, &[method, places]);
    }
}
