//! A shape policy to copy and change: active flows have their rates, and the others share the rest.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use trimtab_policy::shape::{Event, Flow, FlowId, Shape, divide_statically};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

params! {
    struct Params {
        /// How long a flow is idle before its part is lent to the others.
        linger: Span = Span::secs(1) => Span::millis(200)..=Span::secs(3600),
    }
}

struct Starter {
    params: Params,
    /// Each with when it was last active.
    flows: BTreeMap<FlowId, (Flow, Time)>,
}

impl Policy for Starter {
    type Subsystem = Shape;
    type Params = Params;
    const NAME: &str = "starter";
    const PURPOSE: &str = "Divides each resource among the flows that are active.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, flows: BTreeMap::new() }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Shape>) {
        match *event {
            Event::Flow(flow) => _ = self.flows.insert(flow.id, (flow, now)),
            Event::Gone(id) => _ = self.flows.remove(&id),
            Event::Usage(usage) => _ = self.flows.entry(usage.flow).and_modify(|it| it.1 = now),
            // An idle flow keeps its allowance, so it can begin again and has its room a tick later.
            Event::Tick(resource, _unshaped) => {
                let here = self.flows.values().filter(|(flow, _)| flow.resource == resource);
                let active = here.filter(|(_, at)| now - *at < self.params.linger);
                let active: Vec<Flow> = active.map(|(flow, _)| *flow).collect();
                for (id, allowance, reason) in divide_statically(&active) {
                    out.allow(id, allowance, reason);
                }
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
    use trimtab_policy::shape::{Bench, Class};

    use super::*;

    #[test]
    fn an_idle_promise_is_lent_and_taken_back() {
        let mut bench = Bench::new::<Starter>(Params::default());
        let [db, backup] = [bench.add(Class::Reserved, 0.6), bench.add(Class::Opportunistic, 0.0)];
        for (offered, percents) in [(0.0, [0.0, 100.0]), (1.0, [60.0, 40.0])] {
            bench.load(db).offered = offered;
            bench.run(Span::secs(2)); // An outcome covers the last run, so this one is the warm-up.
            bench.run(Span::secs(1));
            assert_eq!([db, backup].map(|id| (bench.outcome(id).used * 100.0).round()), percents);
        }
    }
}
