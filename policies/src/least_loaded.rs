//! Gives a connection to the backend that will be done with it soonest.
//!
//! BPF counts open connections at each choice. This adds what they do not show in time: how much a
//! backend is slowed by waiting for a CPU or for its quota. A slow one then gets little work, and so
//! tells little, which is why what is known of it fades until it is tried again.

use std::collections::BTreeMap;

use trimtab_policy::steer::{BackendId, Event, FULL_WEIGHT, Load, Method, Plan, ServiceId, Steer};
use trimtab_policy::{Cpus, Decisions, Policy, Span, Time, params};

params! {
    /// See the module.
    pub struct Params {
        /// How long it takes for half of a backend's slowness to be forgotten, while it has no work.
        memory: Span = Span::secs(1) => Span::millis(100)..=Span::secs(3600),
    }
}

/// How often the weights are looked at while any is not full.
const REVIEW: Span = Span::millis(100);
/// How much of a backend's past stays with each tick in which it has work.
const KEPT: f64 = 0.7;
/// Waits that are small beside this much CPU are noise.
const NOTICEABLE: Cpus = Cpus::millis(2);

/// Recent sums, in millionths of a CPU.
#[derive(Default)]
struct Record {
    running: f64,
    held: f64,
    at: Time,
}

impl Record {
    fn held(&self, now: Time, memory: Span) -> f64 {
        self.held * 0.5f64.powf((now - self.at).0 as f64 / memory.0 as f64)
    }

    fn hear(&mut self, now: Time, load: &Load, memory: Span) {
        if load.connections == 0 && load.running + load.waiting < NOTICEABLE {
            return;
        }
        // Under sched_ext the kernel tells of no throttling, but use then stops at the quota.
        let is_capped = load.queued > 0 && load.quota.is_some_and(|it| load.running > it * 0.95);
        let throttled = load.throttled.max(if is_capped { load.running } else { Cpus(0) });
        self.held = KEPT * self.held(now, memory) + (load.waiting + throttled).0 as f64;
        (self.running, self.at) = (KEPT * self.running + load.running.0 as f64, now);
    }

    fn weight(&self, now: Time, memory: Span) -> u32 {
        let slowdown = 1.0 + self.held(now, memory) / (self.running + NOTICEABLE.0 as f64);
        // In steps of a quarter, so that noise makes no new plan. Squared, since a wait delays all that are open.
        let steps = (slowdown.powi(2).ln() / 1.25f64.ln()).floor();
        ((f64::from(FULL_WEIGHT) / 1.25f64.powf(steps)) as u32).max(1)
    }
}

#[derive(Default)]
struct Service {
    backends: BTreeMap<BackendId, Record>,
    plan: Option<Plan>,
}

/// See the module.
pub struct LeastLoaded {
    params: Params,
    services: BTreeMap<ServiceId, Service>,
}

impl Policy for LeastLoaded {
    type Subsystem = Steer;
    type Params = Params;
    const NAME: &str = "least-loaded";
    const PURPOSE: &str =
        "Chooses the backend with the fewest connections, and spares one that waits for a CPU.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, services: BTreeMap::new() }
    }

    fn event(&mut self, now: Time, event: &Event, _out: &mut Decisions<Steer>) {
        match *event {
            Event::Service(id) => _ = self.services.entry(id).or_default(),
            Event::Closed(id) => _ = self.services.remove(&id),
            Event::Gone(id, backend) => {
                self.services.entry(id).and_modify(|it| _ = it.backends.remove(&backend));
            }
            Event::Load(id, backend, load) => {
                let record = self.services.entry(id).or_default().backends.entry(backend);
                record.or_default().hear(now, &load, self.params.memory);
            }
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Steer>) {
        for (id, service) in &mut self.services {
            let each =
                service.backends.iter().map(|(id, it)| (*id, it.weight(now, self.params.memory)));
            let weights: Vec<_> = each.filter(|(_, weight)| *weight < FULL_WEIGHT).collect();
            if !weights.is_empty() {
                out.wake_at(now + REVIEW);
            }
            let plan = Plan { method: Method::LeastConnections, weights };
            if service.plan.as_ref() != Some(&plan) {
                out.plan(*id, service.plan.insert(plan).clone());
            }
        }
    }
}
