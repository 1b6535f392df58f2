//! Services and their calls on a virtual clock, for testing warm policies without a kernel.
//!
//! It checks and counts guesses as the host does. Warming takes 100 ms.

use std::collections::BTreeSet;

use super::{Credit, Decision, Event, Refusal, TargetId, Warm};
use crate::stepper::{Host, Stepper, transcript};
use crate::{Policy, Span, Time};

const WARMING: Span = Span::millis(100);

/// How a target has fared.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Service {
    /// The calls that found it ready.
    pub warm: u64,
    /// The others.
    pub cold: u64,
    /// The wrong guesses.
    pub missed: u64,
    /// From when it is ready, and until when.
    expected: Option<(Time, Time)>,
    is_warming: bool,
    credit: Credit,
}

#[derive(Default)]
struct Model {
    services: Vec<Service>,
    calls: BTreeSet<(Time, TargetId)>,
}

impl Host<Warm> for Model {
    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        while let Some((at, id)) = self.calls.first().copied().filter(|(at, _)| *at <= now) {
            self.calls.pop_first();
            let service = &mut self.services[id.0 as usize];
            let expected = service.expected.take().inspect(|_| service.credit.note(true, now));
            let is_ready = expected.is_some_and(|(ready, _)| ready <= at);
            *if is_ready { &mut service.warm } else { &mut service.cold } += 1;
            events.push(Event::Called(id, at));
        }
        let mut due = self.calls.first().map_or(now + Span::secs(3600), |(at, _)| *at);
        for (id, service) in (0..).map(TargetId).zip(&mut self.services) {
            let Some((ready, until)) = service.expected else { continue };
            if ready <= now && std::mem::take(&mut service.is_warming) {
                events.push(Event::Warmed(id, WARMING));
            }
            if until <= now {
                (service.expected, service.missed) = (None, service.missed + 1);
                service.credit.note(false, now);
                events.push(Event::Missed(id));
            }
            due = [ready, until].into_iter().filter(|at| *at > now).fold(due, Time::min);
        }
        due
    }

    fn take(
        &mut self,
        now: Time,
        &Decision::Expect(id, within): &Decision,
        events: &mut Vec<Event>,
    ) {
        let Some(service) = self.services.get_mut(id.0 as usize) else {
            return events.push(Event::Refused(id, Refusal::Unknown));
        };
        match service.credit.refusal(within, now) {
            Some(refusal) => events.push(Event::Refused(id, refusal)),
            None if service.expected.is_some() => {}
            None => {
                (service.expected, service.is_warming) = (Some((now + WARMING, now + within)), true)
            }
        }
    }
}

/// See the module.
pub struct Bench {
    stepper: Stepper<Warm>,
    model: Model,
}

impl Bench {
    /// With no target yet. Its clock starts at zero.
    pub fn new<P: Policy<Subsystem = Warm>>(params: P::Params) -> Self {
        Self { stepper: Stepper::new::<P>(params), model: Model::default() }
    }

    /// Adds a target that is called at these times.
    pub fn add(&mut self, calls: impl IntoIterator<Item = Time>) -> TargetId {
        let id = TargetId(self.model.services.len() as u64);
        self.model.services.push(Service::default());
        self.model.calls.extend(calls.into_iter().map(|at| (at, id)));
        self.stepper.pending.push(Event::Target(id));
        id
    }

    /// How one has fared so far.
    pub fn service(&self, id: TargetId) -> &Service {
        &self.model.services[id.0 as usize]
    }

    /// Lets time pass.
    pub fn run(&mut self, span: Span) {
        self.stepper.run(&mut self.model, span);
    }

    transcript!(Event::Refused(_, refusal) => refusal);
}
