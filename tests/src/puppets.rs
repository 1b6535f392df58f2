//! Policies that misbehave on request, for `trimtab-testbed`.

use std::collections::BTreeSet;

use trimtab_policy::limits::{self, MemberId, Reason};
use trimtab_policy::memtier::{self, Batches};
use trimtab_policy::shape::{self, Allowance, FlowId};
use trimtab_policy::{Bytes, CpuId, Cpus, Decisions, Policy, Span, Time, params};
use trimtab_policy::{place, steer, wake, warm};

params! {
    pub struct Params {
        /// What to do: one of the names in its `decide`.
        act: String = String::new(),
    }
}

pub struct Limits {
    act: String,
    members: BTreeSet<MemberId>,
    round: u64,
    next_round: Time,
}

impl Policy for Limits {
    type Subsystem = limits::Limits;
    type Params = Params;
    const NAME: &str = "puppet";
    const PURPOSE: &str = "Misbehaves, for tests.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { act: params.act, members: BTreeSet::new(), round: 0, next_round: Time(0) }
    }

    fn event(&mut self, _now: Time, event: &limits::Event, _out: &mut Decisions<limits::Limits>) {
        if let limits::Event::Member(member) = event {
            self.members.insert(member.id);
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<limits::Limits>) {
        if self.next_round <= now {
            (self.round, self.next_round) = (self.round + 1, now + Span::millis(10));
            match (self.act.as_str(), self.round) {
                ("panic", 2..) => panic!("on request"),
                ("hang", 2..) => loop {
                    std::thread::park();
                },
                // Each in turn is to have everything and the others nothing, with a refill each time.
                ("flap", round) => {
                    for (index, member) in (0..).zip(&self.members) {
                        let all = if (index + round) % 2 == 0 { u64::MAX } else { 0 };
                        out.cpu(*member, Cpus(all), Reason::Demand);
                        out.memory(*member, Bytes(all), Reason::Demand);
                        out.memory(*member, Bytes(all.max(2 << 20)), Reason::Demand);
                    }
                    out.cpu(MemberId(1), Cpus(0), Reason::Demand);
                }
                _ => {}
            }
        }
        out.wake_at(self.next_round);
    }
}

pub struct Memtier {
    act: String,
    segments: BTreeSet<memtier::SegmentId>,
    next_round: Time,
}

impl Policy for Memtier {
    type Subsystem = memtier::Memtier;
    type Params = Params;
    const NAME: &str = "puppet";
    const PURPOSE: &str = "Misbehaves, for tests.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { act: params.act, segments: BTreeSet::new(), next_round: Time(0) }
    }

    fn event(
        &mut self,
        _now: Time,
        event: &memtier::Event,
        _out: &mut Decisions<memtier::Memtier>,
    ) {
        match event {
            memtier::Event::Segment(segment) => _ = self.segments.insert(segment.id),
            memtier::Event::Scanned { .. } => assert!(self.act != "panic", "on request"),
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<memtier::Memtier>) {
        if self.next_round <= now && self.act == "demote" {
            self.segments.iter().for_each(|id| out.place(*id, Batches(u64::MAX), Batches(0)));
            self.next_round = now + Span::millis(300);
        }
        out.wake_at(self.next_round.max(now + Span::millis(10)));
    }
}

/// Asks for the whole CPU, and moves an interrupt that is none of its business.
pub struct Wake;

impl Policy for Wake {
    type Subsystem = wake::Wake;
    type Params = ();
    const NAME: &str = "puppet";
    const PURPOSE: &str = "Misbehaves, for tests.";

    fn new(_params: (), _seed: u64) -> Self {
        Self
    }

    fn event(&mut self, _now: Time, event: &wake::Event, out: &mut Decisions<wake::Wake>) {
        if let wake::Event::Cpus(_) = event {
            let all = Span::millis(1);
            out.plan(wake::Plan { slice: all, budget: all, period: all, ..Default::default() });
            out.steer(wake::Irq(0), CpuId(0));
        }
    }
}

/// Gives every backend nothing, and then makes each mistake that a plan can have.
pub struct Steer(steer::Plan);

impl Policy for Steer {
    type Subsystem = steer::Steer;
    type Params = ();
    const NAME: &str = "puppet";
    const PURPOSE: &str = "Misbehaves, for tests.";

    fn new(_params: (), _seed: u64) -> Self {
        Self(steer::Plan::default())
    }

    fn event(&mut self, _now: Time, event: &steer::Event, out: &mut Decisions<steer::Steer>) {
        if let steer::Event::Backend(service, backend) = *event {
            self.0.weights.push((backend, 0));
            out.plan(service, self.0.clone());
            out.plan(steer::ServiceId(0), self.0.clone());
            out.plan(
                service,
                steer::Plan { weights: vec![(backend, u32::MAX)], ..Default::default() },
            );
        }
    }
}

/// Gives each flow too much and then nothing, and panics a second later.
pub struct Shape(u32);

impl Policy for Shape {
    type Subsystem = shape::Shape;
    type Params = ();
    const NAME: &str = "puppet";
    const PURPOSE: &str = "Misbehaves, for tests.";

    fn new(_params: (), _seed: u64) -> Self {
        Self(0)
    }

    fn event(&mut self, _now: Time, event: &shape::Event, out: &mut Decisions<shape::Shape>) {
        self.0 += u32::from(matches!(event, shape::Event::Tick(..)));
        assert!(self.0 < 10, "on request");
        if let shape::Event::Flow(flow) = event {
            for (id, share) in
                [(flow.id, 9.0), (flow.id, -1.0), (flow.id, f64::NAN), (FlowId(0), 0.5)]
            {
                out.allow(id, Allowance::Share(share), shape::Reason::Spare);
            }
        }
    }
}

/// Expects a call that never comes, again and again, and makes each mistake that a guess can have.
pub struct Warm(Vec<warm::TargetId>, Time);

impl Policy for Warm {
    type Subsystem = warm::Warm;
    type Params = ();
    const NAME: &str = "puppet";
    const PURPOSE: &str = "Misbehaves, for tests.";

    fn new(_params: (), _seed: u64) -> Self {
        Self(vec![warm::TargetId(0)], Time(0))
    }

    fn event(&mut self, _now: Time, event: &warm::Event, _out: &mut Decisions<warm::Warm>) {
        if let warm::Event::Target(id) = event {
            self.0.push(*id);
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<warm::Warm>) {
        if self.1 <= now {
            self.1 = now + Span::millis(300);
            for (id, millis) in self.0.iter().flat_map(|id| [(*id, 1 << 20), (*id, 200)]) {
                out.expect(id, Span::millis(millis));
            }
        }
        out.wake_at(self.1);
    }
}

/// Asks for what cannot be, and panics when it is refused.
pub struct Place;

impl Policy for Place {
    type Subsystem = place::Place;
    type Params = ();
    const NAME: &str = "puppet";
    const PURPOSE: &str = "Misbehaves, for tests.";

    fn new(_params: (), _seed: u64) -> Self {
        Self
    }

    fn event(&mut self, _now: Time, event: &place::Event, out: &mut Decisions<place::Place>) {
        assert!(!matches!(event, place::Event::Refused(..)), "it is refused");
        if let place::Event::Demand(id, _) = event {
            out.place(*id, place::Nodes(u64::MAX));
            out.place(place::WorkloadId(0), place::Nodes(1));
        }
    }
}
