//! A limits policy to copy and change: each member gets what it uses, and a margin.

#![forbid(unsafe_code)]

use trimtab_policy::limits::{Event, Limits, Reason};
use trimtab_policy::{Bytes, Cpus, Decisions, Policy, Time, params};

params! {
    struct Params {
        /// The CPU that a member has above its use.
        cpu_margin: Cpus = Cpus::millis(100) => Cpus::millis(10)..=Cpus::millis(64_000),
        /// The memory that a member has above what it needs.
        memory_margin: Bytes = Bytes::mib(128) => Bytes::mib(16)..=Bytes::mib(1 << 20),
    }
}

struct Starter(Params);

impl Policy for Starter {
    type Subsystem = Limits;
    type Params = Params;
    const NAME: &str = "starter";
    const PURPOSE: &str = "Keeps each limit a margin above its member's use.";

    fn new(params: Params, _seed: u64) -> Self {
        Self(params)
    }

    // The host holds every wish to the floors, the ceilings and the budget, so we need not.
    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Limits>) {
        let Params { cpu_margin, memory_margin } = self.0;
        match *event {
            // What a throttled member used says only that it wants more.
            Event::Exhausted(member, used) | Event::Period { member, used, throttled: true } => {
                out.cpu(member, used * 1.5 + cpu_margin, Reason::Pressure);
            }
            // An idle member has no periods, and keeps its last limit.
            Event::Period { member, used, .. } => out.cpu(member, used + cpu_margin, Reason::Slack),
            // Files that are read only once would fill any limit, so it takes refaults to earn cache.
            Event::Memory(member, usage) if usage.refaulted > Bytes(0) => {
                out.memory(member, usage.total + memory_margin, Reason::Refaults);
            }
            Event::Memory(member, usage) => {
                out.memory(member, usage.pinned + usage.warm + memory_margin, Reason::Growth);
            }
            _ => {}
        }
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<Starter>()
}

#[cfg(test)]
mod tests {
    use trimtab_policy::Span;
    use trimtab_policy::limits::{Bench, Load};

    use super::*;

    #[test]
    fn a_busy_member_gets_what_a_quiet_one_leaves() {
        let mut bench = Bench::new::<Starter>(Params::default(), Cpus::ONE, Bytes::mib(1024));
        let load = Load { cpu: Cpus::millis(700), files: Bytes::mib(300), ..Load::default() };
        let busy = bench.add(load);
        bench.add(Load { cpu: Cpus::millis(50), stream: true, ..Load::default() });
        bench.run(Span::secs(2)); // An outcome covers the last run, so this one is the warm-up.
        bench.run(Span::secs(2));
        assert_eq!(bench.outcome(busy).throttled, Span::ZERO);
        assert_eq!(bench.outcome(busy).refaulted, Bytes(0));
    }
}
