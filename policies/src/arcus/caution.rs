//! Holds back some of what is spare for as long as a flow misses its goal for latency.
//!
//! Each tick with too many late requests takes a share of what the others have. Most of that comes back
//! at once, and the last part slowly, since finding the edge again costs late requests.

use trimtab_policy::{Span, Time};

/// This share may be late, which keeps a p99 with room to spare. It is saved up for so many ticks.
const TOLERATED: f64 = 0.005;
const SAVED_TICKS: f64 = 40.0;
const LEAST_CUT: f64 = 0.02;
const MOST_CUT: f64 = 0.25;
/// How far from the edge it stays, and what is given back in a tick until then.
const MARGIN: f64 = 0.06;
const RECOVERY: f64 = 0.02;
/// What is given back after that, and how it grows over a calm stretch.
const CREEP: f64 = 0.0001;
const CALM_TICKS: f64 = 200.0;
/// With the others silenced for so many late ticks, they are not the cause.
const FUTILE_TICKS: u32 = 20;
const REST: Span = Span::secs(30);

#[derive(Default)]
pub struct Caution {
    /// The share of the resource that is held back.
    pub held: f64,
    /// The worst share of late requests that a flow has had in this tick.
    late: f64,
    saved: f64,
    /// With this much held back, the goal is thought to hold.
    safe: f64,
    calm: u32,
    futile: u32,
    rests_until: Time,
}

impl Caution {
    pub fn hear(&mut self, count: u64, late: u64) {
        self.late = self.late.max(late as f64 / count.max(1) as f64);
    }

    /// `spare` is what the others would have with none held back.
    pub fn end_tick(&mut self, now: Time, spare: f64) {
        let (late, left) = (std::mem::take(&mut self.late), (spare - self.held).max(0.0));
        let saved = self.saved + TOLERATED - late;
        self.saved = saved.clamp(0.0, SAVED_TICKS * TOLERATED);
        if saved >= 0.0 || now < self.rests_until {
            (self.calm, self.futile) = (self.calm.saturating_add(1), self.futile.saturating_sub(1));
            self.safe -= CREEP * (1.0 + f64::from(self.calm) / CALM_TICKS).powi(2);
            self.held = (self.held - RECOVERY).max(self.safe);
        } else if left > LEAST_CUT {
            let cut = left * (LEAST_CUT + late / 2.0).min(MOST_CUT);
            // A queue that has built up takes a while to drain, so only the first cut tells of the edge.
            if self.calm > 1 || self.held <= self.safe {
                self.safe = self.held + cut.min(MARGIN);
            }
            (self.held, self.calm) = (self.held + cut, 0);
        } else if self.futile < FUTILE_TICKS {
            self.futile += 1;
        } else {
            *self = Self { rests_until: now + REST, ..Self::default() };
        }
        self.held = self.held.clamp(0.0, spare.max(0.0));
        self.safe = self.safe.clamp(0.0, self.held);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the others have on average, and the share of late requests, where those come with any more than this.
    fn outcome(bearable: f64) -> [f64; 2] {
        let (mut caution, mut sums) = (Caution::default(), [0.0; 2]);
        for tick in 0..3000 {
            let others = 0.9 - caution.held;
            let late = if others > bearable { 5 } else { 0 };
            caution.hear(100, late);
            caution.end_tick(Time(0) + Span::millis(100) * tick, 0.9);
            sums = [sums[0] + others / 3000.0, sums[1] + late as f64 / 300_000.0];
        }
        sums
    }

    #[test]
    fn others_are_slowed_just_enough_and_not_for_a_goal_that_cannot_be_met() {
        let [others, late] = outcome(0.6);
        assert!((0.55..0.62).contains(&others) && late < 0.01, "{others} {late}");
        assert!(outcome(-1.0)[0] > 0.7);
    }

    #[test]
    fn a_few_late_requests_cost_the_others_nothing() {
        let mut caution = Caution::default();
        for tick in 1..3000 {
            caution.hear(100, if tick % 20 == 0 { 5 } else { 0 });
            caution.end_tick(Time(0) + Span::millis(100) * tick, 0.9);
            assert_eq!(caution.held, 0.0);
        }
    }
}
