//! Expects a call where the last ones came at a steady period, or soon after another service's.
//!
//! Each rule is scored at every chance, whether or not it is acted on, and is acted on only while it
//! would have been right. So a service that is called at random is left alone.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use trimtab_policy::warm::{Event, LONGEST_WAIT, TargetId, Warm};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

params! {
    /// See the module.
    pub struct Params {
        /// The longest time between two calls of a chain.
        chain: Span = Span::secs(2) => Span::millis(10)..=Span::secs(30),
        /// How long before a call a service should be ready.
        margin: Span = Span::millis(200) => Span::ZERO..=Span::secs(10),
    }
}

const KEPT: usize = 8;
/// How often a period must have come true before it is trusted.
const PERIOD_HITS: usize = 2;
/// The same for a chain. Among many pairs of services, some follow each other twice by chance.
const CHAIN_HITS: usize = 3;
/// Of the calls before one, only the last so many can have led to it.
const CAUSES: usize = 32;
const MOST_SEQUELS: usize = 16;
/// Until it is known.
const WARMING: Span = Span::millis(300);

fn remember<T>(list: &mut VecDeque<T>, item: T, most: usize) {
    list.truncate(most - 1);
    list.push_front(item);
}

fn median(spans: &VecDeque<Span>) -> Option<Span> {
    let mut sorted = Vec::from(spans.clone());
    sorted.sort_unstable();
    sorted.get(sorted.len() / 2).copied()
}

/// How a rule's last chances came out, the newest first. One that came true has its figure.
#[derive(Default)]
struct Score(VecDeque<Option<Span>>);

impl Score {
    fn hits(&self) -> impl Iterator<Item = Span> {
        self.0.iter().flatten().copied()
    }

    /// The least and the greatest figure, if the rule is to be trusted. That takes so many hits.
    fn range(&self, needed: usize) -> Option<(Span, Span)> {
        let (hits, lately) = (self.hits().count(), self.0.iter().take(2).any(Option::is_some));
        let is_trusted = hits >= needed && 4 * hits >= 3 * self.0.len() && lately;
        self.hits().min().zip(self.hits().max()).filter(|_| is_trusted)
    }
}

#[derive(Default)]
struct Service {
    called_at: Option<Time>,
    gaps: VecDeque<Span>,
    /// With how far each gap was from the period.
    period: Score,
    /// Those that have been called soon after it, with how soon.
    sequels: BTreeMap<TargetId, Score>,
    warming: VecDeque<Span>,
}

/// See the module.
pub struct Freshen {
    params: Params,
    services: BTreeMap<TargetId, Service>,
    recent: VecDeque<(TargetId, Time)>,
    /// When to warm whom, and until when to wait.
    plans: BTreeSet<(Time, TargetId, Time)>,
}

impl Freshen {
    /// Unless the wait would be much of the time between its calls, and so be no guess at all.
    fn plan(&mut self, id: TargetId, earliest: Time, latest: Time) {
        let Some(service) = self.services.get(&id) else { return };
        let lead = service.warming.iter().max().map_or(WARMING, |it| *it + Span(it.0 / 2));
        let start = Time(earliest.0.saturating_sub((lead + self.params.margin).0));
        if median(&service.gaps).is_some_and(|gap| (latest - earliest) * 3 < gap) {
            self.plans.insert((start, id, latest));
        }
    }

    /// It has followed each call that came since its own last, if that was not too long ago.
    fn learn_causes(&mut self, id: TargetId, at: Time, before: Option<Time>) {
        let is_near =
            |it: &&(TargetId, Time)| at - it.1 <= self.params.chain && Some(it.1) > before;
        for (cause, since) in self.recent.iter().take_while(is_near) {
            let Some(service) = self.services.get_mut(cause) else { continue };
            if service.called_at != Some(*since) {
                continue;
            }
            if service.sequels.len() < MOST_SEQUELS || service.sequels.contains_key(&id) {
                let score = service.sequels.entry(id).or_default();
                score.0.pop_front();
                score.0.push_front(Some(at - *since));
            }
        }
        remember(&mut self.recent, (id, at), CAUSES);
    }

    fn hear_call(&mut self, id: TargetId, at: Time) {
        let Some(service) = self.services.get_mut(&id) else { return };
        let before = service.called_at.replace(at);
        if let Some(gap) = before.map(|before| at - before) {
            if let Some(period) = median(&service.gaps) {
                let error = Span(gap.0.abs_diff(period.0));
                let is_hit = error <= Span(period.0 / 20).min(Span(LONGEST_WAIT.0 / 8));
                remember(&mut service.period.0, is_hit.then_some(error), KEPT);
            }
            remember(&mut service.gaps, gap, KEPT);
        }
        let mut expected = Vec::new();
        if let Some((period, (_, error))) =
            median(&service.gaps).zip(service.period.range(PERIOD_HITS))
        {
            expected.push((id, period - error * 2, period + error * 2));
        }
        service.sequels.retain(|_, score| score.0.iter().take(3).any(Option::is_some));
        for (sequel, score) in &mut service.sequels {
            let delays =
                score.range(CHAIN_HITS).map(|(least, most)| (*sequel, Span(least.0 / 2), most * 2));
            expected.extend(delays);
            // It counts as wrong until it comes true.
            remember(&mut score.0, None, KEPT);
        }
        self.plans.retain(|plan| plan.1 != id);
        for (whom, least, most) in expected {
            self.plan(whom, at + least, at + most + Span::millis(250));
        }
        self.learn_causes(id, at, before);
    }
}

impl Policy for Freshen {
    type Subsystem = Warm;
    type Params = Params;
    const NAME: &str = "freshen";
    const PURPOSE: &str =
        "Learns periods and chains of calls, and warms a service just before its next.";

    fn new(params: Params, _seed: u64) -> Self {
        let (services, recent, plans) = Default::default();
        Self { params, services, recent, plans }
    }

    fn event(&mut self, _now: Time, event: &Event, _out: &mut Decisions<Warm>) {
        match *event {
            Event::Target(id) => _ = self.services.entry(id).or_default(),
            Event::Gone(id) => _ = self.services.remove(&id),
            Event::Called(id, at) => self.hear_call(id, at),
            Event::Warmed(id, took) => {
                self.services.entry(id).and_modify(|it| remember(&mut it.warming, took, KEPT));
            }
            _ => {}
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Warm>) {
        while let Some((start, id, latest)) = self.plans.first().copied() {
            if now < start {
                return out.wake_at(start);
            }
            self.plans.pop_first();
            let Some(service) = self.services.get(&id).filter(|_| now < latest) else { continue };
            out.expect(id, (latest - now).min(LONGEST_WAIT));
            // Once it is warm, its own call comes too late to warm those that follow it.
            if service.period.range(PERIOD_HITS).is_some() {
                for (sequel, score) in &service.sequels {
                    let known =
                        score.range(CHAIN_HITS).filter(|_| self.services.contains_key(sequel));
                    let Some((_, most)) = known else { continue };
                    out.expect(*sequel, (latest - now + most * 2).min(LONGEST_WAIT));
                }
            }
        }
    }
}

/// For a platform that says what is coming.
pub struct OnRequest;

impl Policy for OnRequest {
    type Subsystem = Warm;
    type Params = ();
    const NAME: &str = "on-request";
    const PURPOSE: &str = "Never guesses, so that only `trimtab warm` warms a service.";

    fn new(_params: (), _seed: u64) -> Self {
        Self
    }

    fn event(&mut self, _now: Time, _event: &Event, _out: &mut Decisions<Warm>) {}
}
