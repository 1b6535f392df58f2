//! Keeps each client with one backend, for servers that remember their clients.

use trimtab_policy::steer::{Event, Method, Plan, Steer};
use trimtab_policy::{Decisions, Policy, Time};

/// See the module.
pub struct Hash;

impl Policy for Hash {
    type Subsystem = Steer;
    type Params = ();
    const NAME: &str = "hash";
    const PURPOSE: &str = "Gives all connections from one address to one backend.";

    fn new(_params: (), _seed: u64) -> Self {
        Self
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Steer>) {
        if let Event::Service(id) = event {
            out.plan(*id, Plan { method: Method::Hash, weights: Vec::new() });
        }
    }
}
