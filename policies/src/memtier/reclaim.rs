//! Steers the kernel's own reclaim, for the cold pages that batches cannot part from hot ones.
//!
//! Each kind of a cgroup's memory loses a share at each reading. The share grows while that costs
//! nothing, and shrinks to none as refaults or stalls near their goals. If what was taken comes
//! straight back, only pages in use are left, and the next try waits.

use std::collections::BTreeMap;

use trimtab_policy::memtier::{Decision, Memtier, Reading, Stock, TargetId};
use trimtab_policy::{Bytes, Decisions, Span, Time};

/// The goals, as shares of the guard's bounds.
const REFAULT_GOAL: f64 = 1.0 / 6.0;
const STALL_GOAL: f64 = 1.0 / 10.0;
/// Until its first step, the kernel has not looked at which pages are in use.
const FIRST_SHARE: f64 = 0.01;
/// For anonymous memory, and for page cache.
const MOST_SHARES: [f64; 2] = [0.1, 0.2];
const LEAST_STEP: Bytes = Bytes::kib(256);
/// The wait after a wall doubles so often, from one epoch.
const MOST_WALLS: u32 = 4;
const READINGS_EXCUSED: u32 = 2;

#[derive(Default)]
struct Tap {
    share: f64,
    /// The last step, and the refaults before it.
    taken: Bytes,
    usual: Bytes,
    walls: u32,
    /// For so many readings, what comes back is not held against it.
    excused: u32,
    rests_until: Time,
}

impl Tap {
    /// `cost` is 1 at the goal.
    fn step(&mut self, stock: Stock, cost: f64, most: f64, now: Time, epoch: Span) -> Bytes {
        let returned = stock.refaulted - std::mem::replace(&mut self.usual, stock.refaulted);
        if self.excused > 0 {
            self.excused -= 1;
        } else if self.taken >= LEAST_STEP
            && returned > (self.taken * 0.5).max(stock.refaulted * 0.25)
        {
            (self.rests_until, self.share) = (now + epoch * (1 << self.walls), 0.0);
            self.walls = (self.walls + 1).min(MOST_WALLS);
        } else if self.share >= most {
            self.walls = 0;
        }
        let share = (self.share * 2.0).clamp(FIRST_SHARE, most);
        let step = ((stock.held * share).max(LEAST_STEP * 2.0) * (1.0 - cost.powi(3)).max(0.0))
            .min(stock.spare);
        let goes = now >= self.rests_until && step >= LEAST_STEP;
        (self.taken, self.share) = if goes { (step, share) } else { (Bytes(0), self.share / 2.0) };
        self.taken
    }
}

#[derive(Default)]
pub struct Reclaimer {
    /// By cgroup, with when it was last heard of.
    taps: BTreeMap<u64, ([Tap; 2], Time)>,
    swept_at: Time,
}

impl Reclaimer {
    /// For when batches have just been demoted, whose refaults are no step's doing.
    pub fn excuse(&mut self) {
        self.taps
            .values_mut()
            .flat_map(|(taps, _)| taps)
            .for_each(|tap| tap.excused = READINGS_EXCUSED);
    }

    pub fn hear(
        &mut self,
        now: Time,
        target: TargetId,
        reading: &Reading,
        epoch: Span,
        out: &mut Decisions<Memtier>,
    ) {
        let Reading { cgroup, anonymous, cache, .. } = *reading;
        // Batches go first, since taking a cold one whole costs no mistakes.
        let new = || ([(); 2].map(|()| Tap { rests_until: now + epoch, ..Tap::default() }), now);
        let (taps, heard) = self.taps.entry(cgroup).or_insert_with(new);
        let refaults =
            (anonymous.refaulted + cache.refaulted).0 as f64 / (reading.max_refaulted.0 + 1) as f64;
        let stalls = reading.stalled.0 as f64 / (reading.max_stalled.0 + 1) as f64;
        let cost = (refaults / REFAULT_GOAL).max(stalls / STALL_GOAL);
        let [anonymous, cache] = [0, 1].map(|kind| {
            taps[kind].step([anonymous, cache][kind], cost, MOST_SHARES[kind], now, epoch)
        });
        *heard = now;
        if anonymous + cache > Bytes(0) {
            out.push(Decision::Reclaim { target, cgroup, anonymous, cache });
        }
        if now - self.swept_at > Span::secs(60) {
            self.taps.retain(|_, (_, heard)| *heard > self.swept_at);
            self.swept_at = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cold_memory_goes_and_a_wall_is_tried_ever_more_seldom() {
        let (mut tap, mut stock, hot) = (Tap::default(), Stock::default(), Bytes::mib(100));
        let mut refaulted = Vec::new();
        stock.held = Bytes::mib(500);
        for second in 0..400 {
            stock.spare = stock.held;
            let step = tap.step(stock, 0.0, 0.1, Time(0) + Span::secs(second), Span::secs(16));
            (stock.refaulted, stock.held) =
                (hot - (stock.held - step), (stock.held - step).max(hot));
            refaulted.push(stock.refaulted);
        }
        assert_eq!(stock.held, hot);
        assert!(refaulted[100..].iter().copied().sum::<Bytes>() <= Bytes::mib(3));
        assert_eq!(Tap::default().step(stock, 1.0, 0.1, Time(0), Span::secs(16)), Bytes(0));
    }
}
