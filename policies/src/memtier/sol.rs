//! Learns which batches are cold by Thompson sampling, after Wave's SOL policy.
//!
//! Each batch has a Beta belief about the chance that a scan finds it in use. After a scan, one draw
//! from that belief sets its pace: the nearer the draw is to the line between hot and cold, the sooner
//! the next scan. So batches that are plainly one or the other cost little. A scan also weakens the
//! evidence that it contradicts, which lets a belief turn round within an epoch.
//!
//! What batches cannot part is left to the kernel's reclaim; see `reclaim.rs`.

use std::collections::BTreeSet;

use rand::SeedableRng;
use rand_distr::{Beta, Distribution};
use rand_xoshiro::Xoshiro256PlusPlus;
use trimtab_policy::memtier::{Batches, Event, Memtier, Pace, TargetId};
use trimtab_policy::{Decisions, Policy, Time, params};

use super::atlas::{Atlas, TICKS_PER_EPOCH, Tick};
use super::reclaim::Reclaimer;

params! {
    /// Settings of [`Sol`].
    pub struct Params {
        /// A batch is cold when the chance of finding it in use is believed to be under this.
        threshold: f64 = 0.02 => 0.005..=0.2,
        /// How many epochs it must also have been idle. This doubles each time that it comes back.
        idle: f64 = 0.7 => 0.0..=10000.0,
    }
}

const PRIOR: f32 = 0.2;
const MOST_HITS: f32 = 8.0;
const MOST_MISSES: f32 = 256.0;
const HITS_KEPT_AT_A_MISS: f32 = 0.5;
const MISSES_KEPT_AT_A_HIT: f32 = 0.25;
/// The odds of a hit that tell least. The pace halves for each doubling or halving away from them.
const DOUBTFUL_ODDS: f32 = 0.08;
/// A batch in DRAM that looks cold is scanned at least this fast until there is no doubt, since a
/// lukewarm one has runs of misses too.
const CONFIRMING: Pace = Pace(1);
const MOST_REGRETS: u8 = 4;

#[derive(Clone, Copy)]
struct Belief {
    hits: f32,
    misses: f32,
    /// When it was last seen in use, or first seen at all.
    since: Tick,
    /// How often it has come back to DRAM without proving to be hot.
    regrets: u8,
    pace: Pace,
    /// It went whole, and not page by page.
    demoted: bool,
}

impl Belief {
    fn mean(&self) -> f64 {
        ((self.hits + PRIOR) / (self.hits + self.misses + 2.0 * PRIOR)).into()
    }

    fn is_hot(&self) -> bool {
        self.hits >= 1.5 && self.mean() > 0.25
    }

    fn learn(&mut self, hit: bool, tick: Tick) {
        if hit {
            (self.hits, self.since) = ((self.hits + 1.0).min(MOST_HITS), tick);
            self.misses *= MISSES_KEPT_AT_A_HIT;
            // The hot set has moved here, so demoting it was no mistake.
            if self.hits >= MOST_HITS / 2.0 {
                self.regrets = 0;
            }
        } else {
            self.misses = (self.misses + 1.0).min(MOST_MISSES);
            self.hits *= HITS_KEPT_AT_A_MISS;
        }
    }

    fn draw_pace(&self, random: &mut Xoshiro256PlusPlus) -> Pace {
        let Ok(belief) = Beta::new(self.hits + PRIOR, self.misses + PRIOR) else {
            return Pace::FASTEST;
        };
        let chance: f32 = belief.sample(random).clamp(1e-6, 1.0 - 1e-6);
        let odds = chance / (1.0 - chance) / DOUBTFUL_ODDS;
        Pace((odds.max(1.0 / odds) as u32).max(1).ilog2() as u8).min(Pace::SLOWEST)
    }
}

/// The default.
pub struct Sol {
    params: Params,
    atlas: Atlas<Belief>,
    random: Xoshiro256PlusPlus,
    reclaimer: Reclaimer,
    /// The targets whose anonymous memory the kernel can take page by page.
    sifted: BTreeSet<TargetId>,
}

impl Policy for Sol {
    type Subsystem = Memtier;
    type Params = Params;
    const NAME: &str = "sol";
    const PURPOSE: &str = "Learns which batches are cold by Thompson sampling, and scans most where it is least sure.";

    fn new(params: Params, seed: u64) -> Self {
        let (random, (reclaimer, sifted)) =
            (Xoshiro256PlusPlus::seed_from_u64(seed), Default::default());
        Self { params, atlas: Atlas::new(), random, reclaimer, sifted }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Memtier>) {
        let fresh = |since| Belief {
            hits: 0.0,
            misses: 0.0,
            since,
            regrets: 0,
            pace: Pace::FASTEST,
            demoted: false,
        };
        if let Some((id, _, back)) = self.atlas.follow(now, event, fresh)
            && let Some((sheet, tick)) = self.atlas.sheet(id, now)
        {
            let doubtful: Batches =
                back.iter().filter(|index| !sheet.batches[*index].is_hot()).collect();
            for index in doubtful.iter() {
                let Belief { regrets, demoted, .. } = sheet.batches[index];
                sheet.batches[index] =
                    Belief { regrets: (regrets + 1).min(MOST_REGRETS), demoted, ..fresh(tick) };
            }
            out.scan(id, doubtful, Pace::FASTEST);
        } else if let Event::Scanned { segment, looked, hit } = *event
            && let Some((sheet, tick)) = self.atlas.sheet(segment, now)
        {
            let mut repaced = [Batches(0); Pace::COUNT];
            for index in looked.iter() {
                let belief = &mut sheet.batches[index];
                belief.learn(hit.contains(index), tick);
                let mut pace = belief.draw_pace(&mut self.random);
                let unconfirmed =
                    belief.hits < 0.25 && belief.mean() >= self.params.threshold / 4.0;
                if unconfirmed && sheet.segment.fast.contains(index) {
                    pace = pace.min(CONFIRMING);
                }
                if std::mem::replace(&mut belief.pace, pace) != pace {
                    repaced[usize::from(pace.0)].insert(index);
                }
            }
            (0..).zip(repaced).for_each(|(pace, batches)| out.scan(segment, batches, Pace(pace)));
        } else if let Event::Reading(target, reading) = event
            && let Some(epoch) = self.atlas.epoch(*target)
        {
            self.sifted.extend((reading.anonymous.spare.0 > 0).then_some(*target));
            self.reclaimer.hear(now, *target, reading, epoch, out);
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Memtier>) {
        let (idle, threshold) =
            ((self.params.idle * f64::from(TICKS_PER_EPOCH)) as Tick, self.params.threshold);
        // Where the kernel has sifted a batch, it knows better which of the pages are in use.
        let is_sifted = |target| self.sifted.contains(&target);
        let cold = |belief: &mut Belief, tick: Tick, target, is_parted: bool| {
            let is_idle = tick.wrapping_sub(belief.since) >= idle << belief.regrets;
            let goes = belief.mean() < threshold && is_idle && !(is_parted && is_sifted(target));
            belief.demoted = goes || (belief.demoted && is_parted);
            goes
        };
        let hot =
            |belief: &Belief, _, target| belief.is_hot() && (belief.demoted || !is_sifted(target));
        if self.atlas.place(now, out, cold, hot) {
            self.reclaimer.excuse();
        }
    }
}
