//! The bookkeeping that tiering policies share: a value for each batch, and each target's epochs.

use std::collections::BTreeMap;

use trimtab_policy::memtier::{Batches, Event, Memtier, Segment, SegmentId, TargetId};
use trimtab_policy::{Decisions, Span, Time};

/// Time in 128ths of a target's epoch, from when the policy heard of the target.
pub type Tick = u32;
pub const TICKS_PER_EPOCH: Tick = 128;

pub struct Sheet<T> {
    pub segment: Segment,
    pub batches: [T; Batches::PER_SEGMENT],
}

struct Clock {
    start: Time,
    epoch: Span,
    placed: u64,
}

impl Clock {
    fn tick(&self, now: Time) -> Tick {
        ((now - self.start).0 / (self.epoch.0 / u64::from(TICKS_PER_EPOCH)).max(1)) as Tick
    }
}

pub struct Atlas<T> {
    clocks: BTreeMap<TargetId, Clock>,
    sheets: BTreeMap<SegmentId, Box<Sheet<T>>>,
}

impl<T: Copy> Atlas<T> {
    pub fn new() -> Self {
        Self { clocks: BTreeMap::new(), sheets: BTreeMap::new() }
    }

    pub fn sheet(&mut self, id: SegmentId, now: Time) -> Option<(&mut Sheet<T>, Tick)> {
        let sheet = self.sheets.get_mut(&id)?;
        let tick = self.clocks.get(&sheet.segment.target)?.tick(now);
        Some((sheet, tick))
    }

    pub fn epoch(&self, target: TargetId) -> Option<Span> {
        Some(self.clocks.get(&target)?.epoch)
    }

    /// Takes in targets and segments. A batch that has just got pages starts as `fresh` makes it.
    /// Returns those, and the batches that have come back to DRAM.
    pub fn follow(
        &mut self,
        now: Time,
        event: &Event,
        fresh: impl Fn(Tick) -> T,
    ) -> Option<(SegmentId, Batches, Batches)> {
        match *event {
            Event::Target(id, epoch) => {
                _ = self.clocks.insert(id, Clock { start: now, epoch, placed: 0 })
            }
            Event::Gone(id) => _ = self.sheets.remove(&id),
            Event::Segment(segment) => {
                let fresh = fresh(self.clocks.get(&segment.target)?.tick(now));
                let empty = Segment { fast: Batches(0), slow: Batches(0), ..segment };
                let new =
                    || Box::new(Sheet { segment: empty, batches: [fresh; Batches::PER_SEGMENT] });
                let sheet = self.sheets.entry(segment.id).or_insert_with(new);
                let before = std::mem::replace(&mut sheet.segment, segment);
                let born = (segment.fast | segment.slow) - before.fast - before.slow;
                born.iter().for_each(|index| sheet.batches[index] = fresh);
                return Some((segment.id, born, (segment.fast & before.slow) - before.fast));
            }
            _ => {}
        }
        None
    }

    /// At the end of each epoch of a target, demotes its batches that are cold and promotes those
    /// that are hot. `cold` is also told whether a batch has pages in the slow tier already. Says
    /// whether it has demoted any.
    pub fn place(
        &mut self,
        now: Time,
        out: &mut Decisions<Memtier>,
        cold: impl Fn(&mut T, Tick, TargetId, bool) -> bool,
        hot: impl Fn(&T, Tick, TargetId) -> bool,
    ) -> bool {
        let mut demotes = false;
        for (target, clock) in &mut self.clocks {
            let ended = (now - clock.start).0 / clock.epoch.0.max(1);
            out.wake_at(clock.start + clock.epoch * (ended + 1));
            if std::mem::replace(&mut clock.placed, ended) == ended {
                continue;
            }
            let tick = clock.tick(now);
            for Sheet { segment, batches } in self
                .sheets
                .values_mut()
                .map(Box::as_mut)
                .filter(|sheet| sheet.segment.target == *target)
            {
                let demote = segment
                    .fast
                    .iter()
                    .filter(|index| {
                        cold(&mut batches[*index], tick, *target, segment.slow.contains(*index))
                    })
                    .collect();
                let promote = segment
                    .slow
                    .iter()
                    .filter(|index| hot(&batches[*index], tick, *target))
                    .collect();
                demotes |= !Batches::is_empty(demote);
                out.place(segment.id, demote, promote);
            }
        }
        demotes
    }
}
