//! Lends CPUs to batch work and takes them back by queueing delay, after Shenango.
//!
//! Services may use every CPU and always preempt batch work. When that is not enough to keep their
//! delay down, CPUs are cleared for them, one more in each window; each calm window gives one back.

use trimtab_policy::sched::{Class, Event, Order, Plan, SLICE_RANGE, Sched};
use trimtab_policy::{CpuId, Decisions, Patterns, Policy, Span, Time, params};

params! {
    /// Settings of [`Colocate`].
    pub struct Params {
        /// Cgroups that get the spare CPUs. Everything else is a service.
        batch: Patterns = Patterns::default(),
        /// The mean queueing delay of services above which a CPU is taken from batch work.
        target: Span = Span::micros(50),
        /// How often the delay is measured.
        interval: Span = Span::millis(5),
        /// The longest that a service's new request waits behind any one other.
        slice: Span = Span::micros(30) => SLICE_RANGE,
    }
}

/// A plan that is revised from feedback.
pub struct Colocate {
    params: Params,
    /// Core by core, so that siblings are cleared together.
    cpus: Vec<CpuId>,
    /// How many of the first CPUs are closed to batch work.
    reserved: usize,
}

impl Colocate {
    fn plan(&self) -> Plan {
        let lent = self.cpus[self.reserved..].iter().copied().collect();
        let mut plan = Plan::new([
            Class::new("service", Order::LeastService, self.params.slice).preemptive(),
            Class::new("batch", Order::VirtualTime, Span::millis(10))
                .cgroups(&self.params.batch)
                .on(lent),
        ]);
        plan.feedback = Some(self.params.interval);
        plan
    }
}

impl Policy for Colocate {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "colocate";
    const PURPOSE: &str =
        "Lends spare CPUs to batch cgroups, and takes them back when services queue.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, cpus: Vec::new(), reserved: 0 }
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        match event {
            Event::Start(cpus) => {
                let mut cpus = cpus.clone();
                cpus.sort_by_key(|cpu| (cpu.domain, cpu.core, cpu.id));
                self.cpus = cpus.iter().map(|cpu| cpu.id).collect();
                out.plan(self.plan());
            }
            Event::Load(window, loads) => {
                let Some(service) = loads.first() else { return };
                // Clearing more CPUs than services keep busy would not shorten their queue.
                let busy = (service.ran.0 + window.0 * 3 / 4) / window.0.max(1);
                let useful = (busy as usize).min(self.cpus.len().saturating_sub(1));
                let reserved = if service.delay() > self.params.target {
                    useful.min(self.reserved + 1)
                } else {
                    self.reserved.saturating_sub(1)
                };
                if reserved != self.reserved {
                    self.reserved = reserved;
                    out.plan(self.plan());
                }
            }
            _ => {}
        }
    }
}
