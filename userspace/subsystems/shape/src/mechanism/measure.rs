//! Turns a tick's counts into events.

use std::collections::HashMap;

use trimtab_policy::Span;
use trimtab_policy::shape::{Event, Usage};
use zerocopy::FromZeros;

use super::Shaper;
use super::meter::{self, amounts, seconds};
use crate::abi::tt_traffic;

/// How much of a stranger's rate stays with each tick, and the rate under which it is forgotten.
const MEMORY: f64 = 0.9;
const FORGOTTEN: f64 = 100.0;
/// A flow that uses this much of its limit is held back by it, unless the limit is this much of the resource.
const NEARLY: f64 = 0.9;

impl Shaper {
    pub(super) fn measure(&mut self, span: Span, events: &mut Vec<Event>) {
        let reports: HashMap<u32, tt_traffic> =
            self.kernel.take_reports().into_iter().map(|traffic| (traffic.slot, traffic)).collect();
        let of = |slot: u32| reports.get(&slot).copied().unwrap_or_else(tt_traffic::new_zeroed);
        let mut tallies = self.kernel.take_tallies();
        for resource in &mut self.resources {
            let (key, profile) = (resource.key(), &resource.profile);
            let mut unshaped = meter::cost(amounts(&of(resource.slot)), profile) / seconds(span);
            for stream in &mut resource.streams {
                let traffic = of(stream.slot);
                let used = stream.meter.note(&stream.flow, amounts(&traffic), span, profile);
                let waiting = stream.meter.waiting(Span(traffic.waiting_ns), span);
                stream.dropped += traffic.dropped;
                let allowed = stream.meter.bound(&stream.flow, stream.allowance, profile).0;
                if used > 0.0 && allowed < NEARLY && stream.meter.achieved()[2] > NEARLY * allowed {
                    stream.meter.note_delay(self.ticked_at, seconds(span));
                }
                stream.tail.age(self.ticked_at);
                if used > 0.0 || waiting > 0.0 {
                    let [count, late] =
                        stream.tail.note(&self.kernel.tails.read(stream.slot as usize));
                    events.extend(stream.terms.latency.map(|_| Event::Timed {
                        flow: stream.id,
                        count,
                        late,
                    }));
                }
                let (flow, meter, is_one) =
                    (&stream.flow, &stream.meter, stream.members.len() == 1);
                let limits = meter.limits(flow, allowed, profile);
                let mut escaped = 0.0;
                for member in &mut stream.members {
                    let Some(line) = &mut member.io_max else { continue };
                    let own = tallies.remove(&(key, member.cgroup.id));
                    let done = if is_one {
                        amounts(&traffic)
                    } else {
                        own.as_ref().map(amounts).unwrap_or_default()
                    };
                    let share = meter::cost(done, profile) / seconds(span);
                    line.note(done, seconds(span), limits.map(|limit| Some(limit? * member.part)));
                    member.used = (member.used + share) / 2.0;
                    escaped += if line.obstacle.is_some() { share } else { 0.0 };
                }
                unshaped += escaped;
                let used = (used - escaped).max(0.0);
                if (used > 0.0 || waiting > 0.0) && !(is_one && escaped > 0.0) {
                    let (promise, ceiling) =
                        (meter.promise(flow, profile), meter.ceiling(flow, profile));
                    events.push(Event::Usage(Usage {
                        flow: stream.id,
                        used,
                        promise,
                        ceiling,
                        waiting,
                    }));
                }
            }
            resource.strangers.retain(|_, rate| {
                *rate *= MEMORY;
                *rate > FORGOTTEN
            });
            for ((_, cgroup), traffic) in tallies.extract_if(|(resource, _), _| *resource == key) {
                let rate = (traffic.bytes[0] + traffic.bytes[1]) as f64 / seconds(span);
                *resource.strangers.entry(cgroup).or_default() += (1.0 - MEMORY) * rate;
            }
            resource.unshaped = (resource.unshaped + unshaped) / 2.0;
            if resource.unshaped < 1e-4 {
                resource.unshaped = 0.0;
            }
            events.push(Event::Tick(resource.id, resource.unshaped));
        }
    }
}
