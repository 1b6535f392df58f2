//! Rotates a bounded window of the batches that are due through DAMON.

use std::collections::BTreeMap;

use trimtab_memtier_pages::damon::{REGIONS, TARGETS, Watch};
use trimtab_memtier_pages::{Direction, Tier, flush_tlb, page_size};
use trimtab_policy::memtier::{Batches, Event, Pace};
use trimtab_policy::{Span, Time};

use super::lease::Progress;
use super::reading::headroom;
use super::{Key, Tierer};

/// A flush costs a write to swap, so a process with fewer batches than this in the window has one only
/// in every so many rounds. That number is odd, and so in step with no pace.
const MANY_BATCHES: usize = 32;
const FLUSH_AT_LEAST: u64 = 3;

#[derive(Default)]
pub struct Round {
    /// The process of each of DAMON's targets.
    pids: Vec<u32>,
    /// How many batches each process has in the window.
    sizes: BTreeMap<u32, usize>,
    length: Span,
    /// Set while a kdamond runs.
    ends_at: Option<Time>,
    /// When to flush the TLBs, by which DAMON has cleared its bits.
    flush_at: Option<Time>,
    /// Where the last window ended. The next begins after it, so that every batch has its turn.
    cursor: Key,
    pub count: u64,
}

impl Round {
    pub fn abandon(&mut self) {
        (self.ends_at, self.flush_at) = (None, None);
    }
}

impl Tierer {
    /// Moves the round on, and says when that is next due.
    pub(super) fn scan(&mut self, now: Time, events: &mut Vec<Event>) -> Option<Time> {
        match self.lease.scanner()?.result() {
            Some(Ok(Progress::Began(kdamond))) => {
                self.kernel.listen_to(kdamond, self.round.pids.len());
                self.round.ends_at = Some(now + self.round.length);
                let can_flush = cfg!(target_arch = "x86_64") && !self.observing;
                self.round.flush_at = can_flush.then(|| now + Span(self.round.length.0 / 8));
            }
            Some(Ok(Progress::Flushed(swapped))) => {
                for target in swapped {
                    self.wards
                        .get_mut(target)
                        .into_iter()
                        .for_each(|ward| ward.promoted += page_size());
                }
            }
            Some(Ok(Progress::Ended)) => self.take_samples(events),
            Some(Err(error)) => self.lose_damon(format!("cannot run DAMON: {error}"), now),
            None => {}
        }
        if self.lease.scanner()?.is_busy() {
            return None;
        }
        if self.round.flush_at.take_if(|at| *at <= now).is_some() {
            return self.flush_tlbs();
        }
        if self.round.flush_at.is_some() {
            return self.round.flush_at;
        }
        let scanner = self.lease.scanner()?;
        if self.round.ends_at.take_if(|end| *end <= now).is_some() {
            scanner.submit(|damon| damon.stop().map(|()| Progress::Ended));
            return None;
        }
        if self.round.ends_at.is_some() || self.covering {
            return self.round.ends_at;
        }
        let (window, epoch) = self.fill_window(now);
        let Some(epoch) = epoch else {
            return self.segments.values().map(|segment| segment.due).min();
        };
        // A little short of the fastest period, which leaves time to set the next round up.
        let period = Pace::FASTEST.period(epoch);
        let length = Span(period.0 - period.0 / 16);
        self.round.sizes.clear();
        for watch in &window {
            *self.round.sizes.entry(watch.pid).or_default() += watch.regions.len();
        }
        (self.round.pids, self.round.length) =
            (window.iter().map(|watch| watch.pid).collect(), length);
        self.lease
            .scanner()?
            .submit(move |damon| damon.start(&window, length).map(Progress::Began));
        None
    }

    /// Without this, pages that never leave the TLB would look idle.
    fn flush_tlbs(&mut self) -> Option<Time> {
        let pids = std::mem::take(&mut self.round.sizes);
        let describe = |(pid, batches): (u32, usize)| {
            let target = self.census.processes.get(&pid)?.target;
            let tier = self.wards[target].config.slow;
            let is_due = batches >= MANY_BATCHES || self.round.count.is_multiple_of(FLUSH_AT_LEAST);
            (tier != Tier::Swap || is_due).then_some((pid, target, tier))
        };
        let (processes, root): (Vec<_>, _) =
            (pids.into_iter().filter_map(describe).collect(), self.root.clone());
        self.lease.scanner()?.submit(move |_| {
            let has_room = |pid: u32| {
                root.home_of(pid).is_some_and(|it| headroom(&it, Direction::Demote) > page_size())
            };
            let swapped = processes.into_iter().filter(|(pid, _, tier)| {
                (*tier != Tier::Swap || has_room(*pid)) && flush_tlb(*pid, *tier).unwrap_or(false)
            });
            Ok(Progress::Flushed(swapped.map(|(_, target, _)| target).collect()))
        });
        None
    }

    /// A round has one length, so the targets in its window have the same epoch, which it returns too.
    fn fill_window(&mut self, now: Time) -> (Vec<Watch>, Option<Span>) {
        let (mut epoch, mut passed) = (None, None);
        let (mut window, cursor) = (Vec::<Watch>::new(), self.round.cursor);
        let due = |(key, segment): (&Key, &super::Segment)| (segment.due <= now).then_some(*key);
        let keys: Vec<Key> = self
            .segments
            .range(cursor..)
            .chain(self.segments.range(..cursor))
            .filter_map(due)
            .collect();
        for key in keys {
            let room = TARGETS.saturating_sub(window.len()) * REGIONS;
            let Some(segment) = self.segments.get_mut(&key).filter(|_| room > 0) else { break };
            let config = &self.wards[segment.target].config;
            if epoch.is_some_and(|epoch| epoch != config.epoch) {
                passed.get_or_insert(key);
                continue;
            }
            let taken = segment.take_due(now, config.epoch, config.slow, room);
            self.round.cursor = (key.0, key.1 + u64::from(segment.due > now));
            for index in taken.iter() {
                epoch = Some(config.epoch);
                let region = segment.region(index);
                let follows = |watch: &&mut Watch| {
                    watch.pid == key.0
                        && watch.regions.len() < REGIONS
                        && watch.regions.last().is_some_and(|last| last.end < region.start)
                };
                match window.last_mut().filter(follows) {
                    Some(watch) => watch.regions.push(region),
                    None => window.push(Watch { pid: key.0, regions: vec![region] }),
                }
            }
        }
        self.round.cursor = passed.unwrap_or(self.round.cursor);
        (window, epoch)
    }

    fn take_samples(&mut self, events: &mut Vec<Event>) {
        self.round.count += 1;
        let mut scanned = BTreeMap::<Key, (Batches, Batches)>::new();
        for sample in self.kernel.take_samples() {
            let Some(pid) = self.round.pids.get(sample.target as usize) else { continue };
            let Some((key, segment)) =
                self.segments.range((*pid, 0)..=(*pid, sample.start)).next_back()
            else {
                continue;
            };
            let index = ((sample.start - segment.base) / segment.batch) as usize;
            if (segment.fast | segment.slow).contains(index) {
                let (looked, hit) = scanned.entry(*key).or_default();
                looked.insert(index);
                hit.0 |= u64::from(sample.accesses > 0) << index;
            }
        }
        for (key, (looked, hit)) in scanned {
            let Some(segment) = self.segments.get_mut(&key) else { continue };
            segment.note_scan(looked, hit);
            self.wards[segment.target].counters.scans += looked.len() as u64;
            events.push(Event::Scanned { segment: segment.id, looked, hit });
        }
    }
}
