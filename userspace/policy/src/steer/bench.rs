//! One service on a virtual clock, for testing steer policies without a kernel.
//!
//! It checks plans as the host does. Each tick's connections come from as many clients, in bursts of
//! eight that are answered before the next. So no queue builds up, and no backend hangs.

use super::{BackendId, Decision, Event, Load, Method, Plan, Refusal, ServiceId, Steer};
use crate::stepper::{Host, Stepper, transcript};
use crate::{Cpus, Policy, Span, Time};

const SERVICE: ServiceId = ServiceId(1);
const TICK: Span = Span::millis(50);
const BURSTS: usize = 12;
const BURST: usize = 8;
/// The CPU time that a connection takes.
const WORK: Span = Span::micros(200);

/// A backend's server.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Server {
    /// How long it waits for a CPU at each connection.
    pub wait: Span,
    /// The connections that it was given in the last run.
    pub connections: u64,
}

#[derive(Default)]
struct Model {
    servers: Vec<Server>,
    plan: Plan,
    tick_at: Time,
}

impl Model {
    fn choose(&self, client: usize, open: &[u64]) -> Option<usize> {
        let cost = |index: &usize| {
            let weight = self.plan.weight(BackendId(*index as u64));
            let cost = match self.plan.method {
                Method::Hash => 0,
                Method::LeastConnections => ((open[*index] + 1) << 24) / u64::from(weight.max(1)),
            };
            (weight == 0, cost)
        };
        (0..open.len()).map(|index| (client + index) % open.len()).min_by_key(cost)
    }
}

impl Host<Steer> for Model {
    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        if now < self.tick_at {
            return self.tick_at;
        }
        let mut given = vec![0; self.servers.len()];
        for burst in 0..BURSTS {
            let mut open = vec![0; given.len()];
            for client in burst * BURST..(burst + 1) * BURST {
                let Some(index) = self.choose(client, &open) else { break };
                open[index] += 1;
                given[index] += 1;
            }
        }
        for ((id, server), connections) in (0..).zip(&mut self.servers).zip(given) {
            server.connections += connections;
            let [running, waiting] = [WORK, server.wait].map(|it| Cpus::of(it * connections, TICK));
            let load = Load { connections, running, waiting, ..Load::default() };
            events.extend((connections > 0).then_some(Event::Load(SERVICE, BackendId(id), load)));
        }
        self.tick_at = now + TICK;
        self.tick_at
    }

    fn take(&mut self, _now: Time, decision: &Decision, events: &mut Vec<Event>) {
        let Decision::Plan(service, plan) = decision;
        match (*service == SERVICE, plan.is_valid()) {
            (false, _) => events.push(Event::Refused(*service, Refusal::Unknown)),
            (_, false) => events.push(Event::Refused(*service, Refusal::Bounds)),
            _ => self.plan = plan.clone(),
        }
    }
}

/// See the module.
pub struct Bench {
    stepper: Stepper<Steer>,
    model: Model,
}

impl Bench {
    /// With a service that has no backend yet.
    pub fn new<P: Policy<Subsystem = Steer>>(params: P::Params) -> Self {
        let mut stepper = Stepper::new::<P>(params);
        stepper.pending.push(Event::Service(SERVICE));
        Self { stepper, model: Model::default() }
    }

    /// Adds a backend that never waits.
    pub fn add(&mut self) -> BackendId {
        let id = BackendId(self.model.servers.len() as u64);
        self.model.servers.push(Server::default());
        self.stepper.pending.push(Event::Backend(SERVICE, id));
        id
    }

    /// A backend's server, to change or to look at.
    pub fn server(&mut self, id: BackendId) -> &mut Server {
        &mut self.model.servers[id.0 as usize]
    }

    /// The plan in force.
    pub fn plan(&self) -> &Plan {
        &self.model.plan
    }

    /// Lets time pass.
    pub fn run(&mut self, span: Span) {
        self.model.servers.iter_mut().for_each(|server| server.connections = 0);
        self.stepper.run(&mut self.model, span);
    }

    transcript!(Event::Refused(_, refusal) => refusal);
}
