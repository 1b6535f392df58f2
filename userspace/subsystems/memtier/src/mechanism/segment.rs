//! What the host keeps for 64 batches of one process.

use std::collections::VecDeque;

use trimtab_memtier_pages::{Addresses, Direction, Layout, Moved, Tier, page_size};
use trimtab_policy::memtier::{self, Batches, Pace, SegmentId, TargetId};
use trimtab_policy::{Bytes, Span, Time};

use crate::abi::tt_segment;

/// A batch that has had these hits running has just turned hot, whatever it was before.
const RUN: u32 = 0b1111;
const ALL: std::ops::Range<usize> = 0..Batches::PER_SEGMENT;

/// A segment at one moment, for the heat map.
#[derive(Debug, Clone, Copy)]
pub struct Snapshot {
    pub populated: Batches,
    pub used: Batches,
    pub away: Batches,
}

pub struct Segment {
    pub id: SegmentId,
    pub slot: usize,
    pub target: usize,
    pub pid: u32,
    pub base: u64,
    pub batch: u64,
    pub layout: Layout,
    /// See [`memtier::Segment`].
    pub fast: Batches,
    pub slow: Batches,
    paces: [Pace; Batches::PER_SEGMENT],
    scanned_at: [Time; Batches::PER_SEGMENT],
    /// No batch is due before this.
    pub due: Time,
    /// Those whose last scan found them in use.
    pub used: Batches,
    /// A bit for each of a batch's last scans, set for a hit, with the newest lowest and a 1 above the oldest.
    outcomes: [u32; Batches::PER_SEGMENT],
    /// Those that stayed at their last demotion, because zram would hold them whole.
    pub incompressible: Batches,
    /// The node that each was last demoted from.
    pub origins: [Option<u16>; Batches::PER_SEGMENT],
    /// The moves that are waiting.
    pub demote: Batches,
    pub promote: Batches,
    pub demoted_at: [Time; Batches::PER_SEGMENT],
    /// The pages that stayed at the last demotion, because other processes map them.
    pub shared: [u32; Batches::PER_SEGMENT],
    /// Newest first.
    pub history: VecDeque<Snapshot>,
}

impl Segment {
    pub fn new(
        id: SegmentId,
        slot: usize,
        target: usize,
        (pid, base): (u32, u64),
        batch: u64,
    ) -> Self {
        Self {
            id,
            slot,
            target,
            pid,
            base,
            batch,
            layout: Layout::default(),
            fast: Batches(0),
            slow: Batches(0),
            paces: [Pace::FASTEST; Batches::PER_SEGMENT],
            scanned_at: [Time(0); Batches::PER_SEGMENT],
            due: Time(0),
            used: Batches(0),
            outcomes: [1; Batches::PER_SEGMENT],
            incompressible: Batches(0),
            origins: [None; Batches::PER_SEGMENT],
            demote: Batches(0),
            promote: Batches(0),
            demoted_at: [Time(0); Batches::PER_SEGMENT],
            shared: [0; Batches::PER_SEGMENT],
            history: VecDeque::new(),
        }
    }

    pub fn describe(&self) -> memtier::Segment {
        let target = TargetId(self.target as u32);
        memtier::Segment {
            id: self.id,
            target,
            batch: Bytes(self.batch),
            fast: self.fast,
            slow: self.slow,
        }
    }

    pub fn plan(&self) -> tt_segment {
        let populated = self.fast | self.slow;
        let paced = |pace: usize| {
            populated
                .iter()
                .filter(|index| self.paces[*index] == Pace(pace as u8))
                .collect::<Batches>()
                .0
        };
        tt_segment {
            pid: self.pid,
            target: self.target as u32,
            start: self.base,
            batch_bytes: self.batch,
            fast: self.fast.0,
            slow: self.slow.0,
            demote: self.demote.0,
            promote: self.promote.0,
            paces: std::array::from_fn(paced),
        }
    }

    /// Says whether the policy should hear of it.
    fn classify(&mut self) -> bool {
        let (batches, before) = (&self.layout.batches, (self.fast, self.slow));
        self.fast = ALL.filter(|index| batches[*index].fast > batches[*index].slow / 8).collect();
        self.slow = ALL.filter(|index| batches[*index].slow > 0).collect();
        (self.demote, self.promote) = (self.demote & self.fast, self.promote & self.slow);
        let changed = (self.fast, self.slow) != before;
        if changed {
            self.due = Time(0);
        }
        changed
    }

    /// Takes a new count of its pages. Says whether the policy should hear of it.
    pub fn resurvey(&mut self, mut layout: Layout, tier: Tier) -> bool {
        // What we sent back to a file, or to swap from shared memory, shows only by its absence.
        for index in (layout.backed & self.slow).iter().filter(|_| tier == Tier::Swap) {
            let (before, now) = (self.layout.batches[index], &mut layout.batches[index]);
            now.slow = now.slow.max((before.fast + before.slow).saturating_sub(now.fast));
            now.span = before.span;
        }
        for (shared, census) in self.shared.iter_mut().zip(&layout.batches) {
            *shared = census.fast.min(*shared);
        }
        self.layout = layout;
        self.classify()
    }

    /// Takes what became of some batches. Says whether the policy should hear of it.
    pub fn note_moves(
        &mut self,
        direction: Direction,
        moves: impl Iterator<Item = (usize, Moved)>,
        now: Time,
    ) -> bool {
        for (index, Moved { moved, shared, stuck }) in moves {
            let census = &mut self.layout.batches[index];
            let total = (census.fast + census.slow).max(moved + shared + stuck);
            if direction == Direction::Demote {
                (census.fast, census.slow) = (shared + stuck, total - shared - stuck);
                (self.shared[index], self.demoted_at[index]) = (shared, now);
            } else {
                (census.fast, census.slow) = (total - stuck, stuck);
            }
        }
        self.classify()
    }

    pub fn note_scan(&mut self, looked: Batches, hit: Batches) {
        for index in looked.iter() {
            let earlier = self.outcomes[index];
            self.outcomes[index] =
                earlier << 1 | u32::from(hit.contains(index)) | (earlier & 1 << 31);
        }
        // A demotion that is still waiting was decided on older news.
        (self.used, self.demote) = ((self.used - looked) | hit, self.demote - hit);
    }

    /// An estimate in bytes, from the share of each batch's scans that were hits.
    pub fn anonymous_in_use(&self) -> u64 {
        let pages = (self.fast - self.layout.files).iter().map(|index| {
            let (outcomes, census) = (self.outcomes[index], &self.layout.batches[index]);
            match outcomes & RUN {
                _ if outcomes == 1 => census.fast,
                RUN => census.fast,
                _ => {
                    (census.span.1 - census.span.0) * (outcomes.count_ones() - 1) / outcomes.ilog2()
                }
            }
        });
        pages.map(u64::from).sum::<u64>() * page_size()
    }

    pub fn set_pace(&mut self, batches: Batches, pace: Pace) {
        batches.iter().for_each(|index| self.paces[index] = pace.min(Pace::SLOWEST));
        self.due = Time(0);
    }

    /// Takes up to so many batches that are due for a scan.
    pub fn take_due(&mut self, now: Time, epoch: Span, tier: Tier, most: usize) -> Batches {
        // A page in swap cannot be used without coming back, which the next survey sees.
        let watched = if tier == Tier::Swap { self.fast } else { self.fast | self.slow };
        // On a grid, so that slow batches share a few rounds and leave the rest with nothing to do.
        let due = |scanned: Time, pace: Pace| {
            let (period, grid) = (pace.period(epoch), Pace(pace.0.saturating_sub(1)).period(epoch));
            Time((scanned + period).0 / grid.0 * grid.0)
        };
        let (mut taken, mut next) = (Batches(0), Time(u64::MAX));
        for index in watched.iter() {
            if due(self.scanned_at[index], self.paces[index]) <= now && taken.len() < most {
                taken.insert(index);
                self.scanned_at[index] = now;
            }
            next = next.min(due(self.scanned_at[index], self.paces[index]));
        }
        self.due = next;
        taken
    }

    /// What DAMON is to watch of a batch: its pages, but for a last one that would touch the next.
    pub fn region(&self, index: usize) -> Addresses {
        let (start, (first, end), page) =
            (self.base + index as u64 * self.batch, self.layout.batches[index].span, page_size());
        let first = start + u64::from(first) * page;
        first..(start + u64::from(end) * page).min(start + self.batch - page).max(first + page)
    }

    /// The parts of a batch that may be moved.
    pub fn parts(&self, index: usize) -> Vec<Addresses> {
        let start = self.base + index as u64 * self.batch;
        let clipped = self
            .layout
            .movable
            .iter()
            .map(|part| part.start.max(start)..part.end.min(start + self.batch));
        clipped.filter(|part| !part.is_empty()).collect()
    }

    /// The bytes that some batches have in DRAM, and in the slow tier.
    pub fn bytes(&self, batches: Batches) -> [u64; 2] {
        let sum = |[fast, slow]: [u64; 2], index: usize| {
            let census = &self.layout.batches[index];
            [fast + u64::from(census.fast), slow + u64::from(census.slow)]
        };
        batches.iter().fold([0; 2], sum).map(|pages| pages * page_size())
    }
}

#[cfg(test)]
mod tests {
    use trimtab_memtier_pages::Census;

    use super::*;

    const EPOCH: Span = Span::millis(38_400);

    fn layout(fast: u32, backed: bool) -> Layout {
        let census = Census { fast, slow: 0, span: (0, fast) };
        Layout {
            batches: [census; 64],
            backed: Batches(if backed { u64::MAX } else { 0 }),
            ..Layout::default()
        }
    }

    fn segment(backed: bool) -> Segment {
        let mut segment = Segment::new(SegmentId(1), 0, 0, (1, 1 << 30), 64 * page_size());
        assert!(segment.resurvey(layout(64, backed), Tier::Swap));
        segment
    }

    #[test]
    fn each_pace_gives_its_period_and_regions_never_touch() {
        let (mut segment, mut scans) = (segment(false), [0; 6]);
        (0..6).for_each(|pace| segment.set_pace(Batches(1 << pace), Pace(pace)));
        for round in 128..256 {
            let taken =
                segment.take_due(Time(0) + Span::millis(300) * round, EPOCH, Tier::Swap, 64);
            taken.iter().filter(|index| *index < 6).for_each(|index| scans[index] += 1);
        }
        assert_eq!(scans, [128, 64, 32, 16, 8, 4]);
        assert!(segment.region(0).end < segment.region(1).start);
    }

    #[test]
    fn a_files_demoted_pages_are_remembered_until_they_come_back() {
        for backed in [true, false] {
            let mut segment = segment(backed);
            segment.note_moves(
                Direction::Demote,
                [(0, Moved { moved: 64, shared: 0, stuck: 0 })].into_iter(),
                Time(1),
            );
            segment.resurvey(layout(2, backed), Tier::Swap);
            assert_eq!((segment.slow.contains(0), segment.fast.contains(0)), (backed, !backed));
            segment.resurvey(layout(64, backed), Tier::Swap);
            assert!(segment.slow.is_empty());
        }
    }
}
