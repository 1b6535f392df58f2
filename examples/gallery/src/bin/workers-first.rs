//! Threads named worker-* go first, up to a share of the CPUs.

#![forbid(unsafe_code)]

use trimtab_policy::sched::{Class, Event, Names, Order, Plan, Sched, Share};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

params! {
    struct Params {
        /// The threads that go first.
        threads: Names = "worker-*".parse().unwrap_or_default(),
        /// The most that they get while others wait.
        share: Share = Share::percent(90),
    }
}

struct WorkersFirst(Params);

impl Policy for WorkersFirst {
    type Subsystem = Sched;
    type Params = Params;
    const NAME: &str = "workers-first";
    const PURPOSE: &str = "Runs threads of some names ahead of all others.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Sched>) {
        if let Event::Start(_) = event {
            let class = |name| Class::new(name, Order::VirtualTime, Span::millis(3)).preemptive();
            let workers = class("workers").threads(&self.0.threads).at_most(self.0.share);
            let mut plan = Plan::new([workers, class("others")]);
            plan.default_class = 1;
            out.plan(plan);
        }
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<WorkersFirst>()
}

#[test]
fn a_worker_gets_its_share_of_a_busy_cpu() {
    use trimtab_policy::sched::{Bench, Job};

    let mut bench = Bench::new::<WorkersFirst>(Params::default(), 1, 1);
    let jobs = ["worker-1", "other"].map(|name| bench.add(Job::new(Span::secs(9)).named(name)));
    bench.run(Span::secs(1));
    assert!((Span::millis(880)..Span::millis(920)).contains(&bench.received(jobs[0])));
}
