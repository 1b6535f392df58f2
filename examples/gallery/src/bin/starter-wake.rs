//! A wake policy to copy and change: a thread that a completion wakes runs at once, for a moment.

#![forbid(unsafe_code)]

use trimtab_policy::wake::{Event, Plan, Wake};
use trimtab_policy::{Decisions, Patterns, Policy, Span, Time, params};

params! {
    struct Params {
        /// The cgroups whose threads are boosted.
        cgroups: Patterns = "/".parse().expect("the root is a pattern"),
        /// The percentage of its time that a CPU may spend on boosts.
        budget: u64 = 25 => 0..=90,
    }
}

struct Starter(Params);

impl Policy for Starter {
    type Subsystem = Wake;
    type Params = Params;
    const NAME: &str = "starter";
    const PURPOSE: &str = "Boosts the threads that completions wake, within a budget.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Wake>) {
        // No wake-up can wait for us, so we answer the briefing with a plan for them all. To revise
        // it, or to move interrupts with `out.steer`, listen for `Event::Activity` too.
        if let Event::Cpus(_) = event {
            out.plan(Plan {
                cgroups: self.0.cgroups.clone(),
                workers: true,
                slice: Span::micros(100),
                budget: Span::millis(self.0.budget),
                period: Span::millis(100),
                ..Plan::default()
            });
        }
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<Starter>()
}

#[cfg(test)]
mod tests {
    use trimtab_policy::wake::{Bench, Load};

    use super::*;

    #[test]
    fn every_wakeup_is_boosted_until_a_storm_meets_the_budget() {
        let mut bench = Bench::new::<Starter>(Params::default(), 1);
        let queue = bench.add(Load { rate: 1000, work: Span::micros(10), ..Load::default() });
        bench.run(Span::secs(1));
        assert_eq!(bench.outcome(queue).boosted, 1000);
        bench.load(queue).rate = 80_000;
        bench.run(Span::secs(1));
        assert_eq!(bench.outcome(queue).boosted, 25_000);
    }
}
