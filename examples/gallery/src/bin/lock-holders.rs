//! Whoever holds a lock that an urgent thread needs is as urgent, until it lets go.

#![forbid(unsafe_code)]

use trimtab_policy::sched::{Class, Event, Names, Order, Plan, Sched};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

params! {
    struct Params {
        /// The threads that go first.
        urgent: Names = "urgent*".parse().unwrap_or_default(),
        /// The threads that go last.
        batch: Names = "batch*".parse().unwrap_or_default(),
        /// The most CPU time for which a lock's holder is favoured.
        loan: Span = Span::millis(20),
    }
}

struct LockHolders(Params);

impl Policy for LockHolders {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "lock-holders";
    const PURPOSE: &str = "Lends a waiting thread's class to the thread that has its lock.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(_) = event {
            let class = |name| Class::new(name, Order::VirtualTime, Span::millis(3)).preemptive();
            let (urgent, batch) = (class("urgent"), class("batch").threads(&self.0.batch));
            let mut plan = Plan::new([urgent.threads(&self.0.urgent), class("normal"), batch]);
            (plan.default_class, plan.loan) = (1, Some(self.0.loan));
            out.plan(plan);
        }
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<LockHolders>()
}

#[test]
fn an_urgent_thread_waits_for_the_rest_of_a_critical_section_and_no_more() {
    use trimtab_policy::sched::{Bench, Job, Step::*};

    let (mut bench, ms) = (Bench::new::<LockHolders>(Params::default(), 1, 1), Span::millis);
    bench.add(Job::of([Lock(0), Run(ms(3)), Unlock(0)]).named("batch"));
    bench.add(Job::new(ms(500)).after(ms(1)));
    let urgent = bench.add(Job::of([Lock(0), Unlock(0)]).named("urgent").after(ms(10)));
    bench.run(ms(20));
    assert_eq!(bench.latency(urgent), Some(ms(2)));
}
