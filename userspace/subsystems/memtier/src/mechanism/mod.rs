//! The memtier mechanism: follows each target's processes, has DAMON sample their batches, and moves
//! them. What can block runs on two workers, one for DAMON and one for the page tables.

mod census;
mod heat;
mod kernel;
mod lease;
mod moves;
mod reading;
mod reclaim;
mod scan;
mod segment;
mod stats;
mod swap_cache;
mod target;

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use trimtab_memtier_pages::Mover;
pub use trimtab_memtier_pages::{Tier, damon::owner};
use trimtab_policy::memtier::{
    Batches, Decision, Event, Memtier, Pace, Refusal, SegmentId, TargetId,
};
use trimtab_policy::{Span, Time};

pub use heat::{Cell, Heat};
use kernel::Kernel;
use lease::Lease;
use reading::Reading;
pub use reclaim::Saving;
use segment::Segment;
pub use stats::{MemtierStats, TargetCounters, TargetStats};
use target::Ward;
pub use target::{Target, Terms};

use trimtab_machinery::board::{Notice, SLOW_NODES};
use trimtab_machinery::cgroups::{Cgroup, Watch};
use trimtab_machinery::station::{Mechanism, bulk_nice};
use trimtab_machinery::worker::Worker;
use trimtab_machinery::{Doing, Result, bell};

/// The guardian must hear from us this often.
const HEARTBEAT: Span = Span::millis(400);

/// A process, and the first address of a segment of its.
type Key = (u32, u64);

/// By target.
type Movers = HashMap<usize, Mover>;

/// What the page-table worker has done, as a change to make to the mechanism.
type Sequel = Box<dyn FnOnce(&mut Tierer, Time, &mut Vec<Event>) + Send>;

/// See the module.
pub struct Tierer {
    lease: Lease,
    kernel: Kernel,
    bell: Arc<OwnedFd>,
    pages: Worker<Movers, Sequel>,
    root: Cgroup,
    cgroups: Watch,
    observing: bool,
    covering: bool,
    wards: Vec<Ward>,
    _slow_nodes: Vec<Notice<u32>>,
    /// Tells a worker's result from one for an earlier config.
    generation: u64,
    segments: BTreeMap<Key, Segment>,
    keys: HashMap<SegmentId, Key>,
    last_id: u64,
    census: census::Census,
    round: scan::Round,
    /// Whether a move may be waiting, and the segment that had the last.
    moves: (bool, Key),
    refused: BTreeMap<Refusal, u64>,
}

impl Tierer {
    /// Loads the BPF program and opens the journal. When observing, it moves no page.
    pub fn open(observing: bool) -> Result<Self> {
        let bell = Arc::new(bell::new().doing("make a doorbell")?);
        let pages = Worker::start("trimtab-pages", bulk_nice(), Movers::new(), Arc::clone(&bell));
        let root = Cgroup::root()?;
        Ok(Self {
            cgroups: Watch::new(Some(root.clone()))?,
            root,
            kernel: Kernel::load()?,
            pages: pages.doing("start a thread")?,
            lease: Lease::new(Arc::clone(&bell))?,
            bell,
            observing,
            covering: false,
            wards: Vec::new(),
            _slow_nodes: Vec::new(),
            generation: 0,
            segments: BTreeMap::new(),
            keys: HashMap::new(),
            last_id: 0,
            census: census::Census::default(),
            round: scan::Round::default(),
            moves: (false, (0, 0)),
            refused: BTreeMap::new(),
        })
    }

    /// Takes DAMON over, for these targets. Says whether they differ from those that it had.
    pub fn configure(&mut self, targets: &[Target]) -> Result<bool> {
        self.configure_with(&Vec::from_iter(
            targets.iter().map(|it| (it.clone(), Terms::default())),
        ))
    }

    /// The same, with the rest of their settings.
    pub fn configure_with(&mut self, targets: &[(Target, Terms)]) -> Result<bool> {
        // Later, losing DAMON is no reason to refuse a reload: `status` tells of it.
        self.lease
            .take(trimtab_machinery::now())
            .or_else(|cause| if self.generation == 0 { Err(cause) } else { Ok(()) })?;
        if self.generation > 0
            && self.wards.iter().map(|ward| &ward.config).eq(targets.iter().map(|it| &it.0))
        {
            let mut is_news = false;
            for (ward, (_, terms)) in self.wards.iter_mut().zip(targets) {
                is_news |= std::mem::replace(&mut ward.terms, *terms).reclaim != terms.reclaim;
                ward.reclaim.waiting.clear();
            }
            return Ok(is_news);
        }
        self.forget(|_| true, &mut Vec::new());
        let node = |(target, _): &(Target, Terms)| match target.slow {
            Tier::Node(node) if !self.observing => Some(SLOW_NODES.post(node)),
            _ => None,
        };
        self._slow_nodes = targets.iter().filter_map(node).collect();
        self.cgroups.follow(targets.iter().map(|(target, _)| &target.cgroup));
        self.wards = targets
            .iter()
            .map(|target| {
                Ward::new(
                    target.clone(),
                    self.cgroups.matching(&target.0.cgroup),
                    trimtab_machinery::now(),
                )
            })
            .collect();
        self.census = census::Census::default();
        self.generation += 1;
        Ok(true)
    }

    fn forget(&mut self, gone: impl Fn(&Segment) -> bool, events: &mut Vec<Event>) {
        let keys: Vec<Key> = self
            .segments
            .iter()
            .filter(|(_, segment)| gone(segment))
            .map(|(key, _)| *key)
            .collect();
        keys.into_iter().for_each(|key| self.drop_segment(key, events));
    }

    fn drop_segment(&mut self, key: Key, events: &mut Vec<Event>) {
        let Some(segment) = self.segments.remove(&key) else { return };
        self.keys.remove(&segment.id);
        self.kernel.free_slot(segment.slot);
        events.push(Event::Gone(segment.id));
    }

    /// Has the page-table worker do a job, whose result counts unless the config changes meanwhile.
    fn delegate<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&mut Movers) -> T + Send + 'static,
        then: impl FnOnce(&mut Self, T, Time, &mut Vec<Event>) + Send + 'static,
    ) {
        let generation = self.generation;
        self.pages.submit(move |mover| {
            let result = job(mover);
            Box::new(move |tierer, now, events| {
                if tierer.generation == generation {
                    then(tierer, result, now, events);
                }
            })
        });
    }

    fn refuse(
        &mut self,
        id: SegmentId,
        batches: Batches,
        refusal: Refusal,
        events: &mut Vec<Event>,
    ) {
        if !batches.is_empty() {
            *self.refused.entry(refusal).or_default() += batches.len() as u64;
            events.push(Event::Refused(id, batches, refusal));
        }
    }

    fn lose_damon(&mut self, cause: String, now: Time) {
        tracing::error!(
            "memtier: {cause}; nothing is scanned or demoted until DAMON can be had again"
        );
        self.lease.release(cause, now);
        self.round.abandon();
    }

    fn watch_targets(&mut self, now: Time, events: &mut Vec<Event>) {
        for index in 0..self.wards.len() {
            if self.wards[index].snapshot_at <= now {
                self.take_snapshot(index, now);
            }
            let ward = &mut self.wards[index];
            if ward.reading_due() <= now {
                let demoted = ward.moved_at[0].or(ward.reclaim.done_at).is_some()
                    && self
                        .segments
                        .values()
                        .any(|segment| segment.target == index && !segment.slow.is_empty());
                let earlier = ward.reading.clone();
                if ward.watch(
                    Reading::take(self.cgroups.matching(&ward.config.cgroup), &ward.config, now),
                    demoted,
                ) {
                    self.bring_back(index, events);
                }
                self.tell_reading(index, &earlier, events);
            }
        }
    }

    /// The batches that are refused, and why.
    fn take_decision(
        &mut self,
        decision: &Decision,
        now: Time,
    ) -> Option<(SegmentId, Batches, Refusal)> {
        if let Decision::Reclaim { target, cgroup, anonymous, cache } = *decision {
            self.take_request(target, cgroup, [anonymous, cache], now);
        }
        let (Decision::Scan(id, batches, _)
        | Decision::Demote(id, batches)
        | Decision::Promote(id, batches)) = *decision
        else {
            return None;
        };
        let Some(segment) = self.keys.get(&id).and_then(|key| self.segments.get_mut(key)) else {
            return Some((id, batches, Refusal::Unknown));
        };
        let ward = &self.wards[segment.target];
        let refused = match decision {
            Decision::Scan(_, _, pace) => {
                segment.set_pace(batches, *pace);
                Batches(0)
            }
            Decision::Demote(..) if ward.is_guarded(now) || self.lease.lapse().is_some() => {
                return Some((id, batches, Refusal::Guard));
            }
            Decision::Demote(..) => {
                (segment.demote, segment.promote) =
                    (segment.demote | (batches & segment.fast), segment.promote - batches);
                batches - segment.fast
            }
            _ => {
                (segment.promote, segment.demote) =
                    (segment.promote | (batches & segment.slow), segment.demote - batches);
                batches - segment.slow
            }
        };
        self.moves.0 |= !(segment.demote | segment.promote).is_empty();
        self.kernel.publish(segment.slot, &segment.plan());
        Some((id, refused, Refusal::Unknown))
    }
}

impl Mechanism for Tierer {
    type Subsystem = Memtier;
    const DEADLINE: Span = Span::secs(3);
    const NICE: i32 = 0;

    fn doorbell(&self) -> Option<impl AsFd> {
        Some(&self.bell)
    }

    fn tend(&mut self, now: Time, events: &mut Vec<Event>) -> Time {
        self.lease.renew(now).unwrap_or_else(|cause| self.lose_damon(cause.to_string(), now));
        if let Some(sequel) = self.pages.result() {
            sequel(self, now, events);
        }
        self.cgroups.refresh(now);
        self.watch_targets(now, events);
        let scan_at = self.scan(now, events);
        // A survey goes first, so that a long placement does not leave the host blind.
        let survey_at = (!self.pages.is_busy()).then(|| self.survey(now)).flatten();
        let move_at = (!self.pages.is_busy()).then(|| self.start_move(now, events)).flatten();
        let reclaim_at = (!self.pages.is_busy()).then(|| self.start_reclaim(now)).flatten();
        [scan_at, survey_at, move_at, reclaim_at]
            .into_iter()
            .flatten()
            .fold(now + HEARTBEAT, Time::min)
    }

    fn brief(&mut self, _now: Time, events: &mut Vec<Event>) {
        events.extend(
            (0..)
                .zip(&self.wards)
                .map(|(index, ward)| Event::Target(TargetId(index), ward.config.epoch)),
        );
        for segment in self.segments.values_mut() {
            segment.set_pace(Batches(u64::MAX), Pace::FASTEST);
            segment.demote = Batches(0);
            self.kernel.publish(segment.slot, &segment.plan());
            events.push(Event::Segment(segment.describe()));
        }
    }

    fn submit(&mut self, now: Time, decisions: &[Decision], events: &mut Vec<Event>) {
        for decision in decisions {
            if let Some((id, batches, refusal)) = self.take_decision(decision, now) {
                self.refuse(id, batches, refusal, events);
            }
        }
    }

    /// With no policy nothing is scanned or demoted. The guard stays awake.
    fn cover(&mut self, covering: bool) {
        self.covering = covering;
        self.segments
            .values_mut()
            .filter(|_| covering)
            .for_each(|segment| segment.demote = Batches(0));
    }
}
