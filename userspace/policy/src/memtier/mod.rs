//! The words of the memtier subsystem: which memory to watch, and which to move out of DRAM.
//!
//! A process's address space is cut into batches, which are watched and moved whole. A segment is 64
//! neighbouring batches, so that one word can speak of any of them.

mod bench;

use std::ops;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Decisions, Nested, Span, Subsystem};
pub use bench::{Bench, Load, Outcome, Target, Tier};

/// Memory tiering.
#[derive(Debug, Clone, Copy)]
pub struct Memtier;

impl Subsystem for Memtier {
    const NAME: &str = "memtier";
    type Event = Event;
    type Decision = Decision;
    const ENUMS: &[Nested] = &[Nested::of::<Refusal>()];
    const VERSION_1: &str = include_str!("../version-1/memtier.json");
}

/// A target, by its place in the config.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TargetId(pub u32);

/// A segment. Ids are never used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SegmentId(pub u64);

/// Some of a segment's batches: a bit for each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batches(pub u64);

impl Batches {
    /// How many a segment has.
    pub const PER_SEGMENT: usize = 64;

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// How many there are.
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether the batch at this index is among them.
    pub fn contains(self, index: usize) -> bool {
        index < Self::PER_SEGMENT && self.0 >> index & 1 != 0
    }

    /// Adds the batch at an index below [`Self::PER_SEGMENT`].
    pub fn insert(&mut self, index: usize) {
        self.0 |= 1 << index;
    }

    /// Their indexes, lowest first.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        let rest = |bits: &u64| Some(bits & (bits - 1)).filter(|rest| *rest != 0);
        std::iter::successors((self.0 != 0).then_some(self.0), rest)
            .map(|bits| bits.trailing_zeros() as usize)
    }
}

impl FromIterator<usize> for Batches {
    fn from_iter<I: IntoIterator<Item = usize>>(indexes: I) -> Self {
        Self(indexes.into_iter().fold(0, |bits, index| bits | 1 << index))
    }
}

impl ops::BitOr for Batches {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl ops::BitAnd for Batches {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl ops::Sub for Batches {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// How often a batch is scanned: every 128th of the epoch, doubled this many times. With the usual
/// epoch of 38.4 s, that is from 300 ms to 9.6 s.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pace(pub u8);

impl Pace {
    /// What a new batch has, and every batch after a briefing.
    pub const FASTEST: Self = Self(0);
    /// The host takes any slower pace for this one.
    pub const SLOWEST: Self = Self(5);
    /// How many there are.
    pub const COUNT: usize = 6;

    /// The time between scans.
    pub fn period(self, epoch: Span) -> Span {
        Span(epoch.0 / (128 >> self.min(Self::SLOWEST).0))
    }
}

/// Where a segment's pages are. A batch can be in both sets, or with no pages in neither.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// Which.
    pub id: SegmentId,
    /// Whose.
    pub target: TargetId,
    /// The size of a batch.
    pub batch: Bytes,
    /// Batches with at least an eighth of their pages in DRAM.
    pub fast: Batches,
    /// Batches with any page in the slow tier. From swap, pages also come back by themselves.
    pub slow: Batches,
}

/// One kind of a cgroup's memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stock {
    /// What it has in DRAM.
    pub held: Bytes,
    /// The most that the host would have reclaimed: what scans have not found in use, above the floor.
    pub spare: Bytes,
    /// What it has had to read back since the last reading.
    pub refaulted: Bytes,
}

/// The kernel's account of one cgroup that a target matches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reading {
    /// The cgroup's id.
    pub cgroup: u64,
    /// The time since the last reading.
    pub length: Span,
    /// Anonymous and shared memory.
    pub anonymous: Stock,
    /// Page cache that nobody maps.
    pub cache: Stock,
    /// For how long one of its tasks was stalled on memory in that time.
    pub stalled: Span,
    /// The refaults that the guard allows in that time.
    pub max_refaulted: Bytes,
    /// The stalls that it allows.
    pub max_stalled: Span,
}

/// What the host tells a policy. A briefing is each target, and then each segment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// A target, with its epoch: how often its memory should be placed.
    Target(TargetId, Span),
    /// A segment has appeared, or its pages have moved.
    Segment(Segment),
    /// A segment has been unmapped, or its process has gone.
    Gone(SegmentId),
    /// In each of these batches one page, picked at random, was watched for the fastest period. A
    /// batch that is all in swap is not scanned.
    Scanned {
        /// Where.
        segment: SegmentId,
        /// The batches.
        looked: Batches,
        /// Those whose page was used.
        hit: Batches,
    },
    /// These batches were not moved, or not wholly.
    Refused(SegmentId, Batches, Refusal),
    /// This comes every 16th of an epoch, from 1 s to 5 s, unless the target has `reclaim = false`.
    Reading(TargetId, Reading),
}

/// Why batches stay where they are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Refusal {
    /// There is no such segment, or those batches have nothing to move.
    Unknown,
    /// The target is refaulting or under memory pressure, or the host cannot scan it for now.
    Guard,
    /// The tier that they would go to has no room.
    Full,
    /// Other processes map their pages.
    Shared,
    /// The kernel left their pages where they were.
    Stuck,
    /// They would take as much DRAM in zram as they do now.
    Incompressible,
    /// Their cgroup is at its floor.
    Floor,
}

/// What to do with some batches. Moves are made at the target's rate, and a later one overrides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Decision {
    /// Scan them at this pace from now on, as far as the host's window allows.
    Scan(SegmentId, Batches, Pace),
    /// Move them to the slow tier.
    Demote(SegmentId, Batches),
    /// Bring them back to DRAM.
    Promote(SegmentId, Batches),
    /// Have the kernel take so much of a cgroup's memory, choosing the pages one by one. What is not
    /// done by the next reading is dropped.
    Reclaim {
        /// The target that matches it.
        target: TargetId,
        /// Its id.
        cgroup: u64,
        /// To swap.
        anonymous: Bytes,
        /// Back to its files.
        cache: Bytes,
    },
}

impl Decisions<Memtier> {
    /// Sets the pace of some batches, if there are any.
    pub fn scan(&mut self, segment: SegmentId, batches: Batches, pace: Pace) {
        if !batches.is_empty() {
            self.push(Decision::Scan(segment, batches, pace));
        }
    }

    /// Moves some batches each way, if there are any.
    pub fn place(&mut self, segment: SegmentId, demote: Batches, promote: Batches) {
        if !promote.is_empty() {
            self.push(Decision::Promote(segment, promote));
        }
        if !demote.is_empty() {
            self.push(Decision::Demote(segment, demote));
        }
    }
}
