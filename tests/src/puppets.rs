//! Policies that misbehave on request, for `trimtab-testbed`.

use std::collections::BTreeSet;

use trimtab_policy::limits::{self, MemberId, Reason};
use trimtab_policy::memtier::{self, Batches};
use trimtab_policy::{Bytes, Cpus, Decisions, Policy, Span, Time, params};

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
