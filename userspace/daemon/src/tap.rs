//! Copies a policy's steps to the flight recorder.

use std::sync::{Arc, Mutex};

use trimtab_engine::{Driver, Fault};
use trimtab_link::Step;
use trimtab_machinery::lock;
use trimtab_policy::{Decisions, Subsystem};
use trimtab_subsystem::report::Gauge;
use trimtab_watch::{Happening, Show, Timeline};

pub struct Tap<S: Subsystem> {
    pub inner: Box<dyn Driver<S>>,
    pub timeline: Arc<Timeline>,
    pub gauge: fn(&S::Event) -> Option<Gauge>,
}

/// The locks are there because messages need not be `Sync`.
struct Stepped<S: Subsystem> {
    events: Mutex<Vec<S::Event>>,
    decisions: Mutex<Vec<S::Decision>>,
    gauge: fn(&S::Event) -> Option<Gauge>,
}

impl<S: Subsystem> Happening for Stepped<S> {
    fn each(&self, show: &mut Show<'_>) {
        lock(&self.events).iter().for_each(|event| show("events", event, (self.gauge)(event)));
        lock(&self.decisions).iter().for_each(|decision| show("decisions", decision, None));
    }

    fn items(&self) -> usize {
        lock(&self.events).len() + lock(&self.decisions).len()
    }
}

impl<S: Subsystem> Driver<S> for Tap<S> {
    fn step(
        &mut self,
        step: Step,
        events: &[S::Event],
        out: &mut Decisions<S>,
    ) -> Result<(), Fault> {
        let result = self.inner.step(step, events, out);
        if !events.is_empty() || !out.items().is_empty() {
            self.timeline.add(S::NAME, step.now, || Stepped::<S> {
                events: events.to_vec().into(),
                decisions: out.items().to_vec().into(),
                gauge: self.gauge,
            });
        }
        result.inspect_err(|fault| {
            self.timeline.note(format!("{}: the policy is lost: {fault}", S::NAME))
        })
    }
}
