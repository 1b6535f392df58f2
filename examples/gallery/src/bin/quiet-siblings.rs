//! Batch work stays off the SMT sibling of each CPU that a service is using.

#![forbid(unsafe_code)]

use trimtab_policy::sched::{Class, Event, Order, Plan, Sched};
use trimtab_policy::{Decisions, Patterns, Policy, Span, Time, params};

params! {
    struct Params {
        /// The service's cgroups. Everything else is batch work.
        service: Patterns = "service".parse().unwrap_or_default(),
    }
}

struct QuietSiblings(Params);

impl Policy for QuietSiblings {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "quiet-siblings";
    const PURPOSE: &str = "Gives a service whole cores for as long as it runs on them.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(_) = event {
            let class = |name| Class::new(name, Order::VirtualTime, Span::millis(3)).preemptive();
            let service = class("service").cgroups(&self.0.service).whole_cores();
            let mut plan = Plan::new([service, class("batch")]);
            plan.default_class = 1;
            out.plan(plan);
        }
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<QuietSiblings>()
}

#[test]
fn a_core_is_cleared_for_the_service_and_filled_again_after_it() {
    use trimtab_policy::sched::{Bench, Job};

    let (mut bench, ms) = (Bench::new::<QuietSiblings>(Params::default(), 1, 2), Span::millis);
    (0..2).for_each(|_| _ = bench.add(Job::new(ms(100))));
    let service = bench.add(Job::new(ms(10)).cgroup("service").after(ms(5)));
    bench.run(ms(5));
    assert!(bench.running().into_iter().flatten().eq([service]));
    bench.run(ms(10));
    assert_eq!(bench.running().into_iter().flatten().count(), 2);
}
