//! Tells the policy what each cgroup could spare, and has the kernel reclaim what the policy asks for.

use std::collections::HashMap;
use std::io;

use serde::{Deserialize, Serialize};
use trimtab_machinery::board::Forecast;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_memtier_pages::{Direction, Swap, Tier};
use trimtab_policy::memtier::{self, Event, TargetId};
use trimtab_policy::{Bytes, Span, Time};

use super::Tierer;
use super::moves::BURST;
use super::reading::{Holding, Reading, headroom};

/// Scans miss a little of what is in use.
const HOT_MARGIN: f64 = 1.08;
/// Anonymous memory is left alone for so many epochs once zram has kept this share of a step in DRAM.
const FUTILE: (u64, f64) = (8, 0.9);
const LEAST_JUDGED: u64 = 256 << 10;

/// What a target has gained. Amounts are bytes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Saving {
    /// The target's pattern.
    pub cgroup: String,
    /// What it has in the slow tier, less `compressed_bytes`.
    pub saved_bytes: i64,
    /// The DRAM that zram or zswap holds for it.
    pub compressed_bytes: u64,
    /// Cold, and left where it is because zram would hold it whole.
    pub incompressible_bytes: u64,
    /// What the kernel has reclaimed on request, in all.
    pub reclaimed_anonymous_bytes: u64,
    /// Likewise.
    pub reclaimed_cache_bytes: u64,
}

/// A target's reclaim. Pairs are of anonymous memory and of page cache.
#[derive(Default)]
pub struct Reclaim {
    /// By cgroup id, what the last reading allows and what the policy has asked for since.
    pub spare: HashMap<u64, [u64; 2]>,
    pub waiting: Vec<(u64, [u64; 2])>,
    pub done: [u64; 2],
    pub done_at: Option<Time>,
    pub futile_until: HashMap<u64, Time>,
}

/// Only `max`, since Linux 6.16, keeps the classic LRU from taking page cache instead.
pub fn reclaim_anonymous(cgroup: &Cgroup, bytes: u64) {
    let file = cgroup.setting("memory.reclaim");
    let write = |swappiness: &str| file.write(&format!("{bytes} swappiness={swappiness}"), true);
    if write("max").is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
        let _ = write("200");
    }
}

/// Says how much of each kind has gone, and whether zram gained nothing by it.
fn carry_out(
    cgroup: &Cgroup,
    tier: Tier,
    floor: u64,
    [anonymous, cache]: [u64; 2],
) -> ([u64; 2], bool) {
    let before = Holding::read(cgroup, tier);
    // The kernel passes over a cgroup's own protection when the request is made of that cgroup.
    let protected =
        ["memory.min", "memory.low"].map(|file| cgroup.number(file).unwrap_or(u64::MAX));
    let spare = before.fast.saturating_sub(floor.max(protected[0]).max(protected[1]));
    let cache = cache.min(spare);
    let anonymous =
        anonymous.min(spare - cache).min(headroom(cgroup, Direction::Demote)).min(tier.room().0);
    if cache > 0 {
        let _ = cgroup.setting("memory.reclaim").write(&format!("{cache} swappiness=0"), true);
    }
    let swap = Swap::read();
    if anonymous > 0 {
        reclaim_anonymous(cgroup, anonymous);
    }
    let (after, later) = (Holding::read(cgroup, tier), Swap::read());
    let (stored, kept) =
        (later.used.saturating_sub(swap.used), later.in_dram.saturating_sub(swap.in_dram));
    let gone = [
        after.slow.saturating_sub(before.slow).max(stored).min(anonymous),
        before.cache.saturating_sub(after.cache),
    ];
    (gone, stored >= LEAST_JUDGED && kept as f64 >= FUTILE.1 * stored as f64)
}

impl Tierer {
    /// By cgroup id, the anonymous memory of a target that scans find in use, and that which zram cannot shrink.
    fn unyielding(&self, target: usize) -> HashMap<u64, [u64; 2]> {
        let mut found = HashMap::<u64, [u64; 2]>::new();
        for segment in self.segments.values().filter(|it| it.target == target) {
            let Some(process) = self.census.processes.get(&segment.pid) else { continue };
            let sums = found.entry(process.cgroup).or_default();
            sums[0] += segment.anonymous_in_use();
            sums[1] += segment.bytes(segment.incompressible)[0];
        }
        found
    }

    /// For a target that has just had a reading.
    pub(super) fn tell_reading(
        &mut self,
        target: usize,
        earlier: &Reading,
        events: &mut Vec<Event>,
    ) {
        if !self.wards[target].terms.reclaim {
            return;
        }
        let (unyielding, ward) = (self.unyielding(target), &mut self.wards[target]);
        let (now, length) = (ward.reading.at, ward.reading.at - earlier.at);
        let seconds = length.0 as f64 / 1e9;
        ward.reclaim.futile_until.retain(|_, until| now < *until);
        (ward.reclaim.spare, ward.reclaim.waiting) = Default::default();
        for (id, holding) in &ward.reading.holdings {
            let Some(tally) = ward.reading.growth_of(*id, earlier) else { continue };
            let [hot, incompressible] = unyielding.get(id).copied().unwrap_or_default();
            // Demotion to a node gives no refaults to steer by, and the kernel would take the noise first.
            let can_swap = ward.config.slow == Tier::Swap
                && incompressible < holding.anonymous / 8
                && !ward.reclaim.futile_until.contains_key(id);
            let above_floor = Bytes(holding.fast) - ward.terms.floor.unwrap_or_default();
            let mut reading = memtier::Reading::default();
            (reading.cgroup, reading.length) = (*id, length);
            (reading.anonymous.held, reading.anonymous.refaulted) =
                (Bytes(holding.anonymous), Bytes(tally.refaulted));
            (reading.cache.held, reading.cache.refaulted) =
                (Bytes(holding.cache), Bytes(tally.reread));
            reading.cache.spare = reading.cache.held.min(above_floor);
            if can_swap {
                reading.anonymous.spare =
                    (reading.anonymous.held - Bytes(hot) * HOT_MARGIN).min(above_floor);
            }
            // The multi-generation LRU counts most waits for an evicted file page as plain I/O.
            reading.stalled =
                tally.stalled.max(if tally.reread > 0 { tally.blocked } else { Span::ZERO });
            reading.max_refaulted = ward.config.max_refaults * seconds;
            reading.max_stalled = Span((length.0 as f64 * ward.config.max_pressure / 100.0) as u64);
            ward.reclaim.spare.insert(*id, [reading.anonymous.spare.0, reading.cache.spare.0]);
            events.push(Event::Reading(TargetId(target as u32), reading));
        }
    }

    /// One request counts for each cgroup and reading.
    pub(super) fn take_request(
        &mut self,
        target: TargetId,
        cgroup: u64,
        amounts: [Bytes; 2],
        now: Time,
    ) {
        let Some(ward) = self.wards.get_mut(target.0 as usize).filter(|it| !it.is_guarded(now))
        else {
            return;
        };
        if let Some(spare) =
            ward.reclaim.spare.remove(&cgroup).filter(|_| self.lease.lapse().is_none())
        {
            ward.reclaim
                .waiting
                .push((cgroup, [0, 1].map(|kind| amounts[kind].0.min(spare[kind]))));
        }
    }

    /// Gives the worker a part of a request, or says when the rate next allows one.
    pub(super) fn start_reclaim(&mut self, now: Time) -> Option<Time> {
        let asked =
            self.wards.iter_mut().enumerate().filter(|(_, it)| !it.reclaim.waiting.is_empty());
        let (target, ward) =
            asked.min_by_key(|(_, it)| it.move_at).filter(|_| !self.observing && !self.covering)?;
        if now < ward.move_at {
            return Some(ward.move_at);
        }
        let (id, amounts) = ward.reclaim.waiting.pop()?;
        let allowed = (ward.config.rate.0 as f64 * BURST.0 as f64 / 1e9) as u64;
        let part = amounts.map(|amount| amount.min(allowed.max(LEAST_JUDGED)));
        if part != amounts {
            ward.reclaim.waiting.insert(0, (id, [0, 1].map(|kind| amounts[kind] - part[kind])));
        }
        // It has just been warmed, and the reading is from before that.
        if Forecast::warmed(now).contains(&id) {
            return Some(now);
        }
        let Some(cgroup) =
            self.cgroups.matching(&ward.config.cgroup).iter().find(|it| it.id == id).cloned()
        else {
            return Some(now);
        };
        ward.move_at =
            now + Span(((part[0] + part[1]) as f64 * 1e9 / ward.config.rate.0 as f64) as u64);
        let (tier, floor) = (ward.config.slow, ward.terms.floor.unwrap_or_default().0);
        self.delegate(
            move |_| carry_out(&cgroup, tier, floor, part),
            move |tierer, (gone, is_futile), now, _| {
                let ward = &mut tierer.wards[target];
                ward.reclaim.done = [0, 1].map(|kind| ward.reclaim.done[kind] + gone[kind]);
                ward.reclaim.done_at = ward.reclaim.done_at.max((gone != [0; 2]).then_some(now));
                if is_futile {
                    ward.reclaim.futile_until.insert(id, now + ward.config.epoch * FUTILE.0);
                    ward.reclaim.waiting.retain(|(other, _)| *other != id);
                }
            },
        );
        None
    }

    pub(super) fn saving(&self, target: usize, swap: &Swap) -> Saving {
        let ward = &self.wards[target];
        let sum = |of: fn(&Holding) -> u64| ward.reading.holdings.values().map(of).sum::<u64>();
        let in_zram = swap.cost_of(ward.reading.slow.saturating_sub(sum(|it| it.zswapped)));
        let compressed_bytes =
            if ward.config.slow == Tier::Swap { in_zram + sum(|it| it.zswap) } else { 0 };
        Saving {
            cgroup: ward.config.cgroup.to_string(),
            saved_bytes: ward.reading.slow as i64 - compressed_bytes as i64,
            compressed_bytes,
            incompressible_bytes: self.unyielding(target).values().map(|it| it[1]).sum(),
            reclaimed_anonymous_bytes: ward.reclaim.done[0],
            reclaimed_cache_bytes: ward.reclaim.done[1],
        }
    }

    /// Each target's, in the config's order.
    pub fn savings(&self) -> Vec<Saving> {
        let swap = Swap::read();
        (0..self.wards.len()).map(|target| self.saving(target, &swap)).collect()
    }
}
