//! One resource on a virtual clock, for testing shape policies without a kernel.
//!
//! Flows are admitted, bounded and given credit as on the host. When they ask for more than the
//! resource has, each gets a part in proportion to what its limit lets through.
//!
//! It leaves out requests and packets: traffic is smooth, and what is not served in a tick is lost,
//! not queued. So it has none of io.max's bursts and rounding, no drops and no noise, and a change in
//! what a flow's requests cost shows at once, where the host takes some ticks to learn it.

use std::collections::BTreeMap;

use super::{
    Allowance, Class, Decision, Event, Flow, FlowId, Reason, Refusal, ResourceId, Shape, Usage,
};
use crate::stepper::{Host, Stepper, transcript};
use crate::{Policy, Span, Time};

const TICK: Span = Span::millis(100);
const RESOURCE: ResourceId = ResourceId(0);
/// What is left to a flow that is allowed nothing.
const TRICKLE: f64 = 0.002;

/// What a flow would do if it had no limit. The default is to take all that it can.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Load {
    /// The share of the resource that it would use.
    pub offered: f64,
    /// How many times as much its requests cost as those that it declared; by default 1.
    pub cost: f64,
    /// It waits all the time even on an idle resource, as one with a single request out does.
    pub serial: bool,
}

impl Default for Load {
    fn default() -> Self {
        Self { offered: f64::INFINITY, cost: 1.0, serial: false }
    }
}

/// How a flow stands, and how it fared in the last run.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The share that it used, on average.
    pub used: f64,
    /// The share that it may use now.
    pub allowed: f64,
    /// The policy's reason for that.
    pub reason: Reason,
}

struct Stream {
    class: Class,
    admitted: f64,
    load: Load,
    /// How many times its rate it may have; and its credit and the most of that, in seconds at that peak.
    peak: f64,
    credit: f64,
    full_credit: f64,
    allowance: Allowance,
    reason: Reason,
    /// Summed over the ticks of this run.
    used: f64,
}

fn seconds(span: Span) -> f64 {
    span.0 as f64 / 1e9
}

impl Stream {
    fn promise(&self) -> f64 {
        self.admitted * self.load.cost
    }

    fn ceiling(&self) -> f64 {
        match () {
            () if self.admitted == 0.0 || self.class == Class::Guaranteed => 1.0,
            () if self.credit > 0.1 => self.promise() * self.peak,
            () => self.promise(),
        }
    }

    /// The share that its allowance comes to, with any bound that it misses by over a twentieth.
    fn bound(&self) -> (f64, Option<Refusal>) {
        let (promise, ceiling) = (self.promise(), self.ceiling());
        let floor = if self.class.is_guaranteed() { promise.min(self.admitted) } else { 0.0 };
        let least = floor.max(TRICKLE.min(ceiling));
        match self.allowance {
            Allowance::Promise => (promise.max(least), None),
            Allowance::Share(share) if share > ceiling => {
                (ceiling, (share > 1.05 * ceiling).then_some(Refusal::Ceiling))
            }
            Allowance::Share(share) => {
                (share.max(least), (share < 0.95 * floor).then_some(Refusal::Floor))
            }
        }
    }

    fn let_through(&self) -> f64 {
        self.load.offered.min(self.bound().0)
    }
}

#[derive(Default)]
struct Resource {
    streams: BTreeMap<FlowId, Stream>,
    capacity: f64,
    /// What traffic of no flow offers, and the host's running average of what it gets.
    unshaped: f64,
    lately_unshaped: f64,
    ticked_at: Time,
    /// In this run.
    ticks: u32,
}

impl Resource {
    fn tick(&mut self, events: &mut Vec<Event>) {
        self.ticks += 1;
        let asked = self.unshaped + self.streams.values().map(Stream::let_through).sum::<f64>();
        // Shares that are meant to fill it exactly may sum to a hair more.
        let crowded = asked > self.capacity + 1e-9;
        let served = if crowded { self.capacity / asked } else { 1.0 };
        for (&flow, stream) in &mut self.streams {
            let (used, promise) = (stream.let_through() * served, stream.promise());
            stream.used += used;
            if stream.class == Class::Burst {
                let earned = seconds(TICK) * (1.0 - used / promise) / (stream.peak - 1.0);
                stream.credit = (stream.credit + earned).clamp(-1.0, stream.full_credit);
            }
            if stream.load.offered > 0.0 {
                // With no queue, it waits only while its own requests are served.
                let waiting = if crowded || stream.load.serial {
                    1.0
                } else {
                    (used / self.capacity).min(1.0)
                };
                let ceiling = stream.ceiling();
                events.push(Event::Usage(Usage { flow, used, promise, ceiling, waiting }));
            }
        }
        let average = (self.lately_unshaped + self.unshaped * served) / 2.0;
        self.lately_unshaped = if average < 1e-4 { 0.0 } else { average };
        // The host knows a resource only by its flows.
        if !self.streams.is_empty() {
            events.push(Event::Tick(RESOURCE, self.lately_unshaped));
        }
    }
}

impl Host<Shape> for Resource {
    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        if self.ticked_at + TICK <= now {
            self.ticked_at = now;
            self.tick(events);
        }
        self.ticked_at + TICK
    }

    fn take(&mut self, _now: Time, decision: &Decision, events: &mut Vec<Event>) {
        let Decision::Allow(id, allowance, reason) = *decision;
        let is_number = !matches!(allowance, Allowance::Share(share) if share.is_nan());
        let Some(stream) = self.streams.get_mut(&id).filter(|_| is_number) else {
            return events.push(Event::Refused(id, Refusal::Unknown));
        };
        (stream.allowance, stream.reason) = (allowance, reason);
        events.extend(stream.bound().1.map(|refusal| Event::Refused(id, refusal)));
    }
}

/// Runs one policy over the flows of one resource. The first run begins with the briefing.
///
/// Every amount is a share of the capacity in the resource's profile. Traffic is smooth, with no
/// bursts, drops or noise. A method that is given a flow which is not there panics.
pub struct Bench {
    stepper: Stepper<Shape>,
    resource: Resource,
    last_id: u64,
}

impl Bench {
    /// Starts a policy on a resource that is as good as its profile.
    pub fn new<P: Policy<Subsystem = Shape>>(params: P::Params) -> Self {
        let resource = Resource { capacity: 1.0, ..Resource::default() };
        Self { stepper: Stepper::new::<P>(params), resource, last_id: 0 }
    }

    /// Sets what the resource can really do. The policy is not told.
    pub fn set_capacity(&mut self, share: f64) {
        self.resource.capacity = share;
    }

    /// Sets what traffic that belongs to no flow offers.
    pub fn set_unshaped(&mut self, share: f64) {
        self.resource.unshaped = share;
    }

    /// Adds a flow with the default load. An opportunistic one may have a rate of 0, which is none.
    /// A burst flow may have twice its rate for a minute. Panics if the host would not admit it.
    pub fn add(&mut self, class: Class, rate: f64) -> FlowId {
        match class {
            Class::Burst => self.add_burst(rate, 2.0, Span::secs(60)),
            _ => self.admit(class, rate, 1.0, Span::ZERO),
        }
    }

    /// Adds a burst flow that may have `peak` times its rate for as long as `credit`.
    pub fn add_burst(&mut self, rate: f64, peak: f64, credit: Span) -> FlowId {
        assert!(peak > 1.0, "a peak of {peak} is no burst; choose one over 1");
        self.admit(Class::Burst, rate, peak, credit)
    }

    fn admit(&mut self, class: Class, admitted: f64, peak: f64, credit: Span) -> FlowId {
        let has_rate = admitted > 0.0 || (admitted == 0.0 && class == Class::Opportunistic);
        assert!(has_rate, "a flow of the class {class:?} cannot have a rate of {admitted}");
        let all = self.resource.streams.values().map(|it| (it.class, it.admitted));
        let (held, others): (Vec<_>, Vec<_>) =
            all.chain([(class, admitted)]).partition(|(class, _)| class.is_guaranteed());
        // The others must each fit beside the guarantees, but may overbook one another.
        let needed = held.iter().map(|(_, rate)| rate).sum::<f64>()
            + others.iter().map(|(_, rate)| *rate).fold(0.0, f64::max);
        assert!(needed <= 1.0 + 1e-9, "the flow is refused: the rates would take {needed} of 1");

        let (allowance, reason) = match class.is_guaranteed() {
            true => (Allowance::Promise, Reason::Promised),
            false => (Allowance::Share(0.0), Reason::Spare),
        };
        let (load, credit) = (Load::default(), seconds(credit));
        let stream = Stream {
            class,
            admitted,
            load,
            peak,
            credit,
            full_credit: credit,
            allowance,
            reason,
            used: 0.0,
        };
        self.last_id += 1;
        let (id, allowed) = (FlowId(self.last_id), stream.bound().0);
        self.stepper.pending.push(Event::Flow(Flow {
            id,
            resource: RESOURCE,
            class,
            admitted,
            allowed,
        }));
        self.resource.streams.insert(id, stream);
        id
    }

    /// Takes a flow away.
    pub fn remove(&mut self, id: FlowId) {
        self.resource.streams.remove(&id).expect("no such flow");
        self.stepper.pending.push(Event::Gone(id));
    }

    /// A flow's load, to change between runs.
    pub fn load(&mut self, id: FlowId) -> &mut Load {
        &mut self.resource.streams.get_mut(&id).expect("no such flow").load
    }

    /// Advances the clock. Traffic is served at each 100 ms.
    pub fn run(&mut self, span: Span) {
        self.resource.ticks = 0;
        self.resource.streams.values_mut().for_each(|stream| stream.used = 0.0);
        self.stepper.run(&mut self.resource, span);
    }

    /// How a flow stands after the last run.
    pub fn outcome(&self, id: FlowId) -> Outcome {
        let stream = self.resource.streams.get(&id).expect("no such flow");
        let used = stream.used / f64::from(self.resource.ticks.max(1));
        Outcome { used, allowed: stream.bound().0, reason: stream.reason }
    }

    transcript!(Event::Refused(_, refusal) => refusal);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stepper::tests::Mute;

    fn bench() -> Bench {
        Bench::new::<Mute<Shape>>(())
    }

    fn allow(bench: &mut Bench, id: FlowId, share: f64) -> Vec<Refusal> {
        let decision = Decision::Allow(id, Allowance::Share(share), Reason::Spare);
        bench.stepper.say(&mut bench.resource, decision);
        bench.refusals()
    }

    fn percent(bench: &Bench, id: FlowId) -> f64 {
        (bench.outcome(id).used * 100.0).round()
    }

    #[test]
    fn a_share_out_of_bounds_is_refused_and_gets_the_nearest() {
        let mut bench = bench();
        let (held, spare) = (bench.add(Class::Reserved, 0.5), bench.add(Class::Opportunistic, 0.0));
        for (id, share, refusal, allowed) in [
            (held, 0.1, Some(Refusal::Floor), 0.5),
            (held, 0.49, None, 0.5),
            (held, 0.51, None, 0.5),
            (held, 0.9, Some(Refusal::Ceiling), 0.5),
            (spare, 0.0, None, TRICKLE),
            (spare, -1.0, Some(Refusal::Floor), TRICKLE),
            (spare, f64::INFINITY, Some(Refusal::Ceiling), 1.0),
            (spare, f64::NAN, Some(Refusal::Unknown), 1.0),
        ] {
            assert_eq!(allow(&mut bench, id, share), refusal.as_slice(), "{share}");
            assert_eq!(bench.outcome(id).allowed, allowed, "{share}");
        }
        bench.remove(spare);
        assert_eq!(allow(&mut bench, spare, 0.1), [Refusal::Unknown]);
    }

    #[test]
    fn a_burst_ends_with_its_credit_and_idleness_earns_more() {
        let mut bench = bench();
        let id = bench.add_burst(0.1, 3.0, Span::secs(2));
        allow(&mut bench, id, 0.3);
        let used = [(1.0, 1), (1.0, 1), (1.0, 1), (0.0, 4), (1.0, 1)].map(|(offered, seconds)| {
            bench.load(id).offered = offered;
            bench.run(Span::secs(seconds));
            percent(&bench, id)
        });
        assert!(matches!(used, [30.0, 28.0..=30.0, 10.0, 0.0, 30.0]), "{used:?}");
    }

    #[test]
    fn traffic_of_no_flow_crowds_a_promise_and_is_told_of() {
        let mut bench = bench();
        let id = bench.add(Class::Reserved, 0.5);
        bench.set_unshaped(1.5);
        bench.run(TICK);
        let usage = Usage { flow: id, used: 0.25, promise: 0.5, ceiling: 0.5, waiting: 1.0 };
        assert_eq!(bench.heard()[1..], [Event::Usage(usage), Event::Tick(RESOURCE, 0.375)]);
    }

    #[test]
    #[should_panic(expected = "the flow is refused")]
    fn a_promise_that_does_not_fit_is_not_admitted() {
        let mut bench = bench();
        bench.add(Class::OnDemand, 0.5);
        bench.add(Class::Reserved, 0.6);
    }
}
