//! Turns a flow's traffic into shares of its resource, and a share back into limits.

use std::collections::VecDeque;

use trimtab_policy::shape::{Allowance, Class, Refusal};
use trimtab_policy::{Span, Time};

use super::admission::{Flow, Promise};
use super::profile::Profile;
use crate::abi::tt_traffic;

/// What is left to a flow that is allowed nothing.
const TRICKLE: f64 = 0.002;
/// How much of the past stays in the averages with each tick that has traffic.
const MEMORY: f64 = 0.75;
/// What is achieved is averaged over this many ticks.
const SHOWN_TICKS: usize = 10;
const MINUTE: u64 = 60;

/// Operations and bytes a second.
pub type Limits = [Option<f64>; 2];

/// Operations and bytes, each as reads and writes.
pub type Amounts = [[f64; 2]; 2];

pub fn amounts(traffic: &tt_traffic) -> Amounts {
    [traffic.ops, traffic.bytes].map(|pair| pair.map(|amount| amount as f64))
}

/// The seconds of a resource's time that they take.
pub fn cost([ops, bytes]: Amounts, profile: &Profile) -> f64 {
    let count = ops[0] + ops[1];
    if count > 0.0 {
        count * profile.cost((bytes[0] + bytes[1]) / count, ops[0] / count)
    } else {
        0.0
    }
}

pub struct Meter {
    /// Its recent requests. It starts as a small number of those that it declared.
    typical: Amounts,
    /// In seconds at its peak.
    pub credit: f64,
    /// Waiting that is yet to be told of.
    waited: Span,
    /// By second of the clock, the seconds in it that it waited.
    delays: VecDeque<(u64, f64)>,
    /// Each tick's seconds, operations, bytes and cost.
    recent: VecDeque<[f64; 4]>,
}

impl Meter {
    pub fn new(flow: &Flow) -> Self {
        let ops = [flow.read_share(), 1.0 - flow.read_share()].map(|share| share / 100.0);
        Self {
            typical: [ops, ops.map(|count| count * flow.size.0 as f64)],
            credit: flow.credit.map_or(0.0, seconds),
            waited: Span::ZERO,
            delays: VecDeque::new(),
            recent: VecDeque::new(),
        }
    }

    /// The mean size of its requests, and the share that are reads.
    fn shape(&self) -> (f64, f64) {
        let [ops, bytes] = self.typical;
        ((bytes[0] + bytes[1]) / (ops[0] + ops[1]), ops[0] / (ops[0] + ops[1]))
    }

    /// Notes a tick, and says what share of the resource the flow used in it.
    pub fn note(&mut self, flow: &Flow, done: Amounts, span: Span, profile: &Profile) -> f64 {
        let ([ops, bytes], span) = (done.map(|pair| pair[0] + pair[1]), seconds(span));
        if ops > 0.0 {
            let pairs = self.typical.as_flattened_mut().iter_mut().zip(done.as_flattened());
            pairs.for_each(|(typical, done)| *typical = *typical * MEMORY + done);
        }
        if let (Some(promise), Some(peak), Some(most)) = (flow.promise, flow.peak, flow.credit) {
            let worth = match promise {
                Promise::Iops(iops) => ops / iops as f64,
                Promise::Rate(rate) => bytes / rate.0 as f64,
            };
            // It may end a tick in debt, which is paid before the next burst.
            self.credit = (self.credit + (span - worth) / (peak - 1.0)).clamp(-1.0, seconds(most));
        }
        let cost = cost(done, profile);
        self.recent.push_front([span, ops, bytes, cost]);
        self.recent.truncate(SHOWN_TICKS);
        cost / span
    }

    /// The part of a tick that counts as waiting. BPF reports a wait when it ends, which may be many
    /// ticks after it began, so the excess is told of in the ticks that follow.
    pub fn waiting(&mut self, reported: Span, span: Span) -> f64 {
        let waited = (self.waited + reported).min(Span::secs(1));
        self.waited = waited - span;
        (seconds(waited) / seconds(span)).min(1.0)
    }

    /// Adds to the time that it has been held back.
    pub fn note_delay(&mut self, now: Time, delay: f64) {
        let second = now.0 / Span::secs(1).0;
        match self.delays.front_mut() {
            Some((latest, sum)) if *latest == second => *sum += delay,
            _ => self.delays.push_front((second, delay)),
        }
        self.delays.truncate(MINUTE as usize);
    }

    /// The seconds of the last minute for which it was.
    pub fn delay(&self, now: Time) -> f64 {
        self.delays
            .iter()
            .filter(|(second, _)| second + MINUTE > now.0 / Span::secs(1).0)
            .map(|(_, delay)| delay)
            .sum()
    }

    /// Over the last second: operations and bytes a second, and its share.
    pub fn achieved(&self) -> [f64; 3] {
        let sum = |field: usize| self.recent.iter().map(|tick| tick[field]).sum::<f64>();
        [1, 2, 3].map(|field| if self.recent.is_empty() { 0.0 } else { sum(field) / sum(0) })
    }

    /// The share that its rate costs with the requests that it really makes.
    pub fn promise(&self, flow: &Flow, profile: &Profile) -> f64 {
        let (size, reads) = self.shape();
        flow.promise.map_or(0.0, |promise| promise.per_second(size) * profile.cost(size, reads))
    }

    pub fn ceiling(&self, flow: &Flow, profile: &Profile) -> f64 {
        // A little credit does not count, or the noise in a steady flow would be spent as bursts.
        let factor = flow.peak.filter(|_| self.credit > 0.1).unwrap_or(1.0);
        let is_capped = flow.promise.is_some() && flow.class != Class::Guaranteed;
        if is_capped { self.promise(flow, profile) * factor } else { 1.0 }
    }

    /// The share that an allowance comes to within the flow's bounds, with any bound that it met.
    pub fn bound(
        &self,
        flow: &Flow,
        allowance: Allowance,
        profile: &Profile,
    ) -> (f64, Option<Refusal>) {
        let (promise, ceiling) = (self.promise(flow, profile), self.ceiling(flow, profile));
        let floor = if flow.class.is_guaranteed() { promise.min(flow.cost(profile)) } else { 0.0 };
        let least = floor.max(TRICKLE.min(ceiling));
        match allowance {
            Allowance::Promise => (promise.max(least), None),
            Allowance::Share(share) if share > ceiling => {
                (ceiling, (share > 1.05 * ceiling).then_some(Refusal::Ceiling))
            }
            Allowance::Share(share) if share < floor => {
                (least, (share < 0.95 * floor).then_some(Refusal::Floor))
            }
            Allowance::Share(share) => (share.max(least), None),
        }
    }

    pub fn limits(&self, flow: &Flow, share: f64, profile: &Profile) -> Limits {
        let part = share / self.promise(flow, profile);
        match flow.promise {
            Some(Promise::Iops(iops)) => [Some(iops as f64 * part), None],
            Some(Promise::Rate(rate)) => [None, Some(rate.0 as f64 * part)],
            None => {
                // Whichever of the two decides the cost is exact. The other bounds a change of size.
                let (size, reads) = self.shape();
                let (cost, twice) = (profile.cost(size, reads), profile.cost(2.0 * size, reads));
                let slack = if twice > 1.5 * cost { [4.0, 1.0] } else { [1.0, 2.0] };
                [Some(share / cost * slack[0]), Some(share / cost * size * slack[1])]
            }
        }
    }
}

pub fn seconds(span: Span) -> f64 {
    span.0 as f64 / 1e9
}
