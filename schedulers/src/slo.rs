//! A queue to each latency class, chosen by cgroup or, request by request, by a hint.

use trimtab_policy::sched::{Class, Event, Order, Plan, SLICE_RANGE, Sched};
use trimtab_policy::{Decisions, Patterns, Policy, Span, Time, params};

params! {
    /// Settings of [`Slo`].
    pub struct Params {
        /// Cgroups whose tasks run first.
        latency: Patterns = Patterns::default(),
        /// Cgroups whose tasks run last. All others are in the normal class.
        batch: Patterns = Patterns::default(),
        /// Other cgroups whose threads may claim the latency class by a hint.
        may_claim_latency: Patterns = Patterns::default(),
        /// The longest that a new latency request waits behind any one other.
        latency_slice: Span = Span::micros(100) => SLICE_RANGE,
        /// How long a normal or batch task runs while others of its class wait.
        slice: Span = Span::millis(3) => SLICE_RANGE,
    }
}

/// Three classes in strict order. Their indexes are what hints name, so they never change.
pub struct Slo(Params);

impl Policy for Slo {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "slo";
    const PURPOSE: &str =
        "Keeps latency, normal and batch work in queues of their own, by cgroup or by hint.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(_) = event {
            let params = &self.0;
            let classes = [
                Class::new("latency", Order::LeastService, params.latency_slice)
                    .cgroups(&params.latency)
                    .claimants(&params.may_claim_latency),
                Class::new("normal", Order::VirtualTime, params.slice),
                Class::new("batch", Order::VirtualTime, params.slice).cgroups(&params.batch),
            ];
            let mut plan = Plan::new(classes.map(Class::preemptive));
            plan.default_class = 1;
            plan.hints = true;
            out.plan(plan);
        }
    }
}
