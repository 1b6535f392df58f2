//! Follows one flow against its objective, and tells a violation from low demand.
//!
//! A flow that waits for a crowded resource may still want no more than it has. So suspicion leads to
//! an experiment: its whole promise is kept clear for a few ticks. If it then stops waiting without
//! reaching its rate, its demand is low. If it goes on waiting, the promise is being broken.

use trimtab_policy::shape::{Class, Flow, Terms, Usage};
use trimtab_policy::{Span, Time};

/// In ticks. It spans several of io.max's slices, in each of which a flow's requests come in one burst.
const WINDOW: usize = 4;
/// A flow that waits for this much of its time has requests that could have been served.
const WAITS: f64 = 0.9;
const FIRST_REST: Span = Span::secs(2);
const LONGEST_REST: Span = Span::secs(16);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Met,
    /// The experiment has run for this many ticks.
    Trying(usize),
    Violated,
    Low,
}

pub struct Watch {
    pub flow: Flow,
    pub promise: f64,
    ceiling: f64,
    pub weight: u32,
    pub verdict: Verdict,
    pub active_at: Option<Time>,
    /// What it used and how much it waited, the latest first.
    recent: [(f64, f64); WINDOW],
    heard: Option<Usage>,
    /// Until when its waiting is not held against the others, and for how long the next time.
    rest: (Time, Span),
}

impl Watch {
    /// Until it has been watched, it is taken to use all that it may.
    pub fn new(flow: Flow) -> Self {
        Self {
            flow,
            promise: flow.admitted,
            ceiling: flow.admitted,
            weight: Terms::default().weight,
            verdict: Verdict::Trying(0),
            active_at: None,
            recent: [(flow.allowed, 0.0); WINDOW],
            heard: None,
            rest: (Time(0), FIRST_REST),
        }
    }

    pub fn hear(&mut self, usage: &Usage) {
        (self.promise, self.ceiling, self.heard) = (usage.promise, usage.ceiling, Some(*usage));
    }

    /// Whether it has a part in what nobody needs.
    pub fn shares_spare(&self) -> bool {
        matches!(self.flow.class, Class::Opportunistic | Class::Guaranteed)
    }

    /// The most that the host would allow it.
    pub fn most(&self) -> f64 {
        if self.flow.class == Class::Guaranteed || self.flow.admitted == 0.0 {
            1.0
        } else {
            self.ceiling
        }
    }

    pub fn used(&self) -> f64 {
        self.recent.iter().map(|(used, _)| used).sum::<f64>() / WINDOW as f64
    }

    /// Whether its rate costs more than it was admitted for, by more than the noise in its sizes.
    pub fn is_oversize(&self) -> bool {
        self.promise > 1.05 * self.flow.admitted
    }

    fn waits(&self) -> bool {
        self.recent[0].1 + self.recent[1].1 >= 2.0 * WAITS
    }

    /// What it would take of a spare resource: all that it can get, unless it leaves some unused.
    pub fn appetite(&self) -> f64 {
        let peak = self.recent.iter().map(|(used, _)| *used).fold(0.0, f64::max);
        if peak > 0.85 * self.flow.allowed || self.waits() { 1.0 } else { 1.25 * peak }
    }

    pub fn end_tick(&mut self, now: Time) {
        let (before, heard) = (self.recent.map(|(used, _)| used), self.heard.take());
        self.recent.rotate_right(1);
        self.recent[0] = heard.map_or((0.0, 0.0), |usage| (usage.used, usage.waiting));
        self.active_at = heard.map(|_| now).or(self.active_at);
        let rose =
            self.recent[0].0 > 1.25 * before.into_iter().fold(0.0, f64::max) + self.promise / 20.0;
        self.verdict = match self.verdict {
            _ if self.used() >= 0.97 * self.promise.min(self.flow.allowed) => {
                self.rest = (now, FIRST_REST);
                Verdict::Met
            }
            Verdict::Low if rose || (self.waits() && self.rest.0 <= now) => Verdict::Trying(0),
            Verdict::Low => Verdict::Low,
            Verdict::Met => Verdict::Trying(0),
            Verdict::Trying(ticks) if ticks < WINDOW => Verdict::Trying(ticks + 1),
            _ if self.waits() => Verdict::Violated,
            _ => return self.excuse(now),
        };
    }

    /// It has had its chance, and has not taken its rate.
    pub fn excuse(&mut self, now: Time) {
        self.verdict = Verdict::Low;
        self.rest = match self.used() < self.promise / 20.0 {
            true => (now, FIRST_REST),
            false => (now + self.rest.1, (self.rest.1 * 2).min(LONGEST_REST)),
        };
    }

    /// What to keep clear for it.
    pub fn need(&self) -> f64 {
        if self.verdict == Verdict::Low { self.used().min(self.promise) } else { self.promise }
    }
}
