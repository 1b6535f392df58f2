//! One member: who has its files, what it uses, and what was last decided about it.

use std::collections::VecDeque;

use trimtab_policy::limits::{Reason, Usage};
use trimtab_policy::{Bytes, Cpus, Span, Time};

use super::files::{self, ABSENT, File, LEAST_QUOTA, SlowWrite, finite};
use super::ledger::Seat;
use super::needs::Meter;
use super::opening::Opening;
use super::roster::Bounds;
use super::victim::Growth;
use crate::abi::*;
use trimtab_machinery::cgroups::Cgroup;

/// What is written to a new cgroup this soon is its runtime setting it up, and no operator.
const SETTING_UP: Span = Span::secs(3);
/// Someone who puts a file back this often, each time within the pause, has it for a while.
const REVERSALS_BORNE: u32 = 5;
const REVERSAL_PAUSE: Span = Span::secs(3);
const TRUCE: Span = Span::secs(60);
const RECLAIM_TAKES: Span = Span::millis(500);
const RECLAIM_AGAIN: Span = Span::secs(30);
const CHANGES_KEPT: usize = 6;
/// What a member has, usually and at the least, above its pinned memory, and what it gets once it is over its limit.
const MARGIN: Bytes = Bytes::mib(4);
const SLIVER: Bytes = Bytes::mib(1);
pub const RELIEF: Bytes = Bytes::mib(32);

/// Indexes the arrays that have an element for each.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Resource {
    Cpu,
    Memory,
}

pub const RESOURCES: [Resource; 2] = [Resource::Cpu, Resource::Memory];

impl Resource {
    pub fn file(self) -> File {
        [File::Cpu, File::High][self as usize]
    }

    pub fn spell(self, amount: u64) -> String {
        match self {
            Self::Cpu => format!("{:.2} CPU", Cpus(amount)),
            Self::Memory => format!("{:.1}", Bytes(amount)),
        }
    }
}

/// Why a limit is what it is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    Policy(Reason),
    /// The policy wanted more.
    Budget,
    Floor,
    Ceiling,
    InUse,
    Start,
    /// A call is expected.
    Call,
    Fallback,
}

#[derive(Debug, Clone, Copy)]
pub struct Change {
    pub at: Time,
    pub limit: u64,
    pub cause: Cause,
}

/// One of a member's two limits.
#[derive(Debug, Default)]
pub struct Dial {
    /// Someone else has set it, and it is theirs until this time or until they clear it.
    pub theirs: Option<Time>,
    reversals: (u32, Time),
    /// The policy's reason for its wish.
    pub reason: Option<Reason>,
    pub changes: VecDeque<Change>,
    /// Why the last write failed, if it did, and when.
    pub failure: Option<(String, Time)>,
}

pub struct Member {
    pub cgroup: Cgroup,
    pub app: usize,
    pub slot: u32,
    pub bounds: Bounds,
    /// When it was made, if that was while we ran.
    pub born: Option<Time>,
    pub files: tt_files,
    pub dials: [Dial; 2],
    pub slow: Option<SlowWrite>,
    pub opening: Option<Opening>,
    /// It has none before this.
    pub rested_at: Time,
    /// Its `cpu.weight`, and when that was read.
    weight: (u64, Time),
    pub meter: Meter,
    pub growth: Growth,

    /// When its last period ended, and its use in that.
    pub period: (Time, Cpus),
    /// When observing: the last reading of `cpu.stat`.
    pub polled: Option<(Time, Span)>,
    pub periods: u64,
    pub throttled_periods: u64,
    pub exhaustions: u64,

    /// `refaulted` is the running total.
    pub usage: Usage,
    /// It was over its configured ceiling when it joined, and may stay this large.
    pub grace: u64,
    /// Since when it has been over its limit with nothing to drop.
    pub starving: Option<Time>,
    /// No kill would end that.
    pub stuck: bool,
    pub squeezed: bool,
    /// When its `memory.max` was last lowered, and why.
    pub walled: Option<(Time, String)>,
    /// Since when cache has kept it over its limit, though nothing of ours is reclaiming.
    over_since: Option<Time>,
    /// Cache that the kernel would not give up, under `memory.min` say, and until when it counts as pinned.
    unyielding: (Bytes, Time),
    pub breaches: u64,
    pub oom_kills: u64,
}

impl Member {
    pub fn new(cgroup: Cgroup, app: usize, slot: u32, born: Option<Time>) -> Self {
        let (usage, now) = (files::usage(&cgroup).unwrap_or_default(), trimtab_machinery::now());
        Self {
            files: files::read(&cgroup),
            weight: (files::weight(&cgroup), now),
            growth: Growth::new(if born.is_some() { Bytes(0) } else { usage.pinned }, now),
            usage,
            opening: None,
            rested_at: Time(0),
            meter: Meter::default(),
            stuck: false,
            squeezed: false,
            cgroup,
            app,
            slot,
            bounds: Bounds::default(),
            born,
            dials: Default::default(),
            slow: None,
            period: Default::default(),
            polled: None,
            periods: 0,
            throttled_periods: 0,
            exhaustions: 0,
            grace: 0,
            starving: None,
            walled: None,
            over_since: None,
            unyielding: Default::default(),
            breaches: 0,
            oom_kills: 0,
        }
    }

    pub fn cpu_period(&self) -> Span {
        finite(self.files.period_ns).map_or(Span::millis(100), Span)
    }

    pub fn cpu_used(&self, now: Time) -> Cpus {
        if now - self.period.0 > self.cpu_period() * 2 + Span::secs(self.polled.is_some().into()) {
            Cpus(0)
        } else {
            self.period.1
        }
    }

    /// Reads its weight again, once a second at most. Says whether that has changed.
    pub fn reweigh(&mut self, now: Time) -> bool {
        let before = self.weight.0;
        if now - self.weight.1 >= Span::secs(1) {
            self.weight = (files::weight(&self.cgroup), now);
        }
        self.weight.0 != before
    }

    /// What it would hold with no limit, as far as that shows.
    pub fn memory_demand(&self, refaulted: Bytes) -> Bytes {
        let missed = refaulted.min(self.usage.total);
        self.usage.pinned
            + self.usage.warm
            + missed
            + if self.starving.is_some() { RELIEF } else { Bytes(0) }
    }

    pub fn has_controller(&self, resource: Resource) -> bool {
        [self.files.quota_ns, self.files.memory_high][resource as usize] != ABSENT
    }

    /// The limit in its file, in a ledger's units.
    pub fn limit(&self, resource: Resource) -> Option<u64> {
        match resource {
            Resource::Cpu => {
                finite(self.files.quota_ns).map(|quota| Cpus::of(Span(quota), self.cpu_period()).0)
            }
            Resource::Memory => finite(self.files.memory_high),
        }
    }

    /// What its file holds for a limit.
    pub fn encode(&self, resource: Resource, limit: u64) -> u64 {
        match resource {
            Resource::Cpu => {
                (Cpus(limit).over(self.cpu_period()).0 / 1000 * 1000).max(LEAST_QUOTA.0)
            }
            Resource::Memory => limit,
        }
    }

    /// Takes a new reading of its memory. Says whether another should follow soon.
    pub fn take_usage(&mut self, mut usage: Usage, now: Time) -> bool {
        let limit = Bytes(self.files.memory_high);
        let over = self.slow.is_none() && usage.total > limit + MARGIN && usage.pinned < limit;
        self.over_since = over.then(|| self.over_since.unwrap_or(now));
        if self.over_since.is_some_and(|since| now - since >= RECLAIM_TAKES) {
            self.unyielding = (usage.cache(), now + RECLAIM_AGAIN);
        }
        if now < self.unyielding.1 {
            usage.pinned = usage.pinned + usage.cache().min(self.unyielding.0);
            usage.warm = usage.warm.min(usage.cache());
        }
        self.usage = usage;
        over
    }

    /// Brings a seat's bounds and needs up to date.
    pub fn furnish(&self, resource: Resource, seat: &mut Seat) {
        let bounds = &self.bounds;
        match resource {
            Resource::Cpu => {
                (seat.period, seat.weight) = (self.cpu_period(), self.weight.0);
                seat.minimum = (LEAST_QUOTA.0 * Cpus::ONE.0).div_ceil(seat.period.0);
                seat.ceiling = bounds.cpu_ceiling.map_or(u64::MAX, |cpus| cpus.0);
                seat.floor = bounds.cpu_floor.unwrap_or_default().0;
            }
            Resource::Memory => {
                let configured =
                    bounds.memory_ceiling.map_or(u64::MAX, |bytes| bytes.0.max(self.grace));
                seat.minimum = Bytes::mib(1).0;
                seat.ceiling = configured.min(self.files.memory_max);
                seat.floor = bounds.memory_floor.unwrap_or_default().0;
                seat.held = self.usage.total.0;
                seat.warm = (self.usage.pinned + self.usage.warm).0;
                let margin = if self.squeezed { SLIVER } else { MARGIN };
                seat.need =
                    (self.usage.pinned + if self.starving.is_some() { RELIEF } else { margin }).0;
            }
        }
        seat.ceiling = seat.ceiling.max(seat.minimum);
        seat.floor = seat.floor.clamp(seat.minimum, seat.ceiling);
    }

    /// Decides who has a file that someone else has just written. `undone` says that they put back
    /// the value from before our time, as a reload of systemd or our own guardian does.
    pub fn yield_or_resume(&mut self, resource: Resource, undone: bool, now: Time) {
        let young = self.born.is_some_and(|born| now - born < SETTING_UP);
        let cleared = self.limit(resource).is_none();
        let dial = &mut self.dials[resource as usize];
        let (count, last) = dial.reversals;
        dial.reversals = (if now - last < REVERSAL_PAUSE { count + 1 } else { 1 }, now);
        dial.theirs = match () {
            () if young => None,
            () if !undone && !cleared => Some(Time(u64::MAX)),
            () => (dial.reversals.0 >= REVERSALS_BORNE).then(|| now + TRUCE),
        };
    }

    pub fn remember(&mut self, resource: Resource, change: Change) {
        let changes = &mut self.dials[resource as usize].changes;
        changes.truncate(CHANGES_KEPT - 1);
        changes.push_front(change);
    }
}
