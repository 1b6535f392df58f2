//! Arcus: keeps promises by reshaping the other flows, and lends out what is left idle.
//!
//! A flow with a rate is always allowed that rate, so it never has to ask for it back. What changes
//! is how much is kept clear for it. The profile is only a first guess at the capacity: the estimate
//! falls while a promise is being broken, and creeps back afterwards.

mod caution;
mod watch;

use std::collections::{BTreeMap, BTreeSet};

use trimtab_policy::limits::Split;
use trimtab_policy::shape::{Allowance, Class, Event, FlowId, Reason, ResourceId, Shape};
use trimtab_policy::{Decisions, Policy, Span, Time, params};

use caution::Caution;
use watch::{Verdict, Watch};

params! {
    /// See the module.
    pub struct Params {
        /// The percentage of a resource's capacity to fill. The rest keeps its queue short.
        target: u32 = 98 => 10..=100,
        /// How long an on-demand flow keeps its commitment while it is idle.
        linger: Span = Span::secs(2) => Span::millis(200)..=Span::secs(3600),
    }
}

/// [`Split`] works in whole numbers.
const WHOLE: f64 = 1e9;
/// How far the estimate of the capacity creeps back in a tick.
const RECOVERY: f64 = 0.001;

#[derive(Default)]
struct Resource {
    flows: BTreeMap<FlowId, Watch>,
    /// The on-demand flows that have been given their rates.
    committed: BTreeSet<FlowId>,
    /// How much less than its profile it is taken to have.
    shortfall: f64,
    /// What that was before the present violation.
    before: Option<f64>,
    caution: Caution,
    said: BTreeMap<FlowId, (Allowance, Reason)>,
}

/// See the module.
pub struct Arcus {
    params: Params,
    resources: BTreeMap<ResourceId, Resource>,
    places: BTreeMap<FlowId, ResourceId>,
}

impl Resource {
    fn is_promised(&self, watch: &Watch) -> bool {
        watch.flow.class.is_guaranteed() || self.committed.contains(&watch.flow.id)
    }

    fn commit(&mut self, now: Time, linger: Span) {
        let is_active = |watch: &Watch| watch.active_at.is_some_and(|at| now - at < linger);
        self.committed.retain(|id| self.flows.get(id).is_some_and(is_active));
        let promised = self.flows.values().filter(|watch| self.is_promised(watch));
        let mut left = 1.0 - promised.map(|watch| watch.flow.admitted).sum::<f64>();
        for watch in self.flows.values_mut().filter(|watch| watch.flow.class == Class::OnDemand) {
            if is_active(watch)
                && watch.flow.admitted <= left + 1e-9
                && self.committed.insert(watch.flow.id)
            {
                left -= watch.flow.admitted;
                watch.verdict = Verdict::Trying(0);
            }
        }
    }

    /// `spare` is what would be left with no shortfall.
    fn estimate(&mut self, now: Time, spare: f64) {
        let violated = |watch: &Watch| watch.verdict == Verdict::Violated;
        let left = spare - self.shortfall;
        if !self.flows.values().any(|watch| violated(watch) && self.is_promised(watch)) {
            (self.shortfall, self.before) = ((self.shortfall - RECOVERY).max(0.0), None);
        } else if left > -0.1 {
            // It goes on for a few ticks past nothing, in which the flow's average catches up.
            self.before.get_or_insert(self.shortfall);
            self.shortfall += (left / 8.0).max(0.02);
        } else if let Some(before) = self.before.take() {
            // With the others silenced it is still short, so they are not the cause.
            self.shortfall = before;
            self.flows
                .values_mut()
                .filter(|watch| violated(watch))
                .for_each(|watch| watch.excuse(now));
        }
    }

    fn tick(&mut self, now: Time, room: f64, params: &Params, out: &mut Decisions<Shape>) {
        self.flows.values_mut().for_each(|watch| watch.end_tick(now));
        self.commit(now, params.linger);
        let kept = |watch: &Watch| match self.is_promised(watch) {
            true => watch.need().min(watch.flow.admitted),
            false => 0.0,
        };
        let kept: Vec<f64> = self.flows.values().map(kept).collect();
        let spare = room - kept.iter().sum::<f64>();
        self.estimate(now, spare);
        self.caution.end_tick(now, spare - self.shortfall);

        let mut split =
            Split::new(((spare - self.shortfall - self.caution.held) * WHOLE) as u64, kept.len());
        let rounds: [fn(&Watch, bool) -> f64; 3] = [
            // Promises that cost more than they were admitted for.
            |watch, promised| match promised {
                true if watch.is_oversize() => watch.appetite().min(watch.promise),
                true => watch.need(),
                false => 0.0,
            },
            |watch, promised| match watch.flow.class {
                Class::Opportunistic => watch.appetite().min(watch.most()),
                _ if promised && watch.verdict != Verdict::Met => 0.0,
                _ => watch.appetite().min(watch.most()),
            },
            |watch, _| if watch.shares_spare() { watch.most() } else { 0.0 },
        ];
        for wish in rounds {
            let wishes = self
                .flows
                .values()
                .map(|watch| (wish(watch, self.is_promised(watch)), watch.weight));
            let claim = |((wish, weight), kept): ((f64, u32), &f64)| {
                (((wish - kept) * WHOLE) as u64, weight.into())
            };
            split.raise_by_weight(wishes.zip(&kept).map(claim));
        }

        let given = kept.iter().zip(split.given()).map(|(kept, more)| kept + *more as f64 / WHOLE);
        let verdicts: Vec<_> = self
            .flows
            .values()
            .zip(given)
            .map(|(watch, given)| self.allowance(watch, given))
            .collect();
        for (watch, (allowance, reason)) in self.flows.values_mut().zip(verdicts) {
            watch.flow.allowed = match allowance {
                Allowance::Promise => watch.promise,
                Allowance::Share(share) => share,
            };
            if self.said.insert(watch.flow.id, (allowance, reason)) != Some((allowance, reason)) {
                out.allow(watch.flow.id, allowance, reason);
            }
        }
    }

    fn allowance(&self, watch: &Watch, given: f64) -> (Allowance, Reason) {
        match (watch.flow.class, watch.verdict) {
            (Class::Opportunistic, _) if self.before.is_some() || self.caution.held > 0.0 => {
                (Allowance::Share(given), Reason::Yield)
            }
            (Class::Opportunistic, _) => (Allowance::Share(given), Reason::Spare),
            _ if !self.is_promised(watch) => (Allowance::Share(given), Reason::NoRoom),
            (Class::Guaranteed, Verdict::Met | Verdict::Low | Verdict::Trying(_))
                if given > watch.promise =>
            {
                (Allowance::Share(given), Reason::Spare)
            }
            _ if given > 1.01 * watch.promise => (Allowance::Share(given), Reason::Burst),
            _ if watch.is_oversize() && given < 0.99 * watch.promise => {
                (Allowance::Share(given.max(watch.flow.admitted)), Reason::Oversize)
            }
            (_, Verdict::Violated) => (Allowance::Promise, Reason::Violation),
            (_, Verdict::Low) => (Allowance::Promise, Reason::LowDemand),
            _ => (Allowance::Promise, Reason::Promised),
        }
    }
}

impl Policy for Arcus {
    type Subsystem = Shape;
    type Params = Params;
    const NAME: &str = "arcus";
    const PURPOSE: &str =
        "Keeps each flow's promise by reshaping the others, and lends out what is idle.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, resources: BTreeMap::new(), places: BTreeMap::new() }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Shape>) {
        match event {
            Event::Flow(flow) => {
                self.places.insert(flow.id, flow.resource);
                self.resources
                    .entry(flow.resource)
                    .or_default()
                    .flows
                    .insert(flow.id, Watch::new(*flow));
            }
            Event::Gone(id) => {
                let Some(resource) =
                    self.places.remove(id).and_then(|at| self.resources.get_mut(&at))
                else {
                    return;
                };
                resource.flows.remove(id);
                resource.said.remove(id);
                self.resources.retain(|_, resource| !resource.flows.is_empty());
            }
            Event::Usage(usage) => {
                let resource =
                    self.places.get(&usage.flow).and_then(|at| self.resources.get_mut(at));
                if let Some(watch) =
                    resource.and_then(|resource| resource.flows.get_mut(&usage.flow))
                {
                    watch.hear(usage);
                }
            }
            Event::Terms(id, terms) => {
                let resource = self.places.get(id).and_then(|at| self.resources.get_mut(at));
                resource
                    .and_then(|it| it.flows.get_mut(id))
                    .into_iter()
                    .for_each(|it| it.weight = terms.weight);
            }
            Event::Timed { flow, count, late } => {
                let resource = self.places.get(flow).and_then(|at| self.resources.get_mut(at));
                resource.into_iter().for_each(|it| it.caution.hear(*count, *late));
            }
            Event::Tick(id, unshaped) => {
                if let Some(resource) = self.resources.get_mut(id) {
                    let room = f64::from(self.params.target) / 100.0 - unshaped;
                    resource.tick(now, room, &self.params, out);
                }
            }
            _ => {}
        }
    }
}
