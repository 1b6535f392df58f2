//! A warm policy to copy and change: it expects each service to be called again after a fixed time.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use trimtab_policy::warm::{Event, TargetId, Warm};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

params! {
    struct Params {
        /// The time from one call to the next.
        every: Span = Span::secs(60) => Span::secs(2)..=Span::secs(86_400),
    }
}

struct Starter {
    params: Params,
    /// When to warm each.
    due: BTreeMap<TargetId, Time>,
}

impl Policy for Starter {
    type Subsystem = Warm;
    type Params = Params;
    const NAME: &str = "starter";
    const PURPOSE: &str = "Warms a service a second before its next regular call.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, due: BTreeMap::new() }
    }

    fn event(&mut self, _now: Time, event: &Event, _out: &mut Decisions<Warm>) {
        match *event {
            Event::Called(id, at) => {
                _ = self.due.insert(id, at + (self.params.every - Span::secs(1)))
            }
            Event::Gone(id) => _ = self.due.remove(&id),
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Warm>) {
        self.due.retain(|id, due| {
            if *due <= now {
                out.expect(*id, Span::secs(2))
            } else {
                out.wake_at(*due)
            }
            now < *due
        });
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<Starter>()
}

#[cfg(test)]
mod tests {
    use trimtab_policy::warm::Bench;

    use super::*;

    #[test]
    fn every_call_but_the_first_finds_its_service_ready() {
        let mut bench = Bench::new::<Starter>(Params::default());
        let id = bench.add([0, 60, 120].map(|seconds| Time(0) + Span::secs(seconds)));
        bench.run(Span::secs(150));
        assert_eq!((bench.service(id).cold, bench.service(id).warm), (1, 2));
    }
}
