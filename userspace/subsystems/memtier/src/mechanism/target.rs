//! A cgroup that is tiered: its settings, what the kernel says of it, and its guard.

use serde::{Serialize, Serializer};
use trimtab_memtier_pages::Tier;
use trimtab_policy::{Bytes, Pattern, Span, Time};

use super::reading::{Reading, Tally};
use super::reclaim::Reclaim;
use super::stats::TargetCounters;
use super::swap_cache::SwapCache;
use trimtab_machinery::Backoff;
use trimtab_machinery::cgroups::Cgroup;

/// A hot set that moves refaults in one burst, so the guard waits for this many bad readings running.
const BAD_READINGS: u32 = 3;

/// One `[[memtier.target]]`.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Target {
    /// Every process in or below what this matches.
    pub cgroup: Pattern,
    /// Where its cold pages go.
    #[serde(serialize_with = "as_text")]
    pub slow: Tier,
    /// How often they are placed.
    pub epoch: Span,
    /// The least size of a batch, a power of two.
    pub batch: Bytes,
    /// How much may be moved in a second.
    pub rate: Bytes,
    /// The guard's bound on refaults, in a second.
    pub max_refaults: Bytes,
    /// Its bound on the share of time that some task is stalled on memory, in percent.
    pub max_pressure: f64,
}

/// The rest of a target's settings.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Terms {
    /// The DRAM that each cgroup which it matches keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor: Option<Bytes>,
    /// Whether the policy may use the kernel's reclaim.
    pub reclaim: bool,
}

impl Default for Terms {
    fn default() -> Self {
        Self { floor: None, reclaim: true }
    }
}

fn as_text<S: Serializer>(tier: &Tier, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(tier)
}

/// A target while it runs.
pub struct Ward {
    pub config: Target,
    pub terms: Terms,
    pub reclaim: Reclaim,
    pub reading: Reading,
    pub counters: TargetCounters,
    /// The size that its batches have now.
    pub batch: u64,
    /// When it next may move something, by its rate.
    pub move_at: Time,
    /// Our own promotions since the last reading, which the kernel counts as refaults.
    pub promoted: u64,
    pub swap_cache: SwapCache,
    bad_readings: u32,
    backoff: Backoff,
    /// When the guard last tripped, until when it holds, and why.
    pub guard: Option<(Time, Time, String)>,
    /// When it last moved something each way: demoted, then promoted.
    pub moved_at: [Option<Time>; 2],
    /// Why the last move could not be made.
    pub trouble: Option<String>,
    pub snapshot_at: Time,
}

impl Ward {
    pub fn new((config, terms): (Target, Terms), cgroups: &[Cgroup], now: Time) -> Self {
        let reading = Reading::take(cgroups, &config, now);
        Self {
            swap_cache: SwapCache::new(reading.swap_cached.values().sum()),
            terms,
            reclaim: Reclaim::default(),
            reading,
            counters: TargetCounters::default(),
            batch: config.batch.0,
            move_at: now,
            promoted: 0,
            bad_readings: 0,
            backoff: Backoff::new(config.epoch, config.epoch * 8),
            guard: None,
            moved_at: [None; 2],
            trouble: None,
            snapshot_at: now,
            config,
        }
    }

    pub fn reading_due(&self) -> Time {
        self.reading.at + Span(self.config.epoch.0 / 16).clamp(Span::secs(1), Span::secs(5))
    }

    pub fn is_guarded(&self, now: Time) -> bool {
        self.guard.as_ref().is_some_and(|(_, until, _)| now < *until)
    }

    /// Takes a reading. Says whether pages should be brought back.
    pub fn watch(&mut self, reading: Reading, has_demoted: bool) -> bool {
        let (now, before) = (reading.at, std::mem::replace(&mut self.reading, reading));
        let seconds = (now - before.at).0 as f64 / 1e9;
        let Tally { refaulted, reread, stalled, limited, .. } = self.reading.since(&before);
        // At its own limit it stalls and loses cache anyway, and bringing pages back makes that worse.
        let (reread, stalled) = if limited > 0 { (0, Span::ZERO) } else { (reread, stalled) };
        let refaulted = (refaulted + reread).saturating_sub(std::mem::take(&mut self.promoted));
        self.swap_cache.note(self.reading.swap_cached.values().sum(), self.reading.unwritten);
        self.counters.refaulted_bytes += refaulted;
        let (refaults, pressure) =
            (Bytes((refaulted as f64 / seconds) as u64), stalled.0 as f64 / 1e7 / seconds);
        let cause = if refaults > self.config.max_refaults {
            format!(
                "it refaulted {refaults:.1} a second, over the bound of {}",
                self.config.max_refaults
            )
        } else if pressure > self.config.max_pressure {
            format!(
                "it was stalled on memory {pressure:.1}% of the time, over the bound of {}%",
                self.config.max_pressure
            )
        } else {
            self.bad_readings = 0;
            return false;
        };
        self.bad_readings += 1;
        if self.bad_readings < BAD_READINGS || !(has_demoted || self.is_guarded(now)) {
            return false;
        }
        let (since, until) = match self.guard.take().filter(|(_, until, _)| now < *until) {
            Some((since, until, _)) => (since, until.max(now + self.config.epoch)),
            None => {
                self.counters.guard_trips += 1;
                tracing::warn!("memtier: {}: {cause}; bringing pages back", self.config.cgroup);
                (now, now + self.backoff.next(now))
            }
        };
        self.guard = Some((since, until, cause));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guard_lets_a_burst_pass_and_trips_on_either_bound() {
        let config = Target {
            cgroup: "db".parse().unwrap(),
            slow: Tier::Swap,
            epoch: Span::secs(10),
            batch: Bytes::kib(256),
            rate: Bytes::mib(1),
            max_refaults: Bytes::mib(1),
            max_pressure: 5.0,
        };
        let mut ward = Ward::new((config, Terms::default()), &[], Time(0));
        let mut second = |mib: u64, stalled_ms: u64| {
            let (at, before) =
                (ward.reading.at, ward.reading.tallies.get(&1).copied().unwrap_or_default());
            let tally = Tally {
                refaulted: before.refaulted + (mib << 20),
                stalled: before.stalled + Span::millis(stalled_ms),
                ..Tally::default()
            };
            let next = Reading {
                at: at + Span::secs(1),
                tallies: [(1, tally)].into(),
                ..Reading::default()
            };
            (ward.watch(next, true), ward.is_guarded(at + Span::secs(1)))
        };
        let calm = (false, false);
        assert_eq!([second(500, 0), second(9, 0), second(1, 40)], [calm; 3]);
        assert_eq!(
            [second(2, 0), second(0, 60), second(0, 60), second(0, 0)],
            [calm, calm, (true, true), (false, true)]
        );
        assert_eq!((0..9).map(|_| second(0, 0)).last(), Some(calm));
    }
}
