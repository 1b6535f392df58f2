//! The baseline for shaping: each flow's limit follows from the config alone.

use std::collections::{BTreeMap, BTreeSet};

use trimtab_policy::shape::{Event, Flow, FlowId, ResourceId, Shape, divide_statically};
use trimtab_policy::{Decisions, Policy, Time};

/// See the module.
#[derive(Default)]
pub struct Static {
    flows: BTreeMap<FlowId, Flow>,
    changed: BTreeSet<ResourceId>,
}

impl Policy for Static {
    type Subsystem = Shape;
    type Params = ();
    const NAME: &str = "static";
    const PURPOSE: &str =
        "Gives each flow its rate, and the others equal parts of what is not promised.";

    fn new(_params: (), _seed: u64) -> Self {
        Self::default()
    }

    fn event(&mut self, _now: Time, event: &Event, _out: &mut Decisions<Shape>) {
        match event {
            Event::Flow(flow) => {
                self.flows.insert(flow.id, *flow);
                self.changed.insert(flow.resource);
            }
            Event::Gone(id) => self.changed.extend(self.flows.remove(id).map(|flow| flow.resource)),
            _ => {}
        }
    }

    fn decide(&mut self, _now: Time, out: &mut Decisions<Shape>) {
        for resource in std::mem::take(&mut self.changed) {
            let flows = self.flows.values().filter(|flow| flow.resource == resource);
            for (id, allowance, reason) in divide_statically(&flows.copied().collect::<Vec<_>>()) {
                out.allow(id, allowance, reason);
            }
        }
    }
}
