//! A steer policy to copy and change: a backend that has waited long for a CPU gets a rest.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use trimtab_policy::steer::{BackendId, Event, Plan, ServiceId, Steer};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

params! {
    struct Params {
        /// How long it gets no connection.
        rest: Span = Span::secs(2) => Span::millis(100)..=Span::secs(3600),
    }
}

struct Starter {
    params: Params,
    /// By service, the backends that rest, and until when.
    resting: BTreeMap<ServiceId, BTreeMap<BackendId, Time>>,
}

impl Policy for Starter {
    type Subsystem = Steer;
    type Params = Params;
    const NAME: &str = "starter";
    const PURPOSE: &str = "Rests a backend that waits for a CPU more than it runs.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, resting: BTreeMap::new() }
    }

    fn event(&mut self, now: Time, event: &Event, _out: &mut Decisions<Steer>) {
        match *event {
            Event::Closed(service) => _ = self.resting.remove(&service),
            Event::Load(service, backend, load) if load.waiting > load.running => {
                self.resting.entry(service).or_default().insert(backend, now + self.params.rest);
            }
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Steer>) {
        for (service, resting) in &mut self.resting {
            resting.retain(|_, until| now < *until);
            resting.values().for_each(|until| out.wake_at(*until));
            let weights = resting.keys().map(|backend| (*backend, 0)).collect();
            out.plan(*service, Plan { weights, ..Plan::default() });
        }
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<Starter>()
}

#[cfg(test)]
mod tests {
    use trimtab_policy::steer::Bench;

    use super::*;

    #[test]
    fn a_slow_backend_rests_and_is_tried_again() {
        let mut bench = Bench::new::<Starter>(Params::default());
        let [slow, _] = [bench.add(), bench.add()];
        bench.server(slow).wait = Span::millis(1);
        let is_used = [1, 500, 2000].map(|millis| {
            bench.run(Span::millis(millis));
            bench.server(slow).connections > 0
        });
        assert_eq!(is_used, [true, false, true]);
    }
}
