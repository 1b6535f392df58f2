//! One application's memory.
//!
//! A member's limit is its pinned memory, the page cache that it has been allowed, and headroom.
//! Pinned memory that grows takes what it needs from the others, their coldest cache first. Cache
//! grows only into what nobody has, so a stream of new files never evicts another member's.

use std::collections::BTreeMap;

use trimtab_policy::limits::{Limits, MemberId, Reason, Share, Split, Usage};
use trimtab_policy::{Bytes, Decisions, Span, Time};

use super::Params;

/// Less than this is the noise of the kernel's per-CPU counters.
const NOTICEABLE: Bytes = Bytes::mib(2);
/// What a member keeps above its pinned memory when all else is taken.
const BREATHING_ROOM: Bytes = Bytes::mib(8);
const WORTH_LOWERING: Bytes = Bytes::mib(8);
/// A member that grows is expected to grow by this many times as much again.
const SURGE: f64 = 4.0;
const SURGE_KEPT_PER_TICK: f64 = 0.8;
/// The share of the budget that cache leaves free, unless refaults prove it useful.
const RESERVE: f64 = 0.25;
/// Slow enough that refaults tell of a mistake while it is small.
const TRIM_INTERVAL: Span = Span::secs(1);
const TRIM_SHARE: f64 = 0.05;

struct Holder {
    share: Share<Bytes>,
    usage: Usage,
    measured: bool,
    asked: Bytes,
    /// The cache that counts as its own. Any more lives in its headroom.
    allowed: Bytes,
    /// What has been taken from `allowed` on trial.
    trimmed: Bytes,
    surge: Bytes,
    /// Its pinned memory when growth was last measured.
    mark: Bytes,
    refaulted_at: Option<Time>,
    /// Refaults that have yet to earn it more cache.
    hunger: Bytes,
}

impl Holder {
    fn is_growing(&self) -> bool {
        self.surge > Bytes(0)
    }

    fn is_protected(&self, now: Time, params: &Params) -> bool {
        self.refaulted_at.is_some_and(|at| now - at < params.patience)
    }

    fn is_streaming(&self) -> bool {
        self.usage.cache() > self.allowed + BREATHING_ROOM
    }

    fn own(&self) -> Bytes {
        self.usage.pinned + self.allowed
    }
}

#[derive(Default)]
pub(super) struct Pool {
    budget: Bytes,
    holders: BTreeMap<MemberId, Holder>,
    stale: bool,
    /// As of the last plan, a member that neither streams nor refaults had under half of its headroom.
    cramped: bool,
    /// Likewise, one that refaults could not have more.
    hungry: bool,
    /// A member may be growing.
    surging: bool,
    trim_at: Time,
}

impl Pool {
    pub fn set_budget(&mut self, budget: Bytes) {
        (self.budget, self.stale) = (budget, true);
    }

    pub fn admit(&mut self, id: MemberId, share: Option<Share<Bytes>>) {
        self.stale = true;
        let Some(share) = share else {
            self.holders.remove(&id);
            return;
        };
        let holder = self.holders.entry(id).or_insert(Holder {
            share,
            usage: Usage::default(),
            measured: false,
            asked: share.limit,
            allowed: Bytes(0),
            trimmed: Bytes(0),
            surge: Bytes(0),
            mark: Bytes(0),
            refaulted_at: None,
            hunger: Bytes(0),
        });
        (holder.share, holder.asked) = (share, share.limit);
    }

    pub fn observe(&mut self, now: Time, id: MemberId, usage: Usage) {
        let Some(holder) = self.holders.get_mut(&id) else { return };
        if !std::mem::replace(&mut holder.measured, true) {
            (holder.allowed, holder.mark) = (usage.cache(), usage.pinned);
        }
        let growth = usage.pinned - holder.mark;
        if growth >= NOTICEABLE {
            holder.surge = holder.surge + growth * SURGE;
            (holder.mark, self.surging) = (usage.pinned, true);
        }
        holder.mark = holder.mark.min(usage.pinned);
        holder.allowed = holder.allowed.min(usage.cache() + holder.trimmed.min(usage.refaulted));
        if usage.refaulted >= Bytes::kib(256) {
            holder.allowed = holder.allowed + std::mem::take(&mut holder.trimmed);
            holder.hunger = holder.hunger + usage.refaulted;
            holder.refaulted_at = Some(now);
        }
        (holder.usage, self.stale) = (usage, true);
    }

    /// Lets surges die down, and tries members on less cache where others lack room.
    pub fn tick(&mut self, now: Time, params: &Params, dormant: impl Fn(MemberId) -> bool) {
        let trimming = (self.cramped || self.hungry) && self.trim_at <= now;
        if trimming {
            self.trim_at = now + TRIM_INTERVAL;
        }
        if !std::mem::take(&mut self.surging) && !trimming {
            return;
        }
        for (id, holder) in &mut self.holders {
            if holder.is_growing() {
                holder.surge = holder.surge * SURGE_KEPT_PER_TICK - Bytes::mib(1);
                (self.stale, self.surging) = (true, true);
            }
            if trimming && !holder.is_protected(now, params) && (self.cramped || dormant(*id)) {
                // Refaults may be a backup's second pass, which must not cost anyone warm cache.
                let kept = if self.cramped { Bytes(0) } else { holder.usage.warm };
                let cut =
                    (holder.allowed * TRIM_SHARE).max(BREATHING_ROOM).min(holder.allowed - kept);
                (holder.allowed, holder.trimmed) = (holder.allowed - cut, holder.trimmed + cut);
                self.stale |= cut > Bytes(0);
            }
        }
    }

    /// The limits, in the order of the holders, and what is left over.
    fn divide(&self, now: Time, params: &Params) -> Split {
        let margin = params.memory_margin;
        let if_growing =
            |holder: &Holder, amount| if holder.is_growing() { amount } else { Bytes(0) };
        let warm = |holder: &Holder| holder.usage.pinned + holder.allowed.min(holder.usage.warm);
        let rounds: [&dyn Fn(&Holder) -> Bytes; 9] = [
            &|holder| holder.usage.pinned.min(holder.asked),
            &|holder| holder.share.floor.max(holder.usage.pinned + BREATHING_ROOM),
            &|holder| if_growing(holder, holder.usage.pinned + margin * 0.5),
            &warm,
            &|holder| warm(holder) + margin * if holder.is_growing() { 1.0 } else { 0.5 },
            &|holder| if holder.is_protected(now, params) { holder.own() } else { Bytes(0) },
            &|holder| holder.own() + BREATHING_ROOM,
            &|holder| if_growing(holder, holder.own() + margin + holder.surge),
            &|holder| holder.own() + margin,
        ];
        let mut split = Split::new(self.budget.0, self.holders.len());
        for target in rounds {
            split.raise_to(
                self.holders.values().map(|holder| target(holder).min(holder.share.ceiling).0),
            );
        }
        split
    }

    /// Lets cache that has filled a member's headroom stay, out of what is free. Says if any did.
    fn settle_cache(&mut self, mut free: Bytes) -> bool {
        let (before, reserve) = (free, self.budget * RESERVE);
        let equal = Bytes(self.budget.0 / self.holders.len().max(1) as u64);
        self.hungry = false;
        for holder in self.holders.values_mut() {
            let (extra, hunger) =
                (holder.usage.cache() - holder.allowed, std::mem::take(&mut holder.hunger));
            let gain = if hunger > Bytes(0) {
                self.hungry |= extra > free;
                extra.min(free)
            } else {
                extra.min(free - reserve).min(equal - holder.own())
            };
            (holder.allowed, free) = (holder.allowed + gain, free - gain);
        }
        free < before
    }

    pub fn plan(&mut self, now: Time, params: &Params, out: &mut Decisions<Limits>) {
        if !std::mem::take(&mut self.stale) {
            return;
        }
        let mut split = self.divide(now, params);
        if self.settle_cache(Bytes(split.left())) {
            split = self.divide(now, params);
        }
        self.cramped = false;
        for ((id, holder), given) in self.holders.iter_mut().zip(split.given()) {
            let limit = Bytes(*given);
            let comfortable = (holder.own() + params.memory_margin * 0.5).min(holder.share.ceiling);
            self.cramped |=
                limit < comfortable && !holder.is_streaming() && !holder.is_protected(now, params);
            let reason = if limit > holder.asked + NOTICEABLE {
                match () {
                    () if holder.usage.refaulted > Bytes(0) => Reason::Refaults,
                    () if holder.usage.breached => Reason::Pressure,
                    () => Reason::Growth,
                }
            } else if split.left() == 0 && limit + Bytes::mib(1) < holder.asked {
                Reason::Demand
            } else if limit + WORTH_LOWERING < holder.asked {
                if limit < holder.usage.total { Reason::Demand } else { Reason::Slack }
            } else {
                continue;
            };
            holder.asked = limit;
            out.memory(*id, limit, reason);
        }
    }
}
