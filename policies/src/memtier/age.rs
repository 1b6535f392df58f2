//! The baseline: scans everything at one pace, and demotes what has been idle for long enough.

use trimtab_policy::memtier::{Event, Memtier, Pace};
use trimtab_policy::{Decisions, Policy, Time, params};

use super::atlas::{Atlas, TICKS_PER_EPOCH, Tick};

params! {
    /// Settings of [`Age`].
    pub struct Params {
        /// How many epochs a batch is idle before it is demoted.
        idle: f64 = 0.75 => 0.01..=10000.0,
        /// Batches are scanned every 128th of the epoch, doubled this many times.
        pace: u8 = 2 => 0..=5,
    }
}

#[derive(Clone, Copy)]
struct Batch {
    /// When it was last seen in use, or first seen at all.
    since: Tick,
    used: bool,
    /// With more batches than the host can scan, one may have gone unwatched.
    missed: bool,
}

/// A plain idle-time threshold.
pub struct Age {
    params: Params,
    atlas: Atlas<Batch>,
}

impl Policy for Age {
    type Subsystem = Memtier;
    type Params = Params;
    const NAME: &str = "age";
    const PURPOSE: &str =
        "Scans everything at one pace, and demotes what has been idle for long enough.";

    fn new(params: Params, _seed: u64) -> Self {
        Self { params, atlas: Atlas::new() }
    }

    fn event(&mut self, now: Time, event: &Event, out: &mut Decisions<Memtier>) {
        let fresh = |since| Batch { since, used: false, missed: false };
        if let Some((id, born, back)) = self.atlas.follow(now, event, fresh)
            && let Some((sheet, tick)) = self.atlas.sheet(id, now)
        {
            out.scan(id, born, Pace(self.params.pace));
            back.iter().for_each(|index| sheet.batches[index] = fresh(tick));
        } else if let Event::Scanned { segment, looked, hit } = *event
            && let Some((sheet, since)) = self.atlas.sheet(segment, now)
        {
            (looked - hit).iter().for_each(|index| sheet.batches[index].missed = true);
            hit.iter().for_each(|index| {
                sheet.batches[index] = Batch { since, used: true, missed: false }
            });
        }
    }

    fn decide(&mut self, now: Time, out: &mut Decisions<Memtier>) {
        let limit = (self.params.idle * f64::from(TICKS_PER_EPOCH)) as Tick;
        let idle = |batch: &Batch, tick: Tick| tick.wrapping_sub(batch.since) >= limit;
        self.atlas.place(
            now,
            out,
            |batch, tick, _, _| batch.missed && idle(batch, tick),
            |batch, tick, _| batch.used && !idle(batch, tick),
        );
    }
}
