//! A place policy to copy and change: it gives each new workload one node, taking the nodes in turn.

#![forbid(unsafe_code)]

use trimtab_policy::place::{Event, Nodes, Place};
use trimtab_policy::{Decisions, Policy, Time, params};

params! {
    struct Params {
        /// How many workloads go to a node before the next has its turn.
        run: usize = 1 => 1..=1000,
    }
}

struct Starter {
    params: Params,
    placed: usize,
}

impl Policy for Starter {
    type Subsystem = Place;
    type Params = Params;
    const NAME: &str = "starter";
    const PURPOSE: &str = "Deals workloads out to the nodes, and never moves one.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, placed: 0 }
    }

    fn event(&mut self, _now: Time, event: &Event, out: &mut Decisions<Place>) {
        if let Event::Demand(id, demand) = event
            && demand.nodes.is_empty()
        {
            let turn = self.placed / self.params.run % demand.allowed.len().max(1);
            out.place(*id, demand.allowed.iter().nth(turn).map_or(Nodes(0), Nodes::one));
            self.placed += 1;
        }
    }
}

fn main() -> std::process::ExitCode {
    trimtab_engine::serve::<Starter>()
}

#[cfg(test)]
mod tests {
    use trimtab_policy::place::{Bench, Bond};
    use trimtab_policy::{Bytes, Cpus, Span};

    use super::*;

    #[test]
    fn the_nodes_take_turns() {
        let mut bench = Bench::new::<Starter>(Params::default(), 2, Cpus::ONE, Bytes::mib(64));
        let ids = [(); 3].map(|()| bench.add(Cpus::ONE, Bytes::mib(1), Bond::Free));
        bench.run(Span::secs(3));
        assert_eq!(ids.map(|id| bench.nodes(id)), [0, 1, 0].map(Nodes::one));
    }
}
