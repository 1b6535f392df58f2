//! FastWake's low-latency approach: on chosen CPUs, a dispatcher polls for the threads that sleep.
//!
//! The dispatcher is in the shim. Every other thread is treated as under [`Boost`].

use trimtab_policy::wake::{Event, Plan, Wake};
use trimtab_policy::{CpuSet, Decisions, Patterns, Policy, Time, params};

use crate::boost::{self, Boost};

params! {
    /// See the module.
    pub struct Params {
        /// The CPUs that poll, and so never idle while a thread waits on one.
        cpus: CpuSet = CpuSet::ALL,
        /// The cgroups whose threads are boosted when a completion wakes them.
        cgroups: Patterns = crate::everyone(),
        /// The cgroups whose threads may hand a CPU to one another.
        handoff: Patterns = Patterns::default(),
        /// The percentage of its time that a CPU may spend on boosts.
        budget: u64 = 66 => 0..=90,
    }
}

/// See the module.
pub struct Poll {
    plan: Plan,
    elsewhere: Boost,
}

impl Policy for Poll {
    type Subsystem = Wake;
    type Params = Params;
    const NAME: &str = "poll";
    const PURPOSE: &str =
        "Polls the queues of sleeping threads on chosen CPUs, with interrupts unarmed.";

    fn new(Params { cpus, cgroups, handoff, budget }: Params, seed: u64) -> Self {
        let params = boost::Params { cgroups, handoff, budget, ..Default::default() };
        Self { plan: Plan { poll: cpus, ..params.plan() }, elsewhere: Boost::new(params, seed) }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Wake>) {
        match event {
            Event::Cpus(online) => {
                out.plan(Plan { poll: self.plan.poll & *online, ..self.plan.clone() })
            }
            _ => self.elsewhere.event(now, event, out),
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Wake>) {
        self.elsewhere.decide(now, out);
    }
}
